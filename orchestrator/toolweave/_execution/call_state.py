"""What the executor knows about one call. Other packages see it as a read-only `CallRecord`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from .._base.calls import Error, Result
from .._base.requests import Decision, Request
from .._loop.backend import Cancellable
from .._planning.job import Job
from .._scheduling.step import Step


class Stoppable(Protocol):
    """An attempt, as far as its call needs to know it."""

    def stop(self, reason: Error) -> None:
        """End it as soon as can be."""


class Share(Protocol):
    """A call's part in an execution that identical calls share."""

    def lead(self) -> bool:
        """The call has passed its limits. Returns whether it is the one to run the tool."""

    def look(self) -> None:
        """Start an attempt, stop one or take the shared result, as things now stand."""

    def leave(self) -> None:
        """The call has its answer."""


@dataclass(slots=True, eq=False, repr=False)
class CallState:
    """A call from its planning to its answer. `CallRecord` describes the other attributes.

    Attributes:
        name: What a driver calls it in the journal. Empty if it is not to be stored.
        early: A driver started it on a guess, so it may run only as a harmless read.
        live: Its attempts that wait at the gate or run.
        threads: How many of its threads run on, abandoned.
        stopped: Why it was cancelled.
        unknown: Set once an attempt at a write has ended without a known outcome.
        strays: That attempt was stopped, so its write may land even after a later one's.
        outcome: The result of its attempts, while some of them may still be stopping.
        paused: Its tool ran, but something inside waits for a person.
        nested: By the id of each batch that paused inside its tool, that batch's requests.
        note: What the model is to be told beside its value.
        task: The background task that asks the policy or a person about it.
        on_done: Called when it has its result.
    """

    job: Job
    step: Step
    since: float = 0.0
    name: str | None = None
    early: bool = False
    attributes: Mapping[str, Any] | None = None
    items: "Sequence[CallState] | None" = None
    reason: str = ""
    decision: Decision | None = None
    proposed: Any = None
    waited: dict[str, float] | None = None
    started: float | None = None
    attempts: int = 0
    live: tuple[Stoppable, ...] = ()
    threads: int = 0
    stopped: Error | None = None
    unknown: Error | None = None
    strays: bool = False
    outcome: Result | None = None
    result: Result | None = None
    source: str | None = None
    paused: bool = False
    nested: dict[str, Sequence[Request]] | None = None
    note: str | None = None
    share: Share | None = None
    task: Cancellable | None = None
    on_done: Sequence[Callable[[], None]] = ()

    @property
    def place(self) -> str:
        """Names the call in the journal."""
        job = self.job
        whole = str(job.position) if self.name is None else self.name
        return whole if job.item is None or not whole else f"{whole}.{job.item}"

    def add_wait(self, cause: str, seconds: float) -> None:
        """Count time that the call spent waiting."""
        if self.waited is None:
            self.waited = {}
        self.waited[cause] = self.waited.get(cause, 0.0) + seconds
