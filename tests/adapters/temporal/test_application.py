"""What an application puts around its tools works on Temporal's workers."""

import asyncio
import threading
from typing import Annotated

import pytest
from temporalio.worker import Replayer

from support.serial_cases import outcomes
from toolweave import Call, Caller, Context, Decision, Depends, Orchestrator, tool
from toolweave_adapters.temporal import BatchWorkflow, TemporalOrchestrator

pytestmark = pytest.mark.anyio


@tool(reads=[])
async def echo(value: object = None):
    return value


@tool(writes="order:{id}")
async def refund(id: int, cents: int):
    return [id, cents]


async def replays(client, results):
    history = await client.get_workflow_handle(f"toolweave-{results.id}").fetch_history()
    await Replayer(workflows=[BatchWorkflow]).replay_workflow(history)


async def test_middleware_and_dependencies_run_around_each_call(serve):
    log = []

    async def session(context: Context):
        log.append(f"open {context.deps}")
        yield "session"
        log.append("commit")

    async def shout(request, call_next):
        log.append(f"{request.name} for {request.deps}")
        return (await call_next()).upper()

    @tool(writes="db", confirm=False)
    async def save(db: Annotated[str, Depends(session)]):
        return db

    async with serve(Orchestrator([save], middleware=[shout]), {"deps": str.title}) as durable:
        assert outcomes(await durable.run([Call("", "save")], caller="ann")) == ["SESSION"]
    assert log == ["save for Ann", "open Ann", "commit"]


async def test_arguments_decide_whether_a_call_is_a_read(serve):
    both, entered = asyncio.Event(), []

    @tool(writes="repo", read_only=lambda verb: verb == "status", timeout=30)
    async def git(verb: str):
        entered.append(verb)
        if len(entered) == 2:
            both.set()
        await both.wait()
        return verb

    verbs = ["status", "{{call:1}}", "commit"]
    calls = [Call("", "echo", {"value": "status"}), *(Call("", "git", {"verb": v}) for v in verbs)]
    async with serve([echo, git]) as durable:
        results = await durable.run(calls)
    assert outcomes(results) == ["status", "status", "status", "needs_approval"]


@pytest.mark.parametrize("failures", [0, 2])
async def test_writes_wait_for_a_precondition_whose_value_may_fail_it(serve, failures):
    log = []

    @tool(reads="code", precondition=True, failed=lambda value: value["failures"] and "Red.")
    async def tests():
        await asyncio.sleep(0.2)
        log.append("tests")
        return {"failures": failures}

    @tool(writes="branch:{name}", confirm=False)
    async def commit(name: str):
        log.append(name)

    calls = [Call("", "tests"), Call("", "echo", {"value": ["a"]})]
    calls += [Call("", "commit", {"name": name}) for name in ("a", "{{call:2[each]}}")]
    async with serve([tests, echo, commit]) as durable:
        results = await durable.run(calls)
    assert results[0].value == {"failures": failures}
    if failures:
        assert results[0].error.message == "Red."
        assert (outcomes(results)[2:], log) == (["skipped", "skipped"], ["tests"])
    else:
        assert log == ["tests", "a", "a"]


async def test_progress_reaches_the_client_while_the_call_runs(serve, client):
    heard = threading.Event()

    @tool(reads=[], timeout=30, retries=0)
    def copy(context: Context):
        context.progress("first", 1, 3)
        heard.wait(30)
        context.progress("second", 2, 3)
        context.progress("third")

    events = []
    async with serve([copy]) as durable, durable.start([Call("c", "copy")]) as batch:
        async for event in batch:
            events.append((event.kind, event.message, event.done, event.total))
            if event.kind == "progress":
                heard.set()
    assert events == [
        ("started", None, None, None),
        *[("progress", "first", 1, 3), ("progress", "second", 2, 3)],
        ("progress", "third", None, None),
        ("finished", None, None, None),
    ]
    assert batch.results[0].ok
    await replays(client, batch.results)


