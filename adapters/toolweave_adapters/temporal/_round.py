"""Drives the scheduler inside a workflow, until every call has an answer, if only for now.

Rules:

1. This code is replayed. It touches no tool, hook, disk or real clock: it asks a local activity.
2. One task does everything, one local activity at a time, and it looks at finished calls only when
   it has nothing else to do. So the order of its commands follows from the history alone.
3. A round after a pause starts a new scheduler, and gives it the answers that stand.
"""

import asyncio
from collections import deque
from dataclasses import replace
from datetime import timedelta
from typing import Any

from temporalio import workflow
from temporalio.common import RawValue, RetryPolicy
from temporalio.exceptions import ActivityError, CancelledError

from toolweave._base.calls import Decision, Error
from toolweave._base.errors import outcome_unknown
from toolweave._permissions.policy import PAUSED, denial
from toolweave._scheduling.scheduler import (
    ASK,
    ASKING,
    BIND,
    REKEY,
    SETTLE,
    START,
    Command,
    Scheduler,
)

from ._messages import (
    Entry,
    Outcome,
    Pending,
    Plan,
    Verdict,
    Visit,
    pack,
    place_of,
    size_of,
    unpack,
)
from ._records import EXPIRED, Record, Records
from ._room import FULL, MAX_PAYLOAD, MAX_SECONDS, OVERSIZE
from ._step import DurableStep

_MAX_LOSSES = 4
_ONCE = RetryPolicy(maximum_attempts=1)
_LOCALLY = RetryPolicy(timedelta(seconds=0.1), maximum_attempts=3)
_UNCHECKED = Error("tool_error", "Not run: a worker could not check it.", True, "Try again later.")
_LOST = Error("tool_error", "Its worker was lost while it ran.", True, "Try again later.")


