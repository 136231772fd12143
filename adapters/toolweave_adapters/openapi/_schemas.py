"""Cuts self-contained JSON Schemas out of an OpenAPI document.

A tool's schema stands alone, so each component that it uses is copied under its `$defs`. OpenAPI
3.0's own keywords, such as `nullable`, stay: `tool` reads them.
"""

import re
from bisect import bisect_right
from collections.abc import Collection, Mapping
from functools import cached_property
from itertools import islice
from typing import Any

from toolweave.lowlevel import secret_keys

from ._spec import Node, resolved, target_of

Schema = dict[str, Any]

_HOLD_SCHEMAS = frozenset(
    {"items", "prefixItems", "additionalItems", "unevaluatedItems", "contains", "contentSchema"}
    | {"additionalProperties", "unevaluatedProperties", "propertyNames"}
    | {"allOf", "anyOf", "oneOf", "not", "if", "then", "else"}
)
_HOLD_NAMED_SCHEMAS = frozenset({"properties", "patternProperties", "dependentSchemas"})
# These mean nothing to a model, or only in the document that the schema is taken out of.
_DROPPED = frozenset(
    {"$id", "$schema", "$defs", "definitions", "discriminator", "externalDocs", "xml"}
)
_PROSE = frozenset({"title", "description", "example", "examples"})

_MAX_VALUES = 200_000
"""In one schema. YAML's aliases can make a small file stand for billions."""
_REPLY_DEPTH = 3
"""How many `$ref`s deep a reply is described. In some APIs every component leads to all others."""
_MAX_COPIES, _LEAST_COPIES = 5000, 8
"""Of components, in the arguments of all tools together; and the least that one tool may have."""


