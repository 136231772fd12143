"""A turn's way in every format, whole or streamed: repairs, cuts, pauses and events."""

import json

import anyio
import pytest

import toolweave
from support.shop import Shop
from support.wires import ANTHROPIC, BEDROCK, CHAT, GEMINI, RESPONSES, SIGNATURE, WIRES
from toolweave import Call, Orchestrator, tool
from toolweave_adapters import OpenAIChat

pytestmark = pytest.mark.anyio

ORDER = ("a", "get_order", {"order_id": 7})


async def test_a_chain_is_answered_in_call_order(wire, play):
    calls = [ORDER, ("b", "echo", {"value": "{{call:1:get_order.tracking_no}}"}), ("c", "nope", {})]
    turn, (order, echoed, unknown) = await play(wire.adapter(Shop().orchestrator), calls)

    assert order.answer.keys() == {"ok", "data", "source", "timestamp"}
    assert (echoed.answer["data"], echoed.answer["source"]) == ("T7", "echo")
    assert echoed.arguments == calls[1][2]
    assert unknown.answer["error"] == "unknown_tool"
    assert unknown.answer.keys() == {"ok", "error", "message", "retryable", "suggestion"}
    assert unknown.flagged is not False and not order.flagged
    assert (SIGNATURE in json.dumps(turn.messages)) == (wire is not CHAT)
    assert "On it." in json.dumps(turn.messages)


async def test_a_turn_without_calls_is_just_the_answer(wire, play):
    turn, exchanges = await play(wire.adapter(Shop().orchestrator), [])
    assert not exchanges and not turn.results and turn.cut_off is None
    assert "On it." in json.dumps(turn.messages)


async def test_missing_and_repeated_ids_are_repaired_alike(wire, play):
    adapter = wire.adapter(Shop().orchestrator)
    ids = ["", "k", "k", ""] if wire.needs_ids else ["k"] * 4
    calls = [(id, "echo", {"value": n}) for n, id in enumerate(ids)]
    turn, exchanges = await play(adapter, calls)
    _, again = await play(adapter, calls)

    assert [one.answer["data"] for one in exchanges] == [0, 1, 2, 3]
    assert [one.id for one in exchanges] == [result.id for result in turn.results]
    assert {one.id for one in exchanges} & {one.id for one in again} == {"k"}


async def test_a_turn_repeated_under_its_key_writes_once(wire, play):
    shop = Shop(journal=toolweave.MemoryJournal())
    first, _ = await play(wire.adapter(shop.orchestrator), [("", "note", {})], key="job-1")
    second, _ = await play(wire.adapter(shop.orchestrator), [("", "note", {})], key="job-1")
    assert first.messages == second.messages and len(shop.writes) == 1


@pytest.mark.parametrize(
    "broken", ['{"value": ', "[1]", "NaN", '{"value": 1e999}', '{"value": "\\ud800"}']
)
@pytest.mark.parametrize("wire", [CHAT, RESPONSES, ANTHROPIC, BEDROCK], ids=repr)
async def test_broken_arguments_are_replaced_in_the_history(wire, play, broken):
    _, (one, two) = await play(wire.adapter(Shop().orchestrator), [("x", "echo", broken), ORDER])
    assert (one.arguments, one.answer["error"]) == ({}, "invalid_arguments")
    assert two.answer["ok"]


async def test_a_tool_that_changes_its_arguments_does_not_change_the_history(wire, play):
    @tool(reads=[])
    async def drain(values: object) -> None:
        values.clear()

    _, (one,) = await play(wire.adapter(Orchestrator([drain])), [("a", "drain", {"values": [1]})])
    assert one.answer["ok"] and one.arguments == {"values": [1]}


async def test_no_write_runs_in_a_turn_that_ran_out_of_tokens(wire, play):
    shop = Shop()
    calls = [ORDER, ("b", "note", {"text": "x"}), ("c", "note", {"text": "y"})]
    turn, (order, first, _) = await play(wire.adapter(shop.orchestrator), calls, cut=True)
    assert order.answer["ok"] and first.answer["error"] == "cancelled"
    assert turn.cut_off and not shop.writes


@pytest.mark.parametrize("wire", [ANTHROPIC, BEDROCK], ids=repr)
async def test_a_call_that_was_cut_off_does_not_run_on_its_defaults(wire, play):
    shop = Shop()
    _, (one,) = await play(wire.adapter(shop.orchestrator), [("a", "echo", {})], cut=True)
    assert "cut off" in one.answer["message"] and not shop.ran


async def test_names_are_mapped_there_and_back(wire, play):
    def named(name):
        return tool(lambda value=None: [name, value], name=name, reads=[])

    names = ["files/read", "files_read", "files.read", "x" * 200, "x" * 201, "天気", "9lives"]
    adapter = wire.adapter(Orchestrator(map(named, names)))
    shown = [name for name, *_ in wire.definitions(adapter.tools())]
    calls = [(f"k{n}", name, {}) for n, name in enumerate(shown)]
    calls.append(("z", shown[1], {"value": f"{{{{call:1:{shown[0]}[0]}}}}"}))
    _, exchanges = await play(adapter, calls)

    assert shown[1] == "files_read" and len(set(shown)) == len(names)
    assert [one.answer["data"][0] for one in exchanges[:-1]] == names
    assert exchanges[-1].answer["data"] == ["files_read", "files/read"]
    backwards = wire.adapter(Orchestrator(map(named, names[::-1])))
    assert [name for name, *_ in wire.definitions(backwards.tools())] == shown[::-1]


@pytest.mark.parametrize("name", ["", "now<|channel|>x", "n" * 500])
async def test_a_garbled_name_runs_nothing_and_leaves_valid_history(wire, play, name):
    shop = Shop()
    _, (one,) = await play(wire.adapter(shop.orchestrator), [("a", name, {"value": 1})])
    assert one.answer["error"] == "unknown_tool" and not shop.ran


