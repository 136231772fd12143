"""A check does no harm to the application's other threads, and sees connections that they share."""

import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from threading import Event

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
        db.executescript("select 1;" * 1000)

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


class OwnConnection(sqlite3.Connection):
    pass


def shared(name, **options):
    return closing(sqlite3.connect(name, check_same_thread=False, **options))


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
    with shared("shop.db") as first, shared(other, factory=OwnConnection) as second:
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


def test_a_thread_may_be_halfway_through_making_a_tuple(found):
    """Python can grow the tuple only while nothing else refers to it."""

    @tool(read_only=True)
    def look() -> None: ...

    def make_tuples():
        while not stop.is_set():
            tuple(number for number in range(300))

    stop = Event()
    with ThreadPoolExecutor(1) as thread:
        making = thread.submit(make_tuples)
        try:
            for _ in range(5):
                assert found([look], "look") == []
        finally:
            stop.set()
    assert making.exception() is None