class Round:
    """Attributes:
    log: What the visitor reads.
    paused: The calls that wait for a decision.
    aborted: What the calls that had not finished were told.
    left_open: Some call did not run for a reason that may pass.
    """

    def __init__(self, records: Records, visit: Visit) -> None:
        self.visit = visit
        self.log: list[Entry] = []
        self.paused: list[Record] = []
        self.aborted: Error | None = None
        self.left_open = False
        self.ended = False
        self._records = records
        self._room = records.room
        self._began = workflow.time()
        self._scheduler = Scheduler(rekeys=True)
        self._steps: list[DurableStep] = []
        self._ready: deque[DurableStep] = deque()
        self._running: dict[DurableStep, asyncio.Task[RawValue]] = {}
        self._checking: asyncio.Task[RawValue] | None = None
        self._stopped = False

    def abort(self, reason: Error) -> None:
        if self.aborted is None and not self.ended:
            self.aborted, self.left_open = reason, True
            if self._checking is not None:
                self._checking.cancel()

    async def run(self) -> None:
        records, scheduler = self._records, self._scheduler
        if records.plan is None:
            records.take_plan(await self._plan())
        scheduler.close(records.order.cut)
        steps = {position: self._step(record) for position, record in records.calls.items()}
        for step in steps.values():
            positions = sorted(set(step.record.planned.targets.values()))
            step.sources = [steps[position] for position in positions]
            scheduler.add(step)
            if not positions:
                scheduler.commands.append((BIND, step))
        while scheduler.unanswered or scheduler.commands:
            if scheduler.commands:
                await self._carry_out()
            elif self.aborted is not None and not self._stopped:
                self._stop(self.aborted)
            else:
                await self._launch()
                if not scheduler.commands:
                    await self._collect()
        await self._report()
        self.ended = True

    def _step(self, record: Record) -> DurableStep:
        name = self._records.order.calls[record.planned.position - 1][1]
        self._steps.append(DurableStep(record, name))
        return self._steps[-1]

    async def _plan(self) -> Plan:
        order = replace(self._records.order, visit=self.visit, prompt=None, attachment=None)
        # Nothing can be answered without a plan, so this is the one step that is not cut short.
        packed = await _start_locally("toolweave.plan", order)
        self._room.spend(len(packed.payload.data))
        return unpack(Plan, packed)

    async def _carry_out(self) -> None:
        """Carry out the scheduler's commands, with one local activity for all that need one."""
        commands: Any = self._scheduler.commands
        later: list[tuple[Command, DurableStep]] = []
        while commands:
            command, step = commands.popleft()
            if command is SETTLE:
                self._settled(step)
            elif command is START:
                step.note_wait(step.waited_for)
                self._ready.append(step)
            elif command is ASK:
                self._ask(step)
            else:
                later.append((command, step))
        binds, narrows = self._questions(later)
        await self._check(binds, narrows)
        # Every claim is put right before any step moves on, as a key may have changed altogether.
        moved = any(step.claims != step.record.claims for step in narrows)
        for step in (*binds, *narrows):
            self._scheduler.narrow(step, step.record.claims)
        for command, step in later:
            if command is REKEY and moved:  # `covered` stops at a write, which may have moved
                commands.append((REKEY, step))
            elif command is REKEY:
                self._scheduler.release(step)
            elif command is BIND and not step.answered:
                self._bind(step)

    def _questions(
        self, later: list[tuple[Command, DurableStep]]
    ) -> tuple[list[DurableStep], list[DurableStep]]:
        """The steps that need a verdict, and those that need only their claims."""
        binds: dict[DurableStep, None] = {}
        narrows: dict[DurableStep, None] = {}
        for command, step in dict.fromkeys(later):
            record = step.record
            if command is REKEY:
                covered: Any = self._scheduler.covered(step) if step.may_link else ()
                narrows |= {one: None for one in covered if one.may_move}
            elif step.answered or record.verdict or record.outcome or record.planned.refusal:
                continue
            elif command is BIND and not any(source.error for source in step.sources):
                binds[step] = None
            elif record.planned.narrows:
                arrived = sum(one.answered and not one.error for one in step.sources)
                if arrived > record.arrived:
                    record.arrived, narrows[step] = arrived, None
        return list(binds), [step for step in narrows if step not in binds]

    async def _check(self, binds: list[DurableStep], narrows: list[DurableStep]) -> None:
        records, steps, done = self._records, [*binds, *narrows], 0
        while done < len(steps) and self.aborted is None:
            if not self._room.admits_check(len(self._running)):
                if not self._running:
                    return
                await self._collect()
                continue
            await self._make_way(MAX_PAYLOAD)
            subjects = [records.subject(step.record, self.visit) for step in steps[done:]]
            work = records.work(subjects, self.visit, values=True)
            work.binds = max(0, len(binds) - done)
            self._checking = _start_locally("toolweave.check", work)
            try:
                packed = await self._checking
            except (ActivityError, asyncio.CancelledError):
                return
            finally:
                self._checking = None
            self._room.spend(len(packed.payload.data))
            for verdict in unpack(list[Verdict], packed):  # as many as fit in a payload
                if done < len(binds):
                    records.take_verdict(steps[done].record, verdict, self.visit)
                elif verdict.claims is not None:
                    steps[done].record.claims = verdict.claims
                done += 1

    def _bind(self, step: DurableStep) -> None:
        scheduler, record, verdict = self._scheduler, step.record, step.record.verdict
        if step.sources:
            step.note_wait("data")
        if record.outcome is not None:
            scheduler.answer(step, record.outcome.error)
        elif scheduler.skip_if_starved(step):
            pass
        elif record.items is not None:
            items = [self._step(item) for item in record.items]
            for item in items:
                item.parent = step
            scheduler.expand(step, items)
            for item in items:
                self._bind(item)
        elif error := record.planned.refusal or (verdict and verdict.error):
            scheduler.answer(step, error)
        elif verdict is not None:
            step.needs_approval = bool(verdict.reason)
            scheduler.bound(step)
        elif self.aborted is None:
            scheduler.answer(step, _UNCHECKED if self._room.admits_check(0) else FULL)

    def _ask(self, step: DurableStep) -> None:
        records, record = self._records, step.record
        assert records.plan is not None
        if step.answered:
            return
        step.note_wait(step.waited_for)
        if record.decision is not None:
            self._decided(step, record.decision)
        elif records.plan.asks:
            self._ready.append(step)
        else:
            record.expires = record.expires or workflow.time() + records.plan.approval_ttl
            records.asked[place_of(step.position, step.item)] = record
            self.paused.append(record)
            self._scheduler.pause(step, PAUSED)

    def _decided(self, step: DurableStep, decision: Decision) -> None:
        step.record.decision = decision
        if error := denial(decision):
            self._scheduler.answer(step, error)
        else:
            self._scheduler.approve(step)

    async def _launch(self) -> None:
        """Start the activities that are ready, as far as there is room for their results."""
        records = self._records
        while self._ready and self.aborted is None:
            step = self._ready[0]
            subject = records.subject(step.record, self.visit)
            subject.waited = step.waited
            work = records.work([subject], self.visit, prompt=step.writes)
            work.followed = self._scheduler.unanswered > len(self._running) + len(self._ready)
            packed = pack(work)
            size = len(packed.payload.data) - size_of(step.waited)  # a replay's times may differ
            if size <= MAX_PAYLOAD and self._room.admits(size, len(self._running)):
                if not self._room.task_admits(size):
                    await self._make_way(size)
                    continue
                self._room.spend(size)
                self._running[step] = self._start(step, packed)
            elif size <= MAX_PAYLOAD and self._running:
                return
            else:
                self._scheduler.answer(step, OVERSIZE if size > MAX_PAYLOAD else FULL)
            self._ready.popleft()

    def _start(self, step: DurableStep, work: RawValue) -> asyncio.Task[RawValue]:
        assert self._records.plan is not None
        asking = step.state is ASKING
        if not asking and not step.losses:
            self.log.append(Entry(step.position, step.item, workflow.time() - self._began))
        return workflow.start_activity(
            "toolweave.ask" if asking else "toolweave.call",
            work,
            result_type=RawValue,
            summary=f"{place_of(step.position, step.item)} {step.name}"[:100],
            # The tool's own timeout is kept by the worker. Silence is what tells of a lost one.
            start_to_close_timeout=timedelta(seconds=MAX_SECONDS),
            heartbeat_timeout=timedelta(seconds=self._records.order.worker_timeout),
            retry_policy=_ONCE,
            cancellation_type=workflow.ActivityCancellationType.WAIT_CANCELLATION_COMPLETED,
        )

    async def _make_way(self, size: int) -> None:
        """End the workflow task, if this much more would make its message too large."""
        if not self._room.task_admits(size):
            await workflow.sleep(0.001)
            self._room.new_task()

    async def _collect(self) -> None:
        def news() -> bool:
            stopping = self.aborted is not None and not self._stopped
            return stopping or any(activity.done() for activity in self._running.values())

        await workflow.wait_condition(lambda: True)  # lets all that has happened show
        if not news():
            await workflow.wait_condition(news)
            self._room.new_task()
        for step, activity in list(self._running.items()):
            if not activity.done():
                continue
            del self._running[step]
            try:
                packed = activity.result()
            except ActivityError as error:
                self._lost(step, began=not isinstance(error.cause, CancelledError))
                continue
            self._room.receive(len(packed.payload.data))
            if step.state is not ASKING:
                self._ran(step, unpack(Outcome, packed))
            elif self.aborted is None:
                step.note_wait("approval")
                self._decided(step, unpack(Decision, packed))
            else:
                self._scheduler.answer(step, self.aborted)

    def _ran(self, step: DurableStep, outcome: Outcome) -> None:
        record, error = step.record, outcome.error
        step.attempts = record.attempts = outcome.attempts
        if error is not None and error.code == "outcome_unknown":
            record.unknown = error
        if outcome.interrupted and self.aborted is None:
            self._again(step)
            return
        if error is not None:
            cut_short = self.aborted if error.code == "cancelled" else None
            outcome.error = record.unknown or cut_short or error
        step.outcome, record.reported = outcome, outcome.error
        if error is None or (outcome.attempts and not record.planned.idempotent):
            record.outcome = outcome
        self._scheduler.answer(step, outcome.error, still_running=outcome.still_running)
        if outcome.still_running:
            self._scheduler.give_up(step)

    def _lost(self, step: DurableStep, *, began: bool) -> None:
        """Its activity gave no answer: its worker died, or it was cancelled in the queue."""
        record, asking = step.record, step.state is ASKING
        if began and not asking:
            record.attempts += 1
            if step.writes:
                record.unknown = outcome_unknown(_LOST.message, record.planned.idempotent)
                if not record.planned.idempotent:
                    record.outcome = self._outcome(step, record.unknown)
        if record.outcome is None and self.aborted is None:
            self._again(step)
        else:
            self._scheduler.answer(step, record.unknown or self.aborted)

    def _again(self, step: DurableStep) -> None:
        step.losses += 1
        if step.losses <= _MAX_LOSSES:
            self._ready.append(step)
        elif step.state is ASKING:
            self._decided(step, replace(EXPIRED, message="Approval could not be obtained."))
        else:
            self._scheduler.answer(step, step.record.unknown or _LOST)

    def _stop(self, reason: Error) -> None:
        self._stopped = True
        self._ready.clear()
        # Last first, so that no call is skipped for another's having been cancelled.
        for step in sorted(self._steps, key=lambda step: step.order, reverse=True):
            if step in self._running:
                self._running[step].cancel()
            elif not step.answered and step.items is None:
                self._scheduler.answer(step, step.record.unknown or reason)

    def _outcome(self, step: DurableStep, error: Error | None) -> Outcome:
        record = step.record
        ran = record.attempts or step.items
        return Outcome(
            error,
            attempts=record.attempts,
            timestamp=workflow.time(),
            untrusted=record.planned.untrusted if ran else self._taint(record),
            waited=step.waited,
        )

    def _taint(self, record: Record) -> list[str]:
        sources = (self._records.calls[position] for position in record.planned.targets.values())
        return list({name: None for source in sources for name in source.planned.untrusted})

    def _settled(self, step: DurableStep) -> None:
        record, error = step.record, step.error
        step.note_wait(step.waited_for)
        outcome = record.outcome or step.outcome or self._outcome(step, error)
        entry = Entry(step.position, step.item, workflow.time() - self._began, outcome)
        entry.provisional = step.provisional
        if step.items is not None:
            entry.items = len(step.items)
        elif error is PAUSED:
            assert record.verdict is not None and record.expires is not None
            reason, shown = record.verdict.reason, record.verdict.shown
            entry.pending = Pending(
                reason, shown, not step.writes, outcome.untrusted, record.expires
            )
            entry.pending.hidden = record.verdict.hidden
        elif error is not None and error.retryable and not outcome.attempts:
            self.left_open = True  # such as while Redis was away
        elif step.cause is None and self.aborted is None:
            # Skips are worked out anew in each round, and what was cut short may yet run.
            record.outcome = outcome
        self.log.append(entry)

    async def _report(self) -> None:
        """Have a worker audit and trace the calls whose activities did not."""
        subjects = []
        for step in self._steps:
            record = step.record
            if step.items is None and step.error not in (None, record.reported):
                record.reported = step.error
                subject = self._records.subject(record, self.visit)
                subject.error, subject.provisional = step.error, step.provisional
                subject.waited = step.waited
                subjects.append(subject)
        if subjects:
            work = self._records.work(subjects, self.visit, prompt=True)
            self._room.spend(0)
            try:
                await _start_locally("toolweave.report", work)
            except ActivityError:
                workflow.logger.exception("Calls that did not run could not be audited.")


def _start_locally(name: str, message: object) -> asyncio.Task[RawValue]:
    return workflow.start_local_activity(
        name,
        pack(message),
        result_type=RawValue,
        start_to_close_timeout=timedelta(seconds=60),
        retry_policy=_LOCALLY,
    )
