"""`toolweave plan`."""

from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ...loading import ToolsOption
from ...terminal import console, note, print_json, printing_aside
from ..options import FILE_HELP, CallerOption, McpOption

if TYPE_CHECKING:
    from toolweave import Plan


class Format(StrEnum):
    text = "text"
    mermaid = "mermaid"
    json = "json"


def command(
    file: Annotated[str, typer.Argument(metavar="FILE", help=FILE_HELP)],
    tools: ToolsOption = None,
    mcp: McpOption = None,
    format: Annotated[
        Format, typer.Option(help="How to print the graph.", case_sensitive=False)
    ] = Format.text,
    json: Annotated[bool, typer.Option("--json", help="Short for --format json.")] = False,
    caller: CallerOption = None,
) -> None:
    """Show what each call of a turn would wait for. No tool is called."""
    import anyio

    from toolweave import Caller

    from ...saved_turn import read_turn
    from ..tools import own_tools, with_servers

    own = own_tools(tools, mcp)
    saved = read_turn(file)

    async def make() -> "Plan":
        async with with_servers(own, mcp) as orchestrator:
            return orchestrator.plan(saved.calls(orchestrator), caller=caller and Caller(caller))

    with printing_aside():
        plan = anyio.run(make)
    if json or format is Format.json:
        print_json(_as_json(plan))
    elif format is Format.mermaid:
        console().out(plan.to_mermaid())
    elif explained := plan.explain():
        console().out(explained)
    else:
        note("The turn has no tool calls.")


def _as_json(plan: "Plan") -> dict[str, Any]:
    graph = plan.graph
    return {
        "calls": [{"position": position, **node} for position, node in graph.nodes(data=True)],
        "edges": [
            {"source": source, "target": target, **edge}
            for source, target, edge in graph.edges(data=True)
        ],
        "critical_path": plan.critical_path(),
    }
