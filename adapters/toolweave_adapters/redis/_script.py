"""The Lua script that grants keys and limits, and how a request is put to it."""

import json
import math
from collections.abc import Hashable, Iterable, Sequence
from functools import cache
from hashlib import blake2b
from importlib.resources import files
from typing import Any

from toolweave import ToolError
from toolweave.lowlevel import (
    GATE_CONSTANTS,
    Lane,
    LeaseRequest,
    Need,
    as_spelled,
    key_text,
    lanes_entered,
    lanes_opposed,
)

LONGEST = 1e9
"""Seconds that stand for "for ever" in JSON, which has no infinity."""


@cache
def script() -> str:
    """The script's text, with the in-process gate's constants at its head."""
    constants = [f"local {name} = {value!r}" for name, value in GATE_CONSTANTS.items()]
    parts = (files(__package__) / f"{name}.lua" for name in ("state", "turns", "gate", "sync"))
    return "\n".join([*constants, *(part.read_text(encoding="utf-8") for part in parts)])


def encode(request: LeaseRequest, ancestors: Sequence[str]) -> dict[str, Any]:
    """The request as the script reads it. `ancestors` are the ids of their leases."""
    # Workers of release 0.1.0 do not fold keys, so they meet this one at the key as spelled.
    spelled = [(as_spelled(key), mode) for key, mode in request.claims]
    claims = list(dict.fromkeys([*request.claims, *spelled]))
    entered, opposed = lanes_entered(claims), dict.fromkeys(lanes_opposed(claims))
    names = {key: _hashed(key) for key in {key for key, _ in opposed} if key}

    def named(lanes: Iterable[Lane]) -> list[str]:
        return [f"{names[key]}{kind}" for key, kind in lanes if key]

    encoded = {
        "enters": named(entered),
        "opposes": named(opposed),
        "needs": _needs(request.needs),
        "ancestors": ancestors,
        "batch": request.batch,
        "priority": request.priority,
        "label": request.label,
        "needs_sorted": True,
    }
    if request.needs:
        encoded["batch_age"] = request.batch_age
        if request.time_left < LONGEST:
            encoded |= {"time_left": request.time_left, "expected": request.expected}
    return encoded


def _needs(needs: Sequence[Need]) -> list[dict[str, Any]]:
    """In the order in which they are reserved, which every process must agree on."""
    by_place: dict[tuple[bool, float, str], dict[str, Any]] = {}
    for one in needs:
        (limit, tenant, cost), bucket = one, bucket_of(one)
        numbers = {
            "rate": limit.rate,
            "per": limit.per,
            "cost": cost,
            "concurrency": limit.concurrency,
            "max_wait": limit.max_wait,
            "breaker": limit.breaker,
            "cooldown": min(limit.cooldown, LONGEST),
        }
        need: dict[str, Any] = {"bucket": bucket}
        need |= {name: float(n) for name, n in numbers.items() if n is not None and n < math.inf}
        need.setdefault("per", LONGEST)
        # As in the gate: one tenant's share before everyone's, and a slow rate before a fast one.
        if by_place.setdefault((tenant is None, -limit.per, bucket), need) != need:
            raise ToolError(f"Not run: it has two different limits named '{limit.name}'.")
    return [by_place[place] for place in sorted(by_place)]


def bucket_of(need: Need) -> str:
    """The script's name for a tenant's share of a limit."""
    # Windows of two lengths cannot share their starts, since each forgets at its own pace.
    return _hashed([need.limit.name, float(need.limit.per), _portable(need.tenant)])


def _portable(tenant: Hashable) -> Any:
    """The tenant in a form that is equal in every process."""
    if isinstance(tenant, tuple):
        return [_portable(part) for part in tenant]
    if isinstance(tenant, frozenset):
        return sorted(map(_portable, tenant), key=str)
    if type(tenant).__str__ is object.__str__ and type(tenant).__repr__ is object.__repr__:
        raise ToolError(
            f"Not run: its limit's by= gave a value of type {type(tenant).__name__}, "
            "which no other process can match."
        )
    return key_text(tenant)


def _hashed(value: Any) -> str:
    """Short, and keeps arguments out of Redis."""
    return blake2b(json.dumps(value).encode(), digest_size=12).hexdigest()
