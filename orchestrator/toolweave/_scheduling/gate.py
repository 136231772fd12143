"""Grants keys, slots and rate to the calls of all batches in the process. It reads no clock.

Each method takes the time, and returns the requests whose owners must now look at them: one may be
granted, be refused, or want to be poked at its `alarm`. One lock guards everything, because limits
and files are shared among orchestrators and threads.

Rules, which the Redis adapter's `gate.lua` follows too:

1. A call gets its keys, its slots and its share of each rate together, or waits in one queue.
2. Nobody jumps a queue. At a key, calls that conflict go in the order in which they came. At a
   limit, turns alternate between the oldest batch and the one with the fewest calls waiting.
3. A batch unlikely to finish by its deadline gets a limit's turns only when no other wants them.
4. In its first two queues a call holds nothing, so waiting for one thing leaves the others free.
5. After that it keeps what it gets: first its place at its keys, then each limit in one fixed
   order. So it passes each queue at most once more, and such calls cannot wait in a circle.
6. A nested call, of a batch started inside a tool, ignores its ancestors' keys and borrows their
   slots. It waits behind another waiter only while that one is not held up by a nested call, and
   nobody reserves a limit while held up by one. If the holders that a nested call waits for are
   in turn waiting for it, it is refused.
7. A call whose event loop has been closed holds nothing, and nor does a forked child.

Together these bound every wait under bounded load, whatever mix of keys and limits a call needs.
"""

import threading
from collections import deque
from collections.abc import Collection, Sequence
from itertools import chain, count

from .._base.calls import Error
from .._loop.forks import reset_after_fork
from .bucket import DEADLINE_MARGIN, LOOKAHEAD, NEVER, Bucket, Slot, forget_all_calls
from .claim_table import ClaimTable
from .claims import Claim
from .gate_request import ENDED, GRANTED, WAITING, Followers, GateRequest, Holder
from .keys import ALL_FILES
from .limit import Limit, reserving_order
from .nesting import blockers, deadlocked, stalled, waiter_to_yield_to
from .refusals import BEHIND_STUCK_THREAD, DEADLOCK, TOO_LONG, refusal_at
from .refusals import MAX_PAUSE as MAX_PAUSE
from .statistics import Statistics, call_statistics, log_long_wait, statistics_of
from .turns import Waiter
from .waiting_batch import LONG_WAIT, RECHECK, WaitingBatch

STOP_GRACE = 5.0
"""Seconds that a call waits for a thread which could not be stopped, and for which a write whose
outcome is unknown keeps its keys."""

FREE_QUEUES = 2
"""How many queues a call waits in before it keeps what it gets."""

GATE_CONSTANTS = {
    "STOP_GRACE": STOP_GRACE,
    "MAX_PAUSE": MAX_PAUSE,
    "FREE_QUEUES": FREE_QUEUES,
    "RECHECK": RECHECK,
    "LONG_WAIT": LONG_WAIT,
    "DEADLINE_MARGIN": DEADLINE_MARGIN,
    "LOOKAHEAD": LOOKAHEAD,
}
"""The numbers in the gate's rules, by name, for a coordinator that follows the same rules."""

_HELD = 1 << 62
"""Taken from the order of a granted request, which puts holders ahead of all that wait."""

_Bucket = Bucket[GateRequest]


