"""What every format needs to rebuild a turn from a stream, in linear time and bounded memory.

Each format subclasses `Assembler`, and maps its own events onto the calls and blocks kept here.
"""

import re
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from toolweave import Error
from toolweave.lowlevel import Sizes

from .draft import ENDED_EARLY, INCOMPLETE, Draft, WrittenCall
from .sdk_values import Block

TEXT_AFTER_ARGUMENTS = "more text followed a call's arguments"

_TOKEN = re.compile(r'\\.?|["{}]', re.DOTALL)
# Charged for each part of a turn, so that endless empty parts reach the limit too.
_PART_SIZE = 100


class ProviderError(Exception):
    """The provider sent an error in the middle of a stream.

    Attributes:
        details: The error as the provider sent it.
    """

    def __init__(self, details: Any) -> None:
        message = details.get("message") if isinstance(details, dict) else None
        super().__init__(f"The provider reported an error: {message or details}")
        self.details = details


class Overflow(Exception):
    """The turn has outgrown the limits. The rest of the stream is not read."""


def text_of(value: object) -> str:
    """`value`, which the format says is text. Raises `TypeError` if it is not."""
    if not isinstance(value, str):
        raise TypeError(f"expected text, found {type(value).__name__}")
    return value


def joined(pieces: list[str]) -> str:
    """Streamed pieces as one text."""
    text = "".join(pieces)
    if text.isascii():
        return text
    # A server that counts in UTF-16 can cut a character in two.
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")


class StreamedCall:
    """A call whose arguments are arriving. It sees their object close without parsing them.

    Attributes:
        begun: Some of the arguments have arrived.
        closed: A whole JSON object has arrived.
        complete: The call can be given out.
        rest: What has come after the object.
    """

    def __init__(self, written: WrittenCall, limit: int) -> None:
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
        """Take the next piece of the arguments' text."""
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
        """The arguments are `{}`."""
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


class StreamSettings(NamedTuple):
    """What an assembler needs to know of the adapter that it reads for.

    Attributes:
        parameter_count: How many parameters the tool of this name has, or None if there is none.
        on_fragment: Is shown each piece of a call's arguments as it arrives.
    """

    sizes: Sizes
    max_stream_size: int
    parameter_count: Callable[[str], int | None]
    on_fragment: Callable[[WrittenCall, str], None] | None


class Assembler(ABC):
    """Takes one stream's events, and gives out its calls in order as they become complete.

    Attributes:
        draft: The turn so far.
        retracted: Calls that were given out, and then refused or withdrawn.
    """

    def __init__(self, settings: StreamSettings) -> None:
        self.draft = Draft([], ENDED_EARLY)
        self.retracted: list[WrittenCall] = []
        self._sizes, self._max_size, self._parameter_count, self._on_fragment = settings
        self._size_left = self._max_size
        self._waiting: deque[StreamedCall] = deque()
        self._calls: list[StreamedCall] = []
        self._texts = GrowingTexts(self._spend)
        # A flaw that makes the turn count as cut off, even if the provider ends it normally.
        self._defect: str | None = None

    @abstractmethod
    def feed(self, event: Any) -> str | None:
        """Take an event, and return the text in it that is meant for the user."""

    @abstractmethod
    def _close(self) -> None:
        """Complete the draft's other parts, or remove those that could not be sent back."""

    def has_news(self) -> bool:
        """Whether a call is ready to be taken, or has been retracted."""
        return bool(self.retracted or (self._waiting and self._waiting[0].complete))

    def take(self) -> Iterator[WrittenCall]:
        """The calls that are complete, and have not been given out yet."""
        while self._waiting and self._waiting[0].complete:
            yield self._waiting.popleft().written

    def close(self, failure: str | None = None) -> None:
        """End the turn, after which `take` gives out every call that is left."""
        self.draft.cut_off = failure or self.draft.cut_off
        self._texts.join()
        self._close()
        self.draft.cut_off = self.draft.cut_off or self._defect
        for call in self._calls:
            if not call.complete:
                call.finish(whole=self.draft.cut_off is None)
            self._check_rest(call)
        self.draft.cut_off = self.draft.cut_off or self._defect

    def _check_rest(self, call: StreamedCall) -> None:
        written = call.written
        rest = joined(call.rest).strip()
        if not rest or rest == written.arguments:  # some servers end by sending them again
            return
        if written.arguments == "{}" and not written.position:  # and some begin with a stand-in
            written.arguments = rest
            return
        # The call may have run already, and a write must not go on to use its value.
        self._defect = TEXT_AFTER_ARGUMENTS
        written.refusal = Error(
            "invalid_arguments",
            "The arguments are not valid JSON: more text follows the object.",
            suggestion="Send the arguments as one complete JSON object.",
        )
        written.arguments = None
        self.retracted.append(written)

    def _spend(self, size: int) -> None:
        self._size_left -= size
        if self._size_left < 0:
            raise Overflow(f"it is longer than {self._max_size:,} characters")

    def _add_block(self, block: Block) -> Block:
        self._spend(_PART_SIZE + len(repr(block)))
        self.draft.parts.append(block)
        return block

    def _add_call(self, written: WrittenCall) -> StreamedCall:
        if len(self._calls) > self._sizes.max_calls:
            raise Overflow(f"it has more than {self._sizes.max_calls:,} calls")
        self._spend(len(repr(written.block)))
        call = StreamedCall(written, self._sizes.max_argument_size)
        self.draft.parts.append(written)
        self._calls.append(call)
        self._waiting.append(call)
        return call

    def _add_fragment(self, call: StreamedCall, fragment: str) -> None:
        if fragment:
            self._spend(len(text_of(fragment)))
            call.add(fragment)
            if self._on_fragment is not None:
                self._on_fragment(call.written, fragment)


class GrowingTexts:
    """Fields that grow by fragments. Each is joined once, as `+=` would take quadratic time."""

    def __init__(self, spend: Callable[[int], None]) -> None:
        self._spend = spend
        self._fields: dict[tuple[int, str], tuple[Block, list[str]]] = {}

    def add(self, block: Block, key: str, fragment: str) -> None:
        """Append `fragment` to `block[key]`, which shows it only after `join`."""
        if (entry := self._fields.get((id(block), key))) is None:
            self._spend(_PART_SIZE)
            start = block.get(key)
            entry = self._fields[id(block), key] = (block, [start if type(start) is str else ""])
        if fragment:
            self._spend(len(text_of(fragment)))
            entry[1].append(fragment)

    def join(self) -> None:
        """Write every field into its block."""
        for (_, key), (block, pieces) in self._fields.items():
            # Half a character, at the end of a stream that was cut, could not be sent back.
            block[key] = joined(pieces).encode(errors="replace").decode()
        self._fields.clear()
