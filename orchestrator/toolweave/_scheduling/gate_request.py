"""One attempt's request to the gate, and its ties to the tools that it was started inside."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from .._base.calls import Error
from .bucket import NEVER, Bucket, Slot, Start
from .claims import Claim
from .limit import Need
from .turns import Waiter

NEW, WAITING, GRANTED, ENDED = "new", "waiting", "granted", "ended"

Followers = OrderedDict["GateRequest", None]


class Owner(Protocol):
    """Whoever made a request. The gate calls these from any thread."""

    def notice(self) -> None:
        """The gate has granted the request, refused it or moved its alarm."""

    def alive(self) -> bool:
        """False once it can never release the request, as when its event loop has been closed."""

    def label(self) -> str:
        """Names its call to a person who asks what is waiting. It is written to logs."""


class Holder(Protocol):
    """Whoever has keys from `Gate.hold`."""

    def request_for_hold(self) -> "GateRequest":
        """A request for the same keys, with its `since`. Any thread may ask, at most once."""


@dataclass(slots=True, eq=False, repr=False)
class GateRequest:
    """What an attempt asks for and holds. The attempt fills in the first group of attributes and
    reads the second. The rest are the gate's own.

    Attributes:
        owner: Acts on what the gate decides.
        scope: Its orchestrator. Keys other than `file:` keys meet only those of the same one.
        batch: Its batch. Batches take turns at a limit.
        claims: The keys that it needs.
        needs: The limits that it needs.
        priority: Seconds of the longest chain that starts with it. In a batch, the most goes first.
        parent: The request of the tool inside which the batch was started.
        batch_began: When its batch did.
        deadline: When its batch runs out of time.
        expected: Seconds that its tool usually takes, or 0 if that is unknown.
        leased: The keys that it asks of a coordinator, for statistics.

        status: `NEW`, `WAITING`, `GRANTED` or `ENDED`.
        refusal: Why it ended without being granted.
        alarm: When it is to be poked.
        waited: Seconds spent waiting, by cause.
        starts: Its entries in the windows of rates, to be stamped when the tool begins.
        slots: The slots that it holds.

        arrival: Orders it among all requests.
        since: When it was granted, or else when it arrived.
        ancestors: Its parent, and so on up, as far as they hold a claim or a slot.
        scoped: Its claims as the gate's table knows them.
        order: Its place in that table, while it is there. Negative once it is granted.
        queued: The limit at which it waits, and its entry in the queue there.
        borrows: The ancestor's slot that it waits to borrow.
        last_queue: The bucket where it last waited, or "claims".
        queues: How many queues it has waited in.
        reserved: The buckets that have set something aside for it.
        lapses_at: When its keys are freed, if it lingers.
        give_up_at: When it stops waiting for a thread that cannot be stopped.
        followers: Nested requests that wait for it, by their claims.
        follows: The followers among which it waits.
        yields: It follows a request that is itself waiting, and could overtake it.
        waiting_below: Its descendants that wait.
    """

    owner: Owner | None = None
    scope: object = None
    batch: object = None
    claims: Sequence[Claim] = ()
    needs: Sequence[Need] = ()
    priority: float = 0.0
    parent: "GateRequest | None" = None
    batch_began: float | None = None
    deadline: float = NEVER
    expected: float = 0.0
    leased: Sequence[Claim] = ()

    status: str = NEW
    refusal: Error | None = None
    alarm: float = NEVER
    waited: dict[str, float] | None = None
    starts: Sequence[Start] = ()
    slots: "Sequence[Slot[GateRequest]]" = ()

    arrival: int = 0
    since: float = 0.0
    ancestors: "Sequence[GateRequest]" = ()
    scoped: Sequence[Claim] = ()
    order: int | None = None
    queued: "tuple[Bucket[GateRequest], Waiter[GateRequest]] | None" = None
    borrows: "Slot[GateRequest] | None" = None
    last_queue: object = None
    queues: int = 0
    reserved: "Sequence[Bucket[GateRequest]]" = ()
    lapses_at: float = NEVER
    give_up_at: float = NEVER
    followers: dict[tuple[Claim, ...], Followers] | None = None
    follows: Followers | None = None
    yields: bool = False
    waiting_below: "set[GateRequest] | None" = None
    _label: str = ""
    _waiting: tuple[str, float] | None = None
    _limited_since: float = NEVER

    def orphaned(self) -> bool:
        """Whether nobody is left to act on it."""
        return (owner := self.owner) is not None and not owner.alive()

    @property
    def label(self) -> str:
        """Names its call."""
        return self._label if (owner := self.owner) is None else owner.label()

    def disown(self) -> None:
        """It outlives its batch, which it must not keep in memory."""
        self._label, self.owner, self.batch, self.ancestors = self.label, None, None, ()

    @property
    def cause(self) -> str | None:
        """What it waits for now: "claims", "slots" or "rate"."""
        return self._waiting[0] if self._waiting else None

    def note_wait(self, cause: str | None, now: float) -> None:
        """From now it waits for this, or for nothing."""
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

    def take_limits(self, now: float) -> None:
        """Spend its share of each rate, and take or borrow its slots."""
        starts, slots = [], []
        for limit, tenant, cost in self.needs:
            bucket = limit.bucket(tenant, now)
            if limit.rate and (start := bucket.spend(cost)):
                starts.append(start)
            if limit.concurrency:
                slot = self.inherited(bucket) if self.ancestors else None
                if slot is None or not self.can_borrow(slot):
                    slot = Slot(bucket)
                    bucket.slots[slot] = None
                slot.users.append(self)
                slots.append(slot)
            if limit.breaker and bucket.failures >= limit.breaker:
                bucket.open_until = now + limit.cooldown  # only this one tests the service
        self.starts, self.slots = starts, slots

    def find_ancestors(self) -> None:
        """Fill in `ancestors`."""
        ancestors = []
        below = self
        while (above := below.parent) is not None:
            if above.status == ENDED:
                # Unlinked, or batches that each start the next would all stay in memory.
                below.parent = above.parent
                continue
            if above.status == GRANTED and (above.claims or above.slots):
                ancestors.append(above)
            below = above
        self.ancestors = ancestors

    def inherited(self, bucket: "Bucket[GateRequest]") -> "Slot[GateRequest] | None":
        """The slot of this limit that the nearest ancestor has."""
        for ancestor in self.ancestors:
            for slot in ancestor.slots:
                if slot.bucket is bucket:
                    return slot
        return None

    def can_borrow(self, slot: "Slot[GateRequest] | None") -> bool:
        """Whether only its ancestors are using the slot."""
        return slot is not None and slot.users[-1] in self.ancestors


def notify(requests: Sequence[GateRequest]) -> None:
    """Pass on what the gate returned, once its lock is free."""
    for request in requests:
        if (owner := request.owner) is not None:
            owner.notice()
