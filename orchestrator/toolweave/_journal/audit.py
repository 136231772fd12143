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
from contextlib import suppress
from json.encoder import encode_basestring_ascii as _quote
from typing import Any

from pydantic_core import to_json

from .._base.caller import identity_of
from .._base.calls import Error, Result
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
_NOT_ENDED = '"ok":null,"error":null,"message":null'
_SUCCEEDED = '"ok":true,"error":null,"message":null'
_NOT_ASKED = '"reason":null,"approved":null,"decided_by":null,"proposed":null'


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

    __slots__ = ("_batch", "_caller", "_prompt_time", "prompt")

    def __init__(self, batch: BatchInfo, prompt: Any) -> None:
        self._batch = batch
        self._caller = "null" if batch.caller is None else None
        self._prompt_time: str | None = None
        self.prompt = None if prompt is None else jsonable(prompt)

    def record(self, call: CallRecord, event: str, result: Result | None) -> str:
        """Log the event, and return it as JSON for the journal.

        Every write pays for this, so the text is put together from parts, most of them constant.
        """
        batch, job = self._batch, call.job
        now = to_json(time.time()).decode()
        if self._caller is None:
            self._caller = _dump(identity_of(batch.caller))
        if result is None:
            outcome, value = _NOT_ENDED, "null"
        elif result.error is None:
            outcome, value = _SUCCEEDED, result.json
        else:
            outcome, value = self._failure(call, result.error), "null"
        prompt = "null" if self.prompt is None else self._prompt(now)
        approval = self._approval(call) if call.reason or call.decision else _NOT_ASKED
        try:
            call_id, tool = _quote(job.call.id), _quote(job.name)
        except TypeError:  # some servers send a number or null
            call_id, tool = _dump(job.call.id), _dump(job.name)
        facts = (
            f'{{"event":"{event}","time":{now},"batch":{_quote(batch.id)},'
            f'"position":{job.position},"item":{"null" if job.item is None else job.item},'
            f'"call_id":{call_id},"caller":{self._caller},"prompt":{prompt},'
            f'"tool":{tool},{outcome},"attempts":{call.attempts},{approval},'
            f'"untrusted":{_dump(job.taint) if job.taint else "[]"},'
            f'"trace_id":{_quote(batch.trace_id) if batch.trace_id else "null"}'
        )
        try:
            if log := logger("toolweave.audit", logging.INFO):
                fields = json.loads(facts + "}")
                log.info(**{name: fields[name] for name in _LOGGED})
        except Exception:  # the application's processors must not cost a write its record or result
            logging.getLogger("toolweave").error("the audit log failed; the journal has the record")
        if job.arguments is None or batch.has_secrets or job.concealed:
            secrets = batch.secrets
            written = _dump(secrets.written(job, batch.has_secrets))
            resolved = _dump(secrets.resolved(job))
            if outcome is _SUCCEEDED and (job.holds_secret or secrets.may_be_in(value)):
                value = _dump(secrets.value(job, value))
        else:
            # With nothing to mask, text that is JSON already goes in unparsed: it may be megabytes.
            written, resolved = well_formed(job.text.strip()) or "{}", _dump(job.arguments)
        return f'{facts},"resolved":{resolved},"written":{written},"result":{value}}}'

    def _failure(self, call: CallRecord, error: Error) -> str:
        job = call.job
        hidden = job.concealed or (job.holds_secret and _ran(call))
        message = MASK if hidden else shorten(self._batch.secrets.scrub(error.message), 4000)
        return f'"ok":false,"error":{_dump(error.code)},"message":{_dump(message)}'

    def _approval(self, call: CallRecord) -> str:
        decision = call.decision
        fields = {
            "reason": self._batch.secrets.scrub(call.reason) if call.reason else None,
            "approved": None if decision is None else decision.approved is True,
            "decided_by": None if decision is None else decision.by,
            "proposed": call.proposed,
        }
        return _dump(fields)[1:-1]

    def _prompt(self, now: str) -> str:
        if self._prompt_time is not None:
            return f'null,"prompt_time":{self._prompt_time}'
        if not isinstance(self.prompt, str) or len(self.prompt) > _SHORT_PROMPT:
            self._prompt_time = now
        return _dump(self._batch.secrets.scrub(self.prompt))


def _dump(value: Any) -> str:
    try:
        return to_json(value, serialize_unknown=True, inf_nan_mode="strings").decode()
    except ValueError:
        with suppress(ValueError, TypeError, RecursionError):  # it can write a lone surrogate
            return json.dumps(value, default=str, allow_nan=False)
        return json.dumps(ascii(value))  # a default that has no JSON form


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
