"""One try at one call: through the gate, into a task, and back to the batch."""

import inspect
import threading
from collections.abc import Sequence
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

from .._base.calls import Error
from .._base.context import Context
from .._base.errors import Refusal, as_tool_error
from .._base.json import dump_value
from .._journal.format import digest
from .._loop.backend import AsyncioRuntime, Scope, Signal
from .._loop.threads import ThreadCall
from .._planning.job import Job
from .._scheduling.claims import Claim
from .._scheduling.coordinator import Lease
from .._scheduling.gate import GATE, PATIENCE
from .._scheduling.gate_request import ENDED, GRANTED, WAITING, GateRequest, notify
from .._scheduling.limit import NEVER, Need
from .leasing import take_lease
from .retry import LOST, failure_of

if TYPE_CHECKING:
    import asyncio

    from .run import Run

CURRENT: ContextVar["Attempt | None"] = ContextVar("toolweave_attempt", default=None)
"""The attempt whose tool is running, which a batch started inside that tool takes as its parent."""

_NEEDS_ASYNCIO = Error("tool_error", "Not run: its limit is an AsyncLimiter, which needs asyncio.")
_SUPERSEDED = Error("cancelled", "Another attempt finished first.")
_NOTHING: Any = object()


@dataclass(slots=True, eq=False, repr=False)
class Attempt(GateRequest):
    """A ticket that acts on what the gate says.

    Attributes:
        stopped: Why it was told to stop.
        began: When the tool was called.
        noticed: Wakes its task, when that waits at the gate.
    """

    _run: "Run" = field(init=False)
    job: Job = field(init=False)
    parent: "Attempt | None" = None
    stopped: Error | None = None
    began: float | None = None
    task: "asyncio.Task[None] | None" = None
    noticed: Signal | None = None
    _scope: Scope | None = None
    _entered: bool = False
    _over: bool = False
    _thread: ThreadCall | None = None
    _left_running: bool = False
    _retry_after: float | None = None
    _remote: tuple[Sequence[Claim], Sequence[Need]] = field(init=False)
    _lease: Lease | None = None
    _healthy: bool | None = None

    def request(self, run: "Run", job: Job) -> None:
        self.batch = self._run = run
        self.job = job
        job.live = (*job.live, self)
        self.table = run.host._table
        self.claims = job.keys
        for key, _ in job.keys:
            if not key:  # a claim on anything holds within its batch only
                self.claims = [claim for claim in job.keys if claim[0]]
        if shared := run.host._needs[job.name]:
            self.needs = (*job.needs, *shared)
        elif job.needs:
            self.needs = job.needs
        if job.priority:
            self.priority = job.priority
        if run.parent is not None:
            self.parent = run.parent
        if run.host.coordinator is not None:
            self._remote = self.claims, [need for need in self.needs if need.limit.name]
            self.claims, self.needs = (), [need for need in self.needs if not need.limit.name]
        if self.job.tool.asyncio_only and not isinstance(run.runtime, AsyncioRuntime):
            self._conclude(_NEEDS_ASYNCIO)
        elif self.claims or self.needs:
            notify(GATE.request(self, run.now()))
        else:
            self.status = GRANTED
            self._look()

    def notice(self) -> None:
        self._run.runtime.call(self._look)

    def _look(self) -> None:
        run = self._run
        if self._scope is not None or self._over:
            if self.noticed is not None:
                self.noticed.set()
            return
        if self.status == GRANTED:
            self._scope = run.runtime.scope()
            self.task = run.runtime.spawn(self._work, run.context.copy())
        elif self.refusal is not None:
            self._conclude(self.refusal)
        elif self.alarm != NEVER:
            run.timers.at(self.alarm, self._poke)

    def _poke(self) -> None:
        now = self._run.now()
        if self.status == WAITING and self.alarm <= now:
            notify(GATE.poke(self, now))

    def stop(self, reason: Error) -> None:
        if self._over:
            return
        self.stopped = self.stopped or reason
        if self._scope is None:
            self._conclude(reason)
            return
        if self.task is not None and not self._entered:
            # A loop that shuts down cancels tasks before their first line, which reports nothing.
            self.task.add_done_callback(lambda _: None if self._entered else self._conclude(reason))
        self._scope.cancel()
        # Again in a while, for a tool that swallows the cancellation and carries on.
        self._run.timers.at(self._run.now() + PATIENCE, partial(self.stop, reason))

    async def _work(self) -> None:
        run, job = self._run, self.job
        tool = job.tool
        self._entered = True
        CURRENT.set(self)
        value, failure = _NOTHING, None
        assert self._scope is not None and job.arguments is not None
        try:
            if run.host.coordinator is not None or job.writes:
                await self._prepare()
            if self.stopped is None:
                with self._scope:
                    arguments = self._begin()
                    if tool.is_async:
                        value = await tool.run(**arguments)
                    else:
                        value = await self._in_thread(arguments)
        except GeneratorExit:
            raise
        except BaseException as error:  # even `SystemExit` is to harm only this call
            failure = error
        self._over = True
        if self._lease is not None and not self._lease.valid:
            self.stopped = self.stopped or LOST
        try:
            if value is _NOTHING:
                await self._failed(failure)
            else:
                self._succeeded(value)
                if job.writes or run.keyed:
                    await self._record()
                self._conclude(None)
        except Exception as error:
            unhandled = run.mishap(job, error)
            if self in job.live:
                self._conclude(unhandled)

    def _succeeded(self, value: Any) -> None:
        run, job = self._run, self.job
        if self.stopped is LOST:
            job.outcome = run.result_of(job, LOST)
        elif job.outcome is None:
            try:
                text, media = dump_value(value)
                job.outcome = run.result_of(job, None, value, text, media)
            except Exception as error:
                cause = run.clean(as_tool_error(error).message)
                message = f"It ran, but its value cannot be sent as JSON: {cause}"
                advice = "Do not call it again: it took effect." if job.writes else None
                job.outcome = run.result_of(job, Error("tool_error", message, False, advice))
        if self.needs or self._lease:
            self._report(healthy=True)
        if len(job.live) > 1:
            for other in job.live:
                other.stop(_SUPERSEDED)

    async def _prepare(self) -> None:
        """Take the lease, then record the intent. Neither counts against the tool's timeout."""
        run, job = self._run, self.job
        if run.host.coordinator is not None and any(self._remote) and self.stopped is None:
            assert self._scope is not None
            leases, above = [], self.parent
            while above is not None:
                leases += [above._lease] if above._lease and not above._over else []
                above = above.parent
            lost = partial(run.runtime.call, partial(self.stop, LOST))
            with self._scope:
                self._lease = await take_lease(run, self, *self._remote, leases, lost)
            self._scope = run.runtime.scope()
        if job.writes and not job.intended and self.stopped is None:
            await run.ledger.intend(job)
        if self._lease is not None and not self._lease.valid:
            self.stopped = self.stopped or LOST

    def _begin(self) -> dict[str, Any]:
        run, job = self._run, self.job
        tool = job.tool
        self.began = now = run.now()
        job.attempts += 1
        if self.needs or self.waited:
            self._stamp(now)
            self._note_waits()
        if self._lease is not None and tool.is_async:
            self._lease.begin()
        if job.started is None:
            job.started = now
            if run.observed:
                run.on_start(job)
            if tool.hedge is not None:
                run.timers.at(now + tool.hedge, self._hedge)
        if run.trace is not None:
            run.trace.enter(job)
        if tool.timeout is not None:
            late = Error("timeout", f"It did not finish within {tool.timeout:g} s.", True)
            run.timers.at(now + tool.timeout, partial(self.stop, late))
        assert job.arguments is not None
        arguments = job.arguments
        # A tool may change what it is given, which its record and its next attempt must not see.
        if job.writes:
            arguments = job.copy_arguments()
        elif job.attempts > 1:
            arguments = tool.signature.validate(job.given)
        if tool.signature.context is not None:
            return arguments | {tool.signature.context: self._context()}
        return arguments

    def _context(self) -> Context:
        run, job = self._run, self.job
        return Context(
            caller=run.caller,
            deps=run.deps,
            batch_id=run.id,
            call_id=job.call.id,
            position=job.position,
            item=job.item,
            attempt=job.attempts,
            idempotency_key=digest([run.id, job.place])[:32],
            fencing_token=self._lease.token if self._lease else None,
        )

    def _stamp(self, now: float) -> None:
        for start in self.starts:
            start.time = now

    def _note_waits(self) -> None:
        waited, self.waited = self.waited, None
        for cause, seconds in (waited or {}).items():
            self.job.note_wait(cause, seconds)

    def _hedge(self) -> None:
        if not self._over and self.stopped is None and not self._run.aborted:
            self._run.attempt(self.job)

    async def _in_thread(self, arguments: dict[str, Any]) -> Any:
        tool = self.job.tool

        def work() -> Any:
            if self.starts:  # a thread may begin well after it was asked for
                self._stamp(self._run.now())
            if self._lease is not None:
                self._lease.begin()
            return tool.run(**arguments)

        lender = self._thread_lender() if tool.thread and self.parent else None
        if lender is None:
            self._thread = ThreadCall(work)
            value = await self._thread.run(self._run.runtime, tool.thread)
        elif lender.thread == threading.get_ident():
            value = work()  # the pinned thread is waiting for this batch, and runs its loop
        else:
            raise Refusal("resource_busy", "Not run: its thread is waiting for this call.")
        return await value if inspect.isawaitable(value) else value

    def _thread_lender(self) -> ThreadCall | None:
        above = self.parent
        while above is not None:
            if above.job.tool.thread is self.job.tool.thread and above.status == GRANTED:
                return above._thread
            above = above.parent
        return None

    async def _failed(self, failure: BaseException | None) -> None:
        run, job = self._run, self.job
        if self._thread is not None and self._thread.leave(self._thread_ended):
            job.threads += 1
            self._left_running = True
        elif self._thread is not None and self._thread.thread is None:
            job.attempts -= 1
            self.began = None
        if isinstance(failure, KeyboardInterrupt):
            run.fail(failure)
        raised = None if isinstance(failure, run.runtime.cancelled) else failure
        failed = failure_of(job, self.stopped, raised, self.began is not None, run.clean)
        if self.began is not None and (self.stopped is None or self.stopped.code == "timeout"):
            self._retry_after = failed.retry_after
            self._report(healthy=not failed.transient or failed.retry_after is not None)
        if len(job.live) == 1 and job.outcome is None:
            if not run.aborted and (retry_in := failed.retry_in(job)) is not None:
                self._conclude(failed.error, retry_in)
                return
            job.outcome = run.result_of(job, job.unknown or failed.error)
            if job.writes or run.keyed:
                await self._record()
        self._conclude(failed.error)

    def _report(self, *, healthy: bool) -> None:
        assert self.began is not None
        tool, now = self.job.tool, self._run.now()
        self._healthy = healthy
        if healthy:
            seconds = now - self.began
            tool.latency += (seconds - tool.latency) / 8 if tool.latency else seconds
        if tool.needs:
            GATE.report(self, now, healthy, self._retry_after)

    async def _record(self) -> None:
        if len(self.job.live) == 1:
            self.job.result = self.job.outcome
            with suppress(self._run.runtime.cancelled):  # the loop is shutting down
                await self._run.ledger.record(self.job)

    def _conclude(self, error: Error | None, retry_in: float | None = None) -> None:
        """Hand the job back to its batch, and the ticket back to the gate."""
        run, job = self._run, self.job
        self._over = True
        self.task = None
        job.live = () if len(job.live) == 1 else [one for one in job.live if one is not self]
        if job.writes:
            self._invalidate()
        if self._left_running:
            notify(GATE.abandon(self, run.now()))
            if self._lease is not None:
                self._lease.abandon()
        elif not self.slots:
            self._release()
        if self.waited:
            self._note_waits()
        if not job.live:
            run.attempted(job, error, retry_in)
        # A slot is given back last, so that the calls this one has freed can compete for it.
        if self.slots and not self._left_running:
            self._release()

    def _invalidate(self) -> None:
        if (cache := self._run.host._cache) is not None and self.began is not None:
            cache.invalidate(self.job.keys)

    def _release(self) -> None:
        run = self._run
        if self._lease is not None:
            self._lease.release(self._retry_after, self._healthy)
        if self.claims or self.needs:
            notify(GATE.release(self, run.now()))
        else:
            self.status = ENDED

    def _thread_ended(self) -> None:
        """Runs in the thread, because the batch and even its loop may be gone."""
        self._invalidate()
        self._release()
        self._run.runtime.call(partial(self._run.thread_ended, self.job))
