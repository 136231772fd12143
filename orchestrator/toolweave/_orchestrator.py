"""The long-lived object that an application runs its batches through."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Self, Unpack, cast

from ._base.calls import Call
from ._base.options import ResumeOptions, RunOptions, Sizes
from ._base.requests import Approver, Decisions, Middleware, Policy, Request
from ._base.results import Results
from ._base.text import listing
from ._execution import nested
from ._execution.batch import Batch
from ._execution.engine import Engine, Shared, register
from ._execution.feed import Calls, feed
from ._execution.lifetime import Lifetime
from ._execution.open_batch import OpenBatch
from ._execution.run import Run
from ._journal.ids import check_id
from ._journal.memory import MemoryJournal
from ._journal.protocol import Journal
from ._loop.backend import current_time
from ._loop.blocking import run_blocking
from ._planning.config import Config
from ._planning.plan import Plan
from ._planning.planner import Planner
from ._planning.references.instructions import INSTRUCTIONS
from ._scheduling.coordinator import Coordinator
from ._scheduling.gate import GATE
from ._scheduling.limit import require_count, require_positive
from ._scheduling.statistics import Statistics
from ._tools.tool import AnyTool

if TYPE_CHECKING:
    from opentelemetry.metrics import MeterProvider
    from opentelemetry.trace import TracerProvider


class Orchestrator:
    """Runs batches of calls to a set of tools. Share one among all requests and threads.

    Example:
        ```python
        orchestrator = Orchestrator([get_order, refund], concurrency=32)
        results = await orchestrator.run([Call("a", "get_order", {"order_id": 7})], caller="ann")
        ```

    Args:
        tools: Made with `tool`. A plain function is a tool that declares nothing.
        concurrency: How many calls may run at once, over all batches.
        threads: How many sync calls may. 256, or `concurrency` if that is more.
        serial_writes: All the writes of a batch keep their order, whatever their keys.
        read_only: No write is offered or run.
        policy: Rules on each call: "allow", "deny" or "ask", alone or paired with a reason.
        approve: Decides on calls that need approval. Without it, their batch pauses.
        approval_ttl: Seconds for which a paused call can be approved.
        middleware: Functions `async def fn(request, call_next)` that run around each attempt at a
            call, the first outermost. `await call_next()` gives the tool's value or raises.
        journal: Keeps paused batches, keyed batches and audit records. By default, in memory.
        coordinator: Makes claims and named limits hold across processes.
        tracer_provider: OpenTelemetry's, in place of the global one.
        meter_provider: Likewise, for metrics.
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
        middleware: Sequence[Middleware] = (),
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
        if not isinstance(middleware, Sequence) or not all(map(callable, middleware)):
            raise TypeError("middleware= takes a list of `async def fn(request, call_next)`")
        flags = {
            "serial_writes": serial_writes,
            "read_only": read_only,
            "record_content": record_content,
        }
        for name, flag in flags.items():
            if not isinstance(flag, bool):
                raise TypeError(f"{name}= takes True or False, not {type(flag).__name__}")
        config = Config(
            register(tools),
            Sizes(**sizes),
            policy_asks=policy is not None,
            approval_ttl=approval_ttl,
            **flags,
        )
        self._engine = Engine(
            config,
            Shared(concurrency, threads or max(256, concurrency or 0)),
            policy,
            approve,
            tuple(middleware),
            MemoryJournal() if journal is None else journal,
            journal is not None,
            coordinator,
            tracer_provider,
            meter_provider,
        )
        self._make_run: Callable[..., Lifetime] = Run

    @property
    def tools(self) -> Mapping[str, AnyTool]:
        """Its tools, by name."""
        return self._engine.config.tools

    @property
    def journal(self) -> Journal:
        """Its journal, from which to read audit records."""
        return self._engine.journal

    @property
    def sizes(self) -> Sizes:
        """Its size limits, such as `max_calls`."""
        return self._engine.config.sizes

    def with_tools(self, tools: Iterable[Callable[..., Any]]) -> Self:
        """An orchestrator of other `tools` that shares this one's claims, limits and settings."""
        other, engine = copy(self), self._engine
        other._engine = replace(engine, config=replace(engine.config, tools=register(tools)))
        return other

    def offered(
        self, only: Collection[str] | None = None, untrusted: bool = False
    ) -> list[AnyTool]:
        """The tools to show a model, given the same `only` and `untrusted` as `run`."""
        return self._engine.config.offered(only, untrusted)

    def plan(self, calls: Iterable[Call], **options: Unpack[RunOptions]) -> Plan:
        """What each of the `calls` would wait for under the `options` of `run`. Runs nothing."""
        check_options(options, RunOptions)
        return Plan(Planner(self._engine.config, options).add(list(calls)))

    async def run(self, calls: Calls, **options: Unpack[RunOptions]) -> Results:
        """Run a batch, and answer every call.

        Args:
            calls: An iterable of calls, or an async one that yields them as a model writes them.
            options: `caller`, `deps`, `timeout`, `key` and the others of `RunOptions`.
        """
        if options:
            check_options(options, RunOptions)
        run = self._make_run(self._engine, options)
        feed(run, calls)
        return await run.outcome()

    def run_sync(self, calls: Calls, **options: Unpack[RunOptions]) -> Results:
        """`run`, for code that is not async. Claims and limits hold among threads."""
        return run_blocking(self.run(calls, **options))

    def start(self, calls: Calls, **options: Unpack[RunOptions]) -> Batch:
        """`run`, with events and a way to cancel. Use it in `async with`."""
        check_options(options, RunOptions)
        return Batch(partial(self._make_run, self._engine, options), partial(feed, calls=calls))

    def open(self, **options: Unpack[RunOptions]) -> OpenBatch:
        """A batch to `submit` calls to one by one, with the `options` of `run`. Use `async with`.

        Example:
            ```python
            async with orchestrator.open(caller=ann) as batch:
                order = await batch.submit(Call("a", "get_order", {"order_id": 7}))
            ```
        """
        check_options(options, RunOptions)
        return OpenBatch(partial(self._local_run, options))

    async def resume(
        self, results_id: str, decisions: Decisions, **options: Unpack[ResumeOptions]
    ) -> Results:
        """Continue a paused batch with decisions on some or all of its pending calls.

        Example:
            ```python
            decisions = {request.key: ask_someone(request) for request in results.pending}
            results = await orchestrator.resume(results.id, decisions, caller=ann)
            ```

        Args:
            results_id: The `id` of the batch's results.
            decisions: True, False or a `Decision`, each under its request's `key`.
            options: The batch's own `caller`, and `deps` or a `timeout` for this run.

        Raises:
            LookupError: The journal has no such batch.
            PermissionError: It is another caller's.
            ValueError: A decision is on a call that did not ask for approval.
        """
        run = self._resumed_run(results_id, options)
        await run.reopen(decisions)
        return await run.outcome()

    def resume_sync(
        self, results_id: str, decisions: Decisions, **options: Unpack[ResumeOptions]
    ) -> Results:
        """`resume` for code that is not async. It takes `results_id`, `decisions`, `options`."""
        return run_blocking(self.resume(results_id, decisions, **options))

    def start_resume(
        self, results_id: str, decisions: Decisions, **options: Unpack[ResumeOptions]
    ) -> Batch:
        """`resume`, with events and a way to cancel. Use it in `async with`."""
        make_run = partial(self._resumed_run, results_id, options)
        return Batch(make_run, lambda run: run.reopen(decisions))

    async def pending(self, caller: Any = None) -> list[Request]:
        """The requests for approval that wait in the journal, each with its `batch_id`.

        Args:
            caller: List only this caller's. Without it, each request's `caller` is the text by
                which audit records know its caller, with that caller's `id` and `tenant` as
                attributes.
        """
        return await nested.pending(self._engine, caller)

    def statistics(self) -> Statistics:
        """Which calls hold claims and limits now, and which wait for them, over all batches."""
        return GATE.statistics(self._engine.shared, current_time())

    def _resumed_run(self, results_id: str, options: ResumeOptions) -> Lifetime:
        check_options(options, ResumeOptions)
        check_id(results_id)
        return self._make_run(self._engine, cast(RunOptions, options), results_id)

    def _local_run(self, options: RunOptions, batch_id: str | None = None) -> Run:
        if self._make_run is not Run:
            raise TypeError(
                "an open batch, as scripts and agent frameworks use, runs its calls in this "
                "process; use the orchestrator that the workers have"
            )
        return Run(self._engine, options, batch_id)


def check_options(options: Mapping[str, object], kind: Any) -> None:
    """Refuse a keyword that is not among the fields of `kind`."""
    if not kind.__optional_keys__.issuperset(options):
        name = next(name for name in options if name not in kind.__optional_keys__)
        raise TypeError(f"there is no option '{name}'; use {listing(kind.__annotations__)}")
