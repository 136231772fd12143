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
from typing import Any

from toolweave import Call, Error, Result
from toolweave._base.errors import Refusal
from toolweave._planning.edges import Edges
from toolweave._planning.job import Job
from toolweave._planning.planner import Planner
from toolweave_harness import peers

from .capture import in_order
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
        for tool in self._host.tools.values():
            tool.verbatim = frozenset(tool.parameters)  # a value put in is never scanned again
        # Planned beforehand, since a peer would not pay for it.
        self._plans = [self._plan(index) for index in range(len(stage))]

    def _plan(self, index: int) -> tuple[Planner, list[list[Job]]]:
        """Its jobs in as few turns as references allow, none before a call it conflicts with."""
        options = self._stage.options
        planner = Planner(self._stage.host, options.get("caller"), options.get("deps"), None)
        edges = Edges()
        turn_of: dict[Job, int] = {}
        turns: dict[int, list[Job]] = defaultdict(list)
        for job in planner.whole(self._stage.calls(index)):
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
        for jobs in turns:
            await self._turn([one for job in jobs for one in _bound(planner, job)], began)
            for job in jobs:
                if job.items is not None:
                    job.result = _gathered(job)
        return [job.result for job in in_order(planner.jobs) if job.result]

    async def _turn(self, jobs: list[Job], began: float) -> None:
        async def act(number: int) -> str:
            job = jobs[number]
            late = asyncio.get_running_loop().time() - began
            call = Call(job.call.id, job.name, job.given)
            (result,) = await self._host.run([call], **self._stage.options)
            job.result = replace(result, started=result.started + late, ended=result.ended + late)
            return result.json

        _TURN.set(act)
        calls = [
            Call(f"call_{number}", "write" if job.writes else "read", f'{{"number": {number}}}')
            for number, job in enumerate(jobs)
            if job.result is None
        ]
        if calls:
            await self._drive(calls)


def _bound(planner: Planner, job: Job) -> list[Job]:
    """The calls to make for a job, with its references filled in, as a model would write them."""
    items = None
    if not all(source.result and source.result.ok for source in job.sources):
        job.refusal = _SKIPPED
    elif job.sources:
        try:
            job.items = items = planner.items(job)
            if items is None:
                planner.bind(job)
        except Refusal as refusal:
            job.refusal = refusal.error
    for one in (leaves := [job] if items is None else items):
        if one.refusal is not None:
            one.result = Result(one.call.id, one.name, one.position, error=one.refusal)
    return leaves


def _gathered(job: Job) -> Result:
    parts: Any = job.items
    items = tuple(item.result for item in parts)
    error = next((item.error for item in items if item.error), None)
    text = "null" if error else f"[{','.join(item.json for item in items)}]"
    ended = max((item.ended for item in items), default=0.0)
    return Result(job.call.id, job.name, job.position, None, text, error, ended=ended, items=items)
