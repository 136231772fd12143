"""One process's side of the coordination, in threads of its own so that it outlives any loop.

- The sender has one message in flight at a time, with all that has changed since the last. Each
  message renews all of the process's leases.
- The listener hears what other processes' messages did to the requests that wait here.
- The watcher stops the calls whose leases could not be renewed, even while the sender is blocked.

Whenever news may have been lost, the calls that wait are refused, so none waits for ever.
"""

import json
import math
import os
import threading
import time
from collections import deque
from heapq import heappop, heappush
from itertools import count, islice
from multiprocessing.util import Finalize
from typing import Any

import redis

from ._lease import ASKING, HELD, OVER, RedisLease
from ._script import script
from ._server import FAILURES, announce_wait, log_failure, require_no_eviction, server_info

_SAFE = 0.8
"""The share of a lease for which it is trusted. The rest is the call's time to stop."""
_MESSAGE = 200
"""Leases per message, so that one process does not keep Redis from the others."""


class Worker:
    """Carries one process's leases to Redis and back.

    Attributes:
        lock: Guards the worker and its leases.
        safe_until: No other process can have been given what this one holds before this time.
    """

    def __init__(self, pool: redis.ConnectionPool, prefix: str, lease: float, timeout: float):
        self._pool, self._prefix, self._lease, self._timeout = pool, prefix, lease, timeout
        self._name, self._process = os.urandom(8).hex(), os.getpid()
        self._beat = min(lease / 5, 1.0)
        self._count = count(1)
        self.lock = threading.RLock()
        self._to_send = threading.Condition(self.lock)
        self._to_hear = threading.Condition(self.lock)
        self._sent = threading.Condition(self.lock)
        self._stopped = threading.Event()
        self.safe_until = 0.0

        self._known: dict[str, RedisLease] = {}  # all that Redis may have
        self._waiting: set[RedisLease] = set()
        self._changed: dict[RedisLease, None] = {}
        self._alarms: list[tuple[float, int, RedisLease]] = []
        # By the length of their window, the starts that a server without its data must be told.
        self._starts: dict[float, deque[tuple[float, str, dict[str, Any]]]] = {}
        self._epoch: str | None = None
        self._recounted: str | None = None
        self._forgotten = False
        self._busy = self._failing = False
        self._last = self._last_checked = 0.0
        self._asleep_until = 0.0
        self._server: tuple[str, float, str] | None = None

    def start(self) -> None:
        """Start its threads."""
        for work in (self._send, self._listen, self._watch):
            threading.Thread(target=work, name="toolweave-redis", daemon=True).start()
        # Unlike `atexit`, this also runs in the children of `multiprocessing`.
        self._at_exit = Finalize(None, self.flush, exitpriority=0)

    def flush(self) -> None:
        """Before the worker ends: wait, for a bounded time, until Redis has heard everything."""

        def delivered() -> bool:
            return not self._busy and (not self._changed or self._failing)

        with self.lock:
            for lease in self._known.values():
                if lease.lapses_at != math.inf:  # else it would be held until the lease ran out
                    lease.release()
            self._failing = False  # worth one more try
            self._to_send.notify()
            self._sent.wait_for(delivered, 2 * self._timeout)

    def stop(self) -> None:
        """End its threads. Calls that still run lose their leases."""
        if self._process == os.getpid():
            with self.lock:
                self._stopped.set()
                for lease in [*self._known.values(), *self._changed]:
                    lease.lose()
                self._to_send.notify()
                self._to_hear.notify()

    def ask(self, lease: RedisLease) -> None:
        """Send a new lease's request."""
        with self.lock:
            self.touch(lease)
            if self._stopped.is_set():
                lease.lose()

    def touch(self, lease: RedisLease) -> None:
        """Redis is to hear of the lease's state. The caller has the lock."""
        self._waiting.discard(lease)
        self._changed[lease] = None
        self._to_send.notify()

    def began(self, lease: RedisLease) -> None:
        """The lease's tool starts now."""
        with self.lock:
            lease.began = now = time.monotonic()
            for need in lease.rates:
                self._starts.setdefault(need["per"], deque()).append((now, lease.id, need))
            # The release says when it began, so only a long call needs a message for that.
            self.set_alarm(lease, min(self._beat, *(need["per"] / 2 for need in lease.rates)))

    def set_alarm(self, lease: RedisLease, seconds: float) -> None:
        """Redis is to hear of the lease again then. The caller has the lock."""
        when = time.monotonic() + seconds
        heappush(self._alarms, (when, next(self._count), lease))
        if when < self._asleep_until:
            self._to_send.notify()

    def _connection(self) -> Any:
        return self._pool.connection_class(**self._pool.connection_kwargs)

    def _send(self) -> None:
        connection = self._connection()
        while self._await_work():
            try:
                self._exchange(connection)
                failure = None
            except Exception as error:  # whatever it is, no call may be left waiting
                failure = error
                self._disconnect(connection)
            with self.lock:
                if failure is not None:
                    if not self._failing:
                        log_failure(failure)
                    for lease in [*self._waiting, *self._changed]:
                        lease.refuse("unreachable")
                    self._changed = {lease: None for lease in self._changed if lease.id}
                    self._last = time.monotonic()
                self._busy, self._failing = False, failure is not None
                self._sent.notify_all()
        self._disconnect(connection)
        self._at_exit.cancel()

    def _await_work(self) -> bool:
        with self.lock:
            while (due := self._due(now := time.monotonic())) > now:
                if self._stopped.is_set():
                    return False
                self._asleep_until = due
                self._to_send.wait(min(due - now, 3600))
            self._asleep_until, self._busy = 0.0, True
            return True

    def _due(self, now: float) -> float:
        while self._alarms and (self._alarms[0][0] <= now or self._alarms[0][2].state is OVER):
            if (lease := heappop(self._alarms)[2]).lapses_at <= now:
                lease.release()
            elif lease.state is not OVER:
                self._changed[lease] = None
        for per, starts in list(self._starts.items()):
            while starts and starts[0][0] + per < now:
                starts.popleft()
            if not starts:
                del self._starts[per]
        if self._failing:
            if any(lease.state is ASKING for lease in self._changed):
                return now
            busy = self._known or self._starts
            return self._last + self._beat / 4 if busy and not self._stopped.is_set() else math.inf
        if self._changed or (self._starts and self._recounted != self._epoch):
            return now
        beat = self._last + self._beat if self._known or self._starts else math.inf
        return min(beat, self._alarms[0][0]) if self._alarms else beat

    def _exchange(self, connection: Any) -> None:
        try:
            self._sync(connection)
        except (redis.ConnectionError, redis.exceptions.NoScriptError):
            if self._server is None:
                raise
            # The connection may have died long ago, while it was idle.
            self._disconnect(connection)
            self._refuse_waiting()
            self._sync(connection)

    def _disconnect(self, connection: Any) -> None:
        self._server = None
        connection.disconnect()

    def _refuse_waiting(self) -> None:
        with self.lock:
            for lease in list(self._waiting):
                lease.refuse("unreachable")

    def _sync(self, connection: Any) -> None:
        if self._server is None:
            info = server_info(connection)
            require_no_eviction(info)
            # Redis subtracts whole seconds, so its uptime can be up to one too long.
            booted = time.monotonic() - max(0, int(info["uptime_in_seconds"]) - 1)
            connection.send_command("SCRIPT", "LOAD", script())
            self._server = info["run_id"], booted, connection.read_response()
        with self.lock:
            now = time.monotonic()
            leases, message = self._message(now)
            states = [lease.state for lease in leases]
        try:
            message |= {"server": self._server[0], "uptime": now - self._server[1]}
            connection.send_command(
                "EVALSHA", self._server[2], 1, self._prefix, json.dumps(message)
            )
            reply = json.loads(connection.read_response())
        except BaseException:
            with self.lock:
                self._changed = dict.fromkeys(leases) | self._changed
            raise
        if "opens_in" in reply and reply["epoch"] != self._epoch:
            announce_wait(reply["opens_in"])
        with self.lock:
            self._forgotten = not reply["heard"]
            if self._forgotten:
                self._changed = dict.fromkeys(leases) | self._changed
                self._refuse_waiting()
            else:
                self._last, self.safe_until = now, now + _SAFE * self._lease
                self._heard(leases, states, reply.get("news", ()))
                if self._epoch in (None, reply["epoch"]):
                    self._recounted = reply["epoch"]
            self._epoch = reply["epoch"]

    def _message(self, now: float) -> tuple[list[RedisLease], dict[str, Any]]:
        checks = now > self._last_checked + self._beat / 2
        if checks:
            self._last_checked = now
            for lease in self._known.values():
                lease.release_if_orphaned()
        joins = self._forgotten or not self._known
        operations = []
        if not self._known:
            self.safe_until = now + _SAFE * self._lease  # the listener may hear of a grant first
        elif joins:
            for lease in list(self._known.values()):
                if lease.state is HELD and now < self.safe_until:
                    operations.append(lease.restoration())
                    self._changed[lease] = None
                elif lease.state is HELD:
                    lease.lose()
        leases = list(islice(self._changed, _MESSAGE))
        for lease in leases:
            del self._changed[lease]
            if lease.state is ASKING and (joins or not lease.id):
                # Joining drops the worker's requests, and news of those must not reach this one.
                self._known.pop(lease.id, None)
                lease.id = f"{self._name}.{next(self._count)}"
                self._known[lease.id] = lease
            if lease.id:
                operations.append(lease.operation(now))
        if self._recounted != self._epoch:
            operations[:0] = (
                {"kind": "recount", "id": id, "need": need, "ago": now - began}
                for starts in self._starts.values()
                for began, id, need in starts
            )
        message = {
            "worker": self._name,
            "number": next(self._count),
            "lease": self._lease,
            "joins": joins,
            "operations": operations,
        }
        if self._epoch is not None:
            message["epoch"] = self._epoch
        if checks and self._waiting:
            message["impatient"] = True
            # One of each batch is enough for the log.
            overdue = {one.encoded["batch"]: one for one in self._waiting if one.wait_is_long(now)}
            operations += ({"kind": "explain", "id": lease.id} for lease in overdue.values())
        return leases, message

    def _heard(self, leases: list[RedisLease], states: list[Any], news: Any) -> None:
        self._apply(news)
        for lease, state in zip(leases, states, strict=True):
            if state is OVER:
                self._known.pop(lease.id, None)
            elif lease.state is ASKING:
                lease.wait()
                self._waiting.add(lease)
        if self._waiting:
            self._to_hear.notify()

    def _apply(self, news: Any) -> None:
        for id, what, *details in news:
            if (lease := self._known.get(id)) is None:
                continue
            if what == "granted":
                self._waiting.discard(lease)
                lease.grant(*details)
            elif what == "alarm":
                self.set_alarm(lease, *details)
            elif what == "held_by":
                lease.log_wait(*details)
            elif what == "lost":
                lease.lose()
            else:
                lease.refuse(what, *details)

    def _listen(self) -> None:
        connection = self._connection()
        inbox, seconds = f"{self._prefix}inbox:{self._name}", min(self._timeout / 2, 1.0)
        used = False
        while True:
            with self.lock:
                while not self._waiting and not self._stopped.is_set():
                    if not self._to_hear.wait(self._beat if used else None):
                        connection.disconnect()  # or it could be found dead when next needed
                        used = False
            if self._stopped.is_set():
                break
            used = True
            try:
                connection.send_command("BLPOP", inbox, seconds)
                if popped := connection.read_response():
                    with self.lock:
                        self._apply(json.loads(popped[1]))
            except FAILURES as error:
                log_failure(error)
                connection.disconnect()
                with self.lock:
                    for lease in list(self._known.values()):
                        lease.refuse("unreachable")
        connection.disconnect()

    def _watch(self) -> None:
        while True:
            left = self.safe_until - time.monotonic()
            if self._stopped.wait(left if left > 0 else self._beat / 2):
                return
            with self.lock:
                if time.monotonic() >= self.safe_until:
                    for lease in list(self._known.values()):
                        if lease.state is not ASKING:
                            lease.lose()
