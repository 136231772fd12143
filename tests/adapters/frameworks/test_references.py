"""In every framework, a call can use another's value."""

import json
import shlex
from typing import Annotated

import pytest
from pydantic import BaseModel, BeforeValidator

from adapters.frameworks.shop import DECLARE, Shop, append
from toolweave import Call, Orchestrator, Quote, Sensitive, Verbatim, tool

pytestmark = [pytest.mark.anyio, pytest.mark.timeout(20)]


@pytest.mark.parametrize("cap", [None, 1])
async def test_a_reference_fills_an_int_parameter(framework, cap):
    shop = Shop()
    refund = {"order": "{{call:1.id}}", "cents": "{{call:1:get_order.cents}}"}
    outcome = await framework(shop.tools, declare=DECLARE, cap=cap).run(
        [("get_order", {"order": 7}), ("refund", refund), append("{{call:2}}!")]
    )
    assert shop.log == ["get 7", "refund 7 1250"]
    assert outcome.texts[2] == "refunded 1250"
    assert shop.notes == {"a": "refunded 1250!"}


async def test_a_whole_value_keeps_its_type(framework):
    def numbers() -> list[int]:
        return [1, 2, 3]

    def digits() -> str:
        return "42"

    def show(values: list[int], label: str) -> str:
        return f"{label!r} {sum(values)}"

    outcome = await framework([numbers, digits, show]).run(
        [("numbers", {}), ("digits", {}), ("show", {"values": "{{call:1}}", "label": "{{call:2}}"})]
    )
    assert outcome.texts[3] == "'42' 6"


async def test_each_repeats_a_call(framework):
    shop = Shop()
    outcome = await framework(shop.tools, declare=DECLARE).run(
        [("get_order", {"order": 7}), ("refund", {"order": 7, "cents": "{{call:1.lines[each]}}"})]
    )
    assert json.loads(outcome.texts[2]) == ["refunded 1", "refunded 2", "refunded 3"]


async def test_the_frameworks_coercions_still_apply(framework):
    def ship(to: Annotated[list[str], BeforeValidator(str.split)], fast: bool, n: int = 2) -> str:
        return f"{to} {fast} {n}"

    outcome = await framework([ship]).run([("ship", {"to": "a b", "fast": "yes"})])
    assert outcome.texts == {1: "['a', 'b'] True 2"}


async def test_a_verbatim_parameter_is_not_scanned(framework):
    shop = Shop()
    await framework(shop.tools, declare={"append": {"marks": {"text": Verbatim}}}).run(
        [append("{{call:9}}")]
    )
    assert shop.notes == {"a": "{{call:9}}"}


async def test_a_verbatim_field_of_a_model_is_not_scanned(framework):
    class Page(BaseModel):
        body: Verbatim

    def publish(page: Page, copies: int) -> str:
        return page.body

    # Not every framework can put a call that has references to a person.
    app = framework([publish], ask=["publish"])
    page = {"page": {"body": "{{call:9}}"}, "copies": 1}
    assert (await app.run([("publish", page)])).asked == {1: page}
    assert (await app.resume({1: True})).texts == {1: "{{call:9}}"}


async def test_marks_in_a_tools_hints_count(framework):
    def name() -> str:
        return "a; b"

    def shell(command: Annotated[str, Quote(shlex.quote)], label: Verbatim, pin: Sensitive) -> str:
        return f"{label} {command}"

    shared = Orchestrator()
    given = {"command": "cat {{call:1}}", "label": "{{call:9}}", "pin": "x8842x"}
    outcome = await framework([name, shell], orchestrator=shared).run(
        [("name", {}), ("shell", given)]
    )
    assert outcome.texts[2] == "{{call:9}} cat 'a; b'"
    records = json.dumps(await shared.journal.audit())
    assert "cat 'a; b'" in records and "x8842x" not in records


async def test_a_list_from_a_reference_claims_each_of_its_keys(framework):
    shop = Shop()

    def names() -> list[str]:
        return ["a", "b"]

    def stamp(names: list[str] | None) -> list[str]:
        return [shop.append(name, "x") for name in names]

    declare = {"names": {"reads": []}, "stamp": {"writes": "note:{names}"}, "read": DECLARE["read"]}
    outcome = await framework([names, stamp, shop.read], declare=declare).run(
        [("names", {}), ("stamp", {"names": "{{call:1}}"}), ("read", {"name": "b"})]
    )
    assert outcome.texts[3] == "x"


async def test_without_references_arguments_are_plain_data(framework):
    def echo(text: str) -> str:
        return text

    calls = [("echo", {"text": "a"}), ("echo", {"text": "{{call:1}} {{call:"})]
    texts = (await framework([echo], references=False).run(calls)).texts
    assert texts[2] == "{{call:1}} {{call:"


async def test_an_escaped_reference_arrives_as_text(framework):
    def echo(text: str) -> str:
        return text

    written = {"text": "{{raw:call:1}}"}
    (direct,) = await Orchestrator([tool(echo, reads=[])]).run([Call("a", "echo", written)])
    assert (await framework([echo]).run([("echo", written)])).texts == {1: direct.value}
    assert direct.value == "{{call:1}}"
