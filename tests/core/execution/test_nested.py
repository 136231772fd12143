"""Batches that are started inside tools, as sub-agents' are."""

import asyncio
import gc
import json
import queue
import threading
import weakref

import anyio
import pytest

from support.batches import calls, codes, sleeper, together
from support.virtual_time import virtual
from toolweave import Caller, Context, MemoryJournal, Orchestrator, tool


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
@pytest.mark.anyio
async def test_a_pause_inside_reaches_the_outer_batch_and_is_resumed_from_there(approved):
    office = Office()
    paused = await office.outer.run(calls("delegate", "close"), caller="ann")
    (request,) = paused.pending
    assert codes(paused) == ["needs_approval", "skipped"]
    assert (request.name, request.arguments) == ("refund", {"cents": 5})
    assert (await office.outer.resume(paused.id, {}, caller="ann")).pending == paused.pending
    for _ in range(2):
        results = await office.outer.resume(paused.id, {request.key: approved}, caller="ann")
        assert codes(results) == (["ok", "ok"] if approved else ["tool_error", "skipped"])
        assert results[0].value == "I have asked for a refund." and not results.pending
        assert office.log == ["delegate", *["refund", "close"] * approved]
        assert ("paid 5" if approved else "denied") in results[0].note


@pytest.mark.anyio
async def test_another_process_resumes_the_inner_batch_with_its_own_orchestrator():
    journal = MemoryJournal()
    paused = await Office(journal).outer.run(calls("delegate", "close"))
    (request,), office = paused.pending, Office(journal)
    with pytest.raises(LookupError, match="does not know"):
        await office.outer.resume(paused.id, {request.key: True})
    (request,) = await office.inner.pending()
    assert (await office.inner.resume(request.batch_id, {request.key: True}))[0].ok
    assert codes(await office.outer.resume(paused.id, {})) == ["ok", "ok"]
    assert office.log == ["refund", "close"]


@pytest.mark.parametrize("one_journal", [True, False])
@pytest.mark.parametrize("sent_as", [lambda key: key, str, json.dumps])
@pytest.mark.anyio
async def test_an_inbox_lists_an_inner_request_once_and_resumes_it_all(one_journal, sent_as):
    office = Office(MemoryJournal() if one_journal else None)
    paused = await office.outer.run(calls("close", "delegate", "close"))
    (request,) = await office.outer.pending()
    assert (request.batch_id, request.position, request.name) == (paused.id, 2, "refund")
    assert request.key == paused.pending[0].key
    await office.outer.resume(request.batch_id, {sent_as(request.key): True})
    assert office.log == ["close", "delegate", "refund", "close"]
    assert await office.outer.pending() == await office.inner.pending() == []


def with_agent(*inner, agent_options=None, **options):
    """An orchestrator whose tool `agent` calls the first of `inner`. Its first attempt may fail."""

    async def agent(context: Context) -> str:
        await orchestrator.run(calls(inner[0].name), caller=context.caller)
        if orchestrator.tools["agent"].idempotent and context.attempt == 1:
            raise ConnectionError("the model's API")
        return "asked"

    declared = agent_options or {"reads": []}
    orchestrator = Orchestrator([*inner, tool(agent, **declared)], **options)
    return orchestrator


def approving(results):
    return {request.key: True for request in results.pending}


@virtual
async def test_the_inner_calls_resume_under_the_claims_of_the_outer_call():
    box = [0]

    async def add() -> None:
        before = box[0]
        await anyio.sleep(1)
        box[0] = before + 1

    own = {"writes": "repo", "confirm": False}
    edit, direct = tool(add, name="edit", writes="file"), tool(add, name="direct", **own)
    orchestrator = with_agent(edit, direct, agent_options=own)
    paused = await orchestrator.run(calls("agent"))
    resumed = orchestrator.resume(paused.id, approving(paused))
    await together(resumed, orchestrator.run(calls("direct")))
    assert box == [2]


@virtual
async def test_the_callers_rights_are_checked_again_inside():
    orchestrator = with_agent(sleeper("pay", writes="k", scopes="pay"))
    paused = await orchestrator.run(calls("agent"), caller=Caller("ann", ["pay"]))
    (result,) = await orchestrator.resume(paused.id, approving(paused), caller=Caller("ann"))
    assert "permission_denied" in result.error.message


