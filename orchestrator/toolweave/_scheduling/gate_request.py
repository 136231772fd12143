"""One attempt's request to the gate, and its ties to the tools it was started inside."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from .._base.calls import Error
from .claim_table import ClaimTable
from .claims import Claim
from .limit import NEVER, Bucket, Need, Start

NEW, WAITING, GRANTED, ENDED = "new", "waiting", "granted", "ended"


class Slot:
    """One unit of a concurrency cap.

    Attributes:
        users: Its owner, then each descendant that has borrowed it from the one before.
        heirs: Descendants that wait to borrow it.
    """

    __slots__ = ("bucket", "heirs", "users")

    def __init__(self, bucket: Bucket) -> None:
        self.bucket = bucket
        self.users: list[GateRequest] = []
        self.heirs: deque[GateRequest] = deque()


@dataclass(slots=True, eq=False, repr=False)
class GateRequest:
    """What an attempt asks for and holds. The gate's lock guards it.

    Attributes:
        table: The named claims of its orchestrator.
        batch: Slots rotate among these.
        priority: Within a batch, the highest goes first.
        parent: The ticket of the tool inside which the batch was started.
        on_notice: Called when the gate grants it, refuses it or moves its alarm.
        deadline: When its batch runs out of time.
        label: Names its call to a person who asks what is waiting.
        ancestors: Its parent, and so on up, as far as they hold a claim or a slot.
        order: Its place in `table`, while it is there.
        parked: The limit it waits at, and which of its entries there is the live one.
        followers: Nested tickets that wait for it, by their claims.
        waiting_below: Its descendants that wait.
    """

    table: "ClaimTable[GateRequest]" = field(init=False)
    batch: object = field(init=False)
    claims: Sequence[Claim] = ()
    needs: Sequence[Need] = ()
    priority: float = 0.0
    parent: "GateRequest | None" = None
    on_notice: Callable[[], None] | None = None
    deadline: float = NEVER
    label: str = ""

    status: str = NEW
    refusal: Error | None = None
    alarm: float = NEVER
    waited: dict[str, float] | None = None
    starts: Sequence[Start] = ()
    slots: Sequence[Slot] = ()
    ancestors: "Sequence[GateRequest]" = ()
    order: int | None = None
    parked: tuple[Bucket, int] | None = None
    give_up_at: float = NEVER
    followers: "dict[tuple[Claim, ...], deque[GateRequest]] | None" = None
    waiting_below: "set[GateRequest] | None" = None
    _waiting: tuple[str, float] | None = None
    _limited_since: float = NEVER

    def notice(self) -> None:
        """The gate has granted it, refused it or moved its alarm. Called from any thread."""
        if self.on_notice is not None:
            self.on_notice()

    def note_wait(self, cause: str | None, now: float) -> None:
        if self._waiting:
            earlier, since = self._waiting
            self.waited = self.waited or {}
            self.waited[earlier] = self.waited.get(earlier, 0.0) + now - since
        self._waiting = (cause, now) if cause else None
        if cause in ("rate", "slots"):
            self._limited_since = self.limited_since(now)

    def limited_since(self, now: float) -> float:
        """When it first waited at a limit, which is where `max_wait` counts from."""
        return min(self._limited_since, now)

    def take(self, now: float) -> None:
        starts, slots = [], []
        for limit, tenant, cost in self.needs:
            bucket = limit._bucket(tenant, now)
            if start := bucket.spend(cost):
                starts.append(start)
            if limit.concurrency:
                slot = self.inherited(bucket)
                if slot is None or not self.can_borrow(slot):
                    slot = Slot(bucket)
                    bucket.slots[slot] = None
                slot.users.append(self)
                slots.append(slot)
            if bucket.failures >= (limit.breaker or NEVER):
                bucket.open_until = now + limit.cooldown  # only this one tests the service
        self.starts, self.slots = starts, slots

    def find_ancestors(self) -> None:
        ancestors = []
        above = self.parent
        while above is not None:
            if above.status == GRANTED and (above.claims or above.slots):
                ancestors.append(above)
            above = above.parent
        self.ancestors = ancestors

    def inherited(self, bucket: Bucket) -> Slot | None:
        """The slot of this limit that the nearest ancestor has."""
        for ancestor in self.ancestors:
            for slot in ancestor.slots:
                if slot.bucket is bucket:
                    return slot
        return None

    def can_borrow(self, slot: Slot | None) -> bool:
        return slot is not None and slot.users[-1] in self.ancestors

    def blockers(self) -> "Iterator[GateRequest]":
        """The holders of conflicting claims, its ancestors aside."""
        for other in self.table.opposing(self.claims):
            if other.status == GRANTED and other not in self.ancestors:
                yield other

    def deadlocked(self, seen: "dict[GateRequest, bool]") -> bool:
        """Whether this waiting ticket needs something that will never be given back."""
        if self not in seen:
            seen[self] = True  # to come back to a ticket is to have gone round a circle
            if self.parked is None:
                seen[self] = any(holder._stalled(seen) for holder in self.blockers())
            else:
                bucket = self.parked[0]
                own = self.inherited(bucket)
                # Its own slot comes first, because a running sibling ends the search there.
                seen[self] = bucket.full and all(
                    any(user._stalled(seen) for user in slot.users if user not in self.ancestors)
                    for slots in ([own] if own else [], bucket.slots)
                    for slot in slots
                )
        return seen[self]

    def _stalled(self, seen: "dict[GateRequest, bool]") -> bool:
        return any(waiter.deadlocked(seen) for waiter in self.waiting_below or ())


def notify(tickets: Sequence[GateRequest]) -> None:
    """Pass on what the gate returned, once its lock is free."""
    for ticket in tickets:
        ticket.notice()
