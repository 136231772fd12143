"""Chooses among steps that are all free to start. A bad estimate here costs only time."""

from collections.abc import Callable, Iterable
from operator import attrgetter

from .claim_table import Lane, lanes_entered, lanes_opposed
from .step import Step


def rank_by_chain(steps: Iterable[Step], latency: Callable[[Step], float]) -> None:
    """Set each step's `chain`, and so its `priority`.

    Args:
        steps: All of a batch's. The items of an `[each]` call take that call's priority.
        latency: The seconds that a step is expected to take, or 0 if nobody knows.
    """
    calls = sorted((one for one in steps if one.parent is None), key=attrgetter("order"))
    latencies = [latency(step) for step in calls]
    seen = [seconds for seconds in latencies if seconds]
    # With no latency known, chains rank calls but predict no time, as the gate would read it.
    typical = sum(seen) / len(seen) if seen else 1e-9
    # Going backwards, each lane remembers its longest chain. Edges could number in the millions.
    longest: dict[Lane, float] = {}
    behind: dict[Step, float] = {}
    for step, seconds in zip(reversed(calls), reversed(latencies), strict=True):
        chains = [longest.get(lane, 0.0) for lane in lanes_opposed(step.claims)]
        step.chain = max([behind.get(step, 0.0), *chains]) + (seconds or typical)
        for lane in lanes_entered(step.claims):
            longest[lane] = max(longest.get(lane, 0.0), step.chain)
        for source in (*step.sources, *step.preconditions):
            behind[source] = max(behind.get(source, 0.0), step.chain)
