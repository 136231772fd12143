"""Keeps a host's concurrent requests in the order they came, where their claims conflict.

Between batches the orchestrator only excludes: a call that waits for approval, a rate or a retry
lets later ones by. A host's calls are one model's turn, so here a request keeps its place, with
the claims of all its calls, until it has been answered.
"""

from collections.abc import Sequence
from itertools import count
from typing import Any

import anyio

from toolweave import Call, Orchestrator
from toolweave._planning.planner import Planner
from toolweave.lowlevel import Claim, ClaimTable


class Arrivals:
    def __init__(self, orchestrator: Orchestrator, caller: Any, deps: Any) -> None:
        self._orchestrator = orchestrator
        self._caller = caller
        self._deps = deps
        self._table: ClaimTable[Place] = ClaimTable()
        self._orders = count()

    def join(self, calls: Sequence[Call]) -> "Place":
        """Call this before the request's first `await`."""
        jobs = Planner(self._orchestrator, self._caller, self._deps, None).whole(calls)
        claims = {claim for job in jobs if not job.refusal for claim in job.claims}
        return Place(self._table, next(self._orders), list(claims))


class Place:
    def __init__(self, table: "ClaimTable[Place]", order: int, claims: Sequence[Claim]) -> None:
        self._table = table
        self._order = order
        self._claims = claims
        self._woken: anyio.Event | None = None
        self.held = True
        table.add(order, self, claims)

    async def reached(self) -> None:
        while self._table.wait(self._order, self._claims):
            self._woken = anyio.Event()
            await self._woken.wait()

    def leave(self) -> None:
        if self.held:
            self.held = False
            for place in self._table.remove(self._order):
                if place._woken is not None:
                    place._woken.set()
