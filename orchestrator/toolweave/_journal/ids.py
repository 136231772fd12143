"""The ids under which batches are stored."""

import re
from hashlib import sha256
from typing import Any

from .._base.caller import UNRECOGNISABLE, identity_of
from .._base.text import shorten
from .format import digest


class DerivedKey(str):
    """A `key=` that a driver made from a paused batch's id, for a later part of the same work.

    Unlike an application's key, it may be used with the default journal, which holds that batch.
    """


def check_id(batch_id: object) -> None:
    """Refuse an id that was never given out. Ids come back from forms and URLs."""
    if not isinstance(batch_id, str):
        raise TypeError(f"resume takes the `id` of the results, not {type(batch_id).__name__}")
    if not re.fullmatch("[0-9a-f]{32}", batch_id):
        raise LookupError(f"{shorten(batch_id)!r} is not the `id` of any results")


def keyed_id(key: str, caller: Any) -> str:
    """The id of a batch with this key. It differs by caller, so none can read another's results."""
    if not isinstance(key, str) or not key:
        raise ValueError("key= must be a string that is not empty")
    identity = identity_of(caller)
    if not isinstance(caller, str) and UNRECOGNISABLE in (identity or ""):
        raise TypeError("with key=, the caller needs an `id`, or no repeat would be recognised")
    return digest([identity, key])[:32]


def idempotency_key(batch_id: str, place: str) -> str:
    """The same for every attempt at one call, in any run of its batch and in any release."""
    return sha256(f'["{batch_id}", "{place}"]'.encode()).hexdigest()[:32]
