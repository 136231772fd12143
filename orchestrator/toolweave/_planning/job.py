"""One call on its way through a batch."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from .._base.calls import Call, Decision, Error, Result
from .._scheduling.claims import Claim
from .._scheduling.limit import Need
from .._scheduling.scheduler import Step
from .._tools.tool import AnyTool
from .references.syntax import Reference

if TYPE_CHECKING:
    from opentelemetry.trace import Span

    from .._execution.attempt import Attempt
    from .._execution.cache import Flight
    from .references.syntax import Document


@dataclass(slots=True, eq=False, repr=False)
class Job(Step):
    """A step with its tool, its arguments and its result.

    Attributes:
        tool: Unset if the name is unknown, in which case there is a `refusal`.
        text: The arguments as written.
        templates: By parameter, a value that holds references, and those of them still awaited.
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

    call: Call = field(init=False)
    tool: AnyTool = field(init=False)
    sources: "Sequence[Job]" = ()
    refusal: Error | None = None
    text: str = ""
    given: dict[str, Any] = field(init=False)
    arguments: dict[str, Any] | None = None
    references: Sequence[Reference] = ()
    templates: dict[str, tuple[Any, list[Reference]]] | None = None
    targets: "dict[Reference, Job]" = field(init=False)
    known: dict[str, Any] = field(init=False)
    element: Any = None
    filled: int = 0
    keys: Sequence[Claim] = ()
    needs: Sequence[Need] = ()
    alone: bool = False
    taint: tuple[str, ...] = ()
    secret: bool = False
    borrowed: list[Any] | None = None

    reason: str = ""
    decision: Decision | None = None
    priority: float = 0.0
    since: float = 0.0
    waited: dict[str, float] | None = None
    started: float | None = None
    live: "Sequence[Attempt]" = ()
    threads: int = 0
    unknown: Error | None = None
    outcome: Result | None = None
    result: Result | None = None
    document: "Document | None" = None
    flight: "Flight | None" = None
    intended: bool = False
    recorded: bool = False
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
