"""What particular servers are known to send or to refuse."""

import json

import pytest

from adapters.providers.test_oddities import NOTE, ORDER, deltas, play
from support.shop import Shop
from support.wires import ANTHROPIC, BEDROCK, CHAT, GEMINI, SIGNATURE, VERTEX

pytestmark = pytest.mark.anyio

UNNAMED = [(None, "get_order", {"order_id": 7}), (None, "refund", {"order_id": 7})]


@pytest.mark.parametrize("form", [GEMINI.whole, GEMINI.stream, VERTEX.stream])
@pytest.mark.parametrize("vertex", [True, False])
async def test_missing_ids_are_repaired_unless_vertex_left_them_out(form, vertex):
    adapter = GEMINI.adapter(Shop().orchestrator)
    sign, id = ({"createTime": "2027-01-02T00:00:00Z"}, set()) if vertex else ({}, {"id"})
    sent = form(UNNAMED)
    paused = await adapter.run(sent | sign if type(sent) is dict else [one | sign for one in sent])
    for turn in (paused, await adapter.resume(paused.results.id, {2: True})):
        calls, answers = (message["parts"] for message in turn.messages)
        assert [set(part["functionCall"]) for part in calls] == [{"name", "args"} | id] * 2
        assert [set(part["functionResponse"]) for part in answers] == [
            {"name", "response"} | id
        ] * 2
        assert len({result.id for result in turn.results}) == 2


async def test_a_reason_that_stands_for_none_neither_ends_nor_spoils_a_stream():
    chat, gemini = list(CHAT.stream([NOTE])), list(GEMINI.stream([NOTE]))
    for event in chat[:-1]:
        event["choices"][0]["finish_reason"] = "null"
    gemini[0]["candidates"][0]["finishReason"] = "FINISH_REASON_UNSPECIFIED"
    for wire, events in ((CHAT, chat), (GEMINI, gemini)):
        assert (await play(wire, events))[0] == [("note", "hi")]
        assert not (await play(wire, events[:-1]))[0]


@pytest.mark.parametrize("required", [True, False])
async def test_a_chat_stream_without_a_finish_reason(required):
    shop = Shop()
    chat = CHAT.adapter(shop.orchestrator)
    chat.require_finish_reason = required
    turn = await chat.run(list(CHAT.stream([ORDER, NOTE]))[:-1])
    order, note = CHAT.check(turn.messages)
    assert order.answer["ok"] and note.answer["ok"] == bool(shop.writes) == (not required)
    assert not required or ("finish_reason" in turn.cut_off and turn.cut_off in note.text)


@pytest.mark.parametrize("ending", ["mid-call", "no arguments", "length", "dropped", "empty"])
async def test_every_other_sign_of_a_cut_counts_where_no_finish_reason_is_required(ending):
    def stream():
        if ending != "empty":
            last = {"mid-call": '{"text": "h', "no arguments": ""}.get(ending, "{}")
            yield from list(CHAT.stream([NOTE, ("c", "note", last)]))[:-1]
        if ending == "length":
            yield CHAT.chunk({}, "length")
        if ending == "dropped":
            raise ConnectionResetError

    shop = Shop()
    chat = CHAT.adapter(shop.orchestrator)
    chat.require_finish_reason = False
    batch = chat.start(stream())
    try:
        async with batch:
            pass
    except ConnectionResetError:
        assert ending == "dropped"
    assert batch.turn.cut_off and not shop.writes


async def test_vllm_calls_it_a_normal_end_when_tokens_run_out_in_a_call():
    stream = deltas((0, "a", "note", '{"text": "first"}'), (1, "b", "echo", '{"value": "sec'))
    ran, turn, (_, cut) = await play(CHAT, stream)
    assert not ran and turn.cut_off and "cut off" in cut.answer["message"]


