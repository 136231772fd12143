"""A journal in memory, bounded in size."""

import math
import threading
import time
from collections import OrderedDict, deque
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from hashlib import sha256
from typing import cast

from .._loop.forks import reset_after_fork
from .._loop.waiting import poll
from .audit import Record, read_record, time_of, with_prompts
from .protocol import Journal


@dataclass(slots=True)
class _Kept:
    entries: dict[str, str] = field(default_factory=dict)
    size: int = 0
    saved: float = 0.0
    paused_until: float = 0.0


class _BloomFilter:
    """A set of ids in 16 MB. It errs only by holding one too many.

    That happens to one new id in a billion after a million have been added, and to one in 400
    after ten million.
    """

    def __init__(self) -> None:
        self._bytes = bytearray(1 << 24)

    def add(self, id: str) -> None:
        for index, bit in _bits(id):
            self._bytes[index] |= bit

    def __contains__(self, id: str) -> bool:
        return all(self._bytes[index] & bit for index, bit in _bits(id))


def _bits(id: str) -> list[tuple[int, int]]:
    digest = sha256(id.encode()).digest()
    return [(int.from_bytes(digest[n : n + 3]), 1 << digest[n + 3] % 8) for n in range(0, 32, 4)]


class _ProcessState:
    """What a forked child must not take over from its parent, whose runs it does not have.

    Attributes:
        mutex: Guards all of a journal's state.
        locked: The ids of the batches that are locked.
    """

    def __init__(self) -> None:
        self.after_fork()
        reset_after_fork(self)

    def after_fork(self) -> None:
        self.mutex = threading.Lock()
        self.locked: set[str] = set()


class MemoryJournal(Journal):
    """A journal in this process's memory. It forgets the oldest finished batches and records first.

    The key of a batch that it has forgotten is refused from then on, never run again. A paused
    batch is kept until its requests expire. If paused batches fill the journal, the next pause is
    refused, and its calls are told so.

    Forgotten keys are remembered in a filter of 16 MB. It wrongly refuses one new key in a billion
    after a million have been forgotten, and one in 400 after ten million. While paused and running
    batches fill the journal, a new key raises `MemoryError`.

    Args:
        max_batches: How many keyed or paused batches to keep.
        max_size: How many characters of batches to keep. Audit records get a tenth as many.
    """

    durable = False

    def __init__(self, *, max_batches: int = 10_000, max_size: int = 100_000_000) -> None:
        if max_batches < 1 or max_size < 1:
            raise ValueError("max_batches and max_size must be 1 or more")
        self._max_batches, self._max_size = max_batches, max_size
        self._process = _ProcessState()
        self._batches: dict[str, _Kept] = {}
        self._size = 0
        # Those that are neither paused nor running, oldest first, and their size.
        self._spare: OrderedDict[str, None] = OrderedDict()
        self._spare_size = 0
        self._next_expiry = math.inf
        self._records: deque[str] = deque()
        self._records_room = max_size // 10
        self._forgotten: _BloomFilter | None = None

    async def lock(self, batch_id: str) -> None:
        def take() -> bool:
            with self._process.mutex:
                free = batch_id not in self._process.locked
                self._process.locked.add(batch_id)
                self._pin(batch_id)
                return free

        await poll(take)

    async def unlock(self, batch_id: str) -> None:
        with self._process.mutex:
            self._process.locked.discard(batch_id)
            self._unpin(batch_id)

    async def load(self, batch_id: str) -> dict[str, str]:
        with self._process.mutex:
            if batch_id in self._batches:
                return dict(self._batches[batch_id].entries)
            if self._forgotten is not None and batch_id in self._forgotten:
                raise LookupError(
                    "this batch has run before, but the journal has forgotten its results to make "
                    "room; use a larger MemoryJournal, or a SQLiteJournal"
                )
            return {}

    async def save(
        self,
        batch_id: str,
        entries: Mapping[str, str],
        records: Sequence[str] = (),
        paused_until: float | None = None,
    ) -> None:
        with self._process.mutex:
            if entries or (paused_until is not None and batch_id in self._batches):
                self._keep(batch_id, entries, paused_until)
        for record in records:
            self._add_record(record)

    def _add_record(self, record: str) -> None:
        with self._process.mutex:
            records = self._records
            records.append(record)
            room = self._records_room - len(record)
            while room < 0 and len(records) > 1:
                room += len(records.popleft())
            self._records_room = room

    def records(self, since: float = 0.0, until: float = math.inf) -> AsyncIterator[Record]:
        return with_prompts(self._read, since, until)

    async def paused(self) -> Sequence[str]:
        with self._process.mutex:
            now = time.time()
            return [id for id, kept in self._batches.items() if kept.paused_until > now]

    async def _read(self, since: float, until: float) -> AsyncIterator[Record]:
        with self._process.mutex:
            texts = list(self._records)
        for record in map(read_record, texts):
            if since <= record["time"] < until:
                yield record

    async def prune(self, before: float) -> tuple[int, int]:
        with self._process.mutex:
            self._expire()
            old = [id for id in self._spare if self._batches[id].saved < before]
            for id in old:
                self._drop(id)
            texts = self._records
            self._records = deque(text for text in texts if time_of(text) >= before)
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
            oldest = next(iter(self._spare))
            self._drop(oldest)
            self._forgotten = self._forgotten or _BloomFilter()
            self._forgotten.add(oldest)
        self._unpin(batch_id)

    def _pin(self, batch_id: str) -> None:
        if batch_id in self._spare:
            del self._spare[batch_id]
            self._spare_size -= self._batches[batch_id].size

    def _unpin(self, batch_id: str) -> None:
        kept = self._batches.get(batch_id)
        if kept is None or batch_id in self._process.locked or batch_id in self._spare:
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


def record_taker(journal: Journal) -> Callable[[str], None] | None:
    """A function that stores an audit record at once, if the journal is in memory.

    There is none if the application has replaced `save`, which must then see every record.
    """
    if getattr(journal.save, "__func__", None) is not MemoryJournal.save:
        return None
    return cast(MemoryJournal, journal)._add_record
