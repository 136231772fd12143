"""Gets a batch's calls to its run: from a list, from a stream, or from the journal."""

from collections.abc import AsyncIterable, Iterable
from typing import cast

import anyio

from .._base.calls import Call, Decisions, Error, Results, TurnCutOff
from .._base.errors import CHECK
from .._base.options import RunOptions
from .._journal.writer import keyed_id
from .run import CANCELLED, Run

Calls = Iterable[Call] | AsyncIterable[Call]

_ELSEWHERE = Error(
    "outcome_unknown",
    "Another run of this batch had not finished in time.",
    True,
    CHECK,
)


def _cut(why: object) -> Error:
    message = f"Not run: the turn did not end normally ({why}), so no write was made."
    return Error("cancelled", message, True, "Call it again if it is still needed.")


def _checked(call: object) -> Call:
    if not isinstance(call, Call):
        raise TypeError(f"expected a Call, not {type(call).__name__}; an adapter takes a response")
    return call


def feed(run: Run, calls: Calls) -> None:
    key = run.options.get("key")
    if type(calls) is list and key is None:
        for call in calls:
            if type(call) is not Call:
                _checked(call)
        run.begin()
        run.add_all(calls)
        return
    if not isinstance(calls, Iterable | AsyncIterable):
        raise TypeError(f"expected an iterable of calls, not {type(calls).__name__}")
    if key is not None:
        run.id = keyed_id(key, run.caller)
    run.begin()
    intake = _Intake(run, calls, key is not None)
    run.chore(intake.read, intake.close)


class _Intake:
    def __init__(self, run: Run, calls: Calls, keyed: bool) -> None:
        self._run = run
        self._calls = calls
        self._keyed = keyed
        # A keyed batch is compared with the stored one as a whole, before any of it runs.
        self._streams = isinstance(calls, AsyncIterable) and not keyed
        self._held: list[Call] = []
        self._cut: Error | None = _cut("it was cancelled")
        self._taken = False

    async def read(self) -> None:
        run = self._run
        if isinstance(self._calls, AsyncIterable):
            take = run.add if self._streams else self._held.append
            try:
                async for call in self._calls:
                    take(_checked(call))
                self._cut = None
            except Exception as error:
                self._broke(error)
        else:
            self._take_all(self._calls)
        if self._keyed and self._cut is None and run.aborted is None:
            await run.ledger.lock()
            await run.ledger.open(self._held)
            run.keyed = True

    def _take_all(self, calls: Iterable[Call]) -> None:
        self._taken = True
        try:
            self._held.extend(map(_checked, calls))
            self._cut = None
        except Exception as error:
            self._broke(error)

    def _broke(self, error: Exception) -> None:
        if isinstance(error, TurnCutOff):
            self._cut = _cut(error)
        else:
            self._cut, self._run.failure = _cut("its stream broke"), error

    def close(self) -> None:
        run = self._run
        if self._streams:
            run.close(_cut("it had too many calls") if run.planner.overfull else self._cut)
            return
        if not self._taken and not isinstance(self._calls, AsyncIterable):
            self._take_all(self._calls)
        elif self._keyed and self._cut is None and not run.keyed and run.failure is None:
            run.aborted = _ELSEWHERE
        run.add_all(self._held, self._cut)


async def reopen(run: Run, batch_id: str, decisions: Decisions) -> None:
    run.id = batch_id
    with anyio.fail_after(run.options.get("timeout")):
        await run.ledger.lock()
    try:
        calls, options = await run.ledger.reopen(decisions)
        run.planner.offered = run.host._offered_names(cast(RunOptions, options))
    except BaseException:
        with anyio.CancelScope(shield=True):
            await run.ledger.unlock()
        raise
    run.keyed = True
    run.begin()
    run.add_all(calls)


async def outcome(run: Run) -> Results:
    """Wait for the batch. If the waiting task is cancelled, the batch ends before it does."""
    try:
        await run.done.wait()
    except GeneratorExit:
        raise
    except BaseException:
        await stop(run)
        raise
    if run.failure is not None:
        raise run.failure
    assert run.results is not None
    return run.results


async def stop(run: Run) -> None:
    run.abort(CANCELLED)
    await run.runtime.outlast(run.done)
