"""SQLite's own trace of its statements.

OpenTelemetry's instrumentation of sqlite3 makes no span for `connection.execute`, which is how most
programs use it. The trace has every statement, with its bound values.

The connections are the application's, and its other threads may be using them. So:

- We run a statement on a connection only from the thread that is using it. Any other thread could
  find it closed halfway through, which can crash the process.
- No trace outlasts the check. SQLite calls a trace with the connection's mutex held, and the trace
  waits for the GIL. A thread that has the GIL and touches the connection then waits for the mutex,
  and the whole process hangs.
- For the same reason, a connection that is busy when the check ends removes its trace by itself.
"""

import os
import sqlite3
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch
from weakref import ref

_ASK_FOR_FILE = "pragma database_list"
_GRACE = 0.02
"""Seconds that a check's end leaves for threads that are on their way into a trace."""


@dataclass
class _Trace:
    """One connection's trace callback.

    Attributes:
        connection: The one that it traces.
        on_statement: Takes the file and the statement.
        file: The database's file, "" for one in memory, or None until the first statement.
        ended: The check is over.
        removed: SQLite will not call it again.
    """

    connection: sqlite3.Connection
    on_statement: Callable[[str, str], None]
    file: str | None = None
    ended: bool = False
    removed: bool = False

    def __call__(self, text: str) -> None:
        if self.ended:
            self.remove()
        elif not text.endswith(_ASK_FOR_FILE):
            if self.file is None:
                self.file = ""
                with suppress(sqlite3.Error):
                    self.file = _file_of(self.connection)
            self.on_statement(self.file, text)

    def remove(self) -> None:
        if not self.removed:
            self.removed = True
            with suppress(sqlite3.Error):  # it is closed, or only its own thread may use it
                self.connection.set_trace_callback(None)


@contextmanager
def tracing(
    existing: Iterable[sqlite3.Connection],
    on_connect: Callable[[str], None],
    on_statement: Callable[[str, str], None],
    notes: list[str],
) -> Iterator[None]:
    """Trace the connections that are open, and those that are opened in the block.

    Args:
        existing: The open ones.
        on_connect: Takes the file of each that is opened, or "" for a database in memory.
        on_statement: Takes such a file, and a statement that is about to run on it.
        notes: Gets a line if a connection cannot be traced.
    """
    # Weakly, or a connection that a tool drops without closing could never be collected.
    traces: list[ref[_Trace]] = []

    def attach(trace: _Trace) -> None:
        trace.connection.set_trace_callback(trace)
        traces.append(ref(trace))

    def connect(*arguments: Any, **options: Any) -> Any:
        opened = original(*arguments, **options)
        connection = getattr(opened, "__wrapped__", opened)  # an instrumentation's proxy
        with suppress(sqlite3.Error):  # the tool is to meet a broken database itself
            file = _file_of(connection)
            attach(_Trace(connection, on_statement, file))
            on_connect(file)
        return opened

    original = sqlite3.connect
    with ExitStack() as stack:
        stack.callback(lambda: _remove_all([trace for weak in traces if (trace := weak())]))
        for connection in existing:
            try:
                attach(_Trace(connection, on_statement))
            except sqlite3.Error as error:
                if "thread" in str(error):
                    notes.append(
                        "An open SQLite connection belongs to another thread. Its statements are"
                        " seen only if it is instrumented."
                    )
        for module in (sqlite3, sqlite3.dbapi2):
            stack.enter_context(patch.object(module, "connect", connect))
        yield


def _remove_all(traces: list[_Trace]) -> None:
    for trace in traces:
        trace.ended = True
    if traces:
        time.sleep(_GRACE)
    for trace in traces:
        trace.remove()


def _file_of(connection: sqlite3.Connection) -> str:
    # A plain cursor, which the application's row factory does not apply to.
    file = sqlite3.Cursor(connection).execute(_ASK_FOR_FILE).fetchall()[0][2]
    return os.path.realpath(os.fsdecode(file)) if file else ""
