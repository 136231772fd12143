"""A run's dealings with the journal as a whole: taking a stored batch up, and saving its end."""

import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import cast

import anyio

from .._base.caller import identity_of
from .._base.calls import Call, Error
from .._base.options import RunOptions
from .._base.requests import Decisions, Request
from .._journal.ids import DerivedKey, check_id
from .._journal.pausing import Ending
from .._permissions.approval import Asked, by_place, standing
from . import nested
from .attempt import ancestors
from .lifetime import CANCELLED, WITHDRAWN
from .state import JOURNAL_GRACE, RunState

_UNPAUSABLE = Error(
    "denied", "Not run: the request for approval could not be recorded.", True, "Try again later."
)


async def claim_key(run: RunState, calls: Sequence[Call] | None) -> None:
    """Begin a keyed batch, or take up what was stored under its key. An open one has no `calls`."""
    if not run.engine.journal_chosen and not isinstance(run.options.get("key"), DerivedKey):
        raise ValueError(
            "key= needs a journal that outlives the request: give the orchestrator "
            "journal=SQLiteJournal(path), or a MemoryJournal() that all its requests share"
        )
    await _lock(run)
    await run.writer.begin(calls)
    run.keyed = True


async def claim_open_key(run: RunState) -> None:
    """`claim_key` for an open batch, which is entered only once that is done."""
    async with _opening(run):
        await claim_key(run, None)


async def lock_inner(run: RunState) -> None:
    """Before `reopen`, for a batch that paused inside a tool: check that its tools are here.

    To resume it with others would answer the approved calls `unknown_tool`, for good.
    """
    async with _opening(run):
        await _lock(run)
        stored = run.writer.stored
        names = {one.name for one in stored.pending(run.info.id, None)}
        if not stored.pause or not names <= run.engine.config.tools.keys():
            raise LookupError(
                f"batch '{run.info.id}' paused inside a tool, under an orchestrator that this "
                "process does not know; give both one journal, and resume it with that one first"
            )


async def reopen(run: RunState, decisions: Decisions) -> None:
    """Take up a paused batch, and store the decisions on it."""
    batch_id = run.info.id
    check_id(batch_id)
    async with _opening(run):
        own, run.nested_decisions = nested.split(batch_id, decisions)
        placed = by_place(own)
        if not run.writer.locked:
            await _lock(run)
        stored = run.writer.stored
        if not stored.pause:
            raise LookupError(f"the journal has no paused batch '{batch_id}'; it may have expired")
        if stored.batch["caller"] != identity_of(run.info.caller):
            raise PermissionError(
                f"batch '{batch_id}' belongs to another caller, going by their `id`"
            )
        if (driver := stored.pause.get("driver")) != run.driver:
            raise ValueError(
                f"batch '{batch_id}' is resumed by what started it: {driver or 'resume'}"
            )
        if driver and stored.pause.get("expired"):
            raise LookupError(f"batch '{batch_id}' has expired, and its secrets have been erased")
        if stored.erasure:
            run.info.has_secrets = True
            run.info.secrets.learn_values(stored.pause.get("secrets", []))
        if run.nested_decisions and not stored.nesting():
            raise ValueError("a decision is on a call of another batch")
        asked = {
            place: Asked(request["expires"], stored.decision(place), stored.begun(place))
            for place, request in stored.requests()
        }
        await run.writer.store_decisions(standing(placed, asked, time.time()))
        run.options.update(cast(RunOptions, stored.pause["options"]))
        run.planner.configure(run.options)
    run.attachment, run.keyed = stored.pause["attachment"], True


@asynccontextmanager
async def _opening(run: RunState) -> AsyncIterator[None]:
    """Holds a wait for the journal to the batch's `timeout`, and unlocks if it ends badly."""
    try:
        with anyio.fail_after(run.options.get("timeout")):
            yield
    except BaseException:
        with anyio.move_on_after(JOURNAL_GRACE, shield=True):
            await run.writer.unlock()
        raise


async def _lock(run: RunState) -> None:
    for above in ancestors(run):
        outer = above.run
        same = outer.info.id == run.info.id and outer.engine.journal is run.engine.journal
        if same and not above.over:
            raise ValueError(
                "a batch inside a tool needs a key of its own, such as "
                "Context.idempotency_key; with its parent's, each would wait for the other"
            )
    await run.writer.lock()


async def save_end(run: RunState) -> None:
    """Save what is left, pause the batch if it has pending requests, and give up its lock."""
    if (run.withdrawn or run.aborted is CANCELLED) and (run.pending or run.keyed):
        await _withdraw_cancelled(run, run.pending or ())
    writer, pending = run.writer, run.pending
    paused_until = max((request.expires or 0 for request in pending or ()), default=None)
    cut_short = run.aborted is not None
    ending = Ending(run.calls, run.planner.starts, paused_until, cut_short, run.keyed, run.driver)
    try:
        saved = await run.unless_hurried(partial(writer.close, ending))
    finally:
        if writer.locked:
            await run.unless_hurried(writer.unlock)
    if saved is False:
        await run.unless_hurried(writer.save_records)
    # A save that was cut off may yet store the pause.
    if pending and ((saved is None and not run.keyed) or nested.is_abandoned(run)):
        await run.unless_hurried(partial(nested.withdraw, run.engine, run.info, [run.info.id]))
    if pending and not saved:
        run.pending = None
        for call in run.states.values():
            if call.step.provisional and call.result is not None:
                call.result.error = _UNPAUSABLE


async def _withdraw_cancelled(run: RunState, pending: Sequence[Request]) -> None:
    """What the application has cancelled is not to be approved later."""
    # A batch with a key or a driver may be cancelled only to be taken up again.
    wholly = run.aborted is CANCELLED and not run.keyed and run.driver is None
    error = CANCELLED if wholly else WITHDRAWN
    withdrawn = set(run.withdrawn)
    inner: list[str] = []
    for step, call in run.states.items():
        if call.result is None or not (wholly or (step.cause or step).position in withdrawn):
            continue
        if step.provisional:
            call.result.error = error
            run.scheduler.withdraw(step, error)
            if call.items is None:
                run.writer.note_result(call, call.result, False)
        batch_ids = call.nested or run.writer.stored.nested(call.place)
        if batch_ids and call.result.error is error:
            inner += batch_ids
            # In place of its tool's value, with which a later run would resume those batches.
            run.writer.note_nested(call, call.result, [])
    run.pending = [one for one in pending if not wholly and one.position not in withdrawn]
    await run.unless_hurried(partial(nested.withdraw, run.engine, run.info, inner))
