"""One try at one call: through the gate, into a task, and back to the batch."""

import inspect
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any
from weakref import ref

from .._base.calls import Error
from .._base.errors import Refusal
from .._base.requests import Request
from .._loop.backend import AsyncioRuntime, Scope
from .._loop.signals import raised_by_signal
from .._loop.threads import ThreadCall
from .._permissions.approval import PAUSED, Paused
from .._permissions.policy import request_for
from .._scheduling.gate import STOP_GRACE
from .._tools.finishing import PLAIN, finish_async
from .._tools.tool import AnyTool
from .call_state import CallState
from .grant import Grant
from .invocation import context_for, result_with, through, took_effect
from .lifetime import LINEAGE, Lifetime
from .retry import LOST, failure_of
from .state import RunState

if TYPE_CHECKING:
    import asyncio

FOLLOWING = Error("cancelled", "An identical call runs in its place.")
"""Stops an attempt that has not begun. Its call is not answered with this."""

_NEEDS_ASYNCIO = Error("tool_error", "Not run: its limit is an AsyncLimiter, which needs asyncio.")
_SUPERSEDED = Error("cancelled", "Another attempt finished first.")
_NO_INTENT = Error(
    "unavailable", "Not run: the journal could not record it first.", True, "Try again later."
)
_NOTHING: Any = object()


def ancestors(run: Lifetime) -> "list[Attempt]":
    """The attempts inside whose tools the batch was started, nearest first."""
    return [attempt for one in run.lineage if (attempt := one()) is not None]


def end_notice() -> Callable[[], None]:
    """For a tool that can tell when work which it started elsewhere has really ended.

    A write whose outcome is unknown keeps its keys for five seconds, in case it is still under way.
    Call this inside the tool, and call the result, at any time and from any thread, once nothing of
    the attempt still runs. The keys are then freed at once. Outside a tool it does nothing.
    """
    lineage = LINEAGE.get()
    attempt = lineage[0]() if lineage else None
    return (lambda: None) if attempt is None else attempt.grant.work_ended


