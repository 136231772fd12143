"""Run an LLM's batched tool calls as a dependency graph."""

from typing import TYPE_CHECKING

from ._batch import Batch
from ._calls import Call, Decision, Error, Event, Media, Request, Result, Results, TurnCutOff
from ._context import Caller, Context
from ._errors import ToolError
from ._journal import Journal, MemoryJournal
from ._limit import Limit
from ._marks import Quote, Sensitive, Verbatim
from ._orchestrator import Orchestrator
from ._otlp import configure_tracing
from ._plan import Plan
from ._tool import Cache, Tool, tool

if TYPE_CHECKING:
    from ._sqlite import SQLiteJournal
else:

    def __getattr__(name):
        if name != "SQLiteJournal":
            raise AttributeError(f"module 'toolweave' has no attribute '{name}'")
        from ._sqlite import SQLiteJournal  # only those who use it pay for importing sqlite3

        return SQLiteJournal


__all__ = [
    "Batch",
    "Cache",
    "Call",
    "Caller",
    "Context",
    "Decision",
    "Error",
    "Event",
    "Journal",
    "Limit",
    "Media",
    "MemoryJournal",
    "Orchestrator",
    "Plan",
    "Quote",
    "Request",
    "Result",
    "Results",
    "SQLiteJournal",
    "Sensitive",
    "Tool",
    "ToolError",
    "TurnCutOff",
    "Verbatim",
    "configure_tracing",
    "tool",
]
