"""`toolweave serve`."""

import signal
from typing import Annotated

import typer

from ...files import InputError
from ...loading import ToolsOption, load_orchestrator
from ..options import CallerOption, McpOption, ScopeOption


def command(
    tools: ToolsOption = None,
    mcp: McpOption = None,
    caller: CallerOption = None,
    scope: ScopeOption = None,
    approval_timeout: Annotated[
        float,
        typer.Option(metavar="SECONDS", help="Deny a call whose approval takes longer than this."),
    ] = 300.0,
) -> None:
    """Offer tools, and run_batch, to an MCP host over stdio."""
    if tools is None and mcp is None:
        raise InputError("there is nothing to serve; give --tools, --mcp or both")
    if mcp == "-":
        raise InputError("--mcp needs a file here, because standard input is the host's")
    if not approval_timeout > 0:
        raise InputError("--approval-timeout must be more than 0")
    try:
        from toolweave_adapters.mcp import create_server, serve_stdio
    except ImportError as error:
        raise InputError(str(error)) from None
    import anyio

    from toolweave import Caller, Orchestrator
    from toolweave_adapters._common import run_batch

    from ..mcp_config import mcp_tools

    own = Orchestrator() if tools is None else load_orchestrator(tools)
    who = Caller(caller or "MCP host", scope or ()) if caller or scope else None

    async def serve() -> None:
        async with mcp_tools(mcp, taken=[*own.tools, run_batch.NAME]) as others:
            orchestrator = own.with_tools([*own.tools.values(), *others])
            try:
                server = create_server(orchestrator, caller=who, approval_timeout=approval_timeout)
            except ValueError as error:
                raise InputError(str(error)) from None
            await serve_stdio(server)

    # The SDK reads standard input in a thread that cannot be cancelled, so Ctrl-C would wait for
    # the next line. The servers that were started end when their input closes with this process.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    anyio.run(serve)
