import contextlib
import functools
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated

import anyio
import fastapi
import httpx
import pytest
import sqlalchemy
from pydantic import BaseModel
from sqlalchemy import orm

from support.batches import calls, codes, starts
from support.virtual_time import virtual
from toolweave import Context, Depends, Orchestrator, ToolError, tool

WRITE = {"writes": "k", "confirm": False}


def factories(log):
    """One of each kind. They all give "db", and those that can log how the tool ended."""

    def generator():
        try:
            yield "db"
            log.append("commit")
        except ValueError:
            log.append("rollback")  # and the exception is swallowed

    async def async_generator():
        with contextlib.contextmanager(generator)() as db:
            yield db

    class Manager:
        def __enter__(self):
            return "db"

        def __exit__(self, kind, *_):
            log.append("rollback" if kind else "commit")
            return True

    class AsyncManager:
        async def __aenter__(self):
            return "db"

        async def __aexit__(self, kind, *_):
            return Manager().__exit__(kind)

    return {
        "generator": generator,
        "async generator": async_generator,
        "contextmanager": contextlib.contextmanager(generator),
        "asynccontextmanager": contextlib.asynccontextmanager(async_generator),
        "class": Manager,
        "async class": AsyncManager,
        "lambda": lambda: Manager(),
    }


@pytest.mark.parametrize("kind", factories([]))
@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_teardown_sees_the_exception_and_cannot_swallow_it(kind, is_async, backend):
    log = []
    Db = Annotated[str, Depends(factories(log)[kind])]

    def put(fail: bool, db: Db):
        if fail:
            raise ValueError("no")
        return db

    async def put_async(fail: bool, db: Db):
        return put(fail, db)

    made = tool(put_async if is_async else put, name="put", **WRITE)
    batch = calls(("put", {"fail": False}), ("put", {"fail": True}))
    done, failed = anyio.run(Orchestrator([made]).run, batch, backend=backend)
    assert (done.value, failed.error.message) == ("db", "ValueError: no")
    assert log == ["commit", "rollback"]
    assert list(made.schema["properties"]) == ["fail"]


@virtual
async def test_claims_are_held_until_teardown_ends_even_after_a_timeout():
    async def session():
        try:
            yield
        finally:
            await anyio.sleep(2)

    @tool(reads="k", timeout=1, retries=0)
    async def get(db: Annotated[None, Depends(session)]):
        await anyio.sleep(10)

    @tool(**WRITE)
    async def put(): ...

    assert starts(await Orchestrator([put, get]).run(calls("get", "put"))) == [0, 3]


@virtual
async def test_a_timeout_does_not_tear_a_commit():
    async def session():
        yield
        await anyio.sleep(2)

    @tool(timeout=1, **WRITE)
    async def put(db: Annotated[None, Depends(session)]):
        return "stored"

    (result,) = await Orchestrator([put]).run(calls("put"))
    assert (result.value, result.ended) == ("stored", 2)


@virtual
async def test_each_attempt_has_its_own_and_factories_share_theirs():
    made = []

    async def connection(context: Context[dict]):
        made.append((context.deps["name"], context.attempt))
        return context.attempt

    def repository(number: Annotated[int, Depends(connection)]):
        return number

    @tool(reads=[])
    async def get(a: Annotated[int, Depends(connection)], b: int = Depends(repository)):
        if a == 1:
            raise ToolError("busy", retryable=True)
        return [a, b]

    (result,) = await Orchestrator([get]).run(calls("get"), deps={"name": "shop"})
    assert (result.value, made) == ([2, 2], [("shop", 1), ("shop", 2)])


def test_sqlalchemy_sessions_under_parallel_writes(tmp_path):
    class Base(orm.DeclarativeBase): ...

    class Order(Base):
        __tablename__ = "orders"
        id: orm.Mapped[int] = orm.mapped_column(primary_key=True)

    engine = sqlalchemy.create_engine(f"sqlite:///{tmp_path}/db", connect_args={"timeout": 60})
    Base.metadata.create_all(engine)
    all_began = threading.Barrier(8, timeout=60)

    @tool(writes="order:{id}", confirm=False)
    def add(id: int, db: Annotated[orm.Session, Depends(lambda context: context.deps.begin())]):
        db.add(Order(id=id % 100))
        if id < 100:
            all_began.wait()

    orchestrator, sessions = Orchestrator([add]), orm.sessionmaker(engine)
    batch = calls(*(("add", {"id": id}) for id in range(8)))
    assert codes(orchestrator.run_sync(batch, deps=sessions)) == ["ok"] * 8
    (repeated,) = orchestrator.run_sync(calls(("add", {"id": 100})), deps=sessions)
    assert repeated.error.message.startswith("IntegrityError")  # raised by the commit
    with sessions() as db:
        assert db.query(Order).count() == 8
    engine.dispose()


