"""All that the batches of one orchestrator share."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, NamedTuple

from .._base.requests import Approver, Middleware, Policy
from .._journal.protocol import Journal
from .._planning.config import Config
from .._planning.records import BatchInfo, CallRecord
from .._scheduling.coordinator import Coordinator
from .._scheduling.limit import Capacity, Need
from .._tools.tool import AnyTool, Tool, tool
from .cache import ResultCache


class FinishedBatch(NamedTuple):
    """What a listener is shown of a batch that has ended.

    Attributes:
        engine: Its orchestrator's settings.
        info: Which batch it was.
        calls: By position.
        seconds: From its start to its results.
        nested: It was started inside a tool of the same orchestrator.
        driver: The `name` that a driver gave it.
    """

    engine: "Engine"
    info: BatchInfo
    calls: Sequence[CallRecord]
    seconds: float
    nested: bool
    driver: str | None


@dataclass(slots=True, eq=False)
class Shared:
    """What an orchestrator has in common with those that `with_tools` makes from it.

    It also stands for them all at the gate, where their keys meet.

    Attributes:
        concurrency: How many calls may run at once, if that is limited.
        threads: How many sync calls may.
        ranks: When capacity is short, the longest chain goes first. Benchmarks switch this off.
        async_needs: What that means for every call at the gate.
        sync_needs: The same, for a call that takes a thread.
        listeners: Each is shown every batch as it ends.
        paused_inside: By id, how to resume the batches that paused inside tools.
    """

    concurrency: int | None
    threads: int
    ranks: bool = True
    async_needs: Sequence[Need] = ()
    sync_needs: Sequence[Need] = ()
    cache: ResultCache = field(default_factory=ResultCache)
    listeners: list[Callable[[FinishedBatch], None]] = field(default_factory=list)
    paused_inside: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.concurrency:
            self.async_needs = [Need(Capacity(concurrency=self.concurrency), None, 1)]
        self.sync_needs = [*self.async_needs, Need(Capacity(concurrency=self.threads), None, 1)]

    def needs_of(self, tool: AnyTool) -> Sequence[Need]:
        """The orchestrator's own slots and threads that a call of this tool takes."""
        return self.async_needs if tool.is_async or tool.thread else self.sync_needs


@dataclass(frozen=True, slots=True, eq=False)
class Engine:
    """An orchestrator's settings and state. `Orchestrator` describes the settings.

    Attributes:
        journal_chosen: The application gave the journal, and so knows how long it remembers.
    """

    config: Config
    shared: Shared
    policy: Policy | None
    approve: Approver | None
    middleware: Sequence[Middleware]
    journal: Journal
    journal_chosen: bool
    coordinator: Coordinator | None
    tracer_provider: Any
    meter_provider: Any


def register(given: Iterable[Callable[..., Any]]) -> Mapping[str, AnyTool]:
    """Tools by name. A plain function becomes a tool that declares nothing."""
    tools: dict[str, AnyTool] = {}
    for one in given:
        one = one if isinstance(one, Tool) else tool(one)
        if one.unbound:
            raise TypeError(f"tool '{one.name}' is a method; take it from an instance")
        if tools.setdefault(one.name, one) is not one:
            raise ValueError(f"two tools are named '{one.name}'; give one another name=")
    return MappingProxyType(tools)
