"""Drives the scheduler inside a workflow, until every call has an answer, if only for now.

Rules:

1. This code is replayed. It touches no tool, hook, disk or real clock: it asks a local activity.
2. One task does everything, one local activity at a time, and it looks at finished calls only when
   it has nothing else to do. So the order of its commands follows from the history alone.
3. A signal only notes that something is to stop. The one task stops it.
"""

from collections import deque
from collections.abc import Iterable, Sequence
from functools import partial

from temporalio import workflow
from temporalio.exceptions import ActivityError

from toolweave import Error
from toolweave.lowlevel import (
    PAUSED,
    WITHDRAWN,
    CheckedCall,
    Command,
    PlannedBatch,
    Step,
    place_of,
    stale_steps,
)

from ._aborts import announce_abort
from ._budget import FULL, MAX_PAYLOAD
from ._codec import unpack
from ._dispatch import Dispatcher
from ._messages import CheckInput, PlanInput, RunInput, Stop
from ._run_state import RunState, ScheduledCall, start_locally
from ._state import DurableBatch, DurableCall

_UNCHECKED = Error("tool_error", "Not run: a worker could not check it.", True, "Try again later.")


class Driver:
    """Carries out one `run` or `resume` of a batch."""

    def __init__(self, batch: DurableBatch, input: RunInput) -> None:
        self.state = RunState(batch, input)
        self._batch = batch
        self._scheduler = self.state.scheduler
        self._dispatcher = Dispatcher(self.state)
        self._moved: deque[ScheduledCall] = deque()  # edited, and now with other claims
        self._stops = deque(Stop(input.id, WITHDRAWN, position=one) for one in input.cancelled)

    def abort(self, reason: Error) -> None:
        """Answer every call that has not started with `reason`, and stop those that have."""
        self.stop(Stop(self.state.input.id, reason))

    def stop(self, stop: Stop) -> None:
        """`abort`, or the same for one call."""
        run = self.state
        if run.aborted is None and not run.ended:
            self._stops.append(stop)
            if stop.position is None:
                run.aborted, run.left_open = stop.reason, True
                announce_abort(self)

    async def run(self) -> None:
        """Returns when every call has an answer, and that is in the audit record."""
        run, scheduler = self.state, self._scheduler
        if self._batch.plan is None:
            self._batch.take_plan(await self._plan())
        self._schedule()
        while scheduler.unanswered or scheduler.commands:
            if scheduler.commands or self._dispatcher.amended:
                await self._carry_out()
            elif self._stops:
                self._stop(self._stops.popleft())
            elif not (self._moved and self._redo_stale()):
                await self._dispatcher.launch()
                if not scheduler.commands:
                    await self._collect()
        await self._report()
        run.ended = True

    async def _plan(self) -> PlannedBatch:
        batch = self._batch.input
        wanted = PlanInput(batch.version, batch.facts(self.state.input, []), batch.calls)
        # Nothing can be answered without a plan, so this is the one step that is not cut short.
        packed = await start_locally("toolweave.plan", wanted)
        self._batch.budget.spend(len(packed.payload.data))
        return unpack(PlannedBatch, packed)

    def _schedule(self) -> None:
        batch, scheduler = self._batch, self._scheduler
        scheduler.close(batch.input.cut)
        self._enter(batch.calls.values())

    def _enter(self, calls: Iterable[DurableCall]) -> None:
        for call in calls:
            step = self.state.track(call).step
            self._scheduler.add(step)
            if not step.sources:
                self._scheduler.commands.append((Command.BIND, step))

    def _redo_stale(self) -> bool:
        """Plan again what an edit has outdated, and let that call go. False if it has to wait."""
        run, edited = self.state, self._moved[0].step
        spared = {call.planned.position for call in run.paused}
        spared |= {step.position for step, one in run.scheduled.items() if one.stopped}
        stale = stale_steps(
            self._scheduler.steps, edited, spared, lambda s: run.scheduled[s].call.planned.writes
        )
        if not edited.answered:
            if stale is None or any(run.scheduled[step] in run.running for step in stale):
                return False
            positions = [step.position for step in stale if step.item is None]
            run.again.update(positions)
            for step in stale:
                del run.scheduled[step]
            calls = [self._batch.start_over(position) for position in positions]
            self._scheduler.retract(dict.fromkeys(stale), partial(self._enter, calls))
            self._scheduler.approve(edited)
        self._moved.popleft()
        return True

    async def _carry_out(self) -> None:
        """Carry out the scheduler's commands, with one local activity for all that need one."""
        run, scheduler = self.state, self._scheduler
        later: list[tuple[Command, ScheduledCall]] = []
        while scheduler.commands:
            command, step = scheduler.commands.popleft()
            one = run.scheduled[step]
            if command is Command.SETTLE:
                run.settle(one)
            elif command is Command.START:
                one.note_wait()
                run.enqueue(one)
            elif command is Command.ASK:
                self._ask(one)
            else:
                later.append((command, one))
        amended, self._dispatcher.amended = self._dispatcher.amended, []
        binds, narrows = self._questions(later, amended)
        understood = await self._check(binds, narrows)
        # Every claim is put right before any step moves on, as a key may have changed altogether.
        moved = {one for one in narrows if one.step.claims != run.claims_of(one.call)}
        for one in (*binds, *narrows):
            scheduler.narrow(one.step, run.claims_of(one.call), one.call.writes)
        for command, one in later:
            if command is Command.REKEY and moved:  # `covered` stops at a write, which may have too
                scheduler.commands.append((command, one.step))
            elif command is Command.REKEY:
                scheduler.release(one.step)
            elif command is Command.BIND and not one.step.answered:
                self._bind(one)
        for one in amended:
            if one not in understood:
                self._unchecked(one)
            elif one in moved:
                self._moved.append(one)
            else:
                scheduler.approve(one.step)

    def _questions(
        self, later: list[tuple[Command, ScheduledCall]], amended: list[ScheduledCall]
    ) -> tuple[list[ScheduledCall], list[ScheduledCall]]:
        """The calls that need a full check, and those that need only their claims."""
        binds: dict[ScheduledCall, None] = {}
        narrows = dict.fromkeys(amended)
        for command, one in dict.fromkeys(later):
            call, step = one.call, one.step
            if command is Command.REKEY:
                if one.outcome is not None or call.unknown is not None:  # it may have made a link
                    covered = map(self.state.scheduled.__getitem__, self._scheduler.covered(step))
                    narrows |= dict.fromkeys(filter(_may_move, covered))
            elif step.answered or call.checked or call.outcome or call.planned.refusal:
                continue
            elif command is Command.BIND and not any(source.error for source in step.sources):
                binds[one] = None
            elif call.planned.narrows:
                arrived = sum(source.answered and not source.error for source in step.sources)
                if arrived > call.arrived:
                    call.arrived, narrows[one] = arrived, None
        return list(binds), [one for one in narrows if one not in binds]

    async def _check(
        self, binds: list[ScheduledCall], narrows: list[ScheduledCall]
    ) -> set[ScheduledCall]:
        """Put the questions to a worker. Returns the calls whose claims it gave."""
        run, batch, calls, done = self.state, self._batch, [*binds, *narrows], 0
        understood = set()
        while done < len(calls) and run.aborted is None:
            if not run.budget.admits_check(len(run.running)):
                if not run.running:
                    break
                await self._collect(until_stop=False)
                continue
            await run.make_way(MAX_PAYLOAD)
            assigned = [batch.assigned(one.call, run.input) for one in calls[done:]]
            assignment = batch.assignment(assigned, run.input, values=True)
            assignment.binds = max(0, len(binds) - done)
            wanted = CheckInput(batch.input.version, assignment, id(self))
            try:
                packed = await start_locally("toolweave.check", wanted)
            except ActivityError:
                break
            run.budget.spend(len(packed.payload.data))
            for checked in unpack(list[CheckedCall], packed):  # as many as fit in a payload
                if done < len(binds):
                    batch.take_check(calls[done].call, checked, run.input)
                else:
                    batch.take_claims(calls[done].call, checked)
                if checked.claims is not None:
                    understood.add(calls[done])
                done += 1
        return understood

    def _bind(self, one: ScheduledCall) -> None:
        run, call, step, checked = self.state, one.call, one.step, one.call.checked
        if step.sources:
            one.note_wait("data")
        if call.outcome is not None:
            run.answer(one, call.outcome.error)
        elif self._scheduler.skip_if_starved(step):
            pass
        elif call.items is not None:
            items = [run.track(item, step) for item in call.items]
            self._scheduler.expand(step, [item.step for item in items])
            for item in items:
                self._bind(item)
        elif error := call.planned.refusal or (checked and checked.error):
            run.answer(one, error)
        elif checked is not None:
            self._scheduler.bound(step, bool(checked.reason))
        else:
            self._unchecked(one)

    def _unchecked(self, one: ScheduledCall) -> None:
        if self.state.aborted is None:
            self.state.answer(one, _UNCHECKED if self._batch.budget.admits_check(0) else FULL)

    def _ask(self, one: ScheduledCall) -> None:
        batch, call, step = self._batch, one.call, one.step
        assert batch.plan is not None
        if step.answered:
            return
        one.note_wait()
        place = place_of(step.position, step.item)
        batch.recall_request(place, call)
        if call.decision is not None:
            self._dispatcher.decided(one, call.decision)
        elif batch.plan.asks:
            self.state.enqueue(one)
        else:
            call.expires = call.expires or workflow.time() + batch.plan.approval_ttl
            batch.asked[place] = call
            self.state.paused.append(call)
            self._scheduler.pause(step, PAUSED)

    async def _collect(self, until_stop: bool = True) -> None:
        """Wait for an activity to end or the run to be aborted. `until_stop`, for any stop too."""
        run = self.state

        def woken() -> bool:
            stopping = bool(self._stops) and (until_stop or run.aborted is not None)
            return stopping or any(activity.done() for activity in run.running.values())

        await workflow.wait_condition(lambda: True)  # lets all that has happened show
        if not woken():
            await workflow.wait_condition(woken)
            run.budget.new_task()
        self._dispatcher.collect()

    def _stop(self, stop: Stop) -> None:
        run = self.state

        def answer_or_cancel(step: Step) -> Error | None:
            one = run.scheduled[step]
            told, one.stopped = one.stopped is not None, one.stopped or stop.reason
            if one not in run.running:
                return one.call.unknown or stop.reason
            if not told:  # some releases of the SDK fail the workflow task over a second request
                run.running[one].cancel()
            return None

        steps: Sequence[Step] = self._scheduler.steps
        if stop.position is not None:
            steps = [run.steps[stop.position]] if stop.position in run.steps else []
        self._scheduler.abort(steps, answer_or_cancel)

    async def _report(self) -> None:
        """Have a worker audit and trace the calls whose activities did not."""
        run, calls = self.state, []
        for step, one in sorted(run.scheduled.items(), key=lambda pair: pair[0].order):
            if step.items is None and step.error not in (None, one.call.reported):
                one.call.reported = step.error
                assigned = self._batch.assigned(one.call, run.input)
                assigned.error, assigned.provisional = step.error, step.provisional
                assigned.waited = one.waited
                calls.append(assigned)
        if calls:
            assignment = self._batch.assignment(calls, run.input, prompt=True)
            run.budget.spend(0)
            try:
                await start_locally("toolweave.report", assignment)
            except ActivityError:
                workflow.logger.exception("Calls that did not run could not be audited.")


def _may_move(one: ScheduledCall) -> bool:
    """Whether the call has a file key that can be worked out again."""
    checked = one.call.checked
    if checked is not None and (checked.parts is None or one.step.answered):
        return False
    return any(key[:1] == ("file",) for key, _ in one.step.claims)
