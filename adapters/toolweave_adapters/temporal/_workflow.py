"""A batch as a workflow: one round for each `run` or `resume`, and durable waits between them.

Clients write by signal and read by query, which unlike updates add nothing to the history however
long they watch. They learn when to ask by following that history.
"""

import asyncio
import json
from collections import deque
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace

from temporalio import workflow
from temporalio.common import RawValue
from temporalio.exceptions import ApplicationError

from toolweave._base.calls import Decision, Error
from toolweave._execution.run import CANCELLED

from ._messages import VERSION, Admission, Asker, Order, Page, Stop, Visit, fitting, pack, unpack
from ._records import EXPIRED, Record, Records
from ._room import MAX_PAYLOAD, MAX_SECONDS, Room
from ._round import Round

_READING_TIME = 60.0


# The sandbox would import pydantic and the core anew for every batch. The tests replay histories
# from other processes instead. A message that cannot be read fails the batch, and does not hang it.
@workflow.defn(name="toolweave.batch", sandboxed=False, failure_exception_types=[ValueError])
class BatchWorkflow:
    """What the workers run. Give it to Temporal's `Replayer` to check a history."""

    @workflow.init
    def __init__(self, packed: RawValue) -> None:
        if (version := json.loads(packed.payload.data)["version"]) != VERSION:
            message = f"the batch is in format {version}, and this worker reads {VERSION}"
            raise ApplicationError(message, non_retryable=True)
        order = unpack(Order, packed)
        self._records = Records(order, Room(order.max_value_size))
        self._records.room.receive(len(packed.payload.data))
        self._visits = deque([order.visit])
        self._stops: dict[str, Error] = {}
        self._rounds: dict[str, Round] = {}
        self._latest: Round | None = None
        self._waits = 0
        self._cancelled = False
        self._closed = False

    @workflow.run
    async def run(self, packed: RawValue) -> RawValue:
        serving = asyncio.create_task(self._serve())
        while not serving.done():
            try:
                await asyncio.shield(serving)
            except asyncio.CancelledError:  # by an operator. Every call still gets its answer
                self._cancelled = True
                if self._latest is not None:
                    self._latest.abort(CANCELLED)
        return pack(self._page(serving.result()))

    async def _serve(self) -> str:
        """Returns the last visit."""
        while True:
            visit = self._visits.popleft()
            latest = await self._round(visit)
            if not await self._rest(latest):
                break
        self._closed = True
        if self._page(visit.id).more:
            # A query replays a closed workflow's whole history, and there is one for each page.
            await self._idle("finished", _READING_TIME, lambda: False)
        return visit.id

    async def _round(self, visit: Visit) -> Round:
        for record in self._records.asked.values():
            if record.decision is None and workflow.time() > (record.expires or 0):
                record.decision = EXPIRED
        for record, decision in self._decisions(visit).items():
            record.decision = decision
        self._latest = self._rounds[visit.id] = latest = Round(self._records, visit)
        if reason := CANCELLED if self._cancelled else self._stops.get(visit.id):
            latest.abort(reason)
        if visit.timeout is None:
            await latest.run()
            return latest
        late = Error("timeout", f"The batch did not finish within {visit.timeout:g} s.", True)
        left = min(visit.timeout, MAX_SECONDS)
        if len(self._rounds) == 1:  # the wait for a worker counts
            left -= (workflow.now() - workflow.info().workflow_start_time).total_seconds()
        if left <= 0:
            latest.abort(late)
        timer = asyncio.get_running_loop().call_later(max(left, 1e-3), latest.abort, late)
        await latest.run()
        timer.cancel()
        return latest

    async def _rest(self, latest: Round) -> bool:
        """Wait for a reason to run another round. Returns False if there will be none."""
        records = self._records
        assert records.plan is not None
        # What was cut short can be finished by whoever has its key, or the id of its pause.
        findable = records.order.visit.fingerprint is not None or bool(records.asked)
        if self._cancelled or not (latest.paused or (latest.left_open and findable)):
            return False
        expires = min(
            (record.expires for record in latest.paused if record.expires),
            default=workflow.time() + records.plan.approval_ttl,
        )
        state = "needs approval" if latest.paused else "cut short"
        await self._idle(state, expires - workflow.time(), lambda: bool(self._visits))
        if not self._visits:
            if latest.aborted or not latest.paused:
                return False
            for record in latest.paused:
                if not self._cancelled and (record.expires or 0) <= expires:
                    record.decision = EXPIRED
            self._visits.append(
                replace(latest.visit, id=f"after {len(self._rounds)}", timeout=None)
            )
        return True

    async def _idle(self, state: str, seconds: float, woken: Callable[[], bool]) -> None:
        # Besides showing in Temporal's lists, this is the event that clients wait for.
        workflow.upsert_memo({"last wait": state})
        self._waits += 1
        self._records.room.spend(0)
        if not woken():
            with suppress(TimeoutError):
                await workflow.wait_condition(
                    lambda: woken() or self._cancelled, timeout=max(seconds, 1e-3)
                )
            self._records.room.new_task()

    def _asked(self, place: str) -> list[Record]:
        asked = self._records.asked
        if place in asked:
            return [asked[place]]
        return [record for name, record in asked.items() if name.startswith(f"{place}.")]

    def _decisions(self, visit: Visit) -> dict[Record, Decision]:
        """Those that change something. One for an item overrides one for its whole call."""
        ordered = sorted(visit.decisions, key=lambda pair: "." in pair[0])
        given = {record: decision for place, decision in ordered for record in self._asked(place)}
        return {record: decision for record, decision in given.items() if record.takes(decision)}

    def _admit(self, visit: Visit) -> Admission:
        order, latest = self._records.order, self._latest
        if _identity(visit.caller) != _identity(order.visit.caller):
            return Admission(("caller", f"batch '{order.batch}' belongs to another caller"))
        if visit.fingerprint not in (None, order.visit.fingerprint):
            return Admission(
                ("value", "this key was already used for a batch with different calls")
            )
        for place, _ in visit.decisions:
            if not self._asked(place):
                return Admission(("value", f"call {place} of this batch did not ask for approval"))
        admission = Admission(waits=self._waits)
        if visit.fingerprint is None:
            admission.calls = [call[:2] for call in order.calls]
            admission.attachment = order.attachment
        if latest is not None and latest.ended:
            news = self._decisions(visit)
            if self._closed or not (news or latest.left_open or self._visits):
                admission.answered_by = latest.visit.id
        return admission

    def _page(self, visit: str, seen: Collection[str] = ()) -> Page:
        # A visit that came as the batch was closing has no round of its own.
        found = self._rounds.get(visit, self._latest if self._closed else None)
        if found is None:
            return Page(visit, [], False, False)
        unseen = [entry for entry in found.log if entry.name not in seen]
        entries = fitting(unseen, MAX_PAYLOAD)
        more = len(entries) < len(unseen)
        return Page(visit, entries, more, found.ended and not more)

    @workflow.query
    def admit(self, visit: RawValue) -> RawValue:
        return pack(self._admit(unpack(Visit, visit)))

    @workflow.query
    def read(self, visit: str, seen: str) -> RawValue:
        # Not an offset: a worker that replays for a query may run ahead of the workflow's next
        # task, which can then find more calls finished, and log them in another order.
        return pack(self._page(visit, set(seen.split())))

    @workflow.signal
    def visit(self, packed: RawValue) -> None:
        visit = unpack(Visit, packed)
        self._records.room.receive(len(packed.payload.data))
        if self._admit(visit).problem is None:
            self._visits.append(visit)

    @workflow.signal
    def stop(self, packed: RawValue) -> None:
        stop = unpack(Stop, packed)
        self._stops[stop.visit] = stop.reason
        if stop.visit in self._rounds:
            self._rounds[stop.visit].abort(stop.reason)


def _identity(caller: Asker | None) -> tuple[str, str | None] | None:
    return (caller.id, caller.tenant) if caller else None
