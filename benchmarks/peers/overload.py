"""A limit under more load than it can serve, beside a plain semaphore.

Latency is simulated and time is virtual, so runs repeat. Memory is the peak that `tracemalloc` saw.
"""

import asyncio
import gc
import random
import tracemalloc
from collections.abc import Awaitable, Callable

from toolweave import Limit, Orchestrator, tool
from toolweave_harness.bench.clock import VirtualLoop

from .measure import batch_of, print_table

SLOTS, CALLS, SECONDS, TIMEOUT = 2, 4, 0.02, 2.0
CAPACITY = SLOTS / (CALLS * SECONDS)
"""Batches a second."""

RunBatch = Callable[[], Awaitable[bool]]
"""Says whether every call of the batch succeeded in time."""


async def work() -> None:
    await asyncio.sleep(SECONDS * random.uniform(0.5, 1.5))


def with_toolweave() -> RunBatch:
    orchestrator = Orchestrator([tool(work, reads=[], limit=Limit(concurrency=SLOTS))])
    calls = batch_of([("work", {})] * CALLS)

    async def run() -> bool:
        return all(result.ok for result in await orchestrator.run(calls, timeout=TIMEOUT))

    return run


def with_semaphore() -> RunBatch:
    semaphore = asyncio.Semaphore(SLOTS)

    async def guarded() -> None:
        async with semaphore:
            await work()

    async def run() -> bool:
        try:
            await asyncio.wait_for(asyncio.gather(*(guarded() for _ in range(CALLS))), TIMEOUT)
        except TimeoutError:
            return False
        return True

    return run


async def measure(make: Callable[[], RunBatch], batches: int, seconds: float) -> list[object]:
    """The batches arrive at random over this many seconds."""
    random.seed(0)
    arrivals = sorted(random.uniform(0, seconds) for _ in range(batches))
    run, now, finished = make(), asyncio.get_running_loop().time, []
    await run()

    async def timed() -> None:
        began = now()
        if await run():
            finished.append(now() - began)

    gc.collect()
    tracemalloc.start()
    start = now()
    async with asyncio.TaskGroup() as group:
        for arrival in arrivals:
            await asyncio.sleep(start + arrival - now())
            group.create_task(timed())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    p99 = sorted(finished)[int(0.99 * len(finished))]
    return [len(finished), f"{p99:.2f}", f"{peak / 1e6:.1f}"]


async def main() -> None:
    columns = ["Batches finished", "p99 of those, s", "Peak MB"]
    for title, span, seconds in ("All at once", TIMEOUT, 0.0), ("Arriving for 20 s", 20.0, 20.0):
        rows = []
        for load in 1, 2, 10:
            batches = round(load * CAPACITY * span)
            for name, make in ("semaphore", with_semaphore), ("toolweave", with_toolweave):
                rows.append([f"{load}x", batches, name, *await measure(make, batches, seconds)])
        title += f": batches of {CALLS} calls, {SLOTS} slots, a timeout of {TIMEOUT:g} s"
        print_table(title, ["Load", "Batches", "", *columns], rows)


if __name__ == "__main__":
    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        runner.run(main())
