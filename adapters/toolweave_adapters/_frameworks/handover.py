"""One attempt at a call, which the batch hands to the framework's own task to make.

pydantic-ai and the OpenAI Agents SDK track, cancel and time the task that runs a tool. The tool
therefore runs in that task, while the batch's task only holds the call's claims and limits.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import anyio

Variables = list[tuple[ContextVar[Any], Any]]


@dataclass(slots=True)
class Reply:
    """What came of one attempt by the framework.

    Attributes:
        output: What to hand back to the framework.
        value: What references read.
        failure: Why it did not succeed. An exception may be found transient, and retried.
        raised: What to raise to the framework in place of an output.
        paused: The call waits for a person, as `raised` or `output` tells the framework.
        deferred: The framework hands the call to the application to run.
        fatal: `raised` ends the framework's run, so no later call is to start.
    """

    output: Any = None
    value: Any = None
    failure: str | Exception | None = None
    raised: BaseException | None = None
    paused: bool = False
    deferred: bool = False
    fatal: bool = False

    @classmethod
    def ending_run(cls, error: BaseException) -> "Reply":
        """For an exception that the framework does not handle."""
        failure = error if isinstance(error, Exception) else repr(error)
        return cls(failure=failure, raised=error, fatal=True)

    @property
    def ok(self) -> bool:
        """Whether the tool gave a value."""
        return self.failure is None and not self.paused and not self.deferred


class Handover:
    """The batch's task awaits `outcome`, and the framework's task calls `make`.

    Attributes:
        arguments: The resolved arguments, or None where the written ones stand.
        begun: The framework's task has taken it up.
    """

    begun = False
    _stop: asyncio.Timeout | None = None

    def __init__(self, arguments: dict[str, Any] | None, variables: Variables) -> None:
        self.arguments = arguments
        self._variables = variables
        self._reply: Reply | None = None
        self._ended = asyncio.Event()

    @property
    def open(self) -> bool:
        """Whether the framework's task has yet to take it up."""
        return not self.begun and not self._ended.is_set()

    async def outcome(self) -> Reply:
        """Wait for the attempt. Cancelling this stops the tool, and waits until it has stopped."""
        try:
            await self._ended.wait()
        except asyncio.CancelledError:
            if self._stop is None:
                self.end(None)
            else:
                self._stop.reschedule(0)
                await uncancelled(self._ended.wait)
        if self._reply is None:
            raise asyncio.CancelledError
        return self._reply

    async def make(self, execute: Callable[..., Awaitable[Reply]]) -> Reply | None:
        """Make the attempt in this task, with the context variables that the batch has set."""
        self.begun = True
        tokens = [(variable, variable.set(value)) for variable, value in self._variables]
        reply = None
        try:
            async with asyncio.timeout(None) as self._stop:
                try:
                    reply = await execute(self.arguments, False)
                except Exception as error:
                    reply = Reply.ending_run(error)
        except TimeoutError:  # `outcome` has made it expire
            pass
        finally:
            self._stop = None
            self.end(reply)
            for variable, token in tokens:
                variable.reset(token)
        return reply

    def end(self, reply: Reply | None) -> None:
        """End the attempt, with None if it was stopped. The first word stands."""
        if not self._ended.is_set():
            self._reply = reply
            self._ended.set()


async def uncancelled(wait: Callable[[], Awaitable[object]]) -> None:
    """Await `wait()` in a task that is being cancelled, afresh if it is cancelled again."""
    with anyio.CancelScope(shield=True):
        while True:
            with suppress(asyncio.CancelledError):
                await wait()
                return
