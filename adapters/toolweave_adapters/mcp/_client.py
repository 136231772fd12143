"""The tools of one MCP server, as tools of ours.

The SDK tells the server of a cancellation, and sends the current span as trace context.
"""

import asyncio
import re
import warnings
from collections.abc import Awaitable, Callable
from typing import Any

from mcp import Client, types
from mcp.shared.exceptions import ConnectionClosedError, MCPError, RequestTimeoutError

from toolweave import ToolError, ToolOptions, tool
from toolweave.lowlevel import CHECK, AnyTool, as_tool_error, jsonable

from .._common.declare import Declare, layered, options_for
from ._content import text_of, value_of
from ._official import declarations_for
from ._scope import scoped

_MAX_PAGES = 1_000
_REFUSALS = (types.INVALID_PARAMS, types.METHOD_NOT_FOUND, types.INVALID_REQUEST)


async def load_tools(
    client: Client,
    *,
    trusted: bool = False,
    prefix: str | None = None,
    declare: Declare | None = None,
    name: str | None = None,
) -> list[AnyTool]:
    """The tools of a connected server. They work until the client is closed.

    Args:
        trusted: Believe the server's annotations, and its word that it is an official server.
        prefix: Put before each name: with `fs`, `read_file` becomes `fs_read_file`.
        declare: Tool options by name or pattern. Names are the server's, without the prefix.
        name: Names the server in its key, `mcp:NAME`, and in errors. By default, its own name.
    """
    if isinstance(client.server, str) and not client.keep_open_on_network_error:
        advice = "pass keep_open_on_network_error=True, or a network error cancels its whole block"
        warnings.warn(f"MCP client: {advice}", stacklevel=2)
    listed = await _list_tools(client)
    declared = options_for((one.name for one in listed), declare)
    shipped = await declarations_for(client, listed) if trusted else {}
    server = _Server(client, name or (client.server_info and client.server_info.name) or "server")
    tools = []
    for one in listed:
        described: ToolOptions = {
            "name": prefixed(prefix, one.name),
            "description": one.description or one.title or "",
            "schema": one.input_schema,
            "returns": one.output_schema,
        }
        hints = _hinted(one.annotations if trusted else None)
        options = layered(described, hints, shipped.get(one.name, {}), declared[one.name])
        options = scoped(options, server.key)
        call = server.function(one.name, writes=options.get("writes") is not None)
        try:
            tools.append(tool(call, **options))
        except (TypeError, ValueError) as error:
            if _usable(call, described):
                raise
            # One broken schema must not cost the user the server's other tools.
            warnings.warn(f"MCP server '{server.name}': left out {error}", stacklevel=2)
    return tools


def prefixed(prefix: str | None, name: str) -> str:
    joint = "_" if prefix and prefix[-1].isalnum() else ""
    return re.sub(r"[\s<>]", "_", f"{prefix or ''}{joint}{name}")


def _usable(call: Callable[..., Any], described: ToolOptions) -> bool:
    try:
        tool(call, **described)
    except (TypeError, ValueError):
        return False
    return True


async def _list_tools(client: Client) -> list[types.Tool]:
    if client.server_capabilities.tools is None and client.server_info is not None:
        return []  # it offers only resources or prompts
    found: dict[str, types.Tool] = {}
    cursor = None
    for _ in range(_MAX_PAGES):
        page = await client.list_tools(cursor=cursor)
        found |= {one.name: one for one in page.tools}
        if (cursor := page.next_cursor) is None or (not cursor and not page.tools):
            return list(found.values())
    raise ValueError(f"its list of tools did not end within {_MAX_PAGES:,} pages")


def _hinted(hints: types.ToolAnnotations | None) -> ToolOptions:
    """Where a hint is absent or not believed, the protocol's default is the cautious one."""
    hints = hints or types.ToolAnnotations()
    return {
        "read_only": hints.read_only_hint is True,
        "idempotent": hints.idempotent_hint is True and not hints.read_only_hint,
        "untrusted": hints.open_world_hint is not False,
    }


class _Server:
    def __init__(self, client: Client, name: str) -> None:
        self._client = client
        self._loop = asyncio._get_running_loop()
        self._gone = False
        self.name = name
        self.key = f"mcp:{re.sub('[:/{}]', '_', name)}"

    def function(self, name: str, *, writes: bool) -> Callable[..., Awaitable[Any]]:
        async def call(**arguments: Any) -> Any:
            work = self._call(name, arguments, writes)
            loop = self._loop
            if loop is None or loop is asyncio._get_running_loop() or loop.is_closed():
                return await work
            # `run_sync` has a loop for each thread, and a client works only on its own.
            return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, loop))

        call.__name__ = name
        return call

    async def _call(self, name: str, arguments: dict[str, Any], writes: bool) -> Any:
        try:
            connected = self._client.session is not None and not self._gone
        except RuntimeError:  # the client has been closed
            connected = False
        if not connected:
            raise self._unreachable(retryable=False)
        try:
            result = await self._client.call_tool(name, arguments)
            if not result.is_error:
                return value_of(result)
        except Exception as error:
            raise self._failure(error, writes) from error
        cause = text_of(result) or jsonable(result.structured_content) or "It gave no reason."
        raise ToolError(str(cause))

    def _unreachable(self, *, retryable: bool) -> ToolError:
        message = f"Not run: the MCP server '{self.name}' cannot be reached."
        return ToolError(message, retryable=retryable, suggestion="Do without its tools for now.")

    def _failure(self, error: Exception, writes: bool) -> ToolError:
        if isinstance(error, ConnectionClosedError):
            # Only the SDK's text tells these apart. If that changes, they count as unknown.
            if error.message.startswith("HTTP request failed: Connect"):
                return self._unreachable(retryable=True)
            self._gone = self._gone or error.message == "Connection closed"
        elif isinstance(error, MCPError) and error.code in _REFUSALS:
            return ToolError(f"The MCP server '{self.name}' refused the call: {error.message}")
        cause = error.message if isinstance(error, MCPError) else as_tool_error(error).message
        message = f"The MCP server '{self.name}' gave no usable answer: {cause.rstrip('.')}."
        if writes:
            return ToolError(
                f"{message} The call may or may not have taken effect.",
                code="outcome_unknown",
                suggestion=CHECK,
            )
        transient = isinstance(error, ConnectionClosedError | RequestTimeoutError)
        return ToolError(message, retryable=transient and not self._gone)
