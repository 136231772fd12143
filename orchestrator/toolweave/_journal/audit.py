"""Audit records: who asked for what, and what came of it. No secret reaches one.

A long prompt is stored once, in the first record of its batch. Later records hold that record's
time instead, as `prompt_time`, and `with_prompts` puts the prompt back when they are read.
"""

import json
import logging
import math
import re
import time
from collections.abc import AsyncIterator, Callable
from typing import Any

from pydantic_core import to_json

from .._base.caller import identity_of
from .._base.calls import Result
from .._base.errors import MASK
from .._base.json import jsonable
from .._base.log import logger
from .._base.text import shorten, well_formed
from .._planning.records import BatchInfo, CallRecord

Record = dict[str, Any]
"""An audit record. The manual's page on the journal lists the fields."""

INTENT, WRITE, REQUEST, REFUSAL = "intent", "write", "request", "refusal"
_PASSED_OVER = ("skipped", "cancelled", "timeout")
_LOGGED = (
    *("event", "time", "batch", "position", "item", "call_id", "caller", "tool", "ok", "error"),
    *("attempts", "approved", "decided_by", "untrusted", "trace_id"),
)
"""Logs are read widely and kept carelessly, so they get no argument, value, message or prompt."""
_SHORT_PROMPT = 200
_PROMPTS_KEPT = 64
_TIME = re.compile(r'\{"event":"\w+","time":([0-9.]+),')
_MAX_DIGITS = 4000


def event_of(call: CallRecord, result: Result) -> str | None:
    """What an answered call is to be recorded as. A read counts only if it was turned away."""
    writes = call.step.writes
    if result.error is None or _ran(call):
        return WRITE if writes else None
    return REFUSAL if writes or result.error.code not in _PASSED_OVER else None


def _ran(call: CallRecord) -> bool:
    """Whether its answer came from its tool."""
    return call.source == "cache" or (bool(call.attempts) and call.source != "middleware")


class Auditor:
    """Makes the audit records of one run of a batch.

    Attributes:
        prompt: The batch's `prompt` in JSON form.
    """

    __slots__ = ("_batch", "_prompt_time", "prompt")

    def __init__(self, batch: BatchInfo, prompt: Any) -> None:
        self._batch = batch
        self._prompt_time: float | None = None
        self.prompt = None if prompt is None else jsonable(prompt)

    def record(self, call: CallRecord, event: str, result: Result | None) -> str:
        """Log the event, and return it as JSON for the journal."""
        batch, job, decision = self._batch, call.job, call.decision
        error = result and result.error
        record = {
            "event": event,
            "time": time.time(),
            "batch": batch.id,
            "position": job.position,
            "item": job.item,
            "call_id": job.call.id,
            "caller": identity_of(batch.caller),
            "prompt": None,
            "tool": job.name,
            "ok": result and not error,
            "error": error and error.code,
            "message": None,
            "attempts": call.attempts,
            "reason": batch.secrets.scrub(call.reason) if call.reason else None,
            "approved": None if decision is None else decision.approved is True,
            "decided_by": None if decision is None else decision.by,
            "proposed": call.proposed,
            "untrusted": job.taint,
            "trace_id": batch.trace_id,
        }
        if error:
            hidden = job.concealed or (job.holds_secret and _ran(call))
            record["message"] = (
                MASK if hidden else shorten(batch.secrets.scrub(error.message), 4000)
            )
        if self.prompt is not None:
            self._add_prompt(record)
        _log(record)
        value = result.json if result and not error else "null"
        # With nothing to mask, text that is JSON already goes in unparsed: it may be megabytes.
        if job.arguments is not None and not (batch.config.has_secrets or job.concealed):
            record["resolved"] = job.arguments
            written = well_formed(job.text.strip()) or "{}"
            return f'{_dump(record)[:-1]},"written":{written},"result":{value}}}'
        secrets = batch.secrets
        record["written"] = secrets.written(job, batch.config.has_secrets)
        record["resolved"] = secrets.resolved(job)
        if not result or error or not (job.holds_secret or secrets.may_be_in(value)):
            return f'{_dump(record)[:-1]},"result":{value}}}'
        record["result"] = secrets.value(job, value)
        return _dump(record)

    def _add_prompt(self, record: Record) -> None:
        if self._prompt_time is not None:
            record["prompt_time"] = self._prompt_time
            return
        record["prompt"] = self._batch.secrets.scrub(self.prompt)
        if not isinstance(self.prompt, str) or len(self.prompt) > _SHORT_PROMPT:
            self._prompt_time = record["time"]


def _log(record: Record) -> None:
    try:
        if log := logger("toolweave.audit", logging.INFO):
            log.info(**{name: record[name] for name in _LOGGED})
    except Exception:  # the application's processors must not cost a write its record or result
        logging.getLogger("toolweave").error("the audit log failed; the journal has the record")


def _dump(record: Record) -> str:
    try:
        return to_json(record, serialize_unknown=True, inf_nan_mode="strings").decode()
    except ValueError:  # a lone surrogate in an id or a name, or a default that has no JSON form
        return json.dumps(record | {"resolved": jsonable(record["resolved"])}, default=str)


def read_record(text: str) -> Record:
    """A stored record. An integer too long for Python to read is left as text."""
    record: Record = json.loads(text, parse_int=lambda n: int(n) if len(n) < _MAX_DIGITS else n)
    return record


def time_of(text: str) -> float:
    """The `time` of a stored record, without parsing the value that it may hold."""
    found = _TIME.match(text)
    return float(found[1] if found else read_record(text)["time"])


async def with_prompts(
    read: Callable[[float, float], AsyncIterator[Record]], since: float, until: float
) -> AsyncIterator[Record]:
    """The records that `read(since, until)` gives, each with its batch's prompt."""
    prompts: dict[tuple[str, float], Any] = {}
    async for record in read(since, until):
        if (first := record.pop("prompt_time", None)) is None:
            if record.get("prompt") is not None:
                prompts[record["batch"], record["time"]] = record["prompt"]
        else:
            if (record["batch"], first) not in prompts:
                around = read(first, math.nextafter(first, math.inf))
                own = [one["prompt"] async for one in around if one["batch"] == record["batch"]]
                prompts[record["batch"], first] = next(iter(own), None)
            record["prompt"] = prompts[record["batch"], first]
        if len(prompts) > _PROMPTS_KEPT:
            del prompts[next(iter(prompts))]
        yield record
