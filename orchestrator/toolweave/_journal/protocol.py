"""What every journal offers. A journal stores text, and gives it no meaning."""

import math
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Protocol

from .audit import Record, with_prompts


class Journal(Protocol):
    """Where an orchestrator keeps paused batches, keyed batches and audit records.

    To use another store, subclass this. It only has to keep text. Every method may be called from
    any thread, on asyncio or trio.

    Attributes:
        durable: Whether it outlives the process.
    """

    durable: bool

    async def lock(self, batch_id: str) -> None:
        """Wait to be the only runner of `batch_id`, among all processes. Death gives the lock up.

        If it is cancelled, the lock is not held.
        """

    async def unlock(self, batch_id: str) -> None:
        """Give up the lock on `batch_id`, once earlier saves have taken effect.

        This may come from another task than `lock` did. A batch that has run out of time cancels
        its wait for `save` and `unlock`, which should then still take effect.
        """

    async def load(self, batch_id: str) -> dict[str, str]:
        """The entries saved under `batch_id`; none if it is unknown."""

    async def save(
        self,
        batch_id: str,
        entries: Mapping[str, str],
        records: Sequence[str] = (),
        paused_until: float | None = None,
    ) -> None:
        """Set these entries and add these audit records, all or nothing.

        Args:
            batch_id: The batch that the entries belong to.
            entries: Text by name. Each replaces an earlier entry of that name.
            records: JSON objects, each with a `time`.
            paused_until: The batch must not be dropped before this Unix time. None leaves the
                time as it is, and 0 says that the batch is no longer paused.
        """

    def records(self, since: float = 0.0, until: float = math.inf) -> AsyncIterator[Record]:
        """The audit records with `since <= time < until`, in the order saved."""

    async def audit(self, since: float = 0.0, until: float = math.inf) -> list[Record]:
        """`records`, as a list."""
        return [record async for record in with_prompts(self.records, since, until)]

    async def paused(self) -> Sequence[str]:
        """The ids of the batches whose `paused_until` has not yet come."""
        raise TypeError(f"to list pending requests, {type(self).__name__} must implement paused()")

    async def expired(self, holding: str) -> Sequence[str]:
        """The ids of the batches whose `paused_until` has passed, and is not 0.

        Without this, a batch's secrets are erased on expiry only if the process that paused it
        still runs.

        Args:
            holding: The name of an entry. Batches in which it is missing or empty are left out.
        """
        return ()

    async def prune(self, before: float) -> tuple[int, int]:
        """Delete what is older than the Unix time `before`, except paused and running batches.

        Returns how many batches and how many audit records went.
        """
