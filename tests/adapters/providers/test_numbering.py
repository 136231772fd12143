"""Which call a reference means, once repeats are dropped or a `run_batch` is opened."""

from decimal import Decimal
from typing import Annotated

import pytest
from pydantic import BaseModel

from support.shop import Shop
from support.wires import CHAT
from toolweave import Orchestrator, Verbatim, tool
from toolweave_adapters import OpenAIChat

pytestmark = pytest.mark.anyio

ORDER = ("a", "get_order", {"order_id": 7})


async def test_an_echo_runs_once_and_a_twin_twice(wire, play):
    shop = Shop()
    calls = [(id, "note", {"text": "hi"}) for id in "aab"]
    _, exchanges = await play(wire.adapter(shop.orchestrator), calls)
    assert [one.id for one in exchanges] == ["a", "b"] and len(shop.writes) == 2


@pytest.mark.parametrize(
    ("reference", "value"),
    [
        ("{{call:1.id}}", 7),
        ("{{call:3}}", "noon"),  # only if the echo is counted is there a third call before it
        ("{{call:2:now}}", "noon"),
        ("{{call:2:get_order.id}}", 7),
        ("{{call:b}}", "noon"),
        ("{{call:2}}", None),  # the echo, or the call after it
        ("{{call:3:get_order}}", None),
        ("{{call:4}}", None),
    ],
)
async def test_dropping_an_echo_never_shifts_a_reference(reference, value):
    calls = [ORDER, ORDER, ("b", "now", {}), ("c", "echo", {"value": reference})]
    turn = await OpenAIChat(Shop().orchestrator).run(CHAT.whole(calls))
    last = CHAT.check(turn.messages)[-1]
    assert (last.answer.get("data"), last.arguments) == (value, {"value": reference})
    assert value or last.answer["error"] == "invalid_reference"


async def test_a_reference_to_an_id_that_two_calls_have_is_refused():
    calls = [ORDER, ("a", "now", {}), ("c", "echo", {"value": "{{call:a}}"})]
    turn = await OpenAIChat(Shop().orchestrator).run(CHAT.whole(calls))
    assert "two different calls" in turn.results[2].error.message


async def test_renumbering_keeps_verbatim_text_and_every_digit():
    @tool(reads=[])
    async def pay(memo: Annotated[str, Verbatim], when: str, amount: Decimal) -> str:
        return f"{memo} {when} {amount}"

    text = '{"memo": "{{call:3}}", "when": "{{call:3}}", "amount": 0.12345678901234567890123}'
    calls = [ORDER, ORDER, ("b", "now", {}), ("c", "pay", text)]
    turn = await OpenAIChat(Shop(pay).orchestrator).run(CHAT.whole(calls))
    assert turn.results[-1].value == "{{call:3}} noon 0.12345678901234567890123"


async def test_renumbering_changes_only_what_the_orchestrator_takes_for_a_reference():
    class File(BaseModel):
        body: Verbatim
        title: str

    @tool(reads=[])
    async def save(files: list[File]) -> list[File]:
        return files

    files = [{"body": "{{call:3}} {{call:99}}", "title": "{{call:3}} {{call:b is plain"}]
    calls = [ORDER, ORDER, ("b", "now", {}), ("c", "save", {"files": files})]
    turn = await OpenAIChat(Shop(save).orchestrator).run(CHAT.whole(calls))
    assert turn.results[-1].value == [File(body=files[0]["body"], title="noon {{call:b is plain")]


def batch_of(*calls):
    return {"calls": [{"name": name, "arguments": arguments} for name, arguments in calls]}


@pytest.mark.parametrize("envelope", [True, False])
async def test_run_batch_counts_references_in_its_own_list(wire, play, envelope):
    inner = batch_of(("get_order", {"order_id": 7}), ("echo", {"value": "{{call:1.tracking_no}}"}))
    calls = [("a", "now", {}), ("b", "run_batch", inner), ("c", "get_order", {"order_id": 8})]
    calls += [("d", "echo", {"value": "{{call:3.id}}"}), ("e", "echo", {"value": "{{call:2}}"})]
    adapter = wire.adapter(Shop().orchestrator, run_batch=True, envelope=envelope)
    turn, exchanges = await play(adapter, calls)

    assert wire.definitions(adapter.tools())[-1][0] == "run_batch"
    second = exchanges[1].answer["data"][1]
    assert (second["data"] if envelope else second) == "T7"
    assert turn.results[4].value == 8
    assert turn.results[5].error.code == "invalid_reference"


