"""Finds the references in a call's arguments.

`{{call:1:get_order.items[0].id}}` stands for a part of another call's value. `{{raw:call:1}}` is
the escape: it stands for the text `{{call:1}}`.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import Enum
from typing import Any, NoReturn

from ..._base.errors import Refusal
from ..._base.json import loads
from ..._base.text import shorten
from ..._tools.annotations import Mark, Marks


class Spread(Enum):
    """A step of a path that takes every element of a list: `[*]` or `[each]`."""

    ALL = "*"
    EACH = "each"


Path = tuple[str | int | Spread, ...]

_MAX_STEPS = 64
_OPENING = re.compile(r"\{\{ ?call:(?=[\w-]| \d)")
_HEAD = re.compile(r" ?([\w-]{1,200})(?::([\w-]{1,200}))?")
_TARGET = re.compile(_OPENING.pattern + _HEAD.pattern)
_STEP = re.compile(
    r"""\.(?P<key>[^\s.\[\]{}"](?:[^.\[\]{}"\n]{0,200}[^\s.\[\]{}"])?)
      | \[(?: (?P<index>-?[0-9]{1,18}) | (?P<spread>\*|each)
            | (?P<quoted>"(?:[^"\\]|\\.){0,1000}") | '(?P<single>[^'\\]{0,1000})' )\]""",
    re.VERBOSE,
)
_CLOSING = re.compile(r" ?\}\}")
_ESCAPE = re.compile(r"(\{\{ ?)raw:(?=(?:raw:){0,64}call:)")
_FORM = (
    "Write a reference as {{call:N:tool_name.field[0]}}, where N is an earlier call's position. "
    "For the plain text {{call:...}}, write {{raw:call:...}}."
)


@dataclass(slots=True, eq=False)
class Reference:
    """One reference, as it was written.

    Attributes:
        text: All of it, braces included.
        target: A position, or a call's id.
        tool: The name that the target's tool is said to have.
        path: The way into the target's value.
    """

    text: str
    target: int | str
    tool: str | None
    path: Path

    @property
    def list_path(self) -> Path:
        """For a reference with `[each]`, the way to the list."""
        return self.path[: self.path.index(Spread.EACH)]

    def fail(self, problem: str, suggestion: str = _FORM) -> NoReturn:
        """Refuse the call that holds this reference."""
        raise Refusal("invalid_reference", f"{shorten(self.text, 200)}: {problem}.", suggestion)


@dataclass(slots=True)
class Text:
    """A string with references in it."""

    parts: list[str | Reference]


def same_tool(written: str, name: str) -> bool:
    """Whether the tool that a reference names is the tool called `name`.

    Only letters and digits count: a model writes a name as it was shown, and a provider's rules
    may have changed the rest.
    """
    return list(filter(str.isalnum, written)) == list(filter(str.isalnum, name))


def may_refer(json_text: str) -> bool:
    """False only if no string in this JSON text can hold a reference."""
    return "call:" in json_text or "\\u00" in json_text


def scan(value: Any, found: list[Reference], marks: Marks | None = None) -> Any:
    """A copy of a JSON value in which each string with references has become a `Text`.

    Args:
        value: The value of one parameter.
        found: Its references are added to this.
        marks: The parameter's annotations. Fields marked `Verbatim` are not scanned.

    Raises:
        Refusal: A reference is malformed.
    """
    if type(value) is str:
        return _scan_text(value, found)
    if type(value) is list:
        return [scan(inner, found, marks) for inner in value]
    if type(value) is dict:
        for key in value:
            if type(_scan_text(key, [])) is Text:
                message = f"{shorten(key)}: a reference cannot be an object's key."
                raise Refusal("invalid_reference", message, _FORM)
        return {
            key: inner if _verbatim(key, marks) else scan(inner, found, marks)
            for key, inner in value.items()
        }
    return value


def retarget(value: Any, change: Callable[[Reference], int | str], marks: Marks | None) -> Any:
    """A copy of one parameter's value, whose references name the calls that `change` gives."""
    if type(value) is list:
        return [retarget(inner, change, marks) for inner in value]
    if type(value) is dict:
        return {
            key: inner if _verbatim(key, marks) else retarget(inner, change, marks)
            for key, inner in value.items()
        }
    if type(value) is not str:
        return value
    parts: list[str] = []
    done = 0
    for reference, start, end in _occurrences(value):
        head = _TARGET.match(reference.text)
        assert head is not None
        parts += value[done:start], f"{{{{call:{change(reference)}", reference.text[head.end() :]
        done = end
    return "".join(parts) + value[done:]


def _verbatim(key: str, marks: Marks | None) -> bool:
    return marks is not None and Mark.VERBATIM in marks.get(key, ())


def _occurrences(text: str) -> Iterator[tuple[Reference, int, int]]:
    """Each reference in the text, with where it starts and where it ends."""
    at = 0
    while opening := _OPENING.search(text, at):
        reference, at = _parse(text, opening)
        if reference is not None:
            yield reference, opening.start(), at


def _scan_text(text: str, found: list[Reference]) -> str | Text:
    parts: list[str | Reference] = []
    done = 0
    for reference, start, end in _occurrences(text):
        parts += _unescaped(text[done:start]), reference
        found.append(reference)
        done = end
    rest = _unescaped(text[done:])
    return Text([part for part in (*parts, rest) if part]) if parts else rest


def _unescaped(text: str) -> str:
    return _ESCAPE.sub(r"\1", text) if "raw:" in text else text


def _parse(text: str, opening: re.Match[str]) -> tuple[Reference | None, int]:
    head = _HEAD.match(text, opening.end())
    assert head is not None
    word, at = head[1], head.end()
    path: list[str | int | Spread] = []
    while len(path) <= _MAX_STEPS and (step := _STEP.match(text, at)):
        try:
            path.append(_step(step))
        except ValueError:
            break
        at = step.end()
    if closing := _CLOSING.match(text, at):
        target = int(word) if word.isdecimal() else word
        written = text[opening.start() : closing.end()]
        return Reference(written, target, head[2], tuple(path)), closing.end()
    if word[0].isdecimal():
        shown = shorten(text[opening.start() : at + 20], 200)
        raise Refusal("invalid_reference", f"Malformed reference: {shown}", _FORM)
    return None, opening.end()


def _step(step: re.Match[str]) -> str | int | Spread:
    if step["index"]:
        return int(step["index"])
    if step["spread"]:
        return Spread(step["spread"])
    return str(loads(step["quoted"])) if step["quoted"] else step["key"] or step["single"]
