"""What a workflow knows of its calls from one round to the next, and how it tells an activity."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from toolweave._base.calls import Decision, Error
from toolweave._scheduling.claims import Claim

from ._messages import Order, Outcome, Plan, Planned, Setting, Source, Subject, Verdict, Visit, Work
from ._room import Room

EXPIRED = Decision(False, None, "The request for approval expired.")


@dataclass(slots=True, eq=False)
class Record:
    """A call, or an item of one.

    Attributes:
        claims: The narrowest so far, worked out when `arrived` of its sources had succeeded.
        checked_in: The visit during which its verdict was given.
        expires: When its request for approval does, if it has made one.
        outcome: Set once its answer stands for good.
        attempts: Those made by activities that gave no such answer.
        unknown: Set once one of those may have had an effect.
        reported: The last answer that was put in the audit record and the trace.
    """

    planned: Planned
    claims: Sequence[Claim]
    item: int | None = None
    arrived: int = 0
    verdict: Verdict | None = None
    checked_in: str = ""
    items: "list[Record] | None" = None
    expires: float | None = None
    decision: Decision | None = None
    outcome: Outcome | None = None
    attempts: int = 0
    unknown: Error | None = None
    reported: Error | None = None

    def takes(self, decision: Decision) -> bool:
        """The first answer stands, but an approval can be taken back until its call begins."""
        if self.decision is None:
            return True
        return self.decision.approved and not (decision.approved or self.attempts or self.outcome)

    @property
    def json(self) -> str | None:
        """Its value, if it has succeeded."""
        if self.items is None:
            return self.outcome.json if self.outcome and not self.outcome.error else None
        values = [text for item in self.items if (text := item.json) is not None]
        return f"[{','.join(values)}]" if len(values) == len(self.items) else None


@dataclass(slots=True)
class Records:
    """Attributes:
    calls: By position, in the order they are to run.
    asked: By place, those that have paused for approval.
    """

    order: Order
    room: Room
    plan: Plan | None = None
    calls: dict[int, Record] = field(default_factory=dict)
    asked: dict[str, Record] = field(default_factory=dict)
    secrets: dict[str, None] = field(default_factory=dict)
    count: int = 0
    filled: int = 0

    def take_plan(self, plan: Plan) -> None:
        self.plan = plan
        self.calls = {one.position: Record(one, one.claims) for one in plan.calls}
        self.secrets |= dict.fromkeys(plan.secrets)
        self.count = len(plan.calls)

    def take_verdict(self, record: Record, verdict: Verdict, visit: Visit) -> None:
        record.verdict, record.checked_in = verdict, visit.id
        if verdict.claims is not None:
            record.claims = verdict.claims
        self.secrets |= dict.fromkeys(verdict.secrets)
        self.filled += verdict.filled
        if verdict.items is not None:
            record.items = [Record(record.planned, (), item) for item in range(len(verdict.items))]
            self.count += len(record.items)
            for item, its_verdict in zip(record.items, verdict.items, strict=True):
                self.take_verdict(item, its_verdict, visit)

    def subject(self, record: Record, visit: Visit) -> Subject:
        planned, verdict = record.planned, record.verdict
        return Subject(
            planned.position,
            record.item,
            self.order.calls[planned.position - 1],
            planned.targets,
            planned.refusal,
            verdict and replace(verdict, claims=None, secrets=[], shown=""),
            record.decision,
            record.checked_in != visit.id,
            record.attempts,
        )

    def work(
        self, subjects: list[Subject], visit: Visit, *, values: bool = False, prompt: bool = False
    ) -> Work:
        """An activity's input. Sources' `values` are for local ones, whose input is not stored."""
        order = self.order
        setting = Setting(
            order.batch, visit.caller, visit.trace, order.only, order.untrusted, list(self.secrets)
        )
        setting.prompt = order.prompt if prompt else None
        sources: dict[int, Source] = {}
        for subject in subjects:
            for position in subject.targets.values():
                record = self.calls[position]
                if position not in sources:
                    sources[position] = Source(
                        position,
                        order.calls[position - 1][1],
                        record.planned.untrusted,
                        record.planned.secret,
                        record.outcome.span if record.outcome else None,
                    )
                if values and subject.verdict is None and sources[position].json is None:
                    sources[position].json = record.json
        return Work(
            setting,
            subjects,
            list(sources.values()),
            count=self.count,
            filled=self.filled,
            room=order.max_value_size,
        )
