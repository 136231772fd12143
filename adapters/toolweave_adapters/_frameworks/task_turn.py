"""A turn whose calls each come in a task of the framework's.

The first task to come opens the batch, and the last to leave closes it.
"""

import asyncio
from collections.abc import Callable
from contextvars import copy_context
from functools import partial

from toolweave.lowlevel import DrivenBatch

from .answers import is_final
from .attempts import NOT_RUN, stand_ins
from .calls import Answer, Execute, Status, TurnCall
from .handover import Handover, uncancelled
from .turn import Turn

_CLOSING: set["asyncio.Task[None]"] = set()
"""The loop itself keeps only a weak reference to a task."""


class TaskTurn(Turn):
    """`run` each call in the task that the framework made for it. The batch's tasks run the tools.

    Attributes:
        started: The batch has been opened, or is about to be. No call can be added.
        after: A turn that must end before this one's calls start.
        on_end: Called once the batch has ended.
    """

    started = False
    after: "TaskTurn | None" = None
    on_end: Callable[[], None] | None = None
    _batch: DrivenBatch | None = None  # until somebody takes it to close it
    _failure: Exception | None = None
    _ended = False
    _ending: asyncio.Event | None = None
    _running = 0  # how many of the framework's tasks are in `run`
    _waiting = 0  # and how many in `_next_attempt`

    async def wait(self, call: TurnCall) -> Handover | None:
        """Wait for a settled call's turn, ahead of `run` or for a call that will not be run.

        Gives the attempt that `run` would make next. It gives None if the call has its answer, or
        if the batch makes the attempts in tasks of its own.
        """
        try:
            return await self._next_attempt(call)
        except asyncio.CancelledError:
            self.abandon(call)
            raise

    async def run(self, call: TurnCall, execute: Execute, *, timed: bool = False) -> Answer:
        """Offer a call, have its attempts made as its turn comes, and give its answer.

        Args:
            timed: The framework may cancel this call for taking too long, and go on with the rest.
        """
        call.execute, call.variables = execute, copy_context()
        self.settle(call, Status.OFFERED)
        if call.waiters:
            call.wake()
        self._running += 1
        try:
            while handover := await self._next_attempt(call):
                call.started, call.reply = True, None
                call.reply = reply = await handover.make(execute)
                # The last to leave waits for the batch to end, unless the run is being ended.
                may_leave = reply is not None and (self._running > 1 or self.halted)
                if may_leave and is_final(call, self._toolbox.settings):
                    return Answer(reply, None, True)
        except asyncio.CancelledError:
            task = asyncio.current_task()
            # A tool can raise this by itself, which a framework may take as a failure.
            self.abandon(call, alone=timed or not (task and task.cancelling()))
            await uncancelled(partial(self._wait_for_answer, call))
            if not (self.in_place and call.reply is not None and call.reply.ok and call.answer):
                raise
        except GeneratorExit:  # the loop has closed
            raise
        except BaseException:
            self.abandon(call)
            raise
        finally:
            self._running -= 1
            call.execute = call.variables = None
        assert call.answer is not None
        return call.answer

    async def _next_attempt(self, call: TurnCall) -> Handover | None:
        self._waiting += 1
        try:
            if self.after is not None:
                await self.after._until_ended()
                self.after = None
            if not self.started:
                self.started = True
                await self._start()
            while call.answer is None:
                if call.handover is not None and call.handover.open:
                    if not self.halted:
                        return call.handover
                    call.handover.drop(NOT_RUN)
                if call.started and call.execute is None:
                    return None
                if self._failure is not None:
                    raise self._failure
                await call.changed(self._loop)
            if self._is_done:
                batch, self._batch = self._batch, None
                await (self._until_ended() if batch is None else self._close(batch))
            return None
        finally:
            self._waiting -= 1
            if not self._waiting:
                self._close_unattended()

    async def _start(self) -> None:
        try:
            self._batch = await self._open(stand_ins(self.calls))
        except Exception as error:
            self._failure = error
            self._end()

    async def _wait_for_answer(self, call: TurnCall) -> None:
        while call.answer is None and call.started and not self._ended:
            await call.changed(self._loop)
        if self._is_done:
            await self._until_ended()

    async def _until_ended(self) -> None:
        if not self._ended:
            self._ending = self._ending or asyncio.Event()
            await self._ending.wait()

    def _answered(self, call: TurnCall) -> None:
        super()._answered(call)
        if call.waiters:
            call.wake()
        if not self._waiting:
            self._close_unattended()

    @property
    def _is_done(self) -> bool:
        return self._ended if (feeder := self._feeder) is None else not feeder.unanswered

    def _close_unattended(self) -> None:
        """No task of the framework's waits. If every call has its answer, start one to close."""
        if self._batch is not None and self._is_done:
            batch, self._batch = self._batch, None
            _CLOSING.add(task := asyncio.ensure_future(self._close(batch)))
            task.add_done_callback(_CLOSING.discard)
            # A loop that shuts down can cancel the task before its first line.
            task.add_done_callback(lambda _: self._end())

    async def _close(self, batch: DrivenBatch) -> None:
        try:
            await batch.__aexit__(None, None, None)
        finally:
            self._end()

    def _end(self) -> None:
        if self._ended:
            return
        self._ended = True
        if self._ending is not None:
            self._ending.set()
        self._let_go()
        for call in self.calls if self._failure else ():
            call.wake()
        if (on_end := self.on_end) is not None:
            self.on_end = None
            on_end()


class InPlaceTurn(TaskTurn):
    """For a framework that tracks each call's task. The tool runs in that task.

    If the task is cancelled once the tool has given its value, it still returns the value, so that
    the framework does not run the call again.
    """

    in_place = True
