"""An orchestrator's reads in flight and the values that it keeps. `sharing` puts calls into it."""

import pickle
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from typing import Any

from .._base.calls import Result
from .._loop.forks import reset_after_fork
from .._planning.job import Job
from .._scheduling.bucket import NEVER
from .._scheduling.claim_table import ClaimTable
from .._scheduling.claims import READ, USE, Claim, file_claims

_MAX_ENTRIES = 10_000
_MAX_SIZE = 64_000_000

_READING_FILES: "weakref.WeakValueDictionary[int, ResultCache]" = weakref.WeakValueDictionary()
"""The caches that may hold a file's content. Files are the same for every orchestrator."""

Member = Callable[[], None]
"""A call in a flight. Calling it, from any thread, tells the call to look at the flight again."""


@dataclass(slots=True, eq=False)
class Flight:
    """One execution that identical calls share.

    Attributes:
        deps: Gives the `deps` that it ran with, or None once they are gone.
        members: The calls that want its value, oldest first.
        leader: The member that runs the tool. There is none until one has passed its limits.
        lost: Whether the leader's event loop has been closed, so that it will never report.
        contenders: The members that wait at their limits to become the leader.
        result: The leader's result, without its value.
        copy_value: Gives a new copy of that value.
    """

    key: Hashable
    order: int
    deps: Callable[[], Any]
    members: dict[Member, None] = field(default_factory=dict)
    leader: Member | None = None
    lost: Callable[[], bool] = bool
    contenders: list[Member] = field(default_factory=list)
    result: Result | None = None
    copy_value: Callable[[], Any] | None = None
    expires: float = NEVER
    size: int = 0


class ResultCache:
    """Flights by what they read, oldest first. Any thread may call it."""

    def __init__(self) -> None:
        self.after_fork()
        reset_after_fork(self)

    def after_fork(self) -> None:
        """Forget everything, as a forked child must: its parent's leaders will never report."""
        self._lock = threading.Lock()
        self._flights: OrderedDict[Hashable, Flight] = OrderedDict()
        self._table: ClaimTable[Flight] = ClaimTable()
        self._count = count()
        self._size = 0

    def join(
        self, member: Member, key: Hashable, claims: Sequence[Claim], deps: Any, now: float
    ) -> Flight:
        """The flight of the calls with this key and this very `deps` object."""
        key = key, id(deps)
        if file_claims(claims):
            _READING_FILES[id(self)] = self
        with self._lock:
            flight = self._flights.get(key)
            if not flight or flight.expires <= now or flight.deps() is not deps or flight.lost():
                if flight is not None:
                    self._drop(flight)
                flight = self._flights[key] = Flight(key, next(self._count), _refer_to(deps))
                self._table.add(flight.order, flight, [one for one in claims if one[1] != USE])
            flight.members[member] = None
        return flight

    def lead(self, flight: Flight, member: Member, lost: Callable[[], bool]) -> bool:
        """The member has passed its limits. Returns whether it is the one to run the tool."""
        with self._lock:
            if flight.leader is not None:
                return flight.leader is member
            flight.leader, flight.lost = member, lost
            others, flight.contenders = flight.contenders, []
        for other in others:
            other()
        return True

    def leave(
        self, flight: Flight, member: Member, result: Result | None, now: float, seconds: float
    ) -> None:
        """The member has its answer. If it led, `result` is what the others may have, or None."""
        with self._lock:
            del flight.members[member]
            if led := flight.leader is member:
                flight.lost = bool
            wanted = led and (bool(flight.members) or (seconds > 0 and bool(result and result.ok)))
        copy_value = _copier(result.value) if wanted and result is not None else None
        with self._lock:
            if copy_value is not None and result is not None:
                flight.copy_value, flight.result = copy_value, replace(result, value=None)
                flight.leader = _landed
                self._keep(flight, now, seconds)
            elif led:
                flight.leader = None
            if flight.result is None and not flight.members:
                self._drop(flight)
            waiting = list(flight.members) if led else []
        for other in waiting:
            # A call that was cut short says nothing about the others, so the next of them runs.
            if flight.result is None and flight.leader is not None:
                break
            other()

    def invalidate(self, job: Job) -> None:
        """A call has ended. Earlier reads of what it has changed are not kept or joined."""
        if self._flights:
            self._drop_opposed(job.keys)
        if job.writes and _READING_FILES and (files := file_claims(job.keys)):
            for reference in _READING_FILES.valuerefs():
                if (other := reference()) is not None and other is not self:
                    other._drop_opposed(files)

    def _drop_opposed(self, claims: Sequence[Claim]) -> None:
        with self._lock:
            for flight in set(self._table.opposing([one for one in claims if one[1] != READ])):
                self._drop(flight)

    def forget(self, flights: Sequence[Flight]) -> None:
        """No call will join these again."""
        with self._lock:
            for flight in flights:
                self._drop(flight)

    def _keep(self, flight: Flight, now: float, seconds: float) -> None:
        assert flight.result is not None
        if not flight.result.ok or not seconds:
            self._drop(flight)
        elif self._flights.get(flight.key) is flight:  # else a write has ended meanwhile
            flight.expires = now + seconds
            flight.size = len(flight.result.json) + sum(len(m.data) for m in flight.result.media)
            self._size += flight.size
        while self._flights and self._stale(oldest := next(iter(self._flights.values())), now):
            self._drop(oldest)

    def _stale(self, oldest: Flight, now: float) -> bool:
        return oldest.expires <= now or len(self._flights) > _MAX_ENTRIES or self._size > _MAX_SIZE

    def _drop(self, flight: Flight) -> None:
        if self._flights.get(flight.key) is flight:
            del self._flights[flight.key]
            self._table.remove(flight.order)
            self._size -= flight.size


def _landed() -> None:
    """Stands for a leader that has finished, so that a kept value does not keep its batch."""


def _refer_to(deps: Any) -> Callable[[], Any]:
    """A kept value should not keep a request's session alive, where Python lets it not."""
    try:
        return weakref.ref(deps)
    except TypeError:
        return lambda: deps


def _copier(value: Any) -> Callable[[], Any] | None:
    """A source of copies of the value as it is now. What cannot be copied cannot be shared."""
    with suppress(Exception):  # many times faster than `deepcopy`, but not for local classes
        return partial(pickle.loads, pickle.dumps(value))
    with suppress(Exception):
        return partial(deepcopy, deepcopy(value))
    return None
