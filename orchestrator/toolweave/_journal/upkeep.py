"""Looks after journals when no run is there to do it, in one thread that starts on demand.

It frees the lock of a run whose event loop was closed under it, and erases the secrets of a paused
batch once its requests have expired.
"""

import asyncio
import logging
import math
import threading
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from weakref import ref

import anyio

from .._base.errors import as_tool_error, mask
from .._base.log import logger
from .._loop.backend import Runtime, current_runtime
from .._loop.forks import reset_after_fork
from .erasing import ERASURE, erase_expired
from .protocol import Journal
from .stored import StoredBatch

Unlock = Callable[[], Awaitable[None]]

_TICK = 0.25
"""Seconds between looks at the loops that hold locks. A loop does not say that it has closed."""
_RETRY = 5.0
"""Seconds after which a batch that was running, or out of reach, is tried again."""
_SEARCH = 3600.0
"""Seconds between searches for expired batches that other processes have left."""
_WHOLE_JOURNAL = ""


class Upkeep:
    """Any thread may call its methods. It keeps no journal alive."""

    def __init__(self) -> None:
        # By the journal's `id` and the batch's: the Unix time at which to look, and the journal.
        self._erasures: dict[tuple[int, str], tuple[float, ref[Journal]]] = {}
        self._next_erasure = math.inf
        self.after_fork()
        reset_after_fork(self)

    def after_fork(self) -> None:
        """The child has neither the thread nor the parent's runs."""
        self._changed = threading.Condition()
        self._locks: dict[Unlock, Runtime] = {}
        self._wakes_at: float | None = None
        # The next `search` then starts a thread.
        self._erasures = {k: v for k, v in self._erasures.items() if k[1] != _WHOLE_JOURNAL}

    def lock_taken(self, unlock: Unlock) -> None:
        """Call `unlock` if this thread's loop closes before `lock_freed`."""
        with self._changed:
            self._locks[unlock] = current_runtime()
            self._wake_by(time.time() + _TICK)

    def lock_freed(self, unlock: Unlock) -> None:
        """The run is giving its lock up by itself."""
        with self._changed:
            self._locks.pop(unlock, None)

    def erase_at(self, when: float, journal: Journal, batch_id: str) -> None:
        """At this Unix time, erase the batch's secrets if it has expired."""
        with self._changed:
            self._erasures[id(journal), batch_id] = when, ref(journal)
            self._next_erasure = min(self._next_erasure, when)
            self._wake_by(when)

    def erased(self, journal: Journal, batch_id: str) -> None:
        """The batch has finished, and its run has seen to its secrets."""
        with self._changed:
            self._erasures.pop((id(journal), batch_id), None)

    def search(self, journal: Journal) -> None:
        """From now on, erase also what has expired since other processes paused it."""
        known = self._erasures.get((id(journal), _WHOLE_JOURNAL))
        if journal.durable and (known is None or known[1]() is not journal):
            self.erase_at(time.time(), journal, _WHOLE_JOURNAL)

    def _wake_by(self, when: float) -> None:
        if self._wakes_at is None:
            with suppress(RuntimeError):  # the process is ending, or has no thread to spare
                threading.Thread(target=self._serve, name="toolweave-upkeep", daemon=True).start()
                self._wakes_at = 0.0
        elif when < self._wakes_at:
            self._changed.notify()

    def _serve(self) -> None:
        while (work := self._wait_for_work()) is not None:
            asyncio.run(_do(work))

    def _wait_for_work(self) -> list[Callable[[], Awaitable[None]]] | None:
        with self._changed:
            idle = False
            while True:
                now = time.time()
                work = [unlock for unlock, loop in self._locks.items() if loop.is_closed()]
                if work := work + self._due(now):
                    self._wakes_at = 0.0
                    return work
                # It stays for one more tick, or every short batch would start a thread.
                was_idle, idle = idle, not self._locks and not self._erasures
                if was_idle and idle:
                    self._wakes_at = None
                    return None
                pause = _TICK if self._locks or idle else min(self._next_erasure - now, _SEARCH)
                self._wakes_at = now + pause
                self._changed.wait(pause)

    def _due(self, now: float) -> list[Callable[[], Awaitable[None]]]:
        if now < self._next_erasure:
            return []
        work: list[Callable[[], Awaitable[None]]] = []
        for key, (when, weak) in list(self._erasures.items()):
            if (journal := weak()) is None or when <= now:
                del self._erasures[key]
            if journal is not None and when <= now:
                if key[1] == _WHOLE_JOURNAL:
                    self._erasures[key] = now + _SEARCH, weak
                    work.append(partial(self._search, journal))
                else:
                    work.append(partial(self._erase, journal, key[1]))
        soonest = min((when for when, _ in self._erasures.values()), default=math.inf)
        self._next_erasure = max(soonest, now + _TICK)
        return work

    async def _search(self, journal: Journal) -> None:
        for batch_id in await journal.expired(ERASURE):
            await self._erase(journal, batch_id)

    async def _erase(self, journal: Journal, batch_id: str) -> None:
        again: float | None = time.time() + _RETRY
        try:
            with anyio.move_on_after(_TICK) as waiting:
                await journal.lock(batch_id)
            if not waiting.cancelled_caught:
                try:
                    again = await _erase_locked(journal, batch_id)
                finally:
                    await journal.unlock(batch_id)
        finally:
            if again is not None:
                self.erase_at(again, journal, batch_id)


async def _erase_locked(journal: Journal, batch_id: str) -> float | None:
    """Returns when to look again, if the batch has since paused anew."""
    try:
        stored = StoredBatch(await journal.load(batch_id))
    except LookupError:  # a journal in memory has forgotten it
        return None
    if not stored.erasure:
        return None
    if time.time() < stored.erasure["after"]:
        return float(stored.erasure["after"])
    await journal.save(batch_id, erase_expired(stored), (), 0.0)
    return None


async def _do(work: list[Callable[[], Awaitable[None]]]) -> None:
    while work:
        try:
            await work.pop(0)()
        except Exception as error:
            with suppress(Exception):  # a fault in logging must not end the thread
                if log := logger("toolweave", logging.ERROR):
                    log.error("journal_failed", error=mask(as_tool_error(error).message))


UPKEEP = Upkeep()
