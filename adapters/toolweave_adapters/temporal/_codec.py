"""Turns messages into Temporal's payloads and back, and measures them.

A replay must count the same bytes as the run that made the history. So a field that was added
after format 1 is written only if it is set.
"""

import json
from collections.abc import Iterable
from dataclasses import MISSING, fields
from functools import cache
from typing import Any, TypeVar

from pydantic import TypeAdapter
from temporalio.api.common.v1 import Payload
from temporalio.common import RawValue

from toolweave import Decision

T = TypeVar("T")


def pack(message: object) -> RawValue:
    """Its size is then known, whichever converter the client has. Codecs still apply."""
    return RawValue(Payload(metadata={"encoding": b"json/plain"}, data=_encode(message)))


def unpack(kind: type[T], packed: RawValue) -> T:
    """The message that `pack` was given."""
    message: T = _adapter(kind).validate_python(json.loads(packed.payload.data))  # type: ignore[arg-type]
    return message


def size_of(message: object) -> int:
    """The bytes that a message takes when it is packed."""
    return len(_encode(message))


def fitting(messages: Iterable[T], size: int) -> list[T]:
    """As many as fit in `size` bytes, from the first."""
    taken = []
    for message in messages:
        size -= size_of(message) + 1
        if size < 0:
            break
        taken.append(message)
    return taken


def _encode(message: object) -> bytes:
    text = json.dumps(message, default=_as_dict, ensure_ascii=False, separators=(",", ":"))
    return text.encode(errors="surrogatepass")  # as a file name or a model's id may need


def _as_dict(message: Any) -> dict[str, Any]:
    return {
        stored: value
        for name, stored, left_out in _layout(type(message))  # type: ignore[arg-type]
        if (value := getattr(message, name)) != left_out
    }


@cache
def _layout(kind: Any) -> list[tuple[str, str, Any]]:
    """Each field's name, the name that it is stored under, and the value that is not written."""
    return [
        (
            one.name,
            one.metadata.get("alias", one.name),
            one.default if one.kw_only or (kind, one.name) == (Decision, "arguments") else MISSING,
        )
        for one in fields(kind)
    ]


_adapter = cache(TypeAdapter)
