"""What `toolweave bench` can run, and how each kind is read."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from random import Random
from typing import Literal

from toolweave import Orchestrator
from toolweave.lowlevel import engine_of, listing
from toolweave_harness.files import InputError, read_json_lines, read_text
from toolweave_harness.importers import ImportedPlan, read_plans, stand_ins
from toolweave_harness.saved_turn import read_turns

from .capture import Capture
from .clock import VirtualLoop
from .own import Own, Setup
from .script import FORMAT, Batch, Script, read_line
from .shapes import SHAPES, latency_of, shaped
from .stage import Scripted, Stage


@dataclass(frozen=True, kw_only=True)
class Workload:
    """Attributes:
    draw: Gives the script for a seed. The user's own tools have none until they have run.
    stood_in: The tools of theirs that do not really run.
    """

    name: str
    kind: Literal["shape", "plans", "recording", "tools"]
    draw: Callable[[int], Script] | None = None
    own: Callable[[], Stage] | None = None
    arrivals: Sequence[float] | None = None
    stood_in: Sequence[str] = ()

    def stage(self, script: Script | None, seed: int) -> Stage:
        if self.own is not None:
            return self.own()
        assert script is not None
        return Scripted(script, seed)


def load(
    source: str,
    *,
    batches: int | None = None,
    calls: int | None = None,
    latency: float,
    setup: Setup | None = None,
) -> Workload:
    """A built-in shape by its name, or else a file, whose kind is told by its content."""
    if source in SHAPES and setup is None:
        if (batches or 20) * (calls or 12) > 1_000_000:
            raise InputError("--batches times --calls can be at most 1,000,000")
        return Workload(
            name=source,
            kind="shape",
            draw=lambda seed: shaped(source, batches or 20, calls, latency, seed),
        )
    if source == "-":
        raise InputError("bench does not read standard input; save the workload to a file")
    file = Path(source)
    if not file.is_file():
        other = (
            "--tools needs a file of batches" if setup else f"the shapes are {', '.join(SHAPES)}"
        )
        raise InputError(f"no such file; {other}", file=source)
    if calls is not None:
        raise InputError("--calls is for the built-in shapes; a file has its own")
    start = read_text(file).lstrip()[:100_000]
    recorded = f'"{FORMAT}"' in start
    if recorded and setup is not None:
        raise InputError("is a recording, which has no arguments to give --tools", file=file)
    if setup is not None:
        return _own(file, setup, batches, latency)
    if not start:
        raise InputError("holds no batches", file=file)
    if recorded:
        return _recording(file, batches)
    try:
        return _plans(file, batches, latency)
    except InputError as error:
        if '"arguments"' in start and '"output"' not in start:
            raise InputError(f"{error}. If these are batches for your tools, add --tools") from None
        raise


def _recording(file: Path, count: int | None) -> Workload:
    whole = Script.of(map(read_line, read_json_lines(file)))
    script = Script.of(whole.batches[:count])
    arrivals = [batch.time - script.batches[0].time for batch in script.batches]
    return Workload(name=file.name, kind="recording", draw=lambda _: script, arrivals=arrivals)


def _plans(file: Path, count: int | None, typical: float) -> Workload:
    plans = read_plans(file)[:count]
    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        outlines = [batch for plan in plans for batch in runner.run(_outline(plan)) if batch.steps]
    if not outlines:
        raise InputError("holds no calls", file=file)

    def draw(seed: int) -> Script:
        latency = latency_of(Random(f"plans {seed}"), typical)
        return Script.of(
            replace(batch, steps=[replace(step, seconds=latency()) for step in batch.steps])
            for batch in outlines
        )

    return Workload(name=file.name, kind="plans", draw=draw)


async def _outline(plan: ImportedPlan) -> list[Batch]:
    """Run the plan once, for the core to resolve its references."""
    try:
        host = Orchestrator(stand_ins(plan, check=False))
    except ValueError as error:
        raise InputError(f"{plan.id}: {error}") from None
    batches: list[Batch] = []
    capture = Capture(b"", values=True)
    engine_of(host).shared.listeners.append(lambda run: batches.append(capture.batch(run, 0.0)))
    await host.run(plan.calls)
    return batches


def _own(file: Path, setup: Setup, count: int | None, latency: float) -> Workload:
    batches = [turn.calls(setup.host) for turn in read_turns(file)][:count]
    if not batches:
        raise InputError("holds no batches", file=file)
    called = {call.name for batch in batches for call in batch}
    if called.isdisjoint(setup.host.tools):
        raise InputError(f"calls none of the tools: {listing(setup.host.tools)}", file=file)
    stood_in = [n for n, tool in setup.host.tools.items() if n in called and setup.stands_in(tool)]
    return Workload(
        name=file.name, kind="tools", own=lambda: Own(setup, batches, latency), stood_in=stood_in
    )
