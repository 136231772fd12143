"""What a batch would do, without running any of it."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from operator import attrgetter
from typing import TYPE_CHECKING

from .._base.text import printable, shorten
from .._scheduling.claim_table import Lane, lanes_entered, lanes_opposed
from .._scheduling.claims import Claim
from .edges import Edge, Edges, describe_edge, direct_edges
from .job import Job

if TYPE_CHECKING:
    import networkx as nx

_SHOWN = 20
"""How many of the calls that one call waits for are put into words or drawn."""


class Plan:
    """A batch's calls and the edges between them, from `Orchestrator.plan`.

    A key that awaits a reference appears widened, so a run may overlap more than its plan shows.

    Example:
        ```python
        print(orchestrator.plan(calls).explain())
        ```
    """

    def __init__(self, jobs: Sequence[Job]) -> None:
        self._jobs = jobs

    @property
    def claims(self) -> list[Claim]:
        """All that the calls which can run would touch, as pairs of a key and a mode."""
        return list({claim: None for job in self._jobs if not job.refusal for claim in job.claims})

    @cached_property
    def graph(self) -> "nx.DiGraph[int]":
        """Nodes are positions, with `id`, `name` and `error`. Edges have `kind` and `reason`.

        The `kind` is "data", "resource" or "precondition". An edge that follows from a write in
        between is left out.
        """
        import networkx as nx

        graph: nx.DiGraph[int] = nx.DiGraph()
        incoming = list(self._incoming(None))
        for job, _ in incoming:
            graph.add_node(job.position, id=job.call.id, name=job.name, error=_error(job))
        for job, edges in incoming:
            for edge in edges:
                reason = describe_edge(edge, job)
                graph.add_edge(edge.source.position, job.position, kind=edge.kind, reason=reason)
        return graph

    def critical_path(self) -> list[int]:
        """The positions along the chain with the most calls."""
        # Each lane remembers the longest chain that ends in it, so no edge is spelled out.
        longest: dict[Lane, Job] = {}
        length: dict[Job, int] = {}
        before: dict[Job, Job | None] = {}
        for job in self._jobs:
            ahead = [longest[lane] for lane in lanes_opposed(job.claims) if lane in longest]
            before[job] = best = max(
                [*direct_edges(job), *ahead], key=length.__getitem__, default=None
            )
            length[job] = 1 if best is None else length[best] + 1
            for lane in lanes_entered(job.claims):
                if lane not in longest or length[longest[lane]] < length[job]:
                    longest[lane] = job
        path = []
        last = max(length, key=length.__getitem__, default=None)
        while last is not None:
            path.append(last.position)
            last = before[last]
        return path[::-1]

    def explain(self) -> str:
        """Each call and what it waits for, a line for each of the nearest 20."""
        lines = []
        for job, edges in self._incoming(_SHOWN + 1):
            notes = [
                f"waits for {edge.source.position}: {describe_edge(edge, job)}"
                for edge in edges[-_SHOWN:]
            ]
            if len(edges) > _SHOWN:
                notes.append("waits for earlier calls too")
            if error := _error(job):
                notes = [f"will not run: {error}"]
            head = f"{job.position} {shorten(str(job.name))}"
            lines += [printable(f"{head} {note}") for note in notes or ["waits for nothing"]]
        return "\n".join(lines)

    def to_mermaid(self) -> str:
        """A flowchart with the nearest 20 edges into each call. Only data edges are solid."""
        nodes, arrows = [], []
        for job, edges in self._incoming(_SHOWN):
            nodes.append(f'    c{job.position}["{job.position} {_label(str(job.name))}"]')
            for edge in edges[-_SHOWN:]:
                arrow = "-->" if edge.kind == "data" else "-.->"
                label = _label(describe_edge(edge, job))
                arrows.append(f'    c{edge.source.position} {arrow}|"{label}"| c{job.position}')
        return "\n".join(["flowchart LR", *nodes, *arrows])

    def _incoming(self, limit: int | None) -> Iterator[tuple[Job, list[Edge]]]:
        """Each job with the edges into it, both by position."""
        edges = Edges(limit)
        found = {job: edges.add(job) for job in self._jobs}
        for job in sorted(found, key=attrgetter("position")):
            yield job, sorted(found[job], key=attrgetter("source.position"))


def _error(job: Job) -> str | None:
    return None if job.refusal is None else f"{job.refusal.code}: {job.refusal.message}"


def _label(text: str) -> str:
    """Mermaid reads `#35;` as a character, so nothing a model wrote can end the label."""
    plain = " _-.,/()"
    return "".join(
        char if char.isalnum() or char in plain else f"#{ord(char)};"
        for char in printable(shorten(text, 200))
    )
