"""Growth with the size of a batch, memory per waiting call, and start-up time."""

import asyncio
import compileall
import gc
import os
import subprocess
import sys
import time
import tracemalloc
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import toolweave
from toolweave import Call, Limit, Orchestrator, tool

from .measure import Work, batch_of, cpu_seconds, print_table


async def touch(key: str, value: Any = None) -> str:
    await asyncio.sleep(0)
    return key


async def give(size: int) -> Any:
    return {"rows": [{"id": f"k{n}", "text": "x" * 80} for n in range(size)]}


ORCHESTRATOR = Orchestrator(
    [
        tool(touch, name="read", reads="k:{key}"),
        tool(touch, name="write", writes="k:{key}", confirm=False),
        tool(touch, name="file", writes="file:{key}", confirm=False),
        tool(touch, name="survey", read_only=True),
        tool(touch, name="capped", reads="k:{key}", limit=Limit(concurrency=4)),
        tool(touch, name="rated", reads="k:{key}", limit=Limit(rate=50, per=0.0001)),
        tool(give, reads=[]),
    ],
    max_items=10_000,
)

Spec = tuple[str, dict[str, Any]]
SHAPES: dict[str, Callable[[int, int], Spec]] = {
    "Wide": lambda n, _: ("read", {"key": f"k{n}"}),
    "Chained": lambda n, _: ("read", {"key": f"{{{{call:{n}}}}}" if n else "k"}),
    "Writes of one key": lambda n, _: ("write", {"key": "k"}),
    "Writes of one file": lambda n, _: ("file", {"key": "k"}),
    "Mixed": lambda n, _: (["read", "write", "read"][n % 3], {"key": f"k{n * 7 % 50}"}),
    "Writes, then reads of anything": lambda n, size: (
        "write" if 2 * n < size else "survey",
        {"key": f"k{n}"},
    ),
    "Keys from references": lambda n, size: (
        ("write", {"key": f"{{{{call:1.rows[{n}].id}}}}"}) if n else ("give", {"size": size})
    ),
    "Behind a concurrency cap": lambda n, _: ("capped", {"key": f"k{n}"}),
    "Behind a rate": lambda n, _: ("rated", {"key": f"k{n}"}),
}


async def run_all(batches: list[list[Call]]) -> None:
    for results in await asyncio.gather(*map(ORCHESTRATOR.run, batches)):
        assert all(result.ok for result in results)


def workloads(size: int) -> dict[str, list[list[Call]]]:
    found = {name: [batch_of(make(n, size) for n in range(size))] for name, make in SHAPES.items()}
    found["`[each]`"] = [
        batch_of([("give", {"size": size}), ("read", {"key": "{{call:1.rows[each].id}}"})])
    ]
    for name, keys in (("Batches of 5 at once", size), ("Batches of 5 on 10 keys", 10)):
        found[name] = [
            batch_of((["read", "write"][n % 2], {"key": f"k{n % keys}"}) for n in range(at, at + 5))
            for at in range(0, size, 5)
        ]
    return found


async def growth() -> None:
    small, large = workloads(500), workloads(5000)
    rows = []
    for name in small:
        works: dict[str, Work] = {
            "small": partial(run_all, small[name]),
            "large": partial(run_all, large[name]),
        }
        seconds = await cpu_seconds(works, rounds=5)
        few, many = seconds["small"] / 500 * 1e6, seconds["large"] / 5000 * 1e6
        rows.append([name, f"{few:.0f}", f"{many:.0f}", f"{many / few:.2f}"])
    print_table("CPU µs per call", ["Shape", "500 calls", "5,000 calls", "Ratio"], rows)


