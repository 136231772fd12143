"""Runs a turn's calls one at a time, in any order that keeps their references, and records them."""

import inspect
import re
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import networkx as nx
from opentelemetry.metrics import NoOpMeterProvider
from opentelemetry.trace import NoOpTracerProvider
from pydantic_core import to_jsonable_python

from toolweave import Call, MemoryJournal, Orchestrator, Request, Result, RunOptions
from toolweave.lowlevel import (
    FinishedBatch,
    Job,
    Reference,
    Shared,
    arguments_text,
    derive,
    engine_of,
    key_text,
    parse_arguments,
    retarget_references,
)

from ..files import InputError
from .watch import Seen, Watcher

Facts = dict[str, Any]
"""A JSON value as its leaves, each under its path, such as `state:orders/7/total`."""


class Turn:
    """A sample turn, and what its plan says.

    Attributes:
        number: Its place among the turns, from 1.
        calls: By position.
        needs: An edge from each call to those that use its value or need its success.
        order: The positions, in the order that gives the batch its meaning.
    """

    def __init__(
        self, number: int, calls: Sequence[Call], orchestrator: Orchestrator, options: RunOptions
    ) -> None:
        self.number = number
        self.calls = dict(enumerate(calls, 1))
        plan = orchestrator.plan(calls, **options).graph
        self.needs: nx.DiGraph[int] = nx.DiGraph()
        self.needs.add_nodes_from(plan)
        self.needs.add_edges_from(
            (a, b) for a, b, edge in plan.edges(data=True) if edge["kind"] != "resource"
        )
        # Or samples that a change of the tools has outdated would go on passing.
        for position, node in plan.nodes(data=True):
            if node["error"]:
                call = f"call {position} ({node['name']})"
                raise InputError(f"in turn {number}, {call} cannot run: {node['error']}")
        self.order = list(nx.lexicographical_topological_sort(plan))

    def renumbered(self, orchestrator: Orchestrator, order: Sequence[int]) -> Iterator[Call]:
        """The calls at these positions, with their references following them to their places."""
        places: dict[int | str, int] = {}

        def place_of(reference: Reference) -> int:
            return places[reference.target]

        for place, position in enumerate(order, 1):
            call = self.calls[position]
            if self.needs.in_degree(position):
                given = parse_arguments(arguments_text(call.arguments), orchestrator.sizes, True)
                arguments = retarget_references(orchestrator.tools[call.name], given, place_of)
                call = Call(call.id, call.name, arguments)
            places[position] = places[call.id] = place
            yield call


@dataclass(slots=True, eq=False)
class Watched:
    """A call that ran, or an item of an `[each]` call.

    Attributes:
        job: Its final arguments and claims.
        values: Its plain arguments as text, with the caller's `tenant`.
        changed: The paths in the state that differed after its call.
    """

    position: int
    job: Job
    values: Mapping[str, str]
    seen: Seen
    changed: Sequence[str] = ()

    def __str__(self) -> str:
        item = "" if self.job.item is None else f", item {self.job.item}"
        return f"call {self.position}{item} ({self.job.name})"


@dataclass(slots=True)
class TurnRun:
    """One run of some of a turn's calls.

    Attributes:
        results: By position in the turn.
        jobs: The same, each followed by the jobs of its items.
        watched: The calls whose tools ran, if the run was watched.
        scrub: Masks the secrets of those calls in a text.
    """

    turn: Turn
    results: dict[int, Result] = field(default_factory=dict)
    jobs: dict[int, list[Job]] = field(default_factory=dict)
    watched: list[Watched] = field(default_factory=list)
    scrub: Callable[[str], str] = str


