"""The shop's batch run three ways, each on a shop of its own, and what came of it."""

import json
import os
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass

import anyio
from opentelemetry.trace import NoOpTracerProvider
from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from toolweave import Decision, Orchestrator, Request, Result, tool

from ..shop import CALLS, SCRIPT, Shop
from ..terminal import console, text

INTRODUCTION = (
    f"One model turn with {len(CALLS)} tool calls, on real SQLite and real files in a temporary"
    " folder. Latency is simulated: each tool sleeps, and so does a stand-in for the person who"
    " approves the refund."
)

_NOTICEABLE = 0.02


@dataclass(frozen=True, slots=True)
class Outcome:
    """Attributes:
    faults: What is wrong with the database and the file afterwards.
    reasons: By source and target, the kind of each edge and its reason.
    """

    seconds: float
    results: Sequence[Result]
    faults: list[str]
    reasons: dict[tuple[int, int], tuple[str, str]]


async def _approve(request: Request) -> Decision:
    await anyio.sleep(0.1)
    return Decision(True, by="the demo")


def _untraced(tools: Sequence[Callable[..., object]]) -> Orchestrator:
    return Orchestrator(tools, approve=_approve, tracer_provider=NoOpTracerProvider())


async def one_at_a_time(shop: Shop) -> Sequence[Result]:
    # A tool that declares nothing keeps its place among all the others.
    bare = [tool(one, reads=None, writes=None, confirm=bool(one.confirm)) for one in shop.tools]
    return await _untraced(bare).run(CALLS)


async def all_at_once(shop: Shop) -> Sequence[Result]:
    """As `asyncio.gather` would: no call knows of any other."""
    results: list[Result] = []
    # Without keys, since those of files would keep even separate batches apart.
    keyless = [tool(one, reads=[], writes=None, confirm=bool(one.confirm)) for one in shop.tools]

    async def alone(position: int) -> None:
        results.extend(await _untraced(keyless).run([CALLS[position]]))

    async with anyio.create_task_group() as group:
        for position in range(len(CALLS)):
            group.start_soon(alone, position)
    return results


async def as_a_graph(shop: Shop) -> Sequence[Result]:
    return await Orchestrator(shop.tools, approve=_approve).run(CALLS)


async def measure(way: Callable[[Shop], Awaitable[Sequence[Result]]]) -> Outcome:
    with tempfile.TemporaryDirectory(prefix="toolweave-demo-") as folder:
        shop = Shop(folder)
        edges = Orchestrator(shop.tools).plan(CALLS).graph.edges(data=True)
        prefix = f"{shop.folder}{os.sep}"
        reasons = {(a, b): (e["kind"], e["reason"].replace(prefix, "")) for a, b, e in edges}
        began = time.perf_counter()
        results = await way(shop)
        return Outcome(time.perf_counter() - began, results, _faults(shop), reasons)


def _faults(shop: Shop) -> list[str]:
    contents, statuses = (shop.folder / "shop.txt").read_text(encoding="utf-8"), shop.statuses()
    checks = {
        "an edit was lost": "price: 15" in contents and "open: 8-20" in contents,
        "the order was not shipped": statuses.get("umbrella") == "shipped",
        "the refund was not made": statuses["kettle"] == "refunded",
    }
    return [fault for fault, holds in checks.items() if not holds]