class Attempt:
    """One try at a call. Making one sends it to the gate.

    Attributes:
        stopped: Why it was told to stop.
        began: When the tool was called.
        over: The tool has returned or raised, or never will be called.
        thread: For a sync tool, its call in a thread.
        nested: By the id of each batch that is paused inside the tool, that batch's requests.
    """

    __slots__ = (
        "__weakref__",
        "_entered",
        "_scope",
        "_task",
        "began",
        "call",
        "grant",
        "nested",
        "over",
        "run",
        "stopped",
        "thread",
        "tool",
    )

    def __init__(self, run: RunState, call: CallState) -> None:
        tool = call.job.tool
        assert tool is not None
        self.run, self.call = run, call
        self.tool: AnyTool = tool
        self.stopped: Error | None = None
        self.began: float | None = None
        self.over = self._entered = False
        self.thread: ThreadCall | None = None
        self.nested: dict[str, Sequence[Request]] | None = None
        self._scope: Scope | None = None
        self._task: asyncio.Task[None] | None = None
        call.live += (self,)
        above = [one.grant for one in ancestors(run)] if run.lineage else ()
        self.grant: Grant = Grant(run, call, above)
        if tool.asyncio_only and not isinstance(run.loop, AsyncioRuntime):
            self._conclude(_NEEDS_ASYNCIO)
        else:
            self.grant.ask(self._decided)

    def _decided(self, refusal: Error | None) -> None:
        share = self.call.share
        if refusal is not None:
            self._conclude(refusal)
        elif share is not None and self.grant.remote is None and not share.lead():
            self._conclude(FOLLOWING)
        else:
            loop = self.run.loop
            self._scope = loop.scope()
            self._task = loop.spawn(self._work, self.run.context.copy())

    def stop(self, reason: Error) -> None:
        """End the attempt as soon as can be."""
        if self.over:
            return
        self.stopped = self.stopped or reason
        if self._scope is None:
            self._conclude(reason)
            return
        if self._task is not None and not self._entered:
            # A loop that shuts down cancels tasks before their first line, which reports nothing.
            self._task.add_done_callback(lambda _: None if self.over else self._conclude(reason))
        self._scope.cancel()
        # Again in a while, for a tool that swallows the cancellation and carries on.
        self.run.timers.at(self.run.now() + STOP_GRACE, partial(self.stop, reason))

    async def _work(self) -> None:
        run, call, tool = self.run, self.call, self.tool
        self._entered = True
        LINEAGE.set((ref(self), *run.lineage) if run.lineage else (ref(self),))
        value, failure = _NOTHING, None
        try:
            if self.grant.remote is not None:
                await self._take_lease()
            if call.job.writes and self.stopped is None and run.writer.note_intent(call):
                await self._record_intent()
            if self.stopped is None:
                assert self._scope is not None
                with self._scope:
                    arguments = self._begin()
                    if run.engine.middleware:
                        value = await self._through_middleware(arguments)
                    elif tool.is_async:
                        given = await tool.run(**arguments)
                        value = given if type(given) in PLAIN else await finish_async(given)
                    else:
                        value = await self._in_thread(arguments)
        except GeneratorExit:
            raise
        except BaseException as error:  # even a tool's own `sys.exit` is to harm only its call
            failure = error
        self.over = True
        try:
            if self.grant.lease is not None and self.grant.lost:
                self.stopped = self.stopped or LOST
            ended, retry_in = self._failed(failure) if value is _NOTHING else self._returned(value)
            if (call.job.writes or run.keyed) and retry_in is None:
                await self._record_result()
            self._conclude(ended, retry_in)
        except Exception as error:
            unhandled = run.mishandled(call, error)
            if self in call.live:
                self._conclude(unhandled)

    async def _take_lease(self) -> None:
        """Neither this wait nor that for the journal counts against the tool's timeout."""
        loop, share = self.run.loop, self.call.share
        if self.stopped is None:
            assert self._scope is not None
            with self._scope:
                await self.grant.take_lease(partial(loop.call, partial(self.stop, LOST)))
            self._scope = loop.scope()
        if self.stopped is None and self.grant.lost:
            self.stopped = LOST
        if self.stopped is None and share is not None and not share.lead():
            self.stopped = FOLLOWING

    async def _record_intent(self) -> None:
        if not await self.run.unless_hurried(self.run.writer.save):
            self.stopped = self.stopped or _NO_INTENT
        elif self.grant.lost:
            self.stopped = self.stopped or LOST

    def _begin(self) -> dict[str, Any]:
        """Count the attempt as started, and return the tool's arguments."""
        run, call, tool, grant = self.run, self.call, self.tool, self.grant
        job = call.job
        self.began = now = run.now()
        call.attempts += 1
        if grant.request is not None and grant.request.waited:
            grant.note_waits()
        if tool.is_async and (job.needs or grant.lease is not None):
            grant.begin(now)
        if call.started is None:
            call.started = now
            if run.emit is not None:
                run.announce("started", call)
            if tool.hedge is not None:
                run.timers.at(now + tool.hedge, self._hedge)
        if run.observer is not None:
            run.observer.entered(call, not run.closed)
        if tool.timeout is not None:
            late = Error("timeout", f"It did not finish within {tool.timeout:g} s.", True)
            run.timers.at(now + tool.timeout, partial(self.stop, late))
        assert job.arguments is not None
        arguments = job.arguments
        # A tool may change what it is given, which its record and its next attempt must not see.
        if job.writes or call.decision is not None:
            job.arguments = job.copy_arguments()
        elif call.attempts > 1:
            arguments = tool.signature.validate(job.given)
        if tool.signature.context is not None:
            context = context_for(run, call, None if grant.lease is None else grant.lease.token)
            return arguments | {tool.signature.context: context}
        return arguments

    def _hedge(self) -> None:
        if not self.over and self.stopped is None:
            self.run.attempt(self.call)

    async def _through_middleware(self, arguments: dict[str, Any]) -> Any:
        run, call = self.run, self.call

        returned = False

        async def call_tool() -> Any:
            nonlocal returned
            call.source = None
            if self.thread is not None and self.thread.leave(lambda: None):
                raise Refusal("resource_busy", "Not run again: it is still running.")
            if self.tool.is_async:
                value = await finish_async(self.tool.run(**arguments))
            else:
                value = await self._in_thread(arguments)
            returned = True
            return value

        if call.attempts == 1:
            call.source = "middleware"
        try:
            value = await through(run.engine.middleware, request_for(run.info, call), call_tool)
        except Exception as error:
            if returned and not call.job.idempotent and not raised_by_signal(error):
                raise took_effect(run, error) from None
            raise
        if self.thread is not None and self.thread.leave(self._thread_ended):
            call.threads += 1  # the middleware stopped waiting, and gave a value of its own
        return value

    async def _in_thread(self, arguments: dict[str, Any]) -> Any:
        tool = self.tool

        def work() -> Any:
            self.grant.begin(self.run.now())  # a thread may begin well after it was asked for
            return tool.run(**arguments)

        lender = self._thread_lender() if tool.thread and self.run.lineage else None
        if lender is None:
            self.thread = self.grant.thread = ThreadCall(work, self.call.job.writes)
            value = await self.thread.run(self.run.loop, tool.thread)
        elif lender.thread == threading.get_ident():
            value = work()  # the pinned thread is waiting for this batch, and runs its loop
        else:
            raise Refusal("resource_busy", "Not run: its thread is waiting for this call.")
        return await value if inspect.isawaitable(value) else value

    def _thread_lender(self) -> ThreadCall | None:
        """The call that occupies this tool's pinned thread, if the batch was started inside it."""
        for above in ancestors(self.run):
            if above.tool.thread is self.tool.thread and above.thread and not above.grant.released:
                return above.thread
        return None

    def _returned(self, value: Any) -> tuple[None, None]:
        run, call = self.run, self.call
        if self.stopped is LOST:
            call.outcome = run.result_of(call, LOST)
        elif call.outcome is None:
            if self.nested:
                call.nested, self.nested = self.nested, None
            call.outcome = result_with(run, call, value)
        if self.grant.lease is not None or (self.grant.request and self.grant.request.needs):
            self._report(True, None)
        if len(call.live) > 1:
            for other in call.live:
                other.stop(_SUPERSEDED)
        return None, None

    def _failed(self, failure: BaseException | None) -> tuple[Error, float | None]:
        """Returns the error, and the seconds until the next attempt if there is to be one."""
        run, call = self.run, self.call
        if self.thread is not None and self.thread.leave(self._thread_ended):
            call.threads += 1
        elif self.thread is not None and self.thread.thread is None:
            call.attempts -= 1
            self.began = None
        if self.stopped is FOLLOWING:
            return FOLLOWING, None
        if isinstance(failure, Paused) and self.stopped is None:
            call.paused = True
            return PAUSED, None
        raised = None if isinstance(failure, run.loop.cancelled) else failure
        if raised is not None and raised_by_signal(raised):
            run.fail(raised)
            self.stopped = self.stopped or run.aborted
        began = self.began is not None
        failed = failure_of(call.job, self.stopped, raised, began, run.info.secrets.scrub)
        if failed.unknown:
            call.unknown, call.strays = failed.error, call.strays or self.stopped is not None
        if began and (self.stopped is None or self.stopped.code == "timeout"):
            self._report(not failed.transient or failed.retry_after is not None, failed.retry_after)
        if len(call.live) == 1 and call.outcome is None:
            if not call.stopped and (delay := failed.retry_in(call.job, call.attempts)) is not None:
                return failed.error, delay
            call.outcome = run.result_of(call, call.unknown or failed.error)
        return failed.error, None

    def _report(self, healthy: bool, retry_after: float | None) -> None:
        assert self.began is not None
        if healthy:
            tool, seconds = self.tool, self.run.now() - self.began
            tool.latency += (seconds - tool.latency) / 8 if tool.latency else seconds
        self.grant.report(healthy, retry_after)

    async def _record_result(self) -> None:
        """Store the result before anything that depends on it starts."""
        run, call = self.run, self.call
        if len(call.live) == 1 and call.outcome is not None:
            run.writer.note_result(call, call.outcome, run.aborted is not None)
            if call.nested and call.outcome.ok:
                run.writer.note_nested(call, call.outcome, list(call.nested))
            # If this fails, the model still needs the result, and the next save tries again.
            with suppress(run.loop.cancelled):  # the loop is shutting down
                await run.unless_hurried(run.writer.save)

    def _conclude(self, error: Error | None, retry_in: float | None = None) -> None:
        """Hand the call back to its batch, and what the attempt holds back to the gate."""
        run, call, grant = self.run, self.call, self.grant
        self.over = True
        self._task = None
        call.live = (
            () if len(call.live) == 1 else tuple(one for one in call.live if one is not self)
        )
        if self.began is None:
            grant.refund()
        else:
            run.engine.shared.cache.invalidate(call.job.keys)
        left_running = self.thread is not None and self.thread.abandoned
        has_slots = grant.request is not None and grant.request.slots
        may_yet_land = call.unknown is not None and retry_in is None and (error or call.strays)
        let_go = grant.linger if may_yet_land and self.began is not None else grant.release
        if left_running:
            grant.abandon()
        elif not has_slots:
            let_go()
        if self.began is None:
            grant.note_waits()
        elif self.nested and (retry_in is not None or call.live or call.nested):
            run.superseded(call, list(self.nested))
        if not call.live:
            run.attempted(call, error, retry_in)
        # A slot is given back last, so that the calls this one has freed can compete for it.
        if has_slots and not left_running:
            let_go()

    def _thread_ended(self) -> None:
        """Runs in the abandoned thread, because the batch and even its loop may be gone."""
        self.run.engine.shared.cache.invalidate(self.call.job.keys)
        self.grant.release()
        self.run.loop.call(self._thread_gone)

    def _thread_gone(self) -> None:
        run, call = self.run, self.call
        call.threads -= 1
        if call.step.answered and not call.threads and run.results is None:
            run.scheduler.release(call.step)
            run.pump()
