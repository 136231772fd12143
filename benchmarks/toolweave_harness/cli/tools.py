"""The tools that `--tools` and `--mcp` name."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from toolweave import Orchestrator

from ..files import InputError
from ..loading import load_orchestrator
from .mcp_config import mcp_tools


def own_tools(tools: str | None, mcp: str | None) -> Orchestrator:
    """Call it before the event loop starts: the user's module may run one as it is imported."""
    if tools is None and mcp is None:
        raise InputError("name the tools with --tools module:name, --mcp FILE, or both")
    return Orchestrator() if tools is None else load_orchestrator(tools)


@asynccontextmanager
async def with_servers(own: Orchestrator, mcp: str | None) -> AsyncIterator[Orchestrator]:
    """A copy of the orchestrator that has the servers' tools too."""
    async with mcp_tools(mcp, taken=own.tools) as served:
        yield own.with_tools([*own.tools.values(), *served])
