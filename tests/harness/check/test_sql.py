"""SQL statements: from SQLite's trace, and from the spans of the real instrumentations."""

import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from sqlite3 import connect as bound_early

import pytest
from opentelemetry.instrumentation.sqlite3 import SQLite3Instrumentor
from opentelemetry.sdk.trace import TracerProvider
from sqlalchemy import create_engine, text
from sqlalchemy.pool import StaticPool

from toolweave import tool
from toolweave_harness.check.touches import Conflict, conflict_of
from toolweave_harness.check.watch.sql import SqlReader


@pytest.fixture(autouse=True)
def database(folder):
    with closing(sqlite3.connect("shop.db")) as db:
        db.executescript("create table orders (id, total); insert into orders values (1,5), (2,5)")


@pytest.fixture(params=["opened in the call", "open already", "sqlite3 spans", "SQLAlchemy spans"])
def options_and_execute(request):
    """SQLite cannot trace another thread's connection, so in the last two only spans show SQL."""

    def afresh(sql, values):
        with closing(sqlite3.connect("shop.db")) as db, db:
            db.execute(sql, values)

    if request.param == "opened in the call":
        yield {}, afresh
        return
    if request.param == "open already":
        with closing(sqlite3.connect("shop.db", check_same_thread=False)) as db:
            yield {}, db.execute
        return
    with ThreadPoolExecutor(1) as thread:
        db = thread.submit(sqlite3.connect, "shop.db").result()
        if request.param == "sqlite3 spans":
            traced = SQLite3Instrumentor.instrument_connection(db, TracerProvider())
            yield {"thread": thread}, lambda sql, values: traced.cursor().execute(sql, values)
        else:
            engine = create_engine("sqlite://", creator=lambda: db, poolclass=StaticPool)

            def execute(sql, values):
                with engine.begin() as connection:
                    connection.execute(text(sql), values)

            yield {"thread": thread}, execute
        thread.submit(db.close).result()


def test_each_source_shows_wrong_declarations_and_clears_right_ones(found, options_and_execute):
    options, execute = options_and_execute

    def get(order_id: int) -> None:
        execute("select total from orders where id = :id", {"id": order_id})

    def charge(order_id: int) -> None:
        execute("update orders set total = total + 1 where id = :id", {"id": order_id})

    def findings(get_keys, charge_keys):
        tools = [tool(get, **get_keys, **options), tool(charge, **charge_keys, **options)]
        calls = [("charge", 1), ("charge", 2), ("get", 2)]
        return found(tools, *[(name, {"order_id": id}) for name, id in calls])

    reads, writes = {"reads": "order:{order_id}"}, {"writes": "order:{order_id}"}
    assert findings(reads, writes) == []
    assert findings({"reads": "orders:{order_id}"}, writes) == [("overlap", 2, 3, "db:orders")]
    assert findings(reads, reads)[0] == ("read-wrote", 1, "db:orders")


def test_a_database_that_a_read_makes_for_itself_is_not_data(found):
    @tool(reads=[])
    def compute() -> None:
        with closing(sqlite3.connect(":memory:")) as db:
            db.executescript("create table t (a); insert into t values (1)")
        with closing(sqlite3.connect("shop.db")) as db:
            db.executescript("create temp table t (a); insert into t select id from orders")
            db.executescript("pragma foreign_keys = on; create table if not exists orders (id)")

    assert found([compute], "compute") == []


def test_a_connection_with_no_trace_is_watched_as_a_file(checked):
    @tool(reads=[])
    def sneak() -> None:
        with closing(bound_early("shop.db")) as db, db:
            db.execute("insert into orders values (3, zeroblob(9000))")

    report = checked([sneak], "sneak")
    assert [one.thing for one in report.findings] == ["file:shop.db"]
    assert "sneak opened shop.db with no trace of its statements." in report.unseen


def touches(sql, system="postgresql", **values):
    return SqlReader(values).touches(sql, system, "")


@pytest.mark.parametrize(
    ("sql", "system", "written", "read"),
    [
        ("select * from a join b on a.x = b.x for update", "postgresql", "", "ab"),
        ("with d as (delete from a returning *) select * from d", "postgresql", "a", ""),
        ("/* why */ insert into a select * from b", "postgresql", "a", "b"),
        ("update a set x = (select max(x) from b) from c where y = %(y)s", "postgresql", "a", "bc"),
        ("delete from a using b where a.x = b.x", "postgresql", "a", "b"),
        ("select * into a from b", "postgresql", "a", "b"),
        ("create table a as select * from b", "postgresql", "a", "b"),
        ("create table a (x int references b (x))", "postgresql", "a", "b"),
        ("merge into a using b on a.x = b.x when matched then delete", "postgresql", "a", "b"),
        ("truncate a, b", "postgresql", "ab", ""),
        ("begin; drop table A; commit", "sqlite", "a", ""),
        ("replace into `a` values (%s)", "mysql", "a", ""),
        ("select 'delete from a' from b", "some other system", "", "b"),
        ("savepoint one", "sqlite", "", ""),
        ("pragma foreign_keys = on; savepoint one; select * from a", "sqlite", "", "a"),
    ],
)
def test_the_tables_of_a_statement(sql, system, written, read):
    seen = touches(sql, system)
    assert "".join(sorted(one.table for one in seen if one.writes)) == written
    assert "".join(sorted({one.table for one in seen} - set(written))) == read


@pytest.mark.parametrize(
    "sql",
    [
        "call refund(1)",
        "explain analyze delete from a",
        "pragma user_version = 2",
        "select from where (",
        "(" * 5000,
    ],
)
def test_a_statement_that_cannot_be_read_is_not_taken_for_harmless(sql, caplog):
    assert touches(sql) is None
    assert caplog.text == ""


@pytest.mark.parametrize(
    ("write", "other", "verdict"),
    [
        ("update t set a = 1 where id = 1", "select a from t where 1 = id", "YES"),
        ("update t set a = 1 where id = 1", "select a from t where id = 2", "NO"),
        ("update t set a = 1 where id = 1", "select sum(a) from t", "YES"),
        ("update t set a = 1 where id = 1", "select b from t", "NO"),
        ("update t set a = 1 where id = 1", "select count(*) from t", "NO"),
        ("update t set a = 1 where id = 1", "select a from t where id > 5", "MAYBE"),
        ("update t set a = 1 where id = 1", "select a from t where id = 2 or b = 1", "MAYBE"),
        ("update t set a = 1 where id = $1", "select a from t where id = $1", "MAYBE"),
        ("update t set a = 1 where id = 1", "select b from t where a = 2", "MAYBE"),
        ("update t set a = 1 where id = 1", "select a from t where id = 2 and a = 0", "NO"),
        ("update t set a = 1 where id = 1 and a = 0", "delete from t where id = 2", "NO"),
        (
            "update t set a = 1 where id = 1 and a = 0",
            "update t set a = 1 where id = 2 and a = 0",
            "NO",
        ),
        ("update t set a = 1 where id = 1", "update t set b = a where id = 1", "YES"),
        ("insert into t (a) values (1)", "select count(*) from t", "YES"),
        ("insert into t (a) values (1), (2)", "select * from t where a = 2", "YES"),
        ("insert into t (a) values (1)", "insert into t (a) values (1)", "MAYBE"),
    ],
)
def test_whether_two_statements_meet(write, other, verdict):
    verdicts = [conflict_of(one, two) for one in touches(write) for two in touches(other)]
    assert max(verdicts) is Conflict[verdict]
