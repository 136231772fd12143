"""Who waits for whom, once tools run batches of their own.

A tool keeps its keys and slots while the batch that it started waits for others, so waits can
form a circle. These questions find such circles, and keep the gate from making them.
"""

from collections.abc import Iterator

from .bucket import Bucket
from .claim_table import ClaimTable
from .gate_request import GateRequest

Table = ClaimTable[GateRequest]


def blockers(request: GateRequest, table: Table) -> Iterator[GateRequest]:
    """The granted requests whose claims conflict with this one's, its ancestors aside."""
    return (one for one in table.opposing(request.scoped, 0) if one not in request.ancestors)


def deadlocked(request: GateRequest, table: Table) -> bool:
    """Whether this waiting request needs something that will never be given back."""
    seen: dict[GateRequest, bool] = {}

    def never_ends(holder: GateRequest) -> bool:
        return any(map(never_starts, holder.waiting_below or ()))

    def never_starts(waiter: GateRequest) -> bool:
        if waiter not in seen:
            seen[waiter] = True  # to come back to a request is to have gone round a circle
            if waiter.queued is None:
                seen[waiter] = any(map(never_ends, blockers(waiter, table)))
            else:
                bucket = waiter.queued[0]
                own = waiter.inherited(bucket)
                # Its own slot comes first, because a running sibling ends the search there.
                seen[waiter] = bucket.all_running() and all(
                    any(never_ends(user) for user in slot.users if user not in waiter.ancestors)
                    for slots in ([own] if own else [], bucket.slots)
                    for slot in slots
                )
        return seen[waiter]

    return never_starts(request)


def stalled(bucket: Bucket[GateRequest]) -> bool:
    """Whether every slot is held by a tool that waits for a nested call."""
    return bucket.all_running() and all(
        any(user.waiting_below for user in slot.users) for slot in bucket.slots
    )


def waiter_to_yield_to(request: GateRequest, table: Table) -> GateRequest | None:
    """The first request in the queues of a nested one's keys, if waiting for it is safe.

    It is safe while that request waits for something that ends without any nested call's help.
    """
    assert request.order is not None
    ahead = table.first_between(0, request.order, request.scoped)
    if ahead is None:
        return None
    if ahead.queued is not None:
        bucket = ahead.queued[0]
        return None if request.inherited(bucket) or stalled(bucket) else ahead
    holders = list(blockers(ahead, table))
    if not holders or any(one.waiting_below or one in request.ancestors for one in holders):
        return None
    return ahead
