"""Rates and concurrency caps, and the state that each keeps per tenant."""

import math
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Hashable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

from .._base.context import Hook, hook
from .._base.errors import Refusal
from .claims import Template

if TYPE_CHECKING:
    from aiolimiter import AsyncLimiter

NEVER = math.inf


class Limit:
    """A cap on the calls of every tool that has it.

    Args:
        rate: At most this many starts in every window of `per` seconds.
        concurrency: At most this many calls at once.
        cost: How much of `rate` a call takes: a number, or a function of the arguments.
        by: Keeps one limit per value: a template such as `"{caller.tenant}"`, or a function.
        max_wait: A call that would wait longer is answered `rate_limited`.
        breaker: After this many transient failures in a row, calls are answered `unavailable`
            for `cooldown` seconds. Then one is let through to test the service.
        name: Identifies the limit to a coordinator, which holds it across processes.
    """

    _of_service = True

    def __init__(
        self,
        *,
        rate: float | None = None,
        per: float = 1.0,
        concurrency: int | None = None,
        cost: float | Callable[..., float] = 1,
        by: str | Callable[..., Hashable] | None = None,
        max_wait: float | None = None,
        breaker: int | None = None,
        cooldown: float = 30.0,
        name: str | None = None,
    ) -> None:
        if rate is None and concurrency is None and breaker is None:
            raise ValueError("a Limit needs rate=, concurrency= or breaker=")
        require_positive(rate=rate, per=per, cooldown=cooldown)
        require_count(concurrency=concurrency, breaker=breaker)
        if max_wait is not None and not max_wait >= 0:
            raise ValueError("max_wait must be 0 or more")
        if not callable(cost) and not 0 <= cost <= (rate or NEVER):
            raise ValueError(f"a cost of {cost} never fits a rate of {rate}; lengthen per=")
        if isinstance(by, str) and "{" not in by:
            raise ValueError(f"by='{by}' is the same for every call; write '{{{by}}}'")
        self.rate, self.per, self.concurrency = rate, per, concurrency
        self.cost, self.by, self.max_wait = cost, by, max_wait
        self.breaker, self.cooldown, self.name = breaker, cooldown, name
        self._buckets: dict[Hashable, Bucket] = {}
        self._sweep_at = 64

    def _bucket(self, tenant: Hashable, now: float) -> "Bucket":
        bucket = self._buckets.get(tenant)
        if bucket is None:
            if len(self._buckets) >= self._sweep_at:
                self._buckets = {t: one for t, one in self._buckets.items() if not one.idle(now)}
                self._sweep_at = max(64, 2 * len(self._buckets))
            bucket = self._buckets[tenant] = self._new_bucket()
        return bucket

    def _new_bucket(self) -> "Bucket":
        return Bucket(self)


class Capacity(Limit):
    """A cap on the host's own slots or threads, which no service's reply should pause."""

    _of_service = False


def require_positive(**options: float | None) -> None:
    for name, value in options.items():
        if value is not None and not value > 0:
            raise ValueError(f"{name} must be more than 0")


def require_count(**options: int | None) -> None:
    for name, value in options.items():
        if value is not None and (not isinstance(value, int) or value < 1):
            raise ValueError(f"{name} must be a whole number, 1 or more")


class Need(NamedTuple):
    """What one call asks of one limit."""

    limit: Limit
    tenant: Hashable
    cost: float


def need_of(limit: Limit, parameters: Collection[str]) -> Hook:
    """A function from a call of a tool with these parameters to its `Need`."""
    cost = hook(limit.cost, parameters)[0] if callable(limit.cost) else None
    by = hook(limit.by, parameters)[0] if callable(limit.by) else None
    template = Template(limit.by, parameters) if isinstance(limit.by, str) else None

    def need(arguments: Mapping[str, Any], caller: Any, deps: Any) -> Need:
        weight: Any = cost(arguments, caller, deps) if cost else limit.cost
        if not 0 <= weight <= (limit.rate or NEVER):
            message = f"This call costs {weight}, and the limit allows {limit.rate} in a window."
            raise Refusal("too_large", message, "Split it into smaller calls.")
        tenant = by(arguments, caller, deps) if by else None
        if template:
            tenant = tuple(template.keys(arguments, caller, deps, ""))
        hash(tenant)  # a bad `by` is to fail this call here, not later inside the gate
        return Need(limit, tenant, weight)

    return need


class Start:
    """One start in a rate's window. Its time is when the tool began, not when it was allowed to."""

    __slots__ = ("cost", "time")

    def __init__(self, cost: float) -> None:
        self.cost = cost
        self.time = NEVER


class Bucket:
    """One tenant's share of a limit. The gate's lock guards it."""

    def __init__(self, limit: Limit) -> None:
        self.limit = limit
        self.slots: dict[Any, None] = {}
        # Batches in the order of their turns, each with a heap of its tickets.
        self.waiters: OrderedDict[object, list[Any]] = OrderedDict()
        self.paused_until = -NEVER
        self.failures = 0
        self.open_until = -NEVER
        self._window: deque[Start] = deque()
        self._spent = 0.0

    @property
    def full(self) -> bool:
        return len(self.slots) >= (self.limit.concurrency or NEVER)

    def idle(self, now: float) -> bool:
        self._expire(now)
        troubled = max(self.paused_until, self.open_until + self.limit.cooldown) > now
        return not (self.slots or self.waiters or self._window or troubled)

    def admits_at(self, cost: float, now: float) -> float:
        """The earliest time at which the rate could admit this cost."""
        when = max(now, self.paused_until)
        if self.limit.rate is not None:
            self._expire(now)
            excess = self._spent + cost - self.limit.rate
            for start in self._window:
                if excess <= 1e-9:  # sums of fractional costs are not exact
                    break
                excess -= start.cost
                when = max(when, min(start.time, now) + self.limit.per)
        return when

    def spend(self, cost: float) -> Start | None:
        if self.limit.rate is None:
            return None
        self._window.append(Start(cost))
        self._spent += cost
        return self._window[-1]

    def _expire(self, now: float) -> None:
        while self._window and self._window[0].time + self.limit.per <= now:
            self._spent -= self._window.popleft().cost
        if not self._window:
            self._spent = 0.0


class LeakyLimit(Limit):
    """An `aiolimiter.AsyncLimiter`, which the host's other code may draw on too."""

    def __init__(self, limiter: "AsyncLimiter") -> None:
        super().__init__(rate=limiter.max_rate, per=limiter.time_period)
        self.limiter = limiter

    def _new_bucket(self) -> Bucket:
        return _LeakyBucket(self)


class _LeakyBucket(Bucket):
    limit: LeakyLimit

    def admits_at(self, cost: float, now: float) -> float:
        limiter = self.limit.limiter
        # A thread without a loop, giving back an abandoned call's ticket, cannot ask the limiter.
        with suppress(RuntimeError):
            if limiter.has_capacity(cost):
                return max(now, self.paused_until)
        # The limiter does not say when it will have room, so look a few times per permit.
        return max(now + limiter.time_period / limiter.max_rate / 8, self.paused_until)

    def spend(self, cost: float) -> None:
        # There is capacity, so `acquire` ends without suspending.
        with suppress(StopIteration):
            self.limit.limiter.acquire(cost).send(None)
