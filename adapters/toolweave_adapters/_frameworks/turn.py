"""Runs as one open batch the calls that a framework hands over one at a time.

Rules:

1. A call is submitted once the framework has offered it, or said what became of it, and all calls
   before it are submitted. Until then it takes no claim, slot or rate, so a framework that offers
   only a few calls at a time cannot be stuck behind one that it has not offered.
2. A call that the framework has dealt with stands in the batch as its value or its failure.
3. Once a call ends the framework's run or is cancelled, no other call starts. Those that are
   running are the framework's to stop.
4. The batch has ended before the last of the framework's tasks returns.
"""

import asyncio
import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from contextvars import ContextVar, copy_context
from functools import partial
from typing import Any

from toolweave import Call, Context, Error, Submission, ToolError
from toolweave.lowlevel import Paused, Supplied, open_batch, run_blocking

from .answers import DEFERRED, HALTED, answer_for, value_of
from .calls import Answer, Execute, Reply, Status, TurnCall
from .declared import DeclaredTool
from .handover import Handover, wait_uncancelled
from .permissions import ONE_BY_ONE, Permissions
from .toolbox import Toolbox, unknown_tool

ARRIVAL_TIMEOUT = 30.0
"""Seconds for which an idle turn waits for a call that the framework has said nothing about."""

_TURN: ContextVar["Turn"] = ContextVar("toolweave_turn")
_UNSET = object()
_NOT_RUN = "Not run: the framework stopped before its turn came."
_ERRORS = {
    Status.FAILED: Error("tool_error", "Not run: the framework did not hand it over."),
    Status.DENIED: Error("denied", "Not run: approval was denied."),
}


