import contextvars
import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.batches import calls, codes
from toolweave import Orchestrator, tool
from toolweave._execution import run as _executor
from toolweave._scheduling import gate as _gate

NO = {"confirm": False}
BOTH = pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])


@pytest.mark.anyio
@BOTH
async def test_two_hundred_sync_calls_run_at_once():
    barrier = threading.Barrier(200)
    meet = tool(lambda: barrier.wait(60), name="meet", reads=[])
    assert codes(await Orchestrator([meet]).run(calls(*["meet"] * 200))) == ["ok"] * 200


@pytest.mark.anyio
@BOTH
async def test_each_call_sees_the_hosts_context_and_keeps_its_changes():
    variable = contextvars.ContextVar("variable")
    variable.set("host")

    def swap():
        seen = variable.get()
        variable.set("tool")
        return seen

    async def swap_async():
        return swap()

    with ThreadPoolExecutor(1) as thread:
        tools = [
            tool(swap, **NO),
            tool(swap_async, **NO),
            tool(swap, name="pinned", thread=thread, **NO),
        ]
        results = await Orchestrator(tools).run(calls(*["swap_async", "swap", "pinned"] * 2))
    assert {result.value for result in results} == {variable.get()} == {"host"}


def test_a_pinned_tool_keeps_to_its_thread_even_in_a_nested_batch():
    with ThreadPoolExecutor(1) as thread:
        db = thread.submit(sqlite3.connect, ":memory:").result()

        @tool(reads=[], thread=thread)
        def query(n: int):
            return db.execute("select ?", [n]).fetchone()[0]

        @tool(reads=[], thread=thread)
        def nested():
            return orchestrator.run_sync(calls(("query", {"n": 7})))[0].value

        orchestrator = Orchestrator([query, nested], threads=1, concurrency=1)
        results = orchestrator.run_sync(calls("nested", *(("query", {"n": n}) for n in range(5))))
        thread.submit(db.close)
    assert [result.value for result in results] == [7, 0, 1, 2, 3, 4]


def test_a_sync_tool_can_run_a_batch_with_every_thread_taken():
    @tool(writes="k:k", **NO)
    def down(depth: int):
        return depth and 1 + orchestrator.run_sync(calls(("down", {"depth": depth - 1})))[0].value

    orchestrator = Orchestrator([down], threads=1)
    assert orchestrator.run_sync(calls(("down", {"depth": 4})))[0].value == 4


def test_claims_hold_among_the_threads_of_a_host():
    counter = [0]

    @tool(writes="counter", **NO)
    def add():
        seen = counter[0]
        time.sleep(0.0002)
        counter[0] = seen + 1

    orchestrator = Orchestrator([add])
    with ThreadPoolExecutor(8) as hosts:
        list(hosts.map(orchestrator.run_sync, [calls("add", "add")] * 100))
    assert counter == [200]


@pytest.fixture
def stuck(monkeypatch):
    for module in (_gate, _executor):
        monkeypatch.setattr(module, "STOP_GRACE", 0.2)
    release, entered = threading.Event(), []

    def hang():
        entered.append(True)
        release.wait(60)

    async def other():
        return release.is_set()

    tools = [
        tool(hang, name="hang_write", writes="k:k", timeout=0.3, **NO),
        tool(hang, name="hang_read", reads="k:k", timeout=0.3),
        tool(other, name="read", reads="k:k"),
        tool(other, name="write", writes="k:k", **NO),
        tool(other, name="free", reads=[]),
    ]
    yield tools, release, entered
    release.set()


def test_a_thread_that_cannot_be_stopped_keeps_its_claims_until_it_ends(stuck, monkeypatch):
    tools, release, _ = stuck
    orchestrator = Orchestrator(tools)
    results = orchestrator.run_sync(calls("hang_write", "write", "read", "free"))
    assert codes(results) == ["outcome_unknown", "skipped", "resource_busy", "ok"]
    assert codes(orchestrator.run_sync(calls("write"))) == ["resource_busy"]
    monkeypatch.setattr(_gate, "STOP_GRACE", 60)
    threading.Timer(0.05, release.set).start()
    assert orchestrator.run_sync(calls("write"))[0].value is True


def test_it_keeps_its_slot_and_is_not_retried_while_it_runs(stuck):
    tools, _, entered = stuck
    orchestrator = Orchestrator(tools, concurrency=1)
    assert codes(orchestrator.run_sync(calls("hang_read"))) == ["timeout"]
    assert codes(orchestrator.run_sync(calls("free"))) == ["resource_busy"]
    assert entered == [True]


def test_calls_behind_it_go_on_if_it_ends_in_time(stuck, monkeypatch):
    tools, release, _ = stuck
    monkeypatch.setattr(_executor, "STOP_GRACE", 60)
    threading.Timer(1.0, release.set).start()
    assert Orchestrator(tools).run_sync(calls("hang_write", "read"))[1].value is True
