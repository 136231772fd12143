"""A turn that the application watches, and can cancel, while it runs."""

import contextvars
from collections import deque
from collections.abc import Callable
from functools import partial
from types import TracebackType
from typing import Any, Self

from toolweave import Event, Results
from toolweave.lowlevel import current_runtime

from .turn import ModelEvent, Turn
from .turn_run import NewTurn, ResumedTurn


class TurnBatch:
    """A running turn. Enter it, and iterate it for `ModelEvent`s and the calls' `Event`s.

    Leaving the block waits for the turn, and leaving it by an exception cancels the turn first.
    Either way, `turn` then holds history that is valid to send back.
    """

    def __init__(self, run: NewTurn | ResumedTurn) -> None:
        self._run = run
        self._events: deque[ModelEvent | Event] = deque()
        self._wake: Callable[[], object] = lambda: None
        self._task: Any = None
        self._entered = self._ended = False
        self._failure: BaseException | None = None

    @property
    def turn(self) -> Turn:
        """The answered turn, once the block has ended."""
        if self._run.turn is None:
            raise RuntimeError("the turn has no results yet; leave the `async with` block first")
        return self._run.turn

    @property
    def results(self) -> Results:
        """The same as `turn.results`."""
        return self.turn.results

    def cancel(self, position: int | None = None) -> None:
        """Stop reading the stream and cancel the calls. May be called from any thread.

        Args:
            position: Cancel only this call, and skip what depends on it.
        """
        if not self._entered:
            raise RuntimeError("a turn starts with `async with adapter.start(response)`")
        self._runtime.call(partial(self._run.cancel, position))

    async def __aenter__(self) -> Self:
        if self._entered:
            raise RuntimeError("a turn runs once")
        self._runtime = current_runtime()
        self._done = self._runtime.signal()
        self._entered = True
        # Not a task group: a generator that yields inside this block may be closed by any task.
        self._task = self._runtime.spawn(self._execute, contextvars.copy_context())
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        try:
            if error is None:
                await self._done.wait()
        finally:
            if not self._ended:
                self._run.cancel()
                await self._runtime.outlast(self._done)
        if error is None and self._failure is not None:
            raise self._failure

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> ModelEvent | Event:
        while not self._events:
            if self._ended:
                raise StopAsyncIteration
            arrived = self._runtime.signal()
            self._wake = arrived.set
            await arrived.wait()
        return self._events.popleft()

    def _emit(self, event: ModelEvent | Event) -> None:
        self._events.append(event)
        self._wake()

    async def _execute(self) -> None:
        try:
            await self._run.execute(self._emit)
        except BaseException as error:  # it belongs to the task that entered the block
            self._failure = error
        finally:
            self._ended = True
            self._done.set()
            self._wake()
