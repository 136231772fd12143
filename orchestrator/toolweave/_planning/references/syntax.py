"""References: `{{call:1:get_order.items[0].id}}` stands for a part of another call's value."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import Any, NoReturn

from pydantic_core import to_json

from ..._base.errors import MASK, Refusal, listing, shorten
from ..._base.json import loads, read_back
from ..._tools.annotations import Mark, Marks, Quote


class Spread(Enum):
    ALL = "*"
    EACH = "each"


Path = tuple[str | int | Spread, ...]

_MAX_STEPS = 64
_OPENING = re.compile(r"\{\{ ?call:(?=[\w-]| \d)")
_HEAD = re.compile(r" ?([\w-]{1,200})(?::([\w-]{1,200}))?")
_STEP = re.compile(
    r"""\.(?P<key>[^\s.\[\]{}"](?:[^.\[\]{}"\n]{0,200}[^\s.\[\]{}"])?)
      | \[(?: (?P<index>-?[0-9]{1,18}) | (?P<spread>\*|each)
            | (?P<quoted>"(?:[^"\\]|\\.){0,1000}") | '(?P<single>[^'\\]{0,1000})' )\]""",
    re.VERBOSE,
)
_CLOSING = re.compile(r" ?\}\}")
_FORM = "Write a reference as {{call:N:tool_name.field[0]}}, where N is an earlier call's position."

# A value spliced into one of these would be run, or would choose what is fetched.
_CODE = frozenset({"command", "cmd", "script", "code", "sql", "url"})
_PLAIN = re.compile(r"\w+(?:[.-]\w+)*|-[0-9]+(?:\.[0-9]+)?")


@dataclass(slots=True, eq=False)
class Reference:
    """Attributes:
    target: A position, or a call's id.
    tool: The name that the call is said to have.
    """

    text: str
    target: int | str
    tool: str | None
    path: Path

    def fail(self, problem: str, suggestion: str = _FORM) -> NoReturn:
        raise Refusal("invalid_reference", f"{shorten(self.text, 200)}: {problem}.", suggestion)


@dataclass(slots=True)
class _Text:
    """A string with references in it."""

    parts: list[str | Reference]


def may_refer(json_text: str) -> bool:
    """False only if no string in this JSON text can hold a reference."""
    return "call:" in json_text or "\\u00" in json_text


def scan(value: Any, found: list[Reference], marks: Marks | None = None) -> Any:
    """`value` as a template for `Filler`. Its references are added to `found`."""
    if type(value) is str:
        return _scan_text(value, found)
    if type(value) is list:
        return [scan(inner, found, marks) for inner in value]
    if type(value) is dict:
        for key in value:
            if type(_scan_text(key, [])) is _Text:
                message = f"{shorten(key)}: a reference cannot be an object's key."
                raise Refusal("invalid_reference", message, _FORM)
        return {
            key: inner
            if marks and Mark.VERBATIM in marks.get(key, ())
            else scan(inner, found, marks)
            for key, inner in value.items()
        }
    return value


def _scan_text(text: str, found: list[Reference]) -> str | _Text:
    parts: list[str | Reference] = []
    done = at = 0
    while opening := _OPENING.search(text, at):
        reference, at = _parse(text, opening)
        if reference is not None:
            parts += text[done : opening.start()], reference
            found.append(reference)
            done = at
    return _Text([part for part in (*parts, text[done:]) if part]) if parts else text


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


class Document:
    """A call's value as paths see it. It is parsed once, however many references enter it."""

    def __init__(self, json_text: str, sensitive: bool) -> None:
        self._sensitive = sensitive
        try:
            self._value = read_back(json_text)
        except ValueError:
            message = "The value it uses is nested too deeply, or has too long a number."
            raise Refusal("too_large", message) from None
        self._decoded: dict[int, Any] = {}

    def part(self, reference: Reference, path: Path) -> Any:
        """The part at `path`. It is shared: copy it before handing it on."""
        value = self._value
        # The model reads values inside an envelope, and may write the path as it saw it.
        if path[:1] == ("data",):
            entered = self._enter(value)
            if type(entered) is not dict or "data" not in entered:
                path = path[1:]
        return self.walk(value, path, reference)

    def _enter(self, value: Any) -> Any:
        if type(value) is not str:
            return value
        if id(value) not in self._decoded:
            try:
                self._decoded[id(value)] = loads(value)
            except ValueError:
                self._decoded[id(value)] = value
        return self._decoded[id(value)]

    def elements(self, reference: Reference, value: Any) -> list[Any]:
        value = self._enter(value)
        if type(value) is not list:
            self._missing(reference, "expected a list", value)
        return value

    def walk(self, value: Any, path: Path, reference: Reference) -> Any:
        for depth, step in enumerate(path):
            if isinstance(step, Spread):
                rest = path[depth + 1 :]
                return [self.walk(one, rest, reference) for one in self.elements(reference, value)]
            value = self._enter(value)
            if type(value) is dict:
                # JSON turns a dictionary's integer keys into text.
                if str(step) not in value:
                    self._missing(reference, f"there is no key '{shorten(str(step))}'", value)
                value = value[str(step)]
                continue
            index = int(step) if str(step).removeprefix("-").isdecimal() else None
            if type(value) is not list or index is None or not -len(value) <= index < len(value):
                self._missing(reference, f"there is no '{shorten(str(step))}'", value)
            value = value[index]
        return value

    def _missing(self, reference: Reference, problem: str, value: Any) -> NoReturn:
        if type(value) is dict:
            found = "an object" if self._sensitive else f"an object with keys: {listing(value)}"
        elif type(value) is list:
            found = f"a list of {len(value)} items"
        else:
            found = {str: "text", bool: "a boolean", type(None): "null"}.get(
                type(value), "a number"
            )
        reference.fail(f"{problem}; the value there is {found}", "Correct the path and call again.")


class Filler:
    """Puts values into templates, up to a total size.

    Attributes:
        size: Characters put in so far.
    """

    def __init__(
        self, lookup: Callable[[Reference], Any], marks: Marks, limit: int, size: int
    ) -> None:
        self._quotes = {k: one for k in marks for one in marks[k] if isinstance(one, Quote)}
        self._lookup = lookup
        self._limit = limit
        self.size = size

    def fill(self, template: Any, name: str, quote: Quote | None = None) -> Any:
        """`name` is the parameter or key that holds `template`."""
        quote = quote or self._quotes.get(None)
        if type(template) is list:
            return [self.fill(inner, name, quote) for inner in template]
        if type(template) is dict:
            # Below a parameter that holds code, everything is code.
            inherited = name if name.lower() in _CODE else None
            return {
                key: self.fill(inner, inherited or key, self._quotes.get(key, quote))
                for key, inner in template.items()
            }
        if type(template) is not _Text:
            return template
        parts = template.parts
        # A whole address is a value like any other; a whole command is still a command.
        whole = len(parts) == 1 and not quote and name.lower() not in _CODE - {"url"}
        if whole and isinstance(parts[0], Reference):
            value, text = self._take(parts[0])
            return read_back(text) if type(value) in (list, dict) else value
        return self._join(parts, name, quote)

    def _join(self, parts: list[str | Reference], name: str, quote: Quote | None) -> Any:
        pieces = []
        for part in parts:
            if isinstance(part, Reference):
                value, text = self._take(part)
                if quote:
                    text = quote.quote(text)
                    self._spend(len(text))
                elif name.lower() in _CODE and not _PLAIN.fullmatch(text):
                    part.fail(
                        f"only a plain word or number can be put into '{name}'",
                        "Read the value first, then write the text yourself in a later turn.",
                    )
                elif len(parts) == 1:
                    return value
                part = text
            pieces.append(part)
        return "".join(pieces)

    def _take(self, reference: Reference) -> tuple[Any, str]:
        value = self._lookup(reference)
        text = value if type(value) is str else to_json(value).decode()
        self._spend(len(text))
        if value == MASK or (type(value) is not str and f'"{MASK}"' in text):
            reference.fail("the value holds a masked secret", "Refer to its other parts only.")
        return value, text

    def _spend(self, size: int) -> None:
        self.size += size
        if self.size > self._limit:
            raise Refusal(
                "too_large",
                f"With its references filled in, the call passes {self._limit:,} characters.",
                "Refer to a smaller part of the value.",
            )
