"""A schema in brief, such as `{id: integer, tags: [string]}`: enough to write a path."""

import json
from collections.abc import Mapping
from typing import Any

_LENGTH = 600
_DEPTH = 5
# Definitions that each use the next one twice would otherwise take exponential time.
_NODES = 500


def shape(schema: Mapping[str, Any], length: int = _LENGTH) -> str:
    """`schema` in brief. Levels below the first are shown only while they fit in `length`."""
    text = _Walk(schema).shape(schema, 1, ())
    # Depth goes first when it is too long, since a path needs the outer names before the inner.
    for depth in range(2, _DEPTH + 1):
        deeper = _Walk(schema).shape(schema, depth, ())
        if len(deeper) > min(length, _LENGTH):
            break
        text = deeper
    return text


def resolve(pointer: str, root: Mapping[str, Any]) -> Any:
    """What a local `$ref` points at, or None."""
    if pointer != "#" and not pointer.startswith("#/"):
        return None
    target: Any = root
    for step in pointer.split("/")[1:]:
        if isinstance(target, list):
            target = {str(index): inner for index, inner in enumerate(target)}
        if not isinstance(target, Mapping):
            return None
        target = target.get(step.replace("~1", "/").replace("~0", "~"))
    return target


class _Walk:
    """One pass over a schema, which gives up after a fixed number of nodes."""

    def __init__(self, root: Mapping[str, Any]) -> None:
        self._root = root
        self._left = _NODES

    def shape(self, schema: Any, depth: int, inside: tuple[str, ...]) -> str:
        self._left -= 1
        if not isinstance(schema, Mapping) or self._left < 0 or len(inside) > 2 * _DEPTH:
            return "any"
        if isinstance(pointer := schema.get("$ref"), str):
            if pointer in inside:
                return "{…}"
            return self.shape(resolve(pointer, self._root), depth, (*inside, pointer))
        kind = schema.get("type")
        branches = None if "properties" in schema else schema.get("anyOf") or schema.get("oneOf")
        if isinstance(kind, list):
            branches = [{**schema, "type": one} for one in kind]
        if branches:
            return "|".join(dict.fromkeys(self.shape(one, depth, inside) for one in branches))
        choices = [schema["const"]] if "const" in schema else schema.get("enum", ())
        if 0 < len(choices) <= 8:
            return "|".join(json.dumps(choice, ensure_ascii=False) for choice in choices)
        if kind == "array":
            items = schema.get("prefixItems") or [schema.get("items")]
            return f"[{', '.join(self.shape(item, depth, inside) for item in items)}]"
        fields = schema.get("properties") if kind in ("object", None) else None
        if not fields and isinstance(values := schema.get("additionalProperties"), Mapping):
            fields = {"<key>": values}
        if not fields:
            return str(kind or "any")
        if not depth:
            return "{…}"
        shown = (f"{name}: {self.shape(one, depth - 1, inside)}" for name, one in fields.items())
        return f"{{{', '.join(shown)}}}"
