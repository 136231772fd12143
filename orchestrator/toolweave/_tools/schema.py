"""Brings any JSON Schema to the one form that validation, definitions and `lint` read.

Tools come with schemas of drafts 4 to 2020-12, of OpenAPI 3.0, and of no standard at all. Providers
refuse a whole request over one of them. The normal form is draft 2020-12, and:

- is plain, finite JSON, the same in every process;
- has no `$schema`, `$id` or anchors: each `$ref` is `#` or `#/$defs/NAME`, and `$defs` stands only
  at the root;
- admits the values that the schema as written admits.
"""

import math
import re
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any
from urllib.parse import unquote, urldefrag, urljoin

from pydantic_core import to_json, to_jsonable_python

from .._base.text import shorten, well_formed
from .patterns import portable_pattern

Schema = dict[str, Any]

# The keywords that hold one schema, a list of schemas, and schemas by name.
_ONE = frozenset(
    {"additionalProperties", "unevaluatedProperties", "propertyNames", "contentSchema"}
    | {"items", "additionalItems", "unevaluatedItems", "contains", "not", "if", "then", "else"}
)
_LIST = frozenset({"allOf", "anyOf", "oneOf", "prefixItems"})
_DEFINITIONS = ("$defs", "definitions")
_BY_NAME = frozenset({"properties", "patternProperties", "dependentSchemas", "dependencies"})

_REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
_NAMING = frozenset(
    {"$schema", "$id", "id", "$anchor", "$dynamicAnchor", "$recursiveAnchor", "$vocabulary"}
)
_ANNOTATIONS = frozenset(
    {"title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly"}
    | {"$comment", "format"}
)
_TEXTS = frozenset({"$ref", "title", "description", "format"})
# Beside one of these, adding "null" to `type` would not admit null.
_COMBINING = frozenset({"$ref", "allOf", "anyOf", "oneOf", "not", "if", "const"})
_TYPE_NAMES = {"str": "string", "int": "integer", "float": "number", "bool": "boolean"}
_TYPE_NAMES |= {"list": "array", "tuple": "array", "dict": "object"}
_BEFORE_2019 = re.compile(r"draft-0\d")
_BASE = "https://schema.invalid/root"  # relative `$id`s need a base; nothing is ever fetched


def normalize_schema(schema: Mapping[str, Any], *, drop_invalid: bool = False) -> Schema:
    """A copy of `schema` in draft 2020-12, with all its definitions under the root's `$defs`.

    Args:
        schema: In drafts 4 to 2020-12, or in OpenAPI 3.0's dialect.
        drop_invalid: Leave out a keyword that no dialect explains, instead of raising. This is for
            a schema that is only shown, since the copy then admits more.

    Raises:
        ValueError: The schema is invalid or refers to another document. The text names the place.
    """
    try:
        return _Document(stable_json(schema), drop_invalid).normalized()
    except RecursionError:
        raise ValueError("it contains itself or is nested too deeply; use $ref") from None


def subschemas(schema: Any) -> Iterator[Any]:
    """The schemas directly inside `schema`, its definitions included. Data is passed over."""
    return (inner for _, inner in _children(schema))


def resolve(reference: str, root: Mapping[str, Any]) -> Any:
    """What a `$ref` of `root` points to, or None if it is not a JSON pointer into `root`."""
    if reference != "#" and not reference.startswith("#/"):
        return None
    target: Any = root
    for step in _steps(reference[1:]):
        if isinstance(target, list):
            target = dict(enumerate(target)).get(int(step)) if step.isdecimal() else None
        else:
            target = target.get(step) if isinstance(target, Mapping) else None
    return target


