"""Tools that come with a JSON Schema, in whichever dialect their authors wrote it."""

import json
import random

import jsonschema_rs
import pytest

from toolweave import tool
from toolweave._tools.schema import normalize_schema, subschemas
from toolweave.lowlevel import Refusal

TEXT, INTEGER = {"type": "string"}, {"type": "integer"}
DRAFT_7 = "http://json-schema.org/draft-07/schema#"
REFUSED = object()


def raw(schema, **options):
    return tool(lambda **arguments: arguments, name="raw", schema=schema, **options)


def checked(schema, arguments):
    try:
        return raw(schema).signature.validate(arguments)
    except Refusal as refusal:
        return refusal.error.message


def given(inner, value, **root):
    found = checked({"properties": {"x": inner}, "required": ["x"], **root}, {"x": value})
    return REFUSED if isinstance(found, str) else found["x"]


def assert_normal(schema):
    json.dumps(schema, allow_nan=False)
    jsonschema_rs.Draft202012Validator(schema)
    stack = [schema]
    while stack:
        stack += subschemas(part := stack.pop())
        if isinstance(part, dict):
            assert part.keys().isdisjoint({"$schema", "$id", "definitions", "nullable"})
            assert part is schema or "$defs" not in part
            assert part.get("$ref", "#") in (
                "#",
                *(f"#/$defs/{n}" for n in schema.get("$defs", ())),
            )


@pytest.mark.parametrize(
    ("inner", "accepted", "refused"),
    [
        (TEXT | {"nullable": True}, [None, "a"], [1]),
        (TEXT | {"nullable": True, "enum": ["a"]}, [None, "a"], ["b"]),
        ({"allOf": [TEXT], "nullable": True}, [None, "a"], [1]),
        (TEXT | {"x-nullable": True}, [None], [1]),
        (TEXT | {"nullable": False}, ["a"], [None]),
        ({"properties": {"id": INTEGER | {"required": True}}}, [{"id": 1}], [{}]),
        ({"properties": {"id": INTEGER | {"required": False}}}, [{}], [{"id": "a"}]),
        ({"properties": {"required": TEXT, "nullable": TEXT}}, [{"required": "a"}], [{"b": 1}]),
        (INTEGER | {"minimum": 0, "exclusiveMinimum": True}, [1], [0]),
        (INTEGER | {"maximum": 5, "exclusiveMaximum": False}, [5], [6]),
        ({"items": [TEXT, INTEGER], "additionalItems": False}, [["a", 1]], [["a", 1, 2], [1]]),
        ({"dependencies": {"a": ["b"]}}, [{"a": 1, "b": 1}], [{"a": 1}]),
        ({"type": "STRING", "description": None, "enum": None, "examples": "a"}, ["a"], [1]),
        ({"type": "object", "properties": [], "required": None}, [{"a": 1}], [1]),
        ({"type": "number", "maximum": float("inf"), "default": float("nan")}, [1e300], ["a"]),
        (TEXT | {"pattern": r"^[\w-.]+$"}, ["a-b.c"], ["a b"]),
        (TEXT | {"pattern": r"^{\w+}$"}, ["{a}"], ["a"]),
        (TEXT | {"pattern": r"^\<a{,2}\>\Z"}, ["<aa>"], ["<aaa>"]),
        (TEXT | {"pattern": r"^(?<c>\p{L})+[^]$"}, ["éé\n"], ["a1\n"]),
        (
            {"patternProperties": {"^x-": TEXT}, "additionalProperties": INTEGER},
            [{"x-zip": "90210", "n": 1}],
            [{"x-zip": 1}],
        ),
        (
            {"properties": {"a": TEXT}, "patternProperties": {"^x-": TEXT}},
            [{"a": "", "x-b": ""}],
            [{"b": ""}],
        ),
        (
            {"anyOf": [{"properties": {key: TEXT}, "required": [key]} for key in "ab"]},
            [{"a": "", "b": ""}],
            [{"a": "", "c": ""}],
        ),
        (
            {"properties": {"a": TEXT}, "if": {"required": ["a"]}, "then": {"required": ["b"]}},
            [{"a": "", "b": 1}],
            [{"a": ""}, {"c": 1}],
        ),
    ],
)
def test_a_schema_means_what_its_author_meant(inner, accepted, refused):
    assert [given(inner, value) for value in accepted] == accepted
    assert [given(inner, value) for value in refused] == [REFUSED] * len(refused)
    assert_normal(raw({"properties": {"x": inner}}).schema)


