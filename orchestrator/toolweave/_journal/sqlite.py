"""A journal in one SQLite file.

One thread does all of a journal's I/O, in the order asked. Saves that arrive together share a
transaction, so many batches share one flush to disk.
"""

import atexit
import math
import os
import sqlite3
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from itertools import chain, groupby
from typing import Any, NamedTuple, TypeVar, cast
from weakref import WeakSet

from .._loop.io_thread import IOThread, Task
from .._loop.waiting import poll, result_of
from . import file_locks
from .audit import Record, read_record, time_of, with_prompts
from .protocol import Journal

T = TypeVar("T")

_APPLICATION_ID = int.from_bytes(b"twjl")
_VERSION = 1
_SCHEMA = (
    "CREATE TABLE batches (id TEXT PRIMARY KEY, saved REAL NOT NULL, paused_until REAL NOT NULL)"
    " WITHOUT ROWID",
    "CREATE TABLE entries (batch TEXT NOT NULL, name TEXT NOT NULL, text TEXT NOT NULL,"
    " PRIMARY KEY (batch, name))",
    "CREATE TABLE audit (id INTEGER PRIMARY KEY, time REAL NOT NULL, record TEXT NOT NULL)",
    f"PRAGMA application_id = {_APPLICATION_ID}",
    f"PRAGMA user_version = {_VERSION}",
)
_PAGE = 500
"""Rows read or pruned at a time, so that saves never wait long behind either."""
_ROWS = 256
"""Rows in one statement. Older builds of SQLite take at most 999 values."""
_IDLE = 10.0
"""Seconds without work after which the thread ends."""


class _Save(NamedTuple):
    batch_id: str
    entries: Mapping[str, str]
    records: Sequence[str]
    paused_until: float | None


