"""Runs as one open batch the calls that a framework hands over one at a time.

Rules:

1. A call is submitted once the framework has offered it, or said what became of it, and all calls
   before it are submitted. Until then it takes no claim, slot or rate, so a framework that offers
   only a few calls at a time cannot be stuck behind one that it has not offered.
2. A call that the framework has dealt with stands in the batch as its value or its failure.
3. Once a call ends the framework's run or is cancelled, no other call starts. Those that are
   running are the framework's to stop.
4. The first of the framework's tasks to come opens the batch, and the last to leave closes it.
"""

import asyncio
import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from typing import Any

from toolweave import Call, Error, Submission
from toolweave.lowlevel import DrivenBatch, Supplied, open_batch, run_blocking

from . import attempts
from .answers import HALTED, answer_for, is_final
from .calls import Answer, Execute, Reply, Status, TurnCall, link
from .declared import DeclaredTool
from .handover import Handover, uncancelled
from .permissions import Permissions
from .toolbox import Toolbox, unknown_tool

ARRIVAL_TIMEOUT = 30.0
"""Seconds for which an idle turn waits for a call that the framework has said nothing about."""

_ERRORS = {
    Status.FAILED: Error("tool_error", "Not run: the framework did not hand it over."),
    Status.DENIED: Error("denied", "Not run: approval was denied."),
}
_NO_VALUE = Error("tool_error", "It has no value to refer to.")
_CLOSING: set["asyncio.Task[None]"] = set()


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
    _attempts: attempts.Attempts | None = None
    _thread: threading.Thread | None = None
    _loop: asyncio.AbstractEventLoop | None = None
    _next_look: asyncio.Handle | None = None
    _failure: BaseException | None = None
    # How many calls have come this far, and how many tasks are in `run` and `_next_attempt`.
    _settled = _submitted = _answered = 0
    _running = _waiting = 0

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
        with self._lock:
            if call.status is not None:
                return
            call.value, call.status = value, status
            self._settled += 1
        if self._loop is not None:
            self._in_loop(self._advance)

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
        self._running += 1
        try:
            while handover := await self._next_attempt(call):
                call.started, call.reply = True, None
                call.reply = reply = await handover.make(execute)
                # The last task stays to close the batch, unless the framework is ending the run.
                may_leave = self._running > 1 or self.halted
                if may_leave and reply and is_final(call, reply, self._toolbox.settings):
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
            self._running -= 1
            call.execute = call.variables = None
        assert call.answer is not None
        return call.answer

    def run_sync(self, call: TurnCall, execute: Execute) -> Answer:
        """`run`, for a thread. The batch has a thread of its own, and runs `execute` in others."""
        call.execute, call.variables = execute, copy_context()
        answered = threading.Event()
        call.waiters.append(answered)
        self.settle(call, Status.OFFERED)
        with self._lock:
            if not self.started:
                self.started = True
                work = (run_blocking, self._serve_threads())
                self._thread = threading.Thread(target=copy_context().run, args=work)
                self._thread.start()
        try:
            if call.answer is None and self._failure is None:
                answered.wait()
        except BaseException:
            self.abandon(call)
            raise
        if self._is_done and self._thread is not None:
            self._thread.join()
        if call.answer is None:
            assert self._failure is not None
            raise self._failure
        return call.answer

    def abandon(self, call: TurnCall, *, alone: bool = False) -> None:
        """Stop a call that the framework no longer waits for. Unless `alone`, start no other."""
        if not alone:
            self.halt()
        if call.reply is None or not call.reply.ok:
            self._in_loop(partial(self._cancel, call))

    def halt(self) -> None:
        """Start no more calls. Safe from any thread."""
        if not self.halted:
            self.halted = True
            self._in_loop(self._cancel_unstarted)

    def _in_loop(self, work: Callable[[], None]) -> None:
        if (loop := self._loop) is None:  # `_open` looks at everything, or the batch has ended
            return
        if self._thread is None:
            work()
        else:
            with suppress(RuntimeError):  # it has just ended
                loop.call_soon_threadsafe(work)

    async def _next_attempt(self, call: TurnCall) -> Handover | None:
        self._waiting += 1
        try:
            if self.after is not None:
                await self.after.ended.wait()
                self.after = None
            if not self.started:
                self.started = True
                await self._open(attempts.run)
            while call.answer is None:
                if call.handover is not None and call.handover.open:
                    if not self.halted:
                        return call.handover
                    self._cancel(call)
                if call.started and call.execute is None:
                    return None
                if self._failure is not None:
                    raise self._failure
                await call.changed()
            if self._is_done:
                await self._close()
            return None
        finally:
            self._waiting -= 1
            self._close_unattended()

    async def _wait_for_answer(self, call: TurnCall) -> None:
        while call.answer is None and call.position <= self._submitted and not self.ended.is_set():
            await call.changed()
        if self._is_done and self.started:
            await self.ended.wait()

    async def _serve_threads(self) -> None:
        await self._open(attempts.run_sync)
        await self.ended.wait()

    async def _open(self, fn: Callable[..., Any]) -> None:
        toolbox = self._toolbox
        self._attempts = attempts.Attempts(self.calls, self._in_place, not toolbox.shares_default)
        token = self._attempts.enter()
        try:
            tools = {call.tool.name: call.tool.stand_in(fn) for call in self.calls}
            permissions = Permissions(toolbox.settings, self.calls)
            batch = open_batch(
                toolbox.orchestrator_of(tuple(tools.values())),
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
        self._loop = asyncio.get_running_loop()
        if self.halted:
            self._cancel_unstarted()
        else:
            self._advance()

    def _advance(self) -> None:
        """Submit the calls now if all are settled, or else once this tick's have come."""
        if self._loop is None or self.halted:
            return
        if self._settled == len(self.calls):
            self._submit()
        elif type(self._next_look) is not asyncio.Handle:
            self._look_again(self._loop.call_soon(self._submit))

    def _look_again(self, handle: asyncio.Handle | None) -> None:
        if self._next_look is not None:
            self._next_look.cancel()
        self._next_look = handle

    def _submit(self) -> None:
        """Submit the calls that rule 1 allows."""
        calls, start, batch, loop = self.calls, self._submitted, self._batch, self._loop
        if batch is None or loop is None or self.halted:
            return
        needed = 0
        for index in range(start, len(calls)):
            if calls[index].status is None:
                break
            needed = max(needed, calls[index].last_named)
            if index + 1 >= needed:
                self._submitted = index + 1
        is_all = self._submitted == len(calls)
        self._look_again(None if is_all else loop.call_later(ARRIVAL_TIMEOUT, self._give_up))
        if ready := calls[start : self._submitted]:
            submissions = batch.submit_all(map(self._for_batch, ready))
            for call, submission in zip(ready, submissions, strict=True):
                submission.on_done(partial(self._take_result, call, submission))

    def _for_batch(self, call: TurnCall) -> Call | Supplied:
        judged = self._toolbox.settings.policy or callable(call.tool.options.get("confirm"))
        submitted = call.for_batch(guarded=bool(judged))
        if call.status is Status.OFFERED:
            return submitted
        if call.status in _ERRORS:
            return Supplied(submitted, error=_ERRORS[call.status])
        if call.status is Status.ELSEWHERE and call.referenced:
            return Supplied(submitted, error=_NO_VALUE)
        if call.status in (Status.DONE, Status.ELSEWHERE):
            return Supplied(submitted, value=call.value)
        return submitted

    def _give_up(self) -> None:
        """Nothing has happened for a long time. Other code may keep a call from us for good."""
        if self._answered == self._submitted:
            # Frameworks offer calls in order, so those after the last may only be queued.
            offered = [call.position for call in self.calls if call.status is Status.OFFERED]
            passed = [call for call in self.calls[: max(offered, default=0)] if call.status is None]
            for call in passed or self.calls:
                self.settle(call, Status.FAILED)

    def _take_result(self, call: TurnCall, submission: Submission) -> None:
        call.answer = answer = answer_for(call, submission, halted=self.halted)
        call.handover = None
        self._answered += 1
        if answer.reply is not None and answer.reply.fatal:
            self.halt()
        if self._submitted < len(self.calls):
            self._advance()  # which starts the wait for the others afresh
        call.wake()
        self._close_unattended()

    def _cancel_unstarted(self) -> None:
        if self._attempts is not None:
            self._attempts.halted = True
        # Last first, so that none starts for another's having been cancelled.
        for call in reversed(self.calls):
            if call.position > self._submitted:
                call.answer = HALTED
                call.wake()
            elif not call.started:
                self._cancel(call)
        self._close_unattended()

    def _cancel(self, call: TurnCall) -> None:
        if call.handover is not None and call.handover.open:
            call.handover.end(Reply(failure=attempts.NOT_RUN))
        elif call.answer is None and call.position <= self._submitted and self._batch is not None:
            self._batch.cancel(call.position)

    @property
    def _is_done(self) -> bool:
        return self._answered == (self._submitted if self.halted else len(self.calls))

    def _close_unattended(self) -> None:
        """If every call has its answer and no task of the framework's waits, start one to close."""
        if not self._waiting and self._batch is not None and self._loop and self._is_done:
            batch, self._batch = self._batch, None
            _CLOSING.add(task := self._loop.create_task(self._exit(batch)))
            task.add_done_callback(_CLOSING.discard)

    async def _close(self) -> None:
        batch, self._batch = self._batch, None
        await (self.ended.wait() if batch is None else self._exit(batch))

    async def _exit(self, batch: DrivenBatch) -> None:
        try:
            await batch.__aexit__(None, None, None)
        finally:
            self._end()

    def _end(self) -> None:
        # The framework may keep the turn for a call that it has yet to offer, but not its run.
        self._look_again(None)
        self._loop = self._attempts = self._deps = None
        self.ended.set()
        for call in self.calls:
            if call.answer is None:
                call.answer = None if self._failure else HALTED
                call.wake()
        if self.on_end is not None:
            self.on_end()
