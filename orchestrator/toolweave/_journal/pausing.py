"""The entries that let a paused batch go on."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from .._base.options import RunOptions
from .._planning.records import BatchInfo, CallRecord
from .._scheduling.step import ITEM_SPACE
from .format import arguments_digest, as_submitted, shown_arguments, stored_calls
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
        "masked": batch.secrets.masked(job) if batch.has_secrets else None,
        "read_only": not job.writes,
        "untrusted": job.taint,
    }
    return json.dumps(request, default=str)


def vanished_requests(stored: StoredBatch, calls: Sequence[CallRecord]) -> dict[str, str]:
    """Expires the requests of items that are gone, since an approver's edit changed their list."""
    lengths = {call.place: len(call.items) for call in calls if call.items is not None}
    entries = {}
    for place, request in stored.requests() if lengths else ():
        whole, _, item = place.partition(".")
        if item and whole in lengths and int(item) >= lengths[whole]:
            entries[f"request:{place}"] = json.dumps(request | {"expires": 0})
    return entries


class Ending(NamedTuple):
    """How a run of a batch has ended.

    Attributes:
        calls: All the batch's, by position.
        starts: How many there were before each group that came together.
        paused_until: When the last of its pending requests expires, if it has any.
        cut_short: It was cancelled, or ran out of time.
        has_own_calls: The calls are the stored batch's, and not those of a key that was refused.
        driver: The name of a driver that names the calls, and submits them again itself.
    """

    calls: Sequence[CallRecord]
    starts: Sequence[int]
    paused_until: float | None
    cut_short: bool
    has_own_calls: bool
    driver: str | None


def pause_of(ending: Ending, options: RunOptions, prompt: Any) -> dict[str, Any]:
    """What the entry `pause` holds."""
    calls, driver = ending.calls, ending.driver
    only, attachment = options.get("only"), options.get("attachment")
    return {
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
        "keyed": options.get("key") is not None,
        # In an open batch: each failure that was awaited, and the first position submitted after.
        "seen": [
            [call.job.position, call.step.acknowledged // ITEM_SPACE]
            for call in calls
            if call.step.acknowledged and call.step.error and not driver
        ],
    }