@pytest.mark.parametrize(
    ("reference", "root"),
    [
        ("#/definitions/a%20b", {"definitions": {"a b": INTEGER}}),
        ("#/components/schemas/N", {"components": {"schemas": {"N": INTEGER}}}),
        ("#/definitions/pair/items/1", {"definitions": {"pair": {"items": [TEXT, INTEGER]}}}),
        ("#n", {"$defs": {"N": INTEGER | {"$anchor": "n"}}}),
        ("#n", {"definitions": {"N": INTEGER | {"id": "#n"}}}),
        (
            "n.json",
            {"$id": "https://example.com/a.json", "$defs": {"N": INTEGER | {"$id": "n.json"}}},
        ),
        (
            "#/$defs/N",
            {"$id": "urn:example:a", "definitions": {"N": TEXT}, "$defs": {"N": INTEGER}},
        ),
    ],
)
def test_each_way_to_refer_to_a_definition(reference, root):
    inner = {"$ref": reference}
    assert [given(inner, value, **root) for value in (1, "2", "a")] == [1, 2, REFUSED]
    assert_normal(raw({"properties": {"x": inner}, **root}).schema)


def test_a_dynamic_reference_goes_to_the_roots_anchor():
    generic = {
        "$id": "list",
        "items": {"$dynamicRef": "#T"},
        "$defs": {"T": {"$dynamicAnchor": "T"}},
    }
    root = {"$defs": {"list": generic, "T": INTEGER | {"$dynamicAnchor": "T"}}}
    assert [given({"$ref": "list"}, value, **root) for value in ([1], ["a"])] == [[1], REFUSED]


def test_a_secret_in_a_value_is_found_behind_any_reference():
    components = {"schemas": {"Pin": TEXT | {"format": "password"}}}
    returns = {
        "properties": {"pin": {"$ref": "#/components/schemas/Pin"}},
        "components": components,
    }
    assert raw({}, returns=returns).returns_secrets


def test_what_stands_beside_a_reference_counts_as_its_draft_says():
    inner, root = {"$ref": "#/definitions/N", "maximum": 1}, {"definitions": {"N": INTEGER}}
    assert given(inner, 2, **root) is REFUSED
    assert given(inner, 2, **root, **{"$schema": DRAFT_7}) == 2


@pytest.mark.parametrize(
    "schema",
    [
        {"$ref": "#/definitions/A", "definitions": {"A": {"properties": {"id": INTEGER}}}},
        {"allOf": [{"properties": {"id": INTEGER}}]},
        {"oneOf": [{"properties": {key: INTEGER}, "required": [key]} for key in ("id", "n")]},
    ],
)
def test_parameters_are_found_behind_references_and_branches(schema):
    made = raw(schema, reads="order:{id}")
    assert (made.schema["type"], made.schema["properties"]["id"]) == ("object", INTEGER)
    assert made.signature.validate({"id": "7"}) == {"id": 7}


def test_one_repair_leaves_the_valid_parts_alone():
    either = {"anyOf": [{"properties": {key: TEXT}} for key in "ab"]}
    schema = {"properties": {"n": INTEGER, "m": INTEGER, "x": either}}
    found = checked(schema, {"n": "1", "m": 2.0, "x": {"a": "1", "b": "2"}})
    assert repr(found) == repr({"n": 1, "m": 2, "x": {"a": "1", "b": "2"}})


def test_a_refusal_names_the_key_and_never_the_value():
    schema = {"properties": {"pin": TEXT | {"maxLength": 2}}, "required": ["pin"]}
    assert "pim: unknown key; did you mean pin?" in checked(schema, {"pim": ""})
    assert "pin: it is longer" in checked(schema, {"pin": "hunter2"})
    assert "unknown key" in checked({"properties": {}}, {"a": 1})


@pytest.mark.parametrize(
    ("inner", "place"),
    [
        ({"items": {"type": "nope"}}, "#/properties/x/items/type"),
        ({"anyOf": [{}, {"pattern": "("}]}, "#/properties/x/anyOf/1/pattern"),
        ({"$ref": "#/$defs/gone"}, "#/properties/x/$ref"),
        ({"$ref": "other.json"}, "#/properties/x/$ref"),
        ({"properties": {"y": "string"}}, "#/properties/x/properties/y"),
    ],
)
def test_an_invalid_schema_is_refused_by_place_but_a_value_schema_is_mended(inner, place):
    schema = {"properties": {"x": inner}}
    with pytest.raises(ValueError, match="tool 'raw'") as raised:
        raw(schema)
    assert f"at {place}," in str(raised.value)
    assert_normal(raw({}, returns=schema).returns)


def test_schemas_without_an_end():
    endless = {}
    endless["properties"] = {"x": endless}
    with pytest.raises(ValueError, match="contains itself"):
        raw(endless)
    loop = {"$defs": {"A": {"anyOf": [{"$ref": "#/$defs/A"}, INTEGER]}}}
    assert given({"$ref": "#/$defs/A"}, 1, **loop) == 1


