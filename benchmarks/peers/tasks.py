"""Whole tasks, from question to answer, in four ways of calling tools.

    PYTHONPATH=benchmarks python -m peers.tasks [--data FOLDER] [--tokenizer tokenizer.json]

This replays what one model wrote for the same public tasks in each way, through `run_agent` with
streaming, on tools that answer as they did then. So the turns are the model's own, and the prompts
are what toolweave sends today. All latency is simulated, in virtual time, and each call takes as
long in every way. Every turn is charged for its whole prompt, definitions included, with no cache.
A round is one tool latency, counted with equal latencies and a model that takes no time.
"""

import argparse
import asyncio
import math
from collections import Counter
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest.mock import patch

from peers.measure import print_table
from peers.scripts_data import RecordedTools, Task, read_tasks, signature
from peers.tasks_model import Count, Latency, Model, Pace, VirtualLoop, Written, compact, estimate
from toolweave import Orchestrator
from toolweave_adapters import OpenAIChat

WAYS: dict[str, tuple[str, dict[str, Any]]] = {
    "calls": ("Parallel calls", {"references": False}),
    "references": ("References", {"references": True}),
    "awaited": ("Code with `await` and `gather`", {"scripts": "only"}),
    "scripts": ("Sequential scripts", {"scripts": "only"}),
}
PACES = {"fast": Pace(0.3, 30_000, 200), "slow": Pace(1.5, 5_000, 40)}
INSTANT = Pace(0, math.inf, math.inf)


def written(turn: dict[str, Any], as_script: bool) -> list[Written]:
    if as_script:
        return [("run_script", compact({"code": turn["wrote"]}))]
    lines = (line.partition(" ") for line in turn["wrote"].splitlines())
    return [(name, arguments) for name, _, arguments in lines]


async def replay(task: Task, way: str, pace: Pace, latency: Latency, count: Count) -> Counter[str]:
    options, recorded = WAYS[way][1], RecordedTools(task, latency.of)
    turns = [written(turn, "scripts" in options) for turn in task["turns"]]
    model = Model(turns, task["answer"], pace, count)
    chat = OpenAIChat(Orchestrator(recorded.tools), **options)
    loop = asyncio.get_running_loop()
    began = loop.time()
    run = await chat.run_agent(model, task["prompt"], stream=True, max_turns=len(turns) + 1)
    assert run.text == task["answer"], task["task"]
    made = Counter(recorded.made)
    calls = [call for turn in task["turns"] for call in turn["calls"]]
    expected = Counter(signature(call["name"], call["arguments"]) for call in calls)
    assert not expected - made, (way, task["task"], expected - made)
    return Counter(
        {
            "Solved": task["solved"],
            "Tool turns": len(turns),
            "Calls": len(calls),
            "Wasted calls": (made - expected).total(),
            "Tokens written": model.written,
            "Tokens of results": model.results,
            "Tokens of definitions": model.definitions,
            "Tokens read": model.read,
            "Milliseconds": round((loop.time() - began) * 1000),
        }
    )


async def main(data: Path, latency: Latency, count: Count) -> None:
    rows, seconds = [], {}
    for way, (label, _) in WAYS.items():
        tasks = list(read_tasks(data / "tasks", way))
        for name, pace in PACES.items():
            total: Counter[str] = Counter()
            for task in tasks:
                total.update(await replay(task, way, pace, latency, count))
            seconds[way, name] = total.pop("Milliseconds") / 1000 / len(tasks)
        for task in tasks:
            stepped = await replay(task, way, INSTANT, Latency(1, 0, 0), count)
            total["Rounds"] += round(stepped["Milliseconds"] / 1000)
        rows.append([label, *(f"{value:,}" for value in total.values())])
    print_table(f"Totals over {len(tasks)} tasks", ["The model writes", *total], rows)

    paces = (
        f"{name}: {pace.first_token} s to the first token, {pace.reading:,.0f} tokens read and "
        f"{pace.writing:.0f} written a second"
        for name, pace in PACES.items()
    )
    title = (
        f"Simulated seconds per task ({'; '.join(paces)}). Tool calls take {latency.mean} s on "
        f"average, log-normal with sigma {latency.spread} and seed {latency.seed}."
    )

    def timed(way: str, pace: str) -> str:
        return f"{seconds[way, pace]:.2f} ({seconds['calls', pace] / seconds[way, pace]:.2f}x)"

    rows = [[label, *(timed(way, pace) for pace in PACES)] for way, (label, _) in WAYS.items()]
    print_table(title, ["The model writes", *(f"A {name} model" for name in PACES)], rows)


def counter(file: str | None) -> Count:
    if file is None:
        print("Tokens are estimated from words, digits and marks; --tokenizer counts them.")
        return cache(estimate)
    tokenizer = import_module("tokenizers").Tokenizer.from_file(file).compile()
    return cache(lambda text: len(tokenizer.encode(text, add_special_tokens=False).ids))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Whole tasks, in four ways of calling tools.")
    parser.add_argument("--data", type=Path, default=Path(__file__).parents[3] / "shared" / "data")
    parser.add_argument("--tokenizer", help="a tokenizer.json; needs tokenizers 1.0")
    parser.add_argument("--tool", type=float, default=0.4, help="mean seconds of a tool call")
    parser.add_argument("--spread", type=float, default=1.0, help="sigma of the tools' latency")
    parser.add_argument("--seed", type=int, default=1)
    given = parser.parse_args()
    if not (given.data / "tasks").is_dir():
        parser.exit(message=f"{given.data / 'tasks'} is absent, so there is nothing to replay.\n")
    # On a busy machine a script would move to a thread, which virtual time does not wait for.
    on_the_loop = {"_LONGEST_QUICK_STEP": 60, "_LOOP_SECONDS": 60}
    with (
        patch.multiple("toolweave_adapters.scripts._workers", **on_the_loop),  # type: ignore[call-overload]
        asyncio.Runner(loop_factory=VirtualLoop) as runner,
    ):
        chosen = Latency(given.tool, given.spread, given.seed)
        runner.run(main(given.data, chosen, counter(given.tokenizer)))
