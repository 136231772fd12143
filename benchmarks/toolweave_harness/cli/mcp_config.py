"""Starts the MCP servers in the file that `--mcp` names."""

import sys
import warnings
from collections.abc import AsyncIterator, Collection
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from toolweave.lowlevel import printable

from ..files import InputError, read_json

if TYPE_CHECKING:
    from toolweave_adapters.mcp import ServerTools


@asynccontextmanager
async def mcp_tools(
    file: str | Path | None, taken: Collection[str] = (), timeout: float = 60.0
) -> "AsyncIterator[ServerTools | tuple[()]]":
    """The tools of the file's servers, which run until the block ends. With no file, none.

    A server that does not start is named on standard error, and the others go on.

    Args:
        taken: Names of other tools. A server's tool with such a name gets a prefix.
        timeout: Seconds to wait for the servers to start.
    """
    if file is None:
        yield ()
        return
    try:
        from toolweave_adapters.mcp import connect
    except ImportError as error:
        raise InputError(str(error)) from None
    config = read_json(file) if str(file) == "-" else file
    async with AsyncExitStack() as stack:
        try:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", UserWarning)
                servers = connect(config, taken=taken, timeout=timeout)
                tools = await stack.enter_async_context(servers)
        except (ValueError, ConnectionError) as error:
            raise InputError(str(error), file=file) from None
        for warning in caught:
            print(f"warning: {printable(warning.message)}", file=sys.stderr)
        yield tools
