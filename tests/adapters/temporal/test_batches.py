"""A batch on Temporal gives what it gives in one process."""

import asyncio
import gc
import json
import os
import shlex
import threading
from decimal import Decimal
from typing import Annotated

import pytest
from temporalio.service import RPCError, RPCStatusCode

from support.serial_cases import World, approve, make_case, outcomes, serial
from toolweave import (
    Call,
    Caller,
    Context,
    Limit,
    Media,
    Orchestrator,
    Quote,
    ToolError,
    TurnCutOff,
    tool,
)
from toolweave_adapters import OpenAIChat
from toolweave_adapters.temporal import TemporalOrchestrator

pytestmark = pytest.mark.anyio


@tool(reads=[])
async def echo(value: object = None):
    return value


def facts(result):
    items = result.items and [facts(item) for item in result.items]
    media = [(one.data, one.media_type, one.name) for one in result.media]
    shared = result.id, result.name, result.position, result.json, result.error, result.attempts
    return *shared, result.untrusted, media, items


async def test_serial_equivalence(serve):
    world = World()
    async with serve(Orchestrator(world.tools(), approve=approve)) as durable:
        for seed in range(int(os.environ.get("SERIAL_CASES", 40))):
            world.reset()
            case = make_case(seed)
            assert (outcomes(await durable.run(case)), world.cells) == serial(case).outcome, seed


async def test_pausing_gives_what_it_gives_in_one_process(serve):
    async def decide_all(orchestrator, case):
        results = await orchestrator.run(case)
        seen = [[facts(result) for result in results]]
        while results.pending:
            seen.append([(one.position, one.arguments, one.reason) for one in results.pending])
            last = results.pending[-1]
            results = await orchestrator.resume(results.id, {last.position: await approve(last)})
            seen.append(outcomes(results))
        return seen, world.cells

    world = World()
    local = Orchestrator(world.tools())
    cases = [case for case in map(make_case, range(100, 200)) if "pay" in {c.name for c in case}]
    async with serve(local) as durable:
        for case in cases[: int(os.environ.get("SERIAL_CASES", 12))]:
            world.reset()
            expected = await decide_all(local, case)
            world.reset()
            assert await decide_all(durable, case) == expected


async def test_awkward_batches_match_the_core(serve):
    @tool(reads=[], untrusted=True)
    def fetch():
        return {"text": "{{call:1}}", "names": ["a b", "c"], "none": []}

    @tool(reads=[])
    def shell(command: Annotated[str, Quote(shlex.quote)]):
        return command

    @tool(reads=[])
    def total(amounts: list[Decimal]):
        return str(sum(amounts))

    @tool(reads=[])
    def picture(name: str):
        if name == "c":
            raise ToolError("no such picture, token=abcdef123456", code="missing")
        return Media(b"\x00\xff", "image/png", name)

    calls = [
        Call("one", "echo", {"value": 1}),
        Call("", "fetch", ""),
        Call("", "echo", {"value": ["{{call:2.text}}", "is {{call:2:fetch.text}}"]}),
        Call("é\ud83d", "shell", {"command": "ls {{call:2.names[0]}}"}),
        Call("5", "total", '{"amounts": [0.12345678901234567890123, "{{call:one}}"]}'),
        Call("6", "echo", {"value": "{{call:2.names[each]}}!"}),
        Call("7", "echo", {"value": "{{call:6[-1]}}"}),
        Call("8", "picture", {"name": "{{call:2.names[each]}}"}),
        Call("9", "echo", {"value": "{{call:8}}"}),
        Call("10", "echo", {"value": "{{call:2.none[each]}}"}),
        Call("11", "echo", {"value": "{{call:later}}"}),
        Call("later", "echo", {"value": "日本語"}),
        Call("x", "echo", {"value": "{{call:y}}"}),
        Call("y", "echo", {"value": "{{call:x}}"}),
        Call("15", "echo", {"value": "{{call:2.absent}}"}),
        Call("16", "echo", '{"value": '),
        Call("17", "ehco", None),
        Call("18", "echo", '{"value": "\ud83d"}'),
    ]
    local = Orchestrator([echo, fetch, shell, total, picture])
    async with serve(local) as durable:
        results = await durable.run(calls)
        assert list(await durable.run([])) == []
    assert list(map(facts, results)) == list(map(facts, await local.run(calls)))
    assert results[2].value == ["{{call:1}}", "is {{call:1}}"]
    assert results[4].value == "1.12345678901234567890123"


