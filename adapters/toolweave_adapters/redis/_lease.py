"""One attempt's ticket in Redis, from its request to its release."""

import time
from collections.abc import Callable
from concurrent.futures import Future
from enum import Enum, auto
from typing import TYPE_CHECKING, Any

from toolweave import ToolError

if TYPE_CHECKING:
    from ._worker import Worker


class State(Enum):
    ASKING = auto()
    """Redis is not known to have the request."""
    WAITING = auto()
    HELD = auto()
    OVER = auto()


ASKING, WAITING, HELD, OVER = State

_REFUSALS = {
    "cycle": ("resource_busy", "what it needs is held by a call that is waiting for it"),
    "stuck": ("resource_busy", "what it needs is held by a call that cannot be stopped"),
    "slow": ("rate_limited", "the wait for the tool's limit is too long"),
    "starting": ("rate_limited", "Redis, which keeps the tool's limit, has only just started"),
    "down": ("unavailable", "the service failed several times in a row and seems down"),
    "unreachable": ("unavailable", "Redis, which guards what it needs, is not available"),
}


class RedisLease:
    """Its worker's lock guards it.

    Attributes:
        id: Given when it is first sent.
        rates: Its needs that have a rate.
        began: When its tool did, on this process's monotonic clock.
    """

    id = ""
    token = 0
    state = ASKING
    began: float | None = None
    lost = False

    def __init__(
        self,
        worker: "Worker",
        ticket: dict[str, Any],
        on_lost: Callable[[], None],
        on_wait: Callable[[], None] | None,
    ) -> None:
        self._worker = worker
        self._on_lost: Callable[[], None] | None = on_lost
        self._on_wait = on_wait
        self._facts: dict[str, Any] = {}
        self.ticket = ticket
        self.rates = [need for need in ticket["needs"] if "rate" in need]
        self.waited: dict[str, float] = {}
        self.granted: Future[None] = Future()

    @property
    def valid(self) -> bool:
        return not self.lost and time.monotonic() < self._worker.safe_until

    @property
    def excludes(self) -> bool:
        """Whether others may have to wait for it to end."""
        return bool(self.ticket["enters"]) or any("concurrency" in n for n in self.ticket["needs"])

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
                self.state, self._on_lost, self._on_wait = OVER, None, None
                if retry_after and retry_after > 0:
                    self._facts["retry_after"] = min(float(retry_after), 1e9)
                if healthy is not None:
                    self._facts["healthy"] = healthy
                self._worker.touch(self)

    def wait(self) -> None:
        self.state = WAITING
        if self._on_wait is not None:
            self._on_wait()

    def grant(self, token: str, waited: dict[str, float]) -> None:
        if self.state in (ASKING, WAITING):
            self.state, self.token, self.waited = HELD, int(token), waited or {}
            self.granted.set_result(None)

    def refuse(self, why: str, seconds: float | None = None) -> None:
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
            if self._on_lost is not None:
                self._on_lost()

    def operation(self, now: float) -> dict[str, Any]:
        """What Redis has to hear. It follows from the state, so it can be said again."""
        if self.state is ASKING:
            return {"kind": "acquire", "id": self.id, **self.ticket}
        operation = {"kind": "release" if self.state is OVER else "update", "id": self.id}
        if self.began is not None:
            return operation | self._facts | {"ago": now - self.began}
        return operation | self._facts

    def restoration(self) -> dict[str, Any]:
        return {"kind": "restore", "id": self.id, "token": str(self.token), **self.ticket}
