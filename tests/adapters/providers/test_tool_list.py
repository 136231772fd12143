"""No tool, nor anything that the adapter adds to one, gets a request refused or misread."""

import json
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, create_model

from adapters.providers.test_agent_loop import says, talk
from support.request_rules import check_request
from support.shop import Shop
from support.wires import ANTHROPIC, BEDROCK, CHAT, RESPONSES, WIRES
from toolweave import Orchestrator, Verbatim, tool

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("loopback_only")]


def from_schema(properties, name="find", **schema):
    schema = {"type": "object", "properties": properties, **schema}
    return tool(lambda **given: given, name=name, schema=schema, reads=[])


def shown(wire, tools, **options):
    listed = wire.adapter(Orchestrator(tools), **options).tools()
    check_request(wire, {"tools": listed, "input": [{"role": "user"}]}, [])
    return listed


@pytest.mark.parametrize("wire", WIRES, ids=repr)
def test_schemas_of_older_drafts_are_shown_in_the_current_one(wire):
    pair = {"type": "array", "items": [{"type": "number"}, {"type": "string"}]}
    above = {"type": "number", "minimum": 0, "exclusiveMinimum": True}
    tools = [
        from_schema({"p": pair}, "a", **{"$schema": "http://json-schema.org/draft-07/schema#"}),
        from_schema({"p": above}, "b", **{"$schema": "http://json-schema.org/draft-04/schema#"}),
    ]
    for strict in (False, True):
        assert len(wire.definitions(shown(wire, tools, strict=strict))) == 2


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "stream"])
@pytest.mark.parametrize("wire", [ANTHROPIC, BEDROCK], ids=repr)
async def test_parameter_names_are_mapped_there_and_back(wire, stream):
    names = ["$filter", "ids[]", "ids__", "x" * 70, "名前", "page.size"]
    find = from_schema({name: {"type": "string"} for name in names}, required=names)
    ((_, _, schema, _),) = wire.definitions(shown(wire, [find]))
    written = dict(zip(schema["required"], ["{{call:1}}", *"bcdef"], strict=True))
    assert list(written) == list(schema["properties"]) and "$filter" in json.dumps(schema)

    inner = {"calls": [{"name": "now"}, {"name": "find", "arguments": written}]}
    twice = written | {"$filter": "z"}
    calls = [
        ("n", "now", {}),
        ("a", "find", written),
        ("b", "run_batch", inner),
        ("c", "find", twice),
    ]
    run, _ = await talk(wire, Shop(find).orchestrator, says(calls), stream=stream)
    _, direct, _, batched, refused = run.turns[0].results
    assert direct.value == batched.value == dict(zip(names, ["noon", *"bcdef"], strict=True))
    assert "both of its names" in refused.error.message
    assert wire.check(run.messages)[1].arguments == written


class Change(BaseModel):
    due: str | None = None


class Page(BaseModel):
    size: int = 10
    cursor: str | None


def patch(change: Change): ...
def capped(limit: int | None = 10): ...
def chosen(order: Literal["new", None] = "new"): ...
def filtered(status: str | None = None, page: Page | None = None, limit: int = 10): ...


@pytest.mark.parametrize("wire", [CHAT, RESPONSES, ANTHROPIC], ids=repr)
def test_strict_is_given_up_where_null_could_be_taken_for_a_value(wire):
    raw = from_schema({"due": {"type": ["string", "null"]}})
    tools = shown(wire, [patch, capped, raw, filtered], strict=True, references=False)
    strict = [bool(strict) for *_, strict in wire.definitions(tools)]
    assert strict == [wire is ANTHROPIC] * 3 + [True]
    assert not CHAT.definitions(shown(CHAT, [chosen], strict=True))[0][3]


