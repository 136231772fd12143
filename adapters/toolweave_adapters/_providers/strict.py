"""Schemas that a provider will enforce while the model writes.

A provider refuses a whole request over one keyword that it does not know. So only listed keywords
are kept: the others move to the description, and the orchestrator still checks them. A tool that
cannot be expressed, or that would pass a cap, is sent as it is, without `strict`.

OpenAI makes the model write every property, so there null stands for "left out", and the
orchestrator drops it. That is not possible where null is also a value that the property takes.
"""

import json
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from .._common.definitions import REFERENCE, Schema, map_children, widen
from .._common.schema_summary import resolve

_STRUCTURE = frozenset(
    {"type", "properties", "required", "additionalProperties", "items", "anyOf", "enum", "const"}
    | {"$ref", "$defs", "definitions", "description"}
)
_SILENT = frozenset({"title", "$schema", "$id", "$comment", "discriminator"})
_FORMATS = frozenset(
    {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid"}
)


@dataclass(frozen=True, kw_only=True)
class Dialect:
    """The part of JSON Schema that one provider can enforce.

    Attributes:
        bounds: The keywords that it enforces, beyond those that give a schema its structure.
        all_required: Every property must be required, so an optional one takes null instead.
        per_tool: Caps on what `_Counts` counts, for one tool.
        per_request: The same for all the strict tools of a request.
    """

    bounds: frozenset[str]
    all_required: bool
    per_tool: Mapping[str, int]
    per_request: Mapping[str, int]


OPENAI = Dialect(
    bounds=frozenset(
        {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
        | {"minItems", "maxItems"}
    ),
    all_required=True,
    per_tool={
        "properties": 5000,
        "depth": 10,
        "choices": 1000,
        "characters": 120_000,
        "long_enums": 0,
    },
    per_request={},
)
ANTHROPIC = Dialect(
    bounds=frozenset(),
    all_required=False,
    per_tool={"recursion": 0},
    per_request={"tools": 20, "optional": 24, "unions": 16},
)


class _Unfit(Exception):
    """Closing this schema would keep the model from writing something valid."""


class StrictRequest:
    """Makes the tools of one request strict, in order, while the provider's caps allow."""

    def __init__(self, dialect: Dialect) -> None:
        self._dialect = dialect
        self._used: Counter[str] = Counter()

    def admit(self, schema: Schema, none_by_default: Collection[str]) -> Schema | None:
        """The strict form of `schema`, or None if it has to go without.

        Args:
            none_by_default: The parameters for which the tool cannot tell null from "left out".
        """
        try:
            if "$ref" in schema:
                raise _Unfit
            if self._dialect.all_required and _null_is_ambiguous(schema, none_by_default):
                raise _Unfit
            strict: Schema = self._close({"additionalProperties": False, **schema})
            counts = _Counts(strict).count(strict) + Counter(tools=1)
        except _Unfit:
            return None
        used = self._used + counts
        if any(counts[what] > cap for what, cap in self._dialect.per_tool.items()) or any(
            used[what] > cap for what, cap in self._dialect.per_request.items()
        ):
            return None
        self._used = used
        return strict

    def _close(self, schema: Any) -> Any:
        if not isinstance(schema, dict):
            raise _Unfit
        rules = _simplify(schema)
        node = map_children(self._known(rules), self._close)
        kinds = node.get("type", ())
        if "object" in kinds or "properties" in node:
            self._close_object(node, rules.get("additionalProperties"))
        elif "array" in kinds and not isinstance(node.get("items"), dict):
            raise _Unfit
        if "anyOf" in node and node.keys() & {"type", "properties"}:
            raise _Unfit
        if not node.keys() & {"type", "anyOf", "$ref"}:
            raise _Unfit
        if "$ref" in node and len(node) > 1:  # it may have no siblings
            node["anyOf"] = [{"$ref": node.pop("$ref")}]
        return node

    def _known(self, rules: Schema) -> Schema:
        node, moved = {}, []
        for keyword, value in rules.items():
            if (
                keyword in _STRUCTURE
                or keyword in self._dialect.bounds
                or (keyword == "format" and value in _FORMATS)
                or (keyword == "pattern" and value == REFERENCE)
            ):
                node[keyword] = value
            elif keyword not in _SILENT and (keyword, value) != ("default", None):
                moved.append(f"{keyword}: {json.dumps(value, ensure_ascii=False)}")
        if moved:
            node["description"] = f"{node.get('description', '')} ({', '.join(moved)})".strip()
        node.pop("additionalProperties", None)
        return node

    def _close_object(self, node: Schema, others: Any) -> None:
        if others not in (None, False) or (others is None and not node.get("properties")):
            raise _Unfit  # a mapping with keys of the model's choosing
        node.setdefault("type", "object")
        properties = node.setdefault("properties", {})
        required = node.get("required", [])
        if not properties.keys() >= set(required):
            raise _Unfit
        if self._dialect.all_required:
            for name in properties.keys() - set(required):
                properties[name] = widen(properties[name], {"type": "null"})
            required = list(properties)
        node |= {"required": required, "additionalProperties": False}


def _null_is_ambiguous(root: Schema, none_by_default: Collection[str]) -> bool:
    """Whether some optional property takes null, as a value that may differ from leaving it out."""
    nodes: list[Any] = [root]
    while nodes:
        if not isinstance(node := nodes.pop(), dict):
            continue
        exempt = {*node.get("required", ()), *(none_by_default if node is root else ())}
        for name, inner in node.get("properties", {}).items():
            if name not in exempt and _takes_null(inner, root, frozenset()):
                return True
        map_children(node, nodes.append)
    return False


def _takes_null(schema: Any, root: Schema, followed: frozenset[str]) -> bool:
    if not isinstance(schema, dict):
        return bool(schema)
    if (pointer := schema.get("$ref")) is not None:
        inner = followed | {pointer}
        if pointer in followed or not _takes_null(resolve(pointer, root), root, inner):
            return False
    branches = schema.get("anyOf") or schema.get("oneOf") or [True]
    return (
        "null" in schema.get("type", "null")
        and None in schema.get("enum", [None])
        and schema.get("const") is None
        and any(_takes_null(branch, root, followed) for branch in branches)
        and all(_takes_null(branch, root, followed) for branch in schema.get("allOf", ()))
    )


def _simplify(schema: Schema) -> Schema:
    """The same rules, or looser ones, in keywords that strict modes have."""
    rules = dict(schema)
    if len(rules.get("allOf", ())) == 1 and not rules.keys() & {"properties", "required"}:
        (only,) = rules.pop("allOf")
        rules = {**only, **rules}
    if "oneOf" in rules and "anyOf" not in rules:
        rules["anyOf"] = rules.pop("oneOf")
    if rules.keys() & {"allOf", "oneOf", "patternProperties", "if", "dependentSchemas"}:
        raise _Unfit
    if "prefixItems" in rules and not rules.get("items"):
        items = list({json.dumps(item): item for item in rules.pop("prefixItems")}.values())
        rules["items"] = items[0] if len(items) == 1 else {"anyOf": items}
    if "prefixItems" in rules:
        raise _Unfit
    choices = [rules["const"]] if "const" in rules else rules.get("enum")
    if choices and "type" not in rules and all(isinstance(choice, str) for choice in choices):
        rules["type"] = "string"
    return rules


class _Counts:
    """Counts what providers cap. A definition counts each time it is used, to be safe."""

    def __init__(self, root: Schema) -> None:
        self._root = root
        self._definitions: dict[str, Counter[str]] = {"#": Counter(recursion=1)}

    def count(self, node: Schema) -> Counter[str]:
        if (pointer := node.get("$ref")) is not None:
            if pointer not in self._definitions:
                self._definitions[pointer] = Counter(recursion=1)  # if met again on the way down
                if (target := resolve(pointer, self._root)) is None:
                    raise _Unfit
                self._definitions[pointer] = self.count(target)
            return self._definitions[pointer]
        properties = node.get("properties", {})
        choices = [node["const"]] if "const" in node else node.get("enum", ())
        length = sum(len(str(choice)) for choice in choices)
        counts = Counter(
            characters=length + sum(map(len, (*properties, *node.get("$defs", ())))),
            long_enums=int(len(choices) > 250 and length > 15_000),
            properties=len(properties),
            optional=len(properties) - len(node.get("required", ())),
            unions=int("anyOf" in node or isinstance(node.get("type"), list)),
            choices=len(node.get("enum", ())),
        )
        items = [node["items"]] if "items" in node else []
        depth = 0
        for child in (*properties.values(), *node.get("anyOf", ()), *items):
            inner = self.count(child)
            counts.update(inner)
            depth = max(depth, inner["depth"])
        counts["depth"] = depth + ("properties" in node or "items" in node)
        return counts
