"""Use the tools of MCP servers, and offer tools to MCP hosts.

`connect` and `load_tools` are the client's side. `create_server` is the server's, which
`serve_stdio` and `serve_http` run.
"""

from .._common.extras import needs_extra

with needs_extra("mcp"):
    import dotenv  # noqa: F401
    import jsonc  # type: ignore[import-untyped]  # noqa: F401
    import mcp  # noqa: F401

from ._client import load_tools
from ._connect import ServerTools, connect
from ._host import ask_host
from ._server import create_server
from ._transports import serve_http, serve_stdio

__all__ = [
    "ServerTools",
    "ask_host",
    "connect",
    "create_server",
    "load_tools",
    "serve_http",
    "serve_stdio",
]
