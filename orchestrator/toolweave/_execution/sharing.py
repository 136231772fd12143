"""Lets identical calls of a tool with `cache=` share one execution.

Each goes to its own limits until one of them has passed. Only then do the others follow that one,
so nobody waits for a call that is stuck behind another tenant's quota.
"""

import json
from collections.abc import Callable, Hashable
from dataclasses import fields
from functools import partial
from typing import Any
from uuid import UUID

from .._base.caller import identity_of, scopes_of
from .._base.calls import Result
from .._planning.job import Job
from .._planning.records import BatchInfo
from .._scheduling.keys import as_spelled
from .attempt import FOLLOWING
from .call_state import CallState
from .state import RunState


class CallShare:
    """One call's part in a flight of the cache. Making one joins the flight."""

    def __init__(self, run: RunState, call: CallState) -> None:
        self._run, self._call = run, call
        self._cache = run.engine.shared.cache
        self._member = partial(run.loop.call, self.look)
        assert call.job.tool is not None and call.job.tool.cache is not None
        # Middleware may have changed the value to suit its caller.
        shared = call.job.tool.cache.shared and not run.engine.middleware
        key, deps = _identity(run.info, call.job, shared)
        self._flight = self._cache.join(self._member, key, call.job.keys, deps, run.now())
        if run.info.caller is None and not shared:
            run.own_flights = run.own_flights or []
            run.own_flights.append(self._flight)

    def lead(self) -> bool:
        """The call has passed its limits. Returns whether it is the one to run the tool."""
        return self._cache.lead(self._flight, self._member, self._run.loop.is_closed)

    def look(self) -> None:
        """Start an attempt, stop one or take the shared result, as things now stand."""
        run, call, flight = self._run, self._call, self._flight
        if call.step.answered or flight.leader is self._member:
            return
        if call.live:
            for attempt in call.live if flight.leader is not None else ():
                attempt.stop(FOLLOWING)
        elif (shared := flight.result) is not None and flight.copy_value is not None:
            call.source = "cache"
            own = run.result_of(call, shared.error, None, shared.json, shared.media)
            own.timestamp = shared.timestamp
            call.outcome = _SharedResult.of(own, flight.copy_value)
            run.attempted(call, None, None)
        elif flight.leader is None:
            flight.contenders.append(self._member)
            run.attempt(call)

    def leave(self) -> None:
        """The call has its answer."""
        call = self._call
        assert call.job.tool is not None and call.job.tool.cache is not None
        result = (
            call.result if call.attempts and not (call.stopped or call.step.provisional) else None
        )
        seconds = call.job.tool.cache.seconds
        self._cache.leave(self._flight, self._member, result, self._run.now(), seconds)


class _SharedResult(Result):
    """Its value is copied only if it is read. Adapters read `json`, and a copy may take long."""

    __slots__ = ("_make_value", "_value")
    _make_value: Callable[[], Any] | None

    @classmethod
    def of(cls, result: Result, make_value: Callable[[], Any]) -> Result:
        shared = cls(*[getattr(result, name) for name in _FIELDS])
        shared._make_value = make_value
        return shared

    @property
    def value(self) -> Any:
        if self._make_value is not None:
            self.value = self._make_value()
        return self._value

    @value.setter
    def value(self, value: Any) -> None:
        self._value, self._make_value = value, None

    def __reduce__(self) -> tuple[Any, ...]:
        return Result, tuple(getattr(self, name) for name in _FIELDS)


_FIELDS = [field.name for field in fields(Result)]


def _identity(batch: BatchInfo, job: Job, shared: bool) -> tuple[Hashable, Any]:
    """What calls must have in common to share: a key, and the very same `deps` object."""
    tool = job.tool
    assert tool is not None
    owner: Hashable = None
    deps = None
    if not shared:
        owner = identity_of(batch.caller), frozenset(scopes_of(batch.caller))
        if batch.caller is None:  # nothing says whose request this is
            owner = None, batch.id
        if isinstance(batch.deps, str | int | UUID):
            owner = owner, repr(batch.deps)
        else:
            deps = batch.deps
    # Decimals may differ past the digits that their floats show.
    arguments = json.dumps(job.given, sort_keys=True), tool.signature.keeps_digits and job.text
    keys = tuple([(as_spelled(key), mode) for key, mode in job.keys])
    return (tool, owner, keys, arguments), deps
