"""What adapters, drivers and the harness build on. Applications need only `toolweave`."""

from ._base.context import hook
from ._base.errors import CHECK, MASK, Refusal, as_tool_error, mask, shorten
from ._base.json import LongNumber, arguments_text, jsonable, leaves, loads, parse_arguments
from ._base.log import logger
from ._base.options import Sizes
from ._execution import run
from ._journal.protocol import Record, poll, result_of
from ._loop.backend import Cancellable, current_runtime, run_blocking
from ._loop.io_thread import IOThread, Task
from ._planning.redaction import guarded
from ._planning.references.instructions import INSTRUCTIONS
from ._planning.references.syntax import Reference, may_refer, scan
from ._scheduling.claim_table import ClaimTable, Lane, lanes_entered, lanes_opposed
from ._scheduling.claims import Claim, Keys
from ._scheduling.coordinator import Lease
from ._scheduling.limit import Need, require_positive
from ._tools.annotations import Mark, Marks, marks_of, secret_keys
from ._tools.coercion import Mismatch, conform
from ._tools.hints import hint_of
from ._tools.signature import returns_of
from ._tools.tool import AnyTool

__all__ = [
    "CHECK",
    "INSTRUCTIONS",
    "MASK",
    "AnyTool",
    "Cancellable",
    "Claim",
    "ClaimTable",
    "IOThread",
    "Keys",
    "Lane",
    "Lease",
    "LongNumber",
    "Mark",
    "Marks",
    "Mismatch",
    "Need",
    "Record",
    "Reference",
    "Refusal",
    "Sizes",
    "Task",
    "arguments_text",
    "as_tool_error",
    "conform",
    "current_runtime",
    "guarded",
    "hint_of",
    "hook",
    "jsonable",
    "lanes_entered",
    "lanes_opposed",
    "leaves",
    "loads",
    "logger",
    "marks_of",
    "mask",
    "may_refer",
    "parse_arguments",
    "poll",
    "require_positive",
    "result_of",
    "returns_of",
    "run",
    "run_blocking",
    "scan",
    "secret_keys",
    "shorten",
]
