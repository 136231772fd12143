"""Rates and concurrency caps as users declare them, and what one call asks of each."""

from collections.abc import Callable, Collection, Hashable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from .._base.errors import Refusal
from .._base.hooks import Hook, hook
from .bucket import NEVER, Bucket, LeakyBucket
from .claims import Template

if TYPE_CHECKING:
    from aiolimiter import AsyncLimiter


class Limit:
    """A cap on the calls of every tool that has it. Tools and orchestrators may share one.

    Example:
        ```python
        carrier = Limit(rate=100, per=60, concurrency=5, by="{caller.tenant}")

        @tool(reads="parcel:{number}", limit=carrier)
        async def track(number: str) -> str: ...
        ```

    Args:
        rate: At most this many starts in every window of `per` seconds.
        per: The length of that window.
        concurrency: At most this many calls at once.
        cost: How much of `rate` a call takes: a number, or a function of the arguments.
        by: Keeps one limit per value: a template such as `"{caller.tenant}"`, or a function.
        max_wait: A call that would wait longer is answered `rate_limited`.
        breaker: After this many transient failures in a row, calls are answered `unavailable`
            for `cooldown` seconds. Then one is let through to test the service.
        cooldown: How long the breaker stays open.
        name: Identifies the limit to a coordinator, which holds it across processes.
    """

    guards_service = True
    """Whether a service's `Retry-After` and failures bear on it."""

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
        if not (by is None or isinstance(by, str) or callable(by)):
            raise TypeError("by= takes a template, such as '{caller.tenant}', or a function")
        if not isinstance(name, str | None):
            raise TypeError("name= takes a string")
        if isinstance(by, str) and "{" not in by:
            raise ValueError(f"by='{by}' is the same for every call; write '{{{by}}}'")
        self.rate, self.per, self.concurrency = rate, per, concurrency
        self.cost, self.by, self.max_wait = cost, by, max_wait
        self.breaker, self.cooldown, self.name = breaker, cooldown, name
        self._buckets: dict[Hashable, Bucket[Any]] = {}
        self._sweep_at = 64

    def __repr__(self) -> str:
        shown = ["name", "rate", *["per"] * bool(self.rate), "concurrency", "breaker"]
        given = [f"{name}={value!r}" for name in shown if (value := getattr(self, name))]
        return f"{type(self).__name__}({', '.join(given)})"

    def bucket(self, tenant: Hashable, now: float) -> Bucket[Any]:
        """The share of one `tenant` at `now`. It is the gate's, and only safe under its lock."""
        bucket = self._buckets.get(tenant)
        if bucket is None:
            if len(self._buckets) >= self._sweep_at:
                self._buckets = {t: one for t, one in self._buckets.items() if not one.idle(now)}
                self._sweep_at = max(64, 2 * len(self._buckets))
            bucket = self._buckets[tenant] = self._new_bucket()
        return bucket

    def buckets(self) -> list[Bucket[Any]]:
        """The shares of all recent tenants."""
        return list(self._buckets.values())

    def _new_bucket(self) -> Bucket[Any]:
        return Bucket(self)


class Capacity(Limit):
    """A cap on the process's own slots or threads, which no service's reply should pause."""

    guards_service = False


class LeakyLimit(Limit):
    """An `aiolimiter.AsyncLimiter`, which the application's other code may draw on too."""

    def __init__(self, limiter: "AsyncLimiter") -> None:
        super().__init__(rate=limiter.max_rate, per=limiter.time_period)
        self.limiter = limiter

    def _new_bucket(self) -> Bucket[Any]:
        return LeakyBucket(self, self.limiter)


def require_positive(**options: float | None) -> None:
    """Raise `ValueError`, naming the option, unless each is None or more than 0."""
    for name, value in options.items():
        if value is not None and not value > 0:
            raise ValueError(f"{name} must be more than 0")


def require_count(**options: int | None) -> None:
    """Raise `ValueError`, naming the option, unless each is None or a whole number from 1."""
    for name, value in options.items():
        if value is not None and (not isinstance(value, int) or value < 1):
            raise ValueError(f"{name} must be a whole number, 1 or more")


class Need(NamedTuple):
    """What one call asks of one limit: `cost` of the rate, and a slot, from the tenant's share."""

    limit: Limit
    tenant: Hashable
    cost: float


def reserving_order(need: Need) -> tuple[bool, bool, float, str, int]:
    """Sorts needs into the order in which every call reserves them.

    Any fixed order rules out a circle of waits. This one puts first what is the least harm to keep
    idle and the longest to wait for: one tenant's share before everyone's, a slow rate before a
    fast one, and the process's own slots last.
    """
    limit = need.limit
    window = limit.per if limit.rate else 0
    return not limit.guards_service, limit.by is None, -window, limit.name or "", id(limit)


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
        if template:  # not folded, or one tenant could use up the quota of another
            tenant = template.spelled(arguments, caller, deps)
        hash(tenant)  # a bad `by` is to fail this call here, not later inside the gate
        return Need(limit, tenant, weight)

    return need
