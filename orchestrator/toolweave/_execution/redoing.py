"""Runs again the later calls that an approver's edit has made out of date.

While a call waits for approval, later reads of other keys go ahead. An edit may move the call onto
one of those keys. That read then came too early, and so did whatever used its value. They are
planned afresh, behind the edited call. No later write has run, since none passes a call that asks.
"""

from collections.abc import Sequence
from functools import partial
from operator import attrgetter

from .._loop.waiting import poll
from .._scheduling.claim_table import conflict
from .._scheduling.step import RUNNING
from . import admission
from .call_state import CallState
from .state import RunState


async def redo_stale(run: RunState, edited: CallState) -> None:
    """Call this when the edited call has its new claims, and before it may start."""

    def none_runs() -> bool:
        parts = [one for whole in _stale(run, edited) for one in _parts(whole)]
        return not any(one.step.state is RUNNING for one in parts)

    await poll(none_runs)
    if edited.step.answered or not (stale := _stale(run, edited)):
        return
    old = {one.step: one for whole in stale for one in (whole, *(whole.items or ()))}
    for call in old.values():
        if call.task is not None:
            call.task.cancel()
        if run.keyed:
            run.writer.forget_result(call)
        del run.states[call.step]
    run.scheduler.retract(old, partial(_enter_again, run, stale))


def _enter_again(run: RunState, stale: Sequence[CallState]) -> None:
    for old in stale:
        job = run.planner.plan_again(old.job)
        call = run.calls[job.position - 1] = admission.track(run, job, run.now() - run.began)
        admission.enter(run, call)


def _stale(run: RunState, edited: CallState) -> list[CallState]:
    """The calls to plan again, in their order."""
    stale: dict[int, CallState] = {}
    settled = {*run.withdrawn, *(request.position for request in run.pending or ())}
    after_write = False  # that is planned again, and may then touch any key
    for whole in sorted(run.calls, key=attrgetter("job.order")):
        job, parts = whole.job, _parts(whole)
        if job.order <= edited.job.order or job.position in settled:
            continue
        if any(one.job.writes and one.attempts for one in parts):
            continue
        too_early = any(
            _has_run(one) and (after_write or conflict(edited.job.keys, one.job.keys))
            for one in parts
        )
        if too_early or any(one.position in stale for one in (*job.sources, *job.preconditions)):
            stale[job.position] = whole
            after_write = after_write or not (job.tool and job.tool.read_only)
    return list(stale.values())


def _parts(call: CallState) -> Sequence[CallState]:
    return [call] if call.items is None else call.items


def _has_run(call: CallState) -> bool:
    """Whether it has started, or has a value from the cache."""
    succeeded = call.result is not None and call.result.ok
    return succeeded or bool(call.attempts) or call.step.state is RUNNING
