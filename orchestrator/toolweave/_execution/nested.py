"""A batch that pauses inside a tool, such as a sub-agent's, pauses the call that runs the tool.

Its requests become the outer call's, under keys that say which batch they belong to. To resume the
outer batch resumes the inner one, and does not run the tool again: the tool's value stands, and a
note tells the model what became of the calls that waited.
"""

import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from .._base.caller import Identity, identity_of
from .._base.calls import Error, Result
from .._base.options import RunOptions
from .._base.requests import Decisions, Request
from .._journal.stored import StoredBatch
from .._journal.upkeep import UPKEEP
from .._permissions.approval import read_key
from .._planning.records import BatchInfo
from .attempt import ancestors
from .call_state import CallState
from .engine import Engine
from .state import RunState

_WAITING = Error(
    "needs_approval",
    "It ran, but a call that it made is waiting for a person's approval.",
    False,
    "Do not call it again. Tell the user that it awaits approval.",
)
_MAX_REMEMBERED = 10_000


class Inner(NamedTuple):
    """How to resume an inner batch. `options` are those that differ from the outer batch's."""

    engine: Engine
    options: RunOptions


def inner_of(engine: Engine, batch_id: str) -> Inner:
    """In another process than the one it paused in, all that can be tried is the outer engine."""
    return engine.shared.paused_inside.get(batch_id) or Inner(engine, {})


def report_to_parent(run: RunState) -> None:
    """A batch has ended. Tell the attempt inside whose tool it ran whether it is paused."""
    parent = next(iter(ancestors(run)), None)
    if parent is None or parent.over:
        return
    outer, batch_id = parent.run, run.info.id
    if run.pending and run.driver is None:
        parent.nested = {**(parent.nested or {}), batch_id: run.pending}
        # What it shares with the outer batch, it takes afresh from `resume`, rights included.
        options: RunOptions = {}
        if identity_of(run.info.caller) != identity_of(outer.info.caller):
            options["caller"] = run.info.caller
        if run.info.deps is not outer.info.deps:
            options["deps"] = run.info.deps
        remembered = outer.engine.shared.paused_inside
        remembered[batch_id] = Inner(run.engine, options)
        if len(remembered) > _MAX_REMEMBERED:
            remembered.pop(next(iter(remembered)), None)
    elif parent.nested and parent.nested.pop(batch_id, None):  # the tool has resumed it by itself
        forget(outer, [batch_id])


def forget(run: RunState, batch_ids: Iterable[str]) -> None:
    """These inner batches will not be resumed from here again."""
    for batch_id in batch_ids:
        run.engine.shared.paused_inside.pop(batch_id, None)


async def withdraw(first: Engine, batch: BatchInfo, batch_ids: Sequence[str]) -> None:
    """Take batches off the list of those that wait. `batch` wants their calls no longer."""
    left = [(first, batch_id) for batch_id in batch_ids]
    while left:
        outer, batch_id = left.pop()
        engine = inner_of(outer, batch_id).engine
        try:
            # As expired, and not as finished, since its secrets have yet to be erased.
            await engine.journal.save(batch_id, {}, (), time.time())
            stored = StoredBatch(await engine.journal.load(batch_id))
            left += [(engine, one) for call in stored.nesting() for one in call["batches"]]
        except Exception as error:
            batch.complain("journal_failed", error)
        outer.shared.paused_inside.pop(batch_id, None)


def is_abandoned(run: RunState) -> bool:
    """Whether the batch outlived an attempt that was stopped, as one in a thread does."""
    parent = next(iter(ancestors(run)), None)
    if parent is None or not parent.over or parent.stopped is None or run.driver is not None:
        return False
    return run.info.id not in (parent.call.nested or ())  # with a key, a hedge has the same batch


def pause(run: RunState, call: CallState, result: Result) -> None:
    """Answer, for now, a call whose tool has left batches paused."""
    assert call.nested is not None
    run.writer.note_nested(call, result, list(call.nested))
    run.pending = run.pending or []
    where = run.info.id, call.job.position, call.job.item
    for batch_id, requests in call.nested.items():
        run.pending += [_lifted(request, batch_id, *where) for request in requests]
    call.result = replace(result, error=_WAITING)
    run.scheduler.pause(call.step, _WAITING)


def _lifted(request: Request, inner: str, outer: str, position: int, item: int | None) -> Request:
    """With its own position, a decision keyed by that would fall on another outer call."""
    key: Any = inner, request.key
    return replace(request, key=key, batch_id=outer, position=position, item=item)


async def pending(engine: Engine, caller: Any) -> list[Request]:
    """The requests in the journal, each under the outermost batch that `engine` can resume."""
    if engine.config.has_secrets:
        UPKEEP.search(engine.journal)
    found: dict[str, list[Request]] = {}
    inside: set[str] = set()
    for batch_id in await engine.journal.paused():
        stored = StoredBatch(await engine.journal.load(batch_id))
        if stored.pause and (caller is None or stored.batch["caller"] == identity_of(caller)):
            known_as = stored.batch["caller"]
            whose = caller if caller is not None or known_as is None else Identity(known_as)
            found[batch_id] = await _requests(engine, batch_id, stored, whose, inside)
    return [one for batch_id in found if batch_id not in inside for one in found[batch_id]]


async def _requests(
    engine: Engine, batch_id: str, stored: StoredBatch, caller: Any, inside: set[str]
) -> list[Request]:
    requests = list(stored.pending(batch_id, caller))
    for call in stored.nesting():
        for inner_id in call["batches"] if call["tool"] in engine.config.tools else ():
            inside.add(inner_id)
            inner = inner_of(engine, inner_id).engine
            entries = StoredBatch(await inner.journal.load(inner_id))
            for request in await _requests(inner, inner_id, entries, caller, inside):
                requests.append(_lifted(request, inner_id, batch_id, *call["place"]))
    return requests


def split(batch_id: str, decisions: Decisions) -> tuple[Decisions, dict[str, dict[Any, Any]]]:
    """The decisions on a batch's own calls, and by id those for batches inside its tools."""
    own: dict[Any, Any] = {}
    inner: dict[str, dict[Any, Any]] = {}
    for given, decision in decisions.items():
        rest = key = read_key(given)
        while _names_batch(rest):  # the key may have come from a batch that this one is inside
            named, rest = rest
            if named == batch_id:
                key = rest
        if _names_batch(key):
            inner.setdefault(key[0], {})[key[1]] = decision
        else:
            own[key] = decision
    return own, inner


def _names_batch(key: Any) -> bool:
    return type(key) is tuple and len(key) == 2 and isinstance(key[0], str)
