"""Records the histories that test_replay.py replays against today's code.

When that test fails, a change would strand batches that are open during a deployment. If it is
meant, raise the messages' `VERSION`, keep the older formats on their rules, and add this format's
histories with `PYTHONPATH=tests python -m adapters.temporal.record 3`, with `temporal` on the path.
"""

import asyncio
import json
import sys
from pathlib import Path

from temporalio.client import Client

from peers.durable_server import temporal_server
from toolweave import Call, Orchestrator, tool
from toolweave_adapters.temporal import TemporalOrchestrator, create_worker

HISTORY = Path(__file__).with_name("history.json")
HISTORIES = Path(__file__).with_name("histories")


@tool(reads="orders")
async def orders():
    return [1, 2]


@tool(writes="order:{id}")
async def refund(id: int):
    return id


@tool(reads="order:{id}")
async def check(id: int):
    return 1 / id


@tool(reads=[], uses="browser")
async def browse(): ...


@tool(read_only=True)
async def survey(): ...


@tool(writes="table:{name}", confirm=False)
async def change(name: str): ...


async def items(durable, version):
    calls = [
        Call("a", "orders"),
        Call("b", "check", {"id": 0}),
        Call("c", "check", {"id": "{{call:2}}"}),
        Call("d", "refund", {"id": "{{call:1[each]}}"}),
        Call("e", "check", {"id": "{{call:1[0]}}"}),
    ]
    paused = await durable.run(calls, timeout=60)
    keys = [4] if version == "1" else [request.key for request in paused.pending]
    return await durable.resume(paused.id, dict.fromkeys(keys, True))


async def order(durable, version):
    """Its chains differ in length, its keys in case, and a read of anything follows a `uses`."""
    calls = [Call("a", "orders"), Call("b", "browse"), Call("c", "survey")]
    calls += [Call("d", "change", {"name": name}) for name in ("Users", "users", "users")]
    return await durable.run([*calls, Call("e", "survey")])


async def record(address, version):
    client = await Client.connect(address, identity="recorder")
    local = Orchestrator([orders, refund, check, browse, survey, change])
    for scenario in (items, order):
        async with create_worker(local, client, build_id="recorder"):
            results = await scenario(TemporalOrchestrator(local, client), version)
        history = await client.get_workflow_handle(f"toolweave-{results.id}").fetch_history()
        events = ",\n".join(json.dumps(event) for event in history.to_json_dict()["events"])
        path = HISTORIES / f"{version}-{scenario.__name__}.json"
        path.write_text(f'{{"events": [\n{events}\n]}}\n')


if __name__ == "__main__":
    with temporal_server("temporal") as served:
        asyncio.run(record(served, sys.argv[1]))
