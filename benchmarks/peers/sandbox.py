"""What a call costs in another process, and what two workers gain on CPU-bound calls."""

import asyncio
import importlib
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

from toolweave import Call, Orchestrator, tool
from toolweave_adapters.sandbox import Sandbox, Workers

ROUNDS = 9
STEPS = 8_000_000

# A module of its own, because what a tool's module imports is most of a sandboxed call's cost.
SOURCE = """
def echo(text: str) -> str:
    return text

def burn(steps: int) -> int:
    return sum(step * step for step in range(steps)) % 1000
"""

Case = Callable[[], Awaitable[object]]


def batch(fn: Callable[..., Any], sandbox: Any, arguments: dict[str, Any], calls: int = 1) -> Case:
    orchestrator = Orchestrator([tool(fn, reads=[], sandbox=sandbox)])

    async def run() -> None:
        results = await orchestrator.run([Call("", fn.__name__, arguments)] * calls)
        assert all(result.ok for result in results), results

    return run


async def table(title: str, cases: dict[str, Case], ratio: str, faster: bool = False) -> None:
    """Time the cases in turn, so that noise falls on all alike. The first is the baseline."""
    times: dict[str, list[float]] = {name: [] for name in cases}
    for _ in range(ROUNDS + 1):
        for name, case in cases.items():
            started = time.perf_counter()
            await case()
            times[name].append(time.perf_counter() - started)
    baseline = statistics.median(next(iter(times.values()))[1:])
    print(f"| {title} | first, ms | median of {ROUNDS} more, ms | {ratio} |")
    print("|---|--:|--:|--:|")
    for name, (first, *rest) in times.items():
        median = statistics.median(rest)
        times_over = baseline / median if faster else median / baseline
        print(f"| {name} | {first * 1e3:.1f} | {median * 1e3:.2f} | {times_over:.3g}x |")
    print()


async def main(folder: Path) -> None:
    (folder / "plain_tools.py").write_text(SOURCE)
    (folder / "decorated_tools.py").write_text(
        "from toolweave import tool\n" + SOURCE.replace("def ", "@tool(reads=[])\ndef ")
    )
    sys.path.insert(0, str(folder))
    plain, decorated = map(importlib.import_module, ("plain_tools", "decorated_tools"))
    loop = asyncio.get_running_loop()
    small, large = {"text": "hello"}, {"text": "x" * 500_000}

    async def bare() -> None:
        await (await asyncio.create_subprocess_exec(sys.executable, "-I", "-c", "pass")).wait()

    with ProcessPoolExecutor(2, get_context("spawn")) as pool:
        await table(
            "One call",
            {
                "`python -c pass`": bare,
                "in a thread of the host": batch(plain.echo, None, small),
                "`ProcessPoolExecutor` alone": lambda: loop.run_in_executor(pool, plain.echo, "hi"),
                "`Workers`": batch(plain.echo, Workers(), small),
                "`Workers`, 500 kB each way": batch(plain.echo, Workers(), large),
                "`Sandbox`": batch(plain.echo, Sandbox(), small),
                "`Sandbox`, 500 kB each way": batch(plain.echo, Sandbox(), large),
                "`Sandbox`, module uses `@tool`": batch(decorated.echo.fn, Sandbox(), small),
            },
            "against starting Python",
        )
        steps = {"steps": STEPS}
        await table(
            "Two CPU-bound calls",
            {
                "`Workers(1)`": batch(plain.burn, Workers(1), steps, 2),
                "threads of the host": batch(plain.burn, None, steps, 2),
                "`ProcessPoolExecutor(2)` alone": lambda: asyncio.gather(
                    *(loop.run_in_executor(pool, plain.burn, STEPS) for _ in range(2))
                ),
                "`Workers(2)`": batch(plain.burn, Workers(2), steps, 2),
            },
            "speed-up",
            faster=True,
        )


if __name__ == "__main__":
    os.environ["PATH"] += os.pathsep + str(Path(__file__).parents[2] / ".services" / "bin")
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run(main(Path(scratch)))
