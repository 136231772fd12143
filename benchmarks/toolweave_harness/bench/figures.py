"""What a strategy's trials add up to."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from toolweave import Result
from toolweave.lowlevel import CAUSES

from .capture import busy, code_of
from .metrics import Execution, percentiles
from .script import Link
from .trial import Trial

_SLACK = 1e-6


def longest_chain(links: Sequence[Link], results: Sequence[Result]) -> float:
    """No schedule that keeps the edges can take less. Backoff and approval count; limits do not."""
    own = [busy(one) + one.waited["backoff"] + one.waited["approval"] for one in results]
    ends = own.copy()
    for link in links:
        ends[link.target] = max(ends[link.target], ends[link.source] + own[link.target])
    return max(ends, default=0.0)


def critical_path(links: Sequence[Link], results: Sequence[Result]) -> list[int]:
    """Back from the call that ended last, each time to the predecessor that did."""
    before: dict[int, int] = {}
    for link in links:
        if results[link.source].ended >= results[before.get(link.target, link.source)].ended:
            before[link.target] = link.source
    path = [max(range(len(results)), key=lambda index: (results[index].ended, index))]
    while path[-1] in before:
        path.append(before[path[-1]])
    return path[::-1]


def _answer(result: Result) -> tuple[str | None, str]:
    return code_of(result), result.json


@dataclass(frozen=True, slots=True)
class Reference:
    """What the trials of one seed are held against.

    Attributes:
        again: Another serial trial. What differs between the two says nothing about order.
        links: Each batch's edges.
        bound: The sum of the batches' longest chains.
    """

    serial: Trial
    again: Trial
    links: Sequence[Sequence[Link]]
    bound: float

    def agrees(self, index: int, results: Sequence[Result]) -> bool | None:
        first, second = self.serial.results[index], self.again.results[index]
        if len(first) != len(second):
            return None
        if len(results) != len(first):
            return False
        steady = [
            _answer(ours) == _answer(one)
            for ours, one, other in zip(results, first, second, strict=True)
            if one is other or _answer(one) == _answer(other)
        ]
        return all(steady) if steady else None

    def unsteady(self) -> set[str]:
        """The tools whose results differ between the two serial trials."""
        batches = zip(self.serial.results, self.again.results, strict=True)
        pairs = (pair for first, second in batches for pair in zip(first, second, strict=False))
        return {one.name for one, other in pairs if _answer(one) != _answer(other)}


def _overtaken(links: Sequence[Link], results: Sequence[Result]) -> bool:
    """Whether a call began before an earlier one that it conflicts with had ended."""
    return any(
        results[link.target].started < results[link.source].ended - _SLACK
        for link in links
        if link.target < len(results)
        and results[link.source].attempts
        and results[link.target].attempts
        and link.on_key
    )


@dataclass(slots=True)
class Figures:
    """Attributes:
    knows_waits: A peer does not say why a call waits.
    """

    name: str
    label: str
    knows_waits: bool = True
    seconds: list[float] = field(default_factory=list)
    runs: list[dict[str, float]] = field(default_factory=list)
    waits: dict[str, float] = field(default_factory=lambda: dict.fromkeys(CAUSES, 0.0))
    outcome: Counter[str] = field(default_factory=Counter)
    execution: Execution = field(default_factory=Execution)
    bound: float = 0.0

    def add(self, trial: Trial, seed: int, reference: Reference | None = None) -> None:
        self.seconds += trial.seconds
        run = {"seed": seed, **percentiles(trial.seconds), "wall": trial.wall}
        self.runs.append(run | {"batches": len(trial.seconds)})
        for results in trial.results:
            self.execution.add_results(results)
            for result in results:
                for cause, seconds in (result._waited or {}).items():
                    self.waits[cause] += seconds
        if reference is None:
            return
        self.bound += reference.bound
        for index, results in enumerate(trial.results):
            agrees = reference.agrees(index, results)
            self.outcome["compared"] += agrees is not None
            self.outcome["differing"] += agrees is False
            self.outcome["reordered"] += _overtaken(reference.links[index], results)
        if trial.state is not None and reference.serial.state == reference.again.state:
            self.outcome["states_compared"] += 1
            self.outcome["states_differing"] += trial.state != reference.serial.state

    def to_json(self, *, comparable: bool) -> dict[str, Any]:
        """Times are in seconds. `comparable` is whether equal results mean an equal outcome."""
        outcome, wall = self.outcome, sum(run["wall"] for run in self.runs)
        equal: bool | None = not (outcome["differing"] or outcome["states_differing"])
        if equal and not (comparable and (outcome["compared"] or outcome["states_compared"])):
            equal = None
        counts = ("compared", "differing", "reordered", "states_compared", "states_differing")
        calls = self.execution.calls or 1
        return {
            "name": self.name,
            "label": self.label,
            **percentiles(self.seconds),
            "mean": fmean(self.seconds),
            "spread": {
                name: [extreme(run[name] for run in self.runs) for extreme in (min, max)]
                for name in ("p50", "p95", "p99", "wall")
            },
            "wall": wall / len(self.runs),
            "throughput": len(self.seconds) / wall if wall else None,
            "over_bound": sum(self.seconds) / self.bound - 1 if self.bound else None,
            "waits": {c: s / calls for c, s in self.waits.items()} if self.knows_waits else None,
            "equals_serial": equal,
            "outcome": {name: outcome[name] for name in counts},
            "execution": self.execution.to_json(),
            "runs": self.runs,
        }
