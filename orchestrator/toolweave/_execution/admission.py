"""A call's way from being planned to being free to start: its references, and its permission."""

from dataclasses import replace
from functools import partial

from .._base.calls import Error
from .._permissions.policy import apply_policy, check_scopes, reason_to_ask
from .._planning.job import Job
from .._scheduling.step import Step
from . import replay
from .call_state import CallState
from .lifetime import WITHDRAWN
from .state import RunState

NOT_EARLY = Error("not_early", "Not run: only a harmless read may start before it is reached.")


def track(run: RunState, job: Job, since: float, parent: Step | None = None) -> CallState:
    """Give a job its step and its state. Its sources and preconditions have theirs."""
    step = Step(job.order, job.position, job.name, job.claims, job.writes)
    if job.sources or job.preconditions or parent is not None:
        sources, preconditions = (
            [run.calls[one.position - 1].step for one in jobs]
            for jobs in (job.sources, job.preconditions)
        )
        step = replace(
            step, sources=sources, preconditions=preconditions, parent=parent, item=job.item
        )
    call = run.states[step] = CallState(job, step, since)
    return call


def enter(run: RunState, call: CallState) -> None:
    """Put a new call into the scheduler, and admit it if it waits for no value."""
    if run.info.has_secrets:
        run.info.secrets.learn(call.job)
    run.scheduler.add(call.step)
    if call.result is not None:  # its driver has the answer already
        run.scheduler.answer(call.step, call.result.error)
    elif run.aborted is not None or call.job.position in run.withdrawn:
        # The stored value of a tool that left batches paused is not yet its call's answer.
        stands = run.keyed and not run.writer.stored.nested(call.place)
        if not (stands and replay.answer_from_journal(run, call)):
            run.scheduler.answer(call.step, run.aborted or WITHDRAWN)
    elif not call.job.sources:
        admit(run, call)


def narrow(run: RunState, call: CallState) -> None:
    """Some of the values that the call uses have arrived."""
    if not call.step.answered:
        run.scheduler.narrow(call.step, run.planner.narrow(call.job))


def bind(run: RunState, call: CallState) -> None:
    """Every call whose value this one uses has been answered."""
    job, step = call.job, call.step
    if step.answered:
        return
    run.note_wait(call, "data")
    run.scheduler.narrow(step, run.planner.narrow(job))
    if run.scheduler.skip_if_starved(step):
        return
    if (jobs := run.planner.bind(job)) is None:
        run.scheduler.narrow(step, job.claims, job.writes)
    else:
        call.items = [track(run, item, call.since, step) for item in jobs]
        run.scheduler.expand(step, [item.step for item in call.items])
    for one in [call] if call.items is None else call.items:
        one.name = call.name
        if run.info.has_secrets:
            run.info.secrets.learn(one.job)
        admit(run, one)


def admit(run: RunState, call: CallState) -> None:
    """Check a call whose arguments are final against its caller's scopes and the policy."""
    job = call.job
    if run.keyed and replay.take_up(run, call):
        return
    may_be_refused = job.refusal is not None or run.engine.config.has_scopes
    if may_be_refused and (error := refusal_of(run, job)) is not None:
        run.scheduler.answer(call.step, NOT_EARLY if call.early else error)
        return
    if job.confirm or job.risk:
        call.reason = reason_to_ask(run.info, job)
    if run.policy is not None:
        call.task = run.in_background(partial(_consult, run, call))
    elif call.reason or run.keyed:
        _permitted(run, call, None)
    else:
        run.scheduler.bound(call.step)


def refusal_of(run: RunState, job: Job) -> Error | None:
    """Why the call cannot run, whatever the policy says."""
    if job.refusal is not None:  # a validator may have repeated a secret
        return replace(job.refusal, message=run.info.secrets.scrub(job.refusal.message))
    assert job.tool is not None
    return check_scopes(run.info, job) if job.tool.scopes else None


async def _consult(run: RunState, call: CallState) -> None:
    assert run.policy is not None
    ruling = await apply_policy(run.policy, run.info, call)
    if call.step.answered:
        return
    run.note_wait(call, "approval")
    if isinstance(ruling, Error):
        run.scheduler.narrow(call.step, run.planner.order(call.job, False))
        run.scheduler.answer(call.step, NOT_EARLY if call.early else ruling)
    else:  # "allow" does not waive a tool's own need for approval
        call.reason = f"{call.reason} {ruling}".strip()
        _permitted(run, call, bool(ruling) and call.job.writes)


def _permitted(run: RunState, call: CallState, policy_asks: bool | None) -> None:
    # What a person was asked is theirs to decide, even if the rules would not ask any more.
    asked_before = run.keyed and run.writer.stored.request(call.place) is not None
    if asked_before or policy_asks is not None:
        run.scheduler.narrow(call.step, run.planner.order(call.job, asked_before or policy_asks))
    if call.early and call.reason:
        run.scheduler.answer(call.step, NOT_EARLY)
    else:
        run.scheduler.bound(call.step, asked_before or bool(call.reason))
