"""A turn with `run_script` in it: order, streaming, pauses and final answers, in every format."""

import json
from functools import partial

import anyio
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from adapters.providers.test_agent_loop import fetch, says, talk
from support.request_rules import tools_in
from support.shop import Shop
from support.wires import ANTHROPIC, BEDROCK, CHAT, RESPONSES, STREAMS, WIRES, every
from toolweave import MemoryJournal, SQLiteJournal, tool
from toolweave_adapters._providers.draft import WrittenCall
from toolweave_adapters._providers.script_source import ScriptSource

Session = pytest.importorskip("toolweave_adapters.scripts").Session

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("loopback_only")]

both_ways = pytest.mark.parametrize("way", ["whole", "stream"])


def script(code, id="s"):
    return id, "run_script", {"code": code}


def note(text):
    return text, "note", {"text": text}


def refund(number):
    return f"r{number}", "refund", {"order_id": number}


def source(wire, way, calls, cut=False):
    return (
        wire.whole(calls, "", cut)
        if way == "whole"
        else list(wire.stream(calls, "", cut, every(7)))
    )


def written(shop):
    return [entry[1] for entry in shop.writes]


def codes(turn):
    return [result.error and result.error.code for result in turn.results]


def approving(turn):
    return {request.key: True for request in turn.pending}


@both_ways
@pytest.mark.parametrize("wire", STREAMS, ids=repr)
async def test_direct_calls_keep_their_order_around_scripts(wire, way):
    shop = Shop()
    calls = [note("a"), script("x = 'b'\nnote(x)\n1 + 1"), ("n", "now", {})]
    calls += [("c", "note", {"text": "{{call:3:now}}"}), script("note(x + 'd')", "t")]
    turn = await wire.adapter(shop.orchestrator, scripts=True).run(source(wire, way, calls))
    exchanges = wire.check(turn.messages)
    assert written(shop) == ["a", "b", "noon", "bd"] and exchanges[1].answer["data"]["value"] == 2
    assert [(one.id, one.name, one.arguments) for one in exchanges] == calls
    assert [result.position for result in turn.results] == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("reference", ["{{call:1}}", "{{call:2}}", "{{call:n}}"])
async def test_a_reference_never_reaches_across_a_script(reference):
    calls = [("n", "now", {}), script("1"), ("o", "now", {}), ("e", "echo", {"value": reference})]
    turn = await CHAT.adapter(Shop().orchestrator, scripts=True).run(CHAT.whole(calls))
    assert codes(turn) == [None, None, None, "invalid_reference"]


@both_ways
@pytest.mark.parametrize(
    "failing",
    [script("1 / 0"), ("s", "run_script", {"source": "1"}), ("s", "note", {"text": []})],
    ids=["script", "arguments", "write"],
)
async def test_after_a_failure_later_writes_and_scripts_are_skipped(way, failing):
    shop = Shop()
    calls = [failing, script("note('a')", "t"), note("b"), ("n", "now", {})]
    turn = await CHAT.adapter(shop.orchestrator, scripts=True).run(source(CHAT, way, calls))
    assert codes(turn)[1:] == ["skipped", "skipped", None] and not shop.writes
    assert failing[2].keys() == {"code"} or codes(turn)[0] == "invalid_arguments"


@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
@pytest.mark.parametrize("wire", [CHAT, RESPONSES, ANTHROPIC, BEDROCK], ids=repr)
async def test_reads_start_while_the_script_is_written_and_writes_after(wire, anyio_backend):
    shop = Shop()
    code = f'order = get_order(7)\nprint("é\\n")\nnote(order["tracking_no"])\n# {"." * 60} END\n'

    async def stream():
        for event in wire.stream([script(code)], split=every(3)):
            with anyio.fail_after(20):
                while "..." in json.dumps(event) and not shop.ran:
                    await anyio.sleep(0.001)
            assert not shop.writes
            yield event

    async with wire.adapter(shop.orchestrator, scripts=True).start(stream()) as batch:
        events = [event async for event in batch]
    assert shop.ran == [("get_order", 7), ("note", "T7")]
    assert wire.check(batch.turn.messages)[0].answer["data"]["output"] == "é\n\n"
    assert [event.name for event in events if event.kind == "finished"] == ["get_order", "note"]


