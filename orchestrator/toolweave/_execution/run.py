"""Drives one batch: carries out the scheduler's commands and reports back what came of them.

Nothing here waits. A call has a task only while it runs, so a waiting call costs no more than its
`Job`, and each event is followed by one `pump` that does all it has made possible.
"""

import logging
import os
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from contextvars import copy_context
from functools import cached_property, partial
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from .._base.calls import Call, Error, Event, Media, Request, Result, Results
from .._base.errors import as_tool_error, mask
from .._base.log import logger
from .._base.options import RunOptions
from .._journal.writer import Ledger
from .._loop.backend import current_runtime
from .._loop.timers import Timers
from .._planning.edges import rank_by_chain
from .._planning.job import Job
from .._planning.planner import Planner, untrusted_in
from .._planning.redaction import Secrets
from .._scheduling.gate import PATIENCE
from .._scheduling.scheduler import ASK, BIND, NARROW, SETTLE, START, Scheduler
from .._telemetry.observer import Trace, trace_for
from . import admission
from .attempt import CURRENT, Attempt
from .background import Chores

if TYPE_CHECKING:
    from .._orchestrator import Orchestrator
    from .cache import Flights

CANCELLED = Error("cancelled", "The batch was cancelled.", True)
_UNPAUSABLE = Error(
    "denied", "Not run: the request for approval could not be recorded.", True, "Try again later."
)