async def test_independent_calls_overlap_and_no_level_is_a_barrier(serve):
    freed = asyncio.Event()

    @tool(reads=[], timeout=20, retries=0)
    async def slow():
        await freed.wait()

    @tool(reads=[])
    async def free(after: object):
        freed.set()

    calls = [Call("", "slow"), Call("", "echo"), Call("", "free", {"after": "{{call:2}}"})]
    async with serve([echo, slow, free]) as durable:
        results = await durable.run(calls)
    assert [result.ok for result in results] == [True] * 3
    assert results[2].waited["data"] > 0


async def test_a_link_made_by_one_call_orders_those_after_it(serve, tmp_path):
    @tool(writes="file:{path}", root=tmp_path, confirm=False)
    def link(path: str):
        (tmp_path / path).symlink_to("real")

    @tool(writes="file:{path}", root=tmp_path, confirm=False)
    async def save(path: str, after: object = None):
        await asyncio.sleep(0.5)
        (tmp_path / path).write_text("saved")

    @tool(reads="file:{path}", root=tmp_path)
    def load(path: str):
        return (tmp_path / path).read_text()

    calls = [("link", "alias"), ("save", "real"), ("load", "alias")]
    async with serve([link, save, load]) as durable:
        results = await durable.run([Call("", name, {"path": path}) for name, path in calls])
    assert results[2].value == "saved"


async def test_context_retries_and_limits_are_the_workers(serve):
    seen = []

    @tool(writes="a", confirm=False, idempotent=True, scopes="pay", limit=Limit(rate=1, per=0.4))
    def flaky(context: Context):
        seen.append(context)
        if context.attempt == 1:
            raise ConnectionError

    calls, ann = [Call("", "echo"), Call("f", "flaky")], Caller("ann", ["pay"], "acme")
    async with serve([echo, flaky], {"deps": lambda caller: f"{caller.tenant}'s pool"}) as durable:
        results = await durable.run(calls, caller=ann)
        refused = await durable.run(calls, caller=Caller("bob"), only=["flaky"])
    assert (results[1].attempts, results[1].ok) == (2, True)
    assert results[1].waited["rate"] > 0 or results[1].waited["backoff"] > 0.3
    assert {(one.batch_id, one.position, one.call_id, one.deps) for one in seen} == {
        (results.id, 2, "f", "acme's pool")
    }
    assert seen[0].idempotency_key == seen[1].idempotency_key
    assert seen[0].caller == Caller("ann", ("pay",), "acme")
    assert outcomes(refused) == ["permission_denied"] * 2


async def test_a_key_runs_a_batch_once(serve):
    runs = []

    @tool(confirm=False)
    async def send(text: str):
        runs.append(text)
        await asyncio.sleep(0.2)
        return len(runs)

    calls = [Call("a", "send", {"text": "hi"})]
    async with serve([send]) as durable:
        together = await asyncio.gather(*(durable.run(calls, key="k") for _ in range(12)))
        later = await durable.run([Call("b", "send", '{"text":"hi"}')], key="k")
        assert {(one.id, one[0].value) for one in (*together, later)} == {(later.id, 1)}
        assert later[0].id == "b"
        with pytest.raises(ValueError, match="different calls"):
            await durable.run([Call("a", "send", {"text": "bye"})], key="k")
        assert (await durable.run(calls, key="k", caller="bob"))[0].value == 2


async def test_in_a_turn_that_was_cut_off_no_write_runs_and_its_key_is_not_used_up(serve):
    calls = [Call("", "echo", {"value": 1}), Call("", "send")]

    async def stream():
        for call in calls:
            yield call
        raise TurnCutOff("max_tokens")

    async with serve([echo, tool(lambda: "sent", name="send", confirm=False)]) as durable:
        assert outcomes(await durable.run(stream(), key="cut")) == [1, "cancelled"]
        assert outcomes(await durable.run(calls, key="cut")) == [1, "sent"]


