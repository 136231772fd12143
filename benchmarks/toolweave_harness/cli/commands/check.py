"""`toolweave check`: prints the report of `toolweave_harness.check`."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ...files import InputError
from ...loading import ToolsOption, load_object
from ...terminal import console, print_json, printing_aside
from ..options import CallerOption, McpOption, ScopeOption

if TYPE_CHECKING:
    from ...check import Report


def _object(help: str) -> Any:
    return typer.Option(metavar="MODULE:NAME", help=help)


def command(
    file: Annotated[
        str,
        typer.Argument(
            metavar="FILE",
            help="Sample turns: one in JSON as `run` takes it, or one on each line."
            " - is standard input.",
        ),
    ],
    tools: ToolsOption = None,
    mcp: McpOption = None,
    reset: Annotated[
        str | None, _object("A function that restores the data. Other orders are then tried.")
    ] = None,
    state: Annotated[str | None, _object("A function that describes the tools' data.")] = None,
    allow_writes: Annotated[
        bool, typer.Option("--allow-writes", help="Run writes even without --reset.")
    ] = False,
    caller: CallerOption = None,
    tenant: Annotated[str | None, typer.Option(metavar="ID", help="The caller's tenant.")] = None,
    scope: ScopeOption = None,
    deps: Annotated[str | None, _object("The deps of each batch.")] = None,
    ignore: Annotated[
        list[str] | None,
        typer.Option(metavar="PATTERN", help="Accept findings about 'file:*.log'. Repeatable."),
    ] = None,
    max_pairs: Annotated[
        int, typer.Option(min=0, metavar="N", help="Pairs of calls to run in both orders.")
    ] = 100,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
) -> None:
    """Run sample turns on scratch data, and report wrong declarations. Exits with 1 if any."""
    import anyio

    from toolweave import Caller

    from ...check import check
    from ...saved_turn import read_turns
    from ..tools import own_tools, with_servers

    saved = read_turns(file)
    own = own_tools(tools, mcp)
    hooks = {"reset": _function("--reset", reset), "state": _function("--state", state)}
    who = Caller(caller or "check", scope or (), tenant) if caller or scope or tenant else None
    given_deps = load_object(deps) if deps else None

    async def run() -> "Report":
        async with with_servers(own, mcp) as orchestrator:
            return await check(
                orchestrator,
                [turn.calls(orchestrator) for turn in saved],
                allow_writes=allow_writes,
                caller=who,
                deps=given_deps,
                ignore=ignore or (),
                max_pairs=max_pairs,
                **hooks,
            )

    with printing_aside():
        report = anyio.run(run)
    if as_json:
        print_json({"version": 1, **asdict(report)})
    else:
        console().out(str(report))
    raise typer.Exit(0 if report.ok else 1)


def _function(option: str, spec: str | None) -> Any:
    if spec is None:
        return None
    if not callable(found := load_object(spec)):
        raise InputError(f"{option} takes a function, and {spec} is not one")
    return found
