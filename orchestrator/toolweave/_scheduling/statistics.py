"""A picture of the gate's holders and queues, for a person who asks why a call is waiting."""

import logging
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from itertools import islice

from .._base.log import logger
from .claim_table import ClaimTable
from .gate_request import GRANTED, GateRequest
from .keys import describe
from .limit import Limit

_HOLDERS_NAMED = 10


@dataclass(frozen=True, slots=True, kw_only=True)
class CallStatistics:
    """A call that holds keys or limits, or waits for them.

    Attributes:
        call: Its tool, position and batch.
        seconds: How long it has been running, or waiting.
        claims: Its keys, such as `"writes order:7"`. They hold the values of arguments.
        waits_for: `"claims"`, `"slots"`, `"rate"` or `"coordinator"`. None if it is running.
        limit: The limit at which it waits, if it does.
        held_by: Up to ten calls that have what it waits for.
    """

    call: str
    seconds: float
    claims: tuple[str, ...] = ()
    waits_for: str | None = None
    limit: Limit | None = None
    held_by: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True, kw_only=True)
class LimitStatistics:
    """One tenant's share of a limit that is in use. It counts the calls of every orchestrator.

    Attributes:
        limit: A tool's limit, or the cap that `concurrency=` or `threads=` made.
        tenant: What `by=` gave, or None.
        slots: How many of its `concurrency` are in use.
        waiting: How many calls are in its queue.
    """

    limit: Limit
    tenant: Hashable
    slots: int
    waiting: int


@dataclass(frozen=True, slots=True, kw_only=True)
class Statistics:
    """What an orchestrator's calls hold and wait for at one moment.

    A call that needs no named key and no limit is not listed, nor is one that waits for an earlier
    call of its own batch.

    Attributes:
        running: The calls that hold keys or limits, longest first.
        waiting: The calls that wait for them, longest first.
        limits: The limits that those calls need.
    """

    running: tuple[CallStatistics, ...] = ()
    waiting: tuple[CallStatistics, ...] = ()
    limits: tuple[LimitStatistics, ...] = ()


def statistics_of(
    requests: Iterable[GateRequest], table: ClaimTable[GateRequest], now: float
) -> Statistics:
    """Describe these requests. The caller has the gate's lock."""
    requests = sorted(requests, key=lambda request: request.since)
    shares = dict.fromkeys(need[:2] for request in requests for need in request.needs)
    limits = []
    for limit, tenant in shares:
        bucket = limit.bucket(tenant, now)
        if isinstance(limit.by, str) and isinstance(tenant, tuple):
            tenant = ", ".join(":".join(key) for key in tenant)
        slots, waiting = len(bucket.slots), sum(1 for _ in bucket.waiters)
        limits.append(LimitStatistics(limit=limit, tenant=tenant, slots=slots, waiting=waiting))
    calls = [call_statistics(request, table, now) for request in requests]
    return Statistics(
        running=tuple(call for call in calls if call.waits_for is None),
        waiting=tuple(call for call in calls if call.waits_for is not None),
        limits=tuple(limits),
    )


def call_statistics(
    request: GateRequest, table: ClaimTable[GateRequest], now: float
) -> CallStatistics:
    """Describe one request. The caller has the gate's lock."""
    limit = None
    holders: Iterable[GateRequest] = ()
    if request.queued is not None:
        bucket = request.queued[0]
        limit = next(need.limit for need in request.needs if need.limit is bucket.limit)
        if request.cause == "slots":
            running = (slot.users[-1] for slot in islice(bucket.slots, _HOLDERS_NAMED))
            holders = [*running, *islice(bucket.reserved, _HOLDERS_NAMED)]
    elif request.status != GRANTED and request.order is not None:
        ahead = table.opposing(request.scoped, request.order)
        holders = (one for one in ahead if one not in request.ancestors)
    return CallStatistics(
        call=request.label,
        seconds=max(0.0, now - request.since),
        claims=tuple(f"{mode} {describe(key)}" for key, mode in request.leased or request.claims),
        waits_for=None if request.status == GRANTED else request.cause or "coordinator",
        limit=limit,
        held_by=tuple(dict.fromkeys(one.label for one in islice(holders, _HOLDERS_NAMED))),
    )


def log_long_wait(call: CallStatistics) -> None:
    """Say who holds what a call needs. Keys and tenants are left out, since they hold arguments."""
    if log := logger("toolweave", logging.WARNING):
        log.warning(
            "call_waiting",
            call=call.call,
            seconds=round(call.seconds, 1),
            waits_for=call.waits_for,
            limit=call.limit and repr(call.limit),
            held_by=list(call.held_by),
        )
