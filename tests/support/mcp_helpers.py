"""What the MCP tests share."""

import json
from contextlib import asynccontextmanager

import anyio

from toolweave import Call
from toolweave_adapters.mcp import serve_http

UNASKED = {"*": {"confirm": False}}


def call(name, **arguments):
    return Call("", name, arguments)


def codes(results):
    return [result.error and result.error.code for result in results]


def body(answer):
    return json.loads(answer.content[0].text)


def batch(*calls):
    return {"calls": [{"name": name, "arguments": arguments} for name, arguments in calls]}


async def until(condition):
    with anyio.fail_after(30):
        while not condition():
            await anyio.sleep(0.005)


@asynccontextmanager
async def served(server, port=0, **options):
    """Serve HTTP on loopback, and give the URL."""
    urls = []
    async with anyio.create_task_group() as group:
        group.start_soon(lambda: serve_http(server, port=port, on_ready=urls.append, **options))
        await until(lambda: urls)
        yield urls[0]
        group.cancel_scope.cancel()
