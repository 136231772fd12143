"""Records history.json, which test_replay.py replays against today's code.

When that test fails, the change would strand batches that are open during a deployment. If that is
meant, raise the messages' `VERSION` and run `PYTHONPATH=tests python -m adapters.temporal.record`
with `temporal` on the path.
"""

import asyncio
import json
from pathlib import Path

from temporalio.client import Client

from peers.durable_server import temporal_server
from toolweave import Call, Orchestrator, tool
from toolweave_adapters.temporal import TemporalOrchestrator, create_worker

HISTORY = Path(__file__).with_name("history.json")


@tool(reads="orders")
async def orders():
    return [1, 2]


@tool(writes="order:{id}")
async def refund(id: int):
    return id


@tool(reads="order:{id}")
async def check(id: int):
    return 1 / id


async def record(address):
    client = await Client.connect(address, identity="recorder")
    local = Orchestrator([orders, refund, check])
    durable = TemporalOrchestrator(local, client)
    calls = [
        Call("a", "orders"),
        Call("b", "check", {"id": 0}),
        Call("c", "check", {"id": "{{call:2}}"}),
        Call("d", "refund", {"id": "{{call:1[each]}}"}),
        Call("e", "check", {"id": "{{call:1[0]}}"}),
    ]
    async with create_worker(local, client, build_id="recorder"):
        paused = await durable.run(calls, timeout=60)
        await durable.resume(paused.id, {(4, 0): True, (4, 1): False})
    history = await client.get_workflow_handle(f"toolweave-{paused.id}").fetch_history()
    events = ",\n".join(json.dumps(event) for event in history.to_json_dict()["events"])
    HISTORY.write_text(f'{{"events": [\n{events}\n]}}\n')


if __name__ == "__main__":
    with temporal_server("temporal") as served:
        asyncio.run(record(served))
