"""Starts several MCP servers, and gives their tools as one list."""

from collections import Counter
from collections.abc import AsyncIterator, Collection, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

import anyio
from mcp import Client, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client

from toolweave import tool
from toolweave.lowlevel import AnyTool, as_tool_error, mask

from ._client import load_tools, prefixed
from ._config import ServerConfig, servers_in


@asynccontextmanager
async def connect(
    config: Mapping[str, Any], *, taken: Collection[str] = (), timeout: float = 60.0
) -> AsyncIterator[list[AnyTool]]:
    """The tools of every server in an `mcpServers` mapping. Leaving the block stops the servers.

    A name that several servers share gets each server's name as a prefix.

    Args:
        taken: The names of your own tools, which the servers' tools must avoid in the same way.
        timeout: Seconds for the servers to start and list their tools.

    Raises:
        ValueError: The configuration is wrong.
        ConnectionError: A server did not start.
    """
    links = [_Link(name, server) for name, server in servers_in(config).items()]
    settled, done = anyio.Semaphore(0), anyio.Event()
    failure = None
    async with anyio.create_task_group() as group:
        for link in links:
            group.start_soon(link.hold, settled, done)
        try:
            await _wait_for(links, settled, timeout)
            yield _named_apart(links, taken)
        except Exception as error:  # the task group would wrap it in an exception group
            failure = error
        finally:
            done.set()
            for link in links:
                if link.tools is None:
                    link.scope.cancel()
    if failure is not None:
        raise failure


class _Link:
    """One server, in a task of its own: a transport that breaks cancels the task it lives in."""

    def __init__(self, name: str, server: ServerConfig) -> None:
        self.name = name
        self.server = server
        self.scope = anyio.CancelScope()
        self.tools: list[AnyTool] | None = None
        self.failure: Exception | None = None

    async def hold(self, settled: anyio.Semaphore, done: anyio.Event) -> None:
        try:
            with self.scope:
                async with AsyncExitStack() as stack:
                    await self._load(await stack.enter_async_context(await self._client(stack)))
                    settled.release()
                    await done.wait()
        except Exception as error:
            # Once it has started, its calls report its failure.
            if self.tools is None:
                cause = mask(as_tool_error(error).message)
                self.failure = ConnectionError(f"MCP server {self.name!r} did not start: {cause}")
                settled.release()

    async def _client(self, stack: AsyncExitStack) -> Client:
        server = self.server
        if server.command:
            return Client(
                StdioServerParameters(
                    command=server.command, args=server.args, env=server.env, cwd=server.cwd
                )
            )
        import httpx2

        assert server.url is not None
        # How long a call may take is for the tool's own timeout to say.
        http = httpx2.AsyncClient(headers=server.headers, timeout=httpx2.Timeout(30, read=None))
        await stack.enter_async_context(http)
        return Client(
            streamable_http_client(server.url, http_client=http, keep_open_on_network_error=True)
        )

    async def _load(self, client: Client) -> None:
        server = self.server
        try:
            tools = await load_tools(
                client,
                trusted=server.trusted,
                prefix=server.prefix,
                declare=server.declare,
                name=self.name,
            )
        except (TypeError, ValueError) as error:
            self.failure = ValueError(f"MCP server {self.name!r}: {error}")
            return
        # Its function keeps the server's name for a tool, whatever `declare` renamed it to.
        self.tools = [
            one
            for one in tools
            if one.fn.__name__ not in server.excluded
            and (server.included is None or one.fn.__name__ in server.included)
        ]


async def _wait_for(links: list[_Link], settled: anyio.Semaphore, timeout: float) -> None:
    with anyio.move_on_after(timeout):
        for _ in links:
            await settled.acquire()
            for link in links:
                if link.failure is not None:
                    raise link.failure
    for link in links:
        if link.tools is None:
            raise ConnectionError(f"MCP server {link.name!r} did not answer within {timeout:g} s")


def _named_apart(links: list[_Link], taken: Collection[str]) -> list[AnyTool]:
    counts = Counter([*taken, *(one.name for link in links for one in link.tools or ())])
    found: dict[str, AnyTool] = {}
    for link in links:
        for one in link.tools or ():
            if counts[one.name] > 1:
                one = tool(one, name=prefixed(link.name, one.name))
            if one.name in found or one.name in taken:
                raise ValueError(
                    f"MCP server {link.name!r}: another tool is named '{one.name}'; "
                    "give the server a `prefix`"
                )
            found[one.name] = one
    return list(found.values())
