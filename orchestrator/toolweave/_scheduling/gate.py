"""Grants named claims, slots and rate across batches, all at once. No I/O and no clock.

Each method takes the time and returns the tickets whose holders must now look at them: one may be
granted, be refused, or want to be poked at its `alarm`.

Rules:

1. A ticket waits in one place: at a limit, or in the queues of its keys. It holds nothing else
   meanwhile, so only granted tickets can block each other in a circle.
2. That takes a batch started inside a tool. Such a ticket ignores its ancestors' claims, borrows
   their slots, and waits for holders only, never in a queue that may be waiting for an ancestor.
   If the holders are in turn waiting for it, it is refused.
3. One lock guards all of this, because limits are shared among orchestrators and threads.
"""

import threading
from collections import deque
from collections.abc import Sequence
from heapq import heappop, heappush
from itertools import count

from .._base.calls import Error
from .claim_table import ClaimTable, conflict
from .claims import Claim
from .gate_request import ENDED, GRANTED, WAITING, GateRequest, Slot
from .limit import NEVER, Bucket

PATIENCE = 5.0
"""Seconds that a call waits for a thread which could not be stopped."""

MAX_PAUSE = 60.0
"""A longer `Retry-After` fails calls instead of holding them."""

_LATER = "Try again later."
_CYCLE = Error(
    "resource_busy",
    "Not run: what it needs is held by a call that is waiting for it.",
    True,
    _LATER,
)
_STUCK = Error(
    "resource_busy",
    "Not run: what it needs is held by a call that cannot be stopped.",
    True,
    _LATER,
)
_SLOW = Error("rate_limited", "Not run: the wait for the tool's limit is too long.", True, _LATER)


