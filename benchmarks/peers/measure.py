"""What the benchmarks share: timing, tables and a provider's message."""

import gc
import json
import statistics
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import Any

from toolweave import Call

Work = Callable[[], Awaitable[object]]


async def cpu_seconds(works: Mapping[str, Work], rounds: int = 9) -> dict[str, float]:
    """The median CPU time of each piece of work.

    They take turns, so that a busy spell of the machine falls on all of them.
    """
    repeats = {name: await repeats_for(work, 0.04) for name, work in works.items()}
    # Collections stay on, as in production, but need not walk every library that was imported.
    gc.collect()
    gc.freeze()
    samples: dict[str, list[float]] = {name: [] for name in works}
    for _ in range(rounds):
        for name, work in works.items():
            samples[name].append(await timed(work, repeats[name]))
    return {name: statistics.median(times) for name, times in samples.items()}


async def repeats_for(work: Work, seconds: float) -> int:
    """Warms the work up, and says how many runs of it take about this much CPU."""
    await work()
    return max(1, int(seconds / await timed(work, 2)))


async def timed(work: Work, repeats: int) -> float:
    """The mean CPU seconds of one run, in all threads."""
    began = time.process_time()
    for _ in range(repeats):
        await work()
    time.sleep(0.005)  # or a thread that the work has woken, such as an exporter, bills the next
    return (time.process_time() - began) / repeats


def batch_of(specs: Iterable[tuple[str, Mapping[str, Any]]]) -> list[Call]:
    return [Call(f"call_{n}", name, json.dumps(given)) for n, (name, given) in enumerate(specs, 1)]


def chat_message(calls: Iterable[Call]) -> dict[str, Any]:
    written = [
        {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": c.arguments}}
        for c in calls
    ]
    return {"role": "assistant", "content": None, "tool_calls": written}


def print_table(title: str, head: Sequence[object], rows: Iterable[Sequence[object]]) -> None:
    print(f"\n{title}\n")
    for row in (head, ["---"] * len(head), *rows):
        print("| " + " | ".join(map(str, row)) + " |")
