"""What is wrong with one argument, in words for the model."""

from collections.abc import Collection
from typing import Any

from pydantic_core import to_json

from .._base.text import listing, nearest, shorten


class Mismatch(Exception):
    """A value does not fit its schema. The text never repeats the value, which may be a secret.

    Args:
        problem: What is wrong.
        path: The keys and indexes that lead to the value.
        wrong_type: The value is of another kind altogether. In a union, this branch was then not
            the one that the model meant.

    Attributes:
        choices: What the value had to be one of.
    """

    def __init__(self, problem: str, *path: str | int, wrong_type: bool = False) -> None:
        self.problem = problem
        self.path = path
        self.wrong_type = wrong_type
        self.choices: list[Any] = []

    def under(self, step: str | int) -> "Mismatch":
        """The same problem, as seen from the object or list that holds the value at `step`."""
        return type(self)(self.problem, step, *self.path)

    def __str__(self) -> str:
        steps = (
            f"[{step}]" if isinstance(step, int) else f".{shorten(step)}" for step in self.path
        )
        return f"{''.join(steps).removeprefix('.') or 'arguments'}: {self.problem}"


class UnknownKey(Mismatch):
    """An object has a key that its schema does not name. The key ends `path`."""


def unknown_key(key: str, known: Collection[str]) -> UnknownKey:
    close = nearest(key, known)
    hint = f"did you mean {close[0]}?" if close else f"known keys: {listing(known)}"
    return UnknownKey(f"unknown key; {hint}", key)


def not_among(choices: list[Any], *path: str | int) -> Mismatch:
    shown = listing(to_json(one).decode() for one in choices)
    mismatch = Mismatch(f"must be one of {shown}", *path, wrong_type=True)
    mismatch.choices = choices
    return mismatch
