"""What the child processes of the Redis tests do."""

import asyncio
import os
import time

from support.journal_processes import note
from toolweave import Call, Context, Limit, Orchestrator, tool
from toolweave_adapters.redis import RedisCoordinator, RedisJournal

LEASE = 2.0


def orchestrator_of(url, namespace, *tools, lease=LEASE, **options):
    coordinator = RedisCoordinator(url, namespace=namespace, lease=lease, timeout=10)
    return Orchestrator(tools, coordinator=coordinator, **options)


async def spend_quota(url, namespace, barrier, rate, per, count):
    starts = []

    @tool(reads=[], limit=Limit(rate=rate, per=per, name="vendor"))
    async def ask():
        starts.append(time.monotonic())

    orchestrator = orchestrator_of(url, namespace, ask)
    barrier.wait(60)
    assert all(result.ok for result in await orchestrator.run([Call("", "ask")] * count))
    return starts


async def add_to_counters(url, namespace, barrier, path, count):
    """Read, yield, write: without the claim, updates are lost. Returns (value, token) pairs."""
    file = os.open(path, os.O_RDWR)

    @tool(writes="counter", confirm=False)
    async def add(context: Context):
        value = int.from_bytes(os.pread(file, 8, 0)) + 1
        await asyncio.sleep(0)
        os.pwrite(file, value.to_bytes(8), 0)
        return value, context.fencing_token

    orchestrator = orchestrator_of(url, namespace, add, lease=10)
    barrier.wait(60)
    batches = await asyncio.gather(
        *(orchestrator.run([Call("", "add")] * (count // 4)) for _ in range(4))
    )
    return [result.value for results in batches for result in results]


async def hold(url, namespace, effects, seconds, lease=LEASE):
    @tool(writes="k", confirm=False, limit=Limit(concurrency=1, name="one"))
    def work(context: Context):
        note(effects, context.fencing_token)
        time.sleep(seconds)

    [result] = await orchestrator_of(url, namespace, work, lease=lease).run([Call("", "work")])
    return result.error.code if result.error else "ok"


async def serve_through_restarts(url, namespace, effects, name, count):
    """Repeats each keyed batch until Redis is back, as an app would. Returns the error codes."""

    @tool(writes="account", confirm=False)
    async def charge(what: str, context: Context):
        note(effects, f"begin {what} {context.fencing_token}")
        try:
            await asyncio.sleep(0.005)
        finally:
            note(effects, f"end {what} {context.fencing_token}")

    journal = RedisJournal(url, namespace=namespace, lease=1)
    orchestrator, codes = orchestrator_of(url, namespace, charge, journal=journal), {}
    for what in (f"{name}{number}" for number in range(count)):
        for _ in range(1000):
            try:
                [result] = await orchestrator.run([Call("", "charge", {"what": what})], key=what)
                if result.ok or not result.error.retryable:
                    break
            except ConnectionError:
                pass
            await asyncio.sleep(0.05)
        codes[what] = result.error and result.error.code
    return codes
