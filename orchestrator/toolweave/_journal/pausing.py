"""The entries that let a paused batch go on, and their erasure once it has finished."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from .._base.errors import MASK
from .._base.options import RunOptions
from .._planning.records import BatchInfo, CallRecord
from .._planning.redaction import Secrets
from .._scheduling.step import ITEM_SPACE
from .format import arguments_digest, as_submitted, shown_arguments, stored_calls, write_result
from .stored import StoredBatch


def request_entry(batch: BatchInfo, call: CallRecord, expires: float) -> str:
    """The entry `request:3`."""
    job = call.job
    request = {
        "arguments": arguments_digest(job),
        "expires": expires,
        "reason": batch.secrets.scrub(call.reason),
        "position": job.position,
        "call": [job.call.id, job.name],
        "shown": shown_arguments(job),
        "masked": batch.secrets.masked(job) if batch.config.has_secrets else None,
        "read_only": not job.writes,
        "untrusted": job.taint,
    }
    return json.dumps(request, default=str)


class Ending(NamedTuple):
    """How a run of a batch has ended.

    Attributes:
        calls: All the batch's, by position.
        starts: How many there were before each group that came together.
        paused_until: When the last of its pending requests expires, if it has any.
        cut_short: It was cancelled, or ran out of time.
        driver: The name of a driver that names the calls, and submits them again itself.
    """

    calls: Sequence[CallRecord]
    starts: Sequence[int]
    paused_until: float | None
    cut_short: bool
    driver: str | None


def pause_entry(ending: Ending, options: RunOptions, prompt: Any) -> str:
    """The entry `pause`."""
    calls, driver = ending.calls, ending.driver
    only, attachment = options.get("only"), options.get("attachment")
    pause = {
        "calls": [] if driver else stored_calls([as_submitted(call.job) for call in calls]),
        "starts": [] if driver else ending.starts,
        "prompt": prompt,
        "attachment": attachment() if attachment else None,
        "options": {
            "only": only if only is None or isinstance(only, str) else sorted(only),
            "untrusted": bool(options.get("untrusted")),
            "references": bool(options.get("references", True)),
        },
        "driver": driver,
        # In an open batch: each failure that was awaited, and the first position submitted after.
        "seen": [
            [call.job.position, call.step.acknowledged // ITEM_SPACE]
            for call in calls
            if call.step.acknowledged and call.step.error and not driver
        ],
    }
    return json.dumps(pause)


def erasures(batch: BatchInfo, stored: StoredBatch, calls: Sequence[CallRecord]) -> dict[str, str]:
    """Entries that take the secret arguments out of a batch which will run no more calls.

    A repeated `resume` must still give its results, so every call is left with one that stands.
    """
    secrets, pause, entries = batch.secrets, dict(stored.pause), {}
    if not pause.get("driver"):
        pause["calls"] = [
            [call.job.call.id, call.job.name, json.dumps(secrets.written(call.job, True))]
            for call in calls
        ]
    pause["attachment"] = _scrub_text(secrets, pause["attachment"])
    pause["prompt"] = secrets.scrub(pause["prompt"])
    entries["pause"] = json.dumps(pause | {"erased": True})
    for call in calls:
        if call.items is not None and call.result is not None:
            entries[f"result:{call.place}"] = write_result(call, call.result)
    for place, request in stored.requests():
        entries[f"request:{place}"] = json.dumps(request | {"shown": request.get("masked") or {}})
        decision = json.loads(stored.entries.get(f"decision:{place}", "{}"))
        if "arguments" in decision:
            decision["arguments"] = dict.fromkeys(decision["arguments"], MASK)
            entries[f"decision:{place}"] = json.dumps(decision)
    return entries


def _scrub_text(secrets: Secrets, value: Any) -> Any:
    """Scrub the strings in a JSON value. One that is JSON itself stays JSON, with its keys."""
    if isinstance(value, dict):
        return {key: _scrub_text(secrets, inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [_scrub_text(secrets, inner) for inner in value]
    if not isinstance(value, str):
        return MASK if len(str(value)) > 3 and str(value) in secrets.spellings else value
    try:
        inner = json.loads(value) if value[:1] in "{[" else None
    except (ValueError, RecursionError):
        inner = None
    return secrets.scrub(value) if inner is None else json.dumps(_scrub_text(secrets, inner))
