"""What adapters, drivers and the harness build on. Applications need only `toolweave`."""

from ._base.caller import identity_of
from ._base.calls import CAUSES, gather_items
from ._base.errors import CHECK, MASK, ForeignError, Refusal, as_tool_error, outcome_unknown
from ._base.hooks import hook
from ._base.json import LongNumber, arguments_text, jsonable, leaves, loads, parse_arguments
from ._base.log import logger
from ._base.options import Sizes
from ._base.requests import read_only_arguments
from ._base.text import listing, printable, shorten
from ._base.values import value_json
from ._driving import (
    DriverOptions,
    claims_of,
    derive,
    engine_of,
    mask,
    note_wait,
    open_batch,
    read_pause,
    retarget_references,
    running_call,
    withdraw,
)
from ._durable.client import RemoteOrchestrator, RemoteRun
from ._durable.messages import (
    AssignedCall,
    Assignment,
    BatchFacts,
    CallOutcome,
    CheckedCall,
    News,
    PendingCall,
    PlannedBatch,
    PlannedCall,
    Progress,
    SourceCall,
    StoredCaller,
    place_of,
)
from ._durable.worker import CallWorker
from ._execution.attempt import end_notice
from ._execution.driven_batch import DrivenBatch, Driving, Supplied
from ._execution.engine import Engine, FinishedBatch, Shared
from ._execution.lifetime import CANCELLED, WITHDRAWN
from ._execution.retry import FIRST_BACKOFF, MAX_BACKOFF
from ._journal.audit import Record, read_record, time_of, with_prompts
from ._journal.ids import DerivedKey
from ._loop.backend import current_runtime
from ._loop.blocking import run_blocking
from ._loop.io_thread import IOThread
from ._loop.waiting import result_of
from ._permissions.approval import EXPIRED, PAUSED, UNOBTAINED, Asked, Paused, ask, denial, standing
from ._permissions.policy import consult
from ._planning.edges import Edges, describe_edge
from ._planning.job import Job
from ._planning.planner import Planner
from ._planning.records import CallRecord
from ._planning.references.instructions import INSTRUCTIONS
from ._planning.references.syntax import Reference, may_refer, same_tool, scan
from ._scheduling.claim_table import ClaimTable, Lane, conflict, lanes_entered, lanes_opposed
from ._scheduling.claims import READ, USE, WRITE, Claim, Keys
from ._scheduling.coordinator import Coordinator, Lease, LeaseRequest
from ._scheduling.gate import GATE, GATE_CONSTANTS
from ._scheduling.keys import ALL_WRITES, ANYTHING, Key, as_spelled, fold, key_text
from ._scheduling.limit import Capacity, LeakyLimit, Need, require_positive
from ._scheduling.scheduler import Command, Scheduler
from ._scheduling.staleness import stale_steps
from ._scheduling.step import Step
from ._tools.annotations import Mark, Marks, marks_of, secret_keys
from ._tools.coercion import conform
from ._tools.depends import injected_parameters
from ._tools.hinted_schema import returns_of
from ._tools.hints import hint_of
from ._tools.mismatch import Mismatch
from ._tools.options import checked
from ._tools.schema import applicable
from ._tools.tool import AnyTool, tool_inside
from ._tools.variant import Declares, variant

__all__ = [
    "ALL_WRITES",
    "ANYTHING",
    "CANCELLED",
    "CAUSES",
    "CHECK",
    "EXPIRED",
    "FIRST_BACKOFF",
    "GATE",
    "GATE_CONSTANTS",
    "INSTRUCTIONS",
    "MASK",
    "MAX_BACKOFF",
    "PAUSED",
    "READ",
    "UNOBTAINED",
    "USE",
    "WITHDRAWN",
    "WRITE",
    "AnyTool",
    "Asked",
    "AssignedCall",
    "Assignment",
    "BatchFacts",
    "CallOutcome",
    "CallRecord",
    "CallWorker",
    "Capacity",
    "CheckedCall",
    "Claim",
    "ClaimTable",
    "Command",
    "Coordinator",
    "Declares",
    "DerivedKey",
    "DrivenBatch",
    "DriverOptions",
    "Driving",
    "Edges",
    "Engine",
    "FinishedBatch",
    "ForeignError",
    "IOThread",
    "Job",
    "Key",
    "Keys",
    "Lane",
    "LeakyLimit",
    "Lease",
    "LeaseRequest",
    "LongNumber",
    "Mark",
    "Marks",
    "Mismatch",
    "Need",
    "News",
    "Paused",
    "PendingCall",
    "PlannedBatch",
    "PlannedCall",
    "Planner",
    "Progress",
    "Record",
    "Reference",
    "Refusal",
    "RemoteOrchestrator",
    "RemoteRun",
    "Scheduler",
    "Shared",
    "Sizes",
    "SourceCall",
    "Step",
    "StoredCaller",
    "Supplied",
    "applicable",
    "arguments_text",
    "as_spelled",
    "as_tool_error",
    "ask",
    "checked",
    "claims_of",
    "conflict",
    "conform",
    "consult",
    "current_runtime",
    "denial",
    "derive",
    "describe_edge",
    "end_notice",
    "engine_of",
    "fold",
    "gather_items",
    "hint_of",
    "hook",
    "identity_of",
    "injected_parameters",
    "jsonable",
    "key_text",
    "lanes_entered",
    "lanes_opposed",
    "leaves",
    "listing",
    "loads",
    "logger",
    "marks_of",
    "mask",
    "may_refer",
    "note_wait",
    "open_batch",
    "outcome_unknown",
    "parse_arguments",
    "place_of",
    "printable",
    "read_only_arguments",
    "read_pause",
    "read_record",
    "require_positive",
    "result_of",
    "retarget_references",
    "returns_of",
    "run_blocking",
    "running_call",
    "same_tool",
    "scan",
    "secret_keys",
    "shorten",
    "stale_steps",
    "standing",
    "time_of",
    "tool_inside",
    "value_json",
    "variant",
    "with_prompts",
    "withdraw",
]
