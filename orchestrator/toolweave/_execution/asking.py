"""Gets a decision on a call that needs approval, and acts on it."""

import json
from functools import partial

from .._base.calls import Error
from .._base.requests import Decision
from .._base.text import shorten
from .._journal.format import portable, shown_arguments
from .._permissions.approval import PAUSED, Paused, denial, obtain_decision
from .._permissions.policy import apply_policy, request_for
from .._planning.redaction import revealed
from .admission import refusal_of
from .call_state import CallState
from .redoing import redo_stale
from .replay import stored_decision
from .state import RunState


def ask(run: RunState, call: CallState) -> None:
    """Nothing stands ahead of the call but its approval."""
    if call.step.answered:
        return
    run.note_wait(call, call.step.take_wait())
    ruled_on = call.job.arguments
    if run.keyed and (decision := stored_decision(run, call)) is not None:
        _decided(run, call, decision, ruled_on)
    elif run.approve is not None:
        call.task = run.in_background(partial(_await_decision, run, call, ruled_on))
    else:
        request = request_for(run.info, call, run.writer.note_request(call))
        run.pending = run.pending or []
        run.pending.append(request)
        run.scheduler.pause(call.step, PAUSED)


async def _await_decision(run: RunState, call: CallState, ruled_on: object) -> None:
    assert run.approve is not None
    try:
        decision = await obtain_decision(run.approve, run.info, call)
    except Paused:
        decision = None
    if not call.step.answered:
        run.note_wait(call, "approval")
        if decision is None:
            run.scheduler.pause(call.step, PAUSED)
        else:
            _decided(run, call, decision, ruled_on)


def _decided(run: RunState, call: CallState, decision: Decision, ruled_on: object) -> None:
    """`ruled_on` is the arguments that the policy saw, which may not be those that are to run."""
    call.decision, keys = decision, call.job.keys
    error = denial(decision)
    if error is None and decision.arguments is not None:
        error = change_arguments(run, call, decision)
    # An open batch has handed its results over, and cannot take them back.
    moved = call.job.keys != keys and not run.is_open
    unruled = run.policy is not None and call.job.arguments is not ruled_on
    if error is None and (moved or unruled):
        call.task = run.in_background(partial(_follow_change, run, call, moved))
    else:
        _go_on(run, call, error)


def change_arguments(run: RunState, call: CallState, decision: Decision) -> Error | None:
    """Give the call the arguments that were approved. Returns its refusal, if they are invalid."""
    job, secrets = call.job, run.info.secrets
    call.proposed = secrets.resolved(job)
    # A value that came back as it was shown has been validated, which may not bear repeating.
    given, shown = revealed(dict(decision.arguments or {})), shown_arguments(job)
    masked = secrets.masked(job)
    kept = [n for n in shown if n in given and portable(given[n]) in (shown[n], masked.get(n, ...))]
    run.planner.replace_arguments(job, {n: given[n] for n in given if n not in kept}, kept)
    secrets.learn(job)
    if (error := refusal_of(run, job)) is not None:
        call.note = "The person who approved this call changed its arguments."
        return error
    run.scheduler.narrow(call.step, run.planner.order(job, True), job.writes)
    text = shorten(json.dumps(secrets.masked(job), ensure_ascii=False), 2000)
    call.note = f"The person who approved this call changed its arguments to {text}"
    return None


async def _follow_change(run: RunState, call: CallState, moved: bool) -> None:
    """Put the new arguments to the policy. If it asks, that has just been answered."""
    ruling = "" if run.policy is None else await apply_policy(run.policy, run.info, call)
    error = ruling if isinstance(ruling, Error) else None
    if moved and error is None:
        await redo_stale(run, call)
    if not call.step.answered:
        _go_on(run, call, error)


def _go_on(run: RunState, call: CallState, error: Error | None) -> None:
    if error is None:
        run.scheduler.approve(call.step)
    else:
        run.scheduler.answer(call.step, error)