async def test_a_flood_of_progress_adds_little_to_the_history(serve, client):
    @tool(reads=[])
    async def count(context: Context):
        for done in range(5000):
            context.progress("x" * 1000, done)

    async def size(results):
        described = await client.get_workflow_handle(f"toolweave-{results.id}").describe()
        return described.raw_info.history_size_bytes

    async with serve([count]) as durable:
        async with durable.start([Call("", "count")]) as batch:
            done = [event.done async for event in batch if event.kind == "progress"]
        unwatched = await durable.run([Call("", "count")])
    assert done == list(range(4990, 5000))
    assert await size(unwatched) + 2000 < await size(batch.results) < 15_000


async def test_one_call_is_cancelled_and_the_rest_go_on(serve, client):
    began, freed = asyncio.Event(), asyncio.Event()

    @tool(reads=[])
    async def hang():
        began.set()
        await asyncio.Event().wait()

    @tool(reads=[])
    async def wait():
        await freed.wait()
        return "done"

    calls = [Call("", "hang"), Call("", "echo", {"value": "{{call:1}}"}), Call("", "wait")]
    calls += [Call("", "echo", {"value": "{{call:3}}"})] * 2 + [Call("", "echo")]
    async with serve([hang, wait, echo]) as durable, durable.start(calls) as batch:
        batch.cancel(6)
        await began.wait()
        for position in (4, 99, 1):
            batch.cancel(position)
        async for event in batch:
            if (event.kind, event.position) == ("finished", 1):
                freed.set()
    results = batch.results
    assert outcomes(results) == ["cancelled", "skipped", "done", "cancelled", "done", "cancelled"]
    assert [result.attempts for result in results] == [1, 0, 1, 0, 1, 0]
    assert "this call" in results[0].error.message
    await replays(client, results)


@pytest.mark.parametrize("asked_by", ["pause", "callback"])
async def test_other_arguments_are_validated_permitted_and_audited(serve, client, asked_by):
    changes = {1: {"cents": 5}, 2: {"cents": "many"}, 3: {"cents": 10_000}}

    def approve(request):
        return Decision(True, "bo", arguments={**request.arguments, **changes[request.position]})

    def policy(request):
        return "deny" if request.arguments["cents"] > 1000 else "allow"

    async def decide(orchestrator, position):
        calls = [Call("", "refund", {"id": 7, "cents": 900})]
        changes[1] = changes[position]
        results = await orchestrator.run(calls)
        for request in results.pending:
            results = await orchestrator.resume(results.id, {request.key: approve(request)})
        return results

    local = Orchestrator(
        [refund], policy=policy, approve=approve if asked_by == "callback" else None
    )
    async with serve(local) as durable:
        changed, invalid, forbidden = [await decide(durable, position) for position in (1, 2, 3)]
    assert outcomes([*changed, *invalid, *forbidden]) == [
        [7, 5],
        "invalid_arguments",
        "permission_denied",
    ]
    assert '"cents": 5' in changed[0].note
    (write,) = [one for one in await local.journal.audit() if one["event"] == "write"]
    assert (write["proposed"]["cents"], write["resolved"]["cents"]) == (900, 5)
    await replays(client, changed)


async def test_other_arguments_are_claimed_afresh(serve):
    log = []

    @tool(reads="order:{id}")
    async def look(id: int):
        await asyncio.sleep(1)
        log.append("look")

    @tool(writes="order:{id}")
    async def close(id: int):
        log.append(f"close {id}")

    local = Orchestrator([look, close], approve=lambda _: Decision(True, arguments={"id": 1}))
    async with serve(local) as durable:
        results = await durable.run([Call("", "look", {"id": 1}), Call("", "close", {"id": 2})])
    assert log == ["look", "close 1"]
    assert results[1].started >= results[0].ended - 0.1


