"""Batches that are started inside tools, as sub-agents' are."""

import asyncio
import gc
import weakref

import pytest

from support.batches import calls, codes
from toolweave import Context, MemoryJournal, Orchestrator, tool

pytestmark = pytest.mark.anyio


class Office:
    def __init__(self, journal=None):
        self.log = []
        self.inner = Orchestrator([tool(self.refund, writes="money:")], journal=journal)
        tools = [tool(one, writes="case:", confirm=False) for one in (self.delegate, self.close)]
        self.outer = Orchestrator(tools, journal=journal)

    async def refund(self, cents: int) -> str:
        self.log.append("refund")
        return f"paid {cents}"

    async def delegate(self, context: Context) -> str:
        self.log.append("delegate")
        await self.inner.run(calls(("refund", {"cents": 5})), caller=context.caller)
        return "I have asked for a refund."

    async def close(self) -> None:
        self.log.append("close")


@pytest.mark.parametrize("approved", [True, False])
async def test_a_pause_inside_reaches_the_outer_batch_and_is_resumed_from_there(approved):
    office = Office()
    paused = await office.outer.run(calls("delegate", "close"), caller="ann")
    (request,) = paused.pending
    assert codes(paused) == ["needs_approval", "skipped"]
    assert (request.name, request.arguments) == ("refund", {"cents": 5})
    assert (await office.outer.resume(paused.id, {}, caller="ann")).pending == paused.pending
    for _ in range(2):
        results = await office.outer.resume(paused.id, {request.key: approved}, caller="ann")
        assert codes(results) == ["ok", "ok"] and not results.pending
        assert office.log == ["delegate", *["refund"] * approved, "close"]
        assert ("paid 5" if approved else "denied") in results[0].note


async def test_another_process_resumes_the_inner_batch_with_its_own_orchestrator():
    journal = MemoryJournal()
    paused = await Office(journal).outer.run(calls("delegate", "close"))
    (request,), office = paused.pending, Office(journal)
    with pytest.raises(LookupError, match="does not know"):
        await office.outer.resume(paused.id, {request.key: True})
    assert (await office.inner.resume(request.batch_id, {request.key: True}))[0].ok
    assert codes(await office.outer.resume(paused.id, {})) == ["ok", "ok"]
    assert office.log == ["refund", "close"]


async def test_a_tool_that_decides_its_own_pause_is_not_paused():
    office = Office()

    async def handle() -> str:
        paused = await office.inner.run(calls(("refund", {"cents": 5})))
        return (await office.inner.resume(paused.id, {1: True}))[0].value

    results = await Orchestrator([tool(handle, reads=[])]).run(calls("handle"))
    assert (results[0].value, results.pending) == ("paid 5", ())


async def test_parent_keeps_the_ancestry_in_a_thread_without_context_variables():
    async def leaf() -> int:
        return 1

    async def agent(context: Context) -> int:
        def work():
            return orchestrator.run_sync(calls("leaf"), parent=context, timeout=20)[0].value

        return await asyncio.get_running_loop().run_in_executor(None, work)

    orchestrator = Orchestrator([tool(leaf, reads=[]), tool(agent, reads=[])], concurrency=2)
    assert [result.value for result in await orchestrator.run(calls("agent", "agent"))] == [1, 1]


async def test_a_chain_of_batches_that_each_start_the_next_is_freed():
    class Deps: ...

    alive, last, tasks = weakref.WeakSet(), asyncio.Event(), []

    async def tick(n: int) -> None:
        if not n:
            return last.set()
        alive.add(deps := Deps())
        tasks[:] = [asyncio.create_task(orchestrator.run(calls(("tick", {"n": n - 1})), deps=deps))]
        await asyncio.sleep(0)

    orchestrator = Orchestrator([tool(tick, reads="k")])
    await orchestrator.run(calls(("tick", {"n": 300})))
    await last.wait()
    gc.collect()
    assert len(alive) < 10
    await tasks[0]