def test_the_model_is_told_which_values_take_no_references():
    class File(BaseModel):
        body: Verbatim
        title: str

    def save(content: Verbatim, copies: Annotated[int, Verbatim], file: File): ...

    for strict in (False, True):
        ((_, _, schema, _),) = CHAT.definitions(shown(CHAT, [save], strict=strict))
        fields = schema["properties"] | schema["$defs"]["File"]["properties"]
        told = [name for name in fields if "references do not work" in json.dumps(fields[name])]
        assert told == ["content", "copies", "body"]
    assert "references" not in json.dumps(shown(CHAT, [save], references=False))


Inner = create_model("Inner", **{f"inner_field_{n}": int for n in range(9)})
Wide = create_model("Wide", first=Inner, second=Inner)


def described(*lengths):
    def get(id: int) -> Wide: ...

    return [tool(get, name=f"t{n}", description="x" * size) for n, size in enumerate(lengths)]


@pytest.mark.parametrize(
    "lengths", [[220], [300], [700, 20], [1000], [1024, 1024], [900, 400]], ids=str
)
def test_chat_descriptions_stay_within_their_cap_and_lose_nothing(lengths):
    definitions = CHAT.definitions(shown(CHAT, described(*lengths)))
    lesson = json.dumps(Orchestrator.instructions)[1:-1]
    assert json.dumps(definitions).count(lesson) == 1
    for length, (_, description, schema, _) in zip(lengths, definitions, strict=True):
        assert description.startswith("x" * length)
        assert "Returns {first: " in description + json.dumps(schema)
    assert any(Orchestrator.instructions in one[1] for one in definitions) == (min(lengths) < 700)


def test_additions_never_take_a_chat_request_past_its_cap():
    tools = [from_schema({}, f"t{n}") for n in range(200)]
    options = {"run_batch": True, "read_result": True}
    assert len(shown(CHAT, tools[:126], **options)) == 128
    with pytest.warns(UserWarning, match="^run_batch is not offered"):
        assert CHAT.definitions(shown(CHAT, tools[:127], **options))[-1][0] == "read_result"
    assert len(CHAT.adapter(Orchestrator(tools), **options).tools()) == 202


def tagged():
    def get(id: int) -> int: ...

    return [tool(get, name=f"t{n}", tags="rare" if n in (0, 1, 7) else ()) for n in range(8)]


def test_a_providers_fields_are_set_by_name_or_tag():
    cache = {"cache_control": {"type": "ephemeral"}}
    fields = {"t1": {"defer_loading": False}, "rare": {"defer_loading": True}, "*": cache}
    tools = shown(ANTHROPIC, tagged(), fields=fields)
    assert [one["name"] for one in tools if one.get("defer_loading")] == ["t0", "t7"]
    assert [one["name"] for one in tools if "cache_control" in one] == ["t6"]
    assert [one["name"] for one in tools if "{{call:" in one["description"]] == ["t1"]
    assert tools == ANTHROPIC.adapter(Orchestrator(tagged())).tools(fields=fields)


def test_if_every_tool_is_deferred_each_has_the_lesson():
    tools = shown(RESPONSES, tagged(), fields={"*": {"defer_loading": True}})
    assert all(one["defer_loading"] and "{{call:" in one["description"] for one in tools)


def test_a_tool_for_programs_alone_is_shown_without_references_or_strict():
    fields = {"t0": {"allowed_callers": ["code_execution_20260120"]}}
    first, second, *_ = shown(ANTHROPIC, tagged(), fields=fields, strict=True)
    assert first["input_schema"]["properties"]["id"] == {"type": "integer"}
    assert (first["description"], "strict" in first) == ("Returns integer", False)
    assert "{{call:" in second["description"] and second["strict"]


def test_bedrocks_cache_point_follows_its_tools():
    point = {"cachePoint": {"type": "default"}}
    *tools, last = shown(BEDROCK, tagged(), fields={"*": point})
    assert last == point and "cachePoint" not in json.dumps(tools)


def test_fields_for_nothing_are_refused():
    with pytest.raises(ValueError, match="'rear', which is no tool's name or tag"):
        shown(ANTHROPIC, tagged(), fields={"rear": {"defer_loading": True}})
