"""One attempt at a call, which the batch hands to the framework's own task or thread to make.

pydantic-ai and the OpenAI Agents SDK track, cancel and time the task that runs a tool, and a sync
framework has a thread waiting for each call anyway. The tool therefore runs there, while the
batch's task only holds the call's claims and limits.
"""

import asyncio
import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress
from contextvars import Context, copy_context
from dataclasses import dataclass, field
from typing import Any

import anyio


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
        ok: The tool gave a value.
    """

    output: Any = None
    value: Any = None
    failure: str | Exception | None = None
    raised: BaseException | None = None
    paused: bool = False
    deferred: bool = False
    fatal: bool = False
    ok: bool = field(init=False)

    def __post_init__(self) -> None:
        self.ok = self.failure is None and not self.paused and not self.deferred

    @classmethod
    def ending_run(cls, error: BaseException) -> "Reply":
        """For an exception that the framework does not handle."""
        failure = error if isinstance(error, Exception) else repr(error)
        return cls(failure=failure, raised=error, fatal=True)


class Handover:
    """The batch's task awaits `outcome`, and the framework's task calls `make`.

    Args:
        at_opening: The context variables from before the batch. Those that the batch and its
            middleware have set since are passed on.

    Attributes:
        arguments: The resolved arguments, or None where the written ones stand.
    """

    _task: "asyncio.Task[Any] | None" = None
    _waiter: "asyncio.Future[None] | None" = None
    _stopped = False
    _ended = False
    _reply: Reply | None = None

    def __init__(
        self, loop: asyncio.AbstractEventLoop, arguments: dict[str, Any] | None, at_opening: Context
    ) -> None:
        self.arguments = arguments
        before = at_opening.get
        self._variables = [
            (variable, value)
            for variable, value in copy_context().items()
            if before(variable, self) is not value
        ]
        self._loop = loop
        self._taken = threading.Lock()

    @property
    def open(self) -> bool:
        """Whether nobody has taken it yet."""
        return not self._taken.locked()

    def take(self) -> bool:
        """Take the attempt, to make or to drop. False if another has. Safe from any thread."""
        return self._taken.acquire(blocking=False)

    def drop(self, reason: str) -> bool:
        """Fail the attempt without making it, unless it is taken. Returns whether it was not."""
        if dropped := self.take():
            self._end(Reply(failure=reason))
        return dropped

    async def outcome(self) -> Reply:
        """Wait for the attempt. Cancelling this stops the tool, and waits until it has stopped."""
        try:
            self._waiter = self._loop.create_future()
            await self._waiter
        except asyncio.CancelledError:
            if self.take():
                raise
            if self._task is not None and not self._ended:  # a thread cannot be stopped
                self._stopped = True
                self._task.cancel()
            await uncancelled(self._until_ended)
        if self._reply is None:
            raise asyncio.CancelledError
        return self._reply

    async def _until_ended(self) -> None:
        if not self._ended:
            self._waiter = self._loop.create_future()
            await self._waiter

    async def make(self, execute: Callable[..., Awaitable[Reply]]) -> Reply | None:
        """Make the attempt in this task. Gives None if the batch stopped it."""
        self.take()
        self._task = task = asyncio.current_task(self._loop)
        assert task is not None
        tokens = [variable.set(value) for variable, value in self._variables]
        reply = None
        try:
            reply = await execute(self.arguments, False)
        except Exception as error:
            reply = Reply.ending_run(error)
        except asyncio.CancelledError:
            if not self._stopped or task.cancelling() > 1:  # it is not ours, or not only ours
                raise
        finally:
            if self._stopped:
                task.uncancel()
            self._end(reply)
            for token in tokens:
                token.var.reset(token)
        return reply

    def make_sync(self, execute: Callable[..., Reply]) -> Reply:
        """Make the attempt in this thread, which has taken it. `report` must follow."""
        context = copy_context()
        for variable, value in self._variables:
            context.run(variable.set, value)
        try:
            return context.run(execute, self.arguments, False)
        except BaseException as error:
            return Reply.ending_run(error)

    def report(self, reply: Reply) -> None:
        """Give the batch the reply of an attempt that was made in a thread."""
        self._loop.call_soon_threadsafe(self._end, reply)

    def _end(self, reply: Reply | None) -> None:
        self._ended, self._reply = True, reply
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)


async def uncancelled(wait: Callable[[], Awaitable[object]]) -> None:
    """Await `wait()` in a task that is being cancelled, afresh if it is cancelled again."""
    with anyio.CancelScope(shield=True):
        while True:
            with suppress(asyncio.CancelledError):
                await wait()
                return
