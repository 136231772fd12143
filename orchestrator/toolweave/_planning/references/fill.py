"""Puts the values that references stand for into one parameter of a call."""

from collections.abc import Callable, Iterator
from typing import Any

from pydantic_core import to_json

from ..._base.errors import MASK, Refusal
from ..._base.json import read_back
from ..._tools.annotations import Marks, Quote
from . import splicing
from .schemas import admits_null
from .splicing import Kind, kind_of
from .syntax import Reference, Text

Place = tuple[str | int, ...]
"""A parameter's name, then the keys and indexes that lead into its value."""

_NO_NULL = "Look at the value first, then decide what to pass."


class Filler:
    """Fills in what `scan` returned, up to a total size.

    Args:
        look_up: Gives the value that a reference stands for, and whether it is untrusted.
        schema: The JSON Schema of all the tool's arguments.
        marks: The parameter's annotations.
        limit: How many characters references may put into the call.
        size: How many they have put in so far. The attribute grows as more go in.
    """

    def __init__(
        self,
        look_up: Callable[[Reference], tuple[Any, bool]],
        schema: Any,
        marks: Marks,
        limit: int,
        size: int,
    ) -> None:
        self._quotes = {k: one for k in marks for one in marks[k] if isinstance(one, Quote)}
        self._look_up = look_up
        self._schema = schema
        self._limit = limit
        self.size = size

    def fill(self, template: Any, name: str, kind: Kind) -> Any:
        """The value of the parameter `name`. Raises `Refusal` if a reference cannot go in."""
        return self._fill(template, (name,), kind, self._quotes.get(None))

    def _fill(self, template: Any, place: Place, kind: Kind, quote: Quote | None) -> Any:
        if type(template) is list:
            return [self._fill(one, (*place, n), kind, quote) for n, one in enumerate(template)]
        if type(template) is dict:
            # Below a parameter that holds code, everything is code.
            return {
                key: self._fill(
                    inner,
                    (*place, key),
                    kind if kind in (Kind.CODE, Kind.ADDRESS) else kind_of(key),
                    self._quotes.get(key, quote),
                )
                for key, inner in template.items()
            }
        if type(template) is not Text:
            return template
        if len(template.parts) == 1 and quote is None:
            assert isinstance(template.parts[0], Reference)
            return self._whole(template.parts[0], place, kind)
        return self._join(template.parts, place, kind, quote)

    def _whole(self, reference: Reference, place: Place, kind: Kind) -> Any:
        value, text, untrusted = self._take(reference)
        if type(value) is not str and "null" in text:
            # Validation reads a null as "left out", which would turn "no such user" into a default.
            for inner in _nulls(value, place):
                if not admits_null(self._schema, inner):
                    where = ".".join(map(str, inner))
                    reference.fail(f"it gives null for '{where}', which cannot be null", _NO_NULL)
        if kind is not Kind.DATA and value is not None:
            in_list = kind is Kind.PATH and type(value) is list
            for one in map(str, value) if in_list else [text]:
                splicing.check(_name(place), kind, [(one, reference, untrusted)])
        return read_back(text) if type(value) in (list, dict) else value

    def _join(
        self, parts: list[str | Reference], place: Place, kind: Kind, quote: Quote | None
    ) -> str:
        pieces: list[tuple[str, Reference | None, bool]] = []
        for part in parts:
            if isinstance(part, str):
                pieces.append((part, None, False))
                continue
            value, text, untrusted = self._take(part)
            if value is None:
                part.fail("the value is null, which cannot be put into text", _NO_NULL)
            if quote is not None:
                text = quote.quote(text)
                self._spend(len(text))
            pieces.append((text, part, untrusted))
        if quote is not None:
            splicing.check_quoted(_name(place), pieces)
        elif kind is not Kind.DATA:
            splicing.check(_name(place), kind, pieces)
        return "".join([text for text, _, _ in pieces])

    def _take(self, reference: Reference) -> tuple[Any, str, bool]:
        value, untrusted = self._look_up(reference)
        text = value if type(value) is str else to_json(value).decode()
        self._spend(len(text))
        if value == MASK or (type(value) is not str and f'"{MASK}"' in text):
            reference.fail("the value holds a masked secret", "Refer to its other parts only.")
        return value, text, untrusted

    def _spend(self, size: int) -> None:
        self.size += size
        if self.size > self._limit:
            raise Refusal(
                "too_large",
                f"With its references filled in, the call passes {self._limit:,} characters.",
                "Refer to a smaller part of the value.",
            )


def _name(place: Place) -> str:
    return next(step for step in reversed(place) if isinstance(step, str))


def _nulls(value: Any, place: Place) -> Iterator[Place]:
    """The places of the nulls in a value."""
    stack = [(value, place)]
    while stack:
        value, place = stack.pop()
        if value is None:
            yield place
        elif type(value) in (dict, list):
            parts = value.items() if type(value) is dict else enumerate(value)
            stack += [
                (inner, (*place, step))
                for step, inner in parts
                if inner is None or type(inner) in (dict, list)
            ]