async def test_a_pause_is_valid_history_and_resumes_elsewhere(wire, play, tmp_path):
    first, second = (
        Shop(journal=toolweave.SQLiteJournal(tmp_path / "journal.db")) for _ in range(2)
    )
    calls = [ORDER, ("", "refund", {"order_id": "{{call:1.id}}"}), ("c", "refund", {"order_id": 8})]
    paused, waiting = await play(wire.adapter(first.orchestrator), calls, attachment=lambda: "mine")
    assert waiting[1].answer["error"] == "needs_approval"
    assert paused.pending[0].arguments == {"order_id": 7}

    adapter = wire.adapter(second.orchestrator)
    again = await adapter.resume(paused.results.id, {2: True})
    assert [request.position for request in again.pending] == [3]
    turn = await adapter.resume(paused.results.id, {3: False})

    order, approved, denied = wire.check(turn.messages)
    assert (approved.id, approved.answer["data"]) == (waiting[1].id, "refunded")
    assert order == waiting[0] and denied.answer["error"] == "denied"
    assert turn.messages[0] == paused.messages[0] and len(turn.messages) == len(paused.messages)
    assert second.ran == [("refund", 7)] and turn.results.attachment == "mine"


async def test_resuming_with_the_wrong_adapter_says_so_and_loses_nothing():
    shop = Shop()
    chat = OpenAIChat(shop.orchestrator)
    paused = await chat.run(CHAT.whole([("a", "refund", {"order_id": 7})]))
    with pytest.raises(ValueError, match="started by OpenAIChat"):
        await GEMINI.adapter(shop.orchestrator).resume(paused.results.id, {1: True})
    assert (await chat.resume(paused.results.id, {1: True})).results[0].ok
    assert len(shop.writes) == 1


def test_run_sync_and_resume_sync(wire):
    adapter = wire.adapter(Shop().orchestrator)
    paused = adapter.run_sync(wire.stream([ORDER, ("b", "refund", {"order_id": 7})]))
    turn = adapter.resume_sync(paused.results.id, {2: True})
    assert [one.answer["ok"] for one in wire.check(turn.messages)] == [True, True]


def test_calls_reads_without_running(wire):
    shop = Shop()
    adapter = wire.adapter(shop.orchestrator)
    for source in (wire.whole([ORDER]), list(wire.stream([ORDER]))):
        (call,) = adapter.calls(source)
        assert call in (Call(*ORDER), Call("a", "get_order", '{"order_id": 7}'))
    assert not shop.ran


async def test_another_formats_input_is_named_as_such(wire):
    adapter = wire.adapter(Shop().orchestrator)
    for other in WIRES:
        if other is not wire:
            for source in (
                other.whole([ORDER]),
                list(other.stream([ORDER])),
                other.stream([ORDER]),
            ):
                with pytest.raises(ValueError, match=wire.adapter.__name__):
                    await adapter.run(source)
    with pytest.raises(ValueError, match="overloaded"):
        await adapter.run({"error": {"message": "overloaded"}})
    with pytest.raises(TypeError, match="not str"):
        await adapter.run("hello")


@pytest.mark.parametrize("name", ["functions.now", "default_api:now", "functions.now:0"])
async def test_a_models_own_namespace_is_taken_off(wire, play, name):
    calls = [("a", name, {}), ("b", "echo", {"value": "{{call:1:now}}"}), ("c", "github.now", {})]
    _, (now, echoed, other) = await play(wire.adapter(Shop().orchestrator), calls)
    assert (now.name, echoed.answer["data"], other.answer["error"]) == (
        "now",
        "noon",
        "unknown_tool",
    )


async def test_a_resumed_turn_has_events(wire):
    adapter = wire.adapter(Shop().orchestrator)
    paused = await adapter.run(wire.whole([ORDER, ("b", "refund", {"order_id": 7})]))
    decisions = {request.key: True for request in paused.pending}
    async with adapter.start_resume(paused.results.id, decisions) as batch:
        events = [(event.kind, event.name) async for event in batch]
    assert events[-2:] == [("started", "refund"), ("finished", "refund")]
    assert wire.check(batch.turn.messages)[1].answer["data"] == "refunded"
    assert batch.turn.usage == paused.usage


async def test_one_call_of_a_turn_can_be_cancelled_and_progress_is_passed_on():
    @tool(reads=[])
    async def crawl(context: toolweave.Context) -> None:
        context.progress("page 1")
        await anyio.sleep_forever()

    adapter = OpenAIChat(Shop(crawl).orchestrator)
    async with adapter.start(CHAT.whole([("c", "crawl", {}), ORDER])) as batch:
        async for event in batch:
            if event.kind == "progress":
                batch.cancel(event.position)
    assert [result.ok for result in batch.results] == [False, True]


async def test_a_generator_that_relays_events_may_be_closed_by_another_task():
    slow = tool(anyio.sleep_forever, name="slow", reads=[])
    batch = OpenAIChat(Orchestrator([slow])).start(CHAT.whole([("a", "slow", {})]))

    async def relay():
        async with batch:
            async for event in batch:
                yield event

    async def close():
        await events.aclose()

    await anext(events := relay())
    async with anyio.create_task_group() as group:
        group.start_soon(close)
    assert batch.results[0].error.code == "cancelled"


async def test_a_whole_turn_cancelled_at_once_is_answered_and_runs_nothing(wire):
    shop = Shop()
    async with wire.adapter(shop.orchestrator).start(wire.whole([("a", "note", {})])) as batch:
        batch.cancel()
    assert wire.check(batch.turn.messages)[0].answer["error"] == "cancelled" and not shop.ran
