"""The attributes of a call's span, other than its content."""

from typing import Any

from .._base.calls import CAUSES
from .._base.text import well_formed
from .._planning.job import Job
from .._planning.records import CallRecord

_WAITS = {cause: f"toolweave.wait.{cause}" for cause in CAUSES}
_SOURCES = {"cache": "toolweave.cached", "journal": "toolweave.replayed"}


def at_start(job: Job) -> dict[str, Any]:
    """What is known before the call runs, which is also what a sampler sees."""
    tool = job.tool
    facts: dict[str, Any] = {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": job.name,
        "gen_ai.tool.type": "function",
        "toolweave.position": job.position,
        # These four are on every span, so that a query need not treat a missing one as zero.
        "toolweave.wait.data": 0.0,
        "toolweave.wait.claims": 0.0,
        "toolweave.wait.rate": 0.0,
        "toolweave.wait.approval": 0.0,
    }
    if tool is None:  # backends index names, and a model can make up any number
        facts["gen_ai.tool.name"] = "unknown"
        del facts["gen_ai.tool.type"]
    elif tool.description:
        facts["gen_ai.tool.description"] = tool.description
    if job.call.id:
        facts["gen_ai.tool.call.id"] = well_formed(str(job.call.id)[:256])
    if job.item is not None:
        facts["toolweave.item"] = job.item
    return facts


def at_end(call: CallRecord) -> dict[str, Any]:
    """What became of an answered call. It is empty for one that ran at once, and succeeded."""
    facts: dict[str, Any] = {**call.attributes} if call.attributes else {}
    if call.waited:
        for cause, seconds in call.waited.items():
            facts[_WAITS[cause]] = round(seconds, 6)
    if call.attempts != 1:
        facts["toolweave.attempts"] = call.attempts
    if call.source in _SOURCES:
        facts[_SOURCES[call.source]] = True
    if call.items is not None:
        facts["toolweave.items"] = len(call.items)
    if call.step.provisional:  # it has not failed: a person has yet to decide
        facts["toolweave.paused"] = True
    elif call.result is not None and call.result.error is not None:
        facts["error.type"] = call.result.error.code
    return facts