class SQLiteJournal(Journal):
    """A durable journal that the processes of one machine can share.

    The file uses write-ahead logging and flushes each commit. Its format is 1, as `PRAGMA
    user_version` says, and it has these tables:

    - `batches` has `id`, `saved` and `paused_until`.
    - `entries` has `batch`, `name` and `text`, which is JSON. The names are `batch` (the version,
      the caller and a fingerprint of the calls) and `pause` (the calls, options, prompt and
      attachment); for call 3, `intent:3`, `result:3`, `value:3` (if long), `request:3`,
      `decision:3`, `call:3` and `nested:3`, with `3.0` for its first item; `driver:NAME` for a
      script; and `erasure`, which replaces those with secrets when the batch expires. An empty
      entry has been withdrawn.
    - `audit` has `id`, `time` and `record`, which is JSON. A long prompt stands only in its batch's
      first record, whose time the others hold as `prompt_time`.

    Args:
        path: On a local disk. A new file can be read by its owner only.
        timeout: Seconds to wait for another process's transaction before a save fails.

    Raises:
        ValueError: The file is not a journal, or is in a newer format.
        OSError: It cannot be created.
    """

    durable = True
    _connection: sqlite3.Connection | None
    _in_use: threading.RLock

    def __init__(self, path: str | os.PathLike[str], *, timeout: float = 30.0) -> None:
        if os.name != "posix":
            raise NotImplementedError("SQLiteJournal needs POSIX file locks; use RedisJournal")
        if os.fspath(path) in ("", ":memory:"):
            raise ValueError("SQLiteJournal needs a file; MemoryJournal keeps batches in memory")
        self.path = os.path.realpath(os.path.expanduser(path))
        self._locks = self.path + "-locks"
        self._timeout = timeout
        self._reset()
        # SQLite gives its side files the mode of this one.
        with suppress(FileExistsError):
            os.close(os.open(self.path, os.O_CREAT | os.O_EXCL, 0o600))
        try:
            self._connect().close()
        except sqlite3.DatabaseError as error:
            raise ValueError(f"{self.path} cannot be opened as a journal: {error}") from error
        with _registry:
            _journals.add(self)

    async def lock(self, batch_id: str) -> None:
        await poll(lambda: file_locks.take(self._locks, batch_id))

    async def unlock(self, batch_id: str) -> None:
        # In the thread, behind any save whose caller was cancelled and is no longer waiting.
        await self._do(lambda: file_locks.give_back(self._locks, batch_id))

    async def load(self, batch_id: str) -> dict[str, str]:
        query = "SELECT name, text FROM entries WHERE batch = ?"
        return dict(await self._do(lambda: self._db.execute(query, [batch_id]).fetchall()))

    async def save(
        self,
        batch_id: str,
        entries: Mapping[str, str],
        records: Sequence[str] = (),
        paused_until: float | None = None,
    ) -> None:
        save = _Save(batch_id, dict(entries), tuple(records), paused_until)
        await result_of(self._io.submit(save))

    def records(self, since: float = 0.0, until: float = math.inf) -> AsyncIterator[Record]:
        return with_prompts(self._read, since, until)

    async def paused(self) -> Sequence[str]:
        query = "SELECT id FROM batches WHERE paused_until > ? ORDER BY saved"
        rows = await self._do(lambda: self._db.execute(query, [time.time()]).fetchall())
        return [id for (id,) in rows]

    async def expired(self, holding: str) -> Sequence[str]:
        query = (
            "SELECT id FROM batches CROSS JOIN entries ON batch = id AND name = ?"
            " WHERE paused_until > 0 AND paused_until <= ? AND text != ''"
        )
        rows = await self._do(lambda: self._db.execute(query, [holding, time.time()]).fetchall())
        return [id for (id,) in rows]

    async def _read(self, since: float, until: float) -> AsyncIterator[Record]:
        query = (
            "SELECT id, record FROM audit WHERE id > ? AND time >= ? AND time < ?"
            f" ORDER BY id LIMIT {_PAGE}"
        )
        where = [0, since, until]
        while rows := await self._do(lambda: self._db.execute(query, where).fetchall()):
            where[0] = rows[-1][0]
            for _, text in rows:
                yield read_record(text)

    async def prune(self, before: float) -> tuple[int, int]:
        batches = records = 0
        last: str | None = ""

        def some_batches() -> None:
            nonlocal batches, last
            with self._transaction() as db:
                ids = db.execute(
                    "SELECT id FROM batches WHERE id > ? AND saved < ? AND paused_until <= ?"
                    f" ORDER BY id LIMIT {_PAGE}",
                    [last, before, time.time()],
                ).fetchall()
                free = [row for row in ids if file_locks.take(self._locks, row[0])]
                try:
                    db.executemany("DELETE FROM entries WHERE batch = ?", free)
                    db.executemany("DELETE FROM batches WHERE id = ?", free)
                    db.commit()  # before a run can take the lock and load what is about to go
                finally:
                    for (id,) in free:
                        file_locks.give_back(self._locks, id)
            batches, last = batches + len(free), ids[-1][0] if ids else None

        def some_records() -> int:
            old = f"SELECT id FROM audit WHERE time < ? LIMIT {_PAGE}"
            return self._db.execute(f"DELETE FROM audit WHERE id IN ({old})", [before]).rowcount

        while last is not None:
            await self._do(some_batches)
        while count := await self._do(some_records):
            records += count
        return batches, records

    def close(self) -> None:
        """Close the file, as happens anyway when idle and at exit. The next use opens it again."""
        with self._in_use:
            if self._connection is not None:
                self._connection.close()
                self._connection = None

    def _reset(self) -> None:
        self._connection = None
        self._in_use = threading.RLock()
        self._io = IOThread(self._serve, self._rest, _IDLE)

    def _connect(self) -> sqlite3.Connection:
        db = sqlite3.connect(
            self.path, timeout=self._timeout, isolation_level=None, check_same_thread=False
        )
        try:
            db.execute("PRAGMA synchronous = FULL")  # an intent must outlast a power cut
            db.execute("PRAGMA secure_delete = ON")
            if self._is_new(db):
                # Changing the mode fails at once if another process is at it, whatever the timeout.
                while not file_locks.take(self._locks, ""):
                    time.sleep(0.005)
                try:
                    if self._is_new(db):
                        db.execute("PRAGMA journal_mode = WAL")
                        db.executescript(f"BEGIN IMMEDIATE; {'; '.join(_SCHEMA)}; COMMIT")
                finally:
                    file_locks.give_back(self._locks, "")
        except BaseException:
            db.close()
            raise
        return db

    def _is_new(self, db: sqlite3.Connection) -> bool:
        with closing(db.cursor()) as cursor:
            application, version, tables = cursor.execute(
                "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master)"
                " FROM pragma_application_id, pragma_user_version"
            ).fetchone()
        if not application and not tables:
            return True
        if application != _APPLICATION_ID:
            raise ValueError(f"{self.path} is a database of something else, not a journal")
        if version != _VERSION:
            raise ValueError(f"{self.path} is a journal in format {version}; upgrade toolweave")
        return False

    @property
    def _db(self) -> sqlite3.Connection:
        if self._connection is None:
            # A new, empty file in its place would let every key run again.
            os.stat(self.path)
            self._connection = self._connect()
        return self._connection

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        with self._db as db:
            db.execute("BEGIN IMMEDIATE")
            yield db

    async def _do(self, work: Callable[[], T]) -> T:
        return cast(T, await result_of(self._io.submit(work)))

    def _rest(self) -> bool:
        self.close()
        return True

    def _serve(self, tasks: list[Task[Any]]) -> None:
        """A task is a `_Save` or a function."""
        with self._in_use:
            for are_saves, group in groupby(tasks, lambda task: isinstance(task[0], _Save)):
                if are_saves:
                    self._commit(list(group))
                    continue
                for work, future in group:
                    try:
                        future.set_result(work())
                    except Exception as error:
                        future.set_exception(error)

    def _commit(self, saves: list[Task[_Save]]) -> None:
        began = False
        try:
            with self._transaction() as db:
                began = True
                _write(db, [save for save, _ in saves])
        except Exception as error:
            for save, future in saves:
                if began and len(saves) > 1:  # one save's fault is not to fail the others
                    self._commit([(save, future)])
                else:
                    future.set_exception(error)
        else:
            if any(save.paused_until == 0 and "pause" in save.entries for save, _ in saves):
                with suppress(sqlite3.Error):  # erased secrets are still in the write-ahead log
                    self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
            for _, future in saves:
                future.set_result(None)


