"""`run_sync` under signals, in running loops and after forks; and loops that end badly."""

import asyncio
import multiprocessing
import random
import signal
import sys
import threading
import time
from contextlib import contextmanager

import anyio
import pytest

from support.batches import calls, codes, sleeper
from toolweave import Orchestrator, Statistics, tool


class TimeLimit(Exception):
    pass


@contextmanager
def raising(error):
    """As job runners do. SIGALRM is left to pytest-timeout."""

    def handler(*_):
        raise error

    before = signal.signal(signal.SIGUSR1, handler)
    try:
        yield
        assert signal.getsignal(signal.SIGUSR1) is handler
    finally:
        signal.signal(signal.SIGUSR1, before)


def interrupt():
    signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)


@pytest.mark.parametrize("error", [TimeLimit, SystemExit, KeyboardInterrupt])
def test_an_interruption_at_any_moment_ends_the_batch_and_is_raised(error):
    ran, timers, rng = [], [], random.Random(1)

    async def arm() -> None:
        timers.append(threading.Timer(rng.uniform(0, 0.004), interrupt))
        timers[-1].start()

    async def write(n: int) -> None:
        ran.append(n)

    orchestrator = Orchestrator(
        [tool(arm, reads=[]), tool(write, confirm=False), sleeper("wait", read_only=True)]
    )
    writes = [("write", {"n": n}) for n in range(150)]
    batch = calls("arm", *writes, ("wait", {"seconds": 600}), ("write", {"n": -1}))
    with raising(error):
        for _ in range(25):
            with pytest.raises(error):
                orchestrator.run_sync(batch)
            done = len(ran)
            assert codes(orchestrator.run_sync(calls(("wait", {"seconds": 0.001})))) == ["ok"]
            assert len(ran) == done and -1 not in ran
    assert orchestrator.statistics() == Statistics()


def test_a_signal_that_does_not_wake_the_loop_is_still_handled():
    def signal_this_thread():
        time.sleep(0.05)
        signal.pthread_kill(threading.get_ident(), signal.SIGUSR1)

    async def wait() -> None:
        threading.Thread(target=signal_this_thread).start()
        asyncio.get_running_loop().call_later(10, slept.append, True)
        await asyncio.sleep(20)

    slept = []
    with raising(TimeLimit), pytest.raises(TimeLimit):
        Orchestrator([tool(wait, reads=[])]).run_sync(calls("wait"))
    assert not slept


@pytest.mark.parametrize("run", [lambda o, c: o.run_sync(c), lambda o, c: asyncio.run(o.run(c))])
@pytest.mark.parametrize("error", [TimeLimit, SystemExit])
def test_a_handler_that_raises_inside_a_blocking_tool_is_not_that_tools_failure(run, error):
    ran = []

    async def crunch() -> None:
        ran.append("began")
        interrupt()
        time.sleep(60)

    with raising(error), pytest.raises(error):
        run(Orchestrator([tool(crunch, confirm=False)]), calls("crunch", "crunch"))
    assert ran == ["began"]


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_run_sync_works_in_a_thread_that_runs_a_loop(backend):
    async def outer() -> str:
        return orchestrator.run_sync(calls(("wait", {"seconds": 0})))[0].value

    async def main():
        return orchestrator.run_sync(calls("outer"))[0].value

    orchestrator = Orchestrator([sleeper("wait", reads="k"), tool(outer, reads="k")])
    assert anyio.run(main, backend=backend) == "k"


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_closed_loop_holds_nothing():
    orchestrator = Orchestrator([sleeper("edit", writes="doc:", confirm=False)], concurrency=1)
    loop = asyncio.new_event_loop()
    task = loop.create_task(orchestrator.run(calls(("edit", {"seconds": 600}))))
    loop.run_until_complete(asyncio.wait([task], timeout=0.05))
    loop.close()
    assert codes(orchestrator.run_sync(calls(("edit", {"seconds": 0})), timeout=60)) == ["ok"]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_forked_child_holds_nothing_of_its_parents():
    began, finish = threading.Event(), threading.Event()

    def look() -> None:
        began.set()
        if multiprocessing.parent_process() is None:
            finish.wait(60)

    def child():
        sys.exit(not orchestrator.run_sync(calls("look"), caller="ann", timeout=20)[0].ok)

    orchestrator = Orchestrator([tool(look, reads=[], uses="doc:", cache=60)], threads=1)
    parent = threading.Thread(target=lambda: orchestrator.run_sync(calls("look"), caller="ann"))
    parent.start()
    began.wait(60)
    (process := multiprocessing.get_context("fork").Process(target=child)).start()
    process.join()
    finish.set()
    parent.join()
    assert process.exitcode == 0


@pytest.mark.skipif(sys.version_info < (3, 12), reason="eager tasks came with Python 3.12")
def test_a_long_queue_under_eager_tasks_wakes_without_recursion():
    async def add() -> None: ...

    tools = [tool(add, writes="cart:", confirm=False), sleeper("hold", reads="cart:")]

    async def main():
        asyncio.get_running_loop().set_task_factory(asyncio.eager_task_factory)
        batches = [calls(("hold", {"seconds": 0.05})), *[calls("add")] * 1500]
        orchestrator = Orchestrator(tools)
        return await asyncio.gather(*map(orchestrator.run, batches))

    assert all(results[0].ok for results in asyncio.run(main()))