async def paths() -> None:
    rows = 100_000
    big = [("give", {"size": rows})]
    parts = [("read", {"key": f"{{{{call:1.rows[{n}].id}}}}"}) for n in range(100)]
    eight, many = (batch_of(SHAPES["Mixed"](n, size) for n in range(size)) for size in (8, 1000))

    async def plan(calls: list[Call]) -> object:
        return ORCHESTRATOR.plan(calls).graph

    def blocking() -> None:
        for _ in range(100):
            ORCHESTRATOR.run_sync(eight)

    seconds = await cpu_seconds(
        {
            "A call that returns 10 MB": partial(run_all, [batch_of(big)]),
            "The same, and 100 references into it": partial(run_all, [batch_of(big + parts)]),
            "`run`, 8 mixed calls": partial(ORCHESTRATOR.run, eight),
            "`run_sync`, the same": partial(asyncio.to_thread, blocking),
            "`plan(...).graph`, the same": partial(plan, eight),
            "`plan(...).graph`, 1,000 mixed calls": partial(plan, many),
        },
        rounds=3,
    )
    seconds["`run_sync`, the same"] /= 100
    print_table("Other paths", ["", "CPU ms"], ([k, f"{s * 1e3:.2f}"] for k, s in seconds.items()))


async def memory(batches: int = 10_000) -> None:
    release = asyncio.Event()

    async def hold(key: str) -> None:
        await release.wait()

    async def bare() -> None:
        await asyncio.gather(*(hold("k") for _ in range(8)))

    async def bytes_per_call(start: Callable[[int], Any]) -> float:
        release.clear()
        gc.collect()
        tracemalloc.start()
        tasks = [asyncio.ensure_future(start(n)) for n in range(batches)]
        for _ in range(5):
            await asyncio.sleep(0)
        used = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        release.set()
        await asyncio.gather(*tasks)
        return used / batches / 8

    def runner(**declared: Any) -> Callable[[int], Any]:
        orchestrator = Orchestrator([tool(hold, **declared)])
        return lambda n: orchestrator.run(batch_of(("hold", {"key": f"{n}.{i}"}) for i in range(8)))

    task = await bytes_per_call(lambda _: bare())
    rows = [
        ["In a read", await bytes_per_call(runner(reads="k:{key}")) - task],
        ["In a write", await bytes_per_call(runner(writes="k:{key}", confirm=False)) - task],
        ["For a key", await bytes_per_call(runner(writes="k:one", confirm=False))],
        ["For a slot", await bytes_per_call(runner(reads=[], limit=Limit(concurrency=100)))],
    ]
    title = f"Bytes per waiting call beyond its task, {batches:,} batches of 8 at once"
    print_table(title, ["Waiting", "Bytes"], ([name, f"{size:.0f}"] for name, size in rows))


def start_up() -> None:
    for root in ("orchestrator", "adapters", "benchmarks"):
        compileall.compile_dir(Path(toolweave.__file__).parents[2] / root, quiet=1)
    environment = {k: v for k, v in os.environ.items() if k != "PYTHONDONTWRITEBYTECODE"}
    environment |= {"PYDANTIC_AI_NO_VERSION_CHECK": "1", "OPENAI_AGENTS_DISABLE_TRACING": "1"}
    modules = ("toolweave", "toolweave_adapters", "langgraph.prebuilt", "pydantic_ai", "agents")
    commands = {"Python alone": ["-c", "pass"]}
    commands |= {f"`import {module}`": ["-c", f"import {module}"] for module in modules}
    commands["`toolweave --help`"] = ["-m", "toolweave_harness", "--help"]
    best = dict.fromkeys(commands, float("inf"))
    for _ in range(5):
        for name, words in commands.items():
            began = time.perf_counter()
            subprocess.run(
                [sys.executable, *words], check=True, capture_output=True, env=environment
            )
            best[name] = min(best[name], time.perf_counter() - began)
    rows = ([name, f"{seconds * 1e3:.0f}"] for name, seconds in best.items())
    print_table("A fresh process, best of 5", ["", "ms"], rows)


async def main() -> None:
    await growth()
    await paths()
    await memory()
    start_up()


if __name__ == "__main__":
    asyncio.run(main())
