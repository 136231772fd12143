"""A batch that its host watches, and can cancel, while it runs."""

from collections import deque
from collections.abc import Callable
from types import TracebackType
from typing import Any, Self

from .._base.calls import Results
from .._loop.backend import Signal
from .feed import Calls, feed, outcome, stop
from .run import CANCELLED, Run


class Batch:
    """Starts on `async with`. Iterating gives an `Event` as each call starts and finishes.

    Leaving the block waits for the batch. Leaving it by an exception cancels the batch first.
    """

    def __init__(self, make_run: Callable[[], Run], calls: Calls) -> None:
        self._make_run = make_run
        self._calls = calls
        self._events: deque[Any] = deque()
        self._arrived: Signal | None = None
        self._started: Run | None = None

    @property
    def _run(self) -> Run:
        if self._started is None:
            raise RuntimeError("a batch starts with `async with orchestrator.start(calls)`")
        return self._started

    @property
    def results(self) -> Results:
        """One result per call, once the batch has ended in any way."""
        if self._run.results is None:
            raise RuntimeError("the batch is still running; leave the `async with` block first")
        return self._run.results

    def cancel(self) -> None:
        """Stop the calls that run, and start no others. May be called from any thread."""
        self._run.runtime.call(lambda: self._run.abort(CANCELLED))

    def emit(self, event: object) -> None:
        """Put an event of your own among the batch's, such as text from the model."""
        if not isinstance(event, Results):
            self._events.append(event)
        if self._arrived is not None:
            self._arrived.set()

    async def __aenter__(self) -> Self:
        if self._started is not None:
            raise RuntimeError("a batch runs once")
        self._started = self._make_run()
        self._run.emit = self.emit
        feed(self._run, self._calls)
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        await (outcome(self._run) if error is None else stop(self._run))

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        while not self._events:
            if self._run.results is not None:
                raise StopAsyncIteration
            self._arrived = self._run.runtime.signal()
            await self._arrived.wait()
        return self._events.popleft()
