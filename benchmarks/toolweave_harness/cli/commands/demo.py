"""`toolweave demo`."""

from dataclasses import asdict
from typing import Annotated

import typer

from ...terminal import console, print_json, print_text
from ..tracing import TraceOption, traced

_NEXT = "toolweave demo --calls | toolweave plan - --tools toolweave_harness.shop:tools"


def command(
    calls: Annotated[
        bool, typer.Option("--calls", help="Only print the batch, as JSON for plan and run.")
    ] = False,
    script: Annotated[
        bool, typer.Option("--script", help="Only print the script, for run.")
    ] = False,
    trace: TraceOption = False,
) -> None:
    """Run a sample turn three ways, and a script. Needs no key and no network."""
    if calls:
        from ...shop import CALLS

        print_json([asdict(call) for call in CALLS])
        return
    if script:
        from ...shop import SCRIPT

        print_text(SCRIPT)
        return
    import anyio

    from .. import demo

    console().print(demo.INTRODUCTION)
    with console(stderr=True).status("Running it one at a time", spinner="line") as status:
        serial = anyio.run(demo.measure, demo.one_at_a_time)
        status.update("Running it all at once")
        gathered = anyio.run(demo.measure, demo.all_at_once)
    with traced(trace, "demo"):
        graph = anyio.run(demo.measure, demo.as_a_graph)
        for part in demo.report(serial, gathered, graph):
            console().print(part)
        for part in anyio.run(demo.report_on_script):
            console().print(part)
        console().out(f"\nSee the graph, or try `run` in place of `plan`:\n{_NEXT}")
    if graph.faults:
        raise typer.Exit(1)
