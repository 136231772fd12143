"""What works in pydantic works as a tool's type hint."""

import enum
import json
import os
import re
import subprocess
import sys
from datetime import date
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Literal

import anyio
import pytest
from pydantic import (
    AliasChoices,
    AliasPath,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    WrapValidator,
    field_validator,
    model_validator,
)
from pydantic.dataclasses import dataclass
from typing_extensions import Doc

from support.batches import calls, codes, starts
from support.virtual_time import virtual
from toolweave import Call, Orchestrator, Sensitive, Verbatim, tool
from toolweave.lowlevel import Refusal

REFUSED = object()


def echo_of(hint, default=...):
    def echo(x):
        return x

    echo.__annotations__["x"] = hint
    echo.__defaults__ = None if default is ... else (default,)
    return tool(echo, reads=[])


def given(hint, value, default=...):
    try:
        return echo_of(hint, default).signature.validate({"x": value})["x"]
    except Refusal:
        return REFUSED


class State(enum.Enum):
    OPEN = "open"

    @classmethod
    def _missing_(cls, value):
        return cls.__members__.get(str(value).upper())


class Tagged(BaseModel):
    tags: list[str]
    count: int = 0

    @field_validator("tags", mode="before")
    @classmethod
    def split(cls, tags):
        return tags.split(",") if isinstance(tags, str) else tags


class Renamed(BaseModel):
    name: str = ""

    @model_validator(mode="before")
    @classmethod
    def old_key(cls, data):
        return {"name": data["title"]} if "title" in data else data


class Camel(BaseModel):
    model_config = ConfigDict(populate_by_name=True)
    page_size: int = Field(alias="pageSize")


class Chosen(BaseModel):
    n: int = Field(validation_alias=AliasChoices("n", "number", AliasPath("inner", "n")))


@dataclass(config=ConfigDict(populate_by_name=True))
class Span:
    start: int = Field(alias="from")


Price = Annotated[int, BeforeValidator(lambda text: text.removeprefix("$"))]


@pytest.mark.parametrize(
    ("hint", "value", "expected"),
    [
        (Annotated[Literal["open"], BeforeValidator(str.lower)], "OPEN", "open"),
        (Annotated[Literal["open"], BeforeValidator(str.lower)], "SHUT", REFUSED),
        (Annotated[str, WrapValidator(lambda value, inner: inner(str(value)))], 5, "5"),
        (list[Price], ["$3", "4"], [3, 4]),
        (list[State], ["Open"], [State.OPEN]),
        (State | None, "shut", REFUSED),
        (Tagged, {"tags": "a,b"}, Tagged(tags=["a", "b"])),
        (Tagged, {"tags": "a,b", "count": True}, REFUSED),
        (Renamed, {"title": "a"}, Renamed(name="a")),
        (Renamed, '{"name": "a"}', Renamed(name="a")),
        (Renamed, {"nmae": "a"}, REFUSED),
        (Camel, {"page_size": 1}, Camel(pageSize=1)),
        (Camel, {"page_size": True}, REFUSED),
        (Camel, {"page_size": 1, "pageSize": 2}, REFUSED),
        (Camel, {}, REFUSED),
        (Chosen, {"number": "1"}, Chosen(n=1)),
        (Chosen, {"inner": {"n": 1}}, Chosen(n=1)),
        (Span, {"start": 1}, Span(1)),
        (Path, 5, REFUSED),
        (re.RegexFlag, 10, re.IGNORECASE | re.MULTILINE),
        (Annotated[str, Field(coerce_numbers_to_str=True)], 5, "5"),
    ],
)
def test_the_users_own_validators_and_aliases_apply(hint, value, expected):
    assert given(hint, value) == expected


@pytest.mark.parametrize(
    ("hint", "text", "expected"),
    [
        (bool, "True", True),
        (bool | None, "False", False),
        (int | None, "None", None),
        (date | None, "None", None),
        (str | None, "None", "None"),
        (bool | str, "True", "True"),
        (Literal["a"] | None, "None", None),
        (list[str | None], "['é', None]", ["é", None]),
        (dict[str, float], "{'é': -1.5}", {"é": -1.5}),
        (int, "True", REFUSED),
        (int, "None", REFUSED),
        (list[int], "[1_000]", REFUSED),
        (list[int], "[1 + 1]", REFUSED),
        (list[str], r"['C:\new']", REFUSED),
        (dict[str, int], "{'a': 1, 'a': 2}", REFUSED),
        (list[int], "[" * 5000, REFUSED),
    ],
)
def test_pythons_spelling_is_read_where_no_text_fits(hint, text, expected):
    assert given(hint, text) == expected


