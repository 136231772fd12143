"""A call, or an item of one, for the length of one round."""

from collections.abc import Sequence

from temporalio import workflow

from toolweave._scheduling.scheduler import Step

from ._messages import Outcome
from ._records import Record


class DurableStep(Step):
    """Attributes:
    outcome: What its activity said.
    losses: How many of its activities said nothing.
    since: When its present wait began.
    """

    sources: "Sequence[DurableStep]"
    outcome: Outcome | None = None
    losses = 0

    def __init__(self, record: Record, name: str) -> None:
        super().__init__()
        planned = record.planned
        self.record, self.name, self.since = record, name, workflow.time()
        self.position, self.item, self.writes = planned.position, record.item, planned.writes
        self.order = planned.order if record.item is None else planned.order + 1 + record.item
        self.claims, self.attempts = record.claims, record.attempts
        self.waited: dict[str, float] = {}

    def note_wait(self, cause: str | None) -> None:
        now = workflow.time()
        if cause is not None:
            self.waited[cause] = self.waited.get(cause, 0.0) + now - self.since
        self.since, self.waited_for = now, None

    @property
    def may_link(self) -> bool:
        """Whether it has just had the chance to change what a path leads to."""
        return self.outcome is not None or self.record.unknown is not None

    @property
    def may_move(self) -> bool:
        """Whether it has a file key that can be worked out again."""
        verdict = self.record.verdict
        if verdict is not None and (verdict.parts is None or self.answered):
            return False
        return any(key[:1] == ("file",) for key, _ in self.claims)