class Schemas:
    """Converts each component of one document once, for requests or for replies."""

    def __init__(self, spec: Node, *, replies: bool) -> None:
        self._spec = spec
        self._replies = replies
        self._never_sent = "writeOnly" if replies else "readOnly"
        self._names: dict[str, str] = {}
        self._taken: set[str] = set()
        self._components: dict[str, tuple[Any, list[str]]] = {}  # by name
        self._has_negated_component = False
        self._values_left = 0

    def standalone(self, schema: Any) -> Schema:
        """A copy of `schema` with everything that it refers to."""
        return self._with_definitions(*self._convert(schema))

    def of_arguments(self, properties: Schema, required: list[str]) -> Schema:
        """A tool's schema. It keeps a parameter whose type is that of a `readOnly` field."""
        converted, pointers = self._convert(list(properties.values()))
        named = dict(zip(properties, converted, strict=True))
        root = {"type": "object", "properties": named, "required": required}
        return self._with_definitions(root, pointers)

    def trim(self, schemas: Collection[Schema]) -> None:
        """If these hold too many components in all, cut the farthest ones from the largest.

        Where every component leads to all others, each tool would else hold the whole document.
        What is cut admits any value, and is left for the server to check.
        """
        sizes = [len(schema.get("$defs", ())) for schema in schemas]
        if sum(sizes) <= _MAX_COPIES or self._has_negated_component:
            return
        too_many = bisect_right(
            range(max(sizes)), _MAX_COPIES, key=lambda most: sum(min(one, most) for one in sizes)
        )
        most = max(too_many - 1, _LEAST_COPIES)
        for schema, size in zip(schemas, sizes, strict=True):
            if size > most:
                # The nearest come first. Those that the arguments name themselves always stay.
                own = repr(schema["properties"]).count("'$ref'")
                kept = dict(islice(schema["$defs"].items(), max(most, own)))
                used = (self._names[one] for name in kept for one in self._components[name][1])
                schema["$defs"] = dict.fromkeys(used, self._anything) | kept

    @cached_property
    def _anything(self) -> Schema:
        """Stands for a component that was cut. It names the secrets that may be in one."""
        definitions = {name: schema for name, (schema, _) in self._components.items()}
        secrets = {name: {"writeOnly": True} for name in secret_keys({"$defs": definitions})}
        return {"additionalProperties": True} | ({"properties": secrets} if secrets else {})

    def _with_definitions(self, root: Schema, pointers: list[str]) -> Schema:
        definitions: Schema = {}
        depth = 1
        while pointers:
            deeper = []
            for pointer in pointers:
                if (name := self._names[pointer]) in definitions:
                    continue
                definitions[name] = {}
                if not self._replies or depth <= _REPLY_DEPTH:
                    if name not in self._components:
                        self._components[name] = self._convert(target_of(pointer, self._spec))
                    definitions[name], used = self._components[name]
                    deeper += used
            pointers, depth = deeper, depth + 1
        return {**root, "$defs": definitions} if definitions else root

    def _convert(self, schema: Any) -> tuple[Any, list[str]]:
        """The copy, and the pointers in it."""
        pointers: list[str] = []
        self._values_left = _MAX_VALUES
        return self._schema(schema, pointers), pointers

    def _schema(self, schema: Any, pointers: list[str]) -> Any:
        if isinstance(schema, list):
            self._count()
            return [self._schema(one, pointers) for one in schema]
        if not isinstance(schema, Mapping):
            return self._value(schema)
        self._count()
        unsent = self.unsent(schema)
        copy: Schema = {}
        for keyword, held in schema.items():
            if keyword in _DROPPED or str(keyword).startswith("x-"):
                continue
            if keyword == "$ref":
                pointers.append(str(held))
                copy[keyword] = f"#/$defs/{self._name(str(held))}"
            elif keyword in _HOLD_SCHEMAS:
                before = len(pointers)
                copy[keyword] = self._schema(held, pointers)
                # There, a component that admitted more would make the whole admit less.
                self._has_negated_component |= keyword in ("not", "if") and len(pointers) > before
            elif keyword in _HOLD_NAMED_SCHEMAS and isinstance(held, Mapping):
                kept = (name for name in held if name not in unsent)
                copy[keyword] = {str(name): self._schema(held[name], pointers) for name in kept}
            elif keyword == "required" and isinstance(held, list):
                copy[keyword] = [str(name) for name in held if name not in unsent]
            elif not (self._replies and keyword in _PROSE):
                copy[str(keyword)] = self._value(held)
        if "oneOf" in copy and "anyOf" not in copy:
            # Published branches often overlap, or differ only by a discriminator. The server knows.
            copy["anyOf"] = copy.pop("oneOf")
        if "discriminator" in schema and "anyOf" not in copy:
            copy.setdefault("additionalProperties", True)  # a base, to which each kind adds fields
        return copy

    def unsent(self, schema: Node) -> set[Any]:
        """The properties that travel only the other way, those it inherits included."""
        found = set()
        for part in (schema, *(resolved(one, self._spec) for one in schema.get("allOf") or ())):
            for name, inner in (part.get("properties") or {}).items():
                if resolved(inner, self._spec).get(self._never_sent) is True:
                    found.add(name)
        return found

    def _value(self, value: Any) -> Any:
        """Data, such as an example. It is kept as it is, but counts towards the limit."""
        self._count()
        if isinstance(value, Mapping | list):
            for inner in value.values() if isinstance(value, Mapping) else value:
                self._value(inner)
        return value

    def _count(self) -> None:
        self._values_left -= 1
        if self._values_left < 0:
            raise ValueError(f"a schema holds more than {_MAX_VALUES:,} values")

    def _name(self, pointer: str) -> str:
        if pointer not in self._names:
            name = re.sub(r"[^A-Za-z0-9_.-]+", "_", pointer.removeprefix("#/components/schemas/"))
            self._names[pointer] = unused(name, self._taken)
        return self._names[pointer]


def unused(name: str, taken: set[str]) -> str:
    """`name`, numbered if it is taken. It is taken from then on."""
    chosen, number = name, 1
    while chosen in taken:
        number += 1
        chosen = f"{name}_{number}"
    taken.add(chosen)
    return chosen