def test_an_own_validator_loses_no_digit():
    made = echo_of(Annotated[Decimal, BeforeValidator(lambda value: value)])
    (result,) = Orchestrator([made]).run_sync([Call("a", "echo", '{"x": 0.12345678901234567890}')])
    assert result.value == Decimal("0.12345678901234567890")


def test_null_is_left_out_only_if_the_type_does_not_take_it():
    assert given(Price, None, default=7) == 7
    assert given(Annotated[str | None, BeforeValidator(str.lower)], None, default="a") is REFUSED


def test_none_as_text_is_left_out_only_where_no_text_fits():
    assert given(int, "None", default=7) == 7
    assert given(Literal["a"], "None", default="a") is REFUSED


def send(
    sender: Annotated[Verbatim, Field(alias="from")],
    pin: Annotated[Sensitive, Field(validation_alias=AliasChoices("PIN", "code"))] = "",
    copies: int = Field(1, alias="cc", gt=0),
):
    return [sender, pin, copies]


def test_a_parameters_alias_is_the_models_name_for_it():
    made = tool(send, writes="mail:{sender}", confirm=lambda sender: sender == "boss")
    assert list(made.schema["properties"]) == ["from", "PIN", "cc"]
    assert made.secrets == {"pin", "PIN", "code"}
    batch = calls(
        ("send", {"from": "{{call:9}}", "code": "1", "cc": "2"}),
        ("send", {"from": "a", "cc": 0}),
        ("send", {"from": "b", "PIN": "1", "code": "2"}),
        ("send", {"from": "boss"}),
    )
    results = Orchestrator([made]).run_sync(batch)
    assert results[0].value == ["{{call:9}}", "1", 2]
    assert "cc: Input should be greater than 0" in results[1].error.message
    assert codes(results)[2] == "invalid_arguments"
    assert Orchestrator([made]).run_sync(batch[3:])[0].error.code == "needs_approval"


@virtual
async def test_a_reference_under_an_alias_keeps_its_order():
    @tool(reads=[])
    async def slow():
        await anyio.sleep(1)
        return "a"

    @tool(writes="doc:{name}", confirm=False)
    async def put(name: Annotated[str, Field(alias="id")]):
        await anyio.sleep(1)

    batch = calls("slow", ("put", {"id": "{{call:1}}"}), ("put", {"id": "a"}))
    assert starts(await Orchestrator([slow, put]).run(batch)) == [0, 1, 2]


@pytest.mark.parametrize(
    "hint",
    [
        Annotated[int, "In cents"],
        Annotated[int, Doc("In cents")],
        Annotated[int, "In cents"] | None,
        Annotated[int, "other", Field(description="In cents")],
    ],
)
def test_a_description_in_the_hint(hint):
    assert echo_of(hint).schema["properties"]["x"]["description"] == "In cents"


class Range(BaseModel):
    high: float = float("inf")


@pytest.mark.parametrize(
    ("hint", "default"), [(Range, Range()), (float, float("nan")), (int, object())]
)
def test_a_default_that_json_cannot_say_is_not_shown(hint, default):
    assert "default" not in json.dumps(echo_of(hint, default).schema, allow_nan=False)


def test_the_schema_is_the_same_in_every_process():
    program = """
from pydantic import BaseModel
from toolweave import tool
KINDS = {"bug", "task", "epic", "story"}
class Filter(BaseModel):
    kinds: dict[str, set[str]] = {"a": KINDS}
def find(kinds: set[str] = KINDS, filters: list[Filter] = [Filter()]) -> Filter: ...
print(tool(find).schema, tool(find).returns, tool(find, schema={"required": KINDS}).schema)
"""
    seen = {
        subprocess.check_output(
            [sys.executable, "-c", program], env=os.environ | {"PYTHONHASHSEED": n}
        )
        for n in "12"
    }
    assert len(seen) == 1


def defined(signature):
    scope = {}
    exec(
        "from __future__ import annotations\n"
        "from typing import Annotated, Optional\n"
        "from toolweave import Depends\n"
        f"def act({signature}) -> Missing: return getattr(x, 'position', x)",
        scope,
    )
    return tool(scope["act"], reads=[])


@pytest.mark.parametrize(
    "signature",
    [
        "x: Context",
        "x: toolweave.Context[shop.Deps] | None = None",
        "x: Annotated[orm.Session[int], Depends(lambda: 1)]",
        "x: Optional[Session] = Depends(lambda: 1)",
    ],
)
def test_a_hint_that_is_not_needed_need_not_resolve(signature):
    assert Orchestrator([defined(signature)]).run_sync([Call("a", "act")])[0].value == 1


@pytest.mark.parametrize("signature", ["x: list[Order]", "x: Annotated[str, Order(1)]"])
def test_a_hint_that_is_needed_must_resolve(signature):
    with pytest.raises(TypeError, match="'Order' is not defined"):
        defined(signature)