def _write(db: sqlite3.Connection, saves: Sequence[_Save]) -> None:
    now = time.time()
    statements: dict[str, list[tuple[Any, ...]]] = {
        "INSERT INTO batches VALUES {} ON CONFLICT (id) DO UPDATE SET saved = excluded.saved": [
            (save.batch_id, now, 0) for save in saves if save.entries
        ],
        "INSERT OR REPLACE INTO batches VALUES {}": [
            (save.batch_id, now, save.paused_until)
            for save in saves
            if save.paused_until is not None
        ],
        "INSERT OR REPLACE INTO entries VALUES {}": [
            (save.batch_id, *entry) for save in saves for entry in save.entries.items()
        ],
        "INSERT INTO audit (time, record) VALUES {}": [
            (time_of(record), record) for save in saves for record in save.records
        ],
    }
    # Not `executemany`: it gives up the GIL for each row, and a busy loop is slow to hand it back.
    for statement, rows in statements.items():
        for start in range(0, len(rows), _ROWS):
            some = rows[start : start + _ROWS]
            marks = f"({','.join('?' * len(some[0]))})"
            db.execute(statement.format(",".join([marks] * len(some))), list(chain(*some)))


_registry = threading.RLock()
_journals: WeakSet[SQLiteJournal] = WeakSet()


@atexit.register
def _close_all() -> None:
    with _registry:
        for journal in _journals:
            journal.close()


def _before_fork() -> None:
    """A child that inherits an open SQLite file believes that it holds its parent's locks."""
    _registry.acquire()
    for journal in _journals:
        journal._in_use.acquire()
        journal.close()


def _after_fork() -> None:
    for journal in _journals:
        journal._in_use.release()
    _registry.release()


def _in_child() -> None:
    global _registry
    _registry = threading.RLock()
    for journal in _journals:
        journal._reset()


if os.name == "posix":
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
