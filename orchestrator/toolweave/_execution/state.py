"""The state of a batch that executes in this process, and the small steps that change it.

Admission, attempts and the cache all work on this. `Run` adds the loop that drives them.
"""

import logging
import math
import time
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from .._base.calls import Error, Event, Media, Result
from .._base.log import logger
from .._base.options import RunOptions
from .._base.requests import Request
from .._journal.writer import JournalWriter
from .._loop.backend import Scope
from .._loop.signals import raised_by_signal
from .._planning.planner import Planner
from .._scheduling.scheduler import Scheduler
from .._scheduling.step import Step
from .cache import Flight
from .call_state import CallState
from .engine import Engine
from .lifetime import Lifetime

T = TypeVar("T")

JOURNAL_GRACE = 0.25
"""Seconds in all that a batch which is cancelled or out of time still waits for the journal."""
_LEAST_GRACE = 0.02
"""Seconds for each wait once those are spent, so that a journal can at least begin the work."""


class RunState(Lifetime):
    """One run of a batch in this process.

    Attributes:
        calls: By position.
        states: The same and the items of `[each]` calls, by their steps.
        policy: The orchestrator's, unless a driver has given its own.
        approve: Likewise.
        needs_only_keys: Nothing but its keys and its tool's limits can hold an async call back.
        keyed: Results are stored as they come, for a later run to take up.
        pending: The requests of the calls that are paused.
        driver: The name of a driver that names the calls, and resumes the batch itself.
        is_open: Its calls are submitted one by one, and each result is handed over as it comes.
        own_flights: What it has in the cache that no other batch can use.
        withdrawn: The positions of the calls that the application has cancelled.
        nested_decisions: Answers that `resume` was given for batches inside tools, by their ids.
    """

    pending: list[Request] | None = None
    driver: str | None = None
    nested_decisions: dict[str, dict[Any, Any]] | None = None
    own_flights: list[Flight] | None = None
    hurried = is_open = False
    _writer: JournalWriter | None = None
    _grace = JOURNAL_GRACE
    _journal_waits: dict[Scope, float] | None = None  # each with the time at which it is cut off

    def __init__(self, engine: Engine, options: RunOptions, batch_id: str | None = None) -> None:
        Lifetime.__init__(self, engine, options, batch_id)
        self.policy, self.approve = engine.policy, engine.approve
        if self.lineage and (parent := self.lineage[0]()):
            # A sub-agent's task may hold its parent's secrets, or be dictated by what that read.
            self.info.share_secrets(parent.run.info)
            distrusted = parent.run.planner.distrusted or bool(parent.call.job.taint)
            options.setdefault("untrusted", distrusted)
        self.planner = Planner(engine.config, options)
        self.scheduler = Scheduler(engine.config.names_files)
        self.needs_only_keys = engine.coordinator is None and not (
            self.lineage or engine.shared.concurrency
        )
        self.keyed = False
        self.withdrawn: tuple[int, ...] = ()
        self.calls: list[CallState] = []
        self.states: dict[Step, CallState] = {}

    @property
    def writer(self) -> JournalWriter:
        """The batch's dealings with the journal. A batch of successful reads has none."""
        if self._writer is None:
            self._writer = JournalWriter(self.engine.journal, self.info, self.options)
        return self._writer

    def attempt(self, call: CallState) -> None:
        """Send a new attempt at the call to the gate."""
        raise NotImplementedError

    def attempted(self, call: CallState, error: Error | None, retry_in: float | None) -> None:
        """The call has no attempt left that waits or runs."""
        raise NotImplementedError

    def superseded(self, call: CallState, batch_ids: list[str]) -> None:
        """An attempt that left these batches paused was stopped, or does not answer its call."""
        raise NotImplementedError

    def note_wait(self, call: CallState, cause: str | None) -> None:
        """The wait that the call was in has ended."""
        now = self.now() - self.began
        if cause is not None:
            call.add_wait(cause, now - call.since)
        call.since = now

    def result_of(
        self,
        call: CallState,
        error: Error | None,
        value: Any = None,
        json: str = "null",
        media: tuple[Media, ...] = (),
    ) -> Result:
        """The call's result, if it ends now."""
        job, ended = call.job, self.now() - self.began
        untrusted = job.taint
        if job.tool is not None and job.tool.untrusted:
            ran = error is None or call.attempts or call.items or call.source
            untrusted = job.untrusted if ran else untrusted
        return Result(
            job.call.id,
            job.name,
            job.position,
            value,
            json,
            error,
            call.attempts,
            ended if call.started is None else call.started - self.began,
            ended,
            time.time(),
            untrusted,
            media,
            None,
            call.waited,
            call.note,
        )

    def announce(self, kind: Any, call: CallState, *details: Any) -> None:
        """Emit an `Event` about the call, if anyone is watching."""
        if self.emit is not None:
            job = call.job
            self.emit(Event(kind, job.position, job.call.id, job.name, job.item, *details))

    def mishandled(self, call: CallState, cause: Exception) -> Error:
        """The application's code raised where nothing should. The call still gets its answer."""
        text = self.info.describe(cause)
        error = Error("tool_error", f"The call could not be handled: {text}")
        self.log(logging.ERROR, "call_mishandled", call, error, cause=text)
        if not call.step.answered and not call.live and call.items is None:
            self.scheduler.answer(call.step, error)
        if raised_by_signal(cause):
            self.fail(cause)
        return error

    def log(self, level: int, event: str, call: CallState, error: Error, **facts: str) -> None:
        """Log something about a call that went wrong."""
        if log := logger("toolweave", level):
            log.log(
                level,
                event,
                tool=call.job.name,
                batch=self.info.id,
                position=call.job.position,
                attempt=call.attempts,
                error=error.code,
                **facts,
                **(self.observer.ids(call) if self.observer else {}),
            )

    async def unless_hurried(self, work: Callable[[], Awaitable[T]]) -> T | None:
        """Wait for the journal. Gives None if the batch is told to end and the journal is slow."""
        scope = self.loop.scope()
        if self._journal_waits is None:
            self._journal_waits = {}
        self._journal_waits[scope] = self._cut_off(scope) if self.hurried else math.inf
        try:
            with scope:
                return await work()
        finally:
            self._grace = min(self._grace, self._journal_waits.pop(scope) - self.now())
        return None

    def hurry(self) -> None:
        """From now on, no wait for the journal is to take long."""
        self.hurried = True
        if waits := self._journal_waits:
            waits.update({scope: self._cut_off(scope) for scope in waits})

    def _cut_off(self, wait: Scope) -> float:
        when = self.now() + max(self._grace, _LEAST_GRACE)
        self.timers.at(when, wait.cancel)
        return when