class Run:
    """Defaults live on the class, and parts are made on first use: most batches need few.

    Attributes:
        keyed: Results are recorded as they come, for a later run to take up.
        observed: Something wants to hear when calls start and finish.
        aborted: What the calls that had not finished were told.
        failure: What the host is to raise once the batch has ended.
    """

    keyed = False
    observed = False
    trace: Trace | None = None
    aborted: Error | None = None
    failure: BaseException | None = None
    results: Results | None = None
    emit: Callable[[object], None] | None = None
    _closed = False
    _saving = False
    _ranked = False
    _pumping = False
    pending: list[Request] | None = None
    _ledger: Ledger | None = None
    _chores: Chores | None = None

    def __init__(self, host: "Orchestrator", options: RunOptions) -> None:
        self.host = host
        self.options = options
        self.caller = options.get("caller")
        self.deps = options.get("deps")
        self.id = os.urandom(16).hex()
        self.runtime = runtime = current_runtime()
        self.now = runtime.now
        self.began = self.now()
        self.done = runtime.signal()
        self.context = copy_context()
        self.parent = CURRENT.get()
        self.scheduler = Scheduler(rekeys=host._names_files)
        self.planner = Planner(host, self.caller, self.deps, host._offered_names(options))
        self._ready: list[Job] = []

    def begin(self) -> None:
        self.trace = trace_for(self)
        self.observed = self.trace is not None or self.emit is not None
        if (seconds := self.options.get("timeout")) is not None:
            late = Error("timeout", f"The batch did not finish within {seconds:g} s.", True)
            if seconds > 0:
                self.timers.at(self.began + seconds, partial(self.abort, late))
            else:
                self.aborted = late

    @cached_property
    def timers(self) -> Timers:
        return Timers(self.runtime)

    @cached_property
    def secrets(self) -> Secrets:
        return Secrets()

    @property
    def ledger(self) -> Ledger:
        if self._ledger is None:
            self._ledger = Ledger(self)
        return self._ledger

    def add_all(self, calls: Sequence[Call], cut: Error | None = None) -> None:
        """The whole batch. With `cut`, its turn did not end normally."""
        jobs = self.planner.whole(calls)
        self.scheduler.close(cut)
        self._closed = True
        self._drain(jobs)

    def add(self, call: Call) -> None:
        """The next call of a stream."""
        job = self.planner.next(call)
        job.since = self.now() - self.began
        self._drain([job])

    def close(self, cut: Error | None) -> None:
        """The stream has ended."""
        self.scheduler.close(cut)
        self._closed = True
        self.pump()

    def abort(self, reason: Error) -> None:
        """Answer every call that has not started, and stop those that have."""
        # Once every call is answered there is nothing to stop, and the record must not be lost.
        if self.aborted is not None or self._saving or self.results is not None:
            return
        self.aborted = reason
        pumping, self._pumping = self._pumping, True
        jobs = [one for job in self.planner.jobs for one in _leaves(job)]
        # Last first, so that no call is skipped for another's having been cancelled.
        for job in sorted(jobs, key=attrgetter("order"), reverse=True):
            if job.live:
                for attempt in job.live:
                    attempt.stop(reason)
            elif not job.answered:
                self.scheduler.answer(job, job.unknown or reason)
        if self._chores:
            self._chores.cancel()
        self._pumping = pumping
        self.pump()

    def fail(self, failure: BaseException | None) -> None:
        self.failure = self.failure or failure
        self.abort(CANCELLED)

    def chore(
        self, work: Callable[[], Awaitable[None]], then: Callable[[], None] | None = None
    ) -> None:
        """Run `work` in a task that `abort` cancels, and `then` however it ends."""
        if self._chores is None:
            self._chores = Chores(self)
        self._chores.start(work, then)

    def pump(self) -> None:
        if not self._pumping:
            # The event may have come from another request's task, whose context variables the
            # host's hooks must not see.
            self.context.copy().run(self._drain)

    def _drain(self, new: Iterable[Job] = ()) -> None:
        self._pumping = True
        commands: Any = self.scheduler.commands
        for job in new:
            try:
                admission.add(self, job)
            except Exception as error:
                self.mishap(job, error)
        while commands or self._ready:
            if not commands:
                self._start_ready()
                continue
            command, job = commands.popleft()
            try:
                if command is SETTLE:
                    self._settled(job)
                elif command is START:
                    self._ready.append(job)
                elif command is BIND:
                    admission.bind(self, job)
                elif command is NARROW:
                    self.scheduler.narrow(job, self.planner.narrow(job))
                elif command is ASK:
                    self._ask(job)
                else:
                    admission.rekey(self, job)
            except Exception as error:
                self.mishap(job, error)
        self._pumping = False
        if not self.scheduler.unanswered and self._closed and not self._chores:
            self._finish()

    def mishap(self, job: Job, cause: Exception) -> Error:
        """Something of the host's raised where nothing should. The call still gets its answer."""
        text = self.clean(as_tool_error(cause).message)
        error = Error("tool_error", f"The call could not be handled: {text}")
        self._log(logging.ERROR, "call_mishandled", job, error, cause=text)
        if not job.answered and not job.live and job.items is None:
            self.scheduler.answer(job, error)
        return error

    def clean(self, text: object) -> str:
        """Text from the host's code, fit for the model and for records."""
        return mask(self.secrets.scrub(str(text)))

    # A driver that has settled these elsewhere overrides them.
    _decide = admission.decide
    _ask = admission.request_approval

    def _start_ready(self) -> None:
        ready, self._ready = self._ready, []
        host = self.host
        if host._limited and len(self.planner.jobs) > 1:
            self._rank(ready)
        for job in ready:
            if job.answered:
                continue
            if job.waited_for is not None:
                self.note_wait(job, job.waited_for)
            try:
                if (
                    job.tool.cache is None
                    or self.parent is not None
                    or self._flights.join(self, job)
                ):
                    self.attempt(job)
            except Exception as error:
                self.mishap(job, error)

    @property
    def _flights(self) -> "Flights":
        assert self.host._cache is not None
        return self.host._cache

    def _rank(self, ready: list[Job]) -> None:
        """Working out chains costs a few microseconds a call, so it waits until it can matter."""
        jobs = self.planner.jobs
        if not self._ranked and self._closed and self.host._may_queue(ready, len(jobs)):
            self._ranked = True
            if len(ready) < len(jobs) or len({job.name for job in ready}) > 1:  # else all tie
                rank_by_chain(sorted(jobs, key=attrgetter("order")))
        if self._ranked:
            for job in ready:
                if isinstance(job.parent, Job):
                    job.priority = job.parent.priority
            ready.sort(key=attrgetter("priority"), reverse=True)

    def attempt(self, job: Job) -> None:
        Attempt().request(self, job)

    def attempted(self, job: Job, error: Error | None, retry_in: float | None) -> None:
        """The job has no attempt left that waits or runs."""
        if retry_in is not None and self.aborted is None:
            assert error is not None
            job.since = self.now() - self.began
            self.timers.at(self.now() + retry_in, partial(self._retry, job, error))
            self._log(logging.INFO, "retry", job, error)
            if self.trace is not None:
                self.trace.retry(job, error, retry_in)
            return
        job.result = result = job.outcome or self.result_of(job, job.unknown or error)
        if job.threads:
            self.timers.at(self.now() + PATIENCE, partial(self._give_up, job))
            self.scheduler.answer(job, result.error, still_running=True)
        else:
            self.scheduler.answer(job, result.error)
        self.pump()

    def _retry(self, job: Job, error: Error) -> None:
        if not job.answered:
            self.note_wait(job, "backoff")
            if job.threads:  # no attempt starts while an earlier one still runs
                self.attempted(job, error, None)
            else:
                self.attempt(job)

    def thread_ended(self, job: Job) -> None:
        job.threads -= 1
        if job.answered and not job.threads and self.results is None:
            self.scheduler.release(job)
            self.pump()

    def _give_up(self, job: Job) -> None:
        self.scheduler.give_up(job)
        self.pump()

    def note_wait(self, job: Job, cause: str | None) -> None:
        now = self.now() - self.began
        if cause is not None:
            job.note_wait(cause, now - job.since)
        job.since, job.waited_for = now, None

    def result_of(
        self,
        job: Job,
        error: Error | None,
        value: Any = None,
        json: str = "null",
        media: tuple[Media, ...] = (),
    ) -> Result:
        ended = self.now() - self.began
        started = ended if job.started is None else job.started - self.began
        ran = job.attempts or error is None or job.items
        untrusted = untrusted_in(job) if ran and job.tool.untrusted else job.taint
        return Result(
            job.call.id,
            job.name,
            job.position,
            value,
            json,
            error,
            job.attempts,
            started,
            ended,
            time.time(),
            untrusted,
            media,
            None,
            job.waited,
        )

    def on_start(self, job: Job) -> None:
        if self.emit is not None:
            self.emit(Event("started", job.position, job.call.id, job.name, job.item))

    def _settled(self, job: Job) -> None:
        if job.result is None:
            if job.waited_for is not None:
                self.note_wait(job, job.waited_for)
            job.result = self.result_of(job, job.error) if job.items is None else self._gather(job)
        if job.flight is not None:
            self._flights.land(self, job)
        if job.error is not None and job.attempts:
            self._log(logging.WARNING, "call_failed", job, job.error)
        if (job.error is not None or job.writes or self.keyed) and not job.recorded:
            self.ledger.settled(job)
        if self.observed:
            if self.trace is not None:
                self.trace.end(job)
            if self.emit is not None:
                event = Event("finished", job.position, job.call.id, job.name, job.item, job.result)
                self.emit(event)

    def _gather(self, job: Job) -> Result:
        """The result of an `[each]` call, from those of its items."""
        items = tuple(item.result for item in _leaves(job) if item.result is not None)
        job.attempts = sum(item.attempts for item in items)
        result = self.result_of(job, job.error)
        if job.error is None:
            result.value = [item.value for item in items]
            result.json = f"[{','.join(item.json for item in items)}]"
        result.items = items
        result.media = tuple(one for item in items for one in item.media)
        result.started = min((item.started for item in items), default=result.started)
        return result

    def _log(self, level: int, event: str, job: Job, error: Error, **facts: str) -> None:
        if log := logger("toolweave", level):
            log.log(
                level,
                event,
                tool=job.name,
                batch=self.id,
                position=job.position,
                attempt=job.attempts,
                error=error.code,
                **facts,
                **(self.trace.ids(job) if self.trace else {}),
            )

    def _finish(self) -> None:
        if self.results is not None:
            return
        ledger = self._ledger
        if ledger is not None and (ledger.unsaved or self.pending) and not self._saving:
            self._saving = True
            self.chore(self._save)
            return
        if "timers" in self.__dict__:
            self.timers.close()
        results: Any = [job.result for job in self.planner.jobs]
        self.results = Results(results, self.id)
        if self.pending:
            order = attrgetter("position")
            self.results.pending = tuple(sorted(self.pending, key=order))
        if ledger is not None:
            self.results.attachment = ledger.attachment
        if self.trace is not None:
            self.results.trace_id = self.trace.id
            self.trace.finish(self.results)
        self.done.set()
        for observer in self.host.observers:
            with suppress(Exception):  # watching a batch must not harm it
                observer(self)
        if self.emit is not None:
            self.emit(self.results)

    async def _save(self) -> None:
        paused_until = max((request.expires or 0 for request in self.pending or ()), default=None)
        if not await self.ledger.close(self.planner.jobs, paused_until) and self.pending:
            self.pending = None
            for job in self.planner.jobs:
                for one in (job, *(job.items or ())):
                    if one.provisional and isinstance(one, Job) and one.result:
                        one.result.error = _UNPAUSABLE


def _leaves(job: Job) -> Sequence[Job]:
    items: Any = job.items
    return [job] if items is None else items
