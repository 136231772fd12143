"""Scripts of many shapes and sizes through `Session.run`, each beside its longest chain.

Tool latency is simulated by sleeping. The chain is the number of calls in it times the shortest
sleep of the run, so what the clock oversleeps is not counted against the script. A stall is how
late a 5 ms timer fired on the same loop. Figures are medians.
"""

import asyncio
import time
from collections.abc import AsyncIterator
from statistics import median
from typing import Any, NamedTuple

from peers.measure import print_table
from peers.scripts_cases import COUNTED, TIMED, Shop, cpu_of_children
from toolweave import Call, Orchestrator, tool
from toolweave_adapters.scripts import Session

ROUNDS = 5
LOOP = next(iter(TIMED.values()))
NESTED = "def f0(n): return get_customer(get_order(n)['customer'])\n" + "".join(
    f"def f{n + 1}(n): return f{n}(n)\n" for n in range(40)
)
WHILE = "n = 0\nwhile n < 10:\n    get_customer(get_order(n)['customer'])\n    n += 1"
LONG = "".join(f"x{n} = get_customer({n})\n" for n in range(3000))


class Shape(NamedTuple):
    """A script whose longest chain has `chain` calls of `seconds`, run after `before`."""

    code: str
    chain: int
    seconds: float = 0.1
    before: str = ""
    sessions: int = 1
    streamed: bool = False


SHAPES = {
    "One line, no call": Shape("1 + 1", 0),
    "One call": Shape("get_customer(1)", 1),
    "Loop of 10, dependent step": Shape(LOOP, 2),
    "The same in a `while`": Shape(WHILE, 2),
    "The same through 40 functions": Shape(f"{NESTED}[f40(n) for n in range(10)]", 2),
    "The same after reading 1 MB": Shape(f"data = rows(10_000){LOOP}", 2),
    "The same in a session of 10 MB": Shape(LOOP, 2, before="data = rows(100_000)"),
    "The same in 200 sessions at once": Shape(LOOP, 2, sessions=200),
    "3,000 lines, each a read": Shape(LONG, 1),
    "The same, streamed": Shape(LONG, 1, streamed=True),
}


async def rows(count: int) -> list[dict[str, Any]]:
    return [{"id": n, "text": "x" * 80} for n in range(count)]


async def lines_of(code: str) -> AsyncIterator[str]:
    for line in code.splitlines(keepends=True):
        await asyncio.sleep(0)
        yield line


def orchestrator_of(shop: Shop) -> Orchestrator:
    functions: list[Any] = [shop.get_order, shop.get_customer, rows]
    return Orchestrator([tool(one, read_only=True) for one in functions])


def cpu() -> float:
    return time.process_time() + cpu_of_children()


async def measure(shape: Shape, watch: bool) -> tuple[float, ...]:
    """The chain, the time, the CPU, and with `watch` the longest stall, all in seconds."""
    shop, stalls = Shop(), [0.0]
    orchestrator = orchestrator_of(shop)
    sessions = [Session(orchestrator) for _ in range(shape.sessions)]
    for session in sessions if shape.before else ():
        await session.run(shape.before)

    async def tick() -> None:
        while watch:
            due = time.perf_counter() + 0.005
            await asyncio.sleep(0.005)
            stalls.append(time.perf_counter() - due)

    shop.seconds, ticking = shape.seconds, asyncio.create_task(tick())
    began, used = time.perf_counter(), cpu()
    runs = (one.run(lines_of(shape.code) if shape.streamed else shape.code) for one in sessions)
    outcomes = await asyncio.gather(*runs)
    seconds, used = time.perf_counter() - began, cpu() - used
    ticking.cancel()
    assert all(one.ok for one in outcomes), outcomes[0].error
    return shape.chain * min(shop.slept, default=0), seconds, used, max(stalls)


async def chain_in_batch(calls: int, seconds: float) -> float:
    """The CPU of the same chain without a script, which includes waking from each sleep."""
    shop = Shop()
    orchestrator, shop.seconds, used = orchestrator_of(shop), seconds, cpu()
    async with orchestrator.open() as batch:
        for n in range(calls):
            await batch.submit(Call(str(n), "get_customer", {"id": n}))
    return cpu() - used


async def main() -> None:
    await measure(Shape(LOOP, 2), watch=False)  # imports and caches
    table = []
    for name, shape in SHAPES.items():
        runs = [await measure(shape, watch=False) for _ in range(ROUNDS)]
        stall = median([(await measure(shape, watch=True))[3] for _ in range(3)])
        figures = (*map(median, list(zip(*runs, strict=True))[:3]), stall)
        table.append([name, *(f"{one * 1e3:,.0f}" for one in figures)])
    print_table("Milliseconds", ["Script", "Chain", "Time", "CPU with Monty", "Stall"], table)

    table, calls = [], 500
    for seconds in (0, 0.002):
        shape = Shape(COUNTED["Chain"].format(calls=calls), calls, seconds)
        pairs = [
            (await chain_in_batch(calls, seconds), (await measure(shape, watch=False))[2])
            for _ in range(ROUNDS)
        ]
        batch, script = (median(side) / calls * 1e6 for side in zip(*pairs, strict=True))
        table.append(
            [f"{seconds * 1e3:g}", f"{batch:.0f}", f"{script:.0f}", f"{script / batch:.1f}x"]
        )
    head = ["Tool's ms", "Open batch", "Script, with Monty", "Ratio"]
    print_table(f"CPU µs per call in a chain of {calls}", head, table)


if __name__ == "__main__":
    asyncio.run(main())