@pytest.mark.parametrize(
    ("labels", "reference", "value"),
    [
        ("ay", "{{call:a}}", "first"),  # not the call outside that has the same id
        ("xy", "{{call:y}}", "second"),  # nor the one in the other run_batch
        ("12", "{{call:2}}", "second"),
        ("01", "{{call:1}}", None),  # the first by position, the second by label
        ("yy", "{{call:y}}", None),
    ],
)
async def test_labels_in_run_batch_never_bind_to_another_call(labels, reference, value):
    other = {"calls": [{"id": "y", "name": "now", "arguments": {}}]}
    inner = batch_of(*(("echo", {"value": one}) for one in ("first", "second", reference)))
    for entry, label in zip(inner["calls"], labels, strict=False):
        entry["id"] = label
    calls = [ORDER, ("b", "run_batch", other), ("c", "run_batch", inner)]
    last = (await OpenAIChat(Shop().orchestrator).run(CHAT.whole(calls))).results[-1]
    assert last.value == value and (value or last.error.code == "invalid_reference")


@pytest.mark.parametrize(
    "arguments",
    [{}, {"calls": []}, {"calls": "[{"}, {"calls": [{"name": "note"}, {"tool": "now"}]}, "{"],
)
async def test_a_malformed_run_batch_runs_nothing(arguments):
    shop = Shop()
    turn = await OpenAIChat(shop.orchestrator).run(CHAT.whole([("a", "run_batch", arguments)]))
    (one,) = CHAT.check(turn.messages)
    assert one.answer["error"] == "invalid_arguments" and not shop.ran


async def test_calls_in_run_batch_are_checked_and_approved_as_usual():
    shop = Shop()
    chat = OpenAIChat(shop.orchestrator)
    inner = batch_of(("refund", {"order_id": 7}), ("get_order", {"order_id": "x"}), ("now", {}))
    turn = await chat.run(CHAT.whole([("a", "run_batch", inner)]), only=["refund", "get_order"])
    refund, order, now = CHAT.check(turn.messages)[0].answer["data"]
    assert (refund["error"], order["error"], now["ok"]) == (
        "needs_approval",
        "invalid_arguments",
        False,
    )
    assert not shop.ran

    turn = await chat.resume(turn.results.id, {1: True})
    assert CHAT.check(turn.messages)[0].answer["data"][0]["data"] == "refunded"


@pytest.mark.parametrize(
    ("written", "ran"),
    [
        ("a=on a=off a=on", "a=on a=off a=on"),
        ("a=on a=off a=on a=on", "a=on a=off a=on"),
        ("a=on b=off a=on", "a=on b=off"),
        ("a a=on a", "a a=on a"),
        ("a=on a a=on", "a=on a"),
    ],
)
async def test_a_repeat_after_a_conflicting_write_is_no_echo(wire, play, written, ran):
    @tool(writes="lamp:{lamp}", confirm=False)
    async def switch(lamp: str, to: str) -> str:
        return f"{lamp}={to}"

    look = tool(lambda lamp: lamp, name="look", reads="lamp:{lamp}")
    given = [dict(zip(["lamp", "to"], one.split("="), strict=False)) for one in written.split()]
    calls = [("call_0", "switch" if "to" in one else "look", one) for one in given]
    _, exchanges = await play(wire.adapter(Orchestrator([switch, look])), calls)
    assert [one.answer["data"] for one in exchanges] == ran.split()


async def test_an_id_that_a_call_and_its_later_repeat_share_names_neither():
    again = [("a", "note", {"text": text}) for text in "xyx"]
    calls = [*again, ("e", "echo", {"value": "{{call:a}}"})]
    turn = await OpenAIChat(Shop().orchestrator).run(CHAT.whole(calls))
    assert "two different calls" in turn.results[3].error.message


async def test_without_references_text_is_only_text(wire, play):
    text = "my template {{call:1}}, {{raw:call:1}} and {{call:9"
    inner = batch_of(("echo", {"value": text}))
    calls = [ORDER, ORDER, ("b", "echo", {"value": text}), ("c", "run_batch", inner)]
    orchestrator = Shop().orchestrator
    by_adapter, _ = await play(wire.adapter(orchestrator, references=False), calls)
    by_run, _ = await play(wire.adapter(orchestrator), calls, references=False)
    assert [r.value for r in (*by_adapter.results[1:], *by_run.results[1:])] == [text] * 4


async def test_renumbering_keeps_the_escape():
    calls = [ORDER, ORDER, ("b", "now", {}), ("c", "echo", {"value": "{{raw:call:3}} {{call:3}}"})]
    turn = await OpenAIChat(Shop().orchestrator).run(CHAT.whole(calls))
    assert turn.results[-1].value == "{{call:3}} noon"
