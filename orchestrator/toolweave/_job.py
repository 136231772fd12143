"""One call on its way through a batch."""

from collections.abc import Sequence
from copy import deepcopy
from typing import TYPE_CHECKING, Any

from ._calls import Call, Decision, Error, Result
from ._claims import Claim
from ._limit import Need
from ._references import Reference
from ._scheduler import Step
from ._tool import AnyTool

if TYPE_CHECKING:
    from opentelemetry.trace import Span

    from ._attempt import Attempt
    from ._cache import Flight
    from ._references import Document


class Job(Step):
    """Attributes:
    tool: Unset if the name is unknown, in which case there is a `refusal`.
    text: The arguments as written.
    templates: By parameter, the values that hold references.
    given: The JSON arguments so far, with references filled in as their values arrive.
    known: The validated values of the parameters that keys depend on.
    keys: The declared claims, without the one that orders writes.
    alone: It conflicts with every write of its batch.
    taint: The `untrusted` tools that its arguments came from.
    borrowed: The parts of sensitive values that references put into its arguments.
    since: When its present wait began, in seconds from the start of the batch.
    live: Its attempts that wait at the gate or run.
    threads: How many of its threads run on, abandoned.
    unknown: Set once an attempt at a write has ended without a known outcome.
    outcome: The result of its attempts, while some of them may still be stopping.
    """

    call: Call
    tool: AnyTool
    sources: "Sequence[Job]"
    refusal: Error | None = None
    text = ""
    given: dict[str, Any]
    arguments: dict[str, Any] | None = None
    references: Sequence[Reference] = ()
    templates: dict[str, tuple[Any, list[Reference]]] | None = None
    targets: "dict[Reference, Job]"
    known: dict[str, Any]
    element: Any = None
    filled = 0
    keys: Sequence[Claim] = ()
    needs: Sequence[Need] = ()
    alone = False
    taint: tuple[str, ...] = ()
    secret = False
    borrowed: Sequence[Any] = ()

    reason = ""
    decision: Decision | None = None
    priority = 0.0
    since = 0.0
    waited: dict[str, float] | None = None
    started: float | None = None
    attempts = 0
    live: "Sequence[Attempt]" = ()
    threads = 0
    unknown: Error | None = None
    outcome: Result | None = None
    result: Result | None = None
    document: "Document | None" = None
    flight: "Flight | None" = None
    intended = False
    recorded = False
    span: "Span | None" = None

    @property
    def place(self) -> str:
        """Names it within its batch, in the journal."""
        return str(self.position) if self.item is None else f"{self.position}.{self.item}"

    def copy_arguments(self) -> dict[str, Any]:
        """For code that may change them. Defaults are the host's own objects, and stay shared."""
        assert self.arguments is not None
        return {
            name: value if type(value) is str or name not in self.given else deepcopy(value)
            for name, value in self.arguments.items()
        }

    def note_wait(self, cause: str, seconds: float) -> None:
        if self.waited is None:
            self.waited = {}
        self.waited[cause] = self.waited.get(cause, 0.0) + seconds
