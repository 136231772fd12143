"""Run an LLM's batched tool calls as a dependency graph.

Declare what each tool touches with `tool`, and give the tools to an `Orchestrator`. It runs a batch
of calls with the results of running them one at a time, in the time of the longest chain.
"""

from typing import TYPE_CHECKING

from ._base.caller import Caller
from ._base.calls import Call, Error, Event, Media, Result, TurnCutOff
from ._base.context import Context
from ._base.errors import ToolError
from ._base.options import ResumeOptions, RunOptions
from ._base.requests import Approver, Decision, Decisions, Middleware, Policy, Request, Ruling
from ._base.results import Results
from ._execution.batch import Batch
from ._execution.feed import Calls
from ._execution.open_batch import OpenBatch, Submission
from ._journal.memory import MemoryJournal
from ._journal.protocol import Journal
from ._orchestrator import Orchestrator
from ._planning.plan import Plan
from ._scheduling.limit import Limit
from ._scheduling.statistics import CallStatistics, LimitStatistics, Statistics
from ._telemetry.setup import configure_tracing
from ._tools.annotations import Quote, Sensitive, Verbatim
from ._tools.depends import Depends
from ._tools.options import Cache, ToolOptions
from ._tools.tool import Tool, tool

if TYPE_CHECKING:
    from ._journal.sqlite import SQLiteJournal
else:

    def __getattr__(name):
        if name != "SQLiteJournal":
            raise AttributeError(f"module 'toolweave' has no attribute '{name}'")
        from ._journal.sqlite import SQLiteJournal  # only its users pay for importing sqlite3

        return SQLiteJournal


__all__ = [
    "Approver",
    "Batch",
    "Cache",
    "Call",
    "CallStatistics",
    "Caller",
    "Calls",
    "Context",
    "Decision",
    "Decisions",
    "Depends",
    "Error",
    "Event",
    "Journal",
    "Limit",
    "LimitStatistics",
    "Media",
    "MemoryJournal",
    "Middleware",
    "OpenBatch",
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
    "Statistics",
    "Submission",
    "Tool",
    "ToolError",
    "ToolOptions",
    "TurnCutOff",
    "Verbatim",
    "configure_tracing",
    "tool",
]
