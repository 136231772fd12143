"""The long-lived object that a host runs its batches through."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from copy import copy
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Self, Unpack, cast

from ._base.calls import Call, Decisions, Results
from ._base.errors import listing
from ._base.options import ResumeOptions, RunOptions, Sizes
from ._execution.batch import Batch
from ._execution.cache import Flights
from ._execution.feed import Calls, feed, outcome, reopen
from ._execution.run import Run
from ._journal.protocol import Journal, MemoryJournal
from ._loop.backend import run_blocking
from ._permissions.policy import Approver, Policy
from ._planning.job import Job
from ._planning.plan import Plan
from ._planning.planner import Planner
from ._planning.references.instructions import INSTRUCTIONS
from ._scheduling.claim_table import ClaimTable
from ._scheduling.coordinator import Coordinator
from ._scheduling.gate_request import GateRequest
from ._scheduling.limit import Capacity, Need, require_count, require_positive
from ._tools.tool import AnyTool, Tool, tool

if TYPE_CHECKING:
    from opentelemetry.metrics import MeterProvider
    from opentelemetry.trace import TracerProvider


class Orchestrator:
    """Runs batches of calls to these tools. Share one among all requests and threads.

    Args:
        concurrency: How many calls may run at once, over all batches.
        threads: How many sync calls may. 256, or `concurrency` if that is more.
        serial_writes: All the writes of a batch keep their order, whatever their keys.
        read_only: No write is offered or run.
        policy: Rules on each call: "allow", "deny" or "ask", alone or paired with a reason.
        approve: Decides on calls that need approval. Without it, their batch pauses.
        approval_ttl: Seconds for which a paused call can be approved.
        record_content: Put arguments, values and error text on spans.
        max_calls: Per batch, counting the items of `[each]` calls.
        max_items: Per `[each]` call.
        max_depth: Levels of nesting in arguments.
        max_argument_size: Characters of a call's arguments as written.
        max_resolved_size: Characters that references may put into one call.
        max_batch_size: Characters that references may put into all of a batch's calls.
    """

    instructions = INSTRUCTIONS
    """Tells a model how to write references, for a system prompt."""

    def __init__(
        self,
        tools: Iterable[Callable[..., Any]] = (),
        *,
        concurrency: int | None = None,
        threads: int | None = None,
        serial_writes: bool = False,
        read_only: bool = False,
        policy: Policy | None = None,
        approve: Approver | None = None,
        approval_ttl: float = 24 * 3600,
        journal: Journal | None = None,
        coordinator: Coordinator | None = None,
        tracer_provider: "TracerProvider | None" = None,
        meter_provider: "MeterProvider | None" = None,
        record_content: bool = False,
        max_calls: int = 10_000,
        max_items: int = 1_000,
        max_depth: int = 64,
        max_argument_size: int = 4_000_000,
        max_resolved_size: int = 16_000_000,
        max_batch_size: int = 256_000_000,
    ) -> None:
        sizes = {
            "max_calls": max_calls,
            "max_items": max_items,
            "max_depth": max_depth,
            "max_argument_size": max_argument_size,
            "max_resolved_size": max_resolved_size,
            "max_batch_size": max_batch_size,
        }
        require_count(concurrency=concurrency, threads=threads, **sizes)
        require_positive(approval_ttl=approval_ttl)
        if max_depth > 190:
            raise ValueError("max_depth can be at most 190, which is as deep as the parser goes")
        for name, hook in (("approve", approve), ("policy", policy)):
            if hook is not None and not callable(hook):
                raise TypeError(f"{name}= takes a function of the request")
        self.sizes = Sizes(**sizes)
        self.concurrency = concurrency
        self.threads = threads or max(256, concurrency or 0)
        self.serial_writes, self.read_only = serial_writes, read_only
        self.policy, self.approve, self.approval_ttl = policy, approve, approval_ttl
        # Until such a policy has ruled on a write, that write may need approval.
        self._policy_asks = policy is not None
        self.journal: Journal = MemoryJournal() if journal is None else journal
        self.coordinator = coordinator
        self.tracer_provider, self.meter_provider = tracer_provider, meter_provider
        self.record_content = record_content
        self.observers: list[Callable[[Run], None]] = []
        """Each is shown every finished run. The harness's recorder is one."""
        self._table: ClaimTable[GateRequest] = ClaimTable()
        self._slot = [Need(Capacity(concurrency=concurrency), None, 1)] if concurrency else []
        self._thread = [Need(Capacity(concurrency=self.threads), None, 1)]
        self._cache: Flights | None = None
        self._register(tools)

    def _register(self, given: Iterable[Callable[..., Any]]) -> None:
        tools: dict[str, AnyTool] = {}
        for one in given:
            one = one if isinstance(one, Tool) else tool(one)
            if one.unbound:
                raise TypeError(f"tool '{one.name}' is a method; take it from an instance")
            if tools.setdefault(one.name, one) is not one:
                raise ValueError(f"two tools are named '{one.name}'; give one another name=")
        self.tools: Mapping[str, AnyTool] = MappingProxyType(tools)
        self._needs = {
            name: self._slot + ([] if one.is_async or one.thread else self._thread)
            for name, one in tools.items()
        }
        # What no tool uses, no batch pays for.
        every = tools.values()
        self._limited = any(self._needs.values()) or any(one.needs for one in every)
        self._names_files = any(one.declaration.names_files for one in every)
        self._has_secrets = any(t.secrets or t.sensitive or t.returns_secrets for t in every)
        self._orders_writes = bool(
            self.serial_writes or self._policy_asks or any(t.confirm or t.untrusted for t in every)
        )
        if self._cache is None and any(one.cache for one in every):
            self._cache = Flights()

    def with_tools(self, tools: Iterable[Callable[..., Any]]) -> Self:
        """An orchestrator of other tools that shares this one's claims, limits and settings."""
        self._cache = self._cache or Flights()  # a write on either side must reach it
        other = copy(self)
        other._register(tools)
        return other

    def offered(
        self, only: Collection[str] | None = None, untrusted: bool = False
    ) -> list[AnyTool]:
        """The tools to show a model, given the same `only` and `untrusted` as `run`."""
        tools = list(self.tools.values())
        if only is not None:
            wanted = {only} if isinstance(only, str) else set(only)
            if unknown := wanted.difference(self.tools, *(one.tags for one in tools)):
                raise ValueError(f"only= names no tool and no tag: {listing(sorted(unknown))}")
            tools = [one for one in tools if one.name in wanted or one.tags & wanted]
        return [
            one
            for one in tools
            if (one.read_only or not self.read_only) and not (untrusted and one.sensitive)
        ]

    def plan(self, calls: Iterable[Call], *, caller: Any = None, deps: Any = None) -> Plan:
        """What each call would wait for. Runs nothing."""
        return Plan(Planner(self, caller, deps, None).whole(list(calls)))

    async def run(self, calls: Calls, **options: Unpack[RunOptions]) -> Results:
        """Run a batch, and answer every call."""
        if options:
            _check(options, RunOptions)
        run = Run(self, options)
        feed(run, calls)
        return await outcome(run)

    def run_sync(self, calls: Calls, **options: Unpack[RunOptions]) -> Results:
        """`run`, for a thread with no event loop. Claims and limits hold among threads."""
        return run_blocking(self.run(calls, **options))

    def start(self, calls: Calls, **options: Unpack[RunOptions]) -> Batch:
        """`run`, with events and a way to cancel. Use it in `async with`."""
        _check(options, RunOptions)
        return Batch(lambda: Run(self, options), calls)

    async def resume(
        self, results_id: str, decisions: Decisions, **options: Unpack[ResumeOptions]
    ) -> Results:
        """Continue a paused batch with decisions on some or all of its pending calls.

        Raises:
            LookupError: The journal has no such batch.
            PermissionError: It is another caller's.
            ValueError: A decision is on a call that did not ask for approval.
        """
        _check(options, ResumeOptions)
        run = Run(self, cast(RunOptions, options))
        await reopen(run, results_id, decisions)
        return await outcome(run)

    def _offered_names(self, options: RunOptions) -> Collection[str] | None:
        if not options and not self.read_only:
            return None
        only, untrusted = options.get("only"), options.get("untrusted", False)
        if only is None and not untrusted and not self.read_only:
            return None
        return dict.fromkeys(one.name for one in self.offered(only, untrusted))

    def _may_queue(self, ready: Sequence[Job], calls: int) -> bool:
        if self._slot or any(job.needs for job in ready):
            return True
        return calls > self.threads and any(self._needs[job.name] for job in ready)


def _check(options: Mapping[str, object], kind: type) -> None:
    for name in options:
        if name not in kind.__annotations__:
            raise TypeError(f"there is no option '{name}'; use {listing(kind.__annotations__)}")