@pytest.mark.parametrize("repeated", [True, False])
async def test_litellm_thinking_goes_back_as_it_was_signed(repeated):
    def piece(text, signature=""):
        return {"type": "thinking", "thinking": text, "signature": signature}

    hidden = {"type": "redacted_thinking", "data": "abc"}
    pieces = [piece("Let "), piece("me."), piece("Let me." * repeated, SIGNATURE), hidden]
    pieces += [piece("Again."), piece("", SIGNATURE), piece("Never signed")]
    thinking = [CHAT.chunk({"thinking_blocks": [one], "reasoning_text": "ab"}) for one in pieces]
    _, turn, _ = await play(CHAT, [*thinking, *CHAT.stream([ORDER])])
    message = turn.messages[0]
    signed = [piece("Let me.", SIGNATURE), hidden, piece("Again.", SIGNATURE)]
    assert (message["thinking_blocks"], message["reasoning_text"]) == (signed, "ab" * 7)


async def test_what_anthropics_sdk_gathers_from_a_stream_that_broke_off_is_cut_off():
    import anthropic
    import httpx2

    events = list(ANTHROPIC.stream([NOTE, ("c", "note", '{"text": "the first half')]))[:-3]
    body = "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events)
    transport = httpx2.MockTransport(lambda _: httpx2.Response(200, text=body))
    client = anthropic.Anthropic(
        api_key="none", base_url="http://127.0.0.1", http_client=httpx2.Client(transport=transport)
    )
    with client, client.messages.stream(model="m", max_tokens=9, messages=[]) as stream:
        message = stream.get_final_message()
    assert message.stop_reason is None
    for source in (message, message.to_dict()):
        ran, turn, exchanges = await play(ANTHROPIC, source)
        assert not ran and turn.cut_off and len(exchanges) == 2


def bedrock(*blocks, reason="tool_use"):
    """A stream of `(start, deltas)`."""
    events = []
    for index, (start, pieces) in enumerate(blocks):
        at = {"contentBlockIndex": index}
        events += [{"contentBlockStart": {"start": start, **at}}] if start is not None else []
        events += [{"contentBlockDelta": {"delta": piece, **at}} for piece in pieces]
        events.append({"contentBlockStop": at})
    return [*events, {"messageStop": {"stopReason": reason}}]


BLANK = (None, [{"text": ""}])
HEADER = {"toolUseId": "functions.echo:0", "name": "echo"}
HALVES = [{"toolUse": {"input": '{"value"'}}, {"toolUse": {"input": ": 1}"}}]
THOUGHT = {"reasoningContent": {"text": "Hm."}}
ONE_CALL = {
    "blank text between": [BLANK, (None, [THOUGHT]), BLANK, ({"toolUse": HEADER}, HALVES), BLANK],
    "header in the delta": [(None, [{"toolUse": HEADER}, *HALVES])],
    "empty start": [({}, [{"toolUse": HEADER | HALVES[0]["toolUse"]}, HALVES[1]])],
    "one index": [(None, [THOUGHT, {"text": "Hi"}, {"toolUse": HEADER}, *HALVES, {"text": "."}])],
    "citation without text": [
        (None, [{"citation": {"title": "a"}}]),
        ({"toolUse": HEADER}, HALVES),
    ],
}


@pytest.mark.parametrize("case", ONE_CALL)
async def test_bedrock_streams_that_all_mean_one_call(case):
    ran, turn, (one,) = await play(BEDROCK, bedrock(*ONE_CALL[case]))
    assert ran == [("echo", 1)] and one.id == HEADER["toolUseId"]
    assert "citationsContent" not in json.dumps(turn.messages)


async def test_a_bedrock_call_whose_header_boto3_dropped_is_answered():
    ran, _, (one,) = await play(BEDROCK, bedrock((None, HALVES)))
    assert not ran and one.answer["error"] == "unknown_tool"


async def test_blank_text_does_not_vouch_for_the_call_before_it():
    whole = BEDROCK.whole([("a", "echo", {})], cut=True)
    whole["output"]["message"]["content"].append({"text": ""})
    for source in (whole, bedrock(({"toolUse": HEADER}, []), BLANK, reason="max_tokens")):
        ran, _, (one,) = await play(BEDROCK, source)
        assert not ran and "cut off" in one.answer["message"]
