"""What a model is shown of a tool: its name, what it returns, and where references may stand."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from typing import Any

from toolweave._instructions import INSTRUCTIONS
from toolweave._tool import AnyTool

Schema = dict[str, Any]

REFERENCE = r"^\{\{call:.+\}\}$"
_HOLD_ONE = frozenset(
    {"items", "additionalProperties", "contains", "not", "if", "then", "else", "propertyNames"}
    | {"unevaluatedProperties", "unevaluatedItems", "additionalItems"}
)
_HOLD_MANY = frozenset({"anyOf", "oneOf", "allOf", "prefixItems"})
_HOLD_NAMED = frozenset(
    {"properties", "patternProperties", "$defs", "definitions", "dependentSchemas"}
)
_NOTES = frozenset({"description", "default", "examples", "deprecated"})
_NARROW_TEXT = frozenset({"enum", "const", "pattern", "format", "minLength", "maxLength"})
_SHAPE_LENGTH = 600
_SHAPE_DEPTH = 5


def describe(tool: AnyTool, *, teach: bool = False) -> str:
    """The tool's description and the shape of its value.

    Args:
        teach: Also say how to write a reference. One tool in a list is enough.
    """
    returns = shape(tool.returns) if tool.returns else "any"
    lines = (
        tool.description,
        f"Returns {returns}" if returns not in ("any", "null") else "",
        f"For every tool: {INSTRUCTIONS}" if teach else "",
    )
    return "\n".join(filter(None, lines))


def parameters(tool: AnyTool, *, references: bool = True, strict: bool = False) -> Schema:
    """A copy of the tool's schema in which any value, at any depth, may be a reference.

    Args:
        strict: The provider will enforce the schema, so admit no other text in its place.
    """

    def copy(schema: Any) -> Any:
        if not isinstance(schema, Mapping):
            return schema
        node = map_children(schema, copy)
        if references:
            exempt = tool.verbatim if schema is tool.schema else ()
            for name, inner in node.get("properties", {}).items():
                if name not in exempt:
                    node["properties"][name] = _or_reference(inner, strict)
                else:
                    node["properties"][name] = _unchanged(schema["properties"][name])
            for keyword in ("items", "additionalProperties"):
                if keyword in node:
                    node[keyword] = _or_reference(node[keyword], strict)
            if "prefixItems" in node:
                node["prefixItems"] = [_or_reference(item, strict) for item in node["prefixItems"]]
        return node

    return {"type": "object", "properties": {}, **copy(tool.schema)}


def _unchanged(schema: Any) -> Any:
    return map_children(schema, _unchanged) if isinstance(schema, Mapping) else schema


def map_children(schema: Mapping[str, Any], change: Callable[[Any], Any]) -> Schema:
    """A copy of one node, with `change` applied to each schema directly inside it."""
    node = dict(schema)
    for keyword, held in schema.items():
        if keyword in _HOLD_NAMED and isinstance(held, Mapping):
            node[keyword] = {name: change(inner) for name, inner in held.items()}
        elif keyword in _HOLD_MANY or (keyword == "items" and isinstance(held, list)):
            node[keyword] = [change(inner) for inner in held]
        elif keyword in _HOLD_ONE:
            node[keyword] = change(held)
    return node


def widen(schema: Schema, branch: Schema) -> Schema:
    """`schema` or `branch`, as one flat `anyOf` with the notes outside it."""
    notes = {key: value for key, value in schema.items() if key in _NOTES}
    rules = {key: value for key, value in schema.items() if key not in _NOTES}
    branches = rules["anyOf"] if rules.keys() == {"anyOf"} else [rules]
    return schema if branch in branches else {"anyOf": [*branches, branch], **notes}


def _or_reference(schema: Any, strict: bool) -> Any:
    if not isinstance(schema, dict) or _takes_any_text(schema):
        return schema
    # Beside an enum or a format, a bare string would tell the model that anything goes.
    branches = (schema, *schema.get("anyOf", ()))
    if strict or any(isinstance(b, dict) and not _NARROW_TEXT.isdisjoint(b) for b in branches):
        return widen(schema, {"type": "string", "pattern": REFERENCE})
    return widen(schema, {"type": "string"})


def _takes_any_text(schema: Any) -> bool:
    if not isinstance(schema, dict):
        return bool(schema)
    if schema.keys() & (_NARROW_TEXT | {"$ref", "oneOf", "allOf", "not"}):
        return False
    if "type" not in schema and "properties" in schema:
        return False
    return "string" in schema.get("type", "string") and any(
        map(_takes_any_text, schema.get("anyOf", [True]))
    )


def resolve(pointer: str, root: Mapping[str, Any]) -> Any:
    """What a local `$ref` points at, or None."""
    if pointer != "#" and not pointer.startswith("#/"):
        return None
    target: Any = root
    for step in pointer.split("/")[1:]:
        if not isinstance(target, Mapping):
            return None
        target = target.get(step.replace("~1", "/").replace("~0", "~"))
    return target


def shape(schema: Mapping[str, Any]) -> str:
    """A schema in brief, such as `{id: integer, tags: [string]}`: enough to write a path."""
    text = _shape(schema, schema, 1, ())
    # Depth goes first when it is too long, since a path needs the outer names before the inner.
    for depth in range(2, _SHAPE_DEPTH + 1):
        deeper = _shape(schema, schema, depth, ())
        if len(deeper) > _SHAPE_LENGTH:
            break
        text = deeper
    return text


def _shape(schema: Any, root: Mapping[str, Any], depth: int, inside: tuple[str, ...]) -> str:
    if not isinstance(schema, Mapping):
        return "any"
    if isinstance(pointer := schema.get("$ref"), str):
        if pointer in inside:
            return "{…}"
        return _shape(resolve(pointer, root), root, depth, (*inside, pointer))
    kind = schema.get("type")
    branches = None if "properties" in schema else schema.get("anyOf") or schema.get("oneOf")
    if isinstance(kind, list):
        branches = [{**schema, "type": one} for one in kind]
    if branches:
        return "|".join(dict.fromkeys(_shape(one, root, depth, inside) for one in branches))
    if 0 < len(choices := [schema["const"]] if "const" in schema else schema.get("enum", ())) <= 8:
        return "|".join(json.dumps(choice, ensure_ascii=False) for choice in choices)
    if kind == "array":
        items = schema.get("prefixItems") or [schema.get("items")]
        return f"[{', '.join(_shape(item, root, depth, inside) for item in items)}]"
    fields = schema.get("properties") if kind in ("object", None) else None
    if not fields and isinstance(values := schema.get("additionalProperties"), Mapping):
        fields = {"<key>": values}
    if not fields:
        return str(kind or "any")
    if not depth:
        return "{…}"
    shown = (f"{name}: {_shape(inner, root, depth - 1, inside)}" for name, inner in fields.items())
    return f"{{{', '.join(shown)}}}"


def portable(name: str) -> str:
    """The nearest name that every provider takes."""
    safe = re.sub(r"[^A-Za-z0-9_-]", "_", name[:64])
    return safe if re.match("[A-Za-z_]", safe) else f"_{safe}"[:64]


def shown_names(names: Collection[str], accepted: re.Pattern[str]) -> dict[str, str]:
    """Each tool's name as a provider will take it.

    It does not depend on the order of registration, so that a stored conversation keeps its
    meaning in another process.
    """
    shown = {name: name if accepted.fullmatch(name) else portable(name) for name in names}
    counts = Counter(shown.values())
    for name, safe in shown.items():
        if safe != name and (counts[safe] > 1 or len(name) > 64):
            digest = hashlib.sha256(name.encode()).hexdigest()[:8]
            shown[name] = f"{safe[:55]}_{digest}"
    return shown
