"""Reads a call's arguments as JSON: strictly, and bounded in size and depth."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from jiter import from_json
from pydantic_core import to_json

from .errors import Refusal
from .options import Sizes
from .text import shorten

_OBJECT = "Send the arguments as one complete JSON object."


class LongNumber(float):
    """A number with more digits than a float keeps. A `Decimal` parameter takes `text`."""

    text: str


def read_back(data: str | bytes) -> Any:
    """Parse JSON leniently. Only keys are cached, so that values do not linger in memory."""
    return from_json(data.encode() if isinstance(data, str) else data, cache_mode="keys")


def loads(text: str) -> Any:
    """Parse JSON, refusing NaN, repeated keys and anything cut short with `ValueError`."""
    return from_json(
        text.encode(), allow_inf_nan=False, catch_duplicate_keys=True, cache_mode="keys"
    )


def arguments_text(arguments: object) -> str:
    """The arguments as JSON text, however they were given."""
    if isinstance(arguments, str):
        return arguments
    if arguments is None:
        return ""
    try:
        return to_json(dict(arguments) if isinstance(arguments, Mapping) else arguments).decode()
    except ValueError as error:
        if "depth exceeded" in str(error):
            raise Refusal("too_large", "The arguments are nested too deeply.") from None
        message = f"The arguments are not JSON: {shorten(str(error), 200)}"
        raise Refusal("invalid_arguments", message, _OBJECT) from None


def parse_arguments(text: str, sizes: Sizes, keep_digits: bool = False) -> dict[str, Any]:
    """The object in a call's argument text.

    Args:
        text: As the model wrote it. Nothing, or null, stands for no arguments.
        sizes: The limits on length and depth.
        keep_digits: Give a `LongNumber` for each number that a float would change.

    Raises:
        Refusal: It is not one JSON object within the limits.
    """
    if len(text) > sizes.max_argument_size:
        raise Refusal(
            "too_large",
            f"The arguments have {len(text):,} characters; "
            f"the limit is {sizes.max_argument_size:,}.",
            "Split the work into smaller calls.",
        )
    try:
        # `loads`, written out because every call passes here.
        value = from_json(
            text.encode(), allow_inf_nan=False, catch_duplicate_keys=True, cache_mode="keys"
        )
        if type(value) is str:  # some servers encode the object twice
            text = value
            value = loads(text)
    except ValueError as error:
        if not text.strip():
            return {}
        if "recursion limit" in str(error):
            raise _too_deep(sizes) from None
        message = f"The arguments are not valid JSON: {shorten(str(error), 200)}."
        raise Refusal("invalid_arguments", message, _OBJECT) from None
    if type(value) is not dict:
        if value is None:
            return {}
        raise Refusal("invalid_arguments", "The arguments are not a JSON object.", _OBJECT)
    if len(text) > 2 * sizes.max_depth:  # each level takes two characters
        check_depth(value, sizes)
    return loads_exactly(text) if keep_digits else value


def loads_exactly(text: str) -> Any:
    """As `loads`, keeping the digits of numbers that a float would change."""
    loads(text)
    return json.loads(text, parse_float=_number)


def _number(text: str) -> float:
    if repr(float(text)) == text:
        return float(text)
    number = LongNumber(text)
    number.text = text
    return number


def check_depth(value: Any, sizes: Sizes) -> None:
    """Raise a `Refusal` if the list or object `value` is nested more deeply than `sizes` allows."""
    level = [value]
    for _ in range(sizes.max_depth):
        level = [
            inner
            for outer in level
            for inner in (outer.values() if type(outer) is dict else outer)
            if type(inner) is dict or type(inner) is list
        ]
        if not level:
            return
    raise _too_deep(sizes)


def _too_deep(sizes: Sizes) -> Refusal:
    message = f"The arguments are nested more than {sizes.max_depth} levels deep."
    return Refusal("too_large", message, "Send a flatter value.")


def leaves(value: Any) -> Iterator[Any]:
    """Everything in a JSON value that is not a list or an object."""
    stack = [value]
    while stack:
        value = stack.pop()
        if isinstance(value, dict):
            stack.extend(value.values())
        elif isinstance(value, list):
            stack.extend(value)
        else:
            yield value


def jsonable(value: Any) -> Any:
    """Any object in JSON form, for a record that must not fail over it."""
    try:
        return read_back(to_json(value, serialize_unknown=True, inf_nan_mode="strings"))
    except ValueError:
        return ascii(value)
