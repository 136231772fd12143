"""Writes a value as a parameter's `style` and `explode` say. Every part is percent-encoded.

| Style | A list, plain | Exploded |
|---|---|---|
| simple | `a,b` | `a,b` |
| label | `.a,b` | `.a.b` |
| matrix | `;id=a,b` | `;id=a;id=b` |
| form | `id=a,b` | `id=a&id=b` |
| spaceDelimited, pipeDelimited | `id=a%20b`, `id=a%7Cb` | `id=a&id=b` |
| deepObject | | `id[0]=a&id[1]=b`, encoded |
"""

import json
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import quote

Escape = Callable[[str], str]

STYLES = {
    "path": ("simple", "label", "matrix"),
    "query": ("form", "spaceDelimited", "pipeDelimited", "deepObject"),
    "header": ("simple",),
    "cookie": ("form",),
}
"""Those of each location, the default first."""

_DELIMITERS = {"spaceDelimited": "%20", "pipeDelimited": "%7C"}


def percent_encoded(text: str) -> str:
    return quote(text, safe="")


def as_text(value: Any) -> str:
    """Text as it is, and anything else as JSON, so that a boolean is `true`."""
    if isinstance(value, str):
        return value
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def as_pairs(name: str, value: Any, style: str, explode: bool) -> list[tuple[str, str]]:
    """The names and values for a query string, a form or cookies."""
    if style == "deepObject":
        pairs = list(_nested(name, value))
    elif explode and isinstance(value, dict):
        pairs = [(key, one) for key, inner in value.items() for one in _listed(inner)]
    elif explode or value == []:
        pairs = [(name, one) for one in _listed(value)]
    else:
        joined = _DELIMITERS.get(style, ",").join(_parts(value, False, percent_encoded))
        return [(percent_encoded(name), joined)]
    return [
        (percent_encoded(key), percent_encoded(as_text(one)))
        for key, one in pairs
        if one is not None
    ]


def as_string(
    name: str, value: Any, style: str, explode: bool, escape: Escape = percent_encoded
) -> str:
    """The text for a path or a header."""
    if style == "matrix":
        pairs = as_pairs(name, value, "form", explode)
        return "".join(f";{key}={text}" if text else f";{key}" for key, text in pairs)
    parts = _parts(value, explode, escape)
    return "." + ("." if explode else ",").join(parts) if style == "label" else ",".join(parts)


def _parts(value: Any, explode: bool, escape: Escape) -> list[str]:
    if isinstance(value, dict):
        if explode:
            return [f"{escape(key)}={escape(as_text(inner))}" for key, inner in value.items()]
        value = [one for pair in value.items() for one in pair]
    return [escape(as_text(one)) for one in _listed(value)]


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _nested(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """OpenAPI defines one level of an object. Deeper ones and lists go on in the usual way."""
    if isinstance(value, dict | list):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _nested(f"{name}[{key}]", inner)
    else:
        yield name, value
