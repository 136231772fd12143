"""Lets identical reads share one execution, and keeps their values for a time."""

import json
import threading
from collections import OrderedDict, deque
from collections.abc import Hashable, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from typing import TYPE_CHECKING

from .._base.calls import Result
from .._base.context import identity_of
from .._planning.job import Job
from .._scheduling.claim_table import ClaimTable
from .._scheduling.claims import USE, WRITE, Claim
from .._scheduling.limit import NEVER

if TYPE_CHECKING:
    from .run import Run

_MAX_ENTRIES = 10_000
_MAX_SIZE = 64_000_000


@dataclass(slots=True, eq=False)
class Flight:
    """One execution. The job that has it as its `flight` runs, and the followers wait."""

    key: Hashable
    order: int
    followers: "deque[tuple[Run, Job]]" = field(default_factory=deque)
    result: Result | None = None
    expires: float = NEVER
    size: int = 0


class Flights:
    """An orchestrator's reads in flight and their kept values, oldest first."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._flights: OrderedDict[Hashable, Flight] = OrderedDict()
        self._table: ClaimTable[Flight] = ClaimTable()
        self._count = count()
        self._size = 0

    def join(self, run: "Run", job: Job) -> bool:
        """Returns True if the job is to run. Otherwise it is, or will be, answered from here."""
        key = _key(run, job)
        with self._lock:
            flight = self._flights.get(key)
            if flight is None or flight.expires <= run.now():
                if flight is not None:
                    self._drop(flight)
                job.flight = flight = self._flights[key] = Flight(key, next(self._count))
                self._table.add(flight.order, flight, [one for one in job.keys if one[1] != USE])
                return True
            if flight.result is None:
                flight.followers.append((run, job))
                return False
        _answer(run, job, flight.result)
        return False

    def land(self, run: "Run", job: Job) -> None:
        """The job that led a flight has its result."""
        flight, job.flight, now = job.flight, None, run.now()
        assert flight is not None and job.tool.cache is not None
        # A call that was cut short says nothing about the others, so the next of them runs.
        kept = _copy(job.result) if job.attempts and run.aborted is None else None
        with self._lock:
            followers = flight.followers
            while followers and followers[0][1].answered:
                followers.popleft()
            heir = followers.popleft() if followers and kept is None else None
            if heir is None:
                flight.followers = deque()
                self._keep(flight, kept, now, job.tool.cache.seconds)
        if heir is not None:
            heir[0].runtime.call(partial(self._lead, *heir, flight))
        elif kept is not None:
            for other, follower in followers:
                other.runtime.call(partial(_answer, other, follower, kept))

    def invalidate(self, claims: Sequence[Claim]) -> None:
        """A write has ended. Reads that began before it are neither kept nor joined."""
        with self._lock:
            for flight in set(self._table.opposing([one for one in claims if one[1] == WRITE])):
                self._drop(flight)

    def _lead(self, run: "Run", job: Job, flight: Flight) -> None:
        job.flight = flight
        if job.answered:
            self.land(run, job)
        else:
            run.attempt(job)

    def _keep(self, flight: Flight, result: Result | None, now: float, seconds: float) -> None:
        if self._flights.get(flight.key) is not flight:
            pass  # a write ended meanwhile
        elif result is None or not result.ok or not seconds:
            self._drop(flight)
        else:
            flight.result, flight.expires = result, now + seconds
            flight.size = len(result.json) + sum(len(one.data) for one in result.media)
            self._size += flight.size
        while self._flights and self._stale(oldest := next(iter(self._flights.values())), now):
            self._drop(oldest)

    def _stale(self, oldest: Flight, now: float) -> bool:
        return oldest.expires <= now or len(self._flights) > _MAX_ENTRIES or self._size > _MAX_SIZE

    def _drop(self, flight: Flight) -> None:
        del self._flights[flight.key]
        self._table.remove(flight.order)
        self._size -= flight.size


def _key(run: "Run", job: Job) -> Hashable:
    assert job.tool.cache is not None
    owner: Hashable = None
    if not job.tool.cache.shared:
        # With deps and no caller, nothing says whose request this is.
        anonymous = run.caller is None and run.deps is not None
        owner = (None, run.id) if anonymous else (identity_of(run.caller),)
    # Decimals may differ past the digits that their floats show.
    arguments = json.dumps(job.given, sort_keys=True), job.tool.signature.keeps_digits and job.text
    return job.tool, owner, tuple(job.keys), arguments


def _answer(run: "Run", job: Job, shared: Result) -> None:
    if not job.answered:
        value = deepcopy(shared.value)
        job.outcome = run.result_of(job, shared.error, value, shared.json, shared.media)
        job.outcome.timestamp = shared.timestamp
        run.attempted(job, None, None)


def _copy(result: Result | None) -> Result | None:
    try:
        return result and replace(result, value=deepcopy(result.value))
    except Exception:  # what cannot be copied cannot be shared
        return None
