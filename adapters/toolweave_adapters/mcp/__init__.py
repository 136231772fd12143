"""Use the tools of MCP servers, and offer tools to MCP hosts."""

from .._common.extras import needs_extra

with needs_extra("mcp"):
    import mcp  # noqa: F401

from ._client import load_tools
from ._connect import connect
from ._server import create_server, serve_stdio

__all__ = ["connect", "create_server", "load_tools", "serve_stdio"]
