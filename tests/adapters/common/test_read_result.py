"""The model reads the rest of a clipped value, under the rules that the value had."""

import re

import pytest

from support.shop import Shop
from support.wires import CHAT, WIRES
from toolweave import ToolError, tool
from toolweave_adapters._common.read_result import ClippedValues

pytestmark = pytest.mark.anyio

LOG = "".join(f'<line {n}> "é"\n' for n in range(500))


def adapter_for(wire=CHAT, fn=lambda: LOG, **marks):
    shop = Shop(tool(fn, name="log", reads=[], **marks))
    return wire.adapter(shop.orchestrator, read_result=True, max_result_size=1000)


async def clip(adapter, wire=CHAT, **options):
    """The arguments that the clip mark of a new result tells the model to use."""
    turn = await adapter.run(wire.whole([("a", "log", {})]), **options)
    id, offset = re.search(
        r"read_result\(id='(\w+)', offset=(\d+)\)", wire.check(turn.messages)[0].text
    ).groups()
    return {"id": id, "offset": int(offset)}


async def read(adapter, arguments, wire=CHAT, **options):
    turn = await adapter.run(wire.whole([("b", "read_result", arguments)]), **options)
    return wire.check(turn.messages)[0].answer


@pytest.mark.parametrize("untrusted", [False, True])
@pytest.mark.parametrize("wire", WIRES, ids=repr)
async def test_pages_give_the_whole_value_and_are_not_clipped(wire, untrusted):
    adapter = adapter_for(wire, untrusted=untrusted)
    assert [name for name, *_ in wire.definitions(adapter.tools())][-2:] == ["log", "read_result"]
    arguments = await clip(adapter, wire)
    text = LOG[: arguments["offset"]]
    while arguments["offset"] is not None:
        answer = await read(adapter, arguments, wire, only=["log"])
        assert ("untrusted" in answer) == untrusted and "clipped" not in answer
        text, arguments["offset"] = text + answer["data"]["text"], answer["data"]["next_offset"]
    assert text == LOG


async def test_a_search_lists_every_place_in_pages():
    adapter = adapter_for()
    arguments, found = await clip(adapter) | {"offset": 0, "search": "<LINE 25"}, []
    while arguments["offset"] is not None:
        page = (await read(adapter, arguments))["data"]
        found, arguments["offset"] = found + page["matches"], page["next_offset"]
    assert [one["offset"] for one in found] == [m.start() for m in re.finditer("<line 25", LOG)]
    assert all("<line 25" in one["text"] for one in found)


async def test_a_long_error_can_be_read_too():
    def fail():
        raise ToolError(LOG)

    adapter = adapter_for(fn=fail)
    answer = await read(adapter, await clip(adapter) | {"search": "line 250>"})
    assert len(answer["data"]["matches"]) == 1


async def test_a_caller_reads_only_its_own_values():
    adapter = adapter_for()
    arguments = await clip(adapter, caller="ann")
    answers = [await read(adapter, arguments, caller=who) for who in ("ann", "bob", None)]
    assert [answer["ok"] for answer in answers] == [True, False, False]


async def test_a_sensitive_value_is_withheld_from_an_untrusted_conversation():
    adapter = adapter_for(sensitive=True)
    arguments = await clip(adapter)
    assert (await read(adapter, arguments))["ok"]
    assert (await read(adapter, arguments, untrusted=True))["error"] == "permission_denied"

    by_reference = [
        ("a", "echo", {"value": arguments["id"]}),
        ("b", "read_result", {"id": "{{call:1}}"}),
    ]
    assert not (await adapter.run(CHAT.whole(by_reference), untrusted=True)).results[1].ok


async def test_a_write_that_takes_an_untrusted_page_asks():
    adapter = adapter_for(untrusted=True)
    calls = [("a", "read_result", await clip(adapter))]
    calls.append(("b", "note", {"text": "{{call:1:read_result.text}}"}))
    assert [request.name for request in (await adapter.run(CHAT.whole(calls))).pending] == ["note"]


def test_the_store_forgets_what_was_used_longest_ago():
    store = ClippedValues(1000, capacity=35_000)
    marks = {"untrusted": True, "sensitive": False}
    ids = [store.keep(letter * 10_000, None, **marks) for letter in "abcad"]
    kept = [store.tool_for({"id": id}) == "read_untrusted_result" for id in ids]
    assert kept == [True, False, True, True, True]
    assert store.keep("x" * 40_000, None, **marks) is None
