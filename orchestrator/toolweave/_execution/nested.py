"""A batch that pauses inside a tool, such as a sub-agent's, pauses the call that runs the tool.

Its requests join those of the outer batch, under keys that say which batch they belong to. To
resume the outer batch resumes the inner one, and does not run the tool again: the tool's value
stands, and a note tells the model what became of the calls that waited.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from .._base.calls import Error, Result
from .._base.options import RunOptions
from .._base.requests import Decisions, Request
from .._base.text import shorten
from .._journal.stored import StoredBatch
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


class _Inner(NamedTuple):
    """How to resume an inner batch. `options` are those that differ from the outer batch's."""

    engine: Engine
    options: RunOptions


def report_to_parent(run: RunState) -> None:
    """A batch has ended. Tell the call inside whose tool it ran whether it is paused."""
    parent = next(iter(ancestors(run)), None)
    if parent is None or parent.over:
        return
    call, outer, batch_id = parent.call, parent.run, run.info.id
    remembered = outer.engine.shared.paused_inside
    if run.pending and run.driver is None:
        call.nested = {**(call.nested or {}), batch_id: run.pending}
        options: RunOptions = {"caller": run.info.caller}
        if run.info.deps is not outer.info.deps:
            options["deps"] = run.info.deps
        remembered[batch_id] = _Inner(run.engine, options)
        if len(remembered) > _MAX_REMEMBERED:
            remembered.pop(next(iter(remembered)), None)
    elif call.nested:  # the tool has resumed it by itself
        call.nested.pop(batch_id, None)
        remembered.pop(batch_id, None)


def pause(run: RunState, call: CallState, result: Result) -> None:
    """Answer, for now, a call whose tool has left batches paused."""
    assert call.nested is not None
    run.writer.note_nested(call, result, list(call.nested))
    run.pending = run.pending or []
    for batch_id, requests in call.nested.items():
        run.pending += [_keyed(batch_id, request) for request in requests]
    call.result = replace(result, error=_WAITING)
    run.scheduler.pause(call.step, _WAITING)


def _keyed(batch_id: str, request: Request) -> Request:
    key: Any = batch_id, request.key
    return replace(request, key=key)


def split(batch_id: str, decisions: Decisions) -> tuple[Decisions, dict[str, dict[Any, Any]]]:
    """The decisions on a batch's own calls, and by id those for batches inside its tools."""
    own: dict[Any, Any] = {}
    inner: dict[str, dict[Any, Any]] = {}
    for key, decision in decisions.items():
        rest = key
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


def resume_inside(run: RunState, call: CallState) -> None:
    """Resume the batches that the call left paused, and answer it with what comes of them."""
    call.task = run.in_background(partial(_resume, run, call))


async def _resume(run: RunState, call: CallState) -> None:
    stored, remembered = run.writer.stored, run.engine.shared.paused_inside
    found = stored.result(call.job, call.place)
    assert found is not None
    result, notes, call.nested = found[0], [], {}
    for batch_id in stored.nested(call.place):
        # In another process, all that can be tried is the outer batch's own orchestrator.
        engine, options = remembered.get(batch_id) or _Inner(run.engine, {})
        options = {"caller": run.info.caller, "deps": run.info.deps, **options}
        inner = type(run)(engine, options, batch_id)
        await _check_tools(inner)
        await inner.reopen((run.nested_decisions or {}).get(batch_id, {}))
        results = await inner.outcome()
        if results.pending:
            call.nested[batch_id] = results.pending
        else:
            notes += _outcomes(inner.calls)
            marks = [*result.untrusted, *(name for one in results for name in one.untrusted)]
            result.untrusted = tuple(dict.fromkeys(marks))
    if call.step.answered:
        return
    result.note = " ".join(filter(None, [result.note, *notes])) or None
    call.attempts, call.source = result.attempts, "journal"
    if call.nested:
        pause(run, call, result)
    else:
        run.writer.note_nested(call, result, [])
        call.result = result
        run.scheduler.answer(call.step, None, True)


async def _check_tools(inner: RunState) -> None:
    """To resume with other tools would answer the approved calls `unknown_tool`, for good."""
    entries = await inner.engine.journal.load(inner.info.id)
    names = {one.name for one in StoredBatch(entries).pending(inner.info.id, None)}
    if "pause" not in entries or not names <= inner.engine.config.tools.keys():
        raise LookupError(
            f"batch '{inner.info.id}' paused inside a tool, under an orchestrator that this "
            "process does not know; give both one journal, and resume it with that one first"
        )


def _outcomes(calls: Sequence[CallState]) -> list[str]:
    """What became of the calls that waited for approval."""
    said = []
    for whole in calls:
        for call in whole.items or [whole]:
            if call.result is not None and (call.decision is not None or call.source != "journal"):
                error = call.result.error
                text = error.message if error else f"It gave {call.result.json}"
                said.append(
                    f"Since then, its call of {call.job.name} was answered: {shorten(text, 500)}"
                )
    return said
