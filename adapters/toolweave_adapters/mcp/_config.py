"""The servers that a host's configuration names, and what toolweave's own keys say of them.

Claude, Cursor, VS Code, Gemini CLI and Copilot share one layout and spell its details apart. A key
is honoured, known to be harmless, or refused: one that is passed over might have switched a tool
off.
"""

import os
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from difflib import get_close_matches
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from toolweave import Limit, ToolOptions
from toolweave.lowlevel import listing

from .._common.declare import Declare
from ._config_file import Workspace, read_config, read_env_file

_LAYOUT = 'expected {"mcpServers": {"NAME": {"command": ...} or {"url": ...}}}'
_URL = ("url", "serverUrl", "httpUrl")
_TYPE = ("type", "transport", "transportType")
_INCLUDE = ("includeTools", "includedTools", "enabledTools", "allowedTools", "tools")
_EXCLUDE = ("excludeTools", "excludedTools", "disabledTools", "blockedTools")
_LOGIN = ("oauth", "auth", "authProviderType", "headersHelper")
_IN_SECONDS = ("autoApprove", "alwaysAllow", "transportType")  # keys of Cline and Roo
# These label a server, serve an editor's own features, or waive that host's approval.
_HARMLESS = (
    *("name", "title", "description", "comment", "note", "notes", "remarks", "icon"),
    *("version", "gallery", "source"),
    *("dev", "watchPaths", "alwaysLoad", "autoApprove", "alwaysAllow", "trust", "sandbox"),
)
_KEYS = (
    *("command", "args", "env", "envFile", "cwd", "headers", "timeout", "sandboxEnabled"),
    *("disabled", "enabled", "trusted", "prefix", "declare", "askHost"),
    *(_URL + _TYPE + _INCLUDE + _EXCLUDE + _LOGIN + _HARMLESS),
)
# Settings outside the servers' entries, as dotted paths.
_SERVER_LISTS = ("mcpServers", "servers", "mcp.servers")
_SERVERS_ON = ("mcp.allowed", "allowMCPServers")
_SERVERS_OFF = ("mcp.excluded", "excludeMCPServers", "disabledMcpServers", "disabledMcpjsonServers")
_TOOLS_OFF = ("tools.exclude", "excludeTools", "permissions.deny")


@dataclass(frozen=True, slots=True, kw_only=True)
class ServerConfig:
    """One server, with its variables filled in. It has either a `command` or a `url`.

    Attributes:
        asks_host: Its questions go to the MCP host whose request is being served.
        defaults: Options for all its tools, which `declare` overrides.
        included: Lists of patterns. A tool must match each list.
        excluded: Patterns of the tools to leave out.
        denied: Patterns from the host's settings, which name the server as well as the tool.
    """

    command: str | None
    args: list[str] = field(repr=False)
    env: dict[str, str] = field(repr=False)
    cwd: str | None
    url: str | None = field(repr=False)
    headers: dict[str, str] = field(repr=False)
    trusted: bool
    asks_host: bool
    prefix: str | None
    declare: Declare
    defaults: ToolOptions
    included: list[list[str]]
    excluded: list[str]
    denied: list[str]

    def offers(self, server: str, tool: str) -> bool:
        """Whether a tool of this server, by the server's own name for it, is switched on."""
        claude = f"mcp__{re.sub(r'[^A-Za-z0-9_-]', '_', server)}"
        spellings = (tool, f"{server}__{tool}", f"mcp_{server}_{tool}", claude, f"{claude}__{tool}")
        return (
            all(any(matches(tool, one) for one in patterns) for patterns in self.included)
            and not any(matches(tool, one) for one in self.excluded)
            and not any(matches(name, one) for name in spellings for one in self.denied)
        )

    def check_names(self, tools: Collection[str]) -> None:
        """Refuse a misspelt name among the excluded tools, which would leave that tool on."""
        for pattern in self.excluded:
            if not any(matches(tool, pattern) for tool in tools):
                raise ValueError(
                    f"the excluded '{pattern}' matches no tool; the tools are: {listing(tools)}"
                )


def matches(name: str, pattern: str) -> bool:
    return name == pattern or fnmatchcase(name, pattern)


