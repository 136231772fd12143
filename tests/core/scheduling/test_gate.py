"""The gate inside real programs: closed loops, forks, long queues, and people asking why."""

import asyncio
import gc
import json
import logging
import multiprocessing
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest

from support.batches import calls, codes, sleeper, starts, together
from support.virtual_time import virtual
from toolweave import Caller, Limit, Orchestrator, Statistics, tool
from toolweave._scheduling.gate import GATE, Gate
from toolweave._scheduling.gate_request import ENDED, GRANTED, GateRequest
from toolweave._scheduling.limit import Need
from toolweave.lowlevel import end_notice

NOW = {"seconds": 0}
GUARDS = {
    "key": lambda: {"writes": "k", "confirm": False},
    "slot": lambda: {"reads": [], "limit": Limit(concurrency=1)},
}


def leave_on_a_new_loop(orchestrator, *batches):
    """Starts the batches, and returns their loop, stopped, once all are at the gate."""

    async def start():
        tasks = [asyncio.ensure_future(orchestrator.run(batch)) for batch in batches]
        while len((now := orchestrator.statistics()).running + now.waiting) < len(tasks):
            await asyncio.sleep(0.001)
        await asyncio.sleep(0.01)

    loop = asyncio.new_event_loop()
    loop.set_exception_handler(lambda *_: None)
    loop.run_until_complete(start())
    return loop


@pytest.mark.parametrize("guard", GUARDS)
def test_a_closed_loop_holds_nothing(guard):
    orchestrator = Orchestrator([sleeper("w", **GUARDS[guard]())])
    loop = leave_on_a_new_loop(orchestrator, *[calls(("w", {"seconds": 600}))] * 3)
    threading.Timer(0.1, loop.close).start()  # while the next call is already waiting
    assert codes(orchestrator.run_sync(calls(("w", NOW)), timeout=30)) == ["ok"]
    assert orchestrator.statistics() == Statistics()


def test_a_thread_keeps_its_key_after_its_loop_has_closed():
    entered, finish = threading.Event(), threading.Event()

    @tool(writes="k", confirm=False)
    def slow():
        entered.set()
        finish.wait(30)

    orchestrator = Orchestrator([slow, sleeper("w", writes="k", confirm=False)])
    loop = leave_on_a_new_loop(orchestrator, calls("slow"))
    assert entered.wait(30)
    loop.close()
    assert codes(orchestrator.run_sync(calls(("w", NOW)), timeout=1.2)) == ["timeout"]
    finish.set()
    assert codes(orchestrator.run_sync(calls(("w", NOW)), timeout=30)) == ["ok"]


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("guard", GUARDS)
def test_a_forked_child_holds_nothing_not_even_the_lock(guard):
    entered, finish = threading.Event(), threading.Event()

    @tool(**GUARDS[guard]())
    def work(hold: bool):
        entered.set()
        return not hold or finish.wait(30)

    def child():
        assert orchestrator.statistics() == Statistics()
        assert codes(orchestrator.run_sync(calls(("work", {"hold": False})), timeout=10)) == ["ok"]

    orchestrator = Orchestrator([work])
    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    with ThreadPoolExecutor() as pool:
        held = pool.submit(orchestrator.run_sync, calls(("work", {"hold": True})))
        assert entered.wait(30)
        lock = GATE._lock
        with lock:
            process.start()
        process.join(20)
        assert len(orchestrator.statistics().running) == 1
        finish.set()
    assert (process.exitcode, codes(held.result())) == (0, ["ok"])


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("guard", GUARDS)
def test_a_request_that_gave_up_is_freed_while_others_still_wait(guard, nested):
    class Batch: ...

    gate, need = Gate(), Need(Limit(concurrency=1), None, 1)
    wants = {"needs": [need]} if guard == "slot" else {"claims": [(("k",), "writes")]}
    gate.request(parent := GateRequest(**wants), 0)
    requests = [
        GateRequest(batch=Batch(), parent=parent if nested else None, **wants) for _ in "abc"
    ]
    for request in requests:
        gate.request(request, 0)
    batch = weakref.ref(request.batch)
    gate.release(requests.pop(), 1)
    del request
    gc.collect()
    assert batch() is None


def test_requests_that_each_start_the_next_do_not_keep_each_other():
    gate, last = Gate(), None
    for number in range(100):
        gate.request(request := GateRequest(claims=[((str(number),), "reads")], parent=last), 0)
        if last:
            gate.release(last, 0)
        last = request
    assert last.parent.parent is None


def test_one_release_can_answer_thousands_without_recursion():
    gate, limit = Gate(), Limit(concurrency=1, breaker=1)
    wants = {"claims": [(("k",), "writes")], "needs": [Need(limit, None, 1)]}
    holder, *waiters = requests = [GateRequest(batch=n, **wants) for n in range(5000)]
    for request in requests:
        gate.request(request, 0)
    assert holder.status == GRANTED
    gate.report(holder, 1, healthy=False, retry_after=None)
    gate.release(holder, 1)
    assert {(one.status, one.refusal.code) for one in waiters} == {(ENDED, "unavailable")}


