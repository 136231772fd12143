"""Run an LLM's batched tool calls as a dependency graph."""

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
    "Sensitive",
    "Tool",
    "ToolError",
    "TurnCutOff",
    "Verbatim",
    "configure_tracing",
    "tool",
]
