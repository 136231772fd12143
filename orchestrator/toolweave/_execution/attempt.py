"""One try at one call: through the gate, into a task, and back to the batch."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any
from weakref import ref

from .._base.calls import Error
from .._base.requests import Request
from .._loop.backend import AsyncioRuntime, Task
from .._loop.signals import raised_by_signal
from .._permissions.approval import PAUSED, Paused
from .._scheduling.claims import Claim
from .._scheduling.gate import GATE, STOP_GRACE
from .._scheduling.gate_request import GateRequest
from .._tools.finishing import finish_async, is_finished
from .._tools.tool import AnyTool
from .call_state import CallState, Stoppable
from .grant import Grant
from .invocation import context_for, result_with, through_middleware
from .lifetime import LINEAGE, Lifetime
from .retry import LOST, failure_of
from .state import RunState
from .threaded import in_thread, leave_thread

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
    grant = None if attempt is None else attempt.full_grant()
    return (lambda: None) if grant is None else grant.work_ended


class Attempt:
    """One try at a call. Making one sends it to the gate.

    Attributes:
        grant: What it holds. None while that is nothing, or only a hold on its keys.
        stopped: Why it was told to stop.
        began: When the tool was called.
        over: The tool has returned or raised, or never will be called.
        nested: By the id of each batch that is paused inside the tool, that batch's requests.
    """

    __slots__ = (
        "__weakref__",
        "_hold",
        "_interruptible",
        "_task",
        "began",
        "call",
        "grant",
        "nested",
        "over",
        "run",
        "stopped",
        "tool",
    )

    def __init__(self, run: RunState, call: CallState) -> None:
        job = call.job
        tool = job.tool
        assert tool is not None
        self.run = run
        self.call = call
        self.tool: AnyTool = tool
        self.grant: Grant | None = None
        self.stopped: Error | None = None
        self.began: float | None = None
        self.over = self._interruptible = False
        self.nested: dict[str, Sequence[Request]] | None = None
        self._hold = 0
        call.live += (self,)
        claims = job.keys
        for key, _ in claims:
            if not key:
                claims = _named(claims)
                break
        if run.needs_only_keys and tool.is_async and not job.needs and call.share is None:
            # It needs no grant if it has no keys, or if it can have them at once.
            if claims:
                self._hold = GATE.hold(self, run.engine.shared, claims)
            if self._hold or not claims:
                self._task: Task = run.loop.spawn(self._work, run.context.copy())
                return
        self._task = None
        self.grant = Grant(run, call, claims, _grants_above(run) if run.lineage else ())
        if tool.asyncio_only and not isinstance(run.loop, AsyncioRuntime):
            self._conclude(_NEEDS_ASYNCIO)
        else:
            self.grant.ask(self._decided)

    def _decided(self, refusal: Error | None) -> None:
        assert self.grant is not None
        share = self.call.share
        if refusal is not None:
            self._conclude(refusal)
        elif share is not None and self.grant.remote is None and not share.lead():
            self._conclude(FOLLOWING)
        else:
            self._task = self.run.loop.spawn(self._work, self.run.context.copy())

    def request_for_hold(self) -> GateRequest:
        """The gate has to look at this attempt after all."""
        grant = Grant(self.run, self.call, _named(self.call.job.keys))
        grant.request.since = self.run.now() if self.began is None else self.began
        self.grant = grant
        return grant.request

    def full_grant(self) -> Grant | None:
        """Its grant, once the gate has turned every hold into one. Any thread may call this."""
        if self._hold:
            GATE.ask_for_requests()
        return self.grant

    @property
    def released(self) -> bool:
        """Whether it holds nothing that a batch started inside its tool could inherit."""
        return self.over and not self._hold if self.grant is None else self.grant.released

    def stop(self, reason: Error) -> None:
        """End the attempt as soon as can be."""
        if self.over:
            return
        first, self.stopped = self.stopped is None, self.stopped or reason
        run = self.run
        if self._task is None:
            self._conclude(reason)
            return
        if first:  # a loop that shuts down cancels tasks before their first line
            run.loop.when_done(self._task, lambda: None if self.over else self._conclude(reason))
        run.loop.interrupt(self._task, lambda: self._interruptible and not self.over)
        # Again in a while, for a tool that swallows the cancellation and carries on.
        run.timers.at(run.now() + STOP_GRACE, partial(self.stop, reason))

    async def _work(self) -> None:
        run, call, tool = self.run, self.call, self.tool
        LINEAGE.set((ref(self), *run.lineage) if run.lineage else (ref(self),))
        value, failure = _NOTHING, None
        try:
            if self.grant is not None and self.grant.remote is not None:
                await self._take_lease(self.grant)
            if call.job.writes and run.writer.saves:
                await self._record_intent()
            if self.stopped is None:
                arguments = self._begin()
                if run.engine.middleware:
                    value = await through_middleware(run, call, self.grant, arguments)
                elif tool.is_async:
                    given = await tool.run(**arguments)
                    value = given if is_finished(given) else await finish_async(given)
                else:
                    value = await in_thread(run, call, self.grant, arguments)
        except GeneratorExit:
            raise
        except BaseException as error:  # even a tool's own `sys.exit` is to harm only its call
            failure = error
        self.over = True
        try:
            if self.grant is not None and self.grant.lost:
                self.stopped = self.stopped or LOST
            ended = retry_in = None
            if value is _NOTHING:
                ended, retry_in = self._failed(failure)
                del failure  # its traceback holds this frame, and so the batch
            else:
                self._returned(value)
            final = (call.job.writes or run.keyed) and retry_in is None
            if final and (run.writer.saves or call.nested):
                await self._record_result()
            self._conclude(ended, retry_in)
        except Exception as error:
            unhandled = run.mishandled(call, error)
            if self in call.live:
                self._conclude(unhandled)

    async def _take_lease(self, grant: Grant) -> None:
        """Neither this wait nor that for the journal counts against the tool's timeout."""
        share = self.call.share
        if self.stopped is None:
            self._interruptible = True
            await grant.take_lease(partial(self.run.loop.call, partial(self.stop, LOST)))
            self._interruptible = False
        if self.stopped is None and grant.lost:
            self.stopped = LOST
        if self.stopped is None and share is not None and not share.lead():
            self.stopped = FOLLOWING

    async def _record_intent(self) -> None:
        run = self.run
        if self.stopped is None and run.writer.note_intent(self.call):
            if not await run.unless_hurried(run.writer.save):
                self.stopped = self.stopped or _NO_INTENT
            elif self.grant is not None and self.grant.lost:
                self.stopped = self.stopped or LOST

    def _begin(self) -> dict[str, Any]:
        """Count the attempt as started, and return the tool's arguments."""
        run, call, tool, grant = self.run, self.call, self.tool, self.grant
        self.began = now = run.now()
        self._interruptible = True
        call.attempts += 1
        if grant is not None:
            grant.note_waits()
            if tool.is_async:
                grant.begin(now)
        arguments = call.job.lend_arguments(call.attempts > 1, call.decision is not None)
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
        if tool.signature.context is not None:
            token = None if grant is None or grant.lease is None else grant.lease.token
            return arguments | {tool.signature.context: context_for(run, call, token)}
        return arguments

    def _hedge(self) -> None:
        if not self.over and self.stopped is None:
            self.run.attempt(self.call)

    def _returned(self, value: Any) -> None:
        run, call = self.run, self.call
        if self.stopped is LOST:
            call.outcome = run.result_of(call, LOST)
        elif call.outcome is None:
            if self.nested:
                call.nested, self.nested = self.nested, None
            call.outcome = result_with(run, call, value)
        if self.grant is not None:
            self._report(self.grant, True, None)
        if len(call.live) > 1:
            for other in call.live:
                other.stop(_SUPERSEDED)

    def _failed(self, failure: BaseException | None) -> tuple[Error, float | None]:
        """Returns the error, and the seconds until the next attempt if there is to be one."""
        run, call, grant = self.run, self.call, self.grant
        if grant is not None and grant.thread is not None:
            leave_thread(run, call, grant)
            if grant.thread.thread is None:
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
        if grant is not None and began and (self.stopped is None or self.stopped.code == "timeout"):
            healthy = not failed.transient or failed.retry_after is not None
            self._report(grant, healthy, failed.retry_after)
        if len(call.live) == 1 and call.outcome is None:
            if not call.stopped and (delay := failed.retry_in(call.job, call.attempts)) is not None:
                return failed.error, delay
            call.outcome = run.result_of(call, call.unknown or failed.error)
        return failed.error, None

    def _report(self, grant: Grant, healthy: bool, retry_after: float | None) -> None:
        assert self.began is not None
        if healthy:
            tool, seconds = self.tool, self.run.now() - self.began
            tool.latency += (seconds - tool.latency) / 8 if tool.latency else seconds
        grant.report(healthy, retry_after)

    async def _record_result(self) -> None:
        """Store the result before anything that depends on it starts."""
        run, call = self.run, self.call
        if len(call.live) == 1 and call.outcome is not None:
            run.writer.note_result(call, call.outcome, run.aborted is not None)
            if call.nested and call.outcome.ok:
                run.writer.note_nested(call, call.outcome, list(call.nested))
            recovered = nullcontext() if self.stopped is None else run.loop.recovered(self._task)
            # If this fails, the model still needs the result, and the next save tries again.
            with recovered, suppress(run.loop.cancelled):  # the loop is shutting down
                await run.unless_hurried(run.writer.save)

    def _conclude(self, error: Error | None, retry_in: float | None = None) -> None:
        """Hand the call back to its batch, and what the attempt holds back to the gate."""
        run, call = self.run, self.call
        self.over = True
        self._task = None
        call.live = () if len(call.live) == 1 else _without(call.live, self)
        may_yet_land = False
        if self.began is not None:
            run.engine.shared.cache.invalidate(call.job)
            if call.unknown is not None and retry_in is None and (error or call.strays):
                may_yet_land = self.full_grant() is not None
        if self._hold:
            GATE.drop(self._hold)
            self._hold = 0
        if self.grant is not None:
            self.grant.end(self.began is not None, may_yet_land)
        if self.nested and (retry_in is not None or call.live or call.nested or self.stopped):
            run.superseded(call, list(self.nested))
        if not call.live:
            run.attempted(call, error, retry_in)
        if self.grant is not None:
            self.grant.batch_told()


def _grants_above(run: Lifetime) -> list[Grant]:
    return [grant for one in ancestors(run) if (grant := one.full_grant())]


def _named(claims: Sequence[Claim]) -> list[Claim]:
    """The claims that hold among batches. One on anything holds within its own batch only."""
    return [claim for claim in claims if claim[0]]


def _without(attempts: Sequence[Stoppable], attempt: Attempt) -> tuple[Stoppable, ...]:
    return tuple(one for one in attempts if one is not attempt)
