"""One run of a batch from start to results, wherever its calls execute.

This is the part that does not look at calls: the batch's id, deadline, span, background tasks,
cancellation and results. `Run` adds the rest for calls that execute in this process.
"""

import os
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextvars import ContextVar, copy_context
from functools import partial
from typing import Any

from .._base.calls import Call, Error, Result
from .._base.context import Context
from .._base.options import RunOptions
from .._base.requests import Decisions, Request
from .._base.results import Results
from .._journal.ids import keyed_id
from .._loop.backend import current_runtime
from .._loop.timers import Timers
from .._planning.records import BatchInfo
from .._scheduling.bucket import NEVER
from .._telemetry.observer import Observer
from .._telemetry.observing import observe
from .._telemetry.providers import providers
from .._telemetry.summary import Summary
from .background import Background, BackgroundTask
from .engine import Engine

Lineage = tuple[Callable[[], Any], ...]
"""The attempts inside whose tools some code runs, nearest first.

The references are weak, or a chain of batches that each start the next would all stay in memory.
"""

LINEAGE: ContextVar[Lineage] = ContextVar("toolweave_lineage", default=())

CANCELLED = Error("cancelled", "The batch was cancelled.", True)
WITHDRAWN = Error("cancelled", "The application cancelled this call.", False, "Do not repeat it.")


class Lifetime:
    """The base of a run. What few batches change or read has its default on the class.

    Args:
        engine: The orchestrator's settings and state.
        options: As given to `run`.
        batch_id: For a batch that is resumed. Otherwise the id comes from the key, or is random.

    Attributes:
        began: When it started, on the loop's clock.
        deadline: When it runs out of time, on that clock.
        context: The context variables that its tasks and the application's hooks see.
        lineage: The attempts inside whose tools it was started.
        span_name: What its span is called.
        part_of: If another process leads the batch, the W3C headers of its span there.
        emit: Takes each `Event`, and at the end the `Results`.
        closed: All its calls have been added.
        aborted: What the calls that had not finished were told.
        failure: What is to be raised to the application once the batch has ended.
        attachment: What was stored with it, if it has been resumed.
    """

    span_name = "execute_batch"
    part_of: Mapping[str, str] | None = None
    failure: BaseException | None = None
    attachment: str | None = None
    _timers: Timers | None = None

    def __init__(self, engine: Engine, options: RunOptions, batch_id: str | None = None) -> None:
        self.engine = engine
        self.options = options
        self.loop = loop = current_runtime()
        self.now = loop.now
        self.began = self.now()
        self.done = loop.signal()
        self.context = copy_context()
        self.lineage = LINEAGE.get()
        self.deadline = NEVER
        self.closed = False
        self.emit: Callable[[Any], None] | None = None
        self.observer: Observer | None = None
        self.aborted: Error | None = None
        self.results: Results | None = None
        self.background: Background | None = None
        caller = options.get("caller")
        if batch_id is None:
            key = options.get("key")
            batch_id = os.urandom(16).hex() if key is None else keyed_id(key, caller)
        self.info = BatchInfo(batch_id, engine.config, caller, options.get("deps"))
        if self.lineage or "parent" in options:
            self.lineage = _still_running(self.lineage, options.get("parent"))

    @property
    def timers(self) -> Timers:
        """All of the batch's deadlines."""
        if self._timers is None:
            self._timers = Timers(self.loop)
        return self._timers

    def begin(self) -> None:
        """Start the batch's span and its deadline. Calls may be added from now on."""
        engine = self.engine
        if (found := providers(engine.tracer_provider, engine.meter_provider)) is not None:
            self.observer = observe(self.info, *found, self.context, self.span_name, self.part_of)
            self.info.trace_id = self.observer.trace_id
        if (seconds := self.options.get("timeout")) is not None:
            late = Error("timeout", f"The batch did not finish within {seconds:g} s.", True)
            self.deadline = self.began + seconds
            if seconds > 0:
                self.timers.at(self.deadline, partial(self.abort, late))
            else:
                self.aborted = late

    def add(self, calls: Sequence[Call]) -> None:
        """Take the next calls of a stream. Reads may start, and writes wait for `close`."""
        raise NotImplementedError

    def close(self, calls: Sequence[Call] = (), cut: Error | None = None) -> None:
        """Take the last calls, which may be all. With `cut`, the model's turn ended badly."""
        raise NotImplementedError

    async def claim_key(self, calls: Sequence[Call]) -> None:
        """For a batch with a key, before any call is added: take up what is stored under it."""
        raise NotImplementedError

    async def reopen(self, decisions: Decisions) -> None:
        """In place of `begin`: store decisions on a paused batch, and add its calls again."""
        raise NotImplementedError

    def abort(self, reason: Error) -> None:
        """Answer every call that has not started with `reason`, and stop those that have."""
        raise NotImplementedError

    def cancel_call(self, position: int) -> None:
        """The same, for one call."""
        raise NotImplementedError

    def pump(self) -> None:
        """Do all that has become possible, and end the batch if nothing is left."""
        raise NotImplementedError

    def fail(self, failure: BaseException | None) -> None:
        """Cancel the batch, and raise `failure` to the application once it has ended."""
        self.failure = self.failure or failure
        self.abort(CANCELLED)

    def in_background(
        self, work: Callable[[], Awaitable[None]], then: Callable[[], None] | None = None
    ) -> BackgroundTask:
        """Run `work` in a task that `abort` cancels, and `then` however it ends."""
        if self.background is None:
            self.background = Background(self.loop, self.context, self.fail, self.pump)
        return self.background.start(work, then)

    def conclude(self, results: list[Result], pending: Sequence[Request], paused: int) -> None:
        """End the batch. `paused` of its results stand only until it is resumed."""
        if self._timers is not None:
            self._timers.close()
        info = self.info
        self.results = Results(results, info.id, tuple(pending), info.trace_id, self.attachment)
        if self.observer is not None:
            failed = sum([result.error is not None for result in results]) - paused
            error = None if self.aborted is None else self.aborted.code
            if self.failure is not None:
                error = type(self.failure).__name__
            seconds = self.now() - self.began
            self.observer.finished(Summary(len(results), failed, len(pending), seconds, error))
        self.done.set()
        if self.emit is not None:
            self.emit(self.results)
        # Each refers back to the batch, whose values would stay until a garbage collection.
        self.emit = self.background = None

    async def outcome(self) -> Results:
        """Wait for the batch. If the waiting task is cancelled, the batch ends before it does."""
        try:
            await self.done.wait()
        except GeneratorExit:
            raise
        except BaseException:
            await self.stop()
            raise
        if self.failure is not None:
            raise self.failure
        assert self.results is not None
        return self.results

    async def stop(self) -> None:
        """Cancel the batch, and wait until it has ended, however often the waiter is cancelled."""
        self.abort(CANCELLED)
        await self.loop.outlast(self.done)


def _still_running(lineage: Lineage, parent: Any) -> Lineage:
    if parent is not None:
        if not isinstance(parent, Context):
            raise TypeError("parent= takes the Context of the tool that starts the batch")
        given: Any = parent._attempt
        lineage = given or ()
    return tuple(one for one in lineage if (attempt := one()) and not attempt.released)
