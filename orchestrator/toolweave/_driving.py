"""The functions of `lowlevel` that look inside an orchestrator."""

from collections.abc import Callable, Collection, Mapping, Sequence
from copy import copy
from dataclasses import fields, replace
from functools import partial
from typing import Any, Unpack

from ._base import errors
from ._base.calls import Call
from ._base.options import RunOptions
from ._base.requests import Decisions
from ._execution import nested
from ._execution.driven_batch import DrivenBatch, Driving
from ._execution.engine import Engine
from ._execution.lifetime import LINEAGE
from ._journal.ids import check_id
from ._journal.stored import StoredBatch
from ._orchestrator import Orchestrator, check_options
from ._planning.config import Config
from ._planning.planner import Planner
from ._planning.records import BatchInfo
from ._planning.references.syntax import Reference, retarget
from ._scheduling.claims import Claim
from ._tools.tool import AnyTool


class DriverOptions(RunOptions, Driving, total=False):
    """The options of `open_batch`: those of `run`, and those of `Driving`."""


def engine_of(orchestrator: Orchestrator) -> Engine:
    """An orchestrator's settings, to read: `policy`, `approve`, `config.read_only` and the rest."""
    return orchestrator._engine


def derive(orchestrator: Orchestrator, **changes: Any) -> Orchestrator:
    """An orchestrator that shares this one's claims and limits, with some settings changed.

    Args:
        orchestrator: It stays as it is.
        changes: New values for fields of `Engine` or of its `Config`, such as `journal=`.
    """
    engine, other = orchestrator._engine, copy(orchestrator)
    planning = {one.name: changes.pop(one.name) for one in fields(Config) if one.name in changes}
    if "policy" in changes:
        planning.setdefault("policy_asks", changes["policy"] is not None)
    if "journal" in changes:
        changes.setdefault("journal_chosen", True)
    other._engine = replace(engine, config=replace(engine.config, **planning), **changes)
    return other


def note_wait(cause: str, seconds: float) -> None:
    """Inside a tool or a middleware: count time just spent as waiting, and not as running."""
    attempt = LINEAGE.get()[0]()
    attempt.call.add_wait(cause, seconds)
    if attempt.call.attempts == 1:
        attempt.call.started += seconds


def mask(text: str, *, limit: int | None = 2000) -> str:
    """`text` without what looks like a credential, or, inside a tool, is a secret of its batch.

    Args:
        text: From an exception or another program.
        limit: About how many characters to keep, of the start and the end. None keeps all.
    """
    # Secrets go first: once a part of one is masked or cut, the rest cannot be recognised.
    if (lineage := LINEAGE.get()) and (attempt := lineage[0]()) is not None:
        text = attempt.run.info.secrets.scrub(text)
    return errors.mask(text, limit=limit)


def running_call() -> tuple[int, int | None]:
    """Inside a tool: its call's position, and its index if it is an item of an `[each]` call."""
    job = LINEAGE.get()[0]().call.job
    return job.position, job.item


def open_batch(
    orchestrator: Orchestrator,
    *,
    resume: tuple[str, Decisions] | None = None,
    **options: Unpack[DriverOptions],
) -> DrivenBatch:
    """`Orchestrator.open`, with what a driver needs. Use it in `async with`.

    Args:
        orchestrator: Whose tools, claims and limits the calls have.
        resume: The id of a paused batch that has a `name`, and decisions on its requests. The
            driver submits its calls again, and those that were stored do not run twice.
        options: Those of `run`, and those of `Driving`.
    """
    check_options(options, DriverOptions)
    batch_id, decisions = resume or (None, None)
    if resume is not None:
        check_id(batch_id)
    return DrivenBatch(partial(orchestrator._local_run, options, batch_id), options, decisions)


async def read_pause(orchestrator: Orchestrator, batch_id: str) -> Mapping[str, Any]:
    """What was stored when a batch paused, or nothing: its `attachment`, and its `driver`'s name.

    This does not check whose batch it is. Use it only to choose how to resume the batch.
    """
    check_id(batch_id)
    return StoredBatch(await orchestrator.journal.load(batch_id)).pause


async def withdraw(orchestrator: Orchestrator, batch_id: str) -> None:
    """Take a paused batch's requests, and its sub-agents', out of `pending()`, unanswered."""
    engine = orchestrator._engine
    await nested.withdraw(engine, BatchInfo(batch_id, engine.config, None, None), [batch_id])


def claims_of(
    orchestrator: Orchestrator,
    call: Call,
    *,
    unknown: Collection[str] = (),
    **options: Unpack[RunOptions],
) -> Sequence[Claim]:
    """What the call's tool declares that the call touches. Compare two with `conflict`.

    Keys widen where an argument is invalid, holds a reference, or is named in `unknown`.
    """
    planner = Planner(orchestrator._engine.config, options)
    return planner.keys_of(call, unknown)


def retarget_references(
    tool: AnyTool, arguments: Mapping[str, Any], change: Callable[[Reference], int | str]
) -> dict[str, Any]:
    """A copy of JSON arguments in which each reference names the call that `change` gives for it.

    The references lose their tools' names. All other text stays as it was written.

    Raises:
        Refusal: A reference is malformed.
    """
    return {
        name: value if name in tool.verbatim else retarget(value, change, tool.marks.get(name))
        for name, value in arguments.items()
    }
