"""Puts a workload's batches through a peer.

The peer decides when each call starts. The call itself then runs alone on an orchestrator without
claims, so peers have the same validation, limits and retries as the other strategies. Peers have no
references: a call that needs a value goes in a later turn, and the model's time is not counted.
"""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import replace
from operator import attrgetter
from typing import Any

from toolweave import Call, Error, Result
from toolweave.lowlevel import Edges, Job, Planner, engine_of, gather_items
from toolweave_harness import peers

from .stage import Stage
from .strategies import arrange

SAFE = " safe"
_SKIPPED = Error("skipped", "A value that it uses did not come.")
_TURN: ContextVar[Callable[[int], Awaitable[str]]] = ContextVar("toolweave_peer_turn")


async def read(number: int) -> str:
    """Run a call that changes nothing."""
    return await _TURN.get()(number)


async def write(number: int) -> str:
    """Run a call that may change something."""
    return await _TURN.get()(number)


class PeerRunner:
    def __init__(self, strategy: str, stage: Stage) -> None:
        self._stage = stage
        safe = strategy.endswith(SAFE)
        peer = strategy.removesuffix(SAFE)
        self._drive = peers.driver(peer, [read, write], safe=safe, writes=["write"])
        self._host = arrange("gather", stage.host)
        # Planned beforehand, since a peer would not pay for it.
        self._plans = [self._plan(index) for index in range(len(stage))]

    def _plan(self, index: int) -> tuple[Planner, list[list[Job]]]:
        """Its jobs in as few turns as references allow, none before a call it conflicts with."""
        options: Any = self._stage.options
        planner = Planner(engine_of(self._stage.host).config, options)
        edges = Edges()
        turn_of: dict[Job, int] = {}
        turns: dict[int, list[Job]] = defaultdict(list)
        for job in planner.add(self._stage.calls(index)):
            after = [turn_of[edge.source] + (edge.kind == "data") for edge in edges.add(job)]
            turn_of[job] = max(after, default=0)
            turns[turn_of[job]].append(job)
        return planner, [turns[number] for number in sorted(turns)]

    async def warm_up(self) -> None:
        """A peer's first batch imports and builds things."""

        async def nothing(number: int) -> str:
            return ""

        _TURN.set(nothing)
        await self._drive([Call("a", "read", '{"number": 0}'), Call("b", "write", '{"number": 1}')])

    async def __call__(self, index: int) -> list[Result]:
        planner, turns = self._plans[index]
        began = asyncio.get_running_loop().time()
        if (stream := self._stage.stream(index)) is not None:
            async for _ in stream:  # a peer starts once the model has finished
                pass
        results: dict[Job, Result] = {}
        items: dict[Job, list[Job] | None] = {}
        for jobs in turns:
            items |= {job: _bind(planner, job, results) for job in jobs}
            due = [one for job in jobs for one in _leaves(job, items[job]) if one not in results]
            await self._turn(due, began, results)
            for job in jobs:
                if (parts := items[job]) is not None:
                    results[job] = _gathered(job, [results[one] for one in parts])
                if results[job].ok:
                    planner.provide(job, results[job].json)
        ordered = sorted(planner.jobs, key=attrgetter("order"))
        return [results[one] for job in ordered for one in (*(items[job] or ()), job)]

    async def _turn(self, jobs: list[Job], began: float, results: dict[Job, Result]) -> None:
        async def act(number: int) -> str:
            job = jobs[number]
            late = asyncio.get_running_loop().time() - began
            call = Call(job.call.id, job.name, job.given)
            # A value that was put in is never scanned again.
            (result,) = await self._host.run([call], references=False, **self._stage.options)
            results[job] = replace(result, started=result.started + late, ended=result.ended + late)
            return result.json

        _TURN.set(act)
        calls = [
            Call(f"call_{number}", "write" if job.writes else "read", f'{{"number": {number}}}')
            for number, job in enumerate(jobs)
        ]
        if calls:
            await self._drive(calls)


def _bind(planner: Planner, job: Job, results: dict[Job, Result]) -> list[Job] | None:
    """Fill in the job's references, as a model would write them. Returns its items, if any."""
    starved = not all(results[source].ok for source in job.sources)
    items = planner.bind(job) if job.sources and not starved else None
    for one in _leaves(job, items):
        if error := _SKIPPED if starved else one.refusal:
            results[one] = Result(one.call.id, one.name, one.position, error=error)
    return items


def _leaves(job: Job, items: list[Job] | None) -> list[Job]:
    return [job] if items is None else items


def _gathered(job: Job, items: list[Result]) -> Result:
    error = next((item.error for item in items if item.error), None)
    ended = max((item.ended for item in items), default=0.0)
    return gather_items(
        Result(job.call.id, job.name, job.position, error=error, ended=ended), items
    )
