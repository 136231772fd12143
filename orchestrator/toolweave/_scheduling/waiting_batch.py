"""Looks in on a batch while it waits at the gate, for closed loops and for waits to log."""

from collections import OrderedDict

from .gate_request import GateRequest

RECHECK = 1.0
"""Seconds between looks at what changes unannounced, such as whether a loop has been closed."""

LONG_WAIT = 10.0
"""Seconds after which a wait is logged. It is logged again each time that it has doubled."""


class WaitingBatch:
    """A batch's waiting requests.

    Only one of them is poked for the next look, so that 10,000 waiters need one timer and write one
    line of log.

    Attributes:
        requests: Oldest first.
        watcher: The one that is poked.
        due: When.
    """

    __slots__ = ("_log_after", "due", "requests", "watcher")

    def __init__(self, first: GateRequest, now: float) -> None:
        self.requests: OrderedDict[GateRequest, None] = OrderedDict()
        self.watcher, self.due = first, now + RECHECK
        self._log_after = LONG_WAIT

    def remove(self, request: GateRequest) -> None:
        """The request waits no longer. If it was the watcher, another takes over."""
        del self.requests[request]
        if self.watcher is request and self.requests:
            self.watcher = next(reversed(self.requests))  # likely to wait the longest

    def look(self, now: float) -> GateRequest | None:
        """Set the time of the next look. Returns the oldest waiter, if it is due for the log."""
        oldest = next(iter(self.requests))
        waited = now - oldest.since
        if self.due <= now:
            self.due = now + min(max(RECHECK, waited / 10), 30 * RECHECK)
        if waited < self._log_after:
            return None
        self._log_after = 2 * waited
        return oldest
