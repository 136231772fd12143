"""Wall time of batches of reads and edits on real files, with simulated, uneven latency."""

import asyncio
import json
import random
import tempfile
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import Any

from toolweave import Call, Orchestrator, tool
from toolweave_adapters import OpenAIChat
from toolweave_harness.peers import PEERS, driver

from .measure import batch_of, chat_message, print_table

BATCHES, CALLS, FILES = 10, 12, 10
MEDIAN_MS, SPREAD = 50, 0.6
SHAPES = {"Mixed": (1 / 3, FILES), "All reads": (0.0, FILES), "Edits of one file": (1.0, 1)}

Runner = Callable[[Sequence[Call]], Awaitable[object]]


def draw(seed: int, edits: float, files: int) -> list[Call]:
    rng = random.Random(seed)
    return batch_of(
        (
            "edit" if rng.random() < edits else "read",
            {
                "path": f"{rng.randrange(files)}.txt",
                "n": n,
                "ms": MEDIAN_MS * rng.lognormvariate(0, SPREAD),
            },
        )
        for n in range(CALLS)
    )


def arguments(call: Call) -> Any:
    return json.loads(str(call.arguments))


def reference(calls: Sequence[Call], took: dict[int, float]) -> tuple[float, dict[int, str]]:
    """The longest chain, given what each call `took`, and what each sees in a serial run."""
    written: dict[str, float] = defaultdict(float)
    touched: dict[str, float] = defaultdict(float)
    texts: dict[str, str] = defaultdict(str)
    seen = {}
    for call in calls:
        path, n, _ = arguments(call).values()
        seen[n] = texts[path]
        if call.name == "edit":
            written[path] = touched[path] = touched[path] + took[n]
            texts[path] += f"{n};"
        else:
            touched[path] = max(touched[path], written[path] + took[n])
    return max(touched.values()), seen


def runners(folder: Path, seen: dict[int, str], took: dict[int, float]) -> dict[str, Runner]:
    async def read(path: str, n: int, ms: float) -> str:
        """Read a file."""
        began = time.perf_counter()
        seen[n] = (folder / path).read_text()
        await asyncio.sleep(ms / 1000)
        took[n] = time.perf_counter() - began
        return seen[n]

    async def edit(path: str, n: int, ms: float) -> str:
        """Add to a file."""
        began = time.perf_counter()
        (folder / path).write_text(await read(path, n, ms) + f"{n};")
        took[n] = time.perf_counter() - began
        return "done"

    async def lock_per_key(calls: Sequence[Call]) -> None:
        locks: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

        async def one(call: Call) -> None:
            async with locks[arguments(call)["path"]]:
                await (edit if call.name == "edit" else read)(**arguments(call))

        await asyncio.gather(*map(one, calls))

    tools = [
        tool(read, reads="file:{path}", root=folder),
        tool(edit, writes="file:{path}", root=folder, confirm=False),
    ]
    chat = OpenAIChat(Orchestrator(tools))
    return {
        "toolweave": lambda calls: chat.run(chat_message(calls)),
        "A lock per key": lock_per_key,
        **{f"{p}, made safe": driver(p, [read, edit], safe=True, writes=["edit"]) for p in PEERS},
    }


async def timed(name: str, batches: list[list[Call]]) -> str:
    """Mean ms and their ratio to the longest chain, unless a call saw what it should not have.

    The chain is made of the time spent inside the tools in this very run. A sleep overshoots by
    about a millisecond, which is the event loop's doing and not the runner's.
    """
    seconds = chain = 0.0
    seen: dict[int, str] = {}
    took: dict[int, float] = {}
    with tempfile.TemporaryDirectory() as folder:
        run = runners(Path(folder), seen, took)[name]
        for index, calls in enumerate([batches[0][:2], *batches]):
            for n in range(FILES):
                Path(folder, f"{n}.txt").write_text("")
            seen.clear()
            began = time.perf_counter()
            await run(calls)
            spent = time.perf_counter() - began
            longest, expected = reference(calls, took)
            if seen != expected:
                return "wrong"
            if index:  # the first only warms up
                seconds, chain = seconds + spent, chain + longest
    return f"{seconds / len(batches) * 1000:.0f} ({seconds / chain:.3f})"


def asked_for(batches: list[list[Call]]) -> str:
    """Mean ms of the longest chain, if every sleep took just what it was asked to."""
    chains = [
        reference(calls, {one["n"]: one["ms"] for one in map(arguments, calls)})[0]
        for calls in batches
    ]
    return f"{sum(chains) / len(chains):.0f}"


async def main() -> None:
    shapes = [
        [draw(seed, edits, files) for seed in range(BATCHES if 0 < edits < 1 else 3)]
        for edits, files in SHAPES.values()
    ]
    rows = [["The longest chain of sleeps asked for", *map(asked_for, shapes)]]
    for name in runners(Path(), {}, {}):
        rows.append([name, *[await timed(name, batches) for batches in shapes]])
    title = "Mean ms per batch of 12 (times the longest chain as run), simulated latency"
    print_table(title, ["", *SHAPES], rows)


if __name__ == "__main__":
    asyncio.run(main())
