"""What `.tools()` tells the model, and whether a provider would take it."""

import copy
import json
from datetime import date
from typing import Annotated, Any, Literal

import jsonschema_rs
import pytest
from pydantic import BaseModel, Field

from support.shop import Shop
from support.wires import ANTHROPIC, BEDROCK, CHAT, RESPONSES, WIRES
from toolweave import Orchestrator, Verbatim, tool
from toolweave_adapters._common.schema_summary import shape
from toolweave_harness import bfcl

REFERENCE = "{{call:1:get_order.id}}"
STRICT = [CHAT, RESPONSES, ANTHROPIC, BEDROCK]


class Line(BaseModel):
    title: str
    count: int = Field(1, ge=1, description="How many.")


class Tree(BaseModel):
    children: "list[Tree]"


@tool(reads=[])
def ship(
    order: int,
    lines: list[Line],
    speed: Literal["slow", "fast"] = "slow",
    on: date | None = None,
    size: tuple[float, float] = (1, 1),
    code: Annotated[str, Field(max_length=3)] = "x",
    copies: Annotated[int, Verbatim] = 1,
) -> list[Line]:
    """Ship an order."""
    return lines


def nodes(schema):
    yield schema
    named = {
        **schema.get("properties", {}),
        **{f"${k}": v for k, v in schema.get("$defs", {}).items()},
    }
    items = [schema["items"]] if "items" in schema else []
    for inner in (*named.values(), *schema.get("anyOf", ()), *items):
        yield from nodes(inner)


def check_strict(wire, tools):
    """The rules that the providers publish. Returns the schemas that are strict."""
    schemas = [schema for _, _, schema, strict in wire.definitions(tools) if strict]
    every = [node for schema in schemas for node in nodes(schema)]
    openai = wire in (CHAT, RESPONSES)
    assert not any("anyOf" in schema for schema in schemas)
    for node in every:
        assert node.keys() & {"type", "anyOf", "$ref"}
        assert not node.keys() & {"allOf", "oneOf", "not", "if", "prefixItems", "default"}
        assert "$ref" not in node or len(node) == 1
        assert "anyOf" not in node or not node.keys() & {"type", "properties"}
        assert openai or not node.keys() & {
            "minimum",
            "maximum",
            "maxLength",
            "minItems",
            "maxItems",
        }
        if node.get("type") == "object":
            assert node["additionalProperties"] is False
            assert not openai or node["required"] == list(node["properties"])
    if not openai:
        assert len(schemas) <= 20
        assert sum("anyOf" in node or isinstance(node.get("type"), list) for node in every) <= 16
        assert sum(len(n.get("properties", ())) - len(n.get("required", ())) for n in every) <= 24
    return schemas


@pytest.mark.parametrize("wire", WIRES, ids=repr)
def test_the_model_learns_return_shapes_and_the_syntax_once(wire):
    orchestrator = Shop(ship).orchestrator
    before = copy.deepcopy(ship.schema)
    described = {
        name: text for name, text, *_ in wire.definitions(wire.adapter(orchestrator).tools())
    }

    assert "Returns {id: integer, tracking_no: string, items: [string]}" in described["get_order"]
    assert "Returns [{title: string, count: integer}]" in described["ship"]
    assert sum(orchestrator.instructions in text for text in described.values()) == 1
    assert ship.schema == before


@pytest.mark.parametrize("wire", WIRES, ids=repr)
def test_references_false_leaves_the_tool_as_it_is(wire):
    orchestrator = Shop().orchestrator
    schema = orchestrator.tools["get_order"].schema
    tools = wire.adapter(orchestrator).tools(references=False)
    assert wire.definitions(tools)[0][:3] == ("get_order", "Look up an order.", schema)
    assert tools == wire.adapter(orchestrator, references=False).tools()


