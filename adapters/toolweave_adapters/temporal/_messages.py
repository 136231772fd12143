"""What a client, a workflow and its activities tell each other, beside the core's own messages.

Temporal stores these, under the same rules as the core's: an `alias` is a field's stored name, and
a keyword-only field is absent from format 1. A change that an older worker would misread needs a
new `VERSION`. So does a change to the order in which calls start; `_format1` shows how a batch is
then kept on its own rules.
"""

from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal

from toolweave import Decision, Error
from toolweave.lowlevel import Assignment, BatchFacts, News, Progress, StoredCaller

VERSION = 2
TASK_QUEUE = "toolweave"
WORKFLOW = "toolweave.batch"
ID_PREFIX = "toolweave-"


@dataclass(slots=True)
class RunInput:
    """One `run` or `resume` of a batch.

    Attributes:
        id: Tells it from the batch's other runs.
        trace: The W3C headers of the client's span.
        decisions: Each with its call's place.
        fingerprint: Of the calls, if the batch has a key.
        watched: The client wants events, so calls are to report their progress.
        cancelled: The positions of the calls that were cancelled before this was sent.
    """

    id: str
    caller: StoredCaller | None
    timeout: float | None
    trace: dict[str, str]
    decisions: list[tuple[str, Decision]] = field(default_factory=list)
    fingerprint: str | None = None
    _: KW_ONLY
    watched: bool = False
    cancelled: tuple[int, ...] = ()


@dataclass(slots=True)
class BatchInput:
    """The workflow's input. Those not listed here are options of `run` or of the orchestrator.

    Attributes:
        version: The format of the workflow's history.
        batch: Its id.
        calls: Each as its id, its name and the text of its arguments.
        cut: What its writes are told, if the model's turn did not end normally.
        run: The first.
    """

    version: int
    batch: str
    calls: list[list[str]]
    cut: Error | None
    only: list[str] | None
    untrusted: bool
    prompt: Any
    attachment: str | None
    worker_timeout: float
    max_value_size: int
    run: RunInput = field(metadata={"alias": "visit"})
    _: KW_ONLY
    references: bool = True

    def facts(self, run: RunInput, secrets: list[str]) -> BatchFacts:
        """What an activity must know of the batch during this run, but for the prompt."""
        return BatchFacts(
            self.batch,
            run.caller,
            run.trace,
            self.only,
            self.untrusted,
            secrets,
            references=self.references,
        )


@dataclass(slots=True)
class PlanInput:
    """The input of the activity that plans a batch. It is local, so Temporal does not store it."""

    version: int
    facts: BatchFacts
    calls: list[list[str]]


@dataclass(slots=True)
class CheckInput:
    """The input of the activity that checks calls. It is local too."""

    version: int
    assignment: Assignment
    driver: int  # its `id`, by which the activity learns of an abort


@dataclass(slots=True)
class Stop:
    """Ends a run early, or with a `position`, one of its calls."""

    run: str = field(metadata={"alias": "visit"})
    reason: Error
    _: KW_ONLY
    position: int | None = None


@dataclass(slots=True)
class ProgressReport:
    """What a running call has given to `Context.progress` since its last report."""

    position: int
    item: int | None
    progress: tuple[Progress, ...]


@dataclass(slots=True)
class Admission:
    """What is to become of another run of a batch that exists.

    Attributes:
        problem: The kind of exception that the client is to raise, and its message.
        answered_by: An earlier run whose results stand, because this one brings nothing new.
        waits: How many the workflow has announced in its history so far.
        calls: The id and the name of each, for a client that does not have them.
    """

    problem: tuple[Literal["caller", "value"], str] | None = None
    answered_by: str | None = None
    waits: int = 0
    calls: list[list[str]] = field(default_factory=list)
    attachment: str | None = None


@dataclass(slots=True)
class Page:
    """Some of a run's news.

    Attributes:
        more: There is some that did not fit.
        last: The run has ended, and there is no more.
    """

    run: str = field(metadata={"alias": "visit"})
    news: list[News] = field(metadata={"alias": "entries"})
    more: bool
    last: bool


@dataclass(slots=True)
class Waiting:
    """Some of a batch's undecided requests, each with the id and the name of its call."""

    caller: StoredCaller | None
    requests: list[tuple[str, str, News]]
    more: bool
