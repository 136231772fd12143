"""The interface of what holds keys and named limits across processes, as the gate does in one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from .bucket import NEVER
from .claims import Claim
from .limit import Need


class Lease(Protocol):
    """One attempt's hold on its keys and limits, which lasts while its process can renew it.

    Its methods do not block, and may be called from any thread.

    Attributes:
        token: Greater than that of every earlier lease.
        waited: Seconds spent waiting for it, by cause.
    """

    token: int
    waited: dict[str, float]

    @property
    def valid(self) -> bool:
        """Whether it has held so far. A process that was frozen knows before `on_lost` comes."""

    def begin(self) -> None:
        """The tool starts now, which is when it counts against a rate."""

    def abandon(self) -> None:
        """Its thread cannot be stopped, so those it blocks are to give up in a while."""

    def release(self, retry_after: float | None = None, healthy: bool | None = None) -> None:
        """Give it back. `retry_after` pauses its limits, and `healthy` feeds their breakers."""

    def linger(self, retry_after: float | None = None, healthy: bool | None = None) -> None:
        """Its write may yet land. As `release`, but the keys follow only after `STOP_GRACE`."""


@dataclass(frozen=True, slots=True, kw_only=True)
class LeaseRequest:
    """What one attempt asks of a coordinator. Its functions may be called from any thread.

    Attributes:
        claims: The keys that it needs.
        needs: The limits that it needs. Each has a name.
        ancestors: The leases of the tools inside which its batch was started, nearest first.
        batch: The id of its batch. Batches take turns at a limit.
        batch_age: Seconds since its batch began.
        time_left: Seconds until its batch runs out of time.
        priority: Seconds of the longest chain that starts with it. In a batch, the most goes first.
        expected: Seconds that its tool usually takes, or 0 if that is unknown.
        label: Names the call in logs, those of other processes included.
        on_wait: To be called if the lease cannot be given at once.
        on_lost: To be called if the lease ends before it is released.
        alive: False once nobody is left to release the lease, as when its loop has been closed.
    """

    claims: Sequence[Claim] = ()
    needs: Sequence[Need] = ()
    ancestors: Sequence[Lease] = ()
    batch: str = ""
    batch_age: float = 0.0
    time_left: float = NEVER
    priority: float = 0.0
    expected: float = 0.0
    label: str = ""
    on_wait: Callable[[], None] | None = None
    on_lost: Callable[[], None] | None = None
    alive: Callable[[], bool] | None = None


class Coordinator(Protocol):
    """Makes keys and named limits hold across processes. `RedisCoordinator` is one."""

    async def acquire(self, request: LeaseRequest) -> Lease:
        """Wait for the request's keys and limits. If cancelled, nothing is held.

        Raises:
            ToolError: The call is not to run, and the model is told this.
        """
