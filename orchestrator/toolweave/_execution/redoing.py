"""Plans again the later calls that an approver's edit has made out of date."""

from collections.abc import Sequence
from functools import partial

from .._loop.waiting import poll
from .._scheduling.staleness import stale_steps
from .._scheduling.step import Step
from . import admission
from .call_state import CallState
from .state import RunState


async def redo_stale(run: RunState, edited: CallState) -> None:
    """Call this when the edited call has its new claims, and before it may start."""

    def may_write(step: Step) -> bool:
        tool = run.states[step].job.tool
        return tool is None or not tool.read_only

    def find() -> list[Step] | None:
        spared = {*run.withdrawn, *(request.position for request in run.pending or ())}
        return stale_steps(run.scheduler.steps, edited.step, spared, may_write)

    await poll(lambda: find() is not None)
    if edited.step.answered or not (steps := find()):
        return
    stale = [run.states.pop(step) for step in steps]
    for call in stale:
        if call.task is not None:
            call.task.cancel()
        if run.keyed:
            run.writer.forget_result(call)
    run.scheduler.retract(dict.fromkeys(steps), partial(_enter_again, run, stale))


def _enter_again(run: RunState, stale: Sequence[CallState]) -> None:
    for old in stale:
        if old.job.item is None:
            job = run.planner.plan_again(old.job)
            call = run.calls[job.position - 1] = admission.track(run, job, run.now() - run.began)
            admission.enter(run, call)