def report(serial: Outcome, gathered: Outcome, graph: Outcome) -> Iterator[RenderableType]:
    running, waiting = _marks()
    yield Text.assemble(("\nTimeline", "bold"), f"  ({running} running, {waiting} waiting)")
    yield _timeline([_written(index) for index in range(len(CALLS))], graph.results)

    yield Text("\nWhy calls waited", "bold")
    table = _grid()
    for result in graph.results:
        for seconds, why in _waits(result, graph):
            table.add_row(f"{result.position} {result.name}", f"{seconds:.2f} s", text(why))
    yield table
    idle = [str(one.position) for one in graph.results if not any(_waits(one, graph))]
    if idle:
        yield f"Calls {', '.join(idle)} waited for nothing."

    yield Text("\nThe same turn, three ways", "bold")
    table = _grid()
    for name, outcome in ("one at a time", serial), ("all at once", gathered), ("toolweave", graph):
        verdict = Text("correct", "green")
        if outcome.faults:
            verdict = Text(f"wrong: {' and '.join(outcome.faults)}", "red")
        elif outcome is graph:
            verdict.append(f", {serial.seconds / graph.seconds:.1f}x as fast as one at a time")
        table.add_row(name, f"{outcome.seconds:.2f} s", verdict)
    yield table


async def report_on_script() -> list[RenderableType]:
    """Run the shop's script, and give what to print."""
    parts: list[RenderableType] = [Text("\nA script, as a model would write it", "bold")]
    try:
        from toolweave_adapters.scripts import Session
    except ImportError:
        return [*parts, text("To see one, run: pip install 'toolweave[scripts]'")]
    with tempfile.TemporaryDirectory(prefix="toolweave-demo-") as folder:
        outcome = await Session(Orchestrator(Shop(folder).tools)).run(SCRIPT)
    names = [f"{one.position} {one.name}" for one in outcome.results]
    in_order = sum(one.ended - one.started for one in outcome.results)
    seconds = max((one.ended for one in outcome.results), default=0)
    return [
        *parts,
        text(SCRIPT, "cyan", lines=True),
        _timeline(names, outcome.results),
        text(outcome.error.message if outcome.error else f"It printed: {outcome.output.strip()}"),
        f"{seconds:.2f} s, where its calls take {in_order:.2f} s line by line.",
    ]


def _grid() -> Table:
    table = Table.grid(padding=(0, 2))
    for wraps in (False, False, True):
        table.add_column(no_wrap=not wraps, overflow="fold")
    return table


def _marks() -> tuple[str, str]:
    """What a timeline shows for running and for waiting."""
    return ("#", ".") if console().options.ascii_only else ("█", "·")


def _timeline(names: Sequence[str], results: Sequence[Result]) -> Table:
    running, waiting = _marks()
    room = console().width - len("    0.00 s") - 2
    names = [name[: max(14, room - 20)] for name in names]
    width = max(4, min(48, room - max(map(len, names), default=0)))
    scale = width / max((result.ended for result in results), default=1)
    table = _grid()
    for name, result in zip(names, results, strict=True):
        start = min(width - 1, round(result.started * scale))
        bar = running * max(1, round(result.ended * scale) - start)
        line = Text.assemble((waiting * start, "yellow"), (bar, "cyan" if result.ok else "red"))
        table.add_row(text(name), line, f"{result.ended:.2f} s")
    return table


def _written(index: int) -> str:
    """The call with the one argument that tells it from the others."""
    call = CALLS[index]
    assert isinstance(call.arguments, dict)
    value = call.arguments.get("new") or next(iter(call.arguments.values()))
    shown = json.dumps(value).replace(":place_order", "")
    return f"{index + 1} {call.name} {shown}"


def _waits(result: Result, outcome: Outcome) -> Iterator[tuple[float, str]]:
    edges = {a: edge for (a, b), edge in outcome.reasons.items() if b == result.position}
    for cause, seconds in result.waited.items():
        if seconds < _NOTICEABLE:
            continue
        kind = {"data": "data", "claims": "resource"}.get(cause)
        ahead = sorted(source for source, (edge, _) in edges.items() if edge == kind)
        calls = f"call{'s' * (len(ahead) > 1)} {', '.join(map(str, ahead))}"
        if not ahead:
            yield seconds, f"for {cause}"
        elif kind == "data":
            yield seconds, f"for the value of {calls}"
        elif result.waited["approval"]:
            yield seconds, f"for {calls}: it overlaps no other write"
        else:
            yield seconds, f"for {calls}: {edges[ahead[-1]][1]}"
