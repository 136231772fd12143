"""Gives a call what an earlier run of its batch stored: its result, or the decision on it."""

import time

from .._base.calls import Error
from .._base.errors import outcome_unknown
from .._base.requests import Decision
from .._journal.format import arguments_digest, shown_arguments
from .._permissions.approval import CHANGED, EXPIRED, denial
from .call_state import CallState
from .state import RunState

_INTERRUPTED = outcome_unknown("It was started before, and its end was never recorded.")
_SOME_ITEMS = outcome_unknown("The batch expired when only some of this call's items had run.")
_TOO_LATE = Error(
    "skipped", "Not run: the batch has expired.", False, "Call it again if it is still needed."
)


def take_up(run: RunState, call: CallState) -> bool:
    """Returns True if the call's tool is not to run, because it has run or been answered before."""
    stored = run.writer.stored
    batch_ids = stored.nested(call.place)
    if batch_ids and (found := stored.result(call.job, call.place)) and found[0].ok:
        (call.outcome, alone), call.nested = found, dict.fromkeys(batch_ids, ())
        run.scheduler.narrow(call.step, run.planner.order(call.job, alone))
        run.scheduler.bound(call.step, stored.decision(call.place) is not None)
        return True
    return answer_from_journal(run, call)


def answer_from_journal(run: RunState, call: CallState) -> bool:
    """Answer the call as an earlier run did, if that answer stands."""
    job, stored = call.job, run.writer.stored
    if found := stored.result(job, call.place):
        call.result, alone = found
        call.attempts, call.source = call.result.attempts, "journal"
        run.scheduler.narrow(call.step, run.planner.order(job, alone))
    elif stored.begun(call.place) and (
        stored.pause.get("erased") or not (job.tool and job.idempotent)
    ):
        call.attempts, call.decision = 1, stored.decision(call.place)
        call.result = run.result_of(call, _INTERRUPTED)
    elif stored.pause.get("expired") and call.place:
        call.result = run.result_of(call, _expired(run, call))
    else:
        return False
    run.scheduler.answer(call.step, call.result.error, bool(call.attempts))
    return True


def _expired(run: RunState, call: CallState) -> Error | None:
    """The answer of an unfinished call whose batch's secrets have been erased."""
    stored = run.writer.stored
    if call.job.item is None and stored.has_items(call.place):
        return _SOME_ITEMS
    if (request := stored.request(call.place)) is None:
        return _TOO_LATE
    decision = stored.decision(call.place)
    call.decision = decision if decision is not None and not decision.approved else EXPIRED
    call.reason = request["reason"]
    return denial(call.decision)


def stored_decision(run: RunState, call: CallState) -> Decision | None:
    """The answer to the call's request. A call that is no longer the one shown is denied."""
    stored = run.writer.stored
    if (request := stored.request(call.place)) is None:
        return None
    decision = stored.decision(call.place)
    call.reason = call.reason or request["reason"]
    if decision is not None and not decision.approved:
        return decision
    # Asking again would not do: a late or repeated answer to the old request would approve it.
    if request["arguments"] != arguments_digest(call.job):
        return CHANGED
    if "shown" in request and not _restore(run, call, request["shown"]):
        return CHANGED
    return EXPIRED if decision is None and time.time() > request["expires"] else decision


def _restore(run: RunState, call: CallState, shown: dict[str, object]) -> bool:
    """Give the call the values that were shown, where validation now makes others.

    A default factory makes a new id each time, and a validator may look up what "latest" means.
    """
    job = call.job
    now = shown_arguments(job)
    if now == shown:
        return True
    kept = [name for name in now if name not in shown or now[name] == shown[name]]
    run.planner.replace_arguments(job, {n: shown[n] for n in shown if n not in kept}, kept)
    if job.refusal is not None or shown_arguments(job) != shown:
        return False
    run.scheduler.narrow(call.step, run.planner.order(job, True), job.writes)
    return True
