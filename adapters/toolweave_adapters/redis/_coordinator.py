"""Puts a call's claims and limits in the terms of the script that grants them."""

import json
import math
import os
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from hashlib import blake2b
from typing import Any

from toolweave import ToolError
from toolweave._scheduling.claims import _segment
from toolweave.lowlevel import (
    Claim,
    Lane,
    Lease,
    Need,
    lanes_entered,
    lanes_opposed,
    require_positive,
    result_of,
)

from ._lease import RedisLease
from ._server import pool_for, prefix_for
from ._worker import Worker


class RedisCoordinator:
    """Holds named claims, and limits that have a `name`, across all processes that use `url`.

    It connects on first use. One coordinator serves every thread and event loop of a process.

    Args:
        url: `redis://`, `rediss://` or `unix://`, of a single primary.
        namespace: Processes coordinate with those that give the same one.
        lease: Seconds after which a silent worker's claims are freed, and for which a server that
            has just started grants nothing. Give every process the same.
        timeout: Seconds to wait for Redis to connect or reply.
    """

    def __init__(
        self, url: str, *, namespace: str = "toolweave", lease: float = 10.0, timeout: float = 2.0
    ) -> None:
        require_positive(lease=lease, timeout=timeout)
        if math.inf in (lease, timeout):
            raise ValueError("lease and timeout must be finite")
        self._settings = pool_for(url, timeout), prefix_for(namespace, "gate1"), lease, timeout
        self._workers: dict[int, Worker] = {}

    async def acquire(
        self,
        claims: Sequence[Claim],
        needs: Sequence[Need],
        ancestors: Sequence[Lease],
        on_lost: Callable[[], None],
        batch: str = "",
        priority: float = 0.0,
        on_wait: Callable[[], None] | None = None,
    ) -> RedisLease:
        """What an orchestrator calls before each attempt that has named claims or limits."""
        worker = self._worker()
        entered, opposed = lanes_entered(claims), dict.fromkeys(lanes_opposed(claims))
        names = {key: _name(key) for key in {key for key, _ in opposed} if key}

        def named(lanes: Iterable[Lane]) -> list[str]:
            return [f"{names[key]}{kind}" for key, kind in lanes if key]

        ticket = {
            "enters": named(entered),
            "opposes": named(opposed),
            "needs": _needs(needs),
            "ancestors": [
                one.id for one in ancestors if isinstance(one, RedisLease) and one.excludes
            ],
            "batch": batch,
            "priority": priority,
        }
        lease = RedisLease(worker, ticket, on_lost, on_wait)
        try:
            worker.ask(lease)
            await result_of(lease.granted)
        except BaseException:
            lease.release()
            raise
        return lease

    def close(self) -> None:
        """Deliver the releases made so far, and disconnect. Calls that still run lose their leases.

        Releases are also delivered when the process exits. The next use connects again.
        """
        if worker := self._workers.pop(os.getpid(), None):
            worker.flush()
            worker.stop()

    def _worker(self) -> Worker:
        # By process, because a forked child has neither its parent's threads nor its leases.
        worker = self._workers.get(os.getpid())
        if worker is None:
            fresh = Worker(*self._settings)
            worker = self._workers.setdefault(os.getpid(), fresh)
            if worker is fresh:
                worker.start()
                weakref.finalize(self, worker.stop).atexit = False
        return worker


def _needs(needs: Sequence[Need]) -> list[dict[str, Any]]:
    by_bucket: dict[str, dict[str, Any]] = {}
    for limit, tenant, cost in needs:
        # Windows of two lengths cannot share their starts, since each forgets at its own pace.
        bucket = _name([limit.name, float(limit.per), _plain(tenant)])
        numbers = {
            "rate": limit.rate,
            "per": limit.per,
            "cost": cost,
            "concurrency": limit.concurrency,
            "max_wait": limit.max_wait,
            "breaker": limit.breaker,
            "cooldown": min(limit.cooldown, 1e9),
        }
        need: dict[str, Any] = {"bucket": bucket}
        need |= {name: float(n) for name, n in numbers.items() if n is not None and n < math.inf}
        need.setdefault("per", 1e9)
        if by_bucket.setdefault(bucket, need) != need:
            raise ToolError(f"Not run: it has two different limits named '{limit.name}'.")
    return list(by_bucket.values())


def _plain(tenant: Hashable) -> Any:
    """The tenant in a form that is equal in every process."""
    if isinstance(tenant, tuple):
        return [_plain(part) for part in tenant]
    if isinstance(tenant, frozenset):
        return sorted(map(_plain, tenant), key=str)
    if type(tenant).__str__ is object.__str__ and type(tenant).__repr__ is object.__repr__:
        raise ToolError(
            f"Not run: its limit's by= gave a value of type {type(tenant).__name__}, "
            "which no other process can match."
        )
    return _segment(tenant)


def _name(value: Any) -> str:
    """Short, and keeps arguments out of Redis."""
    return blake2b(json.dumps(value).encode(), digest_size=12).hexdigest()
