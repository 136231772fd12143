"""The questions that a script puts to the host, and their replies.

A script is deterministic but for these: a call of a tool, a reading of the clock, a seed for
`random`, a sleep. Given the same replies, it does the same again. That is how it is resumed, how it
moves to another worker, and how a session outlives the version of Monty that ran it.
"""

import hashlib
import json
import os
import re
import time
import zlib
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple

from pydantic_core import from_json
from pydantic_monty import ExternalSettledResult

from ._functions import JsonForm

VALUE = "value"
FAILED = "ToolError"
"""The kind of a failed call's reply."""
TOOL_ERROR = "binascii.Incomplete"
"""Monty's name for the class that `_inside/helpers.py` makes its `ToolError`."""
SLEEP = "time.sleep"
SEED = "os.urandom"
CLOCKS = ("time.time", "date.today", "datetime.now")
OS_FUNCTIONS = frozenset({SLEEP, SEED, *CLOCKS})
_SHOWN_TOOL_ERROR = re.compile(rf"""{re.escape(TOOL_ERROR)}(?=\(['"]|'>|' object)""")

# The batch has its own, usually lower, limit on arguments. This one only bounds our work.
_LARGEST_ARGUMENTS = 16_000_000


class Reply(NamedTuple):
    """Attributes:
    kind: `VALUE`, `FAILED`, or the name of another exception to raise.
    text: The value as JSON, or the exception's message.
    """

    kind: str
    text: str


NONE = Reply(VALUE, "null")


class Question:
    """One call of a host function, with its arguments in their JSON form.

    Attributes:
        key: The same for questions that are the same.
        refusal: The reply, if the arguments have no JSON form.
    """

    __slots__ = ("args", "key", "kwargs", "name", "refusal")

    def __init__(
        self, name: str, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> None:
        self.name = name
        self.refusal: Reply | None = None
        form = JsonForm(_LARGEST_ARGUMENTS)
        try:
            self.args: list[Any] = [form.of(value) for value in args]
            self.kwargs: dict[str, Any] = form.of(kwargs) if kwargs else {}
        except TypeError as error:
            self.args, self.kwargs, self.refusal = [], {}, Reply("TypeError", str(error))
        except OverflowError as error:
            message = f"the arguments of {name}() are {error}"
            self.args, self.kwargs, self.refusal = [], {}, Reply("ValueError", message)
        self.key = f"{name}{self.args!r}{self.kwargs!r}" if self.refusal is None else name

    @classmethod
    def to_system(cls, name: str, args: Sequence[Any]) -> "Question":
        """A clock's arguments only say how to show the reading, which `answer` does."""
        return cls(name, args if name == SLEEP else ())

    @property
    def checksum(self) -> int:
        return zlib.crc32(self.key.encode())


def with_tool_errors_named(text: str) -> str:
    """Output or an error's message, in which Monty has shown a `ToolError` by its own name."""
    return _SHOWN_TOOL_ERROR.sub("ToolError", text)


def read_system(name: str) -> Reply:
    """A fresh reading of the clock, or a fresh seed."""
    return Reply(VALUE, json.dumps(os.urandom(32).hex() if name == SEED else time.time()))


def answer(reply: Reply, name: str = "", args: Sequence[Any] = ()) -> ExternalSettledResult:
    """A reply as Monty takes it. `name` and `args` are those of the function that was called."""
    if reply.kind != VALUE:
        kind = TOOL_ERROR if reply.kind == FAILED else reply.kind
        return {"exc_type": kind, "message": reply.text}  # type: ignore[typeddict-item]
    try:
        value = from_json(reply.text, cache_strings=False)
    except ValueError as error:
        return {"exc_type": "ValueError", "message": f"the value cannot be read: {error}"}
    if name in OS_FUNCTIONS:
        if name == SEED:
            value = hashlib.shake_128(value.encode()).digest(min(args[0], 1 << 20))
        elif name == "date.today":
            value = datetime.fromtimestamp(value, UTC).date()
        elif name == "datetime.now":
            value = datetime.fromtimestamp(value, args[0] or UTC).replace(tzinfo=args[0])
    return {"return_value": value}