class Gate:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._count = count(1)
        # Tickets whose threads were left running, each with its place in its table of those.
        self._stuck: dict[GateRequest, int] = {}
        self._stuck_claims: dict[int, ClaimTable[GateRequest]] = {}
        self._notices: list[GateRequest] = []
        # Work that an operation has set off. Doing it in turn, not by recursion, keeps the stack
        # flat, and lets those woken from a key's queue go before a limit hands out the same slot.
        self._freed: deque[tuple[tuple[Claim, ...], deque[GateRequest]]] = deque()
        self._woken: deque[GateRequest] = deque()
        self._returned: deque[Slot] = deque()
        self._stirred: deque[Bucket] = deque()

    def request(self, ticket: GateRequest, now: float) -> Sequence[GateRequest]:
        with self._lock:
            if ticket.parent is not None:
                ticket.find_ancestors()
            self._try(ticket, now)
            return self._finish(now)

    def release(self, ticket: GateRequest, now: float) -> Sequence[GateRequest]:
        """Give back what the ticket holds, or stop it waiting."""
        with self._lock:
            self._end(ticket, now)
            return self._finish(now)

    def report(
        self, ticket: GateRequest, now: float, healthy: bool, retry_after: float | None
    ) -> None:
        """What the service said, before `release`. It bears on the tool's own limits only."""
        with self._lock:
            for limit, tenant, _ in ticket.needs:
                if limit._of_service:
                    bucket = limit._bucket(tenant, now)
                    if retry_after:
                        bucket.paused_until = max(bucket.paused_until, now + retry_after)
                    bucket.failures = 0 if healthy else bucket.failures + 1
                    tripped = bucket.failures >= (limit.breaker or NEVER)
                    bucket.open_until = now + limit.cooldown if tripped else -NEVER
                    self._stirred.append(bucket)

    def abandon(self, ticket: GateRequest, now: float) -> Sequence[GateRequest]:
        """Its thread runs on, so those it blocks are to give up in a while."""
        with self._lock:
            if ticket.status == GRANTED:
                self._stuck[ticket] = order = -next(self._count)
                stuck = self._stuck_claims.setdefault(id(ticket.table), ClaimTable())
                stuck.add(order, ticket, ticket.claims)
                waiters = list(ticket.table.opposing(ticket.claims))
                for queue in (ticket.followers or {}).values():
                    waiters += queue
                for bucket in (slot.bucket for slot in ticket.slots if self._jammed(slot.bucket)):
                    waiters += (entry[-1] for heap in bucket.waiters.values() for entry in heap)
                for waiter in waiters:
                    if waiter.status == WAITING:
                        self._ring(waiter, self._deadline(waiter, now)[0])
            return self._finish(now)

    def poke(self, ticket: GateRequest, now: float) -> Sequence[GateRequest]:
        with self._lock:
            ticket.alarm = NEVER
            if ticket.parked:
                self._pump(ticket.parked[0], now)
            if ticket.parked and ticket.ancestors:
                self._try(ticket, now)
            if ticket.status == WAITING:
                deadline, refusal = self._deadline(ticket, now)
                if deadline <= now:
                    self._refuse(ticket, refusal, now)
                else:
                    self._ring(ticket, deadline)
            return self._finish(now)

    def _finish(self, now: float) -> Sequence[GateRequest]:
        while self._freed or self._woken or self._returned or self._stirred:
            if self._freed:
                self._follow(*self._freed.popleft(), now)
            elif self._woken:
                if (ticket := self._woken.popleft()).status == WAITING:
                    self._try(ticket, now)
            elif self._returned:
                self._lend(self._returned.popleft(), now)
            else:
                self._pump(self._stirred.popleft(), now)
        if not self._notices:
            return ()
        notices, self._notices = self._notices, []
        return notices

    def _follow(self, claims: tuple[Claim, ...], queue: deque[GateRequest], now: float) -> None:
        """Nested tickets with the same claims have lost the holder they waited for."""
        while queue:
            if (ticket := queue.popleft()).status == WAITING:
                self._try(ticket, now)
                if ticket.status == GRANTED and queue and conflict(claims, claims):
                    ticket.followers = {claims: queue}  # the rest need not each find that out
                    return

    def _try(self, ticket: GateRequest, now: float) -> None:
        """Grant the ticket, or put it where it must wait."""
        if ticket.needs and not self._limits_admit(ticket, now):
            return
        if ticket.claims and not self._keys_admit(ticket):
            self._wait(ticket, "claims", now)
            return
        if ticket.status == WAITING:
            self._stop_waiting(ticket, now)
        if ticket.needs:
            ticket.take(now)
        ticket.status = GRANTED
        self._notices.append(ticket)

    def _keys_admit(self, ticket: GateRequest) -> bool:
        table = ticket.table
        if ticket.ancestors:
            if blocker := next(ticket.blockers(), None):
                blocker.followers = blocker.followers or {}
                blocker.followers.setdefault(tuple(ticket.claims), deque()).append(ticket)
                return False
            ticket.order = -next(self._count)  # ahead of all that wait
            table.add(ticket.order, ticket, ticket.claims)
            return True
        if ticket.order is None:
            ticket.order = next(self._count)
            if not table.add(ticket.order, ticket, ticket.claims):
                return True
        return not table.wait(ticket.order, ticket.claims)

    def _limits_admit(self, ticket: GateRequest, now: float) -> bool:
        self._unpark(ticket)
        for limit, tenant, cost in ticket.needs:
            bucket = limit._bucket(tenant, now)
            when = bucket.admits_at(cost, now)
            if refusal := _hopeless(ticket, bucket, when, now):
                self._refuse(ticket, refusal, now)
                return False
            inherited = ticket.inherited(bucket)
            no_slot = bucket.full and not ticket.can_borrow(inherited)
            # One that has queued already is not sent to the back, or two limits could pass it to
            # and fro for ever.
            newcomer = ticket.status != WAITING and not inherited
            if when > now or no_slot or (newcomer and bucket.waiters):
                ticket.parked = bucket, next(self._count)
                heap = bucket.waiters.setdefault(ticket.batch, [])
                heappush(heap, (-ticket.priority, ticket.parked[1], cost, ticket))
                self._stirred.append(bucket)
                if inherited:
                    inherited.heirs.append(ticket)
                    if when > now:  # the next in turn may be waiting for the slot it can borrow
                        self._ring(ticket, when)
                self._leave_keys(ticket)
                self._wait(ticket, "slots" if no_slot else "rate", now)
                return False
        return True

    def _pump(self, bucket: Bucket, now: float) -> None:
        """Let waiters through for as long as the limit admits the next in turn."""
        while bucket.waiters:
            batch, heap = next(iter(bucket.waiters.items()))
            _, mark, cost, ticket = heap[0]
            present = ticket.parked == (bucket, mark)
            if present:
                when = bucket.admits_at(cost, now)
                if (when > now or bucket.full) and not _hopeless(ticket, bucket, when, now):
                    if when > now:
                        self._ring(ticket, when)
                    return
                bucket.waiters.move_to_end(batch)
            heappop(heap)
            if not heap:
                del bucket.waiters[batch]
            if present:
                ticket.parked = None
                self._try(ticket, now)

    def _wait(self, ticket: GateRequest, cause: str, now: float) -> None:
        if ticket.status != WAITING:
            ticket.status = WAITING
            for ancestor in ticket.ancestors:
                ancestor.waiting_below = ancestor.waiting_below or set()
                ancestor.waiting_below.add(ticket)
        ticket.note_wait(cause, now)
        if ticket.ancestors and ticket.deadlocked({}):
            self._refuse(ticket, _CYCLE, now)
        else:
            self._ring(ticket, self._deadline(ticket, now)[0])

    def _deadline(self, ticket: GateRequest, now: float) -> tuple[float, Error]:
        """When the ticket is to stop waiting where it is, and what it is told then."""
        stuck = self._stuck and self._behind_stuck(ticket)
        ticket.give_up_at = min(ticket.give_up_at, now + PATIENCE) if stuck else NEVER
        max_wait = ticket.parked[0].limit.max_wait if ticket.parked else None
        if max_wait is not None and ticket.limited_since(now) + max_wait < ticket.give_up_at:
            return ticket.limited_since(now) + max_wait, _SLOW
        return ticket.give_up_at, _STUCK

    def _behind_stuck(self, ticket: GateRequest) -> bool:
        if ticket.parked:
            return self._jammed(ticket.parked[0])
        stuck = self._stuck_claims.get(id(ticket.table))
        return stuck is not None and stuck.first_before(0, ticket.claims) is not None

    def _jammed(self, bucket: Bucket) -> bool:
        return bucket.full and all(slot.users[-1] in self._stuck for slot in reversed(bucket.slots))

    def _ring(self, ticket: GateRequest, when: float) -> None:
        if when < ticket.alarm:
            ticket.alarm = when
            self._notices.append(ticket)

    def _refuse(self, ticket: GateRequest, refusal: Error, now: float) -> None:
        ticket.refusal = refusal
        self._notices.append(ticket)
        self._end(ticket, now)

    def _end(self, ticket: GateRequest, now: float) -> None:
        if ticket.status == WAITING:
            self._stop_waiting(ticket, now)
        ticket.status = ENDED
        if self._stuck and ticket in self._stuck:
            stuck = self._stuck_claims[id(ticket.table)]
            stuck.remove(self._stuck.pop(ticket))
            if not stuck:
                del self._stuck_claims[id(ticket.table)]
        if ticket.followers:
            self._freed += ticket.followers.items()
            ticket.followers = None
        self._leave_keys(ticket)
        if ticket.needs:
            for start in ticket.starts:
                start.time = min(start.time, now)
            slots, ticket.slots = ticket.slots, ()
            for slot in slots:
                self._return(slot, ticket)

    def _return(self, slot: Slot, ticket: GateRequest) -> None:
        slot.users.remove(ticket)
        if slot.users:
            self._returned.append(slot)
        else:
            del slot.bucket.slots[slot]
            self._stirred.append(slot.bucket)

    def _lend(self, slot: Slot, now: float) -> None:
        """Offer a slot that has come back to the descendants that wait to borrow it."""
        users = len(slot.users)
        for _ in range(len(slot.heirs)):
            if len(slot.users) > users:
                return
            if (heir := slot.heirs.popleft()).parked and heir.parked[0] is slot.bucket:
                self._try(heir, now)

    def _stop_waiting(self, ticket: GateRequest, now: float) -> None:
        ticket.note_wait(None, now)
        self._unpark(ticket)
        for ancestor in ticket.ancestors:
            if ancestor.waiting_below:
                ancestor.waiting_below.discard(ticket)

    def _unpark(self, ticket: GateRequest) -> None:
        if ticket.parked:
            self._stirred.append(ticket.parked[0])  # it may have held the bucket's only alarm
            ticket.parked = None

    def _leave_keys(self, ticket: GateRequest) -> None:
        if ticket.order is not None:
            order, ticket.order = ticket.order, None
            self._woken += ticket.table.remove(order)


def _hopeless(ticket: GateRequest, bucket: Bucket, when: float, now: float) -> Error | None:
    """The refusal for a ticket that this limit will not admit in time."""
    if bucket.open_until > now:
        message = f"Not run: the service failed {bucket.failures} times in a row and seems down."
        advice = f"Do without it, or try again in {bucket.open_until - now:.0f} s."
        return Error("unavailable", message, True, advice)
    if when > now:
        max_wait = bucket.limit.max_wait
        if max_wait is None:
            too_long = bucket.paused_until > now + MAX_PAUSE
        else:
            too_long = when > ticket.limited_since(now) + max_wait
        if too_long:
            return Error(_SLOW.code, _SLOW.message, True, f"Try again in {when - now:.1f} s.")
    return None


GATE = Gate()