@dataclass(frozen=True, slots=True)
class Runner:
    """The application's orchestrator, the options of its batches, and the hooks to its data."""

    orchestrator: Orchestrator
    options: RunOptions
    reset_hook: Callable[[], Any] | None
    state_hook: Callable[[], Any] | None

    async def reset(self) -> None:
        """Put the data back as it was."""
        await _call("reset", self.reset_hook)

    async def state(self) -> Facts:
        """The data as it is now, or nothing without a hook."""
        value = await _call("state", self.state_hook)
        try:
            return facts_of(to_jsonable_python(value, bytes_mode="hex"), "state:")
        except (TypeError, ValueError) as error:
            raise InputError(f"state must give something that JSON can hold: {error}") from None

    async def run(
        self, turn: Turn, order: Sequence[int], watcher: Watcher | None = None
    ) -> TurnRun:
        """Run the calls at these positions, each after the one before it has ended."""
        attempts: dict[tuple[int, int | None], tuple[Seen, dict[str, str]]] = {}

        async def watch(request: Request, call_next: Callable[[], Awaitable[Any]]) -> Any:
            assert watcher is not None
            where = request.position, request.item
            with watcher.attempt(*attempts.setdefault(where, (Seen(), _values_of(request)))):
                return await call_next()

        finished: list[FinishedBatch] = []
        middleware = engine_of(self.orchestrator).middleware
        copy = derive(
            self.orchestrator,
            # Its own cache and listeners, and one slot, for the items of an `[each]` call.
            shared=Shared(1, 1, listeners=[finished.append]),
            approve=lambda _: True,
            journal=MemoryJournal(),
            coordinator=None,
            tracer_provider=NoOpTracerProvider(),
            meter_provider=NoOpMeterProvider(),
            # Innermost, since what the application's middleware logs is not the tool's doing.
            middleware=(*middleware, watch) if watcher else middleware,
        )
        run, changed = TurnRun(turn), {}
        async with copy.open(**self.options) as batch:
            for position, call in zip(order, turn.renumbered(copy, order), strict=True):
                before = await self.state() if watcher else {}
                run.results[position] = await batch.submit(call)
                if watcher and (paths := differences(before, after := await self.state())):
                    moving = set(differences(after, await self.state()))  # a clock, say
                    changed[position] = [path for path in paths if path not in moving]
        run.scrub = finished[-1].info.secrets.scrub
        for place, (position, record) in enumerate(zip(order, finished[-1].calls, strict=True), 1):
            run.jobs[position] = [one.job for one in (record, *(record.items or ()))]
            for job in run.jobs[position]:
                if (place, job.item) in attempts:
                    seen, values = attempts[place, job.item]
                    paths = changed.get(position, [])
                    run.watched.append(Watched(position, job, values, seen, paths))
        return run


def _values_of(request: Request) -> dict[str, str]:
    caller = request.caller
    tenant = (
        caller.get("tenant") if isinstance(caller, Mapping) else getattr(caller, "tenant", None)
    )
    given = {"tenant": tenant, "tenant_id": tenant, **request.arguments}
    return {
        name: key_text(value)
        for name, value in given.items()
        if value is not None and not isinstance(value, bool | list | dict)
    }


async def _call(name: str, hook: Callable[[], Any] | None) -> Any:
    try:
        value = hook and hook()
        return await value if inspect.isawaitable(value) else value
    except Exception as error:
        raise InputError(f"{name} raised {type(error).__name__}: {error}") from error


def facts_of(value: Any, prefix: str) -> Facts:
    """The leaves of a JSON value, under paths that start with `prefix`."""
    facts, stack = {}, [("", value)]
    while stack:
        path, value = stack.pop()
        if value and isinstance(value, dict | list):
            parts = value.items() if isinstance(value, dict) else enumerate(value)
            stack += reversed([(f"{path}/{name}", part) for name, part in parts])
        else:
            facts[prefix + path[1:]] = repr(value)  # as text, NaN equals itself and 1 is not True
    return facts


def differences(one: Facts, other: Facts) -> list[str]:
    """The paths at which two values differ."""
    paths = [path for path in one | other if one.get(path) != other.get(path)]
    # That a list is no longer empty says nothing beside what is now in it.
    above = {
        path[: cut.end()].rstrip("/") for path in paths for cut in re.finditer("[:/]", path[:-1])
    }
    return [path for path in paths if path not in above]
