"""A WSGI application that loses a count if two of its calls ever overlap."""

import asyncio
import json
import os
import time

from toolweave import Call, Orchestrator, tool

counts = {"sync": 0, "async": 0}


@tool(writes="count:sync", confirm=False)
def bump() -> int:
    before = counts["sync"]
    time.sleep(0.002)
    counts["sync"] = before + 1
    return before


@tool(writes="count:async", confirm=False)
async def bump_async() -> int:
    before = counts["async"]
    await asyncio.sleep(0.002)
    counts["async"] = before + 1
    return before


@tool(reads=[])
def nap() -> None:
    time.sleep(0.004)  # so that threads, or gevent's greenlets, run beside one another


orchestrator = Orchestrator([bump, bump_async, nap])
CALLS = [Call("", "bump"), Call("", "bump_async"), Call("", "nap")]
orchestrator.run_sync(CALLS)  # under --preload, the workers inherit this loop and its threads


def app(environ, start_response):
    results = orchestrator.run_sync(CALLS, timeout=60)
    assert all(result.ok for result in results)
    start_response("200 OK", [("Content-Type", "application/json")])
    return [json.dumps([os.getpid(), *(result.value for result in results[:2])]).encode()]
