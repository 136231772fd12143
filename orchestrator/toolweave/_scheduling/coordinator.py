"""What holds named claims and named limits across processes."""

from collections.abc import Callable, Sequence
from typing import Protocol

from .claims import Claim
from .limit import Need


class Lease(Protocol):
    """Its methods do not block, and may be called from any thread.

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


class Coordinator(Protocol):
    async def acquire(
        self,
        claims: Sequence[Claim],
        needs: Sequence[Need],
        ancestors: Sequence[Lease],
        on_lost: Callable[[], None],
        batch: str = "",
        priority: float = 0.0,
        on_wait: Callable[[], None] | None = None,
    ) -> Lease:
        """Wait for the claims and the limits, granted together. If cancelled, nothing is held.

        Args:
            ancestors: The leases of the tools inside which this batch was started, nearest first.
            on_lost: To be called, from any thread, if the lease ends before it is released.
            batch: A limit's turns rotate among these.
            priority: Within a batch, the highest goes first.
            on_wait: To be called, from any thread, if the lease cannot be given at once.

        Raises:
            ToolError: The call is not to run, and the model is told this.
        """
