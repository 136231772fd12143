"""What is particular to one format, or to some of the servers that speak it."""

import json

import pytest
from pydantic import TypeAdapter

from support.shop import Shop
from support.wires import ANTHROPIC, BEDROCK, CHAT, GEMINI, RESPONSES, VERTEX, every
from toolweave_adapters._providers.detect import detect

pytestmark = pytest.mark.anyio

ORDER = ("a", "get_order", {"order_id": 7})
NOTE = ("b", "note", {"text": "hi"})


async def play(wire, source):
    shop = Shop()
    turn = await wire.adapter(shop.orchestrator).run(source)
    return shop.ran, turn, wire.check(turn.messages)


def deltas(*entries, reason="tool_calls"):
    """A stream of `(index, id, name, fragment)`."""
    calls = [
        {"index": i, "id": id, "function": {"name": n, "arguments": a}} for i, id, n, a in entries
    ]
    return [*(CHAT.chunk({"tool_calls": [call]}) for call in calls), CHAT.chunk({}, reason)]


ONE, TWO = '{"value": 1}', '{"value": 2}'
BOTH = {
    "interleaved": [
        (0, "a", "echo", ""),
        (1, "b", "echo", TWO[:4]),
        (0, None, None, ONE),
        (1, None, None, TWO[4:]),
    ],
    "no index": [
        (None, "a", "echo", ONE[:4]),
        (None, None, None, ONE[4:]),
        (None, "b", "echo", TWO),
    ],
    "no index, by id": [
        (None, "a", "echo", ""),
        (None, "b", "echo", ""),
        (None, "b", "", TWO),
        (None, "a", "", ONE),
    ],
    "name with each fragment": [
        (0, "a", "echo", ""),
        (0, "a", "echo", ONE[:4]),
        (0, "a", "echo", ONE[4:]),
        (1, "b", "echo", TWO),
    ],
    "new id with each fragment": [
        (0, "a", "echo", ONE[:4]),
        (0, "x", "echo", ONE[4:]),
        (0, "b", "echo", TWO),
    ],
    "header again at the end": [
        (0, "a", "echo", ONE),
        (0, "a", "echo", ""),
        (1, "b", "echo", TWO),
        (1, "", "echo", ""),
    ],
    "index zero, no ids, headers apart": [
        (0, "", "echo", ""),
        (0, "", "", ONE),
        (0, "", "echo", ""),
        (0, "", "", TWO),
    ],
    "empty object first": [
        (0, "a", "echo", "{}"),
        (0, None, None, ONE),
        (1, "b", "echo", "{}" + TWO),
    ],
    "name last": [
        (0, "a", None, ONE),
        (0, None, "echo", None),
        (1, "b", None, ""),
        (1, None, "echo", TWO),
    ],
    "objects": [(0, "a", "echo", {"value": 1}), (1, "b", "echo", {"value": 2})],
    "everything again at the end": [
        (0, "a", "echo", ONE),
        (1, "b", "echo", TWO),
        (0, "a", "echo", ONE),
        (1, "b", "echo", TWO),
    ],
}


@pytest.mark.parametrize("case", BOTH)
async def test_chat_streams_that_all_mean_two_calls(case):
    ran, turn, exchanges = await play(CHAT, deltas(*BOTH[case], reason="stop"))
    assert ran == [("echo", 1), ("echo", 2)] and len(exchanges) == 2 and turn.cut_off is None


@pytest.mark.parametrize("size", [1, 12, 100])
async def test_text_after_the_arguments_fails_the_call_however_it_is_cut(size):
    calls = [("a", "echo", ONE + TWO), ("b", "note", {"text": "got {{call:1}}"})]
    ran, _, (first, _) = await play(CHAT, list(CHAT.stream(calls, split=every(size))))
    assert "more text follows" in first.answer["message"] and first.arguments == {}
    assert all(name != "note" for name, _ in ran)


async def test_a_character_cut_in_two_is_put_together():
    ran, *_ = await play(
        CHAT, deltas((0, "a", "echo", '{"value": "\ud83d'), (0, "", "", '\ude00"}'))
    )
    assert ran == [("echo", "😀")]


async def test_a_later_normal_reason_does_not_undo_a_cut():
    ran, turn, _ = await play(CHAT, [*CHAT.stream([NOTE], cut=True), CHAT.chunk({}, "stop")])
    assert not ran and turn.cut_off == "length"


async def test_a_refusal_stops_writes():
    whole = CHAT.whole([NOTE])
    whole["choices"][0]["message"]["refusal"] = "No."
    responses = RESPONSES.whole([NOTE], "x")
    responses["output"][1]["content"] = [{"type": "refusal", "refusal": "No."}]
    stream = [CHAT.chunk({"refusal": "No."}), *CHAT.stream([NOTE])]
    for wire, source in ((CHAT, whole), (CHAT, stream), (RESPONSES, responses)):
        ran, turn, _ = await play(wire, source)
        assert not ran and turn.cut_off == "refusal"


