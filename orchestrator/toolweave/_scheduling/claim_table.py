"""Which earlier claim stands in the way of this one?

Holders queue in lanes, in their order. A claim enters a lane at its own key, and a "below" lane at
each key that covers it, so finding a conflict looks at a few lanes and never at other holders.
A blocked holder waits on the lane, not on the holder ahead, and is woken once the lane holds
nothing earlier: a thousand reads behind a thousand writes wake once each.

Entering lanes costs more than all the rest of scheduling a call, and most calls conflict with
nothing. So holders stay out of the lanes for as long as that is plain to see.
"""

from bisect import bisect_left, insort
from collections.abc import Iterable, Iterator, Sequence
from heapq import heappop, heappush
from itertools import chain
from math import inf
from typing import Generic, TypeVar

from .claims import READ, Claim
from .keys import ALL_WRITES, ANYTHING, Key

T = TypeVar("T")

SHARED, EXCLUSIVE, SHARED_BELOW, EXCLUSIVE_BELOW = range(4)
_WRITTEN = -1
Lane = tuple[Key, int]
_ANY_WRITE, _ANY_OTHER = (ANYTHING, EXCLUSIVE_BELOW), (ANYTHING, SHARED_BELOW)


def _touches_anything(key: Key, mode: str) -> bool:
    """Whether this claim disturbs a call that may read anything. `ALL_WRITES` is no resource."""
    return mode != READ and key != ALL_WRITES


def lanes_entered(claims: Sequence[Claim]) -> list[Lane]:
    """The lanes in which a holder of these claims stands."""
    lanes: list[Lane] = []
    for key, mode in claims:
        lanes.append((key, SHARED if mode == READ else EXCLUSIVE))
        if key:
            lanes.append(_ANY_WRITE if _touches_anything(key, mode) else _ANY_OTHER)
            below = SHARED_BELOW if mode == READ else EXCLUSIVE_BELOW
            for length in range(1, len(key)):
                lanes.append((key[:length], below))
    return lanes if len(claims) == 1 else list(dict.fromkeys(lanes))


def lanes_opposed(claims: Iterable[Claim]) -> list[Lane]:
    """The lanes whose holders conflict with these claims, widest key first."""
    lanes: list[Lane] = []
    for key, mode in claims:
        if key and _touches_anything(key, mode):
            lanes.append((ANYTHING, SHARED))
        for length in range(len(key)):
            lanes.append((key[:length], EXCLUSIVE))
            if length and mode != READ:
                lanes.append((key[:length], SHARED))
        lanes += (key, EXCLUSIVE), (key, EXCLUSIVE_BELOW)
        if mode != READ:
            lanes += (key, SHARED), (key, SHARED_BELOW)
    return lanes


def conflict(these: Sequence[Claim], those: Iterable[Claim]) -> bool:
    """Whether two calls with these claims must not overlap."""
    return not set(lanes_entered(these)).isdisjoint(lanes_opposed(those))