async def test_pending_lists_the_queues_requests_and_a_resumed_batch_has_events(serve, client):
    async def listed(orchestrator, count, caller=None):
        async with asyncio.timeout(30):  # Temporal's lists follow its workflows with a delay
            while len(requests := await orchestrator.pending(caller)) != count:
                await asyncio.sleep(0.1)
        return requests

    ann = Caller("ann", tenant="acme")
    calls = [Call(f"r{id}", "refund", {"id": id, "cents": 1}) for id in (1, 2)]
    async with serve([refund]) as durable:
        hers = await durable.run(calls, caller=ann)
        his = await durable.run(calls[:1], caller="bob")
        everyones = await listed(durable, 3)
        assert [(one.batch_id, one.id, one.caller) for one in everyones] == [
            (hers.id, "r1", "ann (tenant acme)"),
            (hers.id, "r2", "ann (tenant acme)"),
            (his.id, "r1", "bob"),
        ]
        assert tuple(await durable.pending(ann)) == hers.pending
        assert await durable.pending("ann") == []
        assert await TemporalOrchestrator(durable, client, task_queue="other").pending() == []
        async with durable.start_resume(hers.id, {1: True}, caller=ann) as batch:
            events = [(event.kind, event.position) async for event in batch]
        assert events == [("started", 1), ("finished", 1), ("finished", 2)]
        assert [one.key for one in await durable.pending(ann)] == [2]


async def test_a_pause_inside_a_tool_fails_its_call_and_stays_with_the_inner_orchestrator(serve):
    inner = Orchestrator([refund])

    @tool(writes="case", confirm=False)
    async def delegate():
        return (await inner.run([Call("", "refund", {"id": 1, "cents": 2})])).id

    close = tool(echo, name="close", reads=[], writes="case", confirm=False)
    local = Orchestrator([delegate, close])
    async with serve(local) as durable:
        results = await durable.run([Call("", "delegate"), Call("", "close")])
    assert (outcomes(results), results.pending) == (["tool_error", "skipped"], ())
    assert f"approval (in batch {results[0].value})" in results[0].error.message
    assert await local.pending() == []
    assert outcomes(await inner.resume(results[0].value, {1: True})) == [[1, 2]]


async def test_with_tools_confines_the_workers_and_adds_nothing(serve):
    calls = [Call("", "echo"), Call("", "refund", {"id": 1, "cents": 2})]
    async with serve([echo, refund]) as durable:
        assert outcomes(await durable.with_tools([echo]).run(calls)) == [None, "permission_denied"]
        with pytest.raises(TypeError, match=r"only the workers' own tools.*other"):
            durable.with_tools([echo, tool(echo, name="other")])
        with pytest.raises(TypeError, match="runs its calls in this process"):
            async with durable.open():
                pass


async def test_the_longest_chain_starts_first(serve):
    calls = [Call("", "echo"), Call("", "echo"), Call("", "echo", {"value": "{{call:2}}"})]
    async with serve([echo]) as durable, durable.start(calls) as batch:
        started = [event.position async for event in batch if event.kind == "started"]
    assert started == [2, 1, 3]


async def test_an_abort_ends_a_check_without_cancelling_its_activity(serve, client):
    """Temporal fails the workflow task if that activity has finished a moment before."""
    asked = asyncio.Event()

    async def policy(request):
        if request.position == 2:
            asked.set()
            await asyncio.Event().wait()
        return "allow"

    local = Orchestrator([tool(lambda n=0: n, name="echo", reads=[])], policy=policy)
    calls = [Call("a", "echo"), Call("b", "echo", {"n": "{{call:1}}"})]
    async with serve(local, worker_timeout=2) as durable, durable.start(calls) as batch:
        await asked.wait()
        batch.cancel()
    assert outcomes(batch.results) == [0, "cancelled"]
    history = await client.get_workflow_handle(f"toolweave-{batch.id}").fetch_history()
    assert history.events[-1].HasField("workflow_execution_completed_event_attributes")
    assert not any(
        one.marker_recorded_event_attributes.HasField("failure") for one in history.events
    )
