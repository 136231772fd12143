import shlex
from typing import Annotated, Any

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, SecretStr

from support.batches import calls, codes, sleeper, starts
from support.virtual_time import virtual
from toolweave import Call, Orchestrator, Quote, ToolError, Verbatim, tool

VALUE = {
    "items": [{"id": 1}, {"id": 2}],
    "名前": "n",
    "first name": "f",
    "a-b": 3,
    "a.b}}": 4,
    "text": '{"inner": [5]}',
    "nothing": None,
    "trap": "{{call:1.items}}",
    "nasty": "x; rm -rf $HOME",
    "word": "report-1.txt",
}


@tool(reads=[])
async def source():
    return VALUE


@tool(reads=[])
async def echo(x: Any):
    return x


@tool(reads=[])
async def raw(x: Verbatim, y: Annotated[list[str], Verbatim] = ()):
    return [x, y]


@tool(reads=[])
async def shell(command: str = "", url: str = "", safe: Annotated[str, Quote(shlex.quote)] = ""):
    return command + url + safe


@tool(reads=[])
async def half(n: int):
    if n % 2:
        raise ToolError("odd")
    return n // 2


ORCHESTRATOR = Orchestrator([source, echo, raw, shell, half])


def second(arguments, name="echo"):
    return ORCHESTRATOR.run_sync(calls("source", (name, arguments)))[1]


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("{{call:1}}", VALUE),
        ("{{call:1.items[0].id}}", 1),
        ("{{call:1:source.items[-1].id}}", 2),
        ("{{call:c1.items[*].id}}", [1, 2]),
        ("{{call:1.名前}}", "n"),
        ("{{call:1.first name}}", "f"),
        ("{{call:1.a-b}}", 3),
        ('{{call:1["a.b}}"]}}', 4),
        ("{{call:1.text.inner[0]}}", 5),
        ("{{call:1.data.a-b}}", 3),
        ("{{call:1.nothing}}", None),
        ("{{call:1.trap}}", "{{call:1.items}}"),
        ("{{call:1.名前}}: {{call:1.items[0]}}", 'n: {"id":1}'),
        ({"deep": [["{{call:1.a-b}}"]]}, {"deep": [[3]]}),
        *((text, text) for text in ("$1", "${HOME}", "$100", "{{name}}", "{{call: fn}}")),
        ({"$ref": "1"}, {"$ref": "1"}),
    ],
)
def test_what_a_reference_stands_for(written, expected):
    result = second({"x": written})
    assert (result.error, result.value) == (None, expected)


@pytest.mark.parametrize(
    ("written", "words"),
    [
        ("{{call:1.item}}", "keys: items, 名前"),
        ("{{call:1.items[2]}}", "a list of 2 items"),
        ("{{call:1.items.__class__}}", "no '__class__'"),
        ("{{call:1.a-b[*]}}", "expected a list"),
        ("{{call:1:echo}}", "call 1 is source, not echo"),
        ("{{call:2}}", "an earlier call"),
        ("{{call:0}}", "an earlier call"),
        ("{{call:nobody}}", "no calls have the id"),
        ("{{call:1.items", "Malformed"),
        ("{{call:1..items}}", "Malformed"),
        ("{{call:1.items[x]}}", "Malformed"),
        ("{{call:1.items[--1]}}", "Malformed"),
        ({"{{call:1}}": 1}, "key"),
    ],
)
def test_a_bad_reference_never_reaches_the_tool(written, words):
    result = second({"x": written})
    assert (result.error.code, result.attempts) == ("invalid_reference", 0)
    assert words in result.error.message


def test_escapes_in_the_json_hide_no_reference():
    assert second('{"x": "{{\\u0063all:1.a-b}}"}').value == 3


def test_verbatim_is_never_scanned():
    assert second({"x": "{{call:1", "y": ["{{call:1}}"]}, "raw").value == [
        "{{call:1",
        ["{{call:1}}"],
    ]


def test_data_does_not_become_code():
    for name, text in [
        ("command", "echo {{call:1.nasty}}"),
        ("command", "{{call:1.nasty}}"),
        ("url", "https://shop.example/{{call:1.nasty}}"),
    ]:
        assert second({name: text}, "shell").error.code == "invalid_reference"
    assert second({"command": "cat {{call:1.word}}"}, "shell").value == "cat report-1.txt"
    assert second({"url": "{{call:1.nasty}}"}, "shell").value == VALUE["nasty"]
    quoted = second({"safe": "echo {{call:1.nasty}}"}, "shell").value
    assert shlex.split(quoted) == ["echo", VALUE["nasty"]]


def test_each_consumer_gets_its_own_copy():
    kept = [1]

    @tool(reads=[])
    async def give():
        return kept

    @tool(confirm=False)
    async def grow(x: Any):
        x.append(2)
        kept.append(3)
        return x

    use = ("grow", {"x": "{{call:1}}"})
    results = Orchestrator([give, grow]).run_sync(calls("give", use, use))
    assert [result.json for result in results] == ["[1]", "[1,2]", "[1,2]"]


def test_a_masked_secret_is_not_passed_on_as_stars():
    class Login(BaseModel):
        token: SecretStr

    login = tool(lambda: Login(token="t0p"), name="login", reads=[])
    results = Orchestrator([login, echo]).run_sync(
        calls("login", ("echo", {"x": "{{call:1.token}}"}))
    )
    assert codes(results) == ["ok", "invalid_reference"]


def test_a_call_named_before_its_place_moves_up():
    order = []

    @tool(confirm=False)
    async def note(name: str, x: Any = None):
        order.append(name)

    batch = [
        Call("a", "note", {"name": "a"}),
        Call("b", "note", {"name": "b", "x": "{{call:d}}"}),
        Call("c", "note", {"name": "c"}),
        Call("d", "note", {"name": "d"}),
    ]
    assert [result.id for result in Orchestrator([note]).run_sync(batch)] == list("abcd")
    assert order == list("adbc")


