"""Takes the secrets out of a paused batch once it will run no more calls.

Until then all of them stay, even those of finished calls: a later run learns from them what to mask
in errors and records. A batch that finishes is erased by its last run. One that expires has no run,
so each run that leaves it unfinished stores an `erasure`, which any process can apply without
knowing the tools.
"""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from .._base.errors import MASK
from .._planning.records import BatchInfo, CallRecord
from .._planning.redaction import Secrets
from .format import write_result
from .stored import StoredBatch

ERASURE = "erasure"
_VALUE_GONE = "Its value held a secret, which was erased when the batch expired."


def erase_finished(
    batch: BatchInfo, stored: StoredBatch, calls: Sequence[CallRecord]
) -> dict[str, str]:
    """The entries to replace. A repeated `resume` must still give every result."""
    entries = _without_arguments(batch.secrets, stored.pause, calls) | _without_requests(stored)
    return (entries | {ERASURE: ""}) if stored.erasure else entries


def holds_secrets(batch: BatchInfo, pause: dict[str, Any], calls: Sequence[CallRecord]) -> bool:
    """Whether the paused batch may have something to erase."""
    secrets = batch.secrets
    # A driver's own entries may hold a secret for a call that it has yet to submit.
    return bool(pause.get("driver") or secrets.spellings) or any(
        call.job.holds_secret or secrets.written(call.job, True) == MASK for call in calls
    )


def erasure_entry(
    batch: BatchInfo, pause: dict[str, Any], calls: Sequence[CallRecord], expires: float
) -> str:
    """The entry `erasure`."""
    secrets = batch.secrets
    entries = _without_arguments(secrets, pause | {"expired": True}, calls)
    if not pause.get("keyed", True):  # the repeat of a key is owed its results, whenever it comes
        for whole in calls:
            for call in whole.items or [whole]:
                entries |= _without_value(secrets, call)
    return json.dumps({"after": expires, "entries": entries})


def erase_expired(stored: StoredBatch) -> dict[str, str]:
    """The entries to replace in a batch whose `erasure` is due."""
    remembered = {name: "" for name in stored.entries if name.startswith("driver:")}
    entries: dict[str, str] = stored.erasure["entries"]
    return entries | _without_requests(stored) | remembered | {ERASURE: ""}


def _without_arguments(
    secrets: Secrets, pause: dict[str, Any], calls: Sequence[CallRecord]
) -> dict[str, str]:
    pause = pause | {"erased": True, "secrets": []}
    if not pause.get("driver"):
        pause["calls"] = [
            [call.job.call.id, call.job.name, json.dumps(secrets.written(call.job, True))]
            for call in calls
        ]
    elif pause.get("expired"):  # its driver cannot go on, and it may hold the rest of the work
        pause["attachment"] = None
    pause["attachment"] = _scrub_text(secrets, pause["attachment"])
    pause["prompt"] = secrets.scrub(pause["prompt"])
    entries = {"pause": json.dumps(pause)}
    # Masked arguments may no longer say that a call has items, so its result has to.
    for call in calls:
        if call.items is not None and call.result is not None and all(map(_is_final, call.items)):
            entries |= write_result(call, call.result)
    return entries


def _is_final(call: CallRecord) -> bool:
    return call.result is not None and not call.step.provisional


def _without_value(secrets: Secrets, call: CallRecord) -> dict[str, str]:
    result = call.result
    if result is None or result.error or result.items is not None or not call.place:
        return {}
    if not (call.job.holds_secret or secrets.may_be_in(result.json)):
        return {}
    text = json.dumps(secrets.value(call.job, result.json))
    masked = replace(result, json=text, media=(), note=_VALUE_GONE)
    return {f"value:{call.place}": ""} | write_result(call, masked)


def _without_requests(stored: StoredBatch) -> dict[str, str]:
    entries = {}
    for place, request in stored.requests():
        # A short secret could be guessed from the digest of the arguments.
        erased = {"shown": request.get("masked") or {}, "arguments": ""}
        entries[f"request:{place}"] = json.dumps(request | erased)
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
