"""The tools that an MCP server lists, as toolweave tools.

The SDK tells the server of a cancellation, and sends the current span as trace context.
"""

import asyncio
import re
import warnings
from collections.abc import Callable, Coroutine, Iterable
from typing import Any
from weakref import WeakSet

from mcp import Client, ClientSession, types

from toolweave import Context, ToolError, ToolOptions, tool
from toolweave.lowlevel import AnyTool, end_notice, jsonable, mask

from .._common.declare import Declare, layered, options_for
from .._common.scope import scoped
from . import _sdk
from ._content import text_of, value_of
from ._exchange import CURRENT, Exchange, note_response
from ._host import HOST
from ._official import declarations_for

_MAX_PAGES = 1_000
_PREPARED: WeakSet[ClientSession] = WeakSet()

Send = Callable[[Exchange], Coroutine[Any, Any, types.CallToolResult]]
"""Gets a call to its server, and raises `ToolError` if it gets no answer."""


async def load_tools(
    client: Client,
    *,
    trusted: bool = False,
    prefix: str | None = None,
    declare: Declare | None = None,
    name: str | None = None,
) -> list[AnyTool]:
    """The tools of a server that you have connected to. They work until the client is closed.

    From here on, a network error fails one request of the client instead of closing it. To
    reconnect and to follow changes to the list of tools, use `connect` instead.

        async with Client("https://tickets.example.com/mcp") as client:
            orchestrator = Orchestrator(await load_tools(client, prefix="tickets"))

    Args:
        client: An open client of the `mcp` SDK.
        trusted: Believe the server's annotations, and its word that it is an official server.
        prefix: Put before each name: with `fs`, `read_file` becomes `fs_read_file`.
        declare: Options of `tool()` by name or pattern. Names are the server's, without the prefix.
        name: Names the server in its key, `mcp:NAME`, and in errors. By default, its own name.

    Raises:
        ValueError, TypeError: An entry of `declare` matches no tool, or has a wrong option.
    """
    _prepare(client)

    async def send(exchange: Exchange) -> types.CallToolResult:
        if _sdk.is_closed(client):
            raise exchange.unreachable(retryable=False)
        try:
            return await exchange.send(client)
        except Exception as error:
            raise exchange.failure(error) from error

    name = name or (client.server_info and client.server_info.name) or "server"
    listed = await list_tools(client)
    declared = options_for(listed, declare)
    tools = await make_tools(
        client, listed.values(), send, server=name, trusted=trusted, prefix=prefix, options=declared
    )
    return list(tools.values())


def _prepare(client: Client) -> None:
    """Give a user's client the settings that `connect` gives its own."""
    if client.session in _PREPARED:
        return
    _PREPARED.add(client.session)
    _sdk.skip_output_check(client, when=lambda: CURRENT.get() is not None)
    http = _sdk.keep_open_on_network_error(client)
    if http is not None and note_response not in http.event_hooks["response"]:
        http.event_hooks["response"].append(note_response)


async def list_tools(client: Client) -> dict[str, types.Tool]:
    """Every page of the server's list of tools, by name."""
    if client.server_capabilities.tools is None and client.server_info is not None:
        return {}  # it offers only resources or prompts
    found: dict[str, types.Tool] = {}
    cursor = None
    for _ in range(_MAX_PAGES):
        page = await client.list_tools(cursor=cursor)
        found |= {one.name: one for one in page.tools}
        if (cursor := page.next_cursor) is None or (not cursor and not page.tools):
            return found
    raise ValueError(f"its list of tools did not end within {_MAX_PAGES:,} pages")


async def make_tools(
    client: Client,
    listed: Iterable[types.Tool],
    send: Send,
    *,
    server: str,
    trusted: bool,
    prefix: str | None,
    options: dict[str, ToolOptions],
) -> dict[str, AnyTool]:
    """A tool for each listed one, by the server's name for it. `options` are the user's."""
    listed = [one if trusted else one.model_copy(update={"annotations": None}) for one in listed]
    official = await declarations_for(client, listed) if trusted else {}
    key = f"mcp:{re.sub('[:/{}]', '_', server)}"
    tools: dict[str, AnyTool] = {}
    for one in listed:
        described: ToolOptions = {
            "name": prefixed(prefix, one.name),
            "description": one.description or one.title or "",
            "schema": one.input_schema,
            "returns": one.output_schema,
        }
        layers = (described, _hinted(one), official.get(one.name, {}), options[one.name])
        merged = scoped(layered(*layers), key)
        function = RemoteFunction(server, one, send, writes=merged.get("writes") is not None)
        try:
            tools[one.name] = tool(function, **merged)
        except (TypeError, ValueError) as error:
            if _is_valid(function, described):
                raise  # the fault is in what the user declared
            # One broken schema must not cost the user the server's other tools.
            warnings.warn(f"MCP server '{server}': left out {error}", stacklevel=3)
    return tools


def prefixed(prefix: str | None, name: str) -> str:
    """A tool's name under a prefix, without the characters that a name cannot hold."""
    joint = "_" if prefix and prefix[-1].isalnum() else ""
    return re.sub(r"[\s<>]", "_", f"{prefix or ''}{joint}{name}")


def _is_valid(function: Callable[..., Any], described: ToolOptions) -> bool:
    try:
        tool(function, **described)
    except (TypeError, ValueError):
        return False
    return True


def _hinted(listed: types.Tool) -> ToolOptions:
    """Options from a tool's annotations. Where one is absent, the protocol's default is safe."""
    hints = listed.annotations or types.ToolAnnotations()
    return {
        "read_only": hints.read_only_hint is True,
        "idempotent": hints.idempotent_hint is True and not hints.read_only_hint,
        "untrusted": hints.open_world_hint is not False,
    }


class RemoteFunction:
    """The function of a tool that runs on an MCP server.

    Attributes:
        listed: The tool as the server listed it, less any annotations that are not believed.
    """

    def __init__(self, server: str, listed: types.Tool, send: Send, *, writes: bool) -> None:
        self.listed = listed
        self._server = server
        self._send = send
        self._writes = writes
        self._loop = _asyncio_loop()

    async def __call__(self, /, *, _toolweave: Context | None = None, **arguments: Any) -> Any:
        async def on_progress(progress: float, total: float | None, message: str | None) -> None:
            if _toolweave is not None:
                _toolweave.progress(message or "", progress, total)

        exchange = Exchange(
            server=self._server,
            tool=self.listed,
            arguments=arguments,
            writes=self._writes,
            host=HOST.get(),
            on_progress=on_progress,
            # Called directly from another tool, its end is not the end of that tool's work.
            on_end=end_notice() if _toolweave else lambda: None,
        )
        loop = self._loop
        if loop is None or loop is _asyncio_loop() or loop.is_closed():
            result = await self._send(exchange)
        else:  # `run_sync` has a loop for each thread, and a client works only on its own
            sent = asyncio.run_coroutine_threadsafe(self._send(exchange), loop)
            result = await asyncio.wrap_future(sent)
        if not result.is_error:
            return value_of(result)
        # Servers put the text of any exception here, so it may hold a credential.
        cause = text_of(result) or jsonable(result.structured_content) or "It gave no reason."
        raise ToolError(mask(str(cause), limit=None))


def _asyncio_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:  # on trio
        return None
