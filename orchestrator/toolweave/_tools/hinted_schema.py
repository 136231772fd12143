"""JSON Schemas of type hints: one that the model is shown, and one that arguments are fitted to."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from enum import Flag
from functools import partial
from typing import Any

from pydantic import PydanticUserError, TypeAdapter
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import SchemaSerializer, core_schema, to_jsonable_python

from .hints import hint_of
from .schema import Schema, normalize_schema, stable_json, subschemas

_ANY = SchemaSerializer(core_schema.any_schema())
_CLASSES = ("model", "dataclass", "typed-dict")


def shown_schemas(adapters: Mapping[str, TypeAdapter[Any]]) -> tuple[Schema, Schema]:
    """Each parameter's schema for the model, and a root with the definitions that they share."""
    return _schemas(adapters, _Shown)


def fitting_schemas(adapters: Mapping[str, TypeAdapter[Any]]) -> tuple[Schema, Schema]:
    """As `shown_schemas`, with what `conform` must know of the Python types."""
    properties, root = _schemas(adapters, _Fitting)
    stack = [*properties.values(), root]
    while stack:
        schema = stack.pop()
        stack += subschemas(schema)
        # pydantic would drop an unknown key without a word.
        if isinstance(schema, dict) and schema.get("properties"):
            schema.setdefault("additionalProperties", False)
    return properties, root


def returns_of(fn: Any) -> dict[str, Any] | None:
    """The JSON Schema of a function's value, or None if its return hint gives none."""
    with suppress(PydanticUserError, TypeError):
        adapter: TypeAdapter[Any] = TypeAdapter(hint_of(fn, "return"))
        schema = adapter.json_schema(mode="serialization", schema_generator=_Shown)
        return normalize_schema(schema, drop_invalid=True) or None
    return None


def shown_default(default: Any) -> Any:
    """A default as JSON that is the same in every process. `ValueError` if it has no JSON form."""
    if isinstance(default, Iterator):
        raise ValueError("reading it would use it up")
    plain = to_jsonable_python(default)
    with suppress(TypeError, ValueError):  # a set of models has no such form
        return _in_order(plain, _ANY.to_python(default, by_alias=True, warnings=False))
    return plain


def _in_order(plain: Any, python: Any) -> Any:
    """`plain`, with each list sorted that is a set in `python`, which is the same value."""
    if isinstance(python, set | frozenset) and isinstance(plain, list):
        return stable_json(python)
    if isinstance(python, list | tuple) and isinstance(plain, list):
        return [_in_order(*pair) for pair in zip(plain, python, strict=True)]
    if isinstance(python, dict) and isinstance(plain, dict):
        pairs = zip(plain, python.values(), strict=True)
        return {key: _in_order(plain[key], inner) for key, inner in pairs}
    return plain


def _schemas(
    adapters: Mapping[str, TypeAdapter[Any]], kind: type[GenerateJsonSchema]
) -> tuple[Schema, Schema]:
    try:
        schemas, root = TypeAdapter.json_schemas(
            [(name, "validation", adapter) for name, adapter in adapters.items()],
            schema_generator=kind,
        )
    except PydanticUserError as error:
        raise TypeError(f"a parameter has no JSON Schema: {error.message}") from None
    return {name: schema for (name, _), schema in schemas.items()}, root


class _Shown(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False  # titles repeat the names, and the model pays for them

    def encode_default(self, dft: Any) -> Any:
        encoded = super().encode_default(dft)
        with suppress(TypeError, ValueError):
            return _in_order(encoded, _ANY.to_python(dft, by_alias=True, warnings=False))
        return encoded


class _Fitting(GenerateJsonSchema):
    def float_schema(self, schema: Any) -> Schema:
        return super().float_schema(schema) | {"x-python": "float"}

    def decimal_schema(self, schema: Any) -> Schema:
        return {"type": ["number", "string"], "x-python": "decimal"}

    def dict_schema(self, schema: Any) -> Schema:
        return super().dict_schema(schema) | {"x-keys": schema.get("keys_schema", {}).get("type")}

    def generate_inner(self, schema: Any) -> Schema:
        generated = super().generate_inner(schema)
        # A class's schema is a definition that all its uses share.
        own = self.resolve_ref_schema(generated) if "ref" in schema else generated
        if _reads_raw_value(schema):
            own["x-own-validator"] = True
        if schema.get("type") in _CLASSES and "properties" in own:
            _add_synonyms(own, schema)
        return generated


def _reads_raw_value(schema: Mapping[str, Any]) -> bool:
    """Whether the user has made this type take more than its schema shows."""
    if schema.get("type") == "enum":
        return issubclass(schema["cls"], Flag) or schema["cls"]._missing_.__module__ != "enum"
    if schema.get("type") not in ("function-before", "function-wrap", "function-plain"):
        takes_numbers = {**schema.get("config", {}), **schema}.get("coerce_numbers_to_str")
        return bool(takes_numbers or schema.get("custom_init"))
    function = schema["function"]["function"]
    while isinstance(function, partial):
        function = function.func
    # pydantic builds some standard types from such validators.
    return str(getattr(function, "__module__", "")).partition(".")[0] != "pydantic"


def _add_synonyms(generated: Schema, schema: Mapping[str, Any]) -> None:
    """Add the names that pydantic takes for a field beside the one that it shows."""
    config = schema.get("config", {})
    by_name = config.get("validate_by_name") or config.get("populate_by_name")
    holder = schema
    while (
        not isinstance(fields := holder.get("fields"), dict | list) or holder["type"] == "dataclass"
    ):
        if (holder := holder.get("schema", {})) == {}:
            return
    properties = generated["properties"]
    named = fields.items() if isinstance(fields, dict) else ((one["name"], one) for one in fields)
    for name, field in named:
        paths = alias_paths(field.get("validation_alias")) + [[name]] * bool(by_name)
        shown = next((path[0] for path in [*paths, [name]] if path[0] in properties), None)
        if shown is None or all(path == [shown] for path in paths):
            continue
        direct = list(dict.fromkeys(path[0] for path in paths if len(path) == 1))
        properties |= dict.fromkeys(direct, properties[shown])
        properties |= {path[0]: {} for path in paths if len(path) > 1}
        generated.setdefault("x-synonyms", []).append(direct)
        # pydantic reports the field if it is missing under all its names.
        generated["required"] = [key for key in generated.get("required", ()) if key != shown]


def alias_paths(alias: Any) -> list[list[Any]]:
    """The paths of keys that an alias names, from any of pydantic-core's three forms of it."""
    if not alias or isinstance(alias, str):
        return [[alias]] if alias else []
    return list(alias) if isinstance(alias[0], list) else [alias]
