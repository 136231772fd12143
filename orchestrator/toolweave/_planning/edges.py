"""A batch's edges spelled out, for plans and span links.

The scheduler needs none of this. An edge that is implied by a write in between is left out, so a
thousand edits of one file are a chain and not half a million edges.
"""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from .._base.text import shorten
from .._scheduling.claim_table import EXCLUSIVE, Lane, lanes_entered, lanes_opposed
from .._scheduling.claims import READ, WRITE, Claim
from .._scheduling.keys import ALL_WRITES, describe
from .job import Job


class Edge(NamedTuple):
    """Why one job waits for another.

    Attributes:
        source: The job that is waited for.
        kind: `data` if its value is used, `precondition` if it must succeed, else `resource`.
        claims: For a resource edge, the source's claim and the target's that conflict.
    """

    source: Job
    kind: str
    claims: tuple[Claim, Claim] | None = None


def direct_edges(job: Job) -> dict[Job, Edge]:
    """The edges into `job` that do not come from claims, by their sources."""
    edges = {one: Edge(one, "precondition") for one in job.preconditions if job.writes}
    return edges | {one: Edge(one, "data") for one in job.sources}


def describe_edge(edge: Edge, job: Job) -> str:
    """An edge into `job` in words, such as `both write order:7`."""
    source = edge.source.position
    if edge.claims is None:
        relation = "uses the value of" if edge.kind == "data" else "needs the success of"
        return f"{job.position} {relation} {source}"
    (theirs, their_mode), (ours, our_mode) = edge.claims
    if ALL_WRITES in (theirs, ours):
        alone = source if edge.source.alone else job.position
        return f"{alone} keeps its order with every write (approval or serial_writes)"
    their_key, our_key = (shorten(describe(key), 200) for key in (theirs, ours))
    if theirs == ours and their_mode == our_mode:
        return f"both {our_mode.removesuffix('s')} {our_key}"
    return f"{source} {their_mode} {their_key}, {job.position} {our_mode} {our_key}"


class Edges:
    """Finds the edges into each job of a batch, as the jobs are added.

    Args:
        limit: At most this many edges for each claim, to the nearest jobs. With no limit, n writes
            before n reads of anything make n² edges.
    """

    def __init__(self, limit: int | None = None) -> None:
        self._limit = limit
        self._lanes: dict[Lane, dict[int, tuple[Job, Claim]]] = {}
        self._count = 0

    def add(self, job: Job) -> list[Edge]:
        """The edges into `job`, which comes after every job so far that it conflicts with."""
        edges = direct_edges(job)
        covered = {}
        for claim in job.claims:
            for number, other, theirs in islice(self._opposing(claim), self._limit):
                edges.setdefault(other, Edge(other, "resource", (theirs, claim)))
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