class Turn:
    """The calls of one model response.

    `settle` those that the framework will not run, and `run` each of the others in the task, or
    `run_sync` in the thread, that the framework made for it.

    Args:
        deps: The framework's per-run object.
        tools: This run's tools by name, if they may differ from those last seen by `toolbox`.
        references: False, to take the arguments as they are whatever `toolbox` says.

    Attributes:
        calls: In the order written.
        started: The batch has been opened, or is about to be.
        halted: No more calls will start.
        after: A turn that must end before this one's calls start.
        on_end: Called once the batch has ended.
    """

    started = False
    halted = False
    after: "Turn | None" = None
    on_end: Callable[[], None] | None = None
    _batch: Any = None
    _task: "asyncio.Task[None] | None" = None
    _thread: threading.Thread | None = None
    _loop: asyncio.AbstractEventLoop | None = None
    _failure: BaseException | None = None

    def __init__(
        self,
        toolbox: Toolbox,
        calls: Iterable[Call],
        deps: Any,
        *,
        tools: Mapping[str, DeclaredTool] | None = None,
        references: bool = True,
    ) -> None:
        self._toolbox, self._deps = toolbox, deps
        self._find = toolbox.find if tools is None else tools.get
        self._references = references and toolbox.references
        self.calls: list[TurnCall] = []
        self._lock = threading.Lock()
        self._progress = asyncio.Event()
        self.ended = asyncio.Event()
        self._submitted = 0
        self._unanswered = 0
        self._variables: Mapping[ContextVar[Any], Any] = {}
        for call in calls:
            self.add(call)
        self._planned_with = self._link() if any(one.references for one in self.calls) else {}

    @property
    def takes_calls(self) -> bool:
        """Whether the batch has yet to open."""
        return self._loop is None and not self.ended.is_set()

    def add(self, call: Call) -> TurnCall:
        """Add a call at the end, while the turn `takes_calls`."""
        tool = self._find(call.name) or unknown_tool(call.name)
        self.calls.append(TurnCall(call, len(self.calls) + 1, tool, self._references))
        self._unanswered += 1
        return self.calls[-1]

    def _link(self) -> dict[int, int]:
        """Mark the calls that are referenced. Gives the last position that each call names."""
        positions = {one.call.id: one.position for one in self.calls}
        last: dict[int, int] = {}
        for call in self.calls:
            for reference in (one for found in call.references.values() for one in found):
                target = reference.target
                position = target if isinstance(target, int) else positions.get(target, 0)
                if 0 < position <= len(self.calls):
                    self.calls[position - 1].referenced = True
                    if isinstance(target, str):  # only an id can name a later call
                        last[call.position] = max(position, last.get(call.position, 0))
        return last

    # The framework's side.

    def settle(self, call: TurnCall, status: Status, value: Any = None) -> None:
        """Say what becomes of a call. The first word stands. Safe from any thread."""
        with self._lock:
            if call.status is not None:
                return
            call.value, call.status = value, status
        self._in_loop(self._progress.set)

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

    async def _next_attempt(self, call: TurnCall) -> Handover | None:
        if not self.started:
            self.started = True
            self._task = asyncio.ensure_future(self._drive(_run))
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
        if not self._unanswered:
            await self.ended.wait()
        return None

    async def run(
        self, call: TurnCall, execute: Execute, *, own_task: bool = False, timed: bool = False
    ) -> Answer:
        """Offer a call, make its attempts as its turn comes, and give its answer.

        Args:
            own_task: This task ends with the call. If it is cancelled after the tool has given its
                value, the value is then returned, so that the framework does not run it again.
            timed: The framework may cancel this call for taking too long, and go on with the rest.
        """
        call.execute, call.variables = execute, copy_context()
        self.settle(call, Status.OFFERED)
        call.wake()
        try:
            while handover := await self._next_attempt(call):
                call.started, call.reply = True, None
                call.reply = await handover.make(_attempt(execute, handover.arguments, False))
        except GeneratorExit:  # the loop has closed
            raise
        except BaseException as error:
            cancelled = isinstance(error, asyncio.CancelledError)
            task = asyncio.current_task()
            # A tool can raise `CancelledError` by itself, which a framework may take as a failure.
            self.abandon(call, alone=cancelled and (timed or not (task and task.cancelling())))
            if not cancelled:
                raise
            await self._wait_uncancelled(call)
            if not (own_task and call.reply is not None and call.reply.ok and call.answer):
                raise
        finally:
            call.execute = call.variables = None
        assert call.answer is not None
        return call.answer

    async def _wait_uncancelled(self, call: TurnCall) -> None:
        answered = asyncio.Event()
        while call.answer is None and not self.ended.is_set():
            answered.clear()
            call.changed().add_done_callback(lambda _: answered.set())
            await wait_uncancelled(answered)
        if not self._unanswered:
            await wait_uncancelled(self.ended)

    def run_sync(self, call: TurnCall, execute: Execute) -> Answer:
        """`run`, for a thread. The batch has a thread of its own, and runs `execute` in others."""
        call.execute, call.variables = execute, copy_context()
        answered = threading.Event()
        call.waiters.append(answered)
        self.settle(call, Status.OFFERED)
        with self._lock:
            if not self.started:
                self.started = True
                work = (run_blocking, self._drive(_run_sync))
                self._thread = threading.Thread(target=copy_context().run, args=work)
                self._thread.start()
        try:
            if call.answer is None and self._failure is None:
                answered.wait()
        except BaseException:
            self.abandon(call)
            raise
        if not self._unanswered and self._thread is not None:
            self._thread.join()
        if call.answer is None:
            raise self._failure or RuntimeError("the turn ended without answering a call")
        return call.answer

    def abandon(self, call: TurnCall, *, alone: bool = False) -> None:
        """Stop a call that the framework no longer waits for. Unless `alone`, start no other."""
        if not alone:
            self.halt()
        if call.reply is None or not call.reply.ok:
            self._in_loop(lambda: self._cancel(call))

    def halt(self) -> None:
        """Start no more calls. Safe from any thread."""
        if not self.halted:
            self.halted = True
            self._in_loop(self._cancel_unstarted)

    def _in_loop(self, work: Callable[[], None]) -> None:
        if self._loop is None:  # the batch looks at everything as it opens
            return
        if self._thread is None:
            work()
        else:
            with suppress(RuntimeError):  # it has just ended
                self._loop.call_soon_threadsafe(work)

    # The batch's side.

    def _cancel_unstarted(self) -> None:
        self._progress.set()
        # Last first, so that none starts for another's having been cancelled.
        for call in reversed(self.calls):
            if not call.started:
                self._cancel(call)

    def _cancel(self, call: TurnCall) -> None:
        if call.handover is not None and call.handover.open:
            call.handover.end(Reply(failure=_NOT_RUN))
        elif call.answer is None and call.position <= self._submitted and self._batch is not None:
            self._batch.cancel(call.position)

    async def _drive(self, fn: Callable[..., Any]) -> None:
        toolbox = self._toolbox
        try:
            _TURN.set(self)
            self._variables = copy_context()
            self._loop = asyncio.get_running_loop()
            if self.after is not None:
                await self.after.ended.wait()
                self.after = None
            tools = {call.tool.name: call.tool for call in self.calls}
            permissions = Permissions(toolbox.settings, self.calls)
            async with open_batch(
                toolbox.orchestrator_of(tuple(one.stand_in(fn) for one in tools.values())),
                policy=permissions.policy if permissions.needs_policy else None,
                approve=permissions.approve,
                undeclared_failures_skip=False,
                references=self._references,
                deps=self._deps,
                caller=toolbox.caller and toolbox.caller(self._deps),
            ) as self._batch:
                while not self.halted and self._submit_known():
                    await self._wait_for_progress()
        except BaseException as error:
            self._failure = error
            if not isinstance(error, Exception):
                raise
        finally:
            # The framework may keep the turn for a call that it has yet to offer, but not its run.
            self._batch, self._task, self._loop, self._variables = None, None, None, {}
            self._deps = None
            self.ended.set()
            for call in self.calls:
                if call.answer is None and self._failure is None:
                    call.answer = HALTED
                call.wake()
            if self.on_end is not None:
                self.on_end()

    def _submit_known(self) -> bool:
        """Submit the calls that rule 1 allows. Returns whether any are left."""
        calls, start = self.calls, self._submitted
        needed = 0
        for call in calls[start:]:
            if call.status is None:
                break
            needed = max(needed, self._planned_with.get(call.position, 0))
            if call.position >= needed:
                self._submitted = call.position
        if self._submitted > start:
            ready = calls[start : self._submitted]
            submissions = self._batch.submit_all(map(self._for_batch, ready))
            for call, submission in zip(ready, submissions, strict=True):
                submission.on_done(partial(self._answered, call, submission))
        return self._submitted < len(calls)

    def _for_batch(self, call: TurnCall) -> Call | Supplied:
        options = call.tool.options
        judged = self._toolbox.settings.policy or callable(options.get("confirm"))
        submitted = call.for_batch(guarded=bool(judged))
        if call.status in _ERRORS:
            return Supplied(submitted, error=_ERRORS[call.status])
        if call.status is Status.ELSEWHERE and call.referenced:
            return Supplied(submitted, error=Error("tool_error", "It has no value to refer to."))
        if call.status in (Status.DONE, Status.ELSEWHERE):
            return Supplied(submitted, value=call.value)
        return submitted

    async def _wait_for_progress(self) -> None:
        """Wait until a call is settled or answered. Other code may keep one from us for good."""
        self._progress.clear()
        try:
            async with asyncio.timeout(ARRIVAL_TIMEOUT):
                await self._progress.wait()
        except TimeoutError:
            if all(call.answer is not None for call in self.calls[: self._submitted]):
                # Frameworks offer calls in order, so those after the last may only be queued.
                last = max(
                    (c.position for c in self.calls if c.status is Status.OFFERED), default=0
                )
                passed_over = [call for call in self.calls[:last] if call.status is None]
                for call in passed_over or self.calls:
                    self.settle(call, Status.FAILED)

    def _answered(self, call: TurnCall, submission: Submission) -> None:
        call.answer = answer_for(call, submission, halted=self.halted)
        call.handover = None
        self._unanswered -= 1
        self._progress.set()
        if call.answer.reply is not None and call.answer.reply.fatal:
            self.halt()
        call.wake()

    async def _attempt(self, context: Context, arguments: dict[str, Any]) -> Any:
        call = self.calls[context.position - 1]
        resolved = call.resolve(arguments)
        if call.status is Status.DEFERRED:
            call.resolved = resolved or dict(call.written)
            reply = Reply(deferred=True)
        elif context.item is None and not call.tool.options.get("hedge"):
            base = self._variables
            ours = [(k, v) for k, v in copy_context().items() if base.get(k, _UNSET) is not v]
            call.handover = handover = Handover(resolved, ours)
            call.wake()
            return self._value(call, context, await handover.outcome())
        else:  # several attempts may run at once, which the framework's one task cannot do
            call.started = True
            call.wake()
            while call.execute is None:
                await call.changed()
            reply = await _attempt(self._executor(call), resolved, context.item is not None)
        if context.item is None or reply.fatal:
            call.reply = reply
        return self._value(call, context, reply)

    def _attempt_sync(self, context: Context, arguments: dict[str, Any]) -> Any:
        call = self.calls[context.position - 1]
        if self.halted:
            raise ToolError(_NOT_RUN)
        call.started, call.reply = True, None
        try:
            reply = self._executor(call)(call.resolve(arguments), context.item is not None)
        except Exception as error:
            reply = Reply.ending_run(error)
        if context.item is None or reply.fatal:
            call.reply = reply
        return self._value(call, context, reply)

    def _executor(self, call: TurnCall) -> Execute:
        """Take on the framework's context variables, but for those that the batch has set."""
        assert call.execute is not None and call.variables is not None
        for variable, value in call.variables.items():
            if variable.get(_UNSET) is self._variables.get(variable, _UNSET):
                variable.set(value)
        return call.execute

    def _value(self, call: TurnCall, context: Context, reply: Reply) -> Any:
        """What the batch's tool returns for a reply, or raises."""
        if context.item is not None and (reply.paused or reply.deferred):
            raise ToolError("It needs approval.", code="needs_approval", suggestion=ONE_BY_ONE)
        awaited = call.referenced or call.tool.options.get("precondition")
        if reply.paused or (reply.deferred and awaited):
            raise Paused
        if reply.deferred:
            call.value = DEFERRED
            return DEFERRED
        wanted = call.referenced or call.references or not self._toolbox.shares_default
        value = value_of(reply, wanted=bool(wanted or call.tool.options))
        if context.item is None:
            call.value = value
        return value


async def _attempt(execute: Execute, arguments: dict[str, Any] | None, item: bool) -> Reply:
    try:
        reply: Reply = await execute(arguments, item)
    except Exception as error:
        return Reply.ending_run(error)
    return reply


async def _run(_toolweave: Context, **arguments: Any) -> Any:
    return await _TURN.get()._attempt(_toolweave, arguments)


def _run_sync(_toolweave: Context, **arguments: Any) -> Any:
    return _TURN.get()._attempt_sync(_toolweave, arguments)
