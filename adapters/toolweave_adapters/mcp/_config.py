"""The `mcpServers` layout that MCP hosts share, with `trusted`, `prefix` and `declare` added."""

import os
import re
from collections.abc import Mapping
from difflib import get_close_matches
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    AliasChoices,
    BaseModel,
    ConfigDict,
    Field,
    StrictBool,
    ValidationError,
    model_validator,
)

_VARIABLE = re.compile(r"\$\{(?:env:)?(?P<name>[A-Za-z_]\w*)(?::-(?P<default>[^}]*))?\}")
_HTTP = ("http", "streamablehttp")
_MEANINGFUL = ("trusted", "prefix", "declare", "disabled", "command", "args", "env", "headers")


def _expand(text: str) -> str:
    def look_up(found: re.Match[str]) -> str:
        value = os.environ.get(found["name"])
        if found["default"] is not None:
            return value or found["default"]
        if value is None:
            raise ValueError(f"the environment variable {found['name']} is not set")
        return value

    return _VARIABLE.sub(look_up, text)


Text = Annotated[str, AfterValidator(_expand)]


class ServerConfig(BaseModel):
    """One server. Keys that only other hosts know are passed over."""

    model_config = ConfigDict(coerce_numbers_to_str=True, hide_input_in_errors=True)

    type: str | None = None
    command: Text | None = None
    args: list[Text] = []
    env: dict[str, Text] = {}
    cwd: Text | None = None
    url: Text | None = Field(None, validation_alias=AliasChoices("url", "serverUrl", "httpUrl"))
    headers: dict[str, Text] = {}
    trusted: StrictBool = False
    prefix: str | None = None
    declare: dict[str, Mapping[str, Any]] = {}
    included: list[str] | None = Field(None, alias="includeTools")
    excluded: list[str] = Field([], validation_alias=AliasChoices("excludeTools", "disabledTools"))

    @model_validator(mode="before")
    @classmethod
    def _catch_misspellings(cls, given: Mapping[str, Any]) -> Any:
        for key in given:
            for meant in get_close_matches(str(key).lower().strip(), _MEANINGFUL, 1, 0.84):
                if key != meant:
                    raise ValueError(f"there is no key {key!r}; did you mean '{meant}'?")
        return {key: value for key, value in given.items() if value is not None}

    @model_validator(mode="after")
    def _check_transport(self) -> Self:
        if bool(self.command) == bool(self.url):
            raise ValueError("it needs either a `command` or a `url`")
        kind = re.sub("[-_]", "", self.type or "").lower()
        if kind and kind not in (_HTTP if self.url else ("stdio",)):
            raise ValueError(
                f"the type {self.type!r} is not supported here; "
                "use 'stdio' with a `command`, or 'http' (streamable HTTP) with a `url`"
            )
        if self.url and not self.url.lower().startswith(("http://", "https://")):
            raise ValueError("its `url` must start with http:// or https://")
        return self


def entries_in(config: Any) -> Mapping[str, Mapping[str, Any]]:
    """The entries of `{"mcpServers": {NAME: {...}}}`, or of the inner mapping alone."""
    servers = config
    if isinstance(config, Mapping):
        servers = config.get("mcpServers", config.get("servers", config))
    if not isinstance(servers, Mapping) or not all(
        isinstance(entry, Mapping) for entry in servers.values()
    ):
        raise ValueError('expected {"mcpServers": {"NAME": {"command": ...} or {"url": ...}}}')
    return servers


def servers_in(config: Any) -> dict[str, ServerConfig]:
    """The servers that are not disabled."""
    found = {}
    for name, entry in entries_in(config).items():
        disabled = entry.get("disabled") or False
        if not isinstance(disabled, bool):
            raise ValueError(f"MCP server {name!r}: `disabled` must be true or false")
        if disabled:
            continue
        try:
            found[name] = ServerConfig.model_validate(entry)
        except ValidationError as error:
            first = error.errors()[0]
            where = f"`{'.'.join(map(str, first['loc']))}`: " if first["loc"] else ""
            cause = first["msg"].removeprefix("Value error, ")
            raise ValueError(f"MCP server {name!r}: {where}{cause}") from None
    return found
