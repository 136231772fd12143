"""What a failure says of whether the call ran, through `connect` and through a user's client."""

from contextlib import asynccontextmanager

import pytest
from mcp import Client

from support import plain_mcp_server as plain
from support.mcp_helpers import UNASKED, call
from toolweave import Orchestrator
from toolweave_adapters.mcp import connect, load_tools

pytestmark = pytest.mark.anyio

DECLARE = UNASKED | {"get": {"retries": 1}}


@asynccontextmanager
async def by_connect(url):
    async with connect({"web": {"url": url, "trusted": True, "declare": DECLARE}}) as tools:
        yield tools


@asynccontextmanager
async def by_client(url):
    async with Client(url) as client:
        yield await load_tools(client, trusted=True, declare=DECLARE)


@pytest.fixture(scope="module", params=[by_connect, by_client])
async def web(request):
    with plain.over_http() as state:
        async with request.param(state.url) as state.tools:
            yield state


async def run(web, name, fail=None, **arguments):
    web.fail = fail
    web.log.clear()
    [result] = await Orchestrator(web.tools).run([call(name, **arguments)])
    return result


@pytest.mark.parametrize(
    ("status", "attempts", "write"),
    [
        (400, 1, "tool_error"),
        (401, 1, "tool_error"),
        (403, 1, "tool_error"),
        (429, 2, "tool_error"),
        (503, 2, "tool_error"),
        (500, 2, "outcome_unknown"),
        (504, 2, "outcome_unknown"),
        (200, 1, "outcome_unknown"),
        (202, 1, "outcome_unknown"),
        (None, 2, "outcome_unknown"),
    ],
)
async def test_a_status_means_what_it_does_elsewhere(web, status, attempts, write):
    fail = (status, {"content-type": "text/plain"}, "no")
    read = await run(web, "get", fail)
    assert (read.error.code, web.log) == ("tool_error", ["get"] * attempts)
    assert ((await run(web, "put", fail)).error.code, web.log) == (write, ["put"])
    assert (await run(web, "get")).ok


async def test_a_long_retry_after_is_left_to_the_model(web):
    result = await run(web, "get", (429, {"retry-after": "86400"}, ""))
    assert (result.attempts, result.error.retryable) == (1, True)
    assert "HTTP 429 Too Many Requests" in result.error.message


@pytest.mark.parametrize("price", [None, "on request"])
async def test_an_answer_arrives_whatever_its_output_schema_says(web, price):
    assert (await run(web, "price", value=price)).value == {"price": price}