@both_ways
@pytest.mark.parametrize("wire", WIRES, ids=repr)
async def test_no_write_runs_in_a_turn_that_ran_out_of_tokens(wire, way):
    shop = Shop()
    calls = [script("note('a')\n"), note("b"), script("note('c')", "t")]
    turn = await wire.adapter(shop.orchestrator, scripts=True).run(source(wire, way, calls, True))
    assert turn.cut_off and all(codes(turn)) and not shop.writes
    assert len(wire.check(turn.messages)) == 3


@pytest.mark.parametrize("ending", ["silence", "dropped", "cancel"])
@pytest.mark.parametrize("wire", [CHAT, ANTHROPIC], ids=repr)
async def test_a_streamed_script_cut_short_anywhere_writes_nothing(wire, ending):
    events = list(wire.stream([script("now()\nnote('a')\nnow()\n"), note("b")], split=every(12)))

    async def stream(count):
        for event in events[:count]:
            yield event
        if ending == "dropped":
            raise ConnectionResetError
        if ending == "cancel":
            batch.cancel()
            await anyio.sleep_forever()

    for count in range(1, len(events)):
        shop = Shop()
        batch = wire.adapter(shop.orchestrator, scripts=True).start(stream(count))
        try:
            async with batch:
                pass
        except ConnectionResetError:
            assert ending == "dropped"
        exchanges = wire.check(batch.turn.messages)
        assert batch.turn.cut_off and not shop.writes, count
        assert not any(one.answer["ok"] for one in exchanges)
    assert len(exchanges) == 2


hang = tool(anyio.sleep_forever, name="hang", reads="note:")


async def test_a_cancelled_script_says_what_it_wrote_and_nothing_runs_after_it():
    shop = Shop(hang)
    response = CHAT.whole([script("note('a')\nhang()\nnote('b')"), note("c")])
    async with CHAT.adapter(shop.orchestrator, scripts=True).start(response) as batch:
        async for event in batch:
            if event.name == "hang":
                batch.cancel()
    stopped, later = CHAT.check(batch.turn.messages)
    assert written(shop) == ["a"] and "note" in stopped.answer["message"]
    assert later.answer["error"] == "cancelled"


@pytest.mark.parametrize("first", [script("hang()"), ("h", "hang", {})], ids=["script", "call"])
async def test_a_timeout_is_for_the_whole_turn(first):
    shop = Shop(hang)
    response = CHAT.whole([first, script("note('a')", "t"), note("b")])
    turn = await CHAT.adapter(shop.orchestrator, scripts=True).run(response, timeout=0.1)
    assert codes(turn)[1:] == ["cancelled"] * 2 and len(CHAT.check(turn.messages)) == 3
    assert not shop.writes


@both_ways
@pytest.mark.parametrize("wire", [CHAT, BEDROCK], ids=repr)
async def test_every_step_can_pause_and_resume_elsewhere_and_none_runs_twice(wire, way, tmp_path):
    def elsewhere():
        shops.append(Shop(journal=SQLiteJournal(tmp_path / "journal.db")))
        return wire.adapter(shops[-1].orchestrator, scripts=True)

    shops = []
    calls = [refund(1), script("note('a')\nrefund(2)\nnote('b')"), note("c"), refund(3), note("d")]
    turn = await elsewhere().run(source(wire, way, calls), caller="ann", attachment=lambda: "mine")
    asked = []
    while turn.pending:
        assert len(wire.check(turn.messages)) == 5
        asked.append(turn.pending[0].arguments["order_id"])
        resume = partial(elsewhere().resume, turn.results.id, approving(turn), caller="ann")
        turn, again = await resume(), await resume()
        assert codes(again) == codes(turn) and again.results.id == turn.results.id
    assert asked == [1, 2, 3] and codes(turn) == [None] * 5 and turn.results.attachment == "mine"
    assert [one for shop in shops for one in written(shop)] == [1, "a", 2, "b", "c", 3, "d"]


async def test_later_steps_keep_the_turns_restrictions_after_a_pause():
    shop = Shop()
    adapter = CHAT.adapter(shop.orchestrator, scripts=True)
    paused = await adapter.run(CHAT.whole([script("refund(1)"), note("a")]), only={"refund"})
    async with adapter.start_resume(paused.results.id, approving(paused)) as batch:
        kinds = [event.kind async for event in batch if event.name == "refund"]
    assert codes(batch.turn) == [None, "permission_denied"] and kinds[-2:] == [
        "started",
        "finished",
    ]


