"""What each provider format costs, whole and streamed, beside the orchestrator alone.

    PYTHONPATH=benchmarks:tests python -m peers.tasks_formats

The responses come from the builders that the tests use. Each figure is the least CPU time of
several rounds.
"""

import asyncio
import json
import time
from collections.abc import Awaitable, Callable
from functools import partial
from importlib import import_module

from toolweave import Call, Orchestrator, tool

SIZES = (1, 8, 64, 1000)


@tool(reads="item:{key}")
async def look(key: int, text: str = "") -> dict[str, int]:
    await asyncio.sleep(0)
    return {"key": key}


async def least(run: Callable[[], Awaitable[object]], repeats: int, rounds: int = 7) -> float:
    times = []
    for _ in range(rounds):
        began = time.process_time()
        for _ in range(repeats):
            await run()
        times.append((time.process_time() - began) / repeats)
    return min(times)


async def main() -> None:
    wires = import_module("support.wires")
    orchestrator = Orchestrator([look], max_argument_size=2_000_000)
    print(f"| CPU µs per call, batch of | {' | '.join(map(str, SIZES))} |\n|---{'|--:' * 4}|")
    rows: dict[str, list[str]] = {}
    for size in SIZES:
        calls = [(f"call_{n}", "look", {"key": n}) for n in range(size)]
        bare = [Call(id, name, json.dumps(arguments)) for id, name, arguments in calls]
        runs = {"orchestrator alone": partial(orchestrator.run, bare)}
        for wire in wires.WIRES:
            adapter = wire.adapter(orchestrator)
            runs[f"{wire}, whole"] = partial(adapter.run, wire.whole(calls))
            runs[f"{wire}, streamed"] = partial(adapter.run, list(wire.stream(calls)))
        for name, run in runs.items():
            seconds = await least(run, max(1, 400 // size))
            rows.setdefault(name, []).append(f"{seconds / size * 1e6:.1f}")
    for name, cells in rows.items():
        print(f"| {name} | {' | '.join(cells)} |")

    print("\n| One argument in 4-byte fragments, ms | 250 kB | 1 MB | Ratio |\n|---|--:|--:|--:|")
    for wire in (*wires.WIRES[:3], wires.VERTEX, wires.BEDROCK):
        times = []
        for length in (250_000, 1_000_000):
            call = ("a", "look", {"key": 1, "text": "f(x) {y}; " * (length // 10)})
            events = list(wire.stream([call], split=wires.every(4)))
            times.append(await least(partial(wire.adapter(orchestrator).run, events), 1, 2))
        small, large = times
        print(f"| {wire} | {small * 1e3:.0f} | {large * 1e3:.0f} | {large / small:.1f} |")


if __name__ == "__main__":
    asyncio.run(main())
