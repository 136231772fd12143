"""What a batch would do, without running any of it."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from .._base.errors import shorten
from .._scheduling.claims import ALL_WRITES, describe
from .edges import Edge, Edges
from .job import Job

if TYPE_CHECKING:
    import networkx as nx


class Plan:
    """A batch's calls and the edges between them.

    A key that awaits a reference appears widened, so a run may overlap more than its plan shows.
    """

    def __init__(self, jobs: Sequence[Job]) -> None:
        self._jobs = jobs

    @cached_property
    def graph(self) -> "nx.DiGraph[int]":
        """Nodes are positions, with `id`, `name` and `error`. Edges have `kind` and `reason`."""
        import networkx as nx

        graph: nx.DiGraph[int] = nx.DiGraph()
        for job in sorted(self._jobs, key=lambda job: job.position):
            error = job.refusal and f"{job.refusal.code}: {job.refusal.message}"
            graph.add_node(job.position, id=job.call.id, name=job.name, error=error)
        edges = Edges()
        for job in self._jobs:
            for edge in edges.add(job):
                source = edge.source.position
                graph.add_edge(source, job.position, kind=edge.kind, reason=reason(edge, job))
        return graph

    def critical_path(self) -> list[int]:
        """The positions along the chain with the most calls."""
        import networkx as nx

        return nx.dag_longest_path(self.graph)

    def explain(self) -> str:
        """Each call, and what it waits for."""
        lines = []
        for position, node in self.graph.nodes(data=True):
            incoming = sorted(self.graph.pred[position].items())
            notes = [f"waits for {source}: {edge['reason']}" for source, edge in incoming]
            if node["error"]:
                notes = [f"will not run: {node['error']}"]
            head = f"{position} {shorten(str(node['name']))}"
            lines += [_printable(f"{head} {note}") for note in notes or ["waits for nothing"]]
        return "\n".join(lines)

    def to_mermaid(self) -> str:
        """A flowchart: data edges are solid, resource edges dotted."""
        lines = ["flowchart LR"]
        for position, node in self.graph.nodes(data=True):
            name = str(node["name"])
            lines.append(f'    c{position}["{position} {_label(name)}"]')
        for source, target, edge in self.graph.edges(data=True):
            arrow = "-->" if edge["kind"] == "data" else "-.->"
            lines.append(f'    c{source} {arrow}|"{_label(edge["reason"])}"| c{target}')
        return "\n".join(lines)


def reason(edge: Edge, job: Job) -> str:
    source = edge.source.position
    if edge.claims is None:
        return f"{job.position} uses the value of {source}"
    (theirs, their_mode), (ours, our_mode) = edge.claims
    if ALL_WRITES in (theirs, ours):
        alone = source if edge.source.alone else job.position
        return f"{alone} keeps its order with every write (approval or serial_writes)"
    their_key, our_key = (shorten(describe(key), 200) for key in (theirs, ours))
    if theirs == ours and their_mode == our_mode:
        return f"both {our_mode.removesuffix('s')} {our_key}"
    return f"{source} {their_mode} {their_key}, {job.position} {our_mode} {our_key}"


def _printable(text: str) -> str:
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def _label(text: str) -> str:
    """Mermaid reads `#35;` as a character, so nothing a model wrote can end the label."""
    plain = " _-.,/()"
    return "".join(
        char if char.isalnum() or char in plain else f"#{ord(char)};"
        for char in _printable(shorten(text, 200))
    )
