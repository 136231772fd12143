"""Where batches and audit records are kept. A journal stores text and gives it no meaning."""

import json
import math
import threading
import time
from collections import OrderedDict, deque
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

import anyio

from .._loop.backend import current_runtime

T = TypeVar("T")
Record = dict[str, Any]


class Journal(Protocol):
    """Every method may be called from any thread, on asyncio or trio.

    Attributes:
        durable: Whether it outlives the process.
    """

    durable: bool

    async def lock(self, batch_id: str) -> None:
        """Wait to be the batch's only runner, among all processes. Death gives the lock up.

        If it is cancelled, the lock is not held.
        """

    async def unlock(self, batch_id: str) -> None:
        """May come from another task than `lock` did. It takes effect after earlier saves."""

    async def load(self, batch_id: str) -> dict[str, str]:
        """The batch's entries; none if it is unknown."""

    async def save(
        self,
        batch_id: str,
        entries: Mapping[str, str],
        records: Sequence[str] = (),
        paused_until: float | None = None,
    ) -> None:
        """Set these entries and add these audit records, all or nothing.

        Args:
            records: JSON objects, each with a `time`.
            paused_until: The batch must not be dropped before this Unix time. None leaves the
                time as it is, and 0 says that the batch is no longer paused.
        """

    def records(self, since: float = 0.0, until: float = math.inf) -> AsyncIterator[Record]:
        """The audit records with `since <= time < until`, in the order saved."""

    async def audit(self, since: float = 0.0, until: float = math.inf) -> list[Record]:
        """`records`, as a list."""
        return [record async for record in self.records(since, until)]

    async def prune(self, before: float) -> tuple[int, int]:
        """Delete what is older than this Unix time, except batches that are paused or running.

        Returns how many batches and how many audit records went.
        """


async def poll(succeeds: Callable[[], bool]) -> None:
    """Polling serves any thread, loop and process, and only a repeated request ever waits."""
    pause = 0.001
    while not succeeds():
        await anyio.sleep(pause)
        pause = min(2 * pause, 0.05)


async def result_of(future: "Future[T]") -> T:
    """Wait for another thread's work. Cancelling the wait does not stop the work."""
    runtime = current_runtime()
    done = runtime.signal()
    future.add_done_callback(lambda _: runtime.call(done.set))
    await done.wait()
    return future.result()


@dataclass(slots=True)
class _Kept:
    entries: dict[str, str] = field(default_factory=dict)
    size: int = 0
    saved: float = 0.0
    paused_until: float = 0.0


class MemoryJournal(Journal):
    """The default journal. It forgets the oldest finished batches and audit records first.

    A paused batch is kept until its requests expire. If paused batches fill the journal, the next
    pause is refused, and its calls are told so.

    Args:
        max_batches: How many keyed or paused batches to keep.
        max_size: How many characters of batches to keep. Audit records get a tenth as many.
    """

    durable = False

    def __init__(self, *, max_batches: int = 10_000, max_size: int = 100_000_000) -> None:
        if max_batches < 1 or max_size < 1:
            raise ValueError("max_batches and max_size must be 1 or more")
        self._max_batches, self._max_size = max_batches, max_size
        self._mutex = threading.Lock()
        self._locked: set[str] = set()
        self._batches: dict[str, _Kept] = {}
        self._size = 0
        # Those that are neither paused nor running, oldest first, and their size.
        self._spare: OrderedDict[str, None] = OrderedDict()
        self._spare_size = 0
        self._next_expiry = math.inf
        self._records: deque[str] = deque()
        self._records_room = max_size // 10

    async def lock(self, batch_id: str) -> None:
        def take() -> bool:
            with self._mutex:
                free = batch_id not in self._locked
                self._locked.add(batch_id)
                self._pin(batch_id)
                return free

        await poll(take)

    async def unlock(self, batch_id: str) -> None:
        with self._mutex:
            self._locked.discard(batch_id)
            self._unpin(batch_id)

    async def load(self, batch_id: str) -> dict[str, str]:
        with self._mutex:
            return dict(self._batches[batch_id].entries) if batch_id in self._batches else {}

    async def save(
        self,
        batch_id: str,
        entries: Mapping[str, str],
        records: Sequence[str] = (),
        paused_until: float | None = None,
    ) -> None:
        with self._mutex:
            if entries or (paused_until is not None and batch_id in self._batches):
                self._keep(batch_id, entries, paused_until)
            for record in records:
                self._records.append(record)
                self._records_room -= len(record)
            while self._records_room < 0 and len(self._records) > 1:
                self._records_room += len(self._records.popleft())

    async def records(self, since: float = 0.0, until: float = math.inf) -> AsyncIterator[Record]:
        with self._mutex:
            texts = list(self._records)
        for record in map(json.loads, texts):
            if since <= record["time"] < until:
                yield record

    async def prune(self, before: float) -> tuple[int, int]:
        with self._mutex:
            self._expire()
            old = [id for id in self._spare if self._batches[id].saved < before]
            for id in old:
                self._drop(id)
            texts = self._records
            self._records = deque(text for text in texts if json.loads(text)["time"] >= before)
            self._records_room = self._max_size // 10 - sum(map(len, self._records))
            return len(old), len(texts) - len(self._records)

    def _keep(self, batch_id: str, entries: Mapping[str, str], paused_until: float | None) -> None:
        self._expire()
        self._pin(batch_id)
        kept = self._batches.get(batch_id)
        growth = sum(map(len, entries.values()))
        if kept is not None:
            # A batch that is already here must be able to record its end, so it is never refused.
            growth -= sum(len(kept.entries.get(name, "")) for name in entries)
        elif (
            len(self._batches) - len(self._spare) >= self._max_batches
            or self._size - self._spare_size + growth > self._max_size
        ):
            raise MemoryError("the journal has no room beside its paused and running batches")
        else:
            kept = self._batches[batch_id] = _Kept()
        kept.entries |= entries
        kept.size += growth
        kept.saved = time.time()
        self._size += growth
        if paused_until is not None:
            kept.paused_until = paused_until
        while self._spare and (
            len(self._batches) > self._max_batches or self._size > self._max_size
        ):
            self._drop(next(iter(self._spare)))
        self._unpin(batch_id)

    def _pin(self, batch_id: str) -> None:
        if batch_id in self._spare:
            del self._spare[batch_id]
            self._spare_size -= self._batches[batch_id].size

    def _unpin(self, batch_id: str) -> None:
        kept = self._batches.get(batch_id)
        if kept is None or batch_id in self._locked or batch_id in self._spare:
            return
        if kept.paused_until > time.time():
            self._next_expiry = min(self._next_expiry, kept.paused_until)
        else:
            self._spare[batch_id] = None
            self._spare_size += kept.size

    def _expire(self) -> None:
        if self._next_expiry <= time.time():
            self._next_expiry = math.inf
            for batch_id in self._batches:
                self._unpin(batch_id)

    def _drop(self, batch_id: str) -> None:
        self._pin(batch_id)
        self._size -= self._batches.pop(batch_id).size
