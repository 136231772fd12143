"""All of a batch's deadlines on one timer of the loop."""

from collections.abc import Callable
from heapq import heappop, heappush
from itertools import count

from .backend import Cancellable, Runtime


class Timers:
    """An action is never withdrawn: it checks whether it still applies."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._due: list[tuple[float, int, Callable[[], object]]] = []
        self._count = count()
        self._timer: Cancellable | None = None

    def at(self, when: float, action: Callable[[], object]) -> None:
        first = not self._due or when < self._due[0][0]
        heappush(self._due, (when, next(self._count), action))
        if first:
            self._arm()

    def close(self) -> None:
        self._due.clear()
        self._arm()

    def _arm(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = self._runtime.call_at(self._due[0][0], self._fire) if self._due else None

    def _fire(self) -> None:
        now = self._runtime.now()
        due = []
        while self._due and self._due[0][0] <= now:
            due.append(heappop(self._due)[2])
        self._arm()
        for action in due:
            action()
