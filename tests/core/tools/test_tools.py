import functools
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from decimal import Decimal
from enum import Enum
from typing import Annotated, Any, Literal

import pytest
from pydantic import BaseModel, ConfigDict, Field, field_validator

from support.batches import calls, codes
from toolweave import Call, Context, Limit, Orchestrator, tool


class Colour(Enum):
    RED = "red"


class Line(BaseModel):
    sku: str
    count: int = 1


class Strict(BaseModel):
    model_config = ConfigDict(strict=True)
    day: date


class Open(BaseModel):
    model_config = ConfigDict(extra="allow")


class Tree(BaseModel):
    child: "Tree | list[Tree] | int | None" = None


@dataclass
class Point:
    x: float


def given(hint, text, default=...):
    def echo(x):
        return x

    echo.__annotations__["x"] = hint
    echo.__defaults__ = None if default is ... else (default,)
    call = Call("a", "echo", f'{{"x": {text}}}')
    return Orchestrator([tool(echo, reads=[])]).run_sync([call])[0]


@pytest.mark.parametrize(
    ("hint", "text", "expected"),
    [
        (int, '"3"', 3),
        (int, "3.0", 3),
        (int, str(2**70), 2**70),
        (float, "3", 3.0),
        (float, '"2.5"', 2.5),
        (bool, '"false"', False),
        (list[int], '"[1, \\"2\\"]"', [1, 2]),
        (dict[str, int], '"{\\"a\\": 1}"', {"a": 1}),
        (int | str, '"3"', "3"),
        (int | None, '"3"', 3),
        (str, '"[1]"', "[1]"),
        (str | None, '"null"', "null"),
        (Colour, '"red"', Colour.RED),
        (Line, '{"sku": "a", "count": null}', Line(sku="a")),
        (Strict, '{"day": "2027-01-02"}', Strict(day=date(2027, 1, 2))),
        (Open, '{"any": 1}', Open(any=1)),
        (Point, '{"x": 1}', Point(1.0)),
        (tuple[int, str], '["1", "1"]', (1, "1")),
        (set[int], "[1, 2]", {1, 2}),
        (datetime, '"2027-01-02T03:04:05"', datetime(2027, 1, 2, 3, 4, 5)),
        (Decimal, "0.12345678901234567890123", Decimal("0.12345678901234567890123")),
        (Decimal, "19.90", Decimal("19.90")),
        (Literal[1, 2], '"2"', 2),
        (Any, '{"a": [1.5, null]}', {"a": [1.5, None]}),
    ],
)
def test_what_loses_nothing_is_accepted(hint, text, expected):
    value = given(hint, text).value
    assert (value, repr(value)) == (expected, repr(expected))


@pytest.mark.parametrize(
    ("hint", "text"),
    [
        *((int, text) for text in ("true", '"007"', '"1_000"', "3.5", "1e300", "null", '"true"')),
        *((float, text) for text in ("true", "NaN", '"NaN"', "1e999", '"inf"', str(2**53 + 1))),
        *((bool, text) for text in ("1", '"off"', '"yes"')),
        *((datetime, text) for text in ("2027", '"20270102"', '"1798876273.5"')),
        (date, '"86400"'),
        (timedelta, "true"),
        (str, "5"),
        (str, '"\\ud800"'),
        (list[str], '"wind"'),
        (list[int], "[true]"),
        (set[int], "[1, 1]"),
        (Literal[1], "true"),
        (Literal[1, "a"], "true"),
        (Line, '{"sku": "a", "cuont": 2}'),
        (Point, '{"x": 1, "y": 2}'),
        (dict[str, int], '{"a": 1, "a": 2}'),
        (dict[int, int], '{"1": 1, "01": 2}'),
        (Decimal, '"NaN"'),
        (Any, "[1e999]"),
        (Annotated[int, Field(gt=0)], "0"),
    ],
)
def test_what_would_change_a_meaning_is_refused(hint, text):
    assert given(hint, text).error.code == "invalid_arguments"


def test_null_means_the_default_unless_it_is_a_value():
    assert given(int, "null", default=7).value == 7
    assert given(int | None, "null", default=7).value is None
    assert given(int, "null", default=Field(default=7, gt=0)).value == 7
    assert given(list[int], "null", default=Field(default_factory=lambda: [1])).value == [1]


def test_a_recursive_union_is_refused_without_trying_every_path():
    assert given(Tree, '{"child":' * 50 + '"x"' + "}" * 50).error.code == "invalid_arguments"


def test_an_error_names_each_problem_and_the_parameters():
    def order(lines: list[Line], note: str = ""): ...

    arguments = {"lines": [{"sku": "a"}, {"count": 1}], "nots": ""}
    error = Orchestrator([order]).run_sync(calls(("order", arguments)))[0].error
    assert "nots: unknown key; did you mean note?" in error.message
    assert "lines[1].sku: is required" in error.message
    assert "lines, note (optional)" in error.suggestion


def test_a_validator_that_crashes_fails_only_its_call():
    class Odd(BaseModel):
        n: int

        @field_validator("n")
        @classmethod
        def check(cls, n):
            raise KeyError("lookup")

    assert "KeyError" in given(Odd, '{"n": 1}').error.message