async def test_only_the_first_choice_runs():
    other = CHAT.chunk({"tool_calls": [{"index": 0, "id": "z", "function": {"name": "note"}}]})
    other["choices"][0]["index"] = 1
    ran, *_ = await play(CHAT, [other, *CHAT.stream([ORDER])])
    assert ran == [("get_order", 7)]


async def test_free_text_calls_are_answered_and_never_dispatched():
    custom = {"name": "note", "input": "{}"}
    message = {"role": "assistant", "tool_calls": [{"id": "a", "type": "custom", "custom": custom}]}
    item = {"type": "custom_tool_call", "call_id": "a", **custom}
    for wire, source in ((CHAT, message), (RESPONSES, [item])):
        ran, turn, (one,) = await play(wire, source)
        assert not ran and "free text" in one.answer["message"]
    assert turn.messages[0] == item and turn.messages[1]["type"] == "custom_tool_call_output"


async def test_a_legacy_function_call_becomes_a_tool_call():
    ran, *_ = await play(
        CHAT, {"role": "assistant", "function_call": {"name": "now", "arguments": ""}}
    )
    assert ran == [("now",)]


async def test_responses_items_survive_a_plain_model_dump():
    from openai.types.responses import ResponseFunctionToolCall

    caller = {"type": "program", "caller_id": "p"}
    item = RESPONSES.whole([ORDER])["output"][1] | {"async": True, "caller": caller}
    model = ResponseFunctionToolCall.model_validate(item)
    for source in (model, model.model_dump()):
        _, turn, _ = await play(RESPONSES, [source])
        assert turn.messages[0] == item and turn.messages[1]["caller"] == caller


async def test_responses_items_go_back_with_the_nulls_that_an_input_needs_and_no_others():
    from openai.types.responses import ResponseOutputItem

    text = {"type": "output_text", "text": "Hi", "annotations": []}
    items = [
        {"type": "code_interpreter_call", "container_id": "c", "code": "1", "outputs": None},
        {"type": "web_search_call", "action": {"type": "search", "query": "q"}},
        {"type": "message", "role": "assistant", "content": [text]},
    ]
    items = [item | {"id": "i", "status": "completed"} for item in items]
    models = TypeAdapter(list[ResponseOutputItem]).validate_python(items)
    for source in (models, [one.model_dump() for one in models]):
        assert (await RESPONSES.adapter(Shop().orchestrator).run(source)).messages == items


@pytest.mark.parametrize("missing", ["added", "done", "output_item"])
async def test_a_responses_stream_without_some_item_events(missing):
    events = [
        event for event in RESPONSES.stream([ORDER, NOTE], "Hi") if missing not in event["type"]
    ]
    ran, turn, _ = await play(RESPONSES, events)
    assert len(ran) == 2 and turn.messages[:4] == RESPONSES.whole([ORDER, NOTE], "Hi")["output"]


async def test_an_incomplete_item_in_a_bare_output_list_stops_writes():
    output = RESPONSES.whole([NOTE, ORDER])["output"]
    output[-1]["status"] = "incomplete"
    ran, turn, _ = await play(RESPONSES, output)
    assert not ran and turn.cut_off == "incomplete"


async def test_a_toolsets_member_is_not_taken_for_our_tool():
    message = ANTHROPIC.whole([NOTE])
    message["content"][1]["toolset_name"] = "browser"
    ran, turn, (one,) = await play(ANTHROPIC, message)
    assert not ran and (one.name, one.answer["error"]) == ("note", "unknown_tool")
    assert turn.messages[1]["content"][0]["toolset_name"] == "browser"


FALLBACK = {"type": "fallback", "from": {"model": "a"}, "to": {"model": "b"}}


async def test_calls_before_a_fallback_are_withdrawn():
    calls = [NOTE, ORDER, ("c", "echo", {"value": "{{call:1:get_order.id}}"})]
    message = ANTHROPIC.whole([*calls, ("d", "echo", {"value": "{{call:1}}"})])
    message["content"].insert(2, FALLBACK)
    ran, turn, exchanges = await play(ANTHROPIC, message)
    assert ran == [("get_order", 7), ("echo", 7)] and turn.messages[0]["content"][1] == FALLBACK
    assert exchanges[-1].answer["error"] == "invalid_reference"


@pytest.mark.parametrize("incomplete", [True, False])
async def test_a_fallback_in_a_stream_reuses_an_index_and_stops_the_write(incomplete):
    *first, stop, _, _ = ANTHROPIC.stream([NOTE])
    handover = [
        {"type": "content_block_start", "index": 1, "content_block": FALLBACK},
        {"type": "content_block_stop", "index": 1},
    ]
    _, *second = ANTHROPIC.stream([ORDER])
    events = [*first, stop | {"incomplete": incomplete}, *handover, *second]
    ran, turn, exchanges = await play(ANTHROPIC, events)
    assert ran == [("get_order", 7)] and [one.id for one in exchanges] == ["a"]
    assert FALLBACK in turn.messages[0]["content"]


