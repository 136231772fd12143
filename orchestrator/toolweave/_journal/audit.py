"""Audit records: who asked for what, and what came of it. No secret reaches one."""

import json
import logging
import time
from typing import TYPE_CHECKING, Any

from pydantic_core import to_json

from .._base.context import identity_of
from .._base.errors import MASK
from .._base.log import logger
from .._planning.job import Job
from .._planning.planner import holds_secret

if TYPE_CHECKING:
    from .._execution.run import Run

INTENT, WRITE, REQUEST, REFUSAL = "intent", "write", "request", "refusal"
_PASSED_OVER = ("skipped", "cancelled", "timeout")


def event_of(job: Job) -> str | None:
    """What an answered job is to be recorded as. A read counts only if it was turned away."""
    assert job.result is not None
    error = job.result.error
    if job.attempts or error is None:
        return WRITE if job.writes else None
    return REFUSAL if job.writes or error.code not in _PASSED_OVER else None


def audit(run: "Run", job: Job, event: str, prompt: Any) -> str:
    """Log the event, and return it as JSON for the journal."""
    result, decision, secrets = job.result, job.decision, run.secrets
    error = result and result.error
    message = error and (MASK if job.attempts and holds_secret(job) else error.message)
    record = {
        "event": event,
        "time": time.time(),
        "batch": run.id,
        "position": job.position,
        "item": job.item,
        "call_id": job.call.id,
        "caller": identity_of(run.caller),
        "prompt": prompt and secrets.prompt(prompt),
        "tool": job.name,
        "written": secrets.written(job, run.host._has_secrets),
        "resolved": secrets.resolved(job),
        "ok": result and not error,
        "result": secrets.value(job) if result and not error else None,
        "error": error and error.code,
        "message": message and secrets.scrub(message),
        "attempts": job.attempts,
        "reason": secrets.scrub(job.reason) if job.reason else None,
        "approved": None if decision is None else decision.approved is True,
        "decided_by": None if decision is None else decision.by,
        "untrusted": job.taint,
        "trace_id": run.trace and run.trace.id,
    }
    try:
        if log := logger("toolweave.audit", logging.INFO):
            log.info(**record)
    except Exception:  # the host's processors must not cost a write its record or its result
        logging.getLogger("toolweave").error("the audit log failed; the journal has the record")
    try:
        return to_json(record).decode()
    except ValueError:  # a lone surrogate in an id or a name
        return json.dumps(record, default=str)