@pytest.mark.parametrize("pinned", [False, True])
def test_a_sync_factory_runs_in_the_tools_thread_beside_an_async_one(pinned):
    def connect():
        with contextlib.closing(sqlite3.connect(":memory:")) as db:
            yield db

    async def loop_thread():
        return threading.get_ident()

    def get(db: Annotated[object, Depends(connect)], loop: Annotated[int, Depends(loop_thread)]):
        assert loop != threading.get_ident()
        return db.execute("select ?", [threading.current_thread().name.startswith("pinned")])

    with ThreadPoolExecutor(1, "pinned") as thread:
        made = tool(get, reads=[], thread=thread if pinned else None)
        assert Orchestrator([made]).run_sync(calls("get"))[0].value == [(pinned,)]


def test_a_cancelled_thread_keeps_its_async_dependency_until_it_ends():
    log, began, release = [], threading.Event(), threading.Event()

    async def session():
        yield
        log.append("closed")

    @tool(**WRITE)
    def put(db: Annotated[None, Depends(session)]):
        began.set()
        release.wait(60)
        log.append("ended")

    async def main():
        async with Orchestrator([put]).open() as batch:
            batch.submit(calls("put")[0])
            await anyio.to_thread.run_sync(began.wait)
            batch.cancel(1)
            await anyio.sleep(0.05)
            release.set()

    anyio.run(main)
    assert log == ["ended", "closed"]


def test_a_client_that_a_function_lends_stays_open():
    def shared(context: Context):
        return context.deps

    @tool(reads=[])
    def get(client: Annotated[httpx.Client, Depends(shared)]): ...

    with httpx.Client() as client:
        assert codes(Orchestrator([get]).run_sync(calls("get"), deps=client)) == ["ok"]
        assert not client.is_closed


def test_methods_wrappers_and_raw_schemas():
    log = []
    Db = Annotated[str, Depends(factories(log)["generator"])]

    class Shop:
        @tool(reads=[])
        def method(self, db: Db):
            return db

    async def inner(db: Db):
        return [*log, db][-1]

    def raw(db: Db, **arguments):
        return db

    wrapped = functools.wraps(inner)(lambda **arguments: inner(**arguments))
    assert Orchestrator([tool(wrapped, reads=[])]).run_sync(calls("inner"))[0].value == "db"
    assert log == ["commit"]
    orchestrator = Orchestrator([Shop().method, tool(raw, schema={}, reads=[])])
    results = orchestrator.run_sync(calls("method", "raw", ("raw", {"db": "forged"})))
    assert [result.value for result in results] == ["db", "db", None]


class User(BaseModel):
    name: str = "ann"


def current_user():
    yield User()


@pytest.mark.parametrize(
    "marker", [fastapi.Depends(current_user), fastapi.Security(current_user), fastapi.Depends()]
)
def test_fastapis_depends_is_never_filled_by_the_model(marker):
    def annotated(user: Annotated[User, marker]):
        return user.name

    def default(user: User = marker):
        return user.name

    for fn in (annotated, default):
        batch = calls("me", ("me", {"user": {"name": "root"}}))
        plain, forged = Orchestrator([tool(fn, name="me", reads=[])]).run_sync(batch)
        assert (plain.value, forged.error.code) == ("ann", "invalid_arguments")


def from_header(token: Annotated[str, fastapi.Header()] = ""): ...
def from_request(request: fastapi.Request): ...


class Body(BaseModel):
    user: Annotated[User, fastapi.Depends(current_user)]


@pytest.mark.parametrize(
    ("hint", "words"),
    [
        (Annotated[str, fastapi.Depends(from_header)], "'token', which nothing fills"),
        (Annotated[str, Depends(from_request)], "'request', which nothing fills"),
        (Body, "only a parameter can"),
    ],
)
def test_what_cannot_be_filled_is_refused_at_registration(hint, words):
    def get(x: hint): ...

    with pytest.raises(TypeError, match=words):
        tool(get)
