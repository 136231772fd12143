"""`run_batch`: one call that holds many, for a model that writes only one call a turn.

It is never executed. It is replaced by the calls in it, which are checked and approved as usual.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from toolweave import Call
from toolweave.lowlevel import Refusal, Sizes, arguments_text, parse_arguments

from .arguments import exact_text

NAME = "run_batch"
DESCRIPTION = (
    "Call several tools at once. Calls that do not depend on each other run concurrently, and "
    "the results come back in order. A reference's position counts in this list."
)
_FORM = 'Send {"calls": [{"name": "a_tool", "arguments": {...}}, ...]}.'


def schema(names: Iterable[str]) -> dict[str, Any]:
    """The parameters of `run_batch`, given the names of the tools that it may hold."""
    call = {
        "type": "object",
        "properties": {
            "name": {"type": "string", "enum": list(names)},
            "arguments": {"type": "object", "additionalProperties": True},
        },
        "required": ["name", "arguments"],
    }
    return {
        "type": "object",
        "properties": {"calls": {"type": "array", "items": call}},
        "required": ["calls"],
    }


def expand(id: str, arguments: Any, sizes: Sizes) -> list[Call]:
    """The calls in a `run_batch` call, with ids made from its own.

    Raises:
        Refusal: It is malformed. None of it should run, as its positions cannot be trusted.
    """
    parsed = parse_arguments(arguments_text(arguments), sizes, keep_digits=True)
    entries = parsed.get("calls")
    if isinstance(entries, str):  # some models write a list as JSON text
        entries = parse_arguments(f'{{"calls":{entries}}}', sizes, keep_digits=True)["calls"]
    if parsed.keys() != {"calls"} or not isinstance(entries, list) or not entries:
        message = f'{NAME} takes only "calls", a list of at least one call.'
        raise Refusal("invalid_arguments", message, _FORM)
    calls = []
    for index, entry in enumerate(entries):
        if (
            not isinstance(entry, dict)
            or not isinstance(entry.get("name"), str)
            or not entry.keys() <= {"name", "arguments", "id"}
        ):
            message = f'calls[{index}]: each call is an object with "name" and "arguments".'
            raise Refusal("invalid_arguments", message, _FORM)
        label = str(entry.get("id") or f"{id}-{index + 1}")
        calls.append(Call(label, entry["name"], exact_text(entry.get("arguments"))))
    return calls


def join(texts: Sequence[str], ok: bool) -> str:
    """The answer to a `run_batch` call, from the JSON text of each result in it."""
    return f'{{"ok":{"true" if ok else "false"},"data":[{",".join(texts)}],"source":"{NAME}"}}'
