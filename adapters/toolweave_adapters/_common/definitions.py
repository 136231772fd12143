"""What a model is shown of a tool: its name, what it returns, and where references may stand."""

import hashlib
import json
import re
import sys
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from typing import Any

from toolweave.lowlevel import INSTRUCTIONS, AnyTool, Mark

from .schema_summary import resolve, shape

Schema = dict[str, Any]

REFERENCE = r"^\{\{call:.+\}\}$"
"""The pattern of a value that is one reference and nothing else."""
LESSON = f"For every tool: {INSTRUCTIONS}"
"""How to write a reference, as it stands in a tool's description."""

_VERBATIM_NOTE = "Taken literally: references do not work here."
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
_NOT_AT_ROOT = ("anyOf", "oneOf", "allOf", "not", "enum")
_DEFINED = re.compile(r"#/(?:\$defs|definitions)/[^/]+")


def describe(tool: AnyTool, *, teach: bool = False) -> str:
    """The tool's description and the shape of its value.

    Args:
        teach: Also say how to write a reference. One tool in a list is enough.
    """
    return join_lines(tool.description, returns_line(tool), LESSON if teach else "")


def returns_line(tool: AnyTool, length: int = sys.maxsize) -> str:
    """The line that gives the shape of the tool's value, or "" if there is nothing to say.

    Args:
        length: Inner levels of the shape are left out to keep the line this short.
    """
    returns = shape(tool.returns, length - len("Returns ")) if tool.returns else "any"
    return f"Returns {returns}" if returns not in ("any", "null") else ""


def join_lines(*lines: str | None) -> str:
    """Those of `lines` that are not empty, as one text."""
    return "\n".join(filter(None, lines))


def with_note(schema: Any, note: str) -> Schema:
    """A copy of one node of a schema, with `note` added to its description."""
    node = schema if isinstance(schema, dict) else {} if schema else {"not": {}}
    return node | {"description": join_lines(node.get("description"), note)}


def parameters(tool: AnyTool, *, references: bool = True, strict: bool = False) -> Schema:
    """A copy of the tool's schema in which any value that is not `Verbatim` may be a reference.

    Args:
        references: False leaves the schema as it is, but for what providers refuse.
        strict: The provider will enforce the schema, so admit no other text in its place.
    """
    root = _acceptable(tool.schema)
    if not references:
        return root
    scanned, literal = _sort_values(tool, root)

    def widened(schema: Any) -> Any:
        if not isinstance(schema, dict):
            return schema
        node = map_children(schema, widened)
        if id(schema) in scanned:
            node = _or_reference(node, strict)
        return with_note(node, _VERBATIM_NOTE) if id(schema) in literal else node

    return map_children(root, widened)


def _sort_values(tool: AnyTool, root: Schema) -> tuple[set[int], set[int]]:
    """The ids of the schemas of values that may hold references, and of `Verbatim` ones."""
    stack: list[tuple[Any, frozenset[str | None]]] = [(root | {"properties": {}}, frozenset())]
    scanned: set[int] = set()
    literal: set[int] = set()
    for name, schema in root["properties"].items():
        if name in tool.verbatim:
            literal.add(id(schema))
        else:
            marks = tool.marks.get(name, {})
            stack.append((schema, frozenset(key for key in marks if Mark.VERBATIM in marks[key])))
            scanned.add(id(schema))
    seen = set()
    while stack:
        node, verbatim = stack.pop()
        if not isinstance(node, dict) or (id(node), verbatim) in seen:
            continue
        seen.add((id(node), verbatim))
        fields = node.get("properties", {})
        literal.update(id(fields[key]) for key in fields if key in verbatim)
        values = [fields[key] for key in fields if key not in verbatim]
        values += node.get("items"), node.get("additionalProperties"), *node.get("prefixItems", ())
        values += node.get("patternProperties", {}).values()
        scanned.update(map(id, values))
        branches = [one for keyword in ("anyOf", "oneOf", "allOf") for one in node.get(keyword, ())]
        branches += node.get("then"), node.get("else"), resolve(node.get("$ref", ""), root)
        stack += ((inner, verbatim) for inner in (*values, *branches))
    return scanned, literal


def _acceptable(original: Mapping[str, Any]) -> Schema:
    """A copy that no provider refuses. It may be looser: calls are checked against the original."""
    shared: dict[str, str] = {}
    definitions: Schema = {}

    def copy(schema: Any) -> Any:
        if not isinstance(schema, Mapping):
            return schema
        node = map_children(schema, copy)
        if "array" in node.get("type", ()):
            node.setdefault("items", {})
        # A pointer into the middle of the schema would miss once that part has been widened.
        if (pointer := node.get("$ref", "")).startswith("#/") and not _DEFINED.fullmatch(pointer):
            if pointer not in shared:
                name = shared[pointer] = f"shared_{len(shared) + 1}"
                definitions[name] = copy(resolve(pointer, original) or {})
            node["$ref"] = f"#/$defs/{shared[pointer]}"
        return node

    root: Schema = {"properties": {}, **copy(original), "type": "object"}
    if definitions:
        root["$defs"] = root.get("$defs", {}) | definitions
    if rules := {keyword: root.pop(keyword) for keyword in _NOT_AT_ROOT if keyword in root}:
        _lift(root, rules)
    return root


def _lift(root: Schema, rules: Schema) -> None:
    """Name every parameter at the root, and say in words how they may be combined."""
    own = set(root["properties"])
    said: Schema = {}
    for keyword, branches in rules.items():
        said[keyword] = branches
        if keyword in _HOLD_MANY:
            said[keyword] = []
            for branch in branches:
                if isinstance(branch, dict) and "$ref" in branch:
                    branch = resolve(branch["$ref"], root)
                branch = dict(branch) if isinstance(branch, dict) else {}
                for name, inner in branch.pop("properties", {}).items():
                    earlier = root["properties"].setdefault(name, inner)
                    if name not in own and earlier != inner and isinstance(earlier, dict):
                        root["properties"][name] = widen(earlier, inner)
                said[keyword].append({"required": branch.get("required", [])})
    root["description"] = f"{root.get('description', '')} Must meet: {json.dumps(said)}".strip()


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


def portable(name: str) -> str:
    """The nearest name that every provider takes."""
    safe = re.sub(r"[^A-Za-z0-9_-]", "_", name[:64])
    return safe if re.match("[A-Za-z_]", safe) else f"_{safe}"[:64]


def shown_names(names: Collection[str], accepted: re.Pattern[str]) -> dict[str, str]:
    """Each of `names` in a form that matches `accepted`, and differs from all the others.

    It does not depend on the order of registration, so that a stored conversation keeps its
    meaning in another process.
    """
    shown = {name: name if accepted.fullmatch(name) else portable(name) for name in names}
    counts = Counter(shown.values())
    for name, safe in shown.items():
        if safe != name and (counts[safe] > 1 or len(name) > 64):
            digest = hashlib.sha256(name.encode(errors="replace")).hexdigest()[:8]
            shown[name] = f"{safe[:55]}_{digest}"
    return shown
