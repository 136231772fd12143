"""The stored form of a batch: JSON text under short names.

| Name | Holds |
|---|---|
| `batch` | The format's version, whose batch it is, and a fingerprint of its calls |
| `pause` | Once it has paused: its calls, their secrets, its options, prompt and attachment |
| `call:3` | In an open batch, whose calls come one by one, the fingerprint of call 3 |
| `intent:3` | Call 3 is about to start. Empty if it then did not |
| `result:3` | Its result. An `[each]` item is `3.0`, `3.1` and so on |
| `value:3` | The result's value, if that is long |
| `request:3` | The call that approval was asked for, its arguments, why, and until when |
| `decision:3` | The answer to that request |
| `nested:3` | The ids of the paused batches that call 3 started, its tool and its position |
| `erasure` | If it holds secrets: when it expires, and entries without them to put in place then |
| `driver:name` | Whatever the batch's driver chose to remember |

A reader must allow for a field that an earlier release did not write.
"""

import json
import re
from base64 import b64decode, b64encode
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict
from hashlib import sha256
from typing import Any

from pydantic_core import to_json

from .._base.calls import Call, Error, Media, Result
from .._base.errors import Refusal
from .._base.json import arguments_text, loads
from .._base.requests import Decision
from .._planning.job import Job
from .._planning.records import CallRecord
from .._planning.redaction import revealed

VERSION = 1
_LONG_VALUE = 1_000_000
"""A longer value is stored as it is. To quote it, and later unquote it, would stall the loop."""
_NOT_READ: Any = object()


def digest(value: Any) -> str:
    """A hash of a JSON value that is the same in every process."""
    return sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


def stored_calls(calls: Sequence[Call]) -> list[list[str]]:
    """Each call as its id, its name and the text of its arguments."""
    return [[call.id, call.name, _text(call)] for call in calls]


def as_submitted(job: Job) -> Call:
    """The job's call. The application may since have changed the mapping that it gave."""
    return job.call if job.refusal else Call(job.call.id, job.name, job.text)


def _text(call: Call) -> str:
    try:
        return arguments_text(call.arguments)
    except Refusal:
        return "(not JSON)"


def fingerprint(calls: Sequence[Sequence[str]]) -> str:
    """Equal for the same calls, whatever their spacing, order of keys, and ids that none names."""
    named = {id for _, _, text in calls for id in re.findall(r"call:\s*([\w-]+)", text)}
    meanings = []
    for id, name, text in calls:
        meaning = text
        with suppress(ValueError, RecursionError):
            loads(text or "{}")
            # Numbers stay as written, so that two long decimals do not round to one float.
            meaning = json.loads(text or "{}", parse_float=lambda digits: ["number", digits])
        meanings.append([name, meaning, id if id in named and not id.isdigit() else None])
    return digest(meanings)


def arguments_digest(job: Job) -> str:
    """Equal as long as the call's JSON arguments and its tool's defaults are."""
    # The defaults come from the schema: one made afresh, such as an id, would never match.
    assert job.tool is not None
    defaults = [
        [path, default]
        for path, default in _defaults(job.tool.schema, ())
        if not (len(path) == 2 and path[1] in job.given)
    ]
    return digest([job.name, job.given, defaults])


def _defaults(schema: Any, path: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, ...], Any]]:
    if isinstance(schema, dict):
        if "default" in schema and path[-1:] != ("properties",):
            yield path, portable(schema["default"], "uniqueItems" in repr(schema))
        for name in sorted(schema):
            yield from _defaults(schema[name], (*path, name))
    elif isinstance(schema, list):
        for index, inner in enumerate(schema):
            yield from _defaults(inner, (*path, index))


def portable(default: Any, is_set: bool = False) -> Any:
    """Without what differs from one process to the next: a set's order, an object's address."""
    if isinstance(default, str):
        return re.sub(" at 0x[0-9a-fA-F]+>", ">", default)
    return sorted(default, key=repr) if is_set and isinstance(default, list) else default


def shown_arguments(job: Job) -> dict[str, Any]:
    """The validated arguments that a person is shown, in a form that can be compared later."""
    return {name: portable(value) for name, value in revealed(job.arguments).items()}


def read_batch(text: str) -> dict[str, Any]:
    """The entry `batch`, if this release can read the batch."""
    batch: dict[str, Any] = json.loads(text)
    if batch["version"] != VERSION:
        raise ValueError(f"the batch was stored in format {batch['version']}; upgrade toolweave")
    return batch


def write_decision(decision: Decision) -> str:
    """The entry `decision:3`."""
    stored: dict[str, Any] = {
        "approved": decision.approved,
        "by": decision.by,
        "message": decision.message,
    }
    if decision.arguments is not None:
        stored["arguments"] = revealed(dict(decision.arguments))
    return json.dumps(stored, default=str)


def write_result(call: CallRecord, result: Result) -> dict[str, str]:
    """The entries of a result. An `[each]` call's has only its error and its number of items."""
    own = result.items is None
    stored = {
        "error": result.error and asdict(result.error),
        "attempts": result.attempts,
        "timestamp": result.timestamp,
        "untrusted": result.untrusted,
        "media": [[b64encode(m.data).decode(), m.media_type, m.name] for m in result.media if own],
        "alone": call.job.alone,
        "note": result.note,
        "items": None if result.items is None else len(result.items),
    }
    value, rest = result.json if own else "null", json.dumps(stored, default=str)
    if len(value) > _LONG_VALUE:
        return {f"result:{call.place}": rest, f"value:{call.place}": value}
    return {f"result:{call.place}": f'{{"json":{to_json(value).decode()},{rest[1:]}'}


def read_result(job: Job, stored: dict[str, Any]) -> Result:
    """The job's result, from what `write_result` wrote."""
    value = _NOT_READ
    if job.tool is not None and not stored["error"] and not stored["media"]:
        value = job.tool.restore(stored["json"], _NOT_READ)
    if value is _NOT_READ:
        value = json.loads(stored["json"])
    return Result(
        job.call.id,
        job.name,
        job.position,
        value,
        stored["json"],
        stored["error"] and Error(**stored["error"]),
        stored["attempts"],
        timestamp=stored["timestamp"],
        untrusted=tuple(stored["untrusted"]),
        media=tuple(Media(b64decode(data), kind, name) for data, kind, name in stored["media"]),
        note=stored.get("note"),
    )
