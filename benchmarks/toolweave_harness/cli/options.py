"""Arguments and options that several commands share."""

from typing import Annotated

import typer

FILE_HELP = (
    "A saved response, an assistant message or a list of calls, in JSON. - is standard input."
)

McpOption = Annotated[
    str | None,
    typer.Option(
        "--mcp",
        metavar="FILE",
        help="Start the servers in this mcpServers file and use their tools.",
    ),
]
CallerOption = Annotated[
    str | None, typer.Option("--caller", metavar="ID", help="Who asks, for keys, limits and audit.")
]
ScopeOption = Annotated[
    list[str] | None,
    typer.Option("--scope", metavar="NAME", help="Grant the caller a scope. Repeatable."),
]