@pytest.mark.parametrize("wire", WIRES, ids=repr)
def test_only_shows_a_subset(wire):
    adapter = wire.adapter(Shop().orchestrator, run_batch=True)
    (name, text, *_), (_, _, batch, _) = wire.definitions(adapter.tools(only=["note"]))
    assert name == "note" and "{{call:" in text and "refund" not in json.dumps(batch)
    assert adapter.tools(only=[]) == []


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("wire", STRICT, ids=repr)
def test_a_reference_can_be_written_anywhere_but_in_verbatim(wire, strict):
    tools = wire.adapter(Orchestrator([ship]), strict=strict).tools()
    assert len(check_strict(wire, tools)) == strict
    valid = jsonschema_rs.validator_for(
        wire.definitions(tools)[0][2], validate_formats=True
    ).is_valid
    plain = {"order": 1, "lines": [], "speed": "slow", "on": None, "size": [1, 2], "code": "x"}
    plain["copies"] = 1

    assert valid(plain)
    assert all(valid(plain | {name: REFERENCE}) == (name != "copies") for name in plain)
    assert valid(plain | {"lines": [REFERENCE, {"title": "pen", "count": REFERENCE}]})
    assert valid(plain | {"size": [1, REFERENCE]})
    assert not valid(plain | {"speed": "warp"}) and not valid(plain | {"order": []})
    assert valid(plain | {"order": "seven"}) is not strict


def test_what_a_strict_model_writes_is_what_the_tool_takes():
    raw = {"type": "object", "properties": {"q": {"type": "string"}}}
    find = tool(lambda **given: given, name="find", schema=raw, reads=[])
    chat = CHAT.adapter(Shop(ship, find).orchestrator, strict=True)
    written = dict.fromkeys(ship.schema["properties"]) | {"order": REFERENCE}
    written["lines"] = [{"title": "pen", "count": None}]
    calls = [
        ("a", "get_order", {"order_id": 7}),
        ("b", "ship", written),
        ("c", "find", {"q": None}),
    ]
    schemas = {name: schema for name, _, schema, _ in CHAT.definitions(chat.tools())}

    assert all(jsonschema_rs.is_valid(schemas[name], given) for _, name, given in calls)
    _, shipped, found = chat.run_sync(CHAT.whole(calls)).results
    assert (shipped.value, found.value) == ([Line(title="pen")], {})


@pytest.mark.parametrize("wire", STRICT, ids=repr)
def test_a_tool_that_strict_mode_cannot_express_goes_without(wire):
    def mapping(counts: dict[str, int]): ...
    def anything(value: Any): ...
    def recursive(tree: Tree): ...
    def nothing(): ...

    orchestrator = Orchestrator([mapping, anything, recursive, nothing])
    tools = wire.adapter(orchestrator, strict=True, run_batch=True).tools()
    check_strict(wire, tools)
    strict = [name for name, _, _, strict in wire.definitions(tools) if strict]
    assert strict == (["recursive", "nothing"] if wire in (CHAT, RESPONSES) else ["nothing"])


@pytest.mark.parametrize(("wire", "admitted"), [(CHAT, 30), (ANTHROPIC, 8), (BEDROCK, 8)], ids=str)
def test_past_a_cap_references_win_over_strict(wire, admitted):
    def add(a: int, b: int) -> int: ...

    adapter = wire.adapter(Orchestrator(tool(add, name=f"add{n}") for n in range(30)), strict=True)
    assert len(check_strict(wire, adapter.tools())) == admitted
    assert len(check_strict(wire, adapter.tools(references=False))) == max(admitted, 20)
    for _, _, schema, _ in wire.definitions(adapter.tools()):
        assert jsonschema_rs.is_valid(schema, {"a": REFERENCE, "b": 1})


def shown(schema, **options):
    raw = tool(lambda **_: 0, name="raw", schema=schema)
    return CHAT.definitions(CHAT.adapter(Orchestrator([raw])).tools(**options))[0][2]


@pytest.mark.parametrize("strict", [False, True])
def test_a_pointer_into_a_widened_parameter_still_arrives(strict):
    rows = {"type": "array", "items": {"type": "integer"}}
    properties = {"rows": rows, "last": {"$ref": "#/properties/rows/items"}}
    schema = shown({"type": "object", "properties": properties}, strict=strict)
    valid = jsonschema_rs.validator_for(schema).is_valid
    assert [valid({"rows": [], "last": last}) for last in (1, REFERENCE, [])] == [True, True, False]


