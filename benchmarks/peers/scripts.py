"""Scripts beside pydantic-ai's `CodeMode`, with its `eager` and `speculate` options on.

    python -m venv /tmp/code-mode
    /tmp/code-mode/bin/pip install 'pydantic-ai-harness[code-mode]==0.81.*'
    PYTHONPATH=benchmarks python -m peers.scripts --peer /tmp/code-mode/bin/python

`CodeMode` pins an older pydantic-ai, hence the environment. Each side runs in a process of its own,
and they take turns. A run is one whole agent loop: a scripted model streams the script at once, and
answers when it has the result. Tool latency is simulated by sleeping. Figures are medians.
"""

import argparse
import asyncio
import json
import os
import subprocess
import sys
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median
from types import SimpleNamespace
from typing import Any

from peers.measure import print_table
from peers.scripts_cases import COUNTED, EDITS, TIMED, Shop, pieces, serve
from toolweave import Orchestrator, tool
from toolweave_adapters import OpenAIChat

Side = Callable[[str, float], dict[str, Any]]
SIZES = (500, 5000)


async def serve_ours() -> None:
    shop = Shop()
    reads = [tool(one, read_only=True) for one in (shop.get_order, shop.get_customer)]
    append = tool(shop.append, writes="doc:{path}", confirm=False)
    chat = OpenAIChat(Orchestrator([*reads, append]), scripts="only")

    async def run(code: str) -> None:
        async def chunks(messages: list[Any]) -> AsyncIterator[Any]:
            def chunk(delta: Any, finish_reason: str | None = None) -> Any:
                return {"choices": [{"delta": delta, "finish_reason": finish_reason}]}

            if messages[-1]["role"] == "tool":
                assert messages[-1]["content"].startswith('{"ok":true'), messages[-1]
                yield chunk({"content": "Done."}, "stop")
                return
            yield chunk(
                {"tool_calls": [{"index": 0, "id": "a", "function": {"name": "run_script"}}]}
            )
            for piece in pieces(code):
                yield chunk({"tool_calls": [{"index": 0, "function": {"arguments": piece}}]})
            yield chunk({}, "tool_calls")

        async def create(*, messages: list[Any], **_: Any) -> AsyncIterator[Any]:
            return chunks(messages)

        client = SimpleNamespace(chat=SimpleNamespace(completions=SimpleNamespace(create=create)))
        await chat.run_agent(client, "Go.", stream=True)

    await serve(shop, run)


@contextmanager
def side(*command: str) -> Iterator[Side]:
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, env=environment, text=True) as process:

        def run(code: str, seconds: float) -> dict[str, Any]:
            assert process.stdin is not None
            assert process.stdout is not None
            print(json.dumps([code, seconds]), file=process.stdin, flush=True)
            figures: dict[str, Any] = json.loads(process.stdout.readline())
            return figures

        run(next(iter(TIMED.values())), 0)  # imports and caches
        yield run


def medians(
    sides: Mapping[str, Side], code: str, seconds: float, calls: int, rounds: int
) -> list[dict[str, float]]:
    runs = [[run(code, seconds) for run in sides.values()] for _ in range(rounds)]
    assert all(one["calls"] == calls for both in runs for one in both), runs
    names = ("seconds", "cpu", "workers", "sleep")
    return [{n: median(one[n] for one in own) for n in names} for own in zip(*runs, strict=True)]


def report(sides: Mapping[str, Side], latency: float, rounds: int) -> None:
    ratio = ["Ratio"] * (len(sides) > 1)

    def cells(values: list[float]) -> list[str]:
        return [f"{one:,.0f}" for one in values] + [f"{values[-1] / values[0]:.2f}x" for _ in ratio]

    rows = []
    for name, code in TIMED.items():
        figures = medians(sides, code, latency, 20, rounds)
        chain = f"{2 * figures[0]['sleep'] * 1e3:.0f}"  # two calls, as briefly as any did sleep
        rows.append([name, chain, *cells([one["seconds"] * 1e3 for one in figures])])
    head = ["Script", "Chain", *sides, *ratio]
    print_table(f"Milliseconds, with tools of {latency:g} s", head, rows)

    rows = []
    for name, template in COUNTED.items():
        for calls in SIZES:
            figures = medians(sides, template.format(calls=calls), 0, calls, rounds)
            own = [one["cpu"] / calls * 1e6 for one in figures]
            total = [(one["cpu"] + one["workers"]) / calls * 1e6 for one in figures]
            rows.append([f"{name} of {calls:,}", *cells(own), *cells(total)])
    with_workers = [f"{name}, with Monty" for name in sides]
    head = ["Script", *sides, *ratio, *with_workers, *ratio]
    print_table("CPU µs per call of a tool that only yields", head, rows)

    lost = [sum(len(run(EDITS, 0.01)["text"]) < 2 for _ in range(10)) for run in sides.values()]
    print_table("Two gathered edits of one file", ["", *sides], [["Updates lost in 10", *lost]])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Scripts beside pydantic-ai's CodeMode.")
    parser.add_argument("--peer", help="a Python that has pydantic-ai-harness[code-mode]")
    parser.add_argument("--latency", type=float, default=0.1)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.serve:
        sys.exit(asyncio.run(serve_ours()))
    commands = {"toolweave": [sys.executable, "-m", "peers.scripts", "--serve"]}
    if given.peer:
        commands["CodeMode"] = [given.peer, "-m", "peers.scripts_code_mode"]
    else:
        print("Without --peer, only toolweave is measured.")
    with ExitStack() as stack:
        started = {name: stack.enter_context(side(*command)) for name, command in commands.items()}
        report(started, given.latency, given.rounds)
