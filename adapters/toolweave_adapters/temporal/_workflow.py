"""A batch as a workflow: one run for each `run` or `resume`, and durable waits between them.

Clients write by signal and read by query, which unlike updates add nothing to the history however
long they watch. They learn when to ask by following that history.
"""

import asyncio
import json
from collections import defaultdict, deque
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace

from temporalio import workflow
from temporalio.common import RawValue
from temporalio.exceptions import ApplicationError

from toolweave import Decision, Error
from toolweave.lowlevel import CANCELLED, EXPIRED, News

from . import _format1
from ._budget import MAX_PAYLOAD, MAX_SECONDS, HistoryBudget
from ._codec import fitting, pack, unpack
from ._driver import Driver
from ._messages import (
    VERSION,
    WORKFLOW,
    Admission,
    BatchInput,
    Page,
    ProgressReport,
    RunInput,
    Stop,
    Waiting,
)
from ._run_state import RunState
from ._state import DurableBatch

_READING_TIME = 60.0


# The sandbox would import pydantic and the core anew for every batch. The tests replay histories
# from other processes instead. A message that cannot be read fails the batch, and does not hang it.
@workflow.defn(name=WORKFLOW, sandboxed=False, failure_exception_types=[ValueError])
class BatchWorkflow:
    """What the workers run. Give it to Temporal's `Replayer` to check a history."""

    @workflow.init
    def __init__(self, packed: RawValue) -> None:
        if (version := json.loads(packed.payload.data)["version"]) > VERSION:
            message = f"the batch is in format {version}, and this worker reads up to {VERSION}"
            raise ApplicationError(message, non_retryable=True)
        given = unpack(BatchInput, packed)
        self._batch = DurableBatch(given, HistoryBudget(given.max_value_size))
        self._batch.budget.receive(len(packed.payload.data))
        self._queued = deque([given.run])
        self._early_stops: defaultdict[str, list[Stop]] = defaultdict(list)
        self._drivers: dict[str, Driver] = {}
        self._latest: Driver | None = None
        self._waits = 0
        self._cancelled = False
        self._closed = False

    @workflow.run
    async def run(self, packed: RawValue) -> RawValue:
        """Returns the first page of the last run's news."""
        serving = asyncio.create_task(self._serve())
        while not serving.done():
            try:
                await asyncio.shield(serving)
            except asyncio.CancelledError:  # by an operator. Every call still gets its answer
                self._cancelled = True
                if self._latest is not None:
                    self._latest.abort(CANCELLED)
        return pack(self._page(serving.result()))

    async def _serve(self) -> str:
        """Returns the id of the last run."""
        while True:
            run = self._queued.popleft()
            if not await self._rest(await self._drive(run)):
                break
        self._closed = True
        if self._page(run.id).more:
            # A query replays a closed workflow's whole history, and there is one for each page.
            await self._idle("finished", _READING_TIME, lambda: False)
        return run.id

    async def _drive(self, run: RunInput) -> RunState:
        self._take_decisions(run.decisions)
        self._latest = self._drivers[run.id] = driver = Driver(self._batch, run)
        if self._cancelled:
            driver.abort(CANCELLED)
        for stop in self._early_stops.pop(run.id, ()):
            driver.stop(stop)
        if run.timeout is None:
            await driver.run()
            return driver.state
        late = Error("timeout", f"The batch did not finish within {run.timeout:g} s.", True)
        left = min(run.timeout, MAX_SECONDS)
        if len(self._drivers) == 1:  # the wait for a worker counts
            left -= (workflow.now() - workflow.info().workflow_start_time).total_seconds()
        if left <= 0:
            driver.abort(late)
        timer = asyncio.get_running_loop().call_later(max(left, 1e-3), driver.abort, late)
        await driver.run()
        timer.cancel()
        return driver.state

    def _take_decisions(self, decisions: list[tuple[str, Decision]]) -> None:
        batch = self._batch
        for call in batch.asked.values():
            if call.decision is None and workflow.time() > (call.expires or 0):
                call.decision = EXPIRED
        if batch.input.version == 1:
            decisions = _format1.by_item(decisions, batch.asked)
        # More items may have asked since `admit` let these through. They then stay pending.
        with suppress(ValueError):
            for place, decision in batch.standing(decisions, workflow.time()).items():
                batch.asked[place].decision = decision

    async def _rest(self, latest: RunState) -> bool:
        """Wait for a reason to run again. Returns False if there will be none."""
        batch = self._batch
        assert batch.plan is not None
        # What was cut short can be finished by whoever has its key, or the id of its pause.
        findable = batch.input.run.fingerprint is not None or bool(batch.asked)
        if self._cancelled or not (latest.paused or (latest.left_open and findable)):
            return False
        expires = min(
            (call.expires for call in latest.paused if call.expires),
            default=workflow.time() + batch.plan.approval_ttl,
        )
        state = "needs approval" if latest.paused else "cut short"
        await self._idle(state, expires - workflow.time(), lambda: bool(self._queued))
        if not self._queued:
            if latest.aborted or not latest.paused:
                return False
            for call in latest.paused:
                if not self._cancelled and (call.expires or 0) <= expires:
                    call.decision = EXPIRED
            name = f"after {len(self._drivers)}"
            self._queued.append(replace(latest.input, id=name, timeout=None, watched=False))
        return True

    async def _idle(self, state: str, seconds: float, woken: Callable[[], bool]) -> None:
        # Besides showing in Temporal's lists, this is the event that clients wait for.
        workflow.upsert_memo({"last wait": state})
        self._waits += 1
        self._batch.budget.spend(0)
        if not woken():
            with suppress(TimeoutError):
                await workflow.wait_condition(
                    lambda: woken() or self._cancelled, timeout=max(seconds, 1e-3)
                )
            self._batch.budget.new_task()

    def _mismatch(self, run: RunInput) -> Admission | None:
        """The refusal of a run that is another caller's, or has other calls under the same key."""
        given = self._batch.input
        ours, theirs = (one.caller and one.caller.identity for one in (given.run, run))
        if ours != theirs:
            return Admission(("caller", f"batch '{given.batch}' belongs to another caller"))
        if run.fingerprint not in (None, given.run.fingerprint):
            message = "this key was already used for a batch with different calls"
            return Admission(("value", message))
        return None

    def _page(self, run_id: str, seen: Collection[str] = ()) -> Page:
        # A run that came as the batch was closing has no driver of its own.
        driver = self._drivers.get(run_id, self._latest if self._closed else None)
        if driver is None:
            return Page(run_id, [], False, False)
        unseen = [news for news in driver.state.news if news.name not in seen]
        fitted = fitting(unseen, MAX_PAYLOAD)
        more = len(fitted) < len(unseen)
        return Page(run_id, fitted, more, driver.state.ended and not more)

    @workflow.query
    def admit(self, packed: RawValue) -> RawValue:
        """What would become of this run, if it were sent."""
        run, given = unpack(RunInput, packed), self._batch.input
        if (refusal := self._mismatch(run)) is not None:
            return pack(refusal)
        try:
            decided = self._batch.standing(run.decisions, workflow.time())
        except ValueError as error:
            return pack(Admission(("value", str(error))))
        admission = Admission(waits=self._waits)
        if run.fingerprint is None:
            admission.calls = [call[:2] for call in given.calls]
            admission.attachment = given.attachment
        if self._latest is not None and (latest := self._latest.state).ended:
            has_work = decided or latest.left_open or self._queued
            if self._closed or not has_work:
                admission.answered_by = latest.input.id
        return pack(admission)

    @workflow.query
    def read(self, run_id: str, seen: str) -> RawValue:
        """A page of the run's news, without those named in `seen`."""
        # Not an offset: a worker that replays for a query may run ahead of the workflow's next
        # task, which can then find more calls finished, and announce them in another order.
        return pack(self._page(run_id, set(seen.split())))

    @workflow.query
    def pending(self, seen: str) -> RawValue:
        """A page of the requests that can still be decided, without those named in `seen`."""
        batch, skipped = self._batch, set(seen.split())
        waiting = []
        for call in batch.asked.values() if not self._closed else ():
            position = call.planned.position
            news = News(position, call.item, 0.0, pending=batch.pending(call))
            if call.decision is None and call.outcome is None and news.name not in skipped:
                call_id, name, _ = batch.input.calls[position - 1]
                waiting.append((call_id, name, news))
        fitted = fitting(waiting, MAX_PAYLOAD)
        return pack(Waiting(batch.input.run.caller, fitted, len(fitted) < len(waiting)))

    @workflow.signal(name="visit")  # as format 1 named it
    def run_again(self, packed: RawValue) -> None:
        """Queue a `resume`, or a repeat by key."""
        run = unpack(RunInput, packed)
        self._batch.budget.receive(len(packed.payload.data))
        if self._mismatch(run) is None:
            self._queued.append(run)

    @workflow.signal
    def stop(self, packed: RawValue) -> None:
        """End a run early, or one of its calls."""
        stop = unpack(Stop, packed)
        if stop.run in self._drivers:
            self._drivers[stop.run].stop(stop)
        else:
            self._early_stops[stop.run].append(stop)

    @workflow.signal
    def progress(self, packed: RawValue) -> None:
        """A call's worker reports what the tool gave to `Context.progress`."""
        self._batch.budget.receive_report(len(packed.payload.data))
        if self._latest is not None:
            self._latest.state.progressed(unpack(ProgressReport, packed))
