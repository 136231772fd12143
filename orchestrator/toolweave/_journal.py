"""Where batches and audit records are kept. A journal stores text and gives it no meaning."""

import json
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import anyio


class Journal(Protocol):
    """Every method may be called from any thread, on asyncio or trio."""

    durable: bool
    """Whether it outlives the process."""

    async def lock(self, batch_id: str) -> None:
        """Wait to be the batch's only runner, among all processes. Death gives the lock up.

        If it is cancelled, the lock is not held.
        """

    async def unlock(self, batch_id: str) -> None:
        """May come from another task than `lock` did."""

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
            records: JSON objects, each with at least `time`, `event`, `tool` and `caller`.
            paused_until: The batch must not be dropped before this Unix time. None leaves the
                time as it is, and 0 says that the batch is no longer paused.
        """

    async def audit(self) -> list[dict[str, Any]]:
        """The audit records, oldest first."""


@dataclass(slots=True)
class _Kept:
    entries: dict[str, str] = field(default_factory=dict)
    size: int = 0
    paused_until: float = 0.0


class MemoryJournal:
    """The default journal. It forgets the oldest finished batches and audit records first.

    A paused batch is kept until its requests expire. If paused batches fill the journal, the next
    pause is refused, and its calls are told so.

    Args:
        max_batches: How many keyed or paused batches to keep.
        max_size: How many characters of batches to keep. Audit records get a tenth as many.
    """

    durable = False

    def __init__(self, *, max_batches: int = 10_000, max_size: int = 100_000_000) -> None:
        self._max_batches, self._max_size = max_batches, max_size
        self._mutex = threading.Lock()
        self._locked: set[str] = set()
        self._batches: OrderedDict[str, _Kept] = OrderedDict()
        self._size = 0
        self._records: deque[str] = deque()
        self._records_size = 0

    async def lock(self, batch_id: str) -> None:
        # Polling serves any thread and loop, and only a repeated request ever waits here.
        pause = 0.001
        while True:
            with self._mutex:
                if batch_id not in self._locked:
                    self._locked.add(batch_id)
                    return
            await anyio.sleep(pause)
            pause = min(2 * pause, 0.05)

    async def unlock(self, batch_id: str) -> None:
        with self._mutex:
            self._locked.discard(batch_id)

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
            if entries or paused_until is not None:
                self._keep(batch_id, entries, paused_until)
            for record in records:
                self._records.append(record)
                self._records_size += len(record)
            while self._records_size > self._max_size // 10 and len(self._records) > 1:
                self._records_size -= len(self._records.popleft())

    async def audit(self) -> list[dict[str, Any]]:
        with self._mutex:
            records = list(self._records)
        return [json.loads(record) for record in records]

    def _keep(self, batch_id: str, entries: Mapping[str, str], paused_until: float | None) -> None:
        kept = self._batches.get(batch_id)
        growth = sum(len(text) for text in entries.values())
        if kept is not None:
            growth -= sum(len(kept.entries.get(name, "")) for name in entries)
        # A batch that is already here must be able to record its end, so it is never refused.
        if not self._make_room(batch_id, kept is None, growth) and kept is None:
            raise MemoryError("the journal is full of batches that are paused or running")
        kept = self._batches.setdefault(batch_id, _Kept())
        self._batches.move_to_end(batch_id)
        kept.entries |= entries
        kept.size += growth
        self._size += growth
        if paused_until is not None:
            kept.paused_until = paused_until

    def _make_room(self, batch_id: str, new: bool, growth: int) -> bool:
        def fits() -> bool:
            few = len(self._batches) + new <= self._max_batches
            return few and self._size + growth <= self._max_size

        now = time.time()
        for _ in range(len(self._batches)):
            if fits():
                break
            oldest, kept = next(iter(self._batches.items()))
            if kept.paused_until > now or oldest in self._locked or oldest == batch_id:
                self._batches.move_to_end(oldest)
            else:
                self._size -= self._batches.pop(oldest).size
        return fits()