def stable_json(value: Any) -> Any:
    """`value` in JSON's types, with each set sorted, since its order differs between processes."""
    if type(value) is str:
        return well_formed(value)
    if isinstance(value, Mapping):
        return {str(stable_json(key)): stable_json(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [stable_json(inner) for inner in value]
    if isinstance(value, set | frozenset):
        return sorted(map(stable_json, value), key=to_json)
    plain = to_jsonable_python(value, fallback=lambda _: math.nan)  # dropped as NaN is, below
    return well_formed(plain) if isinstance(plain, str) else plain


def arguments_schema(schema: Schema) -> Schema:
    """A normal schema as a provider takes it: an object whose `properties` lists every parameter.

    Raises:
        TypeError: It describes something other than an object.
    """
    if "$ref" in schema and schema.keys() <= {"$ref", "$defs", "type", *_ANNOTATIONS}:
        target = resolve(schema["$ref"], schema)
        if isinstance(target, dict):
            schema = target | {key: schema[key] for key in schema if key != "$ref"}
    kinds = schema.get("type", "object")
    if "object" not in ([kinds] if isinstance(kinds, str) else kinds):
        raise TypeError("schema= must describe an object")
    properties = dict(schema.get("properties", {}))
    # A parameter that only a branch names may take any of the forms that the branches give it.
    forms: dict[str, list[Any]] = {}
    for part in applicable(schema, schema)[1:]:
        for name, form in part.get("properties", {}).items():
            if name not in properties and form not in forms.setdefault(name, []):
                forms[name].append(form)
    properties |= {name: one[0] if len(one) == 1 else {"anyOf": one} for name, one in forms.items()}
    return (
        {"type": "object", "properties": {}} | schema | {"type": "object", "properties": properties}
    )


def applicable(schema: Any, root: Mapping[str, Any]) -> list[Schema]:
    """A normal schema, and each that may apply to the same value: its references and branches."""
    found: dict[int, Schema] = {}
    queue = [schema]
    for part in queue:
        if isinstance(part, dict) and id(part) not in found:
            found[id(part)] = part
            queue += [resolve(part["$ref"], root)] if "$ref" in part else []
            queue += [one for key in ("allOf", "anyOf", "oneOf") for one in part.get(key, ())]
            queue += [part.get("then"), part.get("else")]
            queue += part.get("dependentSchemas", {}).values()
    return list(found.values())


def _children(schema: Any) -> Iterator[tuple[str, Any]]:
    """Each schema directly inside `schema`, in any draft, with its relative JSON pointer."""
    for keyword, value in schema.items() if isinstance(schema, Mapping) else ():
        if isinstance(value, list) and (keyword in _LIST or keyword == "items"):
            yield from ((f"/{keyword}/{index}", inner) for index, inner in enumerate(value))
        elif keyword in _ONE:
            yield f"/{keyword}", value
        elif isinstance(value, Mapping) and (keyword in _BY_NAME or keyword in _DEFINITIONS):
            yield from ((f"/{keyword}/{_escaped(name)}", inner) for name, inner in value.items())


def _escaped(name: str) -> str:
    return name.replace("~", "~0").replace("/", "~1").replace("%", "%25")


def _steps(pointer: str) -> list[str]:
    return [step.replace("~1", "/").replace("~0", "~") for step in unquote(pointer).split("/")[1:]]


class _Document:
    """One schema as written, while it is converted. A place is a JSON pointer from its root."""

    def __init__(self, root: Schema, drop_invalid: bool) -> None:
        self._root = root
        self._drop_invalid = drop_invalid
        self._ref_stands_alone = bool(_BEFORE_2019.search(str(root.get("$schema"))))
        self._places = {_BASE: "#"}  # by the URI of each `$id` and anchor
        self._bases: dict[str, str] = {}  # by place: the URI that its references are relative to
        self._names: dict[str, str] = {}  # by place: its name in the new `$defs`
        self._dynamic: set[tuple[str, str]] = set()  # the base and name of each dynamic anchor
        self._taken: set[str] = set()
        self._unconverted: list[str] = []
        self._index(root, "#", _BASE)

    def normalized(self) -> Schema:
        for keyword in _DEFINITIONS:
            for pointer, _ in _children({keyword: self._root.get(keyword)}):
                self._define("#" + pointer)
        root = self._convert(self._root, "#", _BASE)
        definitions = {}
        for place in self._unconverted:  # grows as references are met
            written = resolve(place, self._root)
            base = self._bases.get(place, _BASE)
            definitions[self._names[place]] = self._convert(written, place, base)
            # OpenAPI keeps definitions under `components`, where they are no longer needed.
            if (holder := _steps(place[1:])[0]) not in _ONE | _LIST | _BY_NAME:
                root.pop(holder, None)
        return {"$defs": definitions, **root} if definitions else dict(root)

    def _index(self, schema: Any, place: str, base: str) -> None:
        if not isinstance(schema, dict):
            return
        ignored = self._ref_stands_alone and "$ref" in schema and place != "#"
        if isinstance(name := schema.get("$id", schema.get("id")), str) and not ignored:
            base, anchor = _joined(base, name)
            self._places.setdefault(base, place)
            self._places.setdefault(f"{base}#{anchor}", place)
        for keyword in ("$anchor", "$dynamicAnchor"):
            if keyword in schema:
                self._places.setdefault(f"{base}#{schema[keyword]}", place)
        if "$dynamicAnchor" in schema or schema.get("$recursiveAnchor"):
            self._dynamic.add((base, str(schema.get("$dynamicAnchor", ""))))
        self._bases[place] = base
        for pointer, inner in _children(schema):
            self._index(inner, place + pointer, base)

    def _define(self, place: str) -> str:
        """The new `$ref` to what stands at `place`."""
        if place == "#":
            return place
        if place not in self._names:
            name = stem = re.sub(r"[^A-Za-z0-9_.-]", "_", _steps(place[1:])[-1]) or "_"
            while name in self._taken:
                name = f"{stem}_{len(self._taken)}" if name == stem else f"{name}_"
            self._taken.add(name)
            self._names[place] = name
            self._unconverted.append(place)
        return f"#/$defs/{self._names[place]}"

    def _reference(self, keyword: str, written: Any, base: str) -> str | None:
        document, fragment = _joined(base, str(written))
        # A dynamic reference goes to the outermost document with its anchor. Only the root is sure
        # to have been passed on the way, so without an anchor there it is read as a plain one.
        if (
            keyword != "$ref"
            and {(document, fragment), (self._bases["#"], fragment)} <= self._dynamic
        ):
            document = self._bases["#"]
        if fragment and not fragment.startswith("/"):
            place = self._places.get(f"{document}#{fragment}")
        elif place := self._places.get(document):
            place += "".join(f"/{_escaped(step)}" for step in _steps(fragment))
        found = place and isinstance(resolve(place, self._root), dict | bool)
        return self._define(place) if place and found else None

    def _convert(self, written: Any, place: str, base: str) -> Any:
        if isinstance(written, bool):
            return written
        if not isinstance(written, dict):
            self._invalid(place, "it is not a JSON Schema")
            return {}
        base = self._bases.get(place, base)
        schema: Schema = {}
        for keyword, value in written.items():
            if keyword in _NAMING or keyword in _DEFINITIONS or keyword in _REFERENCES:
                continue
            # Some languages write null for every keyword that is not set.
            if value is not None or keyword in ("const", "default"):
                schema[keyword] = self._inside(keyword, value, f"{place}/{keyword}", base)
        if self._ref_stands_alone and "$ref" in written:
            schema = _without_constraints(schema)
        for keyword in _REFERENCES:
            if written.get(keyword) is None:
                continue
            if (reference := self._reference(keyword, written[keyword], base)) is None:
                target = shorten(str(written[keyword]))
                self._invalid(
                    f"{place}/{keyword}", f"it must be self-contained, but needs {target}"
                )
            elif "$ref" in schema:
                schema["allOf"] = [*schema.get("allOf", ()), {"$ref": reference}]
            else:
                schema = {"$ref": reference} | schema
        _gather_required(schema, written)
        _modernize(schema)
        for keyword in list(schema):
            self._check(schema, keyword, place)
        nullable = [schema.pop(keyword, None) for keyword in ("nullable", "x-nullable")]
        return _or_null(schema) if True in nullable else schema

    def _inside(self, keyword: str, value: Any, place: str, base: str) -> Any:
        """A keyword's value, with the schemas in it converted."""
        if isinstance(value, list) and (keyword in _LIST or keyword == "items"):
            return [self._convert(one, f"{place}/{n}", base) for n, one in enumerate(value)]
        if keyword in _ONE:
            return self._convert(value, place, base)
        if keyword in _BY_NAME and value == []:
            return {}  # PHP writes an empty mapping so
        if keyword in _BY_NAME and isinstance(value, dict):
            return {
                name: one
                if keyword == "dependencies" and isinstance(one, list | str)
                else self._convert(one, f"{place}/{_escaped(name)}", base)
                for name, one in value.items()
            }
        return value

    def _check(self, schema: Schema, keyword: str, place: str) -> None:
        """Keep a keyword only if draft 2020-12 allows its value."""
        value = schema[keyword]
        if keyword in _ONE or (keyword in _TEXTS and type(value) is str):
            return
        # The schemas inside have been checked, and their references would not resolve here.
        if keyword in _LIST and isinstance(value, list):
            value = [True] * len(value)
        elif keyword in _BY_NAME and isinstance(value, dict):
            value = dict.fromkeys(value if keyword == "patternProperties" else (), True)
        if not _is_finite(value):  # an infinite bound or default says nothing that JSON can
            del schema[keyword]
            return
        if problem := _problem_with(to_json({keyword: value})):
            del schema[keyword]
            if keyword not in _ANNOTATIONS and value != []:
                self._invalid(f"{place}/{keyword}", f"it is not valid JSON Schema: {problem}")

    def _invalid(self, place: str, problem: str) -> None:
        if not self._drop_invalid:
            raise ValueError(f"at {place}, {problem}")


@lru_cache(maxsize=1024)  # most keywords have few values, and an API may have thousands of tools
def _problem_with(schema: bytes) -> str | None:
    import jsonschema_rs

    try:
        jsonschema_rs.Draft202012Validator(schema.decode())
    except ValueError as error:
        return shorten(str(error).splitlines()[0], 200)
    return None


def _joined(base: str, reference: str) -> tuple[str, str]:
    """The document and the fragment that a reference names."""
    if reference.startswith("#"):  # `urljoin` would lose a base such as urn:uuid:...
        return base, reference[1:]
    document, fragment = urldefrag(urljoin(base, reference))
    return document, fragment


def _is_finite(value: Any) -> bool:
    if isinstance(value, dict | list):
        return all(map(_is_finite, value.values() if isinstance(value, dict) else value))
    return not isinstance(value, float) or math.isfinite(value)


def _without_constraints(schema: Schema) -> Schema:
    """What stands beside a `$ref` before draft 2019-09, where it may describe but not constrain."""
    kept = {key: schema[key] for key in schema if key in _ANNOTATIONS or "nullable" in key}
    if isinstance(schema.get("properties"), dict):
        kept["properties"] = {name: {} for name in schema["properties"]}
    return kept


def _gather_required(schema: Schema, written: Schema) -> None:
    """Move each `required: true` from a property to its object's list."""
    required = schema.get("required", [])
    required = [] if isinstance(required, bool) else required
    required = [required] if isinstance(required, str) else required
    if not isinstance(required, list):
        return
    if isinstance(properties := written.get("properties"), dict):
        marked = (n for n, one in properties.items() if isinstance(one, dict))
        required = [*required, *(n for n in marked if properties[n].get("required") is True)]
    if required:
        schema["required"] = _unique(required)
    else:
        schema.pop("required", None)


def _modernize(schema: Schema) -> None:
    """Rewrite the keywords that older drafts and other dialects spell differently."""
    if isinstance(kinds := schema.get("type"), str | list):
        names = [str(kind).lower() for kind in ([kinds] if isinstance(kinds, str) else kinds)]
        names = _unique([_TYPE_NAMES.get(name, name).replace("none", "null") for name in names])
        schema["type"] = names[0] if len(names) == 1 else names
        if "any" in names:
            del schema["type"]
    for exclusive, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(schema.get(exclusive), bool) and schema.pop(exclusive) and bound in schema:
            schema[exclusive] = schema.pop(bound)
    rest = schema.pop("additionalItems", None)
    if isinstance(schema.get("items"), list):
        schema["prefixItems"] = schema.pop("items")
        if rest is not None:
            schema["items"] = rest
    if isinstance(schema.get("dependencies"), dict):
        for name, needed in schema.pop("dependencies").items():
            needed = [needed] if isinstance(needed, str) else needed
            keyword = "dependentRequired" if isinstance(needed, list) else "dependentSchemas"
            schema.setdefault(keyword, {})[name] = needed
    if "example" in schema:
        schema.setdefault("examples", [schema.pop("example")])
    if isinstance(schema.get("pattern"), str):
        schema["pattern"] = portable_pattern(schema["pattern"])
    if isinstance(by_pattern := schema.get("patternProperties"), dict):
        schema["patternProperties"] = {portable_pattern(key): by_pattern[key] for key in by_pattern}


def _or_null(schema: Schema) -> Schema:
    """`schema`, admitting null too."""
    if not _COMBINING.isdisjoint(schema):
        notes = {key: schema.pop(key) for key in list(schema) if key in _ANNOTATIONS - {"format"}}
        return {"anyOf": [schema, {"type": "null"}], **notes}
    if kinds := schema.get("type"):
        schema["type"] = _unique([*([kinds] if isinstance(kinds, str) else kinds), "null"])
    if None not in schema.get("enum", [None]):
        schema["enum"] = [*schema["enum"], None]
    return schema


def _unique(values: list[Any]) -> list[Any]:
    return list({to_json(value): value for value in values}.values())
