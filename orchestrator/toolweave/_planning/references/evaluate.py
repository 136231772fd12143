"""Follows a reference's path through the value of the call that it names."""

from collections.abc import Callable
from typing import Any, NoReturn

from ..._base.errors import Refusal
from ..._base.json import loads, read_back
from ..._base.text import listing, shorten
from .schemas import may_have_key
from .syntax import Path, Reference, Spread


class Document:
    """A call's value as paths see it. It is parsed once, however many references enter it.

    Args:
        json_text: The value.
        sensitive: Errors must not list the value's keys.
        returns: Gives the JSON Schema of what the call's tool returns, if that is known.
    """

    def __init__(self, json_text: str, sensitive: bool, returns: Callable[[], Any]) -> None:
        self._sensitive = sensitive
        self._returns = returns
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
            absent = type(entered) is not dict or "data" not in entered
            # With nothing after it, `.data` may be a key that only a good reply has. Passing over
            # it would then hand on an error's body as the data.
            if absent and (len(path) > 1 or not may_have_key(self._returns(), "data")):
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
