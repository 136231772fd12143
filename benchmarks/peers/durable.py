"""What a batch costs on Temporal, beside a bare workflow with the same activities.

The tools do nothing, so all of the time is overhead. The client and the worker share this process,
and Temporal's development server runs on loopback. Drivers take turns, and figures are medians.
"""

import asyncio
import os
import shutil
import time
from collections.abc import Awaitable, Callable
from datetime import timedelta
from functools import partial
from pathlib import Path
from statistics import linear_regression, median
from uuid import uuid4

from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.worker import Worker

from toolweave import Call, Orchestrator, Results, tool
from toolweave_adapters.temporal import TemporalOrchestrator, create_worker

from .durable_server import temporal_server

ROUNDS = 7
DEPTHS = (1, 2, 4, 8, 16)
WIDTHS = (8, 32)
LOAD = 16, 8
"""Concurrent batches, and the calls of each, for the throughput."""

Driver = Callable[[int, int], Awaitable[object]]


@activity.defn
async def step(value: int) -> int:
    return value + 1


@workflow.defn(sandboxed=False)
class Bare:
    @workflow.run
    async def run(self, depth: int, width: int) -> list[int]:
        async def chain() -> int:
            value = 0
            for _ in range(depth):
                value = await workflow.execute_activity(
                    step, value, start_to_close_timeout=timedelta(seconds=30)
                )
            return value

        return list(await asyncio.gather(*(chain() for _ in range(width))))


async def bare(client: Client, depth: int, width: int) -> None:
    values = await client.execute_workflow(
        Bare.run, args=[depth, width], id=uuid4().hex, task_queue="bare"
    )
    assert values == [depth] * width


async def woven(orchestrator: Orchestrator, depth: int, width: int) -> Results:
    calls = [
        Call("", "step", {"value": f"{{{{call:{index + 1 - width}}}}}" if index >= width else 0})
        for index in range(depth * width)
    ]
    results = await orchestrator.run(calls)
    assert [result.value for result in results[-width:]] == [depth] * width
    return results


async def milliseconds(drivers: list[Driver], depth: int, width: int) -> list[float]:
    samples: list[list[float]] = [[] for _ in drivers]
    for _ in range(ROUNDS):
        for driver, times in zip(drivers, samples, strict=True):
            began = time.perf_counter()
            await driver(depth, width)
            times.append((time.perf_counter() - began) * 1000)
    return [median(times) for times in samples]


async def under_load(drivers: list[Driver]) -> tuple[list[float], list[float]]:
    """Each driver's calls a second, and this process's CPU milliseconds a call."""
    batches, width = LOAD
    rates: list[list[float]] = [[] for _ in drivers]
    costs: list[list[float]] = [[] for _ in drivers]
    for _ in range(ROUNDS):
        for index, driver in enumerate(drivers):
            began, cpu = time.perf_counter(), time.process_time()
            await asyncio.gather(*(driver(1, width) for _ in range(batches)))
            rates[index].append(batches * width / (time.perf_counter() - began))
            costs[index].append((time.process_time() - cpu) * 1000 / (batches * width))
    return list(map(median, rates)), list(map(median, costs))


def row(name: str, figures: list[float]) -> None:
    local, plain, durable = figures
    print(f"| {name} | {local:,.2f} | {plain:,.1f} | {durable:,.1f} | {durable / plain:.2f} |")


async def main(address: str) -> None:
    client = await Client.connect(address)
    local = Orchestrator([tool(step, reads=[])])
    durable = TemporalOrchestrator(local, client)
    drivers: list[Driver] = [partial(woven, local), partial(bare, client), partial(woven, durable)]
    peer = Worker(client, task_queue="bare", workflows=[Bare], activities=[step])
    async with create_worker(local, client), peer:
        for driver in drivers:
            await driver(2, 8)
        print("| | In process | Bare workflow | toolweave on Temporal | Ratio to bare |")
        print("|---|--:|--:|--:|--:|")
        chains = [await milliseconds(drivers, depth, 1) for depth in DEPTHS]
        for depth, figures in zip(DEPTHS, chains, strict=True):
            row(f"Chain of {depth}, ms", figures)
        fits = [linear_regression(DEPTHS, times) for times in zip(*chains, strict=True)]
        row("**Added per level, ms**", [fit.slope for fit in fits])
        for width in WIDTHS:
            row(f"{width} independent calls, ms", await milliseconds(drivers, 1, width))
        rates, costs = await under_load(drivers)
        row(f"Calls a second, {LOAD[0]} batches of {LOAD[1]} at once", rates)
        row("Client and worker CPU a call, ms", costs)
        results = await woven(durable, DEPTHS[-1], 1)
    info = (await client.get_workflow_handle(f"toolweave-{results.id}").describe()).raw_info
    events, size = (
        total / len(results) for total in (info.history_length, info.history_size_bytes)
    )
    print(f"\nA chained call adds {events:.1f} events and {size:,.0f} bytes to the history.")


if __name__ == "__main__":
    services = Path(__file__).parents[2] / ".services" / "bin"
    program = shutil.which("temporal", path=f"{os.environ['PATH']}{os.pathsep}{services}")
    if program is None:
        raise SystemExit("temporal is not installed; .ci/services installs it")
    with temporal_server(program) as served:
        asyncio.run(main(served))
