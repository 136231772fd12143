"""The file that `--mcp` names: the usual `mcpServers` layout."""

from collections.abc import AsyncIterator, Collection
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError, field_validator

from toolweave import Limit
from toolweave.lowlevel import AnyTool

from ..files import InputError, read_json

_Words = list[str] | str


class _Strict(BaseModel):
    # Strict, because the text "false" would otherwise declare a tool read-only.
    model_config = ConfigDict(strict=True, extra="forbid")


class _Limit(_Strict):
    rate: int | float | None = None
    per: float = 1.0
    concurrency: int | None = None
    max_wait: float | None = None


class _Options(_Strict):
    """The options of `tool()` that JSON can hold."""

    name: str = ""
    description: str = ""
    reads: _Words | None = None
    writes: _Words | None = None
    uses: _Words | None = None
    read_only: bool | None = None
    root: str | None = None
    confirm: bool | None = None
    idempotent: bool = False
    timeout: float | None = None
    retries: int = 0
    hedge: float | None = None
    cache: float | None = None
    limit: _Limit | None = None
    scopes: _Words = []
    tags: _Words = []
    untrusted: bool = False
    sensitive: bool = False

    @field_validator("limit")
    @classmethod
    def _build(cls, limit: _Limit | None) -> Limit | None:
        """One limit for each entry, which all the tools that it matches share."""
        return Limit(**limit.model_dump(exclude_unset=True)) if limit else None


_DECLARE = TypeAdapter(dict[str, _Options])


def read_mcp_config(file: str | Path) -> dict[str, Any]:
    """The file's servers, checked, as `toolweave_adapters.mcp.connect` takes them."""
    try:
        from toolweave_adapters.mcp._config import entries_in, servers_in
    except ImportError as error:
        raise InputError(str(error)) from None
    try:
        entries = entries_in(read_json(file))
        servers = servers_in({"mcpServers": entries})
        checked = {
            name: {**entries[name], "declare": _declared(name, server.declare)}
            for name, server in servers.items()
        }
    except ValueError as error:
        raise InputError(str(error), file=file) from None
    return {"mcpServers": checked}


def _declared(server: str, declare: Any) -> dict[str, dict[str, Any]]:
    try:
        parsed = _DECLARE.validate_python(declare)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"][: 3 if "limit" in first["loc"] else 2]))
        cause = first["msg"].removeprefix("Value error, ")
        if first["type"] == "extra_forbidden":
            cause = "there is no such option"
        raise ValueError(f"MCP server {server!r}: `declare.{where}`: {cause}") from None
    return {
        pattern: {name: value for name, value in options if name in options.model_fields_set}
        for pattern, options in parsed.items()
    }


@asynccontextmanager
async def mcp_tools(
    file: str | Path | None, taken: Collection[str] = ()
) -> AsyncIterator[list[AnyTool]]:
    """The tools of the file's servers, which run until the block ends. With no file, none.

    Args:
        taken: Names of other tools. A server's tool with such a name gets a prefix.
    """
    if file is None:
        yield []
        return
    config = read_mcp_config(file)
    from toolweave_adapters.mcp import connect

    async with AsyncExitStack() as stack:
        try:
            tools = await stack.enter_async_context(connect(config, taken=taken))
        except (ValueError, ConnectionError) as error:
            raise InputError(str(error), file=file) from None
        yield tools
