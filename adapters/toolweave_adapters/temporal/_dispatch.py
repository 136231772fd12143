"""The activities that ask about a call or execute it: starting them, and acting on their ends."""

import asyncio
from datetime import timedelta
from heapq import heappop

from temporalio import workflow
from temporalio.common import RawValue, RetryPolicy
from temporalio.exceptions import ActivityError, CancelledError

from toolweave import Decision, Error
from toolweave.lowlevel import UNOBTAINED, CallOutcome, denial, outcome_unknown, place_of

from ._budget import FULL, MAX_PAYLOAD, MAX_SECONDS, OVERSIZE
from ._codec import pack, size_of, unpack
from ._run_state import RunState, ScheduledCall

_MAX_LOSSES = 4
_ONCE = RetryPolicy(maximum_attempts=1)
_LOST = Error("tool_error", "Its worker was lost while it ran.", True, "Try again later.")


class Dispatcher:
    """Hands one run's calls to workers. Temporal repeats no activity: this decides what is safe.

    Attributes:
        amended: The calls that were approved with other arguments, and need new claims.
    """

    def __init__(self, run: RunState) -> None:
        self._run = run
        self.amended: list[ScheduledCall] = []

    async def launch(self) -> None:
        """Start the activities that are ready, as far as the history can hold their results."""
        run, budget = self._run, self._run.budget
        while run.ready and run.aborted is None:
            one = run.ready[0][-1]
            if one.step.answered:  # it was cancelled
                heappop(run.ready)
                continue
            packed = self._input(one)
            size = len(packed.payload.data) - size_of(one.waited)  # a replay's times may differ
            if size <= MAX_PAYLOAD and budget.admits(size, len(run.running)):
                if not budget.task_admits(size):
                    await run.make_way(size)
                    continue
                budget.spend(size)
                run.running[one] = self._start(one, packed)
            elif size <= MAX_PAYLOAD and run.running:
                return
            else:
                run.answer(one, OVERSIZE if size > MAX_PAYLOAD else FULL)
            heappop(run.ready)

    def _input(self, one: ScheduledCall) -> RawValue:
        run = self._run
        assigned = run.batch.assigned(one.call, run.input)
        assigned.waited, assigned.priority = one.waited, one.step.priority
        assignment = run.batch.assignment([assigned], run.input, prompt=one.step.writes)
        assignment.followed = run.scheduler.unanswered > len(run.running) + len(run.ready)
        if run.input.watched:
            assignment.reports = run.budget.reports_each(run.scheduler.unanswered)
        return pack(assignment)

    def _start(self, one: ScheduledCall, packed: RawValue) -> asyncio.Task[RawValue]:
        step = one.step
        if not one.asking and not one.losses:
            self._run.announce(step)
        return workflow.start_activity(
            "toolweave.ask" if one.asking else "toolweave.call",
            packed,
            result_type=RawValue,
            summary=f"{place_of(step.position, step.item)} {step.name}"[:100],
            # The tool's own timeout is kept by the worker. Silence is what tells of a lost one.
            start_to_close_timeout=timedelta(seconds=MAX_SECONDS),
            heartbeat_timeout=timedelta(seconds=self._run.batch.input.worker_timeout),
            retry_policy=_ONCE,
            cancellation_type=workflow.ActivityCancellationType.WAIT_CANCELLATION_COMPLETED,
        )

    def collect(self) -> None:
        """Act on the activities that have ended, in the order that they were started."""
        run = self._run
        for one, activity in list(run.running.items()):
            if not activity.done():
                continue
            del run.running[one]
            try:
                packed = activity.result()
            except ActivityError as error:
                self._lost(one, began=not isinstance(error.cause, CancelledError))
                continue
            run.budget.receive(len(packed.payload.data))
            if not one.asking:
                self._ran(one, unpack(CallOutcome, packed))
            elif stopped := one.stopped or run.aborted:
                run.answer(one, stopped)
            else:
                one.note_wait("approval")
                self.decided(one, unpack(Decision, packed))

    def decided(self, one: ScheduledCall, decision: Decision) -> None:
        """Act on the answer to the call's request for approval."""
        one.call.decision = decision
        if error := denial(decision):
            self._run.answer(one, error)
        elif decision.arguments is None:
            self._run.scheduler.approve(one.step)
        else:
            self.amended.append(one)

    def _ran(self, one: ScheduledCall, outcome: CallOutcome) -> None:
        run, call, error = self._run, one.call, outcome.error
        stopped = one.stopped or run.aborted
        call.attempts = outcome.attempts
        if error is not None and error.code == "outcome_unknown":
            call.unknown = error
        if outcome.interrupted and stopped is None:
            self._again(one)
            return
        if error is not None:
            cut_short = stopped if error.code == "cancelled" else None
            outcome.error = call.unknown or cut_short or error
        one.outcome, call.reported = outcome, outcome.error
        if error is None or (outcome.attempts and not call.idempotent):
            call.outcome = outcome
        run.answer(one, outcome.error, outcome.still_running)
        if outcome.still_running:
            run.scheduler.give_up(one.step)

    def _lost(self, one: ScheduledCall, *, began: bool) -> None:
        """Its activity gave no answer: its worker died, or it was cancelled in the queue."""
        run, call = self._run, one.call
        stopped = one.stopped or run.aborted
        if began and not one.asking:
            call.attempts += 1
            if call.writes:
                call.unknown = outcome_unknown(_LOST.message, call.idempotent)
                if not call.idempotent:
                    call.outcome = run.outcome_of(one, call.unknown)
        if call.outcome is None and stopped is None:
            self._again(one)
        else:
            run.answer(one, call.unknown or stopped)

    def _again(self, one: ScheduledCall) -> None:
        one.losses += 1
        if one.losses <= _MAX_LOSSES:
            self._run.enqueue(one)
        elif one.asking:
            self.decided(one, UNOBTAINED)
        else:
            self._run.answer(one, one.call.unknown or _LOST)
