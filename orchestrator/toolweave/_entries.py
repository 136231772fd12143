"""The stored form of a batch: JSON text under short names.

| Name | Holds |
|---|---|
| `batch` | The format's version, whose batch it is, its calls and its options |
| `intent:3` | Call 3 is about to start. Empty if it then did not |
| `result:3` | Its result. An `[each]` item is `3.0`, `3.1` and so on |
| `request:3` | A digest of the arguments that approval was asked for, and when that expires |
| `decision:3` | The answer to that request |
"""

import json
from base64 import b64decode, b64encode
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from hashlib import sha256
from typing import Any

from ._calls import Call, Error, Media, Result
from ._errors import Refusal
from ._job import Job
from ._json import arguments_text, loads

VERSION = 1


def digest(value: Any) -> str:
    return sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def stored_calls(calls: Sequence[Call]) -> list[list[str]]:
    return [[call.id, call.name, _text(call)] for call in calls]


def _text(call: Call) -> str:
    try:
        return arguments_text(call.arguments)
    except Refusal:
        return "(not JSON)"


def fingerprint(calls: Sequence[Sequence[str]]) -> str:
    """Equal for the same calls, whatever their ids, spacing and order of keys."""
    meanings = []
    for _, name, text in calls:
        meaning = text
        with suppress(ValueError):
            loads(text or "{}")
            # Numbers stay as written, so that two long decimals do not round to one float.
            meaning = json.loads(text or "{}", parse_float=lambda digits: ["number", digits])
        meanings.append([name, meaning])
    return digest(meanings)


def arguments_digest(job: Job) -> str:
    """Covers the defaults too, since they are part of what a person is shown."""
    assert job.arguments is not None
    # A default made afresh, such as an id or the time, would never match again.
    shown = job.tool.schema["properties"]
    fixed = {name: shown[name].get("default") for name in job.arguments if name not in job.given}
    return digest([job.name, job.given, fixed])


def read_batch(text: str) -> dict[str, Any]:
    batch: dict[str, Any] = json.loads(text)
    if batch["version"] != VERSION:
        raise ValueError(f"the batch was stored in format {batch['version']}; upgrade toolweave")
    return batch


def write_result(job: Job) -> str:
    result = job.result
    assert result is not None
    return json.dumps(
        {
            "json": result.json,
            "error": result.error and asdict(result.error),
            "attempts": result.attempts,
            "timestamp": result.timestamp,
            "untrusted": result.untrusted,
            "media": [[b64encode(m.data).decode(), m.media_type, m.name] for m in result.media],
            "alone": job.alone,
        }
    )


def read_result(job: Job, text: str) -> tuple[Result, bool]:
    """The result, and whether the call stood alone among the writes."""
    stored = json.loads(text)
    result = Result(
        job.call.id,
        job.name,
        job.position,
        json.loads(stored["json"]),
        stored["json"],
        stored["error"] and Error(**stored["error"]),
        stored["attempts"],
        timestamp=stored["timestamp"],
        untrusted=tuple(stored["untrusted"]),
        media=tuple(Media(b64decode(data), kind, name) for data, kind, name in stored["media"]),
    )
    return result, stored["alone"]