@virtual
async def test_a_batch_that_cannot_finish_in_time_lets_another_go_first():
    orchestrator = Orchestrator([sleeper("r", reads=[], limit=Limit(concurrency=1))])
    await orchestrator.run(calls("r"))  # which teaches it the tool's latency
    hopeless = orchestrator.run(calls(*"r" * 20), timeout=6.5)
    assert starts((await together(hopeless, orchestrator.run(calls(*"rrr"))))[1]) == [1, 2, 3]


def cut_short(on_start=lambda: None, **options):
    """`cut` is a write that times out after a second."""

    @tool(writes="k:k", confirm=False, timeout=1, **options)
    async def cut():
        on_start()
        await anyio.sleep(100)

    return Orchestrator([cut, sleeper("r", reads="k:{key}")], concurrency=1)


@pytest.mark.parametrize("asked", [0.5, 3, 7])
@virtual
async def test_a_write_whose_outcome_is_unknown_keeps_its_keys_a_while_but_not_its_slot(asked):
    orchestrator = cut_short()

    async def read(key):
        await anyio.sleep(asked)
        return asked + (await orchestrator.run(calls(("r", {"key": key, **NOW}))))[0].started

    [cut], same, other = await together(orchestrator.run(calls("cut")), read("k"), read("other"))
    assert (cut.error.code, cut.ended) == ("outcome_unknown", pytest.approx(1))
    assert (same, other) == pytest.approx((max(asked, 6), max(asked, 1)))


@virtual
async def test_its_own_retry_does_not_wait_for_it():
    [result] = await cut_short(idempotent=True, retries=1).run(calls("cut"))
    assert result.attempts == 2 and result.ended < 2.3


@pytest.mark.parametrize("ends", [0.5, 3])
@virtual
async def test_a_tool_that_knows_its_work_has_ended_frees_them_sooner(ends):
    notices = []
    orchestrator = cut_short(lambda: notices.append(end_notice()))

    async def end():
        await anyio.sleep(ends)
        notices[0]()

    _, read, _ = await together(*map(orchestrator.run, [calls("cut"), calls("r")]), end())
    assert starts(read) == [max(ends, 1)]
    assert end_notice()() is None


def test_the_keys_lapse_even_if_the_writes_loop_never_runs_again(monkeypatch):
    monkeypatch.setattr("toolweave._scheduling.gate.STOP_GRACE", 0.3)
    orchestrator = cut_short()
    with ThreadPoolExecutor() as pool:
        assert codes(pool.submit(orchestrator.run_sync, calls("cut")).result()) == [
            "outcome_unknown"
        ]
        assert codes(orchestrator.run_sync(calls(("r", NOW)), timeout=20)) == ["ok"]


@virtual
async def test_statistics_name_holders_and_queues():
    limit = Limit(concurrency=1, by="{caller.tenant}", name="vendor")
    tools = [sleeper("w", writes="k:{key}", confirm=False), sleeper("r", reads=[], limit=limit)]
    orchestrator, ann = Orchestrator(tools), Caller("ann", tenant="acme")

    async def look():
        await anyio.sleep(0.5)
        return orchestrator.statistics(), Orchestrator(tools).statistics()

    runs = [orchestrator.run(calls(name), caller=ann) for name in "wwrr"]
    *results, (now, of_another) = await together(*runs, look())
    assert of_another == orchestrator.statistics() == Statistics()
    assert [call.claims for call in now.running] == [("writes k:k",), ()]
    assert [(call.waits_for, call.limit) for call in now.waiting] == [
        ("claims", None),
        ("slots", limit),
    ]
    assert [call.held_by for call in now.waiting] == [(call.call,) for call in now.running]
    assert results[0].id in now.running[0].call and now.waiting[0].seconds == pytest.approx(0.5)
    [share] = now.limits
    assert (share.limit, share.tenant, share.slots, share.waiting) == (limit, "acme", 1, 1)


@virtual
async def test_a_long_wait_is_logged_once_a_batch_with_its_holder_and_no_argument(caplog):
    caplog.set_level(logging.WARNING, "toolweave")
    tools = [sleeper("w", writes="{key}", confirm=False), sleeper("r", reads="{key}")]
    orchestrator = Orchestrator(tools)
    holder, _ = await together(
        orchestrator.run(calls(("w", {"key": "private", "seconds": 30}))),
        orchestrator.run(calls(*[("r", {"key": "private"})] * 50)),
    )
    events = [json.loads(record.message) for record in caplog.records]
    assert [(event["event"], event["seconds"] // 10) for event in events] == [
        ("call_waiting", 1),
        ("call_waiting", 2),
    ]
    assert events[0]["held_by"] == [f"call 1 (w) of batch {holder.id}"]
    assert "private" not in caplog.text