def test_what_providers_refuse_in_any_schema_is_rewritten():
    def kind(name, parameter):
        properties = {"kind": {"const": name}, parameter: {"type": "array"}}
        return {"properties": properties, "required": [parameter]}

    schema = shown({"oneOf": [kind("a", "x"), kind("b", "y")]}, references=False)
    assert schema["type"] == "object" and "oneOf" not in schema and '["y"]' in schema["description"]
    assert schema["properties"] == {
        "kind": {"anyOf": [{"const": "a"}, {"const": "b"}]},
        "x": {"type": "array", "items": {}},
        "y": {"type": "array", "items": {}},
    }


def test_openai_caps_depth_and_enum_values():
    deep = {"type": "string"}
    for _ in range(11):
        deep = {"type": "object", "properties": {"x": deep}}
    wide = {"type": "object", "properties": {"x": {"enum": list(map(str, range(1001)))}}}
    tools = [tool(lambda **_: 0, name=f"t{n}", schema=s) for n, s in enumerate([deep, wide])]
    assert not check_strict(CHAT, CHAT.adapter(Orchestrator(tools)).tools(strict=True))


def test_bfcl_schemas_are_made_strict_within_the_rules(shared_data):
    questions = bfcl.read_questions(shared_data / "bfcl/BFCL_v4_parallel_multiple.json")
    offered = admitted = 0
    for question in questions.values():
        tools = [tool(lambda **_: 0, name=f.name, schema=f.schema) for f in question.functions]
        orchestrator = Orchestrator(tools)
        check_strict(ANTHROPIC, ANTHROPIC.adapter(orchestrator).tools(strict=True))
        admitted += len(check_strict(CHAT, CHAT.adapter(orchestrator).tools(strict=True)))
        offered += len(tools)
    assert admitted > 0.95 * offered


def test_a_shape_stays_short_however_its_type_nests():
    assert shape(Tree.model_json_schema()) == "{children: [{…}]}"
    levels = {
        f"L{n}": {"properties": {f"field{m}": {"$ref": f"#/$defs/L{n + 1}"} for m in range(30)}}
        for n in range(20)
    }
    assert len(shape({"$ref": "#/$defs/L0", "$defs": levels})) < 600
    unions = {f"L{n}": {"anyOf": [{"$ref": f"#/$defs/L{n + 1}"}] * 30} for n in range(20)}
    assert shape({"$ref": "#/$defs/L0", "$defs": unions}) == "any"


@pytest.mark.parametrize("strict", [True, False])
def test_a_verbatim_field_admits_no_reference_at_any_depth(strict):
    class Size(BaseModel):
        width: int

    class Page(BaseModel):
        number: int
        copies: Annotated[int, Verbatim]
        size: Annotated[Size, Verbatim]

    @tool(reads=[])
    def press(pages: list[Page]) -> None: ...

    tools = CHAT.adapter(Orchestrator([press])).tools(strict=strict)
    ((_, _, schema, _),) = CHAT.definitions(tools)
    page = {"number": 1, "copies": 1, "size": {"width": 1}}
    changes = [{"number": REFERENCE}, {"copies": REFERENCE}, {"size": REFERENCE}]
    changes.append({"size": {"width": REFERENCE}})
    admitted = [jsonschema_rs.is_valid(schema, {"pages": [page | one]}) for one in changes]
    assert admitted == [True, False, False, False]


@pytest.mark.parametrize(
    ("count", "length", "strict"),
    [(250, 70, True), (251, 50, True), (251, 70, False), (99, 1300, False)],
)
def test_openai_caps_the_length_of_enums_too(count, length, strict):
    choices = [str(n).zfill(length) for n in range(count)]
    schema = {"type": "object", "properties": {"a": {"type": "string", "enum": choices}}}
    pick = tool(lambda **_: None, name="pick", schema=schema)
    assert bool(check_strict(CHAT, CHAT.adapter(Orchestrator([pick])).tools(strict=True))) == strict
