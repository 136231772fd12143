"""A batch that the application watches, and can cancel, while it runs."""

from collections import deque
from collections.abc import Awaitable, Callable
from functools import partial
from types import TracebackType
from typing import Any, Self

from .._base.results import Results
from .._loop.backend import Signal
from .lifetime import CANCELLED, Lifetime


class Batch:
    """A running batch, from `Orchestrator.start`. It starts on `async with`.

    Iterating gives an `Event` as each call starts, reports progress and finishes. Leaving the block
    waits for the batch. Leaving it by an exception cancels the batch first.

    Example:
        ```python
        async with orchestrator.start(calls) as batch:
            async for event in batch:
                print(event.kind, event.name)
        print(batch.results)
        ```
    """

    def __init__(
        self, make_run: Callable[[], Any], begin: Callable[[Any], Awaitable[None] | None] | None
    ) -> None:
        self._make_run = make_run
        self._begin = begin
        self._events: deque[Any] = deque()
        self._arrived: Signal | None = None
        self._started: Lifetime | None = None

    @property
    def _run(self) -> Lifetime:
        if self._started is None:
            raise RuntimeError("the batch has not started; enter it with `async with`")
        return self._started

    @property
    def id(self) -> str:
        """Names the batch to `resume`, in the journal and in traces."""
        return self._run.info.id

    @property
    def results(self) -> Results:
        """One result per call, once the batch has ended in any way."""
        if self._run.results is None:
            raise RuntimeError("the batch is still running; leave the `async with` block first")
        return self._run.results

    def cancel(self, position: int | None = None) -> None:
        """Stop the calls that run, and start no others. May be called from any thread.

        Args:
            position: Cancel only this call, and skip those that depend on it.
        """
        run = self._run
        if position is None:
            run.loop.call(partial(run.abort, CANCELLED))
        elif type(position) is not int or position < 1:
            raise ValueError(f"cancel takes a call's position, from 1, not {position!r}")
        else:
            run.loop.call(partial(run.cancel_call, position))

    def _emit(self, event: object) -> None:
        if not isinstance(event, Results):
            self._events.append(event)
        if self._arrived is not None:
            self._arrived.set()

    async def __aenter__(self) -> Self:
        run = self._new_run()
        if self._begin is not None and (opening := self._begin(run)) is not None:
            await opening
        return self

    def _new_run(self) -> Any:
        if self._started is not None:
            raise RuntimeError("a batch runs once")
        self._started = run = self._make_run()
        run.emit = self._emit
        return run

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        await (self._run.outcome() if error is None else self._run.stop())

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        while not self._events:
            if self._is_quiet():
                raise StopAsyncIteration
            self._arrived = self._run.loop.signal()
            await self._arrived.wait()
        return self._events.popleft()

    def _is_quiet(self) -> bool:
        return self._run.results is not None
