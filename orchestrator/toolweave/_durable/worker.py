"""What a worker does for a workflow engine: all that touches tools, hooks, the disk or the clock.

Each method stands alone. It is given all that it needs and keeps nothing, so any worker may take
any step of any batch.
"""

from base64 import b64encode
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import anyio

from .._base.calls import Call, Event
from .._base.requests import Decision
from .._execution import admission
from .._execution.call_state import CallState
from .._execution.engine import Engine
from .._permissions.approval import CHANGED, EXPIRED, PAUSED, obtain_decision
from .._planning.job import Job
from .._planning.planner import Planner
from .._scheduling.gate import STOP_GRACE
from .._scheduling.priority import rank_by_chain
from .._scheduling.step import Step
from .assigned_run import AssignedRun, options_of
from .checking import CheckingRun, secrets_in
from .messages import (
    Assignment,
    BatchFacts,
    CallOutcome,
    CheckedCall,
    PlannedBatch,
    PlannedCall,
    Progress,
    store_decision,
)


class CallWorker:
    """Plans, checks, asks about, executes and reports the calls of batches that run elsewhere.

    Args:
        engine: The orchestrator's, from `engine_of`.
        deps: Given a batch's caller, returns the `deps` that its tools and keys see.
    """

    def __init__(self, engine: Engine, deps: Callable[[Any], Any] | None = None) -> None:
        self._engine = engine
        self._deps = deps or (lambda caller: None)

    def plan(self, facts: BatchFacts, calls: Sequence[Call]) -> PlannedBatch:
        """What the scheduler needs to know of a whole batch."""
        config = self._engine.config
        jobs = Planner(config, options_of(facts, self._deps)).add(calls)
        asks = self._engine.approve is not None
        planned = list(map(_planned, jobs, _priorities(jobs)))
        return PlannedBatch(planned, secrets_in(jobs), asks, config.approval_ttl)

    async def check(
        self, assignment: Assignment, is_enough: Callable[[CheckedCall], bool]
    ) -> list[CheckedCall]:
        """Follow the calls' references, and check their permission.

        Args:
            assignment: The first `binds` of its calls have all the values that they use.
            is_enough: Is shown each call once it is bound. True leaves the later ones out.
        """
        run = CheckingRun(self._engine, assignment, self._deps)
        answers: list[CheckedCall] = []
        admitted = []
        for index, assigned in enumerate(assignment.calls):
            if index < assignment.binds:
                admitted.append(run.admit(assigned))
                answers.append(admitted[-1][1])
            else:
                answers.append(run.claims(assigned))
            if is_enough(answers[-1]):
                break
        run.pump()
        await run.outcome()
        for call, checked in admitted:
            run.complete(call, checked)
        return answers

    async def ask(self, assignment: Assignment) -> Decision:
        """The `approve` callback's decision on the assignment's one call."""
        run = CheckingRun(self._engine, assignment, self._deps)
        call, approve = run.take(assignment.calls[0]), self._engine.approve
        if approve is None or call.job.refusal is not None or run.decision_on(call) is not None:
            return CHANGED  # this worker is not set up as the one that checked it
        with anyio.move_on_after(self._engine.config.approval_ttl):
            return store_decision(await obtain_decision(approve, run.info, call))
        return EXPIRED

    async def execute(
        self, assignment: Assignment, on_progress: Callable[[Progress], None] | None = None
    ) -> CallOutcome:
        """Run the assignment's one call: claims, limits, middleware, retries, audit and all.

        If the waiting task is cancelled, this stops the call and returns how far it got.
        """
        run, assigned = AssignedRun(self._engine, assignment, self._deps), assignment.calls[0]
        if on_progress is not None:
            run.emit = _progress_only(on_progress)
        run.begin()
        run.scheduler.close()
        call = run.take(assigned)
        if assigned.stale or call.job.refusal is not None:
            admission.admit(run, call)
        else:
            run.scheduler.bound(call.step, run.keyed)
        run.close()
        with suppress(run.loop.cancelled):
            await run.outcome()
            # The calls behind a thread that runs on wait this long in one process too.
            give_up = run.now() + STOP_GRACE
            while call.threads and assignment.followed and run.now() < give_up:
                await anyio.sleep(0.02)
        return _outcome(run, call)

    async def report(self, assignment: Assignment) -> None:
        """Audit and trace calls that the engine has answered, each with its `error`."""
        run = AssignedRun(self._engine, assignment, self._deps)
        run.begin()
        for assigned in assignment.calls:
            call = run.take(assigned)
            run.decision_on(call)
            call.decision = assigned.decision
            assert assigned.error is not None
            if assigned.provisional:
                run.scheduler.pause(call.step, assigned.error)
            else:
                run.scheduler.answer(call.step, assigned.error)
            if assigned.error == PAUSED:
                run.writer.audit_request(call)
        run.close()
        await run.outcome()


def _priorities(jobs: Sequence[Job]) -> list[float]:
    steps: dict[Job, Step] = {}
    for job in jobs:
        ahead = [steps[one] for one in (*job.sources, *job.preconditions)]
        steps[job] = Step(job.order, job.position, job.name, job.claims, job.writes, ahead)
    latencies = {step: job.tool.latency if job.tool else 0.0 for job, step in steps.items()}
    rank_by_chain(steps.values(), latencies.__getitem__)
    return [step.priority for step in steps.values()]


def _planned(job: Job, priority: float) -> PlannedCall:
    tool, links = job.tool, job.links
    targets = (
        {} if links is None else {one.text: its.position for one, its in links.targets.items()}
    )
    return PlannedCall(
        job.position,
        job.order,
        list(job.claims),
        job.writes,
        tool is not None and tool.idempotent,
        job.refusal,
        targets,
        bool(tool and links and not tool.declaration.names.isdisjoint(links.templates)),
        list(job.untrusted),
        job.holds_secret,
        preconditions=tuple(one.position for one in job.preconditions),
        priority=priority,
    )


def _progress_only(on_progress: Callable[[Progress], None]) -> Callable[[object], None]:
    def emit(event: object) -> None:
        if isinstance(event, Event) and event.kind == "progress":
            on_progress((event.message or "", event.done, event.total))

    return emit


def _outcome(run: AssignedRun, call: CallState) -> CallOutcome:
    result, observer = call.result, run.observer
    assert result is not None
    error = result.error
    if error is not None:  # a `ToolError` takes any objects
        error = replace(error, code=str(error.code), retryable=bool(error.retryable))
    span = observer.ids(call).get("span_id") if observer and observer.recording else None
    repeatable = not call.threads and (not call.attempts or call.job.idempotent)
    return CallOutcome(
        error,
        result.json,
        result.attempts,
        result.ended - result.started,
        result.timestamp,
        list(result.untrusted),
        [(b64encode(one.data).decode(), one.media_type, one.name) for one in result.media],
        call.waited or {},
        None if span is None else int(span, 16),
        bool(call.threads),
        run.aborted is not None and error is not None and repeatable,
        note=result.note,
        wrote=call.job.writes and call.attempts > 0,
    )
