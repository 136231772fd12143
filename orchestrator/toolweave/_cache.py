"""Lets identical reads share one execution, and keeps their values for a time."""

import json
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from itertools import count

from ._calls import Result
from ._claims import USE, WRITE, Claim
from ._context import identity_of
from ._job import Job
from ._limit import NEVER
from ._table import ClaimTable

_MAX_ENTRIES = 10_000
_MAX_SIZE = 64_000_000

Follower = Callable[[Result | None], None]
"""Gets the shared result, or None if the call is to look again. Called from any thread."""


@dataclass(slots=True, eq=False)
class Flight:
    key: Hashable
    order: int
    followers: list[Follower] = field(default_factory=list)
    result: Result | None = None
    expires: float = NEVER
    size: int = 0


def key_of(job: Job, caller: object, deps: object, batch: str) -> Hashable:
    assert job.tool.cache is not None
    # With deps and no caller, nothing says whose request this is.
    owner = ("batch", batch) if caller is None and deps is not None else identity_of(caller)
    arguments = json.dumps(job.given, sort_keys=True)
    return job.tool, None if job.tool.cache.shared else (owner,), tuple(job.keys), arguments


class Flights:
    """An orchestrator's reads in flight and their kept values, oldest first."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._flights: OrderedDict[Hashable, Flight] = OrderedDict()
        self._table: ClaimTable[Flight] = ClaimTable()
        self._count = count()
        self._size = 0

    def join(
        self, key: Hashable, claims: Sequence[Claim], now: float, follower: Follower
    ) -> Flight | None:
        """Returns a flight if the call is to run and `land` it. Else `follower` will be called."""
        with self._lock:
            flight = self._flights.get(key)
            if flight is None or flight.expires <= now:
                if flight is not None:
                    self._drop(flight)
                flight = self._flights[key] = Flight(key, next(self._count))
                self._table.add(flight.order, flight, [one for one in claims if one[1] != USE])
                return flight
            if flight.result is None:
                flight.followers.append(follower)
                return None
        follower(_copy(flight.result))
        return None

    def land(self, flight: Flight, result: Result | None, now: float, seconds: float) -> None:
        """`result` is None if the call was cut short, which says nothing about the others."""
        kept = _copy(result)
        with self._lock:
            followers, flight.followers = flight.followers, []
            if self._flights.get(flight.key) is not flight:
                pass  # a write ended meanwhile
            elif kept is None or not kept.ok or not seconds:
                self._drop(flight)
            else:
                flight.result, flight.expires = kept, now + seconds
                flight.size = len(kept.json) + sum(len(one.data) for one in kept.media)
                self._size += flight.size
            while self._flights and self._stale(oldest := next(iter(self._flights.values())), now):
                self._drop(oldest)
        for follower in followers:
            follower(_copy(kept))

    def invalidate(self, claims: Sequence[Claim]) -> None:
        """A write has ended. Reads that began before it are neither kept nor joined."""
        with self._lock:
            for flight in set(self._table.opposing([one for one in claims if one[1] == WRITE])):
                self._drop(flight)

    def _stale(self, oldest: Flight, now: float) -> bool:
        return oldest.expires <= now or len(self._flights) > _MAX_ENTRIES or self._size > _MAX_SIZE

    def _drop(self, flight: Flight) -> None:
        del self._flights[flight.key]
        self._table.remove(flight.order)
        self._size -= flight.size


def _copy(result: Result | None) -> Result | None:
    if result is None:
        return None
    try:
        return replace(result, value=deepcopy(result.value))
    except Exception:  # what cannot be copied cannot be shared
        return None
