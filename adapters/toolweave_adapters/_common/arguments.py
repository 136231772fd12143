"""A call's arguments between their two forms: JSON text, and a parsed object."""

import json
from collections.abc import Mapping
from typing import Any

from toolweave.lowlevel import LongNumber, loads


def as_object(arguments: Any) -> dict[str, Any]:
    """Arguments as a provider takes them back: what is not a JSON object becomes an empty one."""
    try:
        value = arguments
        if not isinstance(value, str):
            value = json.dumps(dict(value) if isinstance(value, Mapping) else value)
        value = loads(value)
        if isinstance(value, str):
            value = loads(value)
        json.dumps(value, allow_nan=False)  # 1e999 parses, to infinity
    except (ValueError, TypeError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def as_text(arguments: Any) -> str:
    """`as_object`, as JSON text. Sound text is kept to the byte, which keeps prompt caches warm."""
    value = as_object(arguments)
    if value and isinstance(arguments, str) and arguments.lstrip().startswith("{"):
        return arguments
    return json.dumps(value, ensure_ascii=False)


def exact_text(value: Any) -> str:
    """Arguments parsed with `keep_digits=True` as JSON again, with every digit the model wrote."""
    if isinstance(value, dict):
        pairs = (f"{json.dumps(key)}:{exact_text(inner)}" for key, inner in value.items())
        return f"{{{','.join(pairs)}}}"
    if isinstance(value, list):
        return f"[{','.join(map(exact_text, value))}]"
    return value.text if isinstance(value, LongNumber) else json.dumps(value, ensure_ascii=False)
