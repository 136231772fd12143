"""One call of a framework's turn, and what passes between the framework and the batch for it."""

import asyncio
import threading
from _thread import LockType
from collections.abc import Callable, Mapping, Sequence
from contextvars import Context
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from toolweave import Call
from toolweave.lowlevel import Mark, Reference, Refusal, jsonable, loads, may_refer, scan

from .declared import DeclaredTool
from .handover import Handover, Reply

__all__ = ["Answer", "Execute", "Reply", "Status", "TurnCall", "link", "references_in"]


@dataclass(slots=True)
class Answer:
    """What the framework is to be given for a call.

    Attributes:
        reply: The framework's own, if it ran the call to an end.
        text: What the model is to read, unless that is the reply's output.
        held: The call did not run, because an earlier one waits for a person or ended the run.
    """

    reply: Reply | None
    text: str | None
    ok: bool
    held: bool = False

    def own_output(self) -> Any:
        """With no `text`: give what the framework gave, or raise again what it raised."""
        assert self.reply is not None
        if self.reply.raised is not None:
            raise self.reply.raised
        return self.reply.output


Execute = Callable[[dict[str, Any] | None, bool], Any]
"""Has the framework run a call once, and gives a `Reply` or an awaitable of one.

It takes the resolved arguments, or None where the written ones stand, and whether this is one
element of an `[each]` call.
"""


class Status(Enum):
    """What the framework has said about a call."""

    OFFERED = auto()
    """It is ready to run the call."""
    PENDING = auto()
    """It will put the call to a person, once the others have run."""
    DEFERRED = auto()
    """It will hand the call to the application to run."""
    DONE = auto()
    """The call succeeded earlier."""
    ELSEWHERE = auto()
    """It deals with the call itself, as with a handoff. There is no value to refer to."""
    FAILED = auto()
    """The call failed earlier, or the framework refuses it."""
    DENIED = auto()
    """A person refused the call."""


class TurnCall:
    """A call as the model wrote it, and how far it has come. Only its `Turn` changes it.

    Attributes:
        written: The arguments. Empty if they are not a JSON object.
        given: The same in JSON form, or None if they are not an object.
        references: Those in the arguments, by parameter.
        referenced: Another call of the turn uses its value.
        last_named: The last position that it names by an id, which may be a later one.
        status: None until the framework has said.
        approved: A person has approved it, through the framework.
        edited: The orchestrator's approver gave it other arguments.
        value: What references to it read, once it has succeeded.
        resolved: The arguments of a pending or deferred call, once its turn has come.
        execute, variables: How the framework runs it, and with which context variables.
        handover: The attempt that the framework's task is to make, or is making.
        started: An attempt has begun.
        reply: What came of the last attempt.
        waiters: What to wake when any of this changes.
    """

    referenced = False
    last_named = 0
    status: Status | None = None
    approved = False
    edited = False
    value: Any = None
    resolved: dict[str, Any] | None = None
    execute: Execute | None = None
    variables: Context | None = None
    handover: Handover | None = None
    started = False
    reply: Reply | None = None
    answer: Answer | None = None

    def __init__(self, call: Call, position: int, tool: DeclaredTool, references: bool) -> None:
        self.call, self.position, self.tool = call, position, tool
        self.written, self.given = _read(call.arguments)
        text = call.arguments
        may = references and (not isinstance(text, str) or may_refer(text))
        self.references = _references(self.given, tool) if may else {}
        self.waiters: list[asyncio.Future[None] | LockType] = []

    def changed_sync(self) -> LockType:
        """A lock that is held until the next `wake`."""
        lock = threading.Lock()
        lock.acquire()
        self.waiters.append(lock)
        return lock

    def changed(self, loop: asyncio.AbstractEventLoop) -> asyncio.Future[None]:
        """A future that is done at the next `wake`."""
        future = loop.create_future()
        self.waiters.append(future)
        return future

    def wake(self) -> None:
        """Have all that wait on this call look at it again."""
        while self.waiters:
            waiter = self.waiters.pop()
            if isinstance(waiter, LockType):
                waiter.release()
            elif not waiter.done():
                waiter.set_result(None)

    def for_batch(self) -> Call:
        """The call as the batch takes it: with defaults, since keys and limits may name them.

        Arguments that cannot be read are left out, so that the call's keys widen and the framework
        gets to answer it. If a rule or a person may see the arguments, the batch refuses it.
        """
        call, tool = self.call, self.tool
        is_text = isinstance(call.arguments, str)  # which saves the batch making it again
        if self.given and not (tool.defaults or tool.key_types) and call.name == tool.name:
            return call if is_text else Call(call.id, tool.name, self.given)
        if self.given is None:
            return Call(call.id, tool.name, call.arguments if tool.shows_arguments else None)
        arguments = tool.defaults | self.given
        for name in () if tool.shows_arguments else tool.unfit_for_keys(arguments):
            if name not in self.references:
                del arguments[name]
        if is_text and arguments and arguments.keys() == self.given.keys():
            return Call(call.id, tool.name, call.arguments)
        return Call(call.id, tool.name, arguments)

    def resolve(self, arguments: Mapping[str, Any]) -> dict[str, Any] | None:
        """The written arguments with the batch's values for references, or None if it has none."""
        if self.edited:
            return self.tool.typed(arguments)
        if not self.references:
            return None
        filled = {name: arguments[name] for name in self.references if name in arguments}
        plain = {name: one for name, one in self.written.items() if name not in self.references}
        return plain | self.tool.typed(filled)


def link(calls: Sequence[TurnCall]) -> None:
    """Note which calls of a turn are referenced, and how far ahead each refers."""
    positions: dict[str, int] = {}
    for call in calls:
        for found in call.references.values():
            positions = positions or {one.call.id: one.position for one in calls}
            for reference in found:
                target = reference.target
                position = target if isinstance(target, int) else positions.get(target, 0)
                if 0 < position <= len(calls):
                    calls[position - 1].referenced = True
                    if isinstance(target, str):
                        call.last_named = max(position, call.last_named)


def references_in(arguments: Any, tool: DeclaredTool) -> dict[str, list[Reference]]:
    """The references in a call's arguments, by parameter."""
    if isinstance(arguments, str) and not may_refer(arguments):
        return {}
    return _references(_read(arguments)[1], tool)


def _read(arguments: Any) -> tuple[Mapping[str, Any], dict[str, Any] | None]:
    if isinstance(arguments, str):
        try:
            parsed = loads(arguments.strip() or "{}")
        except ValueError:
            return {}, None
        return (parsed, parsed) if isinstance(parsed, dict) else ({}, None)
    # An application may have put objects of its own among the model's arguments.
    given = jsonable(arguments or {})
    return arguments or {}, given if isinstance(given, dict) else None


def _references(given: dict[str, Any] | None, tool: DeclaredTool) -> dict[str, list[Reference]]:
    by_parameter: dict[str, list[Reference]] = {}
    for name, value in (given or {}).items():
        if not isinstance(value, str | list | dict) or (
            type(value) is str and not may_refer(value)
        ):
            continue
        marks = tool.marks.get(name, {})
        if Mark.VERBATIM in marks.get(None, ()):
            continue
        found: list[Reference] = []
        try:
            # An escaped reference is none, but the batch takes the escape off.
            changed = scan(value, found, marks) != value
        except (Refusal, RecursionError):  # the batch says what is wrong with it
            changed = True
        if found or changed:
            by_parameter[name] = found
    return by_parameter
