"""`toolweave serve`: offer tools to an MCP host."""

import os
import signal
import sys
from typing import Annotated

import typer

from ...files import InputError
from ...loading import ToolsOption, load_orchestrator
from ..options import CallerOption, McpOption, ScopeOption

TOKEN_VARIABLE = "TOOLWEAVE_MCP_TOKEN"
# Hosts give up on a server that is slow to start. Slower servers join the list when they are up.
_START_SECONDS = 20.0


def command(
    tools: ToolsOption = None,
    mcp: McpOption = None,
    scripts: Annotated[bool, typer.Option("--scripts", help="Offer run_script too.")] = False,
    http: Annotated[
        bool, typer.Option("--http", help="Speak streamable HTTP instead of stdio.")
    ] = False,
    host: Annotated[
        str | None,
        typer.Option(
            metavar="ADDRESS",
            help=f"Listen here instead of on 127.0.0.1. Beyond loopback, set {TOKEN_VARIABLE}.",
        ),
    ] = None,
    port: Annotated[
        int | None,
        typer.Option(min=0, max=65535, help="Listen here instead of on 8000. 0 is any free port."),
    ] = None,
    caller: CallerOption = None,
    scope: ScopeOption = None,
    approval_timeout: Annotated[
        float,
        typer.Option(metavar="SECONDS", help="Deny a call whose approval takes longer than this."),
    ] = 300.0,
) -> None:
    """Offer tools, and run_batch, to an MCP host."""
    if tools is None and mcp is None:
        raise InputError("there is nothing to serve; give --tools, --mcp or both")
    if mcp == "-" and not http:
        raise InputError("--mcp needs a file here, because standard input is the host's")
    if not http and (host is not None or port is not None):
        raise InputError("--host and --port need --http")
    if not approval_timeout > 0:
        raise InputError("--approval-timeout must be more than 0")
    try:
        from toolweave_adapters.mcp import ServerTools, create_server, serve_http, serve_stdio
    except ImportError as error:
        raise InputError(str(error)) from None
    import anyio

    from toolweave import Caller, Orchestrator

    from ..mcp_config import mcp_tools

    own = Orchestrator() if tools is None else load_orchestrator(tools)
    who = Caller(caller or "MCP host", scope or ()) if caller or scope else None

    async def serve() -> None:
        taken = [*own.tools, "run_batch", "run_script"]
        async with mcp_tools(mcp, taken, _START_SECONDS) as found:
            servers = found if isinstance(found, ServerTools) else None
            if servers is not None and not servers and not own.tools:
                failures = servers.failures.values()
                if failures and not any(isinstance(one, TimeoutError) for one in failures):
                    raise InputError("no server started, so there is nothing to serve", file=mcp)
            try:
                server = create_server(
                    own,
                    servers=servers,
                    scripts=scripts,
                    caller=who,
                    approval_timeout=approval_timeout,
                )
                if http:
                    await serve_http(
                        server,
                        host="127.0.0.1" if host is None else host,
                        port=8000 if port is None else port,
                        token=os.environ.get(TOKEN_VARIABLE),
                        on_ready=lambda url: print(f"Serving {url}", file=sys.stderr, flush=True),
                    )
            except (ImportError, ValueError) as error:
                hint = f" (set {TOKEN_VARIABLE})" if "token" in str(error) else ""
                raise InputError(f"{error}{hint}") from None
            except OSError as error:
                raise InputError(f"cannot listen: {error.strerror}") from None
            if not http:
                await serve_stdio(server)

    if not http:
        # The SDK reads standard input in a thread that cannot be cancelled, so Ctrl-C would wait
        # for the next line. The servers that were started end when their input closes.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    anyio.run(serve)
