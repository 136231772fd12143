"""Resumes the batches that a tool left paused, in place of running that tool again."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from weakref import ref

from .._base.calls import Error, Result
from .._base.errors import CHECK
from .._base.options import RunOptions
from .._base.text import shorten
from . import nested, storing
from .attempt import Attempt
from .call_state import CallState
from .lifetime import LINEAGE, WITHDRAWN
from .state import RunState


class Resumption(Attempt):
    """An attempt, so that the inner calls run under the outer call's claims, as they would have.

    The call's `outcome` is what its tool returned, and its `nested` names the batches.
    """

    __slots__ = ("_batch_ids", "_returned_then")

    def __init__(self, run: RunState, call: CallState) -> None:
        assert call.outcome is not None and call.nested is not None
        self._returned_then, self._batch_ids = call.outcome, list(call.nested)
        call.outcome = call.nested = None
        super().__init__(run, call)

    async def _work(self) -> None:
        run = self.run
        LINEAGE.set((ref(self), *run.lineage))
        try:
            if self.grant is not None and self.grant.remote is not None:
                await self._take_lease(self.grant)
            if self.stopped is None:
                self.began, self._interruptible = run.now(), True
                self._take_in([await self._resume(one) for one in self._batch_ids])
        except GeneratorExit:
            raise
        except BaseException as error:
            if not isinstance(error, run.loop.cancelled):
                run.fail(error)
            elif self.stopped is None:  # the loop is shutting down
                run.fail(None)
        self._conclude(self.stopped)

    def _conclude(self, error: Error | None, retry_in: float | None = None) -> None:
        run, call = self.run, self.call
        if self.stopped is not None and call.outcome is None:
            # A batch that has a key, or was resumed, may be stopped only to be taken up again.
            stays = run.keyed and self.stopped is not WITHDRAWN
            self.nested = None if stays else dict.fromkeys(self._batch_ids, ())
        super()._conclude(error, retry_in)

    async def _resume(self, batch_id: str) -> RunState:
        run = self.run
        engine, own = nested.inner_of(run.engine, batch_id)
        options: RunOptions = {"caller": run.info.caller, "deps": run.info.deps, **own}
        inner = type(run)(engine, options, batch_id)
        inner.approve = inner.approve or run.engine.approve
        await storing.lock_inner(inner)
        await inner.reopen((run.nested_decisions or {}).get(batch_id, {}))
        await inner.outcome()
        return inner

    def _take_in(self, batches: Sequence[RunState]) -> None:
        run, call, result = self.run, self.call, self._returned_then
        call.attempts, call.source = result.attempts, "journal"
        if any(inner.pending for inner in batches):
            call.nested = {inner.info.id: inner.pending or () for inner in batches}
        else:
            result = _completed(result, [one for inner in batches for one in _waited(inner)])
            run.writer.note_nested(call, result, [])
            nested.forget(run, self._batch_ids)
        call.outcome = result


def _waited(inner: RunState) -> Iterator[tuple[Result, bool]]:
    """The results that the tool did not see, and whether each may hold a secret."""
    entries = inner.writer.stored.entries
    for whole in inner.calls:
        for call in whole.items or [whole]:
            asked = f"request:{call.place}" in entries or f"nested:{call.place}" in entries
            if call.result is not None and (asked or call.source != "journal"):
                yield call.result, call.job.holds_secret and bool(call.attempts)


def _completed(result: Result, waited: Sequence[tuple[Result, bool]]) -> Result:
    """The calls behind the tool count on all of its work, so it fails if a part has."""
    notes, marks, error = [result.note], list(result.untrusted), None
    for one, secret in waited:
        if one.error is None:
            text = "It succeeded." if secret else f"It gave {one.json}"
        else:
            text = "It failed." if secret else one.error.message
            message = f"It ran, but its call of {one.name} did not succeed ({one.error.code})."
            error = error or Error("tool_error", message, False, CHECK)
        notes.append(f"Since then, its call of {one.name} was answered: {shorten(text, 500)}")
        marks += one.untrusted
    note = " ".join(filter(None, notes)) or None
    return replace(result, error=error, note=note, untrusted=tuple(dict.fromkeys(marks)))
