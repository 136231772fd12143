"""What a reference may not put where: nulls, stray envelopes, and data that would become code."""

import shlex
from typing import Annotated, Any

import pytest
from pydantic import BaseModel

from support.batches import calls
from toolweave import Orchestrator, Quote, tool


def filled(value, name, written, *, untrusted=True, returns=None, schema=None, **options):
    """What the parameter gets from a call that gives `value`, or the code of its refusal."""
    source = tool(lambda: value, name="source", reads=[], untrusted=untrusted, returns=returns)
    properties = {"properties": {name: schema or {}}}
    sink = tool(lambda **given: given, name="sink", reads=[], schema=properties)
    result = Orchestrator([source, sink]).run_sync(
        calls("source", ("sink", {name: written})), **options
    )[1]
    return result.value[name] if result.ok else result.error.code


class Filter(BaseModel):
    user: str = "*"
    tag: str | None = "all"


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"user": "{{call:1.id}}"}, None),
        ({"user": "Dear {{call:1.id}}"}, None),
        ({"sloppy": "{{call:1.id}}"}, None),
        ({"where": {"user": "{{call:1.id}}"}}, None),
        ({"where": "{{call:1.filter}}"}, None),
        ({"ids": ["{{call:1.id}}"]}, None),
        ({"maybe": "{{call:1.id}}"}, ["*", None, None]),
        ({"where": {"tag": "{{call:1.id}}"}}, ["*", "x", Filter(tag=None)]),
    ],
)
def test_a_null_never_becomes_a_default_or_text(arguments, expected):
    def end(
        user: str = "*",
        maybe: str | None = "x",
        where: Filter | None = None,
        ids: tuple[int, ...] = (),
        sloppy: str = None,  # noqa: RUF013
    ) -> Any:
        return [user, maybe, where]

    find = tool(lambda: {"id": None, "filter": {"user": None}}, name="find", reads=[])
    result = Orchestrator([find, tool(end, reads=[])]).run_sync(calls("find", ("end", arguments)))[
        1
    ]
    assert result.value == expected
    assert result.ok or result.error.code == "invalid_reference"


@pytest.mark.parametrize(
    ("returns", "passed_over"),
    [
        (None, False),
        ({"type": "object"}, False),
        ({"type": "object", "properties": {"data": {}, "error": {}}}, False),
        ({"anyOf": [{"type": "string"}, {"type": "object"}]}, False),
        ({"type": "object", "properties": {"error": {}}}, True),
        ({"type": "array"}, True),
    ],
)
def test_a_bare_data_is_passed_over_only_if_the_return_type_rules_it_out(returns, passed_over):
    value = {"error": "quota"}
    got = filled(value, "x", "{{call:1.data}}", returns=returns)
    assert got == (value if passed_over else "invalid_reference")
    assert filled(value, "x", "{{call:1.data.error}}", returns=returns) == "quota"


def test_there_is_an_escape_and_a_way_to_scan_nothing():
    assert filled(7, "x", "{{raw:call:1}} is {{call:1}}") == "{{call:1}} is 7"
    assert filled(7, "x", ["{{raw:raw:call:1}}", "C:\\{{call:1}}"]) == ["{{raw:call:1}}", "C:\\7"]
    text = "{{call:1}} {{raw:call:1}} {{call:9"
    assert filled(7, "x", text, references=False) == text
    echo = tool(lambda text: text, name="echo", reads=[])
    (result,) = Orchestrator([echo]).run_sync(calls(("echo", {"text": "{{call:1}}"})))
    assert "{{raw:call:" in result.error.suggestion


CODE = "sql sql_query sqlQuery statement bash shell_command commands args html python_code endpoint"


@pytest.mark.parametrize("name", [*CODE.split(), "uri", "baseURL", "code_snippet", "JSCode"])
def test_code_is_known_by_the_parts_of_its_name(name):
    assert filled("a; b <i>", name, "x {{call:1}}", untrusted=False) == "invalid_reference"
    assert filled("plain-1.2", name, "x {{call:1}}") == "x plain-1.2"


@pytest.mark.parametrize(
    "name", ["postal_code", "status_code", "script_title", "description", "status"]
)
def test_names_that_only_look_like_code_take_any_text(name):
    assert filled("a; b <i>", name, "x {{call:1}}") == "x a; b <i>"


@pytest.mark.parametrize(
    ("name", "written", "text", "goes_in"),
    [
        ("query", "select * from c where name='{{call:1}}'", "x' OR '1'='1", False),
        ("query", "select * from c where name='{{call:1}}'", "O'Brien", False),
        ("query", "select * from c where name='{{call:1}}'", "Ann Lee", True),
        ("query", "select * from c where id = {{call:1}}", "1 or 1=1", False),
        ("search_query", 'title:"{{call:1}}"', 'a" OR secret:*', False),
        ("search_query", 'title:"{{call:1}}"', "ends in \\", False),
        ("query", "news about {{call:1}}", "Ann's red bicycle, 2nd hand", True),
        ("path", "public/{{call:1}}", "../private.txt", False),
        ("file_name", "public/.{{call:1}}", "./private.txt", False),
        ("out_dir", "{{call:1}}", "a\\..\\..\\b", False),
        ("path", "../notes/{{call:1}}", "notes..txt", True),
    ],
)
def test_untrusted_text_cannot_end_a_quotation_or_climb_a_path(name, written, text, goes_in):
    spliced = written.replace("{{call:1}}", text)
    assert filled(text, name, written) == (spliced if goes_in else "invalid_reference")
    assert filled(text, name, written, untrusted=False) == spliced


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("written", "allowed"),
    [
        ("echo @ 'a b' \"c'd\" @", True),
        ("echo \\' @", True),
        ('echo "@"', False),
        ("echo 'a @'", False),
        ("echo `cat @`", False),
        ("echo \\@", False),
        ("echo $@", False),
        ("echo a # @", False),
        ("cat <<END\n@\nEND", False),
    ],
)
async def test_a_quoted_value_may_stand_only_where_its_quotes_count(written, allowed):
    async def name() -> str:
        return "$(reboot)"

    async def shell(command: Annotated[str, Quote(shlex.quote)]) -> str:
        return command

    orchestrator = Orchestrator([tool(name, reads=[]), tool(shell, reads=[])])
    command = written.replace("@", "{{call:1}}")
    _, result = await orchestrator.run(calls("name", ("shell", {"command": command})))
    assert result.value == (written.replace("@", "'$(reboot)'") if allowed else None)
    assert allowed or result.error.code == "invalid_reference"
