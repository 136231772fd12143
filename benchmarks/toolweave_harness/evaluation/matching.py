"""Whether a call's arguments are the ones that an answer asks for."""

from collections.abc import Mapping
from typing import Any

from toolweave_harness.bfcl import MAY_BE_LEFT_OUT, Expected
from toolweave_harness.evaluation.questions import Made

# BFCL's rule, under which "April 1, 2024" and "april 1 2024" are one value.
_LOOSE = str.maketrans("'", '"', " ,./-_*^")
_ABSENT = object()


def wrong_arguments(call: Made, answer: Made | Expected, schema: Mapping[str, Any]) -> list[str]:
    """The names of the arguments that are wrong, missing or extra."""
    if isinstance(call.arguments, str) or isinstance(answer.arguments, str):
        return ["(not a JSON object)"]
    if isinstance(answer, Expected):
        return _unaccepted(call.arguments, answer.accepted)
    properties = schema.get("properties")
    wrong = []
    for name in answer.arguments | call.arguments:
        # Leaving an argument out and passing its default are the same call.
        declared = properties.get(name) if isinstance(properties, dict) else None
        default = declared.get("default", _ABSENT) if isinstance(declared, dict) else _ABSENT
        if not _equal(call.arguments.get(name, default), answer.arguments.get(name, default)):
            wrong.append(name)
    return wrong


def _equal(value: Any, wanted: Any) -> bool:
    """Equality in JSON, where 1 is 1.0 but is not true."""
    if isinstance(value, dict) and isinstance(wanted, dict):
        return value.keys() == wanted.keys() and all(_equal(value[k], wanted[k]) for k in value)
    if isinstance(value, list) and isinstance(wanted, list):
        return len(value) == len(wanted) and all(map(_equal, value, wanted))
    return isinstance(value, bool) == isinstance(wanted, bool) and bool(value == wanted)


def _unaccepted(arguments: dict[str, Any], accepted: dict[str, Any]) -> list[str]:
    wrong = []
    for name in accepted | arguments:
        values = accepted.get(name, [])
        values = values if isinstance(values, list) else [values]
        if name in arguments:
            right = any(_accepts(wanted, arguments[name]) for wanted in values)
        else:
            right = MAY_BE_LEFT_OUT in values
        if not right:
            wrong.append(name)
    return wrong


def _accepts(wanted: Any, value: Any) -> bool:
    if isinstance(value, dict) and isinstance(wanted, dict):
        return not _unaccepted(value, wanted)
    if isinstance(value, list) and isinstance(wanted, list):
        return len(value) == len(wanted) and all(map(_accepts, wanted, value))
    if isinstance(value, str) and isinstance(wanted, str):
        return value.translate(_LOOSE).lower() == wanted.translate(_LOOSE).lower()
    return _equal(value, wanted)
