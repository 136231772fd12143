"""What holds named claims and named limits across processes."""

from collections.abc import Callable, Sequence
from typing import Protocol

from ._claims import Claim
from ._limit import Need


class Lease(Protocol):
    """Attributes:
    token: Greater than that of every earlier lease.
    waited: Seconds spent waiting for it, by cause.
    """

    token: int
    waited: dict[str, float]

    def release(self, retry_after: float | None = None) -> None:
        """Give it back without blocking, from any thread. `retry_after` pauses its limits."""


class Coordinator(Protocol):
    async def acquire(
        self,
        claims: Sequence[Claim],
        needs: Sequence[Need],
        ancestors: Sequence[Lease],
        on_lost: Callable[[], None],
    ) -> Lease:
        """Wait for the claims and the limits, granted together. If cancelled, nothing is held.

        Args:
            ancestors: The leases of the tools inside which this batch was started.
            on_lost: To be called, from any thread, if the lease ends before it is released.

        Raises:
            ToolError: The call is not to run, and the model is told this.
        """
