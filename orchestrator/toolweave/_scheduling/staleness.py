"""Finds the steps that an approver's edit of an earlier one has made out of date.

While a step waits for approval, later reads of other keys go ahead. An edit may move the step onto
one of those keys. That read then came too early, and so did whatever used its value. No later write
has run, since none passes a write that asks.
"""

from collections.abc import Callable, Collection, Iterable
from operator import attrgetter

from .claim_table import conflict
from .step import RUNNING, Step


def stale_steps(
    steps: Iterable[Step], edited: Step, spared: Collection[int], may_write: Callable[[Step], bool]
) -> list[Step] | None:
    """The steps to plan again, in order and each before its items. None while one of them runs.

    Args:
        steps: All of the batch's.
        edited: It has its new claims, and has not started.
        spared: The positions whose answers are to stand, such as of those that were cancelled.
        may_write: Whether a step could be a write, given other arguments.
    """
    stale: dict[Step, None] = {}
    after_write = False  # which, planned again, may touch any key
    for step in sorted(steps, key=attrgetter("order")):
        if step.order <= edited.order or step.parent is not None or step.position in spared:
            continue
        started = [one for one in step.items or [step] if _has_started(one)]
        if any(one.writes for one in started):
            continue
        too_early = any(after_write or conflict(edited.claims, one.claims) for one in started)
        if too_early or any(one in stale for one in (*step.sources, *step.preconditions)):
            stale |= dict.fromkeys([step, *(step.items or ())])
            after_write = after_write or may_write(step)
    return None if any(step.state is RUNNING for step in stale) else list(stale)


def _has_started(step: Step) -> bool:
    """A value from the cache counts too."""
    succeeded = step.answered and step.error is None and step.items is None
    return succeeded or step.ran or step.state is RUNNING
