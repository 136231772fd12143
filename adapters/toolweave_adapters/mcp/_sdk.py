"""The only place that touches private parts of the `mcp` SDK.

`load_tools` is given a client that is already open, and the SDK takes the settings that we need
only when a client is made. `tests/adapters/mcp/test_sdk.py` fails when one of these parts changes.
If a part is missing, the client keeps the SDK's own behaviour.
"""

import gc
import inspect
from collections.abc import Callable
from typing import Any

import httpx2
from mcp import Client, StdioServerParameters, types
from mcp.client.streamable_http import streamable_http_client


def keep_open_on_network_error(client: Client) -> httpx2.AsyncClient | None:
    """Make a network error fail one request, instead of cancelling the client's whole block.

    Returns:
        The HTTP client that carries its requests, or None if it does not use streamable HTTP.
    """
    stream = getattr(_dispatcher(client), "_write_stream", None)
    if stream is None or isinstance(client.server, StdioServerParameters):
        return None
    # Nothing leads from a client to its transport, which is a local variable of this generator.
    code = inspect.unwrap(streamable_http_client).__code__
    for holder in gc.get_referrers(stream):
        if inspect.isasyncgen(holder) and holder.ag_code is code:
            names = holder.ag_frame.f_locals if holder.ag_frame else {}
            if "transport" in names:
                names["transport"]._keep_open_on_network_error = True
            return names.get("client")
    return None


def skip_output_check(client: Client, when: Callable[[], bool]) -> None:
    """Keep answers that do not fit their output schema. The SDK drops them after the tool ran."""
    check = client.session.validate_tool_result

    async def check_unless_ours(name: str, result: types.CallToolResult) -> None:
        if not when():
            await check(name, result)

    client.session.validate_tool_result = check_unless_ours  # type: ignore[method-assign]


def is_closed(client: Client) -> bool:
    """Whether the client was closed or its server has gone, so that nothing can be sent."""
    try:
        return bool(getattr(_dispatcher(client), "_closed", False))
    except RuntimeError:  # a client has no session once its block has ended
        return True


def _dispatcher(client: Client) -> Any:
    return getattr(client.session, "_dispatcher", None)
