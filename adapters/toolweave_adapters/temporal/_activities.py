"""The core's `CallWorker` as Temporal's activities, with every result kept to a payload's size."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace

from temporalio import activity
from temporalio.client import Client
from temporalio.common import RawValue

from toolweave import Call, Decision, Error
from toolweave.lowlevel import (
    Assignment,
    CallOutcome,
    CallWorker,
    CheckedCall,
)

from . import _format1
from ._aborts import unless_aborted
from ._budget import MAX_PAYLOAD, MAX_SECONDS, MAX_VALUE, OVERSIZE
from ._codec import fitting, pack, size_of, unpack
from ._messages import ID_PREFIX, CheckInput, PlanInput
from ._progress import ProgressSender

_UNPLANNABLE = Error(
    "too_large",
    "Not run: the batch has more keys and references than a durable one can hold.",
    False,
    "Send fewer calls at a time.",
)
_OVERSIZE_DECISION = Decision(False, None, "The approved arguments are too large to store.")


class Activities:
    """The activities of one worker. `plan`, `check` and `report` run as local ones."""

    def __init__(self, worker: CallWorker, client: Client) -> None:
        self._worker, self._client = worker, client

    @activity.defn(name="toolweave.plan")
    async def plan(self, packed: RawValue) -> RawValue:
        """Plan a whole batch."""
        wanted = unpack(PlanInput, packed)
        plan = self._worker.plan(wanted.facts, [Call(*call) for call in wanted.calls])
        plan.approval_ttl = min(plan.approval_ttl, MAX_SECONDS)
        if wanted.version == 1:
            _format1.unfold(plan.calls)
            plan.calls = [replace(one, priority=0.0) for one in plan.calls]
        if size_of(plan) > MAX_PAYLOAD:
            plan.calls = [
                replace(one, claims=[], targets={}, preconditions=(), refusal=_UNPLANNABLE)
                for one in plan.calls
            ]
            plan.secrets = fitting(plan.secrets, MAX_PAYLOAD // 4)
        return pack(plan)

    @activity.defn(name="toolweave.check")
    async def check(self, packed: RawValue) -> RawValue:
        """Check the first calls of an assignment, as many as fit in a payload."""
        wanted, size = unpack(CheckInput, packed), 0

        def is_enough(checked: CheckedCall) -> bool:
            nonlocal size
            size += size_of(checked)
            return size > MAX_VALUE

        checking = self._worker.check(wanted.assignment, is_enough)
        answers = await unless_aborted(wanted.driver, checking) or []
        if wanted.version == 1:
            _format1.unfold([one for whole in answers for one in (whole, *(whole.items or ()))])
        # One that is too large keeps its wide claims, as any call does that is not understood.
        refused = CheckedCall(None, OVERSIZE)
        bounded = (refused if size_of(one) > MAX_VALUE else one for one in answers)
        return pack(fitting(bounded, MAX_PAYLOAD))

    @activity.defn(name="toolweave.ask")
    async def ask(self, packed: RawValue) -> RawValue:
        """Ask the `approve` callback about one call."""
        assignment = unpack(Assignment, packed)
        async with _heartbeat():
            decision = await self._worker.ask(assignment)
        return pack(_OVERSIZE_DECISION if size_of(decision) > assignment.max_size else decision)

    @activity.defn(name="toolweave.call")
    async def call(self, packed: RawValue) -> RawValue:
        """Execute one call."""
        assignment = unpack(Assignment, packed)
        async with _heartbeat():
            outcome = await self._execute(assignment)
        outcome.interrupted = outcome.interrupted and activity.is_worker_shutdown()
        if (size := size_of(outcome)) > (limit := assignment.max_size):
            message = f"It ran, but its value takes {size:,} bytes; the limit is {limit:,}."
            advice = "Do not call it again: it took effect." if outcome.wrote else "Ask for less."
            error = outcome.error or Error("too_large", message, False, advice)
            outcome = replace(outcome, error=error, json="null", media=[])
        return pack(outcome)

    async def _execute(self, assignment: Assignment) -> CallOutcome:
        if not assignment.reports:
            return await self._worker.execute(assignment)
        workflow = self._client.get_workflow_handle(ID_PREFIX + assignment.facts.batch)
        sender = ProgressSender(workflow, assignment.calls[0], assignment.reports)
        try:
            return await self._worker.execute(assignment, sender.add)
        finally:
            await sender.close()

    @activity.defn(name="toolweave.report")
    async def report(self, packed: RawValue) -> RawValue:
        """Audit and trace the calls that the workflow answered by itself."""
        await self._worker.report(unpack(Assignment, packed))
        return pack(None)


@asynccontextmanager
async def _heartbeat() -> AsyncIterator[None]:
    """Tells the server that this worker lives. The reply says whether to cancel."""
    timeout = activity.info().heartbeat_timeout
    assert timeout is not None

    async def beat() -> None:
        while True:
            await asyncio.sleep(min(0.5, timeout.total_seconds() / 4))
            activity.heartbeat()

    beating = asyncio.create_task(beat())
    try:
        yield
    finally:
        beating.cancel()
