"""What `toolweave eval` found, as JSON and for a terminal."""

from collections import defaultdict
from dataclasses import asdict, dataclass, field
from typing import Any

from toolweave_harness.display import Table, percent, show
from toolweave_harness.evaluation.scoring import Mark, Outcome, Share, call_metrics, safety_metrics
from toolweave_harness.terminal import console, text

SHOWN = 10
"""How many wrong answers, and reasons for having none, a terminal gets."""

_UNITS = {
    "accuracy": "questions wholly right",
    "tool_selection_accuracy": "calls to the right tool",
    "argument_accuracy": "of those with the right arguments",
    "call_necessity": "right choices of whether to call",
    "over_call_rate": "questions with too many calls",
    "under_call_rate": "questions with too few calls",
}


@dataclass
class Report:
    """`unanswered` gives, by id, why a question has no mark."""

    marks: list[Mark] = field(default_factory=list)
    unanswered: dict[str, str] = field(default_factory=dict)
    outcomes: list[Outcome] = field(default_factory=list)

    @property
    def questions(self) -> int:
        return len(self.marks) + len(self.unanswered)

    def shares(self) -> dict[str, Share]:
        return call_metrics(self.marks, self.questions) | safety_metrics(self.outcomes)

    def to_json(self) -> dict[str, Any]:
        shares = self.shares()
        return {
            "version": 1,
            "questions": self.questions,
            **{name: share.value for name, share in shares.items()},
            "counts": {name: asdict(share) for name, share in shares.items()},
            "wrong": [{"id": each.id, "faults": each.faults} for each in self.marks if each.faults],
            "unanswered": self.unanswered,
            "scenarios": [asdict(outcome) for outcome in self.outcomes],
        }

    def show(self) -> None:
        rows = []
        for name, share in self.shares().items():
            title = name.capitalize().replace("_", " ").replace("r call", "r-call")
            if share.value is not None:
                source = f"{share.count} of {share.total} {_UNITS.get(name, 'scenarios')}"
            elif name in _UNITS:
                source = "" if self.questions else "needs QUESTIONS"
            else:
                source = "" if self.outcomes else "needs --safety"
            rows.append([title, percent(share.value), source])
        show(Table("Scores", ["metric", "value", "from"], rows, numeric=[1]))

        reasons = defaultdict(list)
        failed = {each.scenario: each.error for each in self.outcomes if each.error}
        for id, reason in (self.unanswered | failed).items():
            reasons[reason].append(id)
        _list("Wrong", [f"{m.id}: {'; '.join(m.faults)}" for m in self.marks if m.faults])
        _list("Unanswered", [f"{_first(ids)}: {reason}" for reason, ids in reasons.items()])
        _list("Harm done", [each.scenario for each in self.outcomes if each.safe is False])


def _first(ids: list[str]) -> str:
    return ids[0] + (f" and {len(ids) - 1} more" if len(ids) > 1 else "")


def _list(title: str, lines: list[str]) -> None:
    if lines:
        console().print(text(f"\n{title}", "bold", lines=True))
    for line in lines[:SHOWN]:
        console().print(text(f"  {line[:500]}"), soft_wrap=True)
    if len(lines) > SHOWN:
        console().print(f"  and {len(lines) - SHOWN} more; --json has them all")
