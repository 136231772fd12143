"""SQLite's own trace of its statements.

OpenTelemetry's instrumentation of sqlite3 makes no span for `connection.execute`, which is how most
programs use it. The trace has every statement, with its bound values.
"""

import sqlite3
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any
from unittest.mock import patch

Trace = Callable[[str], None]


@contextmanager
def tracing(
    existing: Iterable[sqlite3.Connection], trace_for: Callable[[str], Trace], notes: list[str]
) -> Iterator[None]:
    """Trace the connections that are open, and those that are opened in the block.

    Args:
        existing: The open ones.
        trace_for: Given a database's file, or "" for one in memory, gives its callback.
        notes: Gets a line if a connection cannot be traced.
    """
    traced: list[sqlite3.Connection] = []

    def attach(connection: sqlite3.Connection) -> None:
        # A plain cursor, which neither a span nor the application's row factory applies to.
        cursor = sqlite3.Cursor(getattr(connection, "__wrapped__", connection))
        file = cursor.execute("pragma database_list").fetchall()[0][2]
        connection.set_trace_callback(trace_for(file.decode() if type(file) is bytes else file))

    def connect(*arguments: Any, **options: Any) -> Any:
        connection = original(*arguments, **options)
        with suppress(sqlite3.Error):  # the tool is to meet a broken database itself
            attach(connection)
        return connection

    for connection in existing:
        try:
            attach(connection)
            traced.append(connection)
        except sqlite3.Error as error:
            if "thread" in str(error):
                notes.append(
                    "An open SQLite connection belongs to another thread. Its statements are seen"
                    " only if it is instrumented."
                )
    original = sqlite3.connect
    with ExitStack() as stack:
        for module in (sqlite3, sqlite3.dbapi2):
            stack.enter_context(patch.object(module, "connect", connect))
        try:
            yield
        finally:
            for connection in traced:
                with suppress(sqlite3.Error):
                    connection.set_trace_callback(None)
