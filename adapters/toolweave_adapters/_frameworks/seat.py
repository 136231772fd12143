"""One call of a framework's turn: where the host's task meets the batch."""

import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from contextvars import Context, copy_context
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from toolweave import Call
from toolweave.lowlevel import Mark, Marks, Reference, Refusal, jsonable, loads, may_refer, scan

_SETTLING = threading.Lock()


@dataclass(slots=True)
class Reply:
    """What came of one run of a call by the host's executor.

    Attributes:
        output: What to hand back to the host.
        value: What references see.
        failure: Why it did not succeed. An exception may be found transient, and retried.
        raised: What to raise to the host in place of an output.
        paused: It waits for a person, as `raised` or `output` tells the host.
    """

    output: Any = None
    value: Any = None
    failure: str | Exception | None = None
    raised: Exception | None = None
    paused: bool = False


@dataclass(slots=True)
class Answer:
    """What the host is to make of a call.

    Attributes:
        reply: The host's own, if the call ran once and came to an end.
        text: What the model is to read, unless that is the reply's output.
        held: It did not run, because of an earlier call that waits for a person.
    """

    reply: Reply | None
    text: str | None
    ok: bool
    held: bool = False


Execute = Callable[[dict[str, Any] | None, bool], Any]
"""Runs a call and gives a `Reply`, or an awaitable of one.

It takes the resolved arguments, or None where the written ones stand, and whether this is one
element of an `[each]` call.
"""


class Fate(Enum):
    OFFERED = auto()
    """The host has handed it over."""
    PENDING = auto()
    """The host will put it to a person, or to a program outside, once the rest have run."""
    DONE = auto()
    """It succeeded earlier."""
    APART = auto()
    """The host deals with it elsewhere. It holds nothing up, and has no value to refer to."""
    FAILED = auto()
    DENIED = auto()


def signal() -> Future[Any]:
    """A future that no waiter can cancel for the others."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()
    return future


class Seat:
    """Attributes:
    written: The arguments as the model wrote them. Empty if they are not a JSON object.
    given: The same in JSON form, or None.
    referring: The parameters that hold references.
    approved: A person has approved it already.
    value: What references to it see, once it has succeeded.
    resolved: The arguments of a pending call that has references, once they are known.
    """

    fate: Fate | None = None
    offered: tuple[Execute, Context] | None = None
    approved = False
    value: Any = None
    reply: Reply | None = None
    resolved: dict[str, Any] | None = None

    def __init__(self, call: Call, marks: Mapping[str, Marks]) -> None:
        self.call = call
        self.written, self.given = _read(call.arguments)
        self.referring = _referring(self.given, marks)
        self.arrived: Future[None] = signal()
        self.answered: Future[Answer] = signal()

    def offer(self, execute: Execute) -> None:
        """Hand the call over. It will run with this task's context variables."""
        if self.fate is None and not self.answered.done():
            self.offered = execute, copy_context()
        self.settle(Fate.OFFERED)

    def settle(self, fate: Fate, value: Any = None) -> None:
        """Say what becomes of the call. The first word stands."""
        with _SETTLING:
            if self.fate is not None:
                return
            self.value, self.fate = value, fate
        self.arrived.set_result(None)


def has_references(arguments: Any, marks: Mapping[str, Marks]) -> bool:
    if isinstance(arguments, str) and not may_refer(arguments):
        return False
    return bool(_referring(_read(arguments)[1], marks))


def _read(arguments: Any) -> tuple[Mapping[str, Any], dict[str, Any] | None]:
    if isinstance(arguments, str):
        with suppress(ValueError):
            if isinstance(parsed := loads(arguments.strip() or "{}"), dict):
                return parsed, parsed
        return {}, None
    # An application may have put objects of its own among the model's arguments.
    given = jsonable(arguments or {})
    return arguments or {}, given if isinstance(given, dict) else None


def _referring(given: dict[str, Any] | None, marks: Mapping[str, Marks]) -> list[str]:
    return [key for key, value in (given or {}).items() if _refers(value, marks.get(key, {}))]


def _refers(value: Any, marks: Marks) -> bool:
    if Mark.VERBATIM in marks.get(None, ()):
        return False
    found: list[Reference] = []
    try:
        scan(value, found, marks)
    except (Refusal, RecursionError):  # the batch says what is wrong with it
        return True
    return bool(found)
