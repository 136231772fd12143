"""A batch's edges spelled out, for plans, span links and priorities.

The scheduler needs none of this. An edge that is implied by a write in between is left out, so a
thousand edits of one file are a chain and not half a million edges.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .._scheduling.claim_table import EXCLUSIVE, Lane, lanes_entered, lanes_opposed
from .._scheduling.claims import READ, WRITE, Claim
from .job import Job


class Edge(NamedTuple):
    """`claims` are the source's and the target's that conflict. A data edge has none."""

    source: Job
    claims: tuple[Claim, Claim] | None = None

    @property
    def kind(self) -> str:
        return "resource" if self.claims else "data"


class Edges:
    def __init__(self) -> None:
        self._lanes: dict[Lane, dict[int, tuple[Job, Claim]]] = {}
        self._count = 0

    def add(self, job: Job) -> list[Edge]:
        """The edges into `job`, which comes after every job added so far."""
        edges = {source: Edge(source) for source in job.sources}
        covered = {}
        for claim in job.claims:
            for number, other, theirs in self._opposing(claim):
                edges.setdefault(other, Edge(other, (theirs, claim)))
                if _stands_for(claim, theirs):
                    covered[number] = theirs
        for number, theirs in covered.items():
            for lane in lanes_entered([theirs]):
                del self._lanes[lane][number]
        for claim in job.claims:
            self._count += 1
            for lane in lanes_entered([claim]):
                self._lanes.setdefault(lane, {})[self._count] = job, claim
        return list(edges.values())

    def _opposing(self, claim: Claim) -> Iterator[tuple[int, Job, Claim]]:
        lanes = [(lane, held) for lane in lanes_opposed([claim]) if (held := self._lanes.get(lane))]
        latest = [next(reversed(held.items())) for lane, held in lanes if lane[1] == EXCLUSIVE]
        floor = max((n for n, (_, theirs) in latest if _stands_for(theirs, claim)), default=0)
        for _, held in lanes:
            for number, (other, theirs) in reversed(held.items()):
                if number < floor:
                    break
                yield number, other, theirs


def _stands_for(wide: Claim, narrow: Claim) -> bool:
    """Whether all that conflicts with `narrow` conflicts with `wide` too."""
    (key, mode), (inner, inner_mode) = wide, narrow
    return mode != READ and inner[: len(key)] == key and (mode == WRITE or inner_mode != WRITE)


def rank_by_chain(jobs: Sequence[Job]) -> None:
    """Set each job's priority to the expected seconds of the longest chain that starts with it."""
    latencies = [job.tool.latency if hasattr(job, "tool") else 0.0 for job in jobs]
    seen = [latency for latency in latencies if latency]
    typical = sum(seen) / len(seen) if seen else 1.0
    # Going backwards, each lane remembers its longest chain. Edges could number in the millions.
    longest: dict[Lane, float] = {}
    behind: dict[Job, float] = {}
    for job, latency in zip(reversed(jobs), reversed(latencies), strict=True):
        chains = [longest.get(lane, 0.0) for lane in lanes_opposed(job.claims)]
        job.priority = max([behind.get(job, 0.0), *chains]) + (latency or typical)
        for lane in lanes_entered(job.claims):
            longest[lane] = max(longest.get(lane, 0.0), job.priority)
        for source in job.sources:
            behind[source] = max(behind.get(source, 0.0), job.priority)