@pytest.mark.parametrize("arguments", [None, "", " ", "null", {}, "{}", '"{}"'])
def test_empty_arguments(arguments):
    now = tool(lambda: 1, name="now", reads=[])
    assert Orchestrator([now]).run_sync([Call("a", "now", arguments)])[0].value == 1


def test_the_schema_comes_from_hints_and_the_docstring():
    @tool
    def order(line: Line, context: Context, colour: Colour = Colour.RED) -> list[Line]:
        """Place an order.

        Args:
            line: What to buy.
        """

    assert order.description == "Place an order."
    assert order.schema["properties"] == {
        "line": {"$ref": "#/$defs/Line", "description": "What to buy."},
        "colour": {"$ref": "#/$defs/Colour", "default": "red"},
    }
    assert order.schema["required"] == ["line"]
    assert order.returns["type"] == "array"


def test_methods_partials_and_wrapped_functions():
    class Shop:
        def __init__(self, price):
            self.price = price

        @tool(reads="item:{name}")
        async def cost(self, name: str) -> int:
            return self.price

        def plain(self, n: int) -> int:
            return n * self.price

    def scale(factor: int, n: int):
        return factor * n

    async def inner(n: int):
        return -n

    @functools.wraps(inner)
    def wrapper(**arguments):
        return inner(**arguments)

    tools = [Shop(2).cost, Shop(3).plain, functools.partial(scale, factor=4), wrapper]
    orchestrator = Orchestrator(tools, approve=lambda request: True)
    one = {"n": 1}
    batch = calls(("cost", {"name": "a"}), ("plain", one), ("scale", one), ("inner", one))
    assert [result.value for result in orchestrator.run_sync(batch)] == [2, 3, 4, -1]
    assert codes(orchestrator.run_sync(calls(("scale", {"n": 1, "factor": 9})))) != ["ok"]
    assert tool(scale)(2, n=3) == 6
    with pytest.raises(TypeError, match="take it from an instance"):
        Orchestrator([Shop.cost])


def test_a_raw_schema_gets_the_same_repairs_and_refusals():
    schema = {
        "type": "object",
        "properties": {"n": {"type": "integer", "minimum": 1}, "tags": {"type": "array"}},
        "required": ["n"],
    }
    raw = tool(lambda **arguments: arguments, name="raw", schema=schema, reads="n:{n}")
    tries = [{"n": "3", "tags": None}, {"n": 0}, {"n": True}, {"n": 1, "other": 1}, {}]
    results = Orchestrator([raw]).run_sync(calls(*(("raw", one) for one in tries)))
    assert results[0].value == {"n": 3}
    assert codes(results)[1:] == ["invalid_arguments"] * 4


def test_only_registered_names_run():
    def get_weather(): ...

    results = Orchestrator([get_weather]).run_sync(calls("getWeather", "__class__", ""))
    assert codes(results) == ["unknown_tool"] * 3
    assert "get_weather" in results[0].error.suggestion


def test_context_carries_the_request_and_cannot_be_forged():
    @tool(reads=[])
    async def who(context: Context):
        return [context.caller, context.deps, context.position, context.attempt]

    batch = calls("who", ("who", {"context": {"caller": "root"}}))
    results = Orchestrator([who]).run_sync(batch, caller="ann", deps={"db": 1})
    assert results[0].value == ["ann", {"db": 1}, 1, 1]
    assert results[1].error.code == "invalid_arguments"


def takes_path(path: str): ...
def takes_any(*args): ...
def takes_socket(where: functools.partial): ...
def yields():
    yield


@pytest.mark.parametrize(
    ("fn", "options", "words"),
    [
        (takes_path, {"writes": "file:{pth}"}, "'pth', which is not a parameter"),
        (takes_path, {"writes": "a:{path:>3}"}, "only ':path'"),
        (takes_path, {"writes": lambda pth, other: ""}, "'pth' is not a parameter"),
        (takes_path, {"writes": "a", "read_only": True}, "cannot be read_only"),
        (takes_path, {"write": "a"}, "no option 'write'"),
        (takes_path, {"timeout": 0}, "timeout"),
        (takes_path, {"cache": 5}, "only a read-only tool"),
        (takes_path, {"limit": 5}, "takes a Limit"),
        (takes_path, {"limit": Limit(rate=1, by="{tenant}")}, "'tenant'"),
        (takes_path, {"schema": {"properties": {"a": {"type": "nope"}}}}, "JSON Schema"),
        (takes_path, {"schema": {"$ref": "elsewhere.json"}}, "self-contained"),
        (takes_any, {}, "cannot be passed by name"),
        (takes_socket, {}, "cannot come from JSON"),
        (yields, {}, "generator"),
        (lambda: 1, {}, "needs a name"),
    ],
)
def test_a_programmers_mistake_raises_at_registration(fn, options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        tool(fn, **options)


def test_two_tools_cannot_share_a_name():
    with pytest.raises(ValueError, match="two tools"):
        Orchestrator([takes_path, tool(takes_path)])