class Gate:
    """See the rules above. The process has one, `GATE`."""

    def __init__(self) -> None:
        self._count = count(1)
        self._clear()

    def _clear(self) -> None:
        self._lock = threading.Lock()
        self._table: ClaimTable[GateRequest] = ClaimTable()
        # One orchestrator's keys enter the table as they are, which spares most programs a copy.
        self._plain_scope = 0
        self._granted: dict[GateRequest, None] = {}
        # By their orders in the table. There are none while a request waits, so the code for
        # waiting finds only requests there.
        self._holds: dict[int, Holder] = {}
        self._waiting: dict[object, WaitingBatch] = {}
        self._aside: dict[GateRequest, None] = {}
        self._orphans_sought = -NEVER
        # Granted requests whose threads were left running, and their claims.
        self._stuck: set[GateRequest] = set()
        self._stuck_claims: ClaimTable[GateRequest] = ClaimTable()
        self._lingering: ClaimTable[GateRequest] = ClaimTable()
        self._notices: list[GateRequest] = []
        # Work that an operation has set off. Doing it in turn, not by recursion, keeps the stack
        # flat however many calls one release lets go.
        self._to_follow_up: deque[tuple[tuple[Claim, ...], Followers]] = deque()
        self._to_try: deque[GateRequest] = deque()
        self._to_lend: deque[Slot[GateRequest]] = deque()
        self._to_serve: deque[_Bucket] = deque()

    def hold(self, holder: Holder, scope: object, claims: Sequence[Claim]) -> int:
        """Give a call its keys at once, if no other call conflicts with it and none is waiting.

        Most calls need only keys that nobody else wants, and making a `GateRequest` would be a
        sixth of their cost. A hold is therefore just an entry in the table of claims. When another
        call makes a request, or statistics are read, each holder is asked for a request after all.

        Returns:
            A number to give to `drop`, or 0 if the call must use `request` instead.
        """
        with self._lock:
            if self._waiting or id(scope) != self._plain_scope:
                return 0
            order = next(self._count) - _HELD
            if not self._table.add(order, holder, claims, True):  # type: ignore[arg-type]
                return 0
            self._holds[order] = holder
            return order

    def drop(self, hold: int) -> None:
        """Give back what `hold` granted, unless its holder has been asked for a request since."""
        with self._lock:
            if self._holds.pop(hold, None) is not None:
                self._table.remove(hold)

    def ask_for_requests(self) -> None:
        """Turn every hold into a granted request."""
        with self._lock:
            self._ask_for_requests()

    def _ask_for_requests(self) -> None:
        for order, holder in self._holds.items():
            request = holder.request_for_hold()
            request.scoped, request.status = request.claims, GRANTED
            request.order, request.arrival = order, order + _HELD
            self._table.replace(order, request)
            self._granted[request] = None
        self._holds.clear()

    def request(self, request: GateRequest, now: float) -> Sequence[GateRequest]:
        """Grant the request, refuse it or queue it. One that has ended may ask again.

        A request that is granted at once gets no notice: its owner looks at its `status`.
        """
        with self._lock:
            if self._holds:
                self._ask_for_requests()
            request.scoped = request.claims
            if id(request.scope) != self._plain_scope:
                if self._granted or self._waiting:
                    request.scoped = _scoped(request)
                else:
                    self._plain_scope = id(request.scope)
            if self._aside:
                self._aside.pop(request, None)
            request.arrival, request.since = next(self._count), now
            if request.parent is not None:
                request.find_ancestors()
            self._try(request, now)
            if request.status == WAITING:
                self._end_orphans(now)
            return self._finish(now)

    def release(self, request: GateRequest, now: float) -> Sequence[GateRequest]:
        """Give back what the request holds, or stop it waiting."""
        with self._lock:
            self._end(request, now)
            return self._finish(now)

    def stand_aside(self, request: GateRequest, now: float) -> Sequence[GateRequest]:
        """Release a request that waits for a coordinator, but go on listing it in statistics."""
        with self._lock:
            self._end(request, now)
            self._aside[request] = None
            return self._finish(now)

    def report(
        self, request: GateRequest, now: float, healthy: bool, retry_after: float | None
    ) -> None:
        """What the service said, before `release`. It bears on the tool's own limits only."""
        with self._lock:
            for limit, tenant, _ in request.needs:
                if limit.guards_service:
                    bucket = limit.bucket(tenant, now)
                    if retry_after:
                        bucket.paused_until = max(bucket.paused_until, now + retry_after)
                    bucket.failures = 0 if healthy else bucket.failures + 1
                    tripped = bucket.failures >= (limit.breaker or NEVER)
                    bucket.open_until = now + limit.cooldown if tripped else -NEVER
                    if bucket.waiters:
                        self._to_serve.append(bucket)

    def abandon(self, request: GateRequest, now: float) -> Sequence[GateRequest]:
        """Its thread runs on, so those that it blocks are to give up after `STOP_GRACE`."""
        with self._lock:
            if request.status == GRANTED and request not in self._stuck:
                self._stuck.add(request)
                self._stuck_claims.add(-request.arrival, request, request.scoped)
                waiters = list(self._table.opposing(request.scoped))
                for slot in request.slots:
                    if self._all_stuck(slot.bucket):
                        waiters += slot.bucket.waiters
                for waiter in waiters:
                    if waiter.status == WAITING:
                        self._set_alarm(waiter, self._gives_up(waiter, now)[0])
            return self._finish(now)

    def linger(self, request: GateRequest, now: float) -> Sequence[GateRequest]:
        """Its write may yet land. Give back its slots now, and its keys after `STOP_GRACE`."""
        with self._lock:
            self._end_orphans(now)
            if request.status == GRANTED:
                request.disown()
                request.lapses_at = now + STOP_GRACE
                self._lingering.add(request.arrival, request, request.scoped)
                self._give_back_limits(request, now)
                for waiter in self._table.opposing(request.scoped):
                    if waiter.status == WAITING:
                        self._set_alarm(waiter, request.lapses_at)
            return self._finish(now)

    def poke(self, request: GateRequest, now: float) -> Sequence[GateRequest]:
        """The request's alarm is due."""
        long_wait = None
        with self._lock:
            request.alarm = NEVER
            self._end_lapsed(request, now)
            self._end_orphans(now)
            if request.queued:
                self._to_serve.append(request.queued[0])
            self._work_off(now)
            if request.borrows or request.yields or request.reserved:
                self._try(request, now)
            if request.status == WAITING:
                when, refusal = self._gives_up(request, now)
                if when <= now:
                    self._refuse(request, refusal, now)
                else:
                    self._set_alarm(request, when)
                    if (batch := self._waiting[request.batch]).watcher is request:
                        if oldest := batch.look(now):
                            long_wait = call_statistics(oldest, self._table, now)
                        self._set_alarm(request, batch.due)
            notices = self._finish(now)
        if long_wait is not None:
            log_long_wait(long_wait)
        return notices

    def statistics(self, scope: object, now: float) -> Statistics:
        """What the requests of one orchestrator hold and wait for."""
        with self._lock:
            self._ask_for_requests()
            mine = [request for request in self._requests() if request.scope is scope]
            mine = [request for request in mine if request.lapses_at > now]
            return statistics_of(mine, self._table, now)

    def rate_admits_at(self, limit: Limit, cost: float, now: float) -> float:
        """The earliest time at which the limit's rate could admit this cost for every tenant."""
        with self._lock:
            return max([now, *(bucket.admits_at(cost, now) for bucket in limit.buckets())])

    def after_fork(self) -> None:
        """Start afresh in a child. Another thread may have had the lock, and left work undone."""
        for request in self._requests():
            request.status, request.order, request.followers = ENDED, None, None
            request.slots, request.starts, request.lapses_at = (), (), NEVER
        forget_all_calls()
        self._clear()

    def _requests(self) -> list[GateRequest]:
        waiting = (request for batch in self._waiting.values() for request in batch.requests)
        return [*self._granted, *self._aside, *waiting]

    # Granting

    def _try(self, request: GateRequest, now: float, turn: _Bucket | None = None) -> None:
        """Grant the request, or put it where it must wait. `turn` has just called it."""
        turns: Collection[_Bucket | None] = ()
        keeps = False
        if request.status == WAITING:
            if request.orphaned():
                self._end(request, now)
                return
            turns, keeps = (turn, *request.reserved), request.queues >= FREE_QUEUES
            self._leave_queue(request)
        if keeps and request.claims and not self._keys_admit(request, now):
            return
        if request.needs and not self._limits_admit(request, now, turns, keeps):
            return
        if request.claims and not keeps:
            held = request.arrival - _HELD
            if request.order is None and self._table.add(held, request, request.scoped, True):
                request.order = held
            elif not self._keys_admit(request, now):
                return
        self._granted[request] = None
        if request.status == WAITING:
            self._stop_waiting(request, now)
            request.since = now
            self._notices.append(request)
        if request.order is not None and request.order > 0:
            self._table.add(request.arrival - _HELD, request, request.scoped)
            self._leave_keys(request)
            request.order = request.arrival - _HELD
        if request.needs:
            request.take_limits(now)
        request.status = GRANTED

    def _keys_admit(self, request: GateRequest, now: float) -> bool:
        """Takes a place in the queues of its keys, and waits there unless it is first."""
        table = self._table
        if request.order is None:
            request.order = next(self._count)
            table.add(request.order, request, request.scoped)
        if request.ancestors:
            holder = next(blockers(request, table), None)
            if (ahead := holder or waiter_to_yield_to(request, table)) is None:
                return True
            ahead.followers = ahead.followers or {}
            request.follows = ahead.followers.setdefault(tuple(request.scoped), Followers())
            request.follows[request] = None
            request.yields = holder is None
        elif not table.wait(request.order, request.scoped):
            return True
        self._wait(request, "claims", "claims", now)
        return False

    def _limits_admit(
        self, request: GateRequest, now: float, turns: Collection[_Bucket | None], keeps: bool
    ) -> bool:
        """Queues the request at the first limit that does not admit it, or refuses it."""
        needs = sorted(request.needs, key=reserving_order) if keeps else request.needs
        for need in needs:
            limit, tenant, cost = need
            bucket = limit.bucket(tenant, now)
            when = bucket.admits_at(cost, now)
            if (when > now or bucket.failures) and (no := refusal_at(request, bucket, when, now)):
                self._refuse(request, no, now)
                return False
            inherited = request.inherited(bucket) if request.ancestors else None
            borrows = inherited is not None and request.can_borrow(inherited)
            has_slot = borrows or bucket.has_slot()
            if when <= now and has_slot and (not bucket.waiters or borrows or bucket in turns):
                continue
            self._join_queue(request, bucket, cost, inherited)
            if inherited and when > now:  # the next in turn may be waiting for a slot
                self._set_alarm(request, when)
            if not keeps:
                self._leave_keys(request)
            elif not stalled(bucket):
                request.reserved = reserved = []
                for limit, tenant, cost in needs[: needs.index(need)]:
                    reserved.append(limit.bucket(tenant, now))
                    reserved[-1].reserve(request, cost)
            self._wait(request, "rate" if has_slot and limit.rate else "slots", bucket, now)
            return False
        return True

    def _serve(self, bucket: _Bucket, now: float) -> None:
        """Call the next waiter, if the limit admits it."""
        while bucket.waiters:
            batch = bucket.waiters.next_batch()
            _, _, request, cost, _ = batch.waiters[0]
            when = bucket.admits_at(cost, now)
            if when > now or not bucket.has_slot():
                if not refusal_at(request, bucket, when, now):
                    if when > now:
                        self._set_alarm(request, when)
                    return
            elif (
                request.deadline != NEVER
                and not batch.late
                and len(bucket.waiters) > 1
                and now + bucket.seconds_needed(batch, now) > request.deadline
            ):
                bucket.waiters.put_last(batch)
                continue
            bucket.waiters.turn_taken(batch)
            self._try(request, now, bucket)  # leaving the queue has the bucket served again
            return

    def _lend(self, slot: Slot[GateRequest], now: float) -> None:
        """Offer a slot that has come back to the nested requests that wait to borrow it."""
        users = len(slot.users)
        for _ in range(len(slot.borrowers) if users else 0):
            self._try(next(iter(slot.borrowers)), now)  # if it must go on waiting, it goes last
            if len(slot.users) > users:
                return

    def _follow_up(self, claims: tuple[Claim, ...], followers: Followers, now: float) -> None:
        """Nested requests with the same claims have lost the request that they waited for."""
        while followers:
            holder = next(self._table.opposing(claims, 0), None)
            # A holder with no waiting descendant is no ancestor of theirs, and closes no circle.
            if holder and not holder.waiting_below and claims not in (holder.followers or ()):
                # They need not each find that out, which would be quadratic on a busy key.
                holder.followers = holder.followers or {}
                holder.followers[claims] = followers
                return
            self._try(next(iter(followers)), now)

    def _work_off(self, now: float) -> None:
        while True:
            if self._to_try:
                if (request := self._to_try.popleft()).status == WAITING:
                    self._try(request, now)
            elif self._to_follow_up:
                self._follow_up(*self._to_follow_up.popleft(), now)
            elif self._to_lend:
                self._lend(self._to_lend.popleft(), now)
            elif self._to_serve:
                self._serve(self._to_serve.popleft(), now)
            else:
                return

    def _finish(self, now: float) -> Sequence[GateRequest]:
        if self._to_serve or self._to_try or self._to_follow_up or self._to_lend:
            self._work_off(now)
        if not self._notices:
            return ()
        notices, self._notices = self._notices, []
        return notices

    # Waiting

    def _join_queue(
        self,
        request: GateRequest,
        bucket: _Bucket,
        cost: float,
        inherited: Slot[GateRequest] | None,
    ) -> None:
        waiter = Waiter(-request.priority, request.arrival, request, cost, request.expected)
        began = request.since if request.batch_began is None else request.batch_began
        bucket.waiters.add(request.batch, began, waiter)
        request.queued, request.borrows = (bucket, waiter), inherited
        if inherited is not None:
            inherited.borrowers[request] = None
        self._to_serve.append(bucket)

    def _wait(self, request: GateRequest, cause: str, queue: object, now: float) -> None:
        if queue is not request.last_queue:
            request.last_queue, request.queues = queue, request.queues + 1
        if request.status != WAITING:
            request.status = WAITING
            if (batch := self._waiting.get(request.batch)) is None:
                batch = self._waiting[request.batch] = WaitingBatch(request, now)
                self._set_alarm(request, batch.due)
            batch.requests[request] = None
            for ancestor in request.ancestors:
                ancestor.waiting_below = ancestor.waiting_below or set()
                ancestor.waiting_below.add(request)
        request.note_wait(cause, now)
        if request.ancestors and deadlocked(request, self._table):
            self._refuse(request, DEADLOCK, now)
            return
        if request.yields or (request.reserved and cause == "slots"):
            self._set_alarm(request, now + RECHECK)
        self._set_alarm(request, self._gives_up(request, now)[0])
        self._end_lapsed(request, now)

    def _gives_up(self, request: GateRequest, now: float) -> tuple[float, Error]:
        """When the request is to stop waiting where it is, and what it is told then."""
        stuck = self._stuck and self._behind_stuck(request)
        request.give_up_at = min(request.give_up_at, now + STOP_GRACE) if stuck else NEVER
        max_wait = request.queued[0].limit.max_wait if request.queued else None
        if max_wait is not None and request.limited_since(now) + max_wait < request.give_up_at:
            return request.limited_since(now) + max_wait, TOO_LONG
        return request.give_up_at, BEHIND_STUCK_THREAD

    def _behind_stuck(self, request: GateRequest) -> bool:
        if request.queued:
            return self._all_stuck(request.queued[0])
        return self._stuck_claims.first_before(0, request.scoped) is not None

    def _all_stuck(self, bucket: _Bucket) -> bool:
        newest_first = reversed(bucket.slots)
        return bucket.all_running() and all(one.users[-1] in self._stuck for one in newest_first)

    def _set_alarm(self, request: GateRequest, when: float) -> None:
        if when < request.alarm and not request.orphaned():
            request.alarm = when
            self._notices.append(request)

    # Ending

    def _end_lapsed(self, waiter: GateRequest, now: float) -> None:
        """End the lingering requests in a waiter's way whose time is up, or set its alarm.

        The waiter does this, since the loop of a lingering request may have stopped.
        """
        if self._lingering and waiter.status == WAITING:
            for request in set(self._lingering.opposing(waiter.scoped)):
                if _lapsed(request, now):
                    self._end(request, now)
                else:
                    self._set_alarm(waiter, request.lapses_at)

    def _end_orphans(self, now: float) -> None:
        if abs(now - self._orphans_sought) < RECHECK / 2:  # loops may have clocks of their own
            return
        self._orphans_sought = now
        holders = chain(self._granted, self._aside)
        orphans = [request for request in holders if request.orphaned() or _lapsed(request, now)]
        for batch in self._waiting.values():
            if batch.watcher.orphaned():
                orphans += batch.requests
        for request in orphans:
            self._end(request, now)

    def _refuse(self, request: GateRequest, refusal: Error, now: float) -> None:
        request.refusal = refusal
        self._notices.append(request)
        self._end(request, now)

    def _end(self, request: GateRequest, now: float) -> None:
        if request.status == GRANTED:
            del self._granted[request]
        elif request.status == WAITING:
            self._stop_waiting(request, now)
        else:
            self._aside.pop(request, None)
        request.status, request.ancestors = ENDED, ()
        if self._stuck and request in self._stuck:
            self._stuck.remove(request)
            self._stuck_claims.remove(-request.arrival)
        if request.lapses_at != NEVER:
            request.lapses_at = NEVER
            self._lingering.remove(request.arrival)
        if request.order is not None:
            self._leave_keys(request)
        if request.needs:
            self._give_back_limits(request, now)

    def _give_back_limits(self, request: GateRequest, now: float) -> None:
        for start in request.starts:
            start.time = min(start.time, now)
        slots, request.slots = request.slots, ()
        for slot in slots:
            slot.users.remove(request)
            if slot.users:
                self._to_lend.append(slot)
            else:
                del slot.bucket.slots[slot]
                if slot.bucket.waiters:
                    self._to_serve.append(slot.bucket)

    def _stop_waiting(self, request: GateRequest, now: float) -> None:
        request.note_wait(None, now)
        request.last_queue, request.queues, request.alarm = None, 0, NEVER
        self._leave_queue(request)
        for ancestor in request.ancestors:
            if ancestor.waiting_below:
                ancestor.waiting_below.discard(request)
        batch = self._waiting[request.batch]
        batch.remove(request)
        if batch.requests:
            self._set_alarm(batch.watcher, batch.due)
        else:
            del self._waiting[request.batch]

    def _leave_queue(self, request: GateRequest) -> None:
        """Leave the limit or the followers where it waits, and give back what it has reserved."""
        if request.queued:
            (bucket, waiter), request.queued = request.queued, None
            bucket.waiters.remove(request.batch, waiter)
            self._to_serve.append(bucket)  # it may have had the bucket's only alarm
            if request.borrows:
                del request.borrows.borrowers[request]
            for bucket in request.reserved:
                bucket.unreserve(request)
                self._to_serve.append(bucket)
            request.borrows, request.reserved = None, ()
        elif request.follows is not None:
            del request.follows[request]
            request.follows, request.yields = None, False

    def _leave_keys(self, request: GateRequest) -> None:
        if request.order is not None:
            order, request.order = request.order, None
            self._to_try += self._table.remove(order)
            if request.followers:
                self._to_follow_up += request.followers.items()
                request.followers = None


def _scoped(request: GateRequest) -> list[Claim]:
    """Its claims, with keys that no other orchestrator's can meet, files aside."""
    return [
        (key if key[:1] == ALL_FILES else (f"\0{id(request.scope)} {key[0]}", *key[1:]), mode)
        for key, mode in request.claims
    ]


def _lapsed(request: GateRequest, now: float) -> bool:
    """Whether it has lingered long enough. A time far ahead is of some other, virtual clock."""
    return request.lapses_at != NEVER and not now < request.lapses_at < now + 2 * STOP_GRACE


GATE = Gate()
reset_after_fork(GATE)
