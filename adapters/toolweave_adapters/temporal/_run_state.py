"""One run of a batch inside its workflow: the state that the driver's parts share, and its news."""

import asyncio
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from heapq import heappush
from itertools import count

from temporalio import workflow
from temporalio.common import RawValue, RetryPolicy

from toolweave import Error
from toolweave.lowlevel import PAUSED, CallOutcome, Claim, News, Scheduler, Step

from . import _format1
from ._codec import pack
from ._messages import ProgressReport, RunInput
from ._state import DurableBatch, DurableCall

_LOCALLY = RetryPolicy(timedelta(seconds=0.1), maximum_attempts=3)


@dataclass(slots=True, eq=False)
class ScheduledCall:
    """A call, or an item of one, for the length of one run.

    Attributes:
        call: What is known of it from one run to the next.
        since: When its present wait began.
        waited: Seconds spent waiting, by cause.
        outcome: What its activity said.
        losses: How many of its activities said nothing.
        reports: How many times it has reported progress.
        stopped: Why it was cancelled.
    """

    call: DurableCall
    step: Step
    since: float
    waited: dict[str, float] = field(default_factory=dict)
    outcome: CallOutcome | None = None
    losses: int = 0
    reports: int = 0
    stopped: Error | None = None

    @property
    def asking(self) -> bool:
        """Whether an activity for it would ask for its approval, and not execute it."""
        return self.step.needs_approval and not self.step.approved

    def note_wait(self, cause: str | None = None) -> None:
        """Its wait has ended. Without a `cause`, the scheduler's is taken."""
        now, held_by = workflow.time(), self.step.take_wait()
        if cause := cause or held_by:
            self.waited[cause] = self.waited.get(cause, 0.0) + now - self.since
        self.since = now


class RunState:
    """One `run` or `resume`. It has a scheduler of its own, and gives it the answers that stand.

    Attributes:
        scheduled: Its calls and items, by their steps.
        steps: Those of its calls, by position.
        ready: A heap of those that wait for an activity, with the most urgent first.
        running: The activities that ask about calls or execute them.
        news: What the client reads.
        paused: The calls that wait for a decision.
        aborted: What the calls that had not finished were told.
        again: By position, how often a call has been planned again.
        left_open: Some call did not run for a reason that may pass.
    """

    def __init__(self, batch: DurableBatch, input: RunInput) -> None:
        self.batch, self.input, self.budget = batch, input, batch.budget
        self.scheduler = Scheduler(rekeys=True)
        self.scheduled: dict[Step, ScheduledCall] = {}
        self.ready: list[tuple[float, int, ScheduledCall]] = []
        self.running: dict[ScheduledCall, asyncio.Task[RawValue]] = {}
        self.news: list[News] = []
        self.paused: list[DurableCall] = []
        self.aborted: Error | None = None
        self.again: Counter[int] = Counter()
        self.left_open = False
        self.ended = False
        self.steps: dict[int, Step] = {}
        self._began = workflow.time()
        self._arrivals = count()

    def track(self, call: DurableCall, parent: Step | None = None) -> ScheduledCall:
        """Give the call a step. The calls that it waits for have theirs."""
        planned = call.planned
        sources = sorted(set(planned.targets.values())) if parent is None else []
        step = Step(
            call.order,
            planned.position,
            self.batch.input.calls[planned.position - 1][1],
            self.claims_of(call),
            call.writes,
            [self.steps[position] for position in sources],
            [self.steps[position] for position in planned.preconditions],
            parent,
            call.item,
            chain=planned.priority,
        )
        if parent is None:
            self.steps[planned.position] = step
        self.scheduled[step] = ScheduledCall(call, step, workflow.time())
        return self.scheduled[step]

    def claims_of(self, call: DurableCall) -> Sequence[Claim]:
        """The call's claims so far, as the scheduler is to have them."""
        old = self.batch.input.version == 1
        return _format1.as_ordered(call.claims, call.order) if old else call.claims

    def enqueue(self, one: ScheduledCall) -> None:
        """The call is to have an activity."""
        heappush(self.ready, (-one.step.priority, next(self._arrivals), one))

    def answer(self, one: ScheduledCall, error: Error | None, still_running: bool = False) -> None:
        """Give the scheduler the call's answer."""
        self.scheduler.answer(one.step, error, one.call.attempts > 0, still_running)

    def announce(self, step: Step) -> News:
        """Tell the client that the step has started, or whatever is then added to the news."""
        at, again = workflow.time() - self._began, self.again[step.position]
        self.news.append(News(step.position, step.item, at, again=again))
        return self.news[-1]

    def progressed(self, report: ProgressReport) -> None:
        """Pass a call's progress on. A worker that was taken for lost may report long after."""
        for one in self.running:
            if (one.step.position, one.step.item) == (report.position, report.item):
                one.reports += 1
                news = self.announce(one.step)
                news.progress, news.report = report.progress, one.reports

    def outcome_of(self, one: ScheduledCall, error: Error | None) -> CallOutcome:
        """The outcome of a call that no activity has answered."""
        call = one.call
        ran = call.attempts or one.step.items
        return CallOutcome(
            error,
            attempts=call.attempts,
            timestamp=workflow.time(),
            untrusted=call.planned.untrusted if ran else self.batch.taint(call),
            waited=one.waited,
        )

    def settle(self, one: ScheduledCall) -> None:
        """Tell the client the call's answer, and keep it for later runs if it stands."""
        call, step, error = one.call, one.step, one.step.error
        one.note_wait()
        news = self.announce(step)
        news.outcome = outcome = call.outcome or one.outcome or self.outcome_of(one, error)
        news.provisional = step.provisional
        if step.items is not None:
            news.items = len(step.items)
        elif error is PAUSED:
            news.pending = self.batch.pending(call)
        elif error is not None and error.retryable and not outcome.attempts:
            self.left_open = True  # such as while Redis was away
        elif step.cause is None and self.aborted is None:
            # Skips are worked out anew in each run, and what was cut short may yet run.
            call.outcome = outcome

    async def make_way(self, size: int) -> None:
        """End the workflow task, if this much more would make its message too large."""
        if not self.budget.task_admits(size):
            await workflow.sleep(0.001)
            self.budget.new_task()


def start_locally(name: str, message: object) -> asyncio.Task[RawValue]:
    """Start an activity on the workflow's own worker. Temporal stores its result, but no input."""
    return workflow.start_local_activity(
        name,
        pack(message),
        result_type=RawValue,
        start_to_close_timeout=timedelta(seconds=60),
        retry_policy=_LOCALLY,
    )
