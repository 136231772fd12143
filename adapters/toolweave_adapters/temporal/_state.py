"""What a workflow knows of its calls from one run to the next, and how it tells an activity."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from toolweave import Decision, Error
from toolweave.lowlevel import (
    Asked,
    AssignedCall,
    Assignment,
    CallOutcome,
    CheckedCall,
    Claim,
    PendingCall,
    PlannedBatch,
    PlannedCall,
    SourceCall,
    standing,
)

from ._budget import HistoryBudget
from ._messages import BatchInput, RunInput

_CHANGED = Decision(False, None, "Its arguments changed while the batch was paused.")


@dataclass(slots=True, eq=False)
class DurableCall:
    """A call, or an item of one.

    Attributes:
        claims: The narrowest so far, worked out when `arrived` of its sources had succeeded.
        writes: Whether it may change something, as far as its arguments are known.
        checked_in: The id of the run in which it was checked.
        expires: When its request for approval does, if it has made one.
        outcome: Set once its answer stands for good.
        attempts: How many times its tool has been started, on any worker.
        unknown: Set once an attempt that gave no answer may have had an effect.
        reported: The last answer that was put in the audit record and the trace.
    """

    planned: PlannedCall
    claims: Sequence[Claim]
    writes: bool
    item: int | None = None
    arrived: int = 0
    checked: CheckedCall | None = None
    checked_in: str = ""
    items: "list[DurableCall] | None" = None
    expires: float | None = None
    decision: Decision | None = None
    outcome: CallOutcome | None = None
    attempts: int = 0
    unknown: Error | None = None
    reported: Error | None = None

    @property
    def order(self) -> int:
        """Its step's."""
        return self.planned.order + (0 if self.item is None else 1 + self.item)

    @property
    def idempotent(self) -> bool:
        """Whether it is safe to run again."""
        return self.planned.idempotent or not self.writes

    @property
    def json(self) -> str | None:
        """Its value, if it has succeeded."""
        if self.items is None:
            return self.outcome.json if self.outcome and not self.outcome.error else None
        values = [text for item in self.items if (text := item.json) is not None]
        return f"[{','.join(values)}]" if len(values) == len(self.items) else None


@dataclass(slots=True)
class DurableBatch:
    """A batch.

    Attributes:
        calls: By position, in the order that they are to run.
        asked: By place, those that have paused for approval.
        secrets: The texts to keep out of errors and records.
        count: How many calls and items it has.
        filled: How many characters references have put into them.
    """

    input: BatchInput
    budget: HistoryBudget
    plan: PlannedBatch | None = None
    calls: dict[int, DurableCall] = field(default_factory=dict)
    asked: dict[str, DurableCall] = field(default_factory=dict)
    secrets: dict[str, None] = field(default_factory=dict)
    count: int = 0
    filled: int = 0

    def take_plan(self, plan: PlannedBatch) -> None:
        """A worker has planned the batch."""
        self.plan = plan
        self.calls = {one.position: DurableCall(one, one.claims, one.writes) for one in plan.calls}
        self.secrets |= dict.fromkeys(plan.secrets)
        self.count = len(plan.calls)

    def start_over(self, position: int) -> DurableCall:
        """Forget all that has become of a call since it was planned."""
        planned = self.calls[position].planned
        self.calls[position] = DurableCall(planned, planned.claims, planned.writes)
        return self.calls[position]

    def recall_request(self, place: str, call: DurableCall) -> None:
        """If the call asked before it started over, that request stands, or the call is denied.

        Asking again would not do: a late or repeated answer to the old request would approve it.
        """
        earlier = self.asked.get(place, call)
        if earlier is not call:
            assert earlier.checked is not None and call.checked is not None
            self.asked[place], call.expires, call.decision = call, earlier.expires, _CHANGED
            if earlier.checked.digest == call.checked.digest:
                call.checked, call.decision = earlier.checked, earlier.decision

    def take_claims(self, call: DurableCall, checked: CheckedCall) -> None:
        """A worker has said what the call touches."""
        if checked.claims is not None:
            call.claims = checked.claims
        if checked.writes is not None:
            call.writes = checked.writes
        self.secrets |= dict.fromkeys(checked.secrets)

    def take_check(self, call: DurableCall, checked: CheckedCall, run: RunInput) -> None:
        """A worker has followed the call's references, and checked its permission."""
        call.checked, call.checked_in = checked, run.id
        self.take_claims(call, checked)
        self.filled += checked.filled
        if checked.items is not None:
            indexes = range(len(checked.items))
            call.items = [DurableCall(call.planned, (), call.writes, item) for item in indexes]
            self.count += len(call.items)
            for item, its_own in zip(call.items, checked.items, strict=True):
                self.take_check(item, its_own, run)

    def standing(self, decisions: list[tuple[str, Decision]], now: float) -> dict[str, Decision]:
        """Those of the decisions that change something, by place.

        Raises:
            ValueError: One is on a call that did not ask, or would approve several items.
        """
        asked = {
            place: Asked(call.expires or 0, call.decision, bool(call.attempts or call.outcome))
            for place, call in self.asked.items()
        }
        return standing(decisions, asked, now)

    def taint(self, call: DurableCall) -> list[str]:
        """The `untrusted` tools that the call's arguments come from."""
        sources = (self.calls[position] for position in call.planned.targets.values())
        return list({name: None for source in sources for name in source.planned.untrusted})

    def pending(self, call: DurableCall) -> PendingCall:
        """The request of a call that has paused."""
        checked = call.checked
        assert checked is not None and call.expires is not None
        return PendingCall(
            checked.reason,
            checked.shown,
            not call.writes,
            self.taint(call),
            call.expires,
            checked.hidden,
            masked=checked.masked,
        )

    def assigned(self, call: DurableCall, run: RunInput) -> AssignedCall:
        """The call as a worker is to get it, without what only the workflow needs."""
        planned, checked = call.planned, call.checked
        if checked is not None:
            checked = replace(checked, claims=None, secrets=[], shown="", masked=None)
        return AssignedCall(
            planned.position,
            call.item,
            self.input.calls[planned.position - 1],
            planned.targets,
            planned.refusal,
            checked,
            call.decision,
            call.checked_in != run.id,
            call.attempts,
        )

    def assignment(
        self,
        calls: list[AssignedCall],
        run: RunInput,
        *,
        values: bool = False,
        prompt: bool = False,
    ) -> Assignment:
        """An activity's input. Sources' `values` are for local ones, whose input is not stored."""
        facts = self.input.facts(run, list(self.secrets))
        facts.prompt = self.input.prompt if prompt else None
        sources: dict[int, SourceCall] = {}
        for assigned in calls:
            for position in assigned.targets.values():
                call = self.calls[position]
                if (source := sources.get(position)) is None:
                    source = sources[position] = SourceCall(
                        position,
                        self.input.calls[position - 1][1],
                        call.planned.untrusted,
                        call.planned.secret,
                        call.outcome.span if call.outcome else None,
                    )
                if values and assigned.checked is None and source.json is None:
                    source.json, source.each = call.json, call.items is not None
        return Assignment(
            facts,
            calls,
            list(sources.values()),
            count=self.count,
            filled=self.filled,
            max_size=self.input.max_value_size,
        )
