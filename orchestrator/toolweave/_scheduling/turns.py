"""The queue at a limit: whose turn is next?

Turns alternate between the oldest batch and the batch with the fewest calls waiting. Both kinds
of turn go to finishing a batch, so under overload some batches finish whole, where taking them in
rotation would leave all of them half done. The first kind keeps a large batch from starving, and
the second keeps it from holding up a small one.

A batch that has been put last, because it cannot finish in time, gets a turn only when no other
batch waits. Within a batch, the highest priority goes first, and then the first to arrive.
"""

from bisect import bisect_left, insort
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

T = TypeVar("T")


class Waiter(NamedTuple, Generic[T]):
    """A call in a queue. Waiters sort by `rank` and then by `arrival`, which is unique."""

    rank: float
    arrival: int
    call: T
    cost: float
    seconds: float


@dataclass(slots=True, eq=False)
class BatchQueue(Generic[T]):
    """One batch's waiters, in order.

    Attributes:
        age: When the batch began, and a unique number to break ties.
        least_cost: The least that any of its waiters has asked of the rate.
        least_seconds: The least that any of its waiters was expected to take.
        had_turn: Some of the limit has been spent on it already.
        late: It cannot finish in time.
    """

    age: tuple[float, int]
    least_cost: float
    least_seconds: float
    had_turn: bool = False
    late: bool = False
    waiters: list[Waiter[T]] = field(default_factory=list)

    def by_age(self) -> tuple[Any, ...]:
        return self.late, self.age, self

    def by_size(self) -> tuple[Any, ...]:
        return self.late, 0 if self.late else len(self.waiters), self.age, self


class Turns(Generic[T]):
    """The calls that wait at one tenant's share of a limit. Its length counts their batches."""

    __slots__ = ("_batches", "_by_age", "_by_size", "_oldest_is_next")

    def __init__(self) -> None:
        self._batches: dict[object, BatchQueue[T]] = {}
        self._by_age: list[tuple[Any, ...]] = []
        self._by_size: list[tuple[Any, ...]] = []
        self._oldest_is_next = True

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[T]:
        return (waiter.call for queue in self._batches.values() for waiter in queue.waiters)

    def add(self, batch: object, began: float, waiter: Waiter[T]) -> None:
        """Queue a call of a batch that began at this time."""
        queue = self._batches.get(batch)
        if queue is None:
            queue = BatchQueue((began, waiter.arrival), waiter.cost, waiter.seconds)
            self._batches[batch] = queue
            insort(self._by_age, queue.by_age())
        else:
            _discard(self._by_size, queue.by_size())
            queue.least_cost = min(queue.least_cost, waiter.cost)
            queue.least_seconds = min(queue.least_seconds, waiter.seconds)
        insort(queue.waiters, waiter)
        insort(self._by_size, queue.by_size())

    def remove(self, batch: object, waiter: Waiter[T]) -> None:
        """Take a call out, whether or not it has had its turn."""
        queue = self._batches[batch]
        _discard(self._by_size, queue.by_size())
        _discard(queue.waiters, waiter)
        if queue.waiters:
            insort(self._by_size, queue.by_size())
        else:
            _discard(self._by_age, queue.by_age())
            del self._batches[batch]

    def next_batch(self) -> BatchQueue[T]:
        """The batch whose first waiter has the next turn."""
        queue: BatchQueue[T] = (self._by_age if self._oldest_is_next else self._by_size)[0][-1]
        return queue

    def turn_taken(self, queue: BatchQueue[T]) -> None:
        """This batch has had the turn. The next one is of the other kind."""
        queue.had_turn = True
        self._oldest_is_next = not self._oldest_is_next

    def put_last(self, queue: BatchQueue[T]) -> None:
        """The batch cannot finish in time."""
        _discard(self._by_age, queue.by_age())
        _discard(self._by_size, queue.by_size())
        queue.late = True
        insort(self._by_age, queue.by_age())
        insort(self._by_size, queue.by_size())


def _discard(ordered: list[Any], entry: Any) -> None:
    del ordered[bisect_left(ordered, entry)]
