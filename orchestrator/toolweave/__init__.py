"""Run an LLM's batched tool calls as a dependency graph."""

from typing import TYPE_CHECKING

from ._base.calls import (
    Call,
    Decision,
    Decisions,
    Error,
    Event,
    Media,
    Request,
    Result,
    Results,
    TurnCutOff,
)
from ._base.context import Caller, Context
from ._base.errors import ToolError
from ._base.options import ResumeOptions, RunOptions
from ._execution.batch import Batch
from ._journal.protocol import Journal, MemoryJournal
from ._orchestrator import Orchestrator
from ._permissions.policy import Approver, Policy, Ruling
from ._planning.plan import Plan
from ._scheduling.limit import Limit
from ._telemetry.setup import configure_tracing
from ._tools.annotations import Quote, Sensitive, Verbatim
from ._tools.tool import Cache, Tool, ToolOptions, tool

if TYPE_CHECKING:
    from ._journal.sqlite import SQLiteJournal
else:

    def __getattr__(name):
        if name != "SQLiteJournal":
            raise AttributeError(f"module 'toolweave' has no attribute '{name}'")
        from ._journal.sqlite import (
            SQLiteJournal,  # only those who use it pay for importing sqlite3
        )

        return SQLiteJournal


__all__ = [
    "Approver",
    "Batch",
    "Cache",
    "Call",
    "Caller",
    "Context",
    "Decision",
    "Decisions",
    "Error",
    "Event",
    "Journal",
    "Limit",
    "Media",
    "MemoryJournal",
    "Orchestrator",
    "Plan",
    "Policy",
    "Quote",
    "Request",
    "Result",
    "Results",
    "ResumeOptions",
    "Ruling",
    "RunOptions",
    "SQLiteJournal",
    "Sensitive",
    "Tool",
    "ToolError",
    "ToolOptions",
    "TurnCutOff",
    "Verbatim",
    "configure_tracing",
    "tool",
]