@pytest.mark.parametrize(("reason", "kept"), [("pause_turn", True), ("max_tokens", False)])
async def test_a_server_call_without_its_result_is_kept_only_in_a_paused_turn(reason, kept):
    message = ANTHROPIC.whole([], "Searching.") | {"stop_reason": reason}
    message["content"].append({"type": "server_tool_use", "id": "s", "name": "now", "input": {}})
    ran, turn, _ = await play(ANTHROPIC, message)
    assert not ran and ("server_tool_use" in json.dumps(turn.messages)) == kept


@pytest.mark.parametrize("value", [{"$ref": "#/a"}, 2**60 + 1])
async def test_gemini_gets_as_text_what_it_would_misread(value):
    _, turn, (one,) = await play(GEMINI, GEMINI.whole([("a", "echo", {"value": value})]))
    assert isinstance(turn.messages[1]["parts"][0]["functionResponse"]["response"]["output"], str)
    assert one.answer["data"] == value


async def test_gemini_in_each_spelling_that_its_sdk_dumps():
    from google.genai.types import Content, GenerateContentResponse

    response = GenerateContentResponse.model_validate(GEMINI.whole([ORDER, NOTE], "Hi"))
    content = response.candidates[0].content
    for source in (response.model_dump(), response.to_json_dict(), response.candidates[0], content):
        ran, turn, _ = await play(GEMINI, source)
        assert len(ran) == 2 and Content.model_validate(turn.messages[0]) == content
    assert detect(response.to_json_dict()) is GEMINI.adapter


async def test_a_read_that_streams_in_with_a_filters_verdict_does_not_run():
    event = GEMINI.whole([ORDER])
    event["candidates"][0]["finishReason"] = "SAFETY"
    ran, turn, (call,) = await play(GEMINI, [event])
    assert (ran, turn.cut_off, call.answer["error"]) == ([], "SAFETY", "cancelled")


async def test_a_blocked_prompt_is_a_turn_that_was_cut_off():
    blocked = {"promptFeedback": {"blockReason": "SAFETY"}}
    for source in (blocked, [blocked], {"candidates": [{"finishReason": "SAFETY"}]}):
        _, turn, _ = await play(GEMINI, source)
        assert (turn.messages, turn.cut_off) == ([], "SAFETY")


@pytest.mark.parametrize("path", ["$.value[999999999]", "$[0]", "value", "$" + ".a" * 999])
async def test_vertex_pieces_that_do_not_fit_fail_their_call(path):
    events = list(VERTEX.stream([("a", "echo", {"value": 1}), ORDER]))
    events[1]["candidates"][0]["content"]["parts"][0]["functionCall"]["partialArgs"][0][
        "jsonPath"
    ] = path
    ran, _, (one, _) = await play(VERTEX, events)
    assert ran == [("get_order", 7)] and "do not fit" in one.answer["message"]


async def test_bedrock_bytes_and_server_calls_survive_a_stream_and_a_pause():
    use = {"toolUseId": "s", "name": "now", "type": "server_tool_use"}
    blocks = [
        (None, [{"reasoningContent": {"redactedContent": data}} for data in (b"\xff", b"\x00")]),
        ({"toolUse": use}, [{"toolUse": {"input": '{"a": 1}'}}]),
        ({"toolResult": {"toolUseId": "s"}}, [{"toolResult": [{"text": "noon"}]}]),
    ]
    events = []
    for index, (start, pieces) in enumerate(blocks, 10):
        at = {"contentBlockIndex": index}
        events += [{"contentBlockStart": {"start": start, **at}}] if start else []
        events += [{"contentBlockDelta": {"delta": piece, **at}} for piece in pieces]
        events.append({"contentBlockStop": at})
    events += BEDROCK.stream([("a", "refund", {"order_id": 7})])
    shop = Shop()
    adapter = BEDROCK.adapter(shop.orchestrator)
    paused = await adapter.run({"stream": events})
    turn = await adapter.resume(paused.results.id, {1: True})

    assert shop.ran == [("refund", 7)] and len(BEDROCK.check(turn.messages)) == 1
    assert turn.messages[0]["content"][:3] == [
        {"reasoningContent": {"redactedContent": b"\xff\x00"}},
        {"toolUse": use | {"input": {"a": 1}}},
        {"toolResult": {"toolUseId": "s", "content": [{"text": "noon"}]}},
    ]


async def test_bedrock_status_can_be_left_out():
    adapter = BEDROCK.adapter(Shop().orchestrator)
    adapter.error_status = False
    (one,) = BEDROCK.check((await adapter.run(BEDROCK.whole([("a", "nope", {})]))).messages)
    assert not one.flagged and not one.answer["ok"]
