"""Who a batch runs for. Any object can be a caller; these functions read its id and scopes."""

import os
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from hashlib import sha256
from typing import Any
from uuid import UUID

UNRECOGNISABLE = " (no id) "
"""In the identity of a caller that could not be told from another next time."""


@dataclass(frozen=True, slots=True)
class Caller:
    """Who a batch runs for: `orchestrator.run(calls, caller=Caller("ann", ["refunds"]))`.

    Args:
        id: Names the caller in limits, caches and audit records.
        scopes: What the caller was granted, compared with each tool's `scopes=`.
        tenant: The organisation within which `id` is unique.
    """

    id: str
    scopes: Collection[str] = ()
    tenant: str | None = None


class Identity(str):
    """The text by which the journal knows a caller, with the parts to look that caller up by."""

    @property
    def id(self) -> str:
        """The caller's `id`, as text."""
        return re.split(r" \((?!\()", self, maxsplit=1)[0].replace("((", "(")

    @property
    def tenant(self) -> str | None:
        """The caller's `tenant`, as text, if it has one."""
        return self.partition(" (tenant ")[2][:-1] or None


def _optional(value: Any, name: str) -> Any:
    return value.get(name) if isinstance(value, Mapping) else getattr(value, name, None)


def scopes_of(caller: Any) -> Collection[str]:
    """The scopes that `caller` was granted."""
    scopes = _optional(caller, "scopes") or ()
    # OAuth writes scopes as one string, in which `in` would match parts of words.
    return scopes.split() if isinstance(scopes, str) else scopes


def identity_of(caller: Any) -> str | None:
    """Text that is equal for the same caller in any process."""
    if caller is None:
        return None
    if isinstance(caller, str | int | UUID):
        return _escaped(caller)
    if (id := _optional(caller, "id")) is not None:
        tenant = _optional(caller, "tenant")
        return _escaped(id) if tenant is None else f"{_escaped(id)} (tenant {tenant})"
    # Its fields may hold a token, so only a digest of them is written out.
    state = caller if isinstance(caller, Mapping) else getattr(caller, "__dict__", None)
    text = repr(sorted(state.items(), key=repr) if state else caller)
    names = (_optional(caller, key) for key in ("user", "user_id", "username", "sub", "name"))
    name = next((one for one in names if isinstance(one, str | int)), type(caller).__name__)
    if " at 0x" in text:  # an address may be another caller's a moment later
        return f"{_escaped(name)}{UNRECOGNISABLE}{os.urandom(8).hex()}"
    return f"{_escaped(name)} ({sha256(text.encode(errors='replace')).hexdigest()[:32]})"


def _escaped(id: object) -> str:
    """Users may choose their ids, and none is to read as another's id and tenant."""
    return str(id).replace("(", "((")
