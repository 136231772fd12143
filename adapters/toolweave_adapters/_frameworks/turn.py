"""Runs as one open batch the calls that a framework hands over one at a time.

Each call comes in a task or a thread of the framework's. The first task to come opens the batch,
and the last to leave closes it. Threads leave both to a thread that has the batch's event loop.
Once a call ends the framework's run or is cancelled, no other call starts.
"""

import asyncio
import threading
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from typing import Any

from toolweave import Call
from toolweave.lowlevel import DrivenBatch, open_batch

from .answers import is_final
from .attempts import NOT_RUN, Attempts, stand_ins
from .batch_threads import run_in_thread
from .calls import Answer, Execute, Reply, Status, TurnCall, link
from .declared import DeclaredTool
from .feeder import Feeder
from .handover import Handover, uncancelled
from .permissions import Permissions
from .toolbox import Toolbox, unknown_tool

_CLOSING: set["asyncio.Task[None]"] = set()
"""The loop itself keeps only a weak reference to a task."""


class Turn:
    """The calls of one model response.

    `settle` those that the framework will not run, and `run` each of the others in the task, or
    `run_sync` in the thread, that the framework made for it.

    Args:
        deps: The framework's per-run object.
        tools: This run's tools by name, if they may differ from those last seen by `toolbox`.
        references: False, to take the arguments as they are whatever `toolbox` says.
        in_place: Each call has a task of its own, which the framework tracks. The tool runs in that
            task. If it is cancelled once the tool has given its value, it still returns the value,
            so that the framework does not run the call again.

    Attributes:
        calls: In the order written.
        started: The batch has been opened, or is about to be. No call can be added.
        halted: No more calls will start.
        after: A turn that must end before this one's calls start.
        on_end: Called once the batch has ended.
    """

    started = False
    halted = False
    after: "Turn | None" = None
    on_end: Callable[[], None] | None = None
    _batch: DrivenBatch | None = None
    _feeder: Feeder | None = None
    _failure: Exception | None = None
    _loop: asyncio.AbstractEventLoop | None = None  # only if it is another thread's
    _thread: Future[None] | None = None
    _waiting = 0  # how many of the framework's tasks are in `_next_attempt`

    def __init__(
        self,
        toolbox: Toolbox,
        calls: Iterable[Call],
        deps: Any,
        *,
        tools: Mapping[str, DeclaredTool] | None = None,
        references: bool = True,
        in_place: bool = False,
    ) -> None:
        self._toolbox, self._deps, self._in_place = toolbox, deps, in_place
        self._find = toolbox.find if tools is None else tools.get
        self._references = references and toolbox.references
        self._lock = threading.Lock()
        self._running: set[TurnCall] = set()  # those whose task or thread has not left
        self.ended = asyncio.Event()
        self.calls: list[TurnCall] = []
        for call in calls:
            self.add(call)
        link(self.calls)

    def add(self, call: Call) -> TurnCall:
        """Add a call at the end."""
        tool = self._find(call.name) or unknown_tool(call.name)
        self.calls.append(TurnCall(call, len(self.calls) + 1, tool, self._references))
        return self.calls[-1]

    def settle(self, call: TurnCall, status: Status, value: Any = None) -> None:
        """Say what becomes of a call. The first word stands. Safe from any thread."""
        if call.settle(status, value):
            self._tell_feeder(Feeder.advance)

    def abandon(self, call: TurnCall, *, alone: bool = False) -> None:
        """Stop a call that the framework no longer waits for. Unless `alone`, start no other."""
        if not alone:
            self.halt()
        if call.reply is None or not call.reply.ok:
            self._tell_feeder(lambda feeder: feeder.cancel(call))

    def halt(self) -> None:
        """Start no more calls. Safe from any thread."""
        self.halted = True
        self._tell_feeder(Feeder.halt)

    def _tell_feeder(self, news: Callable[[Feeder], None]) -> None:
        if (feeder := self._feeder) is None:  # `_open` looks at everything, or the batch has ended
            return
        if self._loop is None:
            news(feeder)
        else:
            with suppress(RuntimeError):  # it has just ended
                self._loop.call_soon_threadsafe(news, feeder)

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
        call.wake()
        self._running.add(call)
        try:
            while handover := await self._next_attempt(call):
                call.started, call.reply = True, None
                call.reply = reply = await handover.make(execute)
                if reply is not None and self._may_leave(call, reply):
                    return Answer(reply, None, True)
        except asyncio.CancelledError:
            task = asyncio.current_task()
            # A tool can raise this by itself, which a framework may take as a failure.
            self.abandon(call, alone=timed or not (task and task.cancelling()))
            await uncancelled(partial(self._wait_for_answer, call))
            if not (self._in_place and call.reply is not None and call.reply.ok and call.answer):
                raise
        except GeneratorExit:  # the loop has closed
            raise
        except BaseException:
            self.abandon(call)
            raise
        finally:
            self._running.remove(call)
            call.execute = call.variables = None
        assert call.answer is not None
        return call.answer

    def _may_leave(self, call: TurnCall, reply: Reply) -> bool:
        """The last to leave waits for the batch to end, unless the framework is ending the run."""
        is_last = len(self._running) == 1 and not self.halted
        return not is_last and is_final(call, reply, self._toolbox.settings)

    async def _next_attempt(self, call: TurnCall) -> Handover | None:
        self._waiting += 1
        try:
            if self.after is not None:
                await self.after.ended.wait()
                self.after = None
            if not self.started:
                self.started = True
                await self._open(sync=False)
            while call.answer is None:
                if call.handover is not None and call.handover.open:
                    if not self.halted:
                        return call.handover
                    call.handover.drop(NOT_RUN)
                if call.started and call.execute is None:
                    return None
                if self._failure is not None:
                    raise self._failure
                await call.changed()
            if self._is_done:
                batch, self._batch = self._batch, None
                await (self.ended.wait() if batch is None else self._close(batch))
            return None
        finally:
            self._waiting -= 1
            self._close_unattended()

    async def _wait_for_answer(self, call: TurnCall) -> None:
        while call.answer is None and call.started and not self.ended.is_set():
            await call.changed()
        if self._is_done:
            await self.ended.wait()

    def run_sync(self, call: TurnCall, execute: Execute) -> Answer:
        """`run`, for a thread."""
        call.execute, call.variables = execute, copy_context()
        self.settle(call, Status.OFFERED)
        self._running.add(call)
        with self._lock:
            if not self.started:
                self.started = True
                self._thread = run_in_thread(self._serve_threads())
        try:
            while handover := self._next_attempt_sync(call):
                call.started, call.reply = True, None
                call.reply = reply = handover.make_sync(execute)
                with self._lock:
                    handover.report(reply)
                    if self._may_leave(call, reply):
                        self._running.remove(call)
                        return Answer(reply, None, True)
        except BaseException:
            self.abandon(call)
            raise
        finally:
            self._running.discard(call)
        if self._is_done and self._thread is not None:
            self._thread.result()
        assert call.answer is not None
        return call.answer

    def _next_attempt_sync(self, call: TurnCall) -> Handover | None:
        while True:
            changed = call.changed_sync()  # first, so that no change falls between look and wait
            if call.answer is not None:
                return None
            if self._failure is not None:
                raise self._failure
            if (handover := call.handover) is not None and handover.take():
                if not self.halted:
                    return handover
                handover.report(Reply(failure=NOT_RUN))
            changed.acquire()

    async def _serve_threads(self) -> None:
        self._loop = asyncio.get_running_loop()
        await self._open(sync=True)
        await self.ended.wait()

    async def _open(self, *, sync: bool) -> None:
        toolbox, calls = self._toolbox, self.calls
        watched = not toolbox.shares_default
        token = Attempts(calls, self._in_place or sync, watched, lambda: self.halted).enter()
        try:
            permissions = Permissions(toolbox.settings, calls)
            batch = open_batch(
                toolbox.orchestrator_of(stand_ins(calls, sync=sync)),
                policy=permissions.policy if permissions.needs_policy else None,
                approve=permissions.approve,
                undeclared_failures_skip=False,
                references=self._references,
                deps=self._deps,
                caller=toolbox.caller and toolbox.caller(self._deps),
            )
            # No one task is here from the first call to the last, so there is no `async with`.
            self._batch = await batch.__aenter__()
        except Exception as error:
            self._failure = error
            self._end()
            return
        finally:
            token.var.reset(token)
        has_policy = toolbox.settings.policy is not None
        self._feeder = feeder = Feeder(batch, calls, has_policy, self._answered)
        if self.halted:
            feeder.halt()
        feeder.advance()

    def _answered(self, call: TurnCall) -> None:
        if call.reply is not None and call.reply.fatal and self._feeder is not None:
            self.halted = True
            self._feeder.halt()
        call.wake()
        self._close_unattended()

    @property
    def _is_done(self) -> bool:
        return self.ended.is_set() if (feeder := self._feeder) is None else feeder.is_done

    def _close_unattended(self) -> None:
        """If every call has its answer and no task of the framework's waits, start one to close."""
        if not self._waiting and self._batch is not None and self._is_done:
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
        if self.ended.is_set():
            return
        self.ended.set()
        # The framework may keep the turn for a call that it has yet to offer, but not its run.
        self._feeder = self._deps = None
        for call in self.calls if self._failure else ():
            call.wake()
        if self.on_end is not None:
            self.on_end()