async def test_events_cancelling_and_finishing_by_key(serve):
    began, freed, log = asyncio.Event(), asyncio.Event(), []

    @tool(writes="{key}", confirm=False)
    async def write(key: str, wait: bool = False):
        log.append(key)
        if wait:
            await freed.wait()

    @tool(reads="b")
    async def read():
        began.set()
        await freed.wait()
        return "read"

    calls = [
        Call("", "write", {"key": "a"}),
        Call("", "write", {"key": "a", "wait": True}),
        Call("", "read"),
        Call("", "write", {"key": "b"}),
    ]
    async with serve([write, read]) as durable:
        events = []
        async with durable.start(calls, key="cancelled") as batch:
            async for event in batch:
                events.append((event.kind, event.position))
                if events[-1] == ("started", 2):
                    await began.wait()
                    while len(log) < 2:
                        await asyncio.sleep(0.01)
                    batch.cancel()
        assert outcomes(batch.results) == [None, "outcome_unknown", "cancelled", "cancelled"]
        assert events[:4] == [("started", 1), ("started", 3), ("finished", 1), ("started", 2)]
        assert sorted(events[4:]) == [("finished", 2), ("finished", 3), ("finished", 4)]
        freed.set()
        again = await durable.run(calls, key="cancelled")
    assert outcomes(again) == [None, "outcome_unknown", "read", None]
    assert log == ["a", "a", "b"]


@pytest.mark.parametrize("way", ["timeout", "task", "operator", "terminate"])
async def test_every_way_to_stop_stops_the_tool_and_answers_every_call(serve, client, way):
    began, stopped = asyncio.Queue(), asyncio.Event()

    @tool(confirm=False)
    async def hang(context: Context):
        began.put_nowait(context.batch_id)
        try:
            await asyncio.Event().wait()
        finally:
            stopped.set()

    async def host():
        async with batch:
            pass

    calls = [Call("", "echo", {"value": 1}), Call("", "hang"), Call("", "look")]
    async with serve([echo, hang, tool(lambda: 1, name="look", read_only=True)]) as durable:
        batch = durable.start(calls, timeout=2 if way == "timeout" else None)
        task = asyncio.create_task(host())
        handle = client.get_workflow_handle(f"toolweave-{await began.get()}")
        async for event in batch:
            if event.kind == "finished":
                break
        if way == "task":
            task.cancel()
        elif way != "timeout":
            await (handle.cancel() if way == "operator" else handle.terminate())
        await asyncio.wait([task])
        await asyncio.wait_for(stopped.wait(), 10)
    last = "timeout" if way == "timeout" else "cancelled"
    assert outcomes(batch.results) == [1, "outcome_unknown", last]


async def test_with_no_worker_a_timeout_still_ends_the_wait_and_nothing_runs_later(
    serve, client, queue
):
    runs = []
    local = Orchestrator([echo, tool(lambda: runs.append(1), name="send", confirm=False)])
    durable = TemporalOrchestrator(local, client, task_queue=queue, worker_timeout=1)
    results = await durable.run([Call("", "echo"), Call("", "send")], timeout=0.2)
    assert outcomes(results) == ["timeout", "outcome_unknown"]
    assert "No worker confirmed" in results[1].error.message
    async with serve(local):
        assert outcomes(await durable.resume(results.id, {})) == ["timeout", "timeout"]
    assert not runs


async def test_a_call_waits_for_a_thread_that_could_not_be_stopped(serve):
    log = []

    @tool(writes="a", confirm=False, timeout=0.05)
    def stubborn():
        threading.Event().wait(0.5)
        log.append("write")

    async with serve([stubborn, tool(lambda: list(log), name="look", reads="a")]) as durable:
        results = await durable.run([Call("", "stubborn"), Call("", "look")])
    assert outcomes(results) == ["outcome_unknown", ["write"]]


async def test_a_provider_adapter_pauses_and_resumes(serve):
    @tool
    def refund(amount: int):
        return f"refunded {amount}"

    written = [("echo", {"value": 7}), ("refund", {"amount": "{{call:1:echo}}"})]
    message = {
        "role": "assistant",
        "content": None,
        "tool_calls": [
            {"id": name, "type": "function", "function": {"name": name, "arguments": json.dumps(a)}}
            for name, a in written
        ],
    }
    async with serve([echo, refund]) as durable:
        chat = OpenAIChat(durable)
        assert len(chat.tools()) == 2
        paused = await asyncio.to_thread(chat.run_sync, message)
        assert [one.arguments for one in paused.pending] == [{"amount": 7}]
        turn = await OpenAIChat(durable).resume(paused.results.id, {2: True})
    assert turn.messages[0] == paused.messages[0]
    assert json.loads(turn.messages[2]["content"])["data"] == "refunded 7"


async def test_what_cannot_travel_is_refused(client):
    durable = TemporalOrchestrator(Orchestrator([echo]), client)
    with pytest.raises(TypeError, match="give it to create_worker"):
        await durable.run([Call("", "echo")], deps=object())
    with pytest.raises(TypeError, match="a Caller or a string, not dict"):
        await durable.run([Call("", "echo")], caller={"id": "ann", "token": "t"})
    with pytest.raises(ValueError, match="max_value_size"):
        TemporalOrchestrator(Orchestrator(), client, max_value_size=5_000_000)


