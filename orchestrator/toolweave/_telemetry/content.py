"""The arguments, values and error text that `record_content=True` puts on spans, less secrets."""

from typing import Any

from pydantic_core import to_json

from .._base.text import shorten, well_formed
from .._planning.job import Job
from .._planning.records import BatchInfo, CallRecord

_MAX_CONTENT = 16_384


def attributes(batch: BatchInfo, call: CallRecord, arguments: Any) -> dict[str, str]:
    """The content of an answered call's span. `arguments` are those it began with, if it did."""
    secrets, job = batch.secrets, call.job
    if arguments is None:
        arguments = secrets.resolved(job)
    if arguments is None:
        arguments = secrets.written(job, batch.has_secrets)
    values = {"gen_ai.tool.call.arguments": secrets.scrub(arguments)}
    if call.result is not None and call.result.ok:
        values["gen_ai.tool.call.result"] = secrets.value(job, call.result.json)
    return {name: _as_json(value) for name, value in values.items()}


def error_text(batch: BatchInfo, call: CallRecord) -> str | None:
    """The message of a call that failed, unless that could quote a secret."""
    assert call.result is not None and call.result.error is not None
    for job in (one.job for one in (call, *(call.items or ()))):  # its message quotes an item's
        # A complaint about arguments that were not understood may quote any part of them.
        if job.holds_secret or (job.refusal is not None and takes_secret(job)):
            return None
    return well_formed(shorten(batch.secrets.scrub(call.result.error.message), _MAX_CONTENT))


def takes_secret(*jobs: Job) -> bool:
    """Whether the arguments of any of these may hold a secret."""
    return any(job.secret or job.concealed or (job.tool and job.tool.secrets) for job in jobs)


def _as_json(value: Any) -> str:
    try:
        text = to_json(value).decode()
    except ValueError:  # a lone surrogate
        text = ascii(value)
    return text if len(text) <= _MAX_CONTENT else f"{text[:_MAX_CONTENT]}... (clipped)"
