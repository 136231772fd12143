"""The CPU that OpenAPI tools cost: to load, and for each call beside httpx alone.

The documents are generated, and a transport answers in place of a server. Give the paths of other
documents as arguments to time their loading too.
"""

import asyncio
import json
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any

import httpx

from toolweave import Orchestrator
from toolweave_adapters import OpenAIChat
from toolweave_adapters.openapi import load_tools

from .measure import batch_of, chat_message, cpu_seconds, print_table

OPERATIONS = (10, 100, 1000)
BATCH = 8


def document(operations: int) -> dict[str, Any]:
    """A GET and a POST for each resource, whose reply links to three other resources."""
    count = operations // 2
    fields = {f"field_{n}": {"type": "string", "description": "Some text."} for n in range(12)}
    paths, schemas = {}, {}
    for n in range(count):
        links = {
            f"link_{step}": {"$ref": f"#/components/schemas/Thing{(n + step) % count}"}
            for step in (1, 7, 31)
        }
        schemas[f"Thing{n}"] = {"type": "object", "properties": fields | links}
        reply = {"application/json": {"schema": {"$ref": f"#/components/schemas/Thing{n}"}}}
        body = {"application/json": {"schema": {"type": "object", "properties": fields}}}
        both = {"responses": {"200": {"content": reply}}}
        page = {"name": "page", "in": "query", "schema": {"type": "integer"}}
        paths[f"/things{n}/{{id}}"] = {
            "get": {"operationId": f"get_{n}", "parameters": [page], **both},
            "post": {"operationId": f"set_{n}", "requestBody": {"content": body}, **both},
        }
    return {"openapi": "3.1.0", "paths": paths, "components": {"schemas": schemas}}


def interlinked(operations: int) -> dict[str, Any]:
    """The same, but each POST takes its resource, and so leads by `$ref` to all the others."""
    spec = document(operations)
    for item in spec["paths"].values():
        item["post"]["requestBody"] = item["post"]["responses"]["200"]
    return spec


def client_with_reply(rows: int) -> httpx.AsyncClient:
    body = json.dumps([{"id": n, "status": "shipped"} for n in range(rows)]).encode()
    headers = {"Content-Type": "application/json"}
    transport = httpx.MockTransport(lambda _: httpx.Response(200, content=body, headers=headers))
    return httpx.AsyncClient(base_url="http://api.test", transport=transport)


def loading(name: str, spec: Any) -> list[object]:
    client = client_with_reply(0)
    began = time.process_time()
    count = len(load_tools(spec, client))
    seconds = time.process_time() - began
    return [name, count, f"{seconds * 1e3:.0f}", f"{seconds / count * 1e3:.2f}"]


async def calling(operations: int, rows: int) -> list[object]:
    client = client_with_reply(rows)
    chat = OpenAIChat(Orchestrator(load_tools(document(operations), client, only=["get_0"])))
    message = chat_message(batch_of(("get_0", {"id": f"a{n}", "page": 2}) for n in range(BATCH)))
    assert [len(result.value) for result in (await chat.run(message)).results] == [rows] * BATCH

    async def fetch(n: int) -> str:
        return json.dumps((await client.get(f"/things0/a{n}", params={"page": 2})).json())

    async def by_hand() -> object:
        return await asyncio.gather(*map(fetch, range(BATCH)))

    seconds = await cpu_seconds({"httpx": by_hand, "toolweave": partial(chat.run, message)})
    theirs, ours = (value / BATCH * 1e6 for value in seconds.values())
    return [operations, rows, f"{theirs:.0f}", f"{ours:.0f} ({ours / theirs:.2f})"]


async def main() -> None:
    loading("", document(2))  # imports the validator
    rows = [loading("Generated", document(operations)) for operations in OPERATIONS]
    rows += [loading("Interlinked", interlinked(operations)) for operations in OPERATIONS]
    rows += [loading(Path(path).name, path) for path in sys.argv[1:]]
    print_table("CPU ms to load a document", ["", "Tools", "In all", "Per tool"], rows)
    print_table(
        f"CPU µs per call in a batch of {BATCH} (times httpx alone, from URL to JSON text)",
        ["Operations", "Rows in the reply", "httpx alone", "toolweave"],
        [await calling(*case) for case in ((10, 1), (1000, 1), (10, 10_000))],
    )


if __name__ == "__main__":
    asyncio.run(main())
