"""Joins an attempt's two grants: this process's slots from the gate, and a coordinator's lease.

An attempt asks the coordinator once the gate has let it through. If it must wait there, it gives
its slots back, or it would stall calls that need no lease, and could deadlock with the holder's
nested batch. With the lease it returns to the gate, and keeps the lease only briefly if it must
wait there in turn.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

from .._base.errors import ToolError
from .._scheduling.claims import Claim
from .._scheduling.coordinator import Lease
from .._scheduling.gate import GATE
from .._scheduling.gate_request import GRANTED, WAITING, notify
from .._scheduling.limit import NEVER, Need

if TYPE_CHECKING:
    from .attempt import Attempt
    from .run import Run

_GRACE = 1.0
"""Seconds for which a lease waits for slots. With none, a busy process would never have both."""


async def take_lease(
    run: "Run",
    attempt: "Attempt",
    claims: Sequence[Claim],
    needs: Sequence[Need],
    ancestors: Sequence[Lease],
    on_lost: Callable[[], None],
) -> Lease:
    """Returns with both grants. The attempt has the gate's when this is called."""
    assert run.host.coordinator is not None
    asking = False

    def stand_aside() -> None:
        if asking and attempt.needs:
            for start in attempt.starts:
                start.time = -NEVER  # it has not happened, so it takes none of the rate
            notify(GATE.release(attempt, run.now()))

    while True:
        asking = True
        try:
            lease = await run.host.coordinator.acquire(
                claims,
                needs,
                ancestors,
                on_lost,
                run.id,
                attempt.priority,
                partial(run.runtime.call, stand_aside),
            )
        finally:
            asking = False
        for cause, seconds in lease.waited.items():
            attempt.job.note_wait(cause, seconds)
        if attempt.status == GRANTED:
            return lease
        try:
            notify(GATE.request(attempt, run.now()))
            if await _granted(run, attempt, run.now() + _GRACE):
                return lease
        except BaseException:
            lease.release()
            raise
        lease.release()
        await _granted(run, attempt, NEVER)


async def _granted(run: "Run", attempt: "Attempt", give_up: float) -> bool:
    while attempt.status == WAITING and (now := run.now()) < give_up:
        if attempt.alarm <= now:
            notify(GATE.poke(attempt, now))
            continue
        attempt.noticed = noticed = run.runtime.signal()
        if (when := min(attempt.alarm, give_up)) != NEVER:
            run.timers.at(when, noticed.set)
        await noticed.wait()
    if error := attempt.refusal:
        raise ToolError(error.message, code=error.code, retryable=True, suggestion=error.suggestion)
    return attempt.status == GRANTED
