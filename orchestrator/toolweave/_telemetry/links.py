"""Which earlier calls a call's span links to."""

from collections.abc import Sequence

from .._planning.edges import Edge, Edges, direct_edges
from .._planning.job import Job
from .._planning.records import CallRecord
from .._scheduling.claims import READ

MAX_LINKS = 128  # the SDK's own default


class Links:
    """Finds the edges into the calls of one batch, as each leaves the scheduler's table.

    Reads cannot conflict with each other, nor a lone call with itself. So claims are indexed only
    once there are two calls and one of them writes.
    """

    __slots__ = ("_edges", "_has_write", "_unindexed")

    def __init__(self) -> None:
        self._edges: Edges | None = None
        self._has_write = False
        self._unindexed: list[Job] = []

    def into(self, call: CallRecord) -> Sequence[Edge]:
        """The edges into a call. Every earlier call that it conflicts with has been given."""
        job = call.job
        if call.items is None:  # an `[each]` call has handed its claims to its items
            for _, mode in job.claims:
                if mode != READ:
                    self._has_write = True
            if self._has_write and self._unindexed:
                return self._indexed().add(job)
            self._unindexed.append(job)
        return list(direct_edges(job).values()) if job.sources or job.preconditions else ()

    def _indexed(self) -> Edges:
        if self._edges is None:
            self._edges = Edges(MAX_LINKS)
            for earlier in self._unindexed:
                self._edges.add(earlier)
        return self._edges