DRAFTS = {
    4: "http://json-schema.org/draft-04/schema#",
    6: "http://json-schema.org/draft-06/schema#",
    7: DRAFT_7,
    2019: "https://json-schema.org/draft/2019-09/schema",
    2020: "https://json-schema.org/draft/2020-12/schema",
}
KEYS = ["a", "b", "items", "required", "x-1"]
SCALARS = [None, True, 0, 1, 2, 2.5, "", "1", "a", "None", "[1]"]


class Author:
    """Writes random schemas of one draft, and values that use only the keys they name."""

    def __init__(self, draft, seed):
        self.draft, self.random = draft, random.Random(seed)
        self.holder = "$defs" if draft >= 2019 else "definitions"
        self.shared = self.schema(2, refer=False)

    def schema(self, depth, refer=True):
        schema = {}
        for _ in range(self.random.randint(1, 3)):
            schema |= self.keyword(depth, refer)
        return schema

    def keyword(self, depth, refer):
        pick, draft = self.random.choice, self.draft

        def inner():
            return self.schema(depth - 1, refer)

        def keys():
            return self.random.sample(KEYS, self.random.randint(1, 2))

        kinds = ["string", "integer", "number", "object", "array", "null", "boolean"]
        options = [
            lambda: {"type": pick([pick(kinds), self.random.sample(kinds, 3)])},
            lambda: {"enum": self.random.sample(SCALARS, 4)},
            lambda: {"required": keys()},
            lambda: {"minimum": 1, "exclusiveMinimum": pick([True, False]) if draft == 4 else 1},
            lambda: {"uniqueItems": True},
            lambda: {"dependentRequired" if draft >= 2019 else "dependencies": {"a": keys()}},
        ]
        if refer:
            options.append(lambda: {"$ref": f"#/{self.holder}/shared"})
        if depth:
            first, rest = (
                ("prefixItems", "items") if draft == 2020 else ("items", "additionalItems")
            )
            options += [lambda: {"properties": {key: inner() for key in keys()}}] * 5
            options += [lambda: {pick(["anyOf", "oneOf", "allOf"]): [inner(), inner()]}] * 4
            options += [
                lambda: {"patternProperties": {"^x-": inner()}},
                lambda: {"additionalProperties": pick([False, inner()])},
                lambda: {"items": inner()},
                lambda: {first: [inner()], rest: inner()},
                lambda: {"dependentSchemas" if draft >= 2019 else "dependencies": {"b": inner()}},
                lambda: {"not": inner()},
            ]
            if draft >= 7:
                options.append(lambda: {"if": inner(), "then": inner(), "else": inner()})
        return pick(options)()

    def value(self, schema):
        if "$ref" in schema:
            schema = self.shared
        branches = [one for key in ("anyOf", "oneOf", "allOf") for one in schema.get(key, ())]
        branches += [schema[key] for key in ("then", "else") if key in schema]
        found = [self.value(one) for one in branches if self.random.random() < 0.7]
        named = dict(schema.get("properties", {}))
        named |= (
            {"x-1": schema["patternProperties"]["^x-"]} if "patternProperties" in schema else {}
        )
        found += [{key: self.value(named[key])} for key in named if self.random.random() < 0.8]
        if objects := [one for one in found if isinstance(one, dict)]:
            return {key: one[key] for one in objects for key in one}
        if items := schema.get("prefixItems") or schema.get("items"):
            return [self.value(one) for one in (items if isinstance(items, list) else [items])]
        return self.random.choice(found or schema.get("enum") or SCALARS)


@pytest.mark.parametrize("draft", DRAFTS)
def test_whatever_is_valid_as_written_is_accepted_unchanged(draft):
    valid = 0
    for seed in range(300):
        author = Author(draft, seed)
        inner = author.schema(3)
        written = {"$schema": DRAFTS[draft], "type": "object", "properties": {"x": inner}}
        written[author.holder] = {"shared": author.shared}
        as_written, made = jsonschema_rs.validator_for(written), raw(written)
        assert_normal(made.schema)
        assert normalize_schema(made.schema) == made.schema
        shown = jsonschema_rs.Draft202012Validator(made.schema)
        for _ in range(8):
            arguments = {"x": author.value(inner)}
            assert shown.is_valid(arguments) == as_written.is_valid(arguments), (written, arguments)
            try:
                accepted = made.signature.validate(arguments)
            except Refusal as refusal:
                assert not as_written.is_valid(arguments), (written, arguments, refusal.error)
            else:
                assert as_written.is_valid(accepted), (written, arguments)
                assert accepted == arguments or not as_written.is_valid(arguments)
                valid += 1
    assert valid > 500
