"""What rests on private names of anyio and the standard library. These fail if those change."""

import subprocess
import sys
import threading
import time
from contextlib import suppress

import anyio
import pytest

from support.batches import calls, codes
from toolweave import Orchestrator, tool


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_a_shielded_block_is_not_torn_and_what_follows_it_is_cancelled(backend):
    log = []

    async def move() -> None:
        with anyio.CancelScope(shield=True), anyio.CancelScope():
            log.append("debit")
            batch.cancel()
            await anyio.sleep(0.05)
            log.append("credit")
        await anyio.sleep_forever()

    async def main():
        nonlocal batch
        async with Orchestrator([tool(move, confirm=False)]).start(calls("move")) as batch:
            pass

    batch = None
    anyio.run(main, backend=backend)
    assert (log, codes(batch.results)) == (["debit", "credit"], ["outcome_unknown"])


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_a_sync_tool_can_call_back_into_the_loop_through_anyio(backend):
    async def on_loop():
        with anyio.move_on_after(0.001):
            await anyio.sleep_forever()
        return threading.get_ident()

    def look() -> list[int]:
        anyio.from_thread.check_cancelled()
        assert anyio.run(anyio.sleep, 0) is None  # the thread itself runs no loop
        return [anyio.from_thread.run(on_loop), anyio.from_thread.run_sync(threading.get_ident)]

    results = anyio.run(Orchestrator([tool(look, reads=[])]).run, calls("look"), backend=backend)
    assert (results[0].error, results[0].value) == (None, [threading.get_ident()] * 2)


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_a_sync_tool_learns_from_anyio_that_a_middleware_has_given_up(backend):
    began, stopped = threading.Event(), threading.Event()

    def spin() -> None:
        began.set()
        with pytest.raises(BaseException, match=r"(?i)cancel"):
            for _ in range(3000):
                anyio.from_thread.check_cancelled()
                time.sleep(0.01)
        stopped.set()

    async def impatient(request, call_next):
        async with anyio.create_task_group() as group:
            group.start_soon(call_next)
            await anyio.to_thread.run_sync(began.wait)
            group.cancel_scope.cancel()
        return await anyio.to_thread.run_sync(stopped.wait, 30)

    orchestrator = Orchestrator([tool(spin, reads=[])], middleware=[impatient])
    assert anyio.run(orchestrator.run, calls("spin"), backend=backend)[0].value is True


def test_a_tool_that_leaves_a_scope_open_does_not_end_a_trio_program():
    async def lines():
        with anyio.move_on_after(30):
            yield "first"

    unfinished = []

    async def head() -> str:
        unfinished.append(lines())
        return await anext(unfinished[0])

    async def main():
        results = await Orchestrator([tool(head, reads=[])]).run(calls("head"))
        with suppress(RuntimeError):
            await unfinished[0].aclose()
        return results[0].value

    assert anyio.run(main, backend="trio") == "first"


EXITING = """
import multiprocessing, sys, threading, time
from toolweave import Call, Orchestrator, tool

def work(kind: str, seconds: float) -> None:
    began.release()
    time.sleep(seconds)
    print(kind, flush=True)

async def main():
    tools = [tool(work, name="write", writes="k", confirm=False), tool(work, name="read", reads=[])]
    calls = [Call("", k, {"kind": k, "seconds": s}) for k, s in [("write", 0.5), ("read", 99)]]
    async with Orchestrator(tools).start(calls) as batch:
        await asyncio.to_thread(lambda: began.acquire() and began.acquire())
        batch.cancel()

import asyncio
began = threading.Semaphore(0)
if sys.argv[1] == "child":
    multiprocessing.get_context("fork").Process(target=lambda: asyncio.run(main())).start()
else:
    asyncio.run(main())
"""


@pytest.mark.parametrize("where", ["main", "child"])
def test_a_process_exits_after_its_sync_writes_but_does_not_wait_for_reads(where):
    command = [sys.executable, "-c", EXITING, where]
    assert subprocess.run(command, capture_output=True, text=True, timeout=60).stdout == "write\n"
