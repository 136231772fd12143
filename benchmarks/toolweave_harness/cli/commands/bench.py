"""`toolweave bench`: checks the options, runs the trials and writes the reports."""

import math
import os
from contextlib import closing
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from toolweave_harness.cli.options import CallerOption, ScopeOption
from toolweave_harness.cli.tracing import TraceOption, traced
from toolweave_harness.display import progress, show
from toolweave_harness.files import InputError
from toolweave_harness.loading import ToolsOption, load_object, load_orchestrator
from toolweave_harness.terminal import note, print_json, printing_aside, to_json

if TYPE_CHECKING:
    from toolweave_harness.bench.own import Setup
    from toolweave_harness.bench.trial import Load
    from toolweave_harness.bench.workloads import Workload


class Clock(StrEnum):
    real = "real"
    virtual = "virtual"


def _object(help: str) -> Any:
    return typer.Option(metavar="MODULE:NAME", help=help)


def _count(help: str, most: int) -> Any:
    return typer.Option(min=1, max=most, metavar="N", help=help)


def _file(help: str) -> Any:
    return typer.Option(metavar="FILE", help=help)


def command(
    workload: Annotated[
        str,
        typer.Argument(
            help="fan-out, chain, diamond, coding-edits, rate-limited or flaky; or a file: a"
            " recording, NESTFUL, BFCL or LLMCompiler plans, or batches for --tools."
        ),
    ] = "coding-edits",
    batches: Annotated[int | None, _count("Of a shape (20), or a file's first N.", 10**6)] = None,
    calls: Annotated[int | None, _count("In each batch of a shape.", 10_000)] = None,
    latency: Annotated[
        float, typer.Option(metavar="SECONDS", help="The median, where latency is simulated.")
    ] = 0.015,
    concurrency: Annotated[
        int | None, _count("Batches at a time: 4, or 1 with --tools.", 100_000)
    ] = None,
    rate: Annotated[
        float | None, typer.Option(help="Batches a second, arriving at random.")
    ] = None,
    seed: Annotated[int, typer.Option(help="Of the first run.")] = 0,
    repeat: Annotated[int | None, _count("Runs: 3, or 1 of a recording.", 1000)] = None,
    clock: Annotated[
        Clock | None, typer.Option(help="Virtual for a recording, and otherwise real.")
    ] = None,
    only: Annotated[
        list[str] | None,
        typer.Option(
            metavar="STRATEGY",
            help="Beside serial and graph, just this: gather, barriers, locks, a peer, or none."
            " Repeatable.",
        ),
    ] = None,
    what_if: Annotated[
        list[str] | None,
        typer.Option(
            metavar="CHANGE",
            help="Predict a change: search.rate=2x, 'lookup.reads=user:{id}', traffic=3x."
            " Repeatable.",
        ),
    ] = None,
    tools: ToolsOption = None,
    allow_writes: Annotated[
        bool,
        typer.Option(
            "--allow-writes", help="Approve and run writes in every trial, racing in some."
        ),
    ] = False,
    reset: Annotated[str | None, _object("A function to call before each trial.")] = None,
    state: Annotated[str | None, _object("A function that describes the tools' data.")] = None,
    caller: CallerOption = None,
    scope: ScopeOption = None,
    deps: Annotated[str | None, _object("The deps of each batch.")] = None,
    journal: Annotated[
        str | None,
        typer.Option(
            metavar="FILE|MODULE:NAME", help="Run nothing; give a journal's execution metrics."
        ),
    ] = None,
    save: Annotated[Path | None, _file("Keep the run, for --compare.")] = None,
    compare: Annotated[Path | None, _file("Exit with 1 if worse than this saved run.")] = None,
    tolerance: Annotated[
        int, typer.Option(min=0, metavar="PERCENT", help="How much slower --compare allows.")
    ] = 10,
    html: Annotated[
        Path | None, _file("Write a report that works offline. Needs the report extra.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
    trace: TraceOption = False,
) -> None:
    """Time a workload under each way of ordering its calls, and check its outcome."""
    if journal is not None:
        if tools or save or compare or html or what_if or trace or workload != "coding-edits":
            raise InputError("--journal runs nothing, and goes only with --json")
        _show_journal(journal, as_json)
        return
    from toolweave_harness.bench import compare as comparing
    from toolweave_harness.bench import tables, workloads
    from toolweave_harness.bench.measure import Bench, Settings

    if not 0 <= latency <= 3600:
        raise InputError("--latency takes seconds, from 0 to 3600")
    _check_outputs([save, html], Path(workload))
    if html:
        try:  # before the trials, so that their time is not lost
            from toolweave_harness.bench.page import page
        except ImportError as error:
            cure = "pip install 'toolweave[report]'"
            raise InputError(f"--html needs the 'report' extra ({error.msg}): {cure}") from None
    saved = compare and comparing.read_saved(compare)
    setup = _setup(tools, allow_writes, caller, scope, reset=reset, state=state, deps=deps)
    work = workloads.load(workload, batches=batches, calls=calls, latency=latency, setup=setup)
    recorded = work.kind == "recording"
    virtual = recorded if clock is None else clock is Clock.virtual
    if virtual and setup:
        raise InputError("your own tools take real time; to use virtual time, record them")
    settings = Settings(
        load=_load(work, concurrency, rate),
        strategies=_strategies(only, virtual),
        virtual=virtual,
        seed=seed,
        repeat=repeat or (1 if recorded else 3),
        latency=None if recorded else latency,
        what_ifs=what_if or (),
    )
    if saved and compare:
        comparing.require_same(saved, {"name": work.name, **settings.to_json()}, compare)
    # Standard output is for the report, whatever the user's tools print.
    with closing(Bench(work, settings)) as bench, printing_aside():
        with progress("Trials", bench.trials) as advance:
            report = bench.run(advance)
        if trace:
            with traced(True, "bench"):
                bench.run_again()
    data = report.data
    if saved and compare:
        data["comparison"] = comparing.compare(saved, data, tolerance / 100, compare)
    worse = bool(saved and data["comparison"]["worse"])
    if html:
        _write(html, page(report))
    if save and worse and compare and save.resolve() == compare.resolve():
        note(f"{save} is kept as it was, because this run is worse.")
    elif save:
        _write(save, to_json(data) + "\n")
    # After the files, which are not to be lost if the reader of a pipe has left.
    if as_json:
        print_json(data)
    else:
        tables.show_report(data)
    raise typer.Exit(int(worse))


def _show_journal(source: str, as_json: bool) -> None:
    from toolweave_harness.bench import tables
    from toolweave_harness.bench.audit import from_journal

    metrics = from_journal(source).to_json()
    if as_json:
        print_json(metrics)
    else:
        show(tables.execution(metrics, "Writes and refusals in the journal"))


def _setup(
    tools: str | None,
    allow_writes: bool,
    caller: str | None,
    scopes: list[str] | None,
    **specs: str | None,
) -> "Setup | None":
    from toolweave import Caller
    from toolweave_harness.bench.own import Setup

    given = {name: spec for name, spec in specs.items() if spec}
    if tools is None:
        others = {"allow-writes": allow_writes, "caller": caller, "scope": scopes}
        if stray := next((name for name, value in (given | others).items() if value), None):
            raise InputError(f"--{stray} goes with --tools")
        return None
    found = {name: load_object(spec) for name, spec in given.items()}
    hooks = {name: found.pop(name) for name in ("reset", "state") if name in found}
    for name, hook in hooks.items():
        if not callable(hook):
            raise InputError(f"--{name} takes a function, and {given[name]} is not one")
    if caller or scopes:
        found["caller"] = Caller(caller or "bench", scopes or ())
    return Setup(host=load_orchestrator(tools), allow_writes=allow_writes, options=found, **hooks)


def _load(work: "Workload", concurrency: int | None, rate: float | None) -> "Load":
    from toolweave_harness.bench.trial import Load

    if rate is not None:
        if concurrency:
            raise InputError("give --concurrency or --rate, not both")
        if not 0.001 <= rate < math.inf:
            raise InputError("--rate takes batches a second, from 0.001 up")
        return Load(rate=rate)
    if concurrency is None and work.arrivals is not None:
        return Load(arrivals=work.arrivals)
    return Load(concurrency=concurrency or (1 if work.kind == "tools" else 4))


def _strategies(only: list[str] | None, virtual: bool) -> list[str]:
    from toolweave_harness.bench.peer_runs import SAFE
    from toolweave_harness.bench.strategies import STRATEGIES
    from toolweave_harness.peers import PEERS, installed

    peers = [] if virtual else installed()
    chosen = []
    for name in only or [*STRATEGIES, *peers]:
        if name in PEERS and virtual:
            raise InputError(f"{name} runs in real time only; add --clock real")
        if name in PEERS and name not in peers:
            raise InputError(f"{name} is not installed: pip install 'toolweave[{name}]'")
        if name not in (known := [*STRATEGIES, *PEERS, "none"]):
            raise InputError(f"there is no strategy '{name}'; use {', '.join(known)}")
        chosen += [name, name + SAFE] if name in PEERS else [name] * (name != "none")
    return chosen


def _check_outputs(files: list[Path | None], workload: Path) -> None:
    """Before the trials, so that their time is not lost."""
    taken = {workload.resolve()}
    for file in filter(None, files):
        if file.resolve() in taken:
            raise InputError("would overwrite the workload or the other output", file=file)
        taken.add(file.resolve())
        if file.is_dir() or not os.access(file if file.exists() else file.parent, os.W_OK):
            raise InputError("cannot be written; name a file in a folder that exists", file=file)


def _write(file: Path, text: str) -> None:
    try:
        file.write_text(text, encoding="utf-8")
    except OSError as error:
        raise InputError(f"cannot be written: {error.strerror}", file=file) from None
    note(f"Wrote {file}")