def test_a_cycle_fails_only_its_members():
    uses = {"a": "b", "b": "a", "c": "a", "e": "e"}
    batch = [
        Call(id, "echo", {"x": f"{{{{call:{uses[id]}}}}}" if id in uses else 1}) for id in "abcde"
    ]
    expected = ["dependency_cycle", "dependency_cycle", "skipped", "ok", "dependency_cycle"]
    assert codes(ORCHESTRATOR.run_sync(batch)) == expected


def test_a_repeated_id_is_not_guessed_at():
    batch = [Call("a", "source"), Call("a", "source"), Call("b", "echo", {"x": "{{call:a}}"})]
    assert codes(ORCHESTRATOR.run_sync(batch)) == ["ok", "ok", "invalid_reference"]


def test_a_skip_names_the_root_cause():
    batch = calls(("half", {"n": 1}), ("half", {"n": "{{call:1}}"}), ("echo", {"x": "{{call:2}}"}))
    assert "because call 1 (half) failed" in ORCHESTRATOR.run_sync(batch)[2].error.message


def test_a_chain_of_doublings_stops_at_the_limit():
    doubling = [("echo", {"x": [f"{{{{call:{n}}}}}"] * 2}) for n in range(1, 60)]
    results = Orchestrator([echo], max_resolved_size=10_000).run_sync(
        calls(("echo", {"x": "seed"}), *doubling)
    )
    assert codes(results) == ["ok"] * 11 + ["too_large"] + ["skipped"] * 48


def test_the_references_of_a_batch_have_a_limit_too():
    batch = calls(("echo", {"x": "a" * 100}), *[("echo", {"x": "{{call:1}}"})] * 4)
    results = Orchestrator([echo], max_batch_size=250).run_sync(batch)
    assert codes(results) == ["ok", "ok", "ok", "too_large", "too_large"]


@pytest.mark.parametrize(
    "arguments",
    [
        '{"x": "' + "a" * 4_000_000 + '"}',
        *('{"x":' + "[" * n + "]" * n + "}" for n in (64, 100_000)),
    ],
    ids=["long", "deep", "very deep"],
)
def test_arguments_past_a_limit(arguments):
    assert second(arguments).error.code == "too_large"


def test_a_batch_past_its_limit_runs_nothing():
    results = Orchestrator([source], max_calls=3).run_sync(calls(*["source"] * 4))
    assert codes(results) == ["too_large"] * 4


def test_each_runs_the_call_once_per_element():
    batch = calls(
        ("echo", {"x": {"rows": [{"n": 8}, {"n": 4}]}}),
        ("half", {"n": "{{call:1.rows[each].n}}"}),
        ("half", {"n": "{{call:2[each]}}"}),
        ("half", {"n": "{{call:3[each]}}"}),
        ("echo", {"x": "{{call:4}}"}),
    )
    results = ORCHESTRATOR.run_sync(batch)
    assert [result.value for result in results[1:3]] == [[4, 2], [2, 1]]
    assert codes(results[3].items) == ["ok", "tool_error"]
    assert "1 of 2 items did not succeed (indexes: 1)" in results[3].error.message
    assert results[4].error.code == "skipped"


def test_each_over_nothing_too_much_or_two_lists():
    batch = calls(
        ("echo", {"x": {"none": [], "many": [2] * 4, "two": [2, 2]}}),
        ("half", {"n": "{{call:1.none[each]}}"}),
        ("half", {"n": "{{call:1.many[each]}}"}),
        ("echo", {"x": ["{{call:1.two[each]}}", "{{call:1.none[each]}}"]}),
        ("echo", {"x": "{{call:1.two[each]}}+{{call:1.two[each]}}"}),
    )
    results = Orchestrator([echo, half], max_items=3).run_sync(batch)
    assert codes(results) == ["ok", "ok", "too_large", "invalid_reference", "ok"]
    assert (results[1].value, results[4].value) == ([], ["2+2", "2+2"])


@virtual
async def test_items_overlap_unless_they_conflict_and_keep_the_calls_place():
    put = sleeper("put", writes="k:{key}", confirm=False)
    batch = calls(
        ("echo", {"x": ["a", "b", "a"]}),
        ("put", {"key": "{{call:1[each]}}"}),
        ("put", {"key": "a"}),
        ("put", {"key": "c"}),
    )
    results = await Orchestrator([echo, put]).run(batch)
    assert starts(results[1].items) == [0, 0, 1]
    assert starts(results[2:]) == [2, 0]


PIECES = [
    "{{call:",
    "}}",
    "{{",
    "1",
    "c1",
    ":source",
    ".items",
    ".",
    "[",
    "]",
    "0",
    "-",
    "*",
    "each",
]


@settings(max_examples=1500)
@given(st.lists(st.sampled_from([*PIECES, '"', "'", "\\", " ", "²", "٣"]) | st.text(max_size=2)))
def test_any_text_is_resolved_refused_or_left_alone(pieces):
    text = "{{call:" + "".join(pieces)
    result = second({"x": text})
    assert result.ok or result.error.code == "invalid_reference"
    if text[7:8].isdecimal():
        assert result.value != text


@pytest.mark.parametrize(
    "unit",
    ["{{call:a", "{{call:a" + ".b" * 70, '{{call:a["', "{{call:a." + "b " * 90, "{{call:1.a-b}}"],
)
def test_a_megabyte_of_near_references_is_read_through(unit):
    # Quadratic work on this much text would run into the suite's time limit.
    assert second({"x": unit * (1_000_000 // len(unit))}).ok