async def test_a_worker_that_cannot_plan_fails_the_batch_with_the_cause(serve):
    def deps(caller):
        raise OSError("the pool is closed")

    async with serve([echo], {"deps": deps}) as durable:
        with pytest.raises(RuntimeError, match="the pool is closed"):
            await durable.run([Call("", "echo")])


# The SDK leaves `run` unawaited when a workflow fails in its constructor.
@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
async def test_a_worker_refuses_a_format_that_it_does_not_know(serve, monkeypatch):
    monkeypatch.setattr("toolweave_adapters.temporal._connection.VERSION", 99)
    async with serve([echo]) as durable:
        with pytest.raises(RuntimeError, match="in format 99"):
            await durable.run([Call("", "echo")])
    gc.collect()


async def test_endless_waits_fit_in_a_timer(serve):
    local = Orchestrator([tool(echo, confirm=True)], approval_ttl=float("inf"))
    async with serve(local) as durable:
        paused = await durable.run([Call("", "echo")], timeout=float("inf"))
        assert outcomes(await durable.resume(paused.id, {1: True})) == [None]


async def test_a_batch_that_is_replayed_at_every_step_and_every_query(serve):
    world = World()
    local = Orchestrator(world.tools(), approve=approve)
    async with serve(local, {"max_cached_workflows": 0}) as durable:
        for seed in (2003, 2008, 2009, 2011):
            world.reset()
            case = make_case(seed, 20)
            async with durable.start(case) as batch:
                finished = [event.position async for event in batch if event.kind == "finished"]
            assert sorted(finished) == list(range(1, len(case) + 1))
            assert (outcomes(batch.results), world.cells) == serial(case).outcome


async def test_a_key_finishes_a_call_that_was_refused_for_a_passing_reason(serve):
    runs, limit = [], Limit(rate=1, per=2, max_wait=0)
    send = tool(lambda: runs.append(1), name="send", confirm=False, limit=limit)
    calls = [Call("", "send")] * 2
    async with serve([send]) as durable:
        assert outcomes(await durable.run(calls, key="limited")) == [None, "rate_limited"]
        await asyncio.sleep(2)
        assert outcomes(await durable.run(calls, key="limited")) == [None, None]
    assert len(runs) == 2


async def test_a_provider_adapter_takes_a_stream(serve):
    def chunk(delta, finish=None):
        choice = {"index": 0, "delta": delta, "finish_reason": finish}
        return {"object": "chat.completion.chunk", "choices": [choice]}

    async def stream():
        function = {"name": "echo", "arguments": '{"value"'}
        yield chunk({"tool_calls": [{"index": 0, "id": "a", "function": function}]})
        yield chunk({"tool_calls": [{"index": 0, "function": {"arguments": ": 7}"}}]})
        yield chunk({}, "tool_calls")

    async with serve([echo]) as durable, OpenAIChat(durable).start(stream()) as batch:
        kinds = [event.kind async for event in batch]
    assert kinds[-2:] == ["started", "finished"]
    assert json.loads(batch.turn.messages[1]["content"])["data"] == 7


async def test_the_client_outlasts_passing_faults_of_the_server(serve, client, monkeypatch):
    outdated = b"temporal.server.api.errordetails.v1.CurrentBranchChangedFailure"
    faults = [
        RPCError("away", RPCStatusCode.UNAVAILABLE, b""),
        RPCError("tokens don't match", RPCStatusCode.INVALID_ARGUMENT, outdated),
    ]
    fetch = client.workflow_service.get_workflow_execution_history

    async def flaky(*arguments, **options):
        if faults:
            raise faults.pop()
        return await fetch(*arguments, **options)

    monkeypatch.setattr(client.workflow_service, "get_workflow_execution_history", flaky)
    async with serve([echo]) as durable:
        assert outcomes(await durable.run([Call("", "echo", {"value": 1})])) == [1]
    assert not faults


async def test_a_read_sees_a_write_that_this_worker_never_heard_of(serve):
    balances = [100]

    @tool(reads="account", cache=60)
    async def balance():
        return balances[-1]

    async with serve([balance]) as durable:
        before = await durable.run([Call("a", "balance", {})], caller="ann")
        balances.append(0)  # as on another worker
        after = await durable.run([Call("a", "balance", {})], caller="ann")
    assert (before[0].value, after[0].value) == (100, 0)
