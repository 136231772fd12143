"""What the scheduler knows about one call: its place in the order, and how far it has got."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

from .._base.calls import Error
from .claims import Claim

ITEM_SPACE = (1 << 32) + 1
"""The gap between the orders of two calls. The items of an `[each]` call go in between.

It is odd because orders are keys of dicts, where numbers with the same low bits collide.
"""


class State(Enum):
    """How far a step has got."""

    UNBOUND = auto()
    WAITING = auto()
    ASKING = auto()
    RUNNING = auto()
    """Started, or answered while its thread runs on. Only the driver can move it on."""
    GONE = auto()


UNBOUND, WAITING, ASKING, RUNNING, GONE = State


@dataclass(slots=True, eq=False, repr=False)
class Step:
    """A call, as far as scheduling goes. A driver makes it, and only this package changes it.

    Attributes:
        order: Its place among the steps: a multiple of `ITEM_SPACE`, plus 1 + `item` for an item.
        sources: The steps whose values it uses.
        preconditions: The steps that must succeed before it may write.
        parent: For an item of an `[each]` call, that call.
        items: For an `[each]` call, the steps that it has given its place to.
        dependents: The steps that wait for its value.
        missing: How many of its sources, or of its items, are unanswered.
        ran: Its answer came from its tool.
        cause: The step whose failure, denial or pause is at the root of this one being skipped.
        provisional: Its answer stands only until the batch is resumed.
        acknowledged: The order from which its failure skips nothing, or 0.
        waited_for: What last held it back, as one of `CAUSES`.
        after: The step whose end let it go.
        chain: The expected seconds of the longest chain of steps that starts with it.
    """

    order: int
    position: int
    name: str
    claims: Sequence[Claim]
    writes: bool = False
    sources: Sequence["Step"] = ()
    preconditions: Sequence["Step"] = ()
    parent: "Step | None" = None
    item: int | None = None

    state: State = UNBOUND
    answered: bool = False
    error: Error | None = None
    dependents: "list[Step] | None" = None
    items: "Sequence[Step] | None" = None
    missing: int = 0
    needs_approval: bool = False
    approved: bool = False
    ran: bool = False
    cause: "Step | None" = None
    provisional: bool = False
    acknowledged: int = 0
    waited_for: str | None = None
    after: "Step | None" = None
    chain: float = 0.0

    @property
    def priority(self) -> float:
        """When capacity is short, the ready step with the highest goes first."""
        return self.chain if self.parent is None else self.parent.chain

    def take_wait(self) -> str | None:
        """What has held the step back since this was last called, if anything."""
        cause, self.waited_for = self.waited_for, None
        return cause

    @property
    def label(self) -> str:
        """Names the step to the model, such as `call 2 (refund)`."""
        item = "" if self.item is None else f"[{self.item}]"
        return f"call {self.position}{item} ({self.name})"