@virtual
async def test_the_note_does_not_hold_a_sensitive_value():
    vault = sleeper("vault", reads=[], confirm=True, sensitive=True)
    orchestrator = with_agent(vault)
    paused = await orchestrator.run(calls("agent"))
    (result,) = await orchestrator.resume(paused.id, approving(paused))
    assert result.note == "Since then, its call of vault was answered: It succeeded."


@virtual
async def test_an_each_call_is_untrusted_if_the_note_of_an_item_is():
    async def agent(n: int) -> None:
        await orchestrator.run(calls("fetch"))

    async def numbers() -> list[int]:
        return [1]

    fetch = sleeper("fetch", reads=[], confirm=True, untrusted=True)
    orchestrator = Orchestrator([fetch, tool(agent, reads=[]), tool(numbers, reads=[])])
    paused = await orchestrator.run(calls("numbers", ("agent", {"n": "{{call:1[each]}}"})))
    _, result = await orchestrator.resume(paused.id, approving(paused))
    assert result.note.endswith('It gave "k"') and result.untrusted == ("fetch",)


@virtual
async def test_only_the_attempt_that_answers_leaves_a_request():
    retried = {"writes": "case", "confirm": False, "idempotent": True}
    orchestrator = with_agent(sleeper("pay", writes="k"), agent_options=retried)
    paused = await orchestrator.run(calls("agent"))
    assert [one.key for one in await orchestrator.pending()] == list(approving(paused))
    assert (paused[0].attempts, len(paused.pending)) == (2, 1)


@pytest.mark.parametrize("position", [None, 1], ids=["the batch", "the call"])
@pytest.mark.parametrize("during", ["the tool", "the approver"])
@virtual
async def test_a_cancelled_sub_agent_leaves_no_request(during, position):
    office = Office()

    async def agent() -> None:
        await office.inner.run(calls(("refund", {"cents": 5})))
        await anyio.sleep(9 if during == "the tool" else 0)

    async def never(request):
        await anyio.sleep_forever()

    outer = Orchestrator([tool(agent, reads=[])], approve=never)
    async with outer.start(calls("agent")) as batch:
        await anyio.sleep(1)
        assert len(await office.inner.pending()) == 1
        batch.cancel(position)
    assert (codes(batch.results), await office.inner.pending()) == (["cancelled"], [])


@virtual
async def test_a_cancelled_resume_keeps_the_requests_of_a_sub_agent():
    async def agent() -> None:
        await orchestrator.run(calls("pay", "pay"))

    orchestrator = Orchestrator([sleeper("pay", writes="k"), tool(agent, reads=[])])
    paused = await orchestrator.run(calls("agent"))
    first, second = approving(paused)
    async with orchestrator.start_resume(paused.id, {first: True}) as batch:
        await anyio.sleep(0.5)
        batch.cancel()
    assert second in [one.key for one in await orchestrator.pending()]


@virtual
async def test_a_cancelled_sub_agent_leaves_no_request_of_its_own_sub_agent():
    office = Office()

    async def agent() -> None:
        await office.outer.run(calls("delegate"))
        await anyio.sleep(9)

    async with Orchestrator([tool(agent, reads=[])]).start(calls("agent")) as batch:
        await anyio.sleep(1)
        assert len(await office.inner.pending()) == 1
        batch.cancel()
    assert await office.inner.pending() == []


@pytest.mark.parametrize("when", ["paused", "paused, with a key", "about to resume", "resuming"])
@virtual
async def test_the_requests_of_a_cancelled_call_cannot_be_approved_with_those_of_others(when):
    async def agent() -> None:
        await orchestrator.run(calls("pay", "pay"))

    tools = [tool(agent, reads=[]), sleeper("pay", writes="bank"), sleeper("mail", writes="mail")]
    orchestrator = Orchestrator([*tools, sleeper("look", reads=[])], journal=MemoryJournal())
    written = calls("agent", "mail", "look")
    if when.startswith("paused"):
        started = orchestrator.start(written, key="k" if "key" in when else None)
    else:
        paused = await orchestrator.run(written)
        started = orchestrator.start_resume(paused.id, {paused.pending[0].key: True})
    async with started as batch:
        if when != "about to resume":
            await anyio.sleep(0.5)
        batch.cancel(1)
    assert [one.name for one in await orchestrator.pending()] == ["mail"]
    assert codes(await orchestrator.resume(batch.id, {2: True})) == ["cancelled", "ok", "ok"]


