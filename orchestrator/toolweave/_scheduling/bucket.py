"""What a limit keeps for one tenant: its slots, its recent starts and its queue.

The gate's lock guards all of it. `T` is the gate's request.
"""

import math
from collections import OrderedDict, deque
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar
from weakref import WeakSet

from .turns import BatchQueue, Turns

if TYPE_CHECKING:
    from aiolimiter import AsyncLimiter

T = TypeVar("T")

NEVER = math.inf

DEADLINE_MARGIN = 1.5
"""Before a batch's first turn, it must have this many times the time that it is expected to need.
With no margin, an overloaded limit would serve the batches that only just fit, and the least delay
would waste them."""

LOOKAHEAD = 64
"""How many of a batch's calls are fitted into a rate's current window to estimate that time."""


class Caps(Protocol):
    """The numbers of a `Limit`."""

    rate: float | None
    per: float
    concurrency: int | None
    max_wait: float | None
    breaker: int | None
    cooldown: float


class Start:
    """One start in a rate's window. Its time is when the tool began, not when it was allowed to."""

    __slots__ = ("cost", "time")

    def __init__(self, cost: float) -> None:
        self.cost = cost
        self.time = NEVER


class Slot(Generic[T]):
    """One unit of a concurrency cap.

    Attributes:
        users: Its owner, then each nested call that has borrowed it from the one before.
        borrowers: Nested calls that wait to borrow it, in order.
    """

    __slots__ = ("borrowers", "bucket", "users")

    def __init__(self, bucket: "Bucket[T]") -> None:
        self.bucket = bucket
        self.users: list[T] = []
        self.borrowers: OrderedDict[T, None] = OrderedDict()


class Bucket(Generic[T]):
    """One tenant's share of a limit.

    Attributes:
        slots: Those in use, oldest first.
        reserved: The calls for which a slot and some of the rate are set aside, and their costs.
        paused_until: The end of a `Retry-After`.
        failures: How many calls in a row have failed.
        open_until: Until then, the breaker refuses calls.
    """

    def __init__(self, limit: Caps) -> None:
        self.limit = limit
        self.slots: dict[Slot[T], None] = {}
        self.waiters: Turns[T] = Turns()
        self.reserved: dict[T, float] = {}
        self.paused_until = -NEVER
        self.failures = 0
        self.open_until = -NEVER
        self._window: deque[Start] = deque()
        self._spent = self._reserved_cost = 0.0
        _BUCKETS.add(self)

    def all_running(self) -> bool:
        """Whether every slot is in use by a call that has started."""
        return len(self.slots) >= (self.limit.concurrency or NEVER)

    def has_slot(self) -> bool:
        """Whether a slot is neither in use nor reserved."""
        return len(self.slots) + len(self.reserved) < (self.limit.concurrency or NEVER)

    def idle(self, now: float) -> bool:
        """Whether a new bucket would behave the same."""
        self._expire(now)
        troubled = max(self.paused_until, self.open_until + self.limit.cooldown) > now
        return not (self.slots or self.waiters or self.reserved or self._window or troubled)

    def admits_at(self, cost: float, now: float) -> float:
        """The earliest time at which the rate could admit this cost."""
        when = self.paused_until if self.paused_until > now else now
        if self.limit.rate is None:
            return when
        self._expire(now)
        excess = self._spent + self._reserved_cost + cost - self.limit.rate
        for start in self._window:
            if excess <= 1e-9:  # sums of fractional costs are not exact
                return when
            excess -= start.cost
            when = max(when, min(start.time, now) + self.limit.per)
        # What still stands in the way is reserved, and so has a whole window before it.
        return when if excess <= 1e-9 else max(when, now + self.limit.per)

    def seconds_needed(self, batch: BatchQueue[T], now: float) -> float:
        """How long a batch would take to finish, if it had every turn from now on."""
        limit, calls, each = self.limit, len(batch.waiters), batch.least_seconds
        # One slot is free now, and the others come free in the course of one call.
        last_start = each * (calls - 1) / (limit.concurrency or NEVER)
        if limit.rate is not None:
            soon = min(min(calls, LOOKAHEAD) * batch.least_cost, limit.rate)
            windows = math.ceil(calls * batch.least_cost / limit.rate - 1e-9)
            last_start = max(last_start, self.admits_at(soon, now) - now, (windows - 1) * limit.per)
        chain = -batch.waiters[0].rank  # a priority is the seconds of the chain behind the call
        return max(last_start + each, chain) * (1 if batch.had_turn else DEADLINE_MARGIN)

    def spend(self, cost: float) -> Start | None:
        """Count a start against the rate, if there is one."""
        if self.limit.rate is None:
            return None
        self._window.append(start := Start(cost))
        self._spent += cost
        return start

    def reserve(self, call: T, cost: float) -> None:
        """Set aside a slot and this much of the rate."""
        self.reserved[call] = cost
        self._reserved_cost += cost

    def unreserve(self, call: T) -> None:
        """Give back what was set aside."""
        self._reserved_cost -= self.reserved.pop(call)
        if not self.reserved:
            self._reserved_cost = 0.0

    def forget_calls(self) -> None:
        """Forget the calls that run or wait. Those that have started still count for the rate."""
        self.slots, self.waiters, self.reserved, self._reserved_cost = {}, Turns(), {}, 0.0
        self._window = deque(start for start in self._window if start.time != NEVER)
        self._spent = sum(start.cost for start in self._window)

    def _expire(self, now: float) -> None:
        while self._window and self._window[0].time + self.limit.per <= now:
            self._spent -= self._window.popleft().cost
        if not self._window:
            self._spent = 0.0


class LeakyBucket(Bucket[T]):
    """A bucket whose rate is kept by an `aiolimiter.AsyncLimiter`."""

    def __init__(self, limit: Caps, limiter: "AsyncLimiter") -> None:
        super().__init__(limit)
        self._limiter = limiter

    def admits_at(self, cost: float, now: float) -> float:
        limiter = self._limiter
        # A thread without a loop, releasing a call that was left running, cannot ask the limiter.
        with suppress(RuntimeError):
            if limiter.has_capacity(self._reserved_cost + cost):
                return max(now, self.paused_until)
        # The limiter does not say when it will have room, so look a few times per permit.
        return max(now + limiter.time_period / limiter.max_rate / 8, self.paused_until)

    def spend(self, cost: float) -> None:
        # There is capacity, so `acquire` ends without suspending.
        with suppress(StopIteration):
            self._limiter.acquire(cost).send(None)


_BUCKETS: WeakSet[Bucket[Any]] = WeakSet()


def forget_all_calls() -> None:
    """For a forked child, in which none of the parent's calls runs or waits."""
    for bucket in _BUCKETS:
        bucket.forget_calls()