def servers_in(
    config: Mapping[str, Any] | str | os.PathLike[str], with_auth: Collection[str] = ()
) -> dict[str, ServerConfig]:
    """The servers of a file or mapping that are switched on.

    Args:
        with_auth: The names of the servers that the caller has an auth provider for.

    Raises:
        ValueError: Something is wrong or cannot be honoured. The message names it.
    """
    settings: Any = config
    workspace = Workspace(Path.cwd())
    if isinstance(config, str | os.PathLike):
        settings, workspace = read_config(Path(config)), Workspace.of(Path(config))
    entries = _entries(settings)
    if unknown := set(with_auth).difference(entries):
        raise ValueError(f"auth= names no server: {listing(sorted(unknown))}")
    allowed, off, denied = (
        [_texts(path, value) for path, value in _found(settings, paths)]
        for paths in (_SERVERS_ON, _SERVERS_OFF, _TOOLS_OFF)
    )
    servers = {}
    for name, given in entries.items():
        if any(name not in names for names in allowed) or any(name in names for names in off):
            continue
        with _about(f"MCP server {name!r}"):
            entry = _Entry(given, workspace)
            if entry.flag("enabled", True) and not entry.flag("disabled", False):
                entry.refuse_unsupported(has_auth=name in with_auth)
                servers[name] = entry.parse([one for names in denied for one in names])
    return servers


def _entries(settings: Any) -> dict[str, Mapping[str, Any]]:
    if not isinstance(settings, Mapping):
        raise ValueError(_LAYOUT)
    if dict(_found(settings, ["mcp.serverCommand"])):
        raise ValueError("`mcp.serverCommand` is not supported; list the server in `mcpServers`")
    entries: dict[str, Mapping[str, Any]] = {}
    for servers in [value for _, value in _found(settings, _SERVER_LISTS)] or [settings]:
        if not isinstance(servers, Mapping):
            raise ValueError(_LAYOUT)
        for name, entry in servers.items():
            if not isinstance(entry, Mapping):
                raise ValueError(_LAYOUT)
            if entries.setdefault(name, entry) != entry:
                raise ValueError(f"two servers are named {name!r}")
    return entries


def _found(settings: Mapping[str, Any], paths: Collection[str]) -> Iterator[tuple[str, Any]]:
    """The value at each of these paths that has one."""
    # Claude Code keeps each project's settings under its folder, in the user's own file.
    projects = settings.get("projects")
    project = projects.get(os.getcwd()) if isinstance(projects, Mapping) else None
    for value_root in (settings, project):
        for path in paths:
            value: Any = value_root
            for step in path.split("."):
                keys = value if isinstance(value, Mapping) else ()
                value = next((value[key] for key in keys if _fold(key) == _fold(step)), None)
            if value is not None:
                yield path, value


def _fold(key: object) -> str:
    return re.sub(r"[\s_-]", "", str(key)).lower()


@contextmanager
def _about(subject: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        raise ValueError(f"{subject}: {error}") from None


def _text(key: str, value: Any) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | float | os.PathLike):
        raise ValueError(f"`{key}` must be text")
    return str(value)


def _texts(key: str, value: Any) -> list[str]:
    if not isinstance(value, list | tuple):
        raise ValueError(f"`{key}` must be a list")
    return [_text(f"{key}[{index}]", one) for index, one in enumerate(value)]


