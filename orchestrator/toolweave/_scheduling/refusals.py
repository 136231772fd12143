"""What the model is told when the gate will not let a call run."""

from .._base.calls import Error
from .bucket import Bucket
from .gate_request import GateRequest

MAX_PAUSE = 60.0
"""A longer `Retry-After` fails calls instead of holding them."""

_LATER = "Try again later."
DEADLOCK = Error(
    "resource_busy",
    "Not run: what it needs is held by a call that is waiting for it.",
    True,
    _LATER,
)
BEHIND_STUCK_THREAD = Error(
    "resource_busy",
    "Not run: what it needs is held by a call that cannot be stopped.",
    True,
    _LATER,
)
TOO_LONG = Error(
    "rate_limited", "Not run: the wait for the tool's limit is too long.", True, _LATER
)


def refusal_at(
    request: GateRequest, bucket: Bucket[GateRequest], when: float, now: float
) -> Error | None:
    """The answer to a request that this limit will not admit in time."""
    if bucket.open_until > now:
        message = f"Not run: the service failed {bucket.failures} times in a row and seems down."
        advice = f"Do without it, or try again in {bucket.open_until - now:.0f} s."
        return Error("unavailable", message, True, advice)
    if when > now:
        max_wait = bucket.limit.max_wait
        if max_wait is None:
            too_long = bucket.paused_until > now + MAX_PAUSE
        else:
            too_long = when > request.limited_since(now) + max_wait
        if too_long:
            return Error(TOO_LONG.code, TOO_LONG.message, True, f"Try again in {when - now:.1f} s.")
    return None
