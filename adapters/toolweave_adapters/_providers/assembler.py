"""What every format needs to rebuild a turn from a stream, in linear time and bounded memory."""

import re
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from toolweave import Error
from toolweave.lowlevel import Sizes

from .draft import ENDED_EARLY, INCOMPLETE, Block, Draft, Written

_TOKEN = re.compile(r'\\.?|["{}]', re.DOTALL)
# Charged for each part of a turn, so that endless empty parts reach the limit too.
_PART_SIZE = 100


class ProviderError(Exception):
    """The provider sent an error in the middle of a stream. `details` is what it sent."""

    def __init__(self, details: Any) -> None:
        message = details.get("message") if isinstance(details, dict) else None
        super().__init__(f"The provider reported an error: {message or details}")
        self.details = details


class Overflow(Exception):
    """The turn has outgrown the limits. The rest of the stream is not read."""


def text_of(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"expected text, found {type(value).__name__}")
    return value


def joined(pieces: list[str]) -> str:
    text = "".join(pieces)
    if text.isascii():
        return text
    # A server that counts in UTF-16 can cut a character in two.
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")


class Arguments:
    """A call's arguments as they arrive. It sees the object close without parsing it.

    Attributes:
        closed: A whole JSON object has arrived.
        rest: What has come after it.
    """

    def __init__(self, written: Written, limit: int) -> None:
        self.written = written
        self.begun = False
        self.closed = False
        self.complete = False
        self.rest: list[str] = []
        self._limit = limit
        self._size = 0
        self._pieces: list[str] = []
        self._scanned = 0
        self._scanning = False
        self._depth = 0
        self._in_string = False
        self._escaped = False

    def add(self, fragment: str) -> None:
        if self.closed:
            if self.rest or not fragment.isspace():
                self.rest.append(fragment)
            return
        if not self.begun:
            if not (fragment := fragment.lstrip()):
                return
            self.begun = True
            self._scanning = fragment[0] == "{"
        self._size += len(fragment)
        if self._size - len(fragment) <= self._limit:
            self._pieces.append(fragment)
            if self._scanning and "}" in fragment:
                self._scan()

    def _scan(self) -> None:
        text = "".join(self._pieces[self._scanned :])
        self._pieces[self._scanned :] = [text]
        self._scanned += 1
        start, self._escaped = int(self._escaped), False
        for found in _TOKEN.finditer(text, start):
            token = found[0]
            if token == '"':
                self._in_string = not self._in_string
            elif token[0] == "\\":
                self._escaped = token == "\\"
            elif not self._in_string:
                self._depth += 1 if token == "{" else -1
                if not self._depth:
                    self.closed = True
                    self._pieces[-1] = text[: found.end()]
                    self._size -= len(text) - found.end()
                    self.add(text[found.end() :] or " ")
                    return

    @property
    def empty_object(self) -> bool:
        return self.closed and self._size == 2

    @property
    def unclosed(self) -> bool:
        """An object was opened, and is known not to have been closed."""
        return self._scanning and not self.closed and self._size <= self._limit

    def finish(self, whole: bool) -> None:
        """Hand the text to the call. `whole` says that the provider has nothing more to add."""
        self.complete = True
        written = self.written
        if self._size > self._limit:
            message = f"The arguments have more than {self._limit:,} characters."
            written.refusal = Error(
                "too_large", message, False, "Split the work into smaller calls."
            )
            return
        if self.begun:
            written.arguments = joined(self._pieces)
        if not whole and not self.closed:
            written.refusal = INCOMPLETE


class Setting(NamedTuple):
    """`parameters` counts those of a tool, and gives None for an unknown name."""

    sizes: Sizes
    max_stream_size: int
    parameters: Callable[[str], int | None]


class Assembler(ABC):
    """Takes one stream's events, and gives out its calls in order as they become complete.

    Attributes:
        withdrawn: Calls that were given out, and then refused or voided.
    """

    def __init__(self, setting: Setting) -> None:
        self.draft = Draft([], ENDED_EARLY)
        self.withdrawn: list[Written] = []
        self._sizes, self._max_size, self._parameters = setting
        self._room = self._max_size
        self._waiting: deque[Arguments] = deque()
        self._calls: list[Arguments] = []
        self._texts = Texts(self._spend)
        self._spoiled: str | None = None

    @abstractmethod
    def feed(self, event: Any) -> str | None:
        """Take an event, and return the text in it that is meant for the user."""

    @abstractmethod
    def _close(self) -> None:
        """Complete the draft's other parts, or remove those that could not be sent back."""

    def take(self) -> Iterator[Written]:
        while self._waiting and self._waiting[0].complete:
            yield self._waiting.popleft().written

    def close(self, failure: str | None = None) -> None:
        """End the turn, after which `take` gives out every call that is left."""
        self.draft.cut_off = failure or self.draft.cut_off
        self._texts.join()
        self._close()
        self.draft.cut_off = self.draft.cut_off or self._spoiled
        for call in self._calls:
            if not call.complete:
                call.finish(whole=self.draft.cut_off is None)
            self._check_rest(call)
        self.draft.cut_off = self.draft.cut_off or self._spoiled

    def _check_rest(self, call: Arguments) -> None:
        written = call.written
        rest = joined(call.rest).strip()
        if not rest or rest == written.arguments:  # some servers end by sending them again
            return
        if written.arguments == "{}" and not written.position:  # and some begin with a stand-in
            written.arguments = rest
            return
        # The call may have run already, and a write must not go on to use its value.
        self._spoiled = "more text followed a call's arguments"
        written.refusal = Error(
            "invalid_arguments",
            "The arguments are not valid JSON: more text follows the object.",
            suggestion="Send the arguments as one complete JSON object.",
        )
        written.arguments = None
        self.withdrawn.append(written)

    def _spend(self, size: int) -> None:
        self._room -= size
        if self._room < 0:
            raise Overflow(f"it is longer than {self._max_size:,} characters")

    def _add_block(self, block: Block) -> Block:
        self._spend(_PART_SIZE + len(repr(block)))
        self.draft.parts.append(block)
        return block

    def _add_call(self, written: Written) -> Arguments:
        if len(self._calls) > self._sizes.max_calls:
            raise Overflow(f"it has more than {self._sizes.max_calls:,} calls")
        self._spend(len(repr(written.block)))
        call = Arguments(written, self._sizes.max_argument_size)
        self.draft.parts.append(written)
        self._calls.append(call)
        self._waiting.append(call)
        return call

    def _add_fragment(self, call: Arguments, fragment: str) -> None:
        if fragment:
            self._spend(len(text_of(fragment)))
            call.add(fragment)


class Texts:
    """Fields that grow by fragments. Each is joined once, as `+=` would take quadratic time."""

    def __init__(self, spend: Callable[[int], None]) -> None:
        self._spend = spend
        self._fields: dict[tuple[int, str], tuple[Block, list[str]]] = {}

    def add(self, block: Block, key: str, fragment: str) -> None:
        if (entry := self._fields.get((id(block), key))) is None:
            self._spend(_PART_SIZE)
            start = block.get(key)
            entry = self._fields[id(block), key] = (block, [start if type(start) is str else ""])
        if fragment:
            self._spend(len(text_of(fragment)))
            entry[1].append(fragment)

    def join(self) -> None:
        for (_, key), (block, pieces) in self._fields.items():
            # Half a character, at the end of a stream that was cut, could not be sent back.
            block[key] = joined(pieces).encode(errors="replace").decode()
        self._fields.clear()
