"""Two questions that references ask of a tool's JSON Schemas."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

_MAX_HOPS = 32


def may_have_key(schema: Any, key: str) -> bool:
    """False only if the schema rules out a value that is an object with this key."""
    return any(
        "object" in _types(one) and (key in one.get("properties", {}) or _takes_other_keys(one))
        for one in _alternatives(schema, schema)
    )


def admits_null(schema: Any, path: Sequence[str | int]) -> bool:
    """Whether null is a value of its own at this place, and not a way to leave something out."""
    here = list(_alternatives(schema, schema))
    for step in path:
        inside = [_inside(one, step) for one in here if _kind(step) in _types(one)]
        if not inside:
            return True  # the value has the wrong shape, and validation will say so
        here = [one for inner in inside for one in _alternatives(inner, schema)]
    return any(
        "null" in _types(one) and None in one.get("enum", [one.get("const")]) for one in here
    )


def _alternatives(schema: Any, root: Any, hops: int = 0) -> Iterator[Mapping[str, Any]]:
    """The plain schemas of which a value must match one. What is not understood admits all."""
    if not isinstance(schema, Mapping) or hops > _MAX_HOPS:
        yield {}
    elif "type" in schema or "properties" in schema:
        yield schema
    elif isinstance(pointer := schema.get("$ref"), str):
        yield from _alternatives(_follow(pointer, root), root, hops + 1)
    elif branches := schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf", [])[:1]:
        for branch in branches:
            yield from _alternatives(branch, root, hops + 1)
    else:
        yield schema


def _follow(pointer: str, root: Any) -> Any:
    for step in pointer.split("/")[1:]:
        name = step.replace("~1", "/").replace("~0", "~")
        root = root.get(name) if isinstance(root, Mapping) else None
    return root


def _types(schema: Mapping[str, Any]) -> Sequence[str]:
    types: str | Sequence[str] = schema.get("type", ("object", "array", "null"))
    return [types] if isinstance(types, str) else types


def _kind(step: str | int) -> str:
    return "object" if isinstance(step, str) else "array"


def _takes_other_keys(schema: Mapping[str, Any]) -> bool:
    return schema.get("additionalProperties", not schema.get("properties")) is not False


def _inside(schema: Mapping[str, Any], step: str | int) -> Any:
    if isinstance(step, str):
        return schema.get("properties", {}).get(step, schema.get("additionalProperties"))
    first = schema.get("prefixItems", ())
    return first[step] if step < len(first) else schema.get("items")