@both_ways
async def test_a_turn_repeated_under_its_key_writes_once(way):
    shop = Shop(journal=MemoryJournal())
    adapter = CHAT.adapter(shop.orchestrator, scripts=True)
    calls = [script("note('a')\nrefund(1)"), note("b"), script("note('c')", "t")]
    paused = await adapter.run(source(CHAT, way, calls), key="job")
    await adapter.resume(paused.results.id, approving(paused))
    turn = await adapter.run(CHAT.whole(calls), key="job")
    assert codes(turn) == [None] * 3 and written(shop) == ["a", 1, "b", "c"]


async def test_a_session_keeps_variables_between_turns():
    orchestrator = Shop().orchestrator
    adapter, session = CHAT.adapter(orchestrator, scripts=True), Session(orchestrator)
    await adapter.run(CHAT.whole([script("x = 6")]), session=session)
    turns = [await adapter.run(CHAT.whole([script("x * 7")]), session=s) for s in (session, None)]
    assert CHAT.check(turns[0].messages)[0].answer["data"]["value"] == 42
    assert not turns[1].results[0].ok


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "stream"])
@pytest.mark.parametrize("wire", WIRES, ids=repr)
async def test_the_loop_keeps_a_session_and_ends_on_a_final_answer(wire, stream):
    model = says(
        [script("order = get_order(7)")], [script("final_answer(order['tracking_no'])", "t")]
    )
    options = {"scripts": "only", "final_answer": True}
    run, requests = await talk(wire, Shop().orchestrator, model, adapter=options, stream=stream)
    assert (run.stop, run.text, len(requests)) == ("answered", "T7", 2)
    assert len(wire.check(run.messages)) == 2 and "T7" in json.dumps(run.messages[-1])
    ((name, _, schema, _),) = tools_in(wire, requests[0])
    assert name == "run_script" and "get_order(" in json.dumps(schema)


async def test_outside_content_that_a_script_read_makes_later_writes_ask():
    shop = Shop(fetch)
    run, _ = await talk(
        CHAT, shop.orchestrator, says([script("fetch()")], [note("a")]), scripts=True
    )
    assert (run.stop, shop.writes) == ("needs_approval", [])


async def test_a_script_that_only_the_loop_offered_can_be_resumed():
    shop = Shop()
    model = says([script("refund(1)"), note("a")])
    run, _ = await talk(CHAT, shop.orchestrator, model, scripts=True, approve=True)
    assert (run.stop, written(shop)) == ("answered", [1, "a"])


async def test_scripts_run_only_where_they_were_offered():
    shop = Shop()
    turn = await CHAT.adapter(shop.orchestrator).run(CHAT.whole([script("note('a')")]))
    assert codes(turn) == ["unknown_tool"] and not shop.writes


@settings(derandomize=True, deadline=None, max_examples=150, database=None)
@given(st.text('n\\\n"a😀', max_size=30), st.integers(1, 9), st.booleans())
def test_streamed_code_is_decoded_up_to_its_last_whole_line(code, size, escaped):
    decoder, call = ScriptSource(), WrittenCall({}, "s", "run_script", None)
    for piece in every(size)(json.dumps({"code": code}, ensure_ascii=escaped)):
        decoder.add(call, piece)
    assert decoder.take() == code[: code.rfind("\n") + 1]


@pytest.mark.parametrize("paused", [script("refund(1)"), refund(1)], ids=["script", "call"])
async def test_a_turn_cancelled_as_it_starts_or_resumes_writes_nothing(paused):
    shop = Shop()
    adapter = CHAT.adapter(shop.orchestrator, scripts=True)
    calls = [paused, script("note('a')", "t")]
    async with adapter.start(CHAT.whole(calls[::-1])) as started:
        started.cancel()
    turn = await adapter.run(CHAT.whole(calls))
    async with adapter.start_resume(turn.results.id, approving(turn)) as resumed:
        resumed.cancel()
    assert not shop.writes
    for batch in (started, resumed):
        assert [one.answer["ok"] for one in CHAT.check(batch.turn.messages)] == [False, False]