class _Entry:
    """Reads one server's entry, whatever the case and separators of its keys."""

    def __init__(self, given: Mapping[str, Any], workspace: Workspace) -> None:
        self._workspace = workspace
        self._values: dict[str, Any] = {}
        self._unknown: list[str] = []
        known = {_fold(key): key for key in _KEYS}
        for key, value in given.items():
            if value is None:
                continue
            if (meant := known.get(_fold(key))) is None:
                if not str(key).startswith(("_", "$", "//", "#")):  # comments, in plain JSON
                    self._unknown.append(str(key))
            elif meant in self._values:
                raise ValueError(f"`{meant}` is given twice")
            else:
                self._values[meant] = value

    def flag(self, key: str, default: bool) -> bool:
        value = self._values.get(key, default)
        if not isinstance(value, bool):
            raise ValueError(f"`{key}` must be true or false")
        return value

    def refuse_unsupported(self, *, has_auth: bool) -> None:
        for key in self._unknown:
            near = get_close_matches(key, _KEYS, 1, 0.75)
            hint = f"; did you mean `{near[0]}`?" if near else ""
            raise ValueError(f"the key {key!r} is not supported{hint}")
        if self.flag("sandboxEnabled", False):
            raise ValueError("`sandboxEnabled` is not supported: the server would run unconfined")
        for key, value in self._given(_LOGIN):
            is_off = not value or (isinstance(value, Mapping) and value.get("enabled") is False)
            if not is_off and not has_auth:
                raise ValueError(
                    f"`{key}` is not supported; put a token in `headers`, "
                    "or give connect() an auth provider for this server"
                )
        if has_auth and not self._given(_URL):
            raise ValueError("auth= is for a server with a `url`")

    def parse(self, denied: list[str]) -> ServerConfig:
        urls = {self._expanded(key) for key, value in self._given(_URL) if value}
        command = self._expanded("command")
        if len(urls) + bool(command) != 1:
            raise ValueError("it needs either a `command` or a `url`")
        url = urls.pop() if urls else None
        self._check_transport(url)
        env = self._env_file() | self._variables("env")
        texts = _texts("args", self._values.get("args", []))
        with _about("`args`"):
            args = [self._workspace.expand(one, shell_names=env) for one in texts]
        cwd = self._expanded("cwd")
        if self._workspace.is_editors:
            cwd = str(self._workspace.folder / (cwd or ""))
        return ServerConfig(
            command=command,
            args=args,
            env=env,
            cwd=cwd,
            url=url,
            headers=self._variables("headers"),
            trusted=self.flag("trusted", False),
            asks_host=self.flag("askHost", False),
            prefix=self._expanded("prefix"),
            declare=self._declare(),
            defaults=self._timeout(),
            included=[_texts(key, value) for key, value in self._given(_INCLUDE)],
            excluded=[one for key, value in self._given(_EXCLUDE) for one in _texts(key, value)],
            denied=denied,
        )

    def _given(self, keys: Collection[str]) -> list[tuple[str, Any]]:
        return [(key, self._values[key]) for key in keys if key in self._values]

    def _expanded(self, key: str) -> str | None:
        text = _text(key, self._values.get(key, ""))
        with _about(f"`{key}`"):
            return self._workspace.expand(text) or None

    def _mapping(self, key: str) -> Mapping[str, Any]:
        value = self._values.get(key, {})
        if not isinstance(value, Mapping):
            raise ValueError(f"`{key}` must be an object")
        return value

    def _variables(self, key: str) -> dict[str, str]:
        variables = {}
        for name, value in self._mapping(key).items():
            if value is not None:
                text = (
                    str(value).lower() if isinstance(value, bool) else _text(f"{key}.{name}", value)
                )
                with _about(f"`{key}.{name}`"):
                    variables[name] = self._workspace.expand(text)
        return variables

    def _env_file(self) -> dict[str, str]:
        if (name := self._expanded("envFile")) is None:
            return {}
        if "command" not in self._values:
            raise ValueError("`envFile` is for a server with a `command`")
        path = self._workspace.folder / os.path.expanduser(name)
        with _about(f"`envFile` {path}"):
            return read_env_file(path)

    def _check_transport(self, url: str | None) -> None:
        for key, kind in self._given(_TYPE):
            if _fold(kind) not in (("http", "streamablehttp") if url else ("stdio", "local")):
                raise ValueError(
                    f"the {key} {kind!r} is not supported here; "
                    "use 'stdio' with a `command`, or 'http' (streamable HTTP) with a `url`"
                )
        if url and not url.lower().startswith(("http://", "https://")):
            raise ValueError("its `url` must start with http:// or https://")

    def _timeout(self) -> ToolOptions:
        if (timeout := self._values.get("timeout")) is None:
            return {}
        if not re.fullmatch(r"\d+(\.\d+)?", str(timeout)) or not (timeout := float(timeout)):
            raise ValueError("`timeout` must be a number above 0")
        if self._given(_IN_SECONDS) and timeout <= 3600:  # the most that those hosts allow
            return {"timeout": timeout}
        if timeout < 1000:
            raise ValueError(
                f"`timeout` is in milliseconds, and {timeout:g} looks like seconds; "
                f"write {timeout * 1000:.0f}"
            )
        return {"timeout": timeout / 1000}

    def _declare(self) -> Declare:
        """`tool()` checks the options. Only a limit needs turning from JSON into an object."""
        declare = {}
        for pattern, options in self._mapping("declare").items():
            if isinstance(options, Mapping) and isinstance(limit := options.get("limit"), Mapping):
                with _about(f"`declare.{pattern}.limit`"):
                    # One limit for the entry, which all the tools that it matches share.
                    options = {**options, "limit": Limit(**limit)}
            declare[pattern] = options
        return declare
