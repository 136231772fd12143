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


def reference(calls: Sequence[Call]) -> tuple[float, dict[int, str]]:
    """The longest chain's seconds, and what each call sees in a serial run."""
    written: dict[str, float] = defaultdict(float)
    touched: dict[str, float] = defaultdict(float)
    texts: dict[str, str] = defaultdict(str)
    seen = {}
    for call in calls:
        path, n, ms = arguments(call).values()
        seen[n] = texts[path]
        if call.name == "edit":
            written[path] = touched[path] = touched[path] + ms
            texts[path] += f"{n};"
        else:
            touched[path] = max(touched[path], written[path] + ms)
    return max(touched.values()) / 1000, seen


def runners(folder: Path, seen: dict[int, str]) -> dict[str, Runner]:
    async def read(path: str, n: int, ms: float) -> str:
        """Read a file."""
        seen[n] = (folder / path).read_text()
        await asyncio.sleep(ms / 1000)
        return seen[n]

    async def edit(path: str, n: int, ms: float) -> str:
        """Add to a file."""
        (folder / path).write_text(await read(path, n, ms) + f"{n};")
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


async def total(name: str, batches: list[list[Call]]) -> str | float:
    """Seconds for all the batches, or a note that a call saw what no serial run shows it."""
    seconds = 0.0
    seen: dict[int, str] = {}
    with tempfile.TemporaryDirectory() as folder:
        run = runners(Path(folder), seen)[name]
        for index, calls in enumerate([batches[0][:2], *batches]):
            for n in range(FILES):
                Path(folder, f"{n}.txt").write_text("")
            seen.clear()
            began = time.perf_counter()
            await run(calls)
            seconds += (time.perf_counter() - began) * bool(index)  # the first only warms up
            if seen != reference(calls)[1]:
                return "wrong"
    return seconds


async def main() -> None:
    names = list(runners(Path(), {}))
    rows: list[list[str]] = [[name] for name in ("The longest chain", *names)]
    for edits, files in SHAPES.values():
        batches = [draw(seed, edits, files) for seed in range(BATCHES if 0 < edits < 1 else 3)]
        chain = sum(reference(calls)[0] for calls in batches)
        times = [chain, *[await total(name, batches) for name in names]]
        for row, seconds in zip(rows, times, strict=True):
            if not isinstance(seconds, str):
                seconds = f"{seconds / len(batches) * 1000:.0f} ({seconds / chain:.3f})"
            row.append(seconds)
    title = "Mean ms per batch of 12 (times the longest chain), simulated latency"
    print_table(title, ["", *SHAPES], rows)


if __name__ == "__main__":
    asyncio.run(main())
