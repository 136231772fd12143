"""A batch whose calls are submitted one at a time, by code that may await each."""

from collections.abc import Awaitable, Callable, Generator, Iterable, Sequence
from types import TracebackType
from typing import Any, Self

from .._base.calls import Call, Result
from . import storing
from .batch import Batch
from .call_state import CallState
from .feed import checked
from .lifetime import CANCELLED
from .run import Run


class Submission:
    """A call that was submitted to an open batch. Await it for its `Result`.

    Attributes:
        position: The call's place in the batch, from 1.
    """

    __slots__ = ("_call", "_run", "position")

    def __init__(self, run: Run, call: CallState) -> None:
        self._run, self._call = run, call
        self.position = call.job.position

    @property
    def result(self) -> Result | None:
        """The call's result, or None while it has none."""
        return self._call.result

    @property
    def done(self) -> bool:
        """Whether the call has its result."""
        return self._call.result is not None

    @property
    def paused(self) -> bool:
        """Whether its result stands only until a person has decided on this call or another."""
        return self._call.step.provisional

    def on_done(self, callback: Callable[[], None]) -> None:
        """Have `callback` called on the event loop as soon as the call has its result."""
        if self._call.result is not None:
            callback()
        else:
            self._call.on_done = (*self._call.on_done, callback)

    def __await__(self) -> Generator[Any, None, Result]:
        run, call = self._run, self._call
        if call.result is None:
            done = run.loop.signal()
            self.on_done(done.set)
            yield from done.wait().__await__()
        assert call.result is not None
        if call.result.error is not None and not call.step.provisional:
            run.acknowledge(call)
        return call.result


class OpenBatch(Batch):
    """A batch that takes calls until its `async with` block ends, from `Orchestrator.open`.

    The calls give the results of running one at a time in the order submitted. A failed write skips
    the conflicting writes that were submitted before its result was awaited, and no later ones.
    Iterating gives events until every call so far has its result.

    Example:
        ```python
        async with orchestrator.open(caller=ann) as batch:
            order = batch.submit(Call("a", "get_order", {"order_id": 7}))
            refund = batch.submit(Call("b", "refund", {"order_id": 7}))
            assert (await refund).ok
        print(batch.results)
        ```
    """

    def __init__(self, make_run: Callable[[], Run]) -> None:
        super().__init__(make_run, None)

    async def __aenter__(self) -> Self:
        run: Run = self._new_run()
        self._local, run.is_open = run, True
        if (loading := self._take_up(run)) is not None:
            await loading
        run.begin()
        run.scheduler.close()  # there is no turn that could yet be cut off, so writes may start
        return self

    def _take_up(self, run: Run) -> Awaitable[None] | None:
        """Gives what loads the batch's earlier runs, if it may have had any."""
        return None if run.options.get("key") is None else storing.claim_open_key(run)

    def submit(self, call: Call) -> Submission:
        """Add `call`, which starts as soon as the earlier calls allow. Call this on the event loop.

        Raises:
            ValueError: The batch has a `key`, and an earlier run had another call at this position.
        """
        return self._submit([checked(call)])[0]

    def submit_all(self, calls: Iterable[Call]) -> list[Submission]:
        """Add several `calls` together. A reference may name a later one of them by its id."""
        return self._submit(list(map(checked, calls)))

    def _submit(self, calls: list[Call]) -> list[Submission]:
        run = self._accepting()
        if run.keyed:
            self._check_repeat(calls)
        return self._start(run.track(run.planner.add(calls), run.now() - run.began))

    def _check_repeat(self, calls: Sequence[Call]) -> None:
        for position, call in enumerate(calls, len(self._local.calls) + 1):
            self._local.writer.check_call(call, str(position))

    def _accepting(self) -> Run:
        if self._run.closed:
            raise RuntimeError("the batch has ended; submit calls inside its `async with` block")
        return self._local

    def _start(self, calls: Sequence[CallState]) -> list[Submission]:
        run = self._local
        run.pump()
        return [Submission(run, call) for call in calls]

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        run = self._local
        if error is not None:
            run.abort(CANCELLED)
        run.closed = True
        run.pump()
        if run.results is None or run.failure is not None:
            await super().__aexit__(kind, error, _)

    def _is_quiet(self) -> bool:
        return not self._local.scheduler.unanswered
