"""The threads of sync tools: enough of them for every call that blocks, and no more."""

import asyncio
import threading
import time
from queue import SimpleQueue

import pytest

from support.batches import calls, codes
from toolweave import Orchestrator, tool
from toolweave._loop import pool


def test_calls_that_block_all_run_at_once_from_several_loops():
    everyone = threading.Barrier(120, timeout=30)

    def meet() -> int:
        return everyone.wait()

    orchestrator, values = Orchestrator([tool(meet, reads=[])]), []

    def batch():
        values.extend(result.value for result in orchestrator.run_sync(calls(*["meet"] * 40)))

    threads = [threading.Thread(target=batch) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(values) == list(range(120))


def test_no_item_is_lost_while_threads_end_for_want_of_work(monkeypatch):
    monkeypatch.setattr(pool, "_IDLE_SECONDS", 0.0002)
    own, ran = pool.Pool(), SimpleQueue()
    for number in range(500):
        own.submit(lambda _, number=number: ran.put((number, threading.current_thread())))
        done, thread = ran.get(timeout=30)
        assert done == number
        time.sleep(number % 4 * 0.0001)
    thread.join(30)
    assert not thread.is_alive()


def test_a_call_fails_if_the_system_has_no_thread_for_it_and_the_next_one_runs(monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    def look() -> int:
        return 1

    monkeypatch.setattr(pool, "POOL", pool.Pool())
    orchestrator = Orchestrator([tool(look, reads=[])])
    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", refuse)
        failed = asyncio.run(orchestrator.run(calls("look", "look")))
    assert codes(failed) == ["tool_error"] * 2
    assert "can't start new thread" in failed[0].error.message
    assert asyncio.run(orchestrator.run(calls("look")))[0].value == 1


def test_a_signal_that_interrupts_one_submission_does_not_stop_later_items(monkeypatch):
    def interrupt():
        raise KeyboardInterrupt

    own, ran = pool.Pool(), threading.Event()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(own, "_fetch_thread", interrupt)
        own.submit(lambda _: None)
    own.submit(lambda _: ran.set())
    assert ran.wait(30)
