"""The operations of an HTTP API as tools, from its OpenAPI 3.0 or 3.1 description."""

from ._tools import load_tools

__all__ = ["load_tools"]
