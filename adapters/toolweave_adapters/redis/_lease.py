"""One attempt's keys and limits in Redis, from its request to their release."""

import math
import threading
import time
from concurrent.futures import Future
from enum import Enum, auto
from typing import Any, Protocol

from toolweave import ToolError
from toolweave.lowlevel import GATE_CONSTANTS, LeaseRequest

from ._script import LONGEST, bucket_of, encode
from ._server import log_long_wait


class State(Enum):
    ASKING = auto()
    """Redis is not known to have the request."""
    WAITING = auto()
    HELD = auto()
    OVER = auto()


ASKING, WAITING, HELD, OVER = State

_NO_REQUEST = LeaseRequest()
_REFUSALS = {
    "cycle": ("resource_busy", "what it needs is held by a call that is waiting for it"),
    "stuck": ("resource_busy", "what it needs is held by a call that cannot be stopped"),
    "slow": ("rate_limited", "the wait for the tool's limit is too long"),
    "starting": ("rate_limited", "Redis, which keeps the tool's limit, has only just started"),
    "down": ("unavailable", "the service failed several times in a row and seems down"),
    "unreachable": ("unavailable", "Redis, which guards what it needs, is not available"),
}


class Sender(Protocol):
    """What a lease needs of its process's `Worker`."""

    lock: threading.RLock
    safe_until: float

    def touch(self, lease: "RedisLease") -> None: ...
    def began(self, lease: "RedisLease") -> None: ...
    def set_alarm(self, lease: "RedisLease", seconds: float) -> None: ...


class RedisLease:
    """A `Lease` that Redis grants. Its worker's lock guards it.

    Attributes:
        id: Given when it is first sent.
        encoded: Its request, as the script reads it.
        rates: Its needs that have a rate.
        began: When its tool did, on this process's monotonic clock.
        lapses_at: When it is to be released, if it lingers.
    """

    id = ""
    token = 0
    state = ASKING
    began: float | None = None
    lapses_at = math.inf
    lost = False

    def __init__(self, worker: Sender, request: LeaseRequest) -> None:
        self._worker = worker
        self._request = request
        self._facts: dict[str, Any] = {}
        self._asked = time.monotonic()
        self._log_after = GATE_CONSTANTS["LONG_WAIT"]
        above = [a.id for a in request.ancestors if isinstance(a, RedisLease) and a.excludes]
        self.encoded = encode(request, above)
        self.rates = [need for need in self.encoded["needs"] if "rate" in need]
        self.waited: dict[str, float] = {}
        self.granted: Future[None] = Future()

    @property
    def valid(self) -> bool:
        return not self.lost and time.monotonic() < self._worker.safe_until

    @property
    def excludes(self) -> bool:
        """Whether others may have to wait for it to end."""
        needs = self.encoded["needs"]
        return bool(self.encoded["enters"]) or any("concurrency" in need for need in needs)

    def begin(self) -> None:
        if self.rates:
            self._worker.began(self)

    def abandon(self) -> None:
        with self._worker.lock:
            if self.state is HELD:
                self._facts["stuck"] = True
                self._worker.touch(self)

    def release(self, retry_after: float | None = None, healthy: bool | None = None) -> None:
        with self._worker.lock:
            if self.state is not OVER:
                self.state = OVER
                self._report(retry_after, healthy)

    def linger(self, retry_after: float | None = None, healthy: bool | None = None) -> None:
        with self._worker.lock:
            if self.state is HELD:
                self._facts["lingers"] = True
                self.lapses_at = time.monotonic() + GATE_CONSTANTS["STOP_GRACE"]
                self._worker.set_alarm(self, GATE_CONSTANTS["STOP_GRACE"])
                self._report(retry_after, healthy)

    def _report(self, retry_after: float | None, healthy: bool | None) -> None:
        self._request = _NO_REQUEST  # which frees its batch
        if retry_after and retry_after > 0:
            self._facts["retry_after"] = min(float(retry_after), LONGEST)
        if healthy is not None:
            self._facts["healthy"] = healthy
        self._worker.touch(self)

    def release_if_orphaned(self) -> None:
        """The worker renews every lease, even one whose event loop has been closed."""
        if self._request.alive is not None and not self._request.alive():
            self.release()

    def wait(self) -> None:
        """Redis has queued it."""
        self.state = WAITING
        if self._request.on_wait is not None:
            self._request.on_wait()

    def wait_is_long(self, now: float) -> bool:
        """Whether its wait is due for the log. It is again once the wait has doubled."""
        if now - self._asked < self._log_after:
            return False
        self._log_after = 2 * (now - self._asked)
        return True

    def log_wait(self, cause: str, bucket: str | bool, holders: list[str]) -> None:
        """Redis has said who holds what it needs."""
        if self.state is WAITING:
            limits = [repr(one.limit) for one in self._request.needs if bucket_of(one) == bucket]
            log_long_wait(
                call=self._request.label,
                seconds=round(time.monotonic() - self._asked, 1),
                waits_for=cause,
                limit=next(iter(limits), None),
                held_by=list(dict.fromkeys(holders)),
            )

    def grant(self, token: str, waited: dict[str, float]) -> None:
        """Redis has granted it."""
        if self.state in (ASKING, WAITING):
            self.state, self.token, self.waited = HELD, int(token), waited or {}
            self.granted.set_result(None)

    def refuse(self, why: str, seconds: float | None = None) -> None:
        """Its call is not to run, unless it has been granted already."""
        if self.state in (ASKING, WAITING):
            self.release()
            code, cause = _REFUSALS[why]
            advice = "Try again later." if seconds is None else f"Try again in {seconds:.1f} s."
            self.granted.set_exception(
                ToolError(f"Not run: {cause}.", code=code, retryable=True, suggestion=advice)
            )

    def lose(self) -> None:
        """Whatever Redis still holds for it stays held until its call has stopped."""
        self.refuse("unreachable")
        if self.state is HELD and not self.lost:
            self.lost = True
            if self._request.on_lost is not None:
                self._request.on_lost()

    def operation(self, now: float) -> dict[str, Any]:
        """What Redis has to hear. It follows from the state, so it can be said again."""
        if self.state is ASKING:
            return {"kind": "acquire", "id": self.id, **self.encoded}
        operation = {"kind": "release" if self.state is OVER else "update", "id": self.id}
        if self.began is not None:
            return operation | self._facts | {"ago": now - self.began}
        return operation | self._facts

    def restoration(self) -> dict[str, Any]:
        """What a server that has lost its data has to hear."""
        return {"kind": "restore", "id": self.id, "token": str(self.token), **self.encoded}
