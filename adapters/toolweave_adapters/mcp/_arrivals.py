"""Keeps a host's concurrent requests in the order they came, where their claims conflict.

Between batches the orchestrator only excludes: a call that waits for approval, a rate or a retry
lets later ones by. A host's requests are one model's turn, so here a request keeps its place, with
the claims of all its calls, until it has been answered.

They are not the calls of one open batch, because each has its own failures, references,
cancellation and questions, and because a server never comes to the end of its requests.
"""

from collections.abc import Callable, Sequence
from itertools import count

import anyio

from toolweave.lowlevel import Claim, ClaimTable


class Place:
    """One request's place in the order. `async with` waits for its turn, and then gives it up."""

    def __init__(
        self, arrivals: "Arrivals", order: int, find: Callable[[], Sequence[Claim]]
    ) -> None:
        self.order = order
        self.find_claims = find
        self.claims: Sequence[Claim] = ()
        self.woken: anyio.Event | None = None
        self._arrivals = arrivals

    async def __aenter__(self) -> None:
        try:
            while self._arrivals.must_wait(self):
                self.woken = anyio.Event()
                await self.woken.wait()
        except BaseException:
            self._arrivals.leave(self)
            raise

    async def __aexit__(self, *_: object) -> None:
        self._arrivals.leave(self)


class Arrivals:
    """The requests that have not been answered yet.

    Finding a request's claims costs as much as validating it again, so a request that arrives
    alone stays out of the table until another one comes.
    """

    def __init__(self) -> None:
        self._table: ClaimTable[Place] = ClaimTable()
        self._orders = count()
        self._present = 0
        self._alone: Place | None = None

    def join(self, find_claims: Callable[[], Sequence[Claim]]) -> Place:
        """Take the next place. Call this before the request's first `await`."""
        place = Place(self, next(self._orders), find_claims)
        if not self._present:
            self._alone = place
        else:
            if self._alone is not None:
                self._add(self._alone)
                self._alone = None
            self._add(place)
        self._present += 1
        return place

    def must_wait(self, place: Place) -> bool:
        return place is not self._alone and bool(self._table.wait(place.order, place.claims))

    def leave(self, place: Place) -> None:
        self._present -= 1
        if place is self._alone:
            self._alone = None
            return
        for waiting in self._table.remove(place.order):
            if waiting.woken is not None:
                waiting.woken.set()

    def _add(self, place: Place) -> None:
        place.claims = place.find_claims()
        self._table.add(place.order, place, place.claims)
