"""Starts the servers of a configuration, and keeps their tools in one list."""

import logging
import os
import warnings
from collections import Counter
from collections.abc import AsyncIterator, Callable, Collection, Mapping
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

import anyio
import httpx2
from anyio.abc import TaskGroup
from mcp import Client, types

from toolweave import tool
from toolweave.lowlevel import AnyTool, logger, require_positive

from .._common.declare import layered, options_for
from ._client import make_tools, prefixed
from ._config import ServerConfig, matches, servers_in
from ._connection import Connection

_LEAST_START_TIMEOUT = 120.0  # a first `npx` download or a login in the browser takes a while


class ServerTools(list[AnyTool]):
    """The tools of the servers that `connect` started. The list changes when theirs do.

    An orchestrator keeps the tools that it was given, so a long-running host takes
    `orchestrator.with_tools(tools)` for each conversation.

    Attributes:
        failures: By server name, why each server that has not started yet has not.
    """

    def __init__(self) -> None:
        super().__init__()
        self.failures: dict[str, Exception] = {}
        self._listeners: dict[object, Callable[[], object]] = {}

    def subscribe(self, listener: Callable[[], object]) -> Callable[[], None]:
        """Call `listener` on the event loop after each change. Returns a function that stops it."""
        key = object()
        self._listeners[key] = listener

        def unsubscribe() -> None:
            self._listeners.pop(key, None)

        return unsubscribe

    def _update(self, tools: list[AnyTool]) -> None:
        if tools != self:
            self[:] = tools
            for listener in list(self._listeners.values()):
                try:
                    listener()
                except Exception as error:  # it must not cost the server its connection
                    _log("mcp_listener_failed", error=type(error).__name__)


@asynccontextmanager
async def connect(
    config: Mapping[str, Any] | str | os.PathLike[str],
    *,
    auth: Mapping[str, httpx2.Auth] | None = None,
    taken: Collection[str] = (),
    timeout: float = 60.0,
) -> AsyncIterator[ServerTools]:
    """Start MCP servers, and keep them running until the block ends.

    A server that dies is restarted, and an expired session is renewed. One that does not start
    is reported with a warning and tried again, and its tools join the list when it does.

        async with connect(".vscode/mcp.json") as tools:
            results = await Orchestrator(tools).run(calls)

    While a server keeps dying, the delay before its restart doubles from 0.5 to 30 s.

    The file may have comments and trailing commas. Its servers stand under `mcpServers` or
    `servers`. Beside toolweave's own `trusted`, `declare`, `prefix` and `askHost`, a server has
    these keys, in any letter case:

    - `command`, `args`, `env`, `envFile` and `cwd` for stdio. `env` overrides `envFile`.
    - `url` or `httpUrl`, and `headers`, for streamable HTTP.
    - `timeout`: milliseconds for each call, or seconds beside Cline's `autoApprove` or Roo's
      `alwaysAllow`.
    - `"disabled": true` or `"enabled": false` leaves the server out, as do Gemini's `mcp.allowed`
      and `mcp.excluded`, and Claude's `disabledMcpjsonServers`.
    - `includeTools`, `enabledTools` or `tools` offers only these names or patterns.
    - `excludeTools` or `disabledTools` leaves these out, and a name that matches no tool is an
      error. Gemini's `tools.exclude` and Claude's `permissions.deny` leave tools out too.

    Keys that only label a server or waive another host's approval (`description`, `autoApprove`,
    `trust`) have no effect. Anything else is refused by name: an unknown key, `"type": "sse"`,
    `sandboxEnabled`, `${input:NAME}`, and `oauth` for a server without `auth`.

    `${NAME}`, `${env:NAME}`, `${NAME:-default}` and `$NAME` come from the environment, and one that
    is unset and has no default is an error. An unset `$NAME` stays as written if it is in `args`,
    in lower case or inside a word. `${workspaceFolder}` is the file's folder, or the project's if
    the file is in `.vscode`, `.cursor` or the like, and servers then start there. `${userHome}`,
    `${workspaceFolderBasename}` and `${/}` are as in VS Code.

    Args:
        config: A host's configuration file, or a mapping such as `{"mcpServers": {NAME: {...}}}`.
        auth: By server name, the SDK auth provider or other `httpx2.Auth` to log in with.
        taken: The names of your own tools. A server's tool gets the server's name as a prefix if
            it has one of them, or a name that another server's tool has.
        timeout: Seconds to wait for the servers to start before going on without the slow ones.

    Raises:
        ValueError: The configuration is wrong, or asks for something that cannot be honoured.
        ConnectionError: No server started, and you have no tools of your own.
    """
    require_positive(timeout=timeout)
    auth = {} if auth is None else auth
    if not isinstance(auth, Mapping) or not all(isinstance(a, httpx2.Auth) for a in auth.values()):
        raise TypeError('auth= takes a provider for each server: {"NAME": provider}')
    configs = servers_in(config, with_auth=auth.keys())
    raised = None
    async with anyio.create_task_group() as group:
        try:
            servers = _Servers(configs, auth, taken, group, max(timeout, _LEAST_START_TIMEOUT))
            await servers.start(timeout)
            yield servers.tools
        except Exception as error:  # the task group would wrap it in an exception group
            raised = error
        finally:
            group.cancel_scope.cancel()
    if raised is not None:
        raise raised


