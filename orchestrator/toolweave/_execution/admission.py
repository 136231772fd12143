"""A job's way from being planned to being free to start: resolving, permitting and approving."""

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from .._base.calls import Decision
from .._base.errors import Refusal
from .._permissions.policy import PAUSED, ask, consult, denial, permit, request_for
from .._planning.job import Job
from .._scheduling.scheduler import UNBOUND, WAITING

if TYPE_CHECKING:
    from .run import Run


def add(run: "Run", job: Job) -> None:
    if run.host._has_secrets:
        run.secrets.learn(job)
    run.scheduler.add(job)
    if run.aborted is not None:
        stored = job.result if run.keyed and run.ledger.replay(job) else None
        run.scheduler.answer(job, stored.error if stored else run.aborted)
    elif not job.sources:
        run._decide(job)


def bind(run: "Run", job: Job) -> None:
    if job.answered:
        return
    run.note_wait(job, "data")
    run.scheduler.narrow(job, run.planner.narrow(job))
    if run.scheduler.skip_if_starved(job):
        return
    try:
        items = run.planner.items(job)
        if items is None:
            run.planner.bind(job)
            run.scheduler.narrow(job, run.planner.ordered_among_writes(job))
    except Refusal as refusal:
        job.refusal, items = refusal.error, None
    if items is not None:
        run.scheduler.expand(job, items)
    for one in [job] if items is None else items:
        one.since = job.since
        if run.host._has_secrets:
            run.secrets.learn(one)
        run._decide(one)


def decide(run: "Run", job: Job) -> None:
    """Its arguments are final. See whether it may run."""
    if run.keyed and run.ledger.replay(job):
        assert job.result is not None
        job.attempts = job.result.attempts
        run.scheduler.narrow(job, run.planner.ordered_among_writes(job))
        run.scheduler.answer(job, job.result.error)
        return
    if job.needs_approval:  # an earlier run of the batch asked
        run.scheduler.narrow(job, run.planner.ordered_among_writes(job))
    error = job.refusal
    if error is not None and run.host._has_secrets:  # a validator may have repeated one
        error = replace(error, message=run.secrets.scrub(error.message))
    if error is None and (job.writes or job.alone or job.tool.scopes):
        error = permit(run, job)
    if error is not None:
        run.scheduler.answer(job, error)
    elif run.host.policy is None:
        run.scheduler.bound(job)
    else:
        run.chore(partial(_consult, run, job))


async def _consult(run: "Run", job: Job) -> None:
    asked_before = job.needs_approval and job.alone
    error = await consult(run, job)
    job.alone = job.alone or asked_before
    if not job.answered:
        run.note_wait(job, "approval")
        run.scheduler.narrow(job, run.planner.ordered_among_writes(job))
        if error is None:
            run.scheduler.bound(job)
        else:
            run.scheduler.answer(job, error)


def request_approval(run: "Run", job: Job) -> None:
    if job.answered:
        return
    run.note_wait(job, job.waited_for)
    decision = run.ledger.decision(job) if run.keyed else None
    if decision is not None:
        decided(run, job, decision)
    elif run.host.approve is None:
        request = request_for(run, job, run.ledger.request(job))
        run.pending = run.pending or []
        run.pending.append(request)
        run.scheduler.pause(job, PAUSED)
    else:
        run.chore(partial(_await_decision, run, job))


async def _await_decision(run: "Run", job: Job) -> None:
    decision = await ask(run, job)
    if not job.answered:
        run.note_wait(job, "approval")
        decided(run, job, decision)


def decided(run: "Run", job: Job, decision: Decision) -> None:
    job.decision = decision
    if error := denial(decision):
        run.scheduler.answer(job, error)
    else:
        run.scheduler.approve(job)


def rekey(run: "Run", job: Job) -> None:
    # `covered` stops at the next write of the same key. If that one moves, look further.
    moved = True
    while moved:
        moved = False
        covered: Any = run.scheduler.covered(job)
        for other in covered:
            if other.state in (UNBOUND, WAITING):
                before = other.claims
                run.scheduler.narrow(other, run.planner.claims(other))
                moved = moved or other.claims != before
    run.scheduler.release(job)