class ClaimTable(Generic[T]):
    """Holders and their claims, each under a distinct integer that gives its order."""

    __slots__ = (
        "_ahead",
        "_entered",
        "_exclusive",
        "_holders",
        "_lanes",
        "_lengths",
        "_outside",
        "_readers",
        "_waiters",
    )

    def __init__(self) -> None:
        self._holders: dict[int, T] = {}
        self._exclusive: set[int] = set()
        # The claims of the holders that are out of the lanes. Reads cannot conflict with each
        # other, nor a lone holder with itself, and `_count_in` sees that most others do not.
        self._outside: dict[int, Sequence[Claim]] = {}
        # From when one of those writes: how many read each of their keys, or `_WRITTEN`,
        # and how long the keys are that start with a given segment.
        self._readers: dict[Key, int] | None = None
        self._lengths: dict[str, int] = {}
        self._entered: dict[int, list[Lane]] = {}
        self._lanes: dict[Lane, list[int]] = {}
        self._waiters: dict[Lane, list[int]] = {}
        # For a holder that was blocked in several lanes, those that it has not waited on yet.
        self._ahead: dict[int, list[Lane]] = {}

    def __len__(self) -> int:
        return len(self._holders)

    def add(
        self, order: int, holder: T, claims: Sequence[Claim], unless_opposed: bool = False
    ) -> bool:
        """Returns whether it was added: `unless_opposed`, it is not if any holder conflicts."""
        self._holders[order] = holder
        for _, mode in claims:
            if mode != READ:
                self._exclusive.add(order)
                break
        plain = self._readers is None and (not self._exclusive or len(self._holders) == 1)
        if plain or (not self._entered and self._count_in(claims)):
            self._outside[order] = claims
            return True
        self._sort()
        if unless_opposed and not self._lanes.keys().isdisjoint(lanes_opposed(claims)):
            del self._holders[order]
            self._exclusive.discard(order)
            return False
        self._enter(order, claims)
        return True

    def replace(self, order: int, holder: T) -> None:
        """Put another holder in this place, with the same claims."""
        self._holders[order] = holder

    def _count_in(self, claims: Sequence[Claim]) -> bool:
        """Returns whether, with these claims, those outside the lanes still cannot conflict.

        That is plain if keys that start alike are of one length, so that none covers another, and
        no key is claimed twice unless it is only read.
        """
        readers, lengths = self._readers, self._lengths
        if readers is None:
            readers = self._readers = {}
            lengths.clear()
            claims = [*chain.from_iterable(self._outside.values()), *claims]
        for key, mode in claims:
            if not key or lengths.setdefault(key[0], len(key)) != len(key):
                return False
            if mode == READ and (count := readers.get(key)) != _WRITTEN:
                readers[key] = (count or 0) + 1
            elif key in readers:
                return False
            else:
                readers[key] = _WRITTEN
        return len(lengths) < 1000  # they are never taken out

    def _sort(self) -> None:
        self._readers = None
        if self._outside:
            for order in sorted(self._outside):
                self._enter(order, self._outside[order])
            self._outside.clear()

    def _enter(self, order: int, claims: Sequence[Claim]) -> None:
        self._entered[order] = entered = lanes_entered(claims)
        lanes = self._lanes
        for lane in entered:
            if lane in lanes:
                insort(lanes[lane], order)
            else:
                lanes[lane] = [order]

    def remove(self, order: int) -> Sequence[T]:
        """Returns the holders that waited on a lane which is now clear for them, in order."""
        del self._holders[order]
        if self._exclusive:
            self._exclusive.discard(order)
        if (claims := self._outside.pop(order, None)) is not None:
            if not self._holders:
                self._readers = None
            elif readers := self._readers:
                for key, _ in claims:
                    if (count := readers.pop(key)) > 1:
                        readers[key] = count - 1
            return ()
        if self._ahead:
            self._ahead.pop(order, None)
        woken = []
        for lane in self._entered.pop(order):
            queue = self._lanes[lane]
            del queue[bisect_left(queue, order)]
            if not queue:
                del self._lanes[lane]
            if self._waiters and (waiters := self._waiters.get(lane)):
                while waiters and (not queue or waiters[0] <= queue[0]):
                    woken.append(heappop(waiters))
                if not waiters:
                    del self._waiters[lane]
        if not woken:
            return ()
        return [self._holders[waiter] for waiter in sorted(woken) if waiter in self._holders]

    def wait(self, order: int, claims: Sequence[Claim]) -> bool:
        """Whether an earlier holder conflicts. If so, `remove` will say when to ask again."""
        if not self._exclusive or not (lanes := self._lanes):
            return False
        # Going on from where it stopped keeps a read of n keys behind n writes linear.
        ahead = self._ahead.pop(order, None) if self._ahead else None
        while ahead and not (ahead[-1] in lanes and lanes[ahead[-1]][0] < order):
            ahead.pop()
        if not ahead:  # look at every lane, since an earlier holder may have entered one meanwhile
            opposed = lanes_opposed(claims)
            ahead = [lane for lane in opposed if lane in lanes and lanes[lane][0] < order][::-1]
            if not ahead:
                return False
        heappush(self._waiters.setdefault(ahead.pop(), []), order)
        if ahead:
            self._ahead[order] = ahead
        return True

    def first_before(self, order: int, claims: Sequence[Claim]) -> T | None:
        """The earliest holder that conflicts with these claims, if it comes before `order`."""
        self._sort()
        heads = [self._lanes[lane][0] for lane in lanes_opposed(claims) if lane in self._lanes]
        first = min(heads, default=order)
        return self._holders[first] if first < order else None

    def opposing(self, claims: Sequence[Claim], before: float = inf) -> Iterator[T]:
        """Every holder before this order that conflicts with these claims, some more than once."""
        self._sort()
        for lane in lanes_opposed(claims):
            for order in self._lanes.get(lane, ()):
                if order >= before:
                    break
                yield self._holders[order]

    def first_between(self, start: int, end: float, claims: Sequence[Claim]) -> T | None:
        """The earliest holder that conflicts with these claims, from `start` to before `end`."""
        self._sort()
        first = end
        for lane in lanes_opposed(claims):
            if (queue := self._lanes.get(lane)) and queue[-1] >= start:
                first = min(first, queue[bisect_left(queue, start)])
        return self._holders[int(first)] if first < end else None

    def covered(self, order: int, key: Key) -> Iterator[T]:
        """Later holders at or under `key`, up to and including the next one to write all of it."""
        writers = self._lanes.get((key, EXCLUSIVE), [])
        after = bisect_left(writers, order + 1)
        for kind in (SHARED, EXCLUSIVE, SHARED_BELOW, EXCLUSIVE_BELOW):
            queue = self._lanes.get((key, kind), [])
            end = bisect_left(queue, writers[after] + 1) if after < len(writers) else len(queue)
            for later in queue[bisect_left(queue, order + 1) : end]:
                yield self._holders[later]