class _Servers:
    """The connections of one `connect` block, and the tools that each server has now."""

    def __init__(
        self,
        configs: dict[str, ServerConfig],
        auth: Mapping[str, httpx2.Auth],
        taken: Collection[str],
        group: TaskGroup,
        start_timeout: float,
    ) -> None:
        self.tools = ServerTools()
        self._configs = configs
        self._taken = frozenset(taken)
        self._started = False
        self._mistakes: list[ValueError] = []
        self._listed: dict[str, dict[str, types.Tool]] = {}
        self._tools: dict[tuple[str, str], AnyTool] = {}  # by server, and its name for the tool
        # A name never passes to another server's tool, since a conversation may still use it.
        self._owners: dict[str, tuple[str, str]] = {}
        self._connections = {
            name: Connection(
                name,
                config,
                group,
                auth=auth.get(name),
                on_listed=partial(self._on_listed, name),
                start_timeout=start_timeout,
            )
            for name, config in configs.items()
        }

    async def start(self, timeout: float) -> None:
        """Wait for the first start of each server, and report those that failed."""
        with anyio.move_on_after(timeout):
            for connection in self._connections.values():
                await connection.first_start()
        self._publish()
        if self._mistakes:
            raise self._mistakes[0]
        self._started = True
        failures = self.tools.failures
        for name, connection in self._connections.items():
            if name not in self._listed:
                late = TimeoutError(f"MCP server {name!r} did not answer within {timeout:g} s")
                failures[name] = connection.failure or late
        if failures and not self._listed and not self._taken:
            raise ConnectionError("; ".join(map(str, failures.values())))
        for failure in failures.values():
            warnings.warn(str(failure), stacklevel=4)

    async def _on_listed(self, server: str, client: Client, listed: dict[str, types.Tool]) -> None:
        before = self._listed.get(server)
        if listed == before:
            return
        config = self._configs[server]
        try:
            # Only a server's first list can show a misspelling. Later ones may lose any tool.
            if before is None:
                config.check_names(listed)
            declare = {
                p: o for p, o in config.declare.items() if any(matches(n, p) for n in listed)
            }
            declared = options_for(listed, config.declare if before is None else declare)
            made = await make_tools(
                client,
                [one for name, one in listed.items() if config.offers(server, name)],
                self._connections[server].send,
                server=server,
                trusted=config.trusted,
                prefix=config.prefix,
                options={name: layered(config.defaults, declared[name]) for name in listed},
            )
        except (TypeError, ValueError) as error:
            self._report(server, str(error))
            raise
        kept = {
            (server, name): self._tools[server, name]
            for name in made
            if before and before.get(name) == listed[name] and (server, name) in self._tools
        }
        others = {key: one for key, one in self._tools.items() if key[0] != server}
        self._tools = others | {(server, name): one for name, one in made.items()} | kept
        self._listed[server] = listed
        self.tools.failures.pop(server, None)
        if self._started:
            self._publish()

    def _publish(self) -> None:
        """Give every tool a name of its own, and put them in the list in the servers' order."""
        order = {server: index for index, server in enumerate(self._configs)}
        given = {key: name for name, key in self._owners.items()}
        wanted = (one.name for key, one in self._tools.items() if key not in given)
        counts = Counter([*self._taken, *self._owners, *wanted])
        tools = []
        for key in sorted(self._tools, key=lambda key: order[key[0]]):
            one = self._tools[key]
            unique = one.name if counts[one.name] == 1 else prefixed(key[0], one.name)
            name = given.get(key, unique)
            if name in self._taken or self._owners.setdefault(name, key) != key:
                self._report(key[0], f"another tool is named '{name}'; give the server a `prefix`")
                continue
            if name != one.name:
                self._tools[key] = one = tool(one, name=name)
            tools.append(one)
        self.tools._update(tools)

    def _report(self, server: str, mistake: str) -> None:
        """A mistake in the configuration stops `connect`. Once its block runs, it is logged."""
        if self._started:
            _log("mcp_tools_left_out", server=server, cause=mistake)
        else:
            self._mistakes.append(ValueError(f"MCP server {server!r}: {mistake}"))


def _log(event: str, **fields: str) -> None:
    if log := logger("toolweave", logging.ERROR):
        log.error(event, **fields)