@virtual
async def test_a_resume_that_has_no_time_does_not_take_a_paused_sub_agent_for_done():
    orchestrator = with_agent(sleeper("pay", writes="k"))
    paused = await orchestrator.run(calls("agent"))
    assert codes(await orchestrator.resume(paused.id, {}, timeout=0)) == ["timeout"]
    assert [one.batch_id for one in await orchestrator.pending()] == [paused.id]
    (result,) = await orchestrator.resume(paused.id, approving(paused))
    assert result.ok and "call of pay was answered" in result.note


@pytest.mark.anyio
async def test_a_thread_that_pauses_after_its_call_was_cancelled_leaves_no_request():
    began, go_on, answers = threading.Event(), threading.Event(), queue.Queue()

    def agent() -> None:
        began.set()
        go_on.wait()
        answers.put(codes(orchestrator.run_sync(calls("pay"))))

    orchestrator = Orchestrator([sleeper("pay", writes="k"), tool(agent, reads=[])])
    async with orchestrator.start(calls("agent")) as batch:
        await anyio.to_thread.run_sync(began.wait)
        batch.cancel()
    go_on.set()
    assert await anyio.to_thread.run_sync(answers.get) == ["needs_approval"]
    assert await orchestrator.pending() == []


@pytest.mark.anyio
async def test_a_thread_that_outlives_its_batch_is_still_the_parent_of_what_it_runs():
    began, go_on, answers = threading.Event(), threading.Event(), queue.Queue()

    def agent() -> None:
        began.set()
        go_on.wait()
        answers.put(codes(orchestrator.run_sync(calls(("look", {"seconds": 0}), "send"))))

    tools = [sleeper("look", reads="k"), sleeper("send", writes="mail", confirm=False)]
    orchestrator = Orchestrator([*tools, tool(agent, uses="k", reads=[])], concurrency=1)
    async with orchestrator.start(calls("agent"), untrusted=True) as batch:
        await anyio.to_thread.run_sync(began.wait)
        batch.cancel()
    del batch
    gc.collect()
    go_on.set()
    assert await anyio.to_thread.run_sync(answers.get) == ["ok", "needs_approval"]


@virtual
async def test_a_position_never_approves_another_call_than_the_one_shown():
    orchestrator = with_agent(sleeper("mail", writes="mail"), sleeper("pay", writes="bank"))
    paused = await orchestrator.run(calls("pay", "agent"))
    with pytest.raises(ValueError, match="did not ask"):
        await orchestrator.resume(paused.id, {paused.pending[1].position: True})


@pytest.mark.anyio
async def test_the_outer_approver_is_asked_if_the_inner_orchestrator_has_none():
    office, asked = Office(), []
    tools = office.outer.tools.values()
    outer = Orchestrator(tools, approve=lambda request: asked.append(request.name) or True)
    assert codes(await outer.run(calls("delegate", "close"))) == ["ok", "ok"]
    assert (asked, office.log) == (["refund"], ["delegate", "refund", "close"])


@virtual
async def test_a_sub_agent_inherits_distrust():
    orchestrator = with_agent(sleeper("send", writes="k", confirm=False))
    assert codes(await orchestrator.run(calls("agent"))) == ["ok"]
    assert codes(await orchestrator.run(calls("agent"), untrusted=True)) == ["needs_approval"]


@pytest.mark.anyio
async def test_a_tool_that_decides_its_own_pause_is_not_paused():
    office = Office()

    async def handle() -> str:
        paused = await office.inner.run(calls(("refund", {"cents": 5})))
        return (await office.inner.resume(paused.id, {1: True}))[0].value

    results = await Orchestrator([tool(handle, reads=[])]).run(calls("handle"))
    assert (results[0].value, results.pending) == ("paid 5", ())


@pytest.mark.anyio
async def test_parent_keeps_the_ancestry_in_a_thread_without_context_variables():
    async def leaf() -> int:
        return 1

    async def agent(context: Context) -> int:
        def work():
            return orchestrator.run_sync(calls("leaf"), parent=context, timeout=20)[0].value

        return await asyncio.get_running_loop().run_in_executor(None, work)

    orchestrator = Orchestrator([tool(leaf, reads=[]), tool(agent, reads=[])], concurrency=2)
    assert [result.value for result in await orchestrator.run(calls("agent", "agent"))] == [1, 1]


@pytest.mark.anyio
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
