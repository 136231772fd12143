"""The coordinator that users construct. Each process gets its own worker behind it."""

import math
import os
import weakref

from toolweave.lowlevel import LeaseRequest, require_positive, result_of

from ._lease import RedisLease
from ._server import pool_for, prefix_for
from ._worker import Worker


class RedisCoordinator:
    """Holds named claims, and limits that have a `name`, across all processes that use `url`.

    It connects on first use. One coordinator serves every thread and event loop of a process.

    Example:
        orchestrator = Orchestrator(tools, coordinator=RedisCoordinator("redis://localhost:6379"))

    An uncontended call makes two round trips, and waits only for the first. A call that lasts over
    a second, or over half of its rate's window, may send one more to say when it began. A start
    counts from then, plus up to 2% of the window as a margin. Calls that arrive together share a
    round trip, and a process renews its lease about once a second. A call that waits in Redis holds
    none of its process's slots.

    - If the server's clock steps back, nothing stalls. If it steps forward, windows and pauses end
      early by that much, and a step of over 80% of `lease` can end every lease at once. Workers
      then stop their calls as `outcome_unknown` within a second. Until they do, another call can
      get the same key, with a higher `fencing_token`.
    - Fencing tokens follow the server's clock in microseconds, so they keep growing after a loss of
      data unless that clock has been set back.
    - After `FLUSHALL`, a worker that had never connected can be granted a key before the others
      notice, which takes up to a second.
    - A circle of waits among sub-agents is broken with `resource_busy`, but is not detected if it
      passes through a limit that has no name. Name the limits that sub-agents use.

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

    async def acquire(self, request: LeaseRequest) -> RedisLease:
        """Take the claims and limits of `request`. An orchestrator calls it before an attempt."""
        worker = self._worker()
        lease = RedisLease(worker, request)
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
