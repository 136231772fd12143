"""SQLite connections that the application's threads share: a check sees them and does no harm."""

import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from toolweave import tool

PROGRAM = """
import sqlite3, threading
from toolweave import Call, Orchestrator, tool
from toolweave_harness.check import check_sync

def connect():
    return sqlite3.connect("shop.db", check_same_thread=False)

def query(db):
    for number in range(200):
        db.execute(f"select ? -- {threading.get_ident()}", [number]).fetchall()
"""
BUSY_THROUGHOUT = """
def poll():
    db = connect()
    while not stop.is_set():
        query(db)

@tool(read_only=True)
def look() -> None: ...

stop = threading.Event()
threading.Thread(target=poll).start()
for _ in range(10):
    check_sync([look], [[Call("a", "look", {})]])
stop.set()
"""
SHARED_AFTERWARDS = """
opened = []

@tool(read_only=True)
def look() -> None:
    if not opened:
        opened.append(connect())
    query(opened[0])

check_sync([look], [[Call("a", "look", {})]])
for _ in range(10):
    results = Orchestrator([look]).run_sync([Call(f"c{n}", "look", {}) for n in range(8)])
    assert all(result.ok for result in results)
"""


def shared(name):
    return closing(sqlite3.connect(name, check_same_thread=False))


@pytest.mark.parametrize("use", [BUSY_THROUGHOUT, SHARED_AFTERWARDS], ids=["busy", "afterwards"])
def test_the_process_does_not_hang(use):
    """In a process of its own, because a hang that holds the GIL would stop pytest too."""
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM + use], capture_output=True, text=True, timeout=50
    )
    assert done.returncode == 0, done.stderr


def test_no_statement_is_run_on_a_connection_that_no_tool_uses(found):
    """Its thread may close it at any moment, as an idle journal's does."""

    @tool(read_only=True)
    def look() -> None: ...

    asked = []
    with shared("other.db") as db:
        db.set_authorizer(lambda *what: asked.append(what) or sqlite3.SQLITE_OK)
        assert found([look], "look") == []
    assert asked == []


@pytest.mark.parametrize("isolation_level", ["DEFERRED", None])
@pytest.mark.parametrize(("other", "kinds"), [("shop.db", ["overlap"]), ("stock.db", [])])
def test_open_connections_are_told_apart_by_their_files(found, isolation_level, other, kinds):
    with shared("shop.db") as first, shared(other) as second:
        for db in (first, second):
            db.execute("create table if not exists items (name)")
            db.isolation_level = isolation_level

        @tool(writes="shop")
        def add() -> None:
            with first:
                first.execute("insert into items values ('tea')")

        @tool(reads="stock")
        def count() -> int:
            return second.execute("select count(*) from items").fetchone()[0]

        assert [kind for kind, *_ in found([add, count], "add", "count")] == kinds
    with shared("shop.db") as db:
        assert db.execute("select * from items").fetchall() == [("tea",)]
