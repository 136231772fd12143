"""An orchestrator whose batches run on Temporal's workers."""

from collections.abc import Mapping
from typing import Any, Unpack, cast

from temporalio.client import Client

from toolweave import Batch, Decision, Orchestrator, Results
from toolweave._base.calls import Decisions
from toolweave._base.options import ResumeOptions, RunOptions
from toolweave._execution.feed import Calls, feed, outcome
from toolweave._orchestrator import _check

from ._activities import plain
from ._messages import TASK_QUEUE
from ._remote import Remote
from ._room import MAX_VALUE

_MIN_VALUE = 32_000
"""Room for the longest error."""


class TemporalOrchestrator(Orchestrator):
    """Runs each batch as a workflow. Use it wherever an orchestrator goes, on asyncio.

    Args:
        orchestrator: Describes the tools to a model. The workers' own is the one that runs them.
        worker_timeout: Seconds of silence after which a worker counts as lost.
        max_value_size: Bytes that one call's result may take. The lower it is, the more of a
            batch's calls can run at once.
    """

    def __init__(
        self,
        orchestrator: Orchestrator,
        client: Client,
        *,
        task_queue: str = TASK_QUEUE,
        worker_timeout: float = 15.0,
        max_value_size: int = MAX_VALUE,
    ) -> None:
        if not isinstance(orchestrator, Orchestrator) or not isinstance(client, Client):
            raise TypeError("TemporalOrchestrator takes an Orchestrator and a connected Client")
        if not 1 <= worker_timeout <= 3600:
            raise ValueError("worker_timeout must be from 1 to 3600 seconds")
        if not _MIN_VALUE <= max_value_size <= MAX_VALUE:
            raise ValueError(f"max_value_size must be from {_MIN_VALUE:,} to {MAX_VALUE:,}")
        vars(self).update(vars(orchestrator))
        self.client, self.task_queue = client, task_queue
        self.worker_timeout, self.max_value_size = worker_timeout, max_value_size

    async def run(self, calls: Calls, **options: Unpack[RunOptions]) -> Results:
        """Run a batch, and answer every call. A stream is read to its end first."""
        _check(options, RunOptions)
        run = Remote(self, options)
        feed(run, calls)
        return await outcome(run)

    def start(self, calls: Calls, **options: Unpack[RunOptions]) -> Batch:
        """`run`, with events and a way to cancel. Use it in `async with`."""
        _check(options, RunOptions)
        return Batch(lambda: Remote(self, options), calls)

    async def resume(
        self, results_id: str, decisions: Decisions, **options: Unpack[ResumeOptions]
    ) -> Results:
        """Continue a paused batch, from any process. With no decisions, wait for any batch.

        Raises:
            LookupError: Temporal has no such batch.
            PermissionError: It is another caller's.
            ValueError: A decision is on a call that did not ask for approval.
        """
        _check(options, ResumeOptions)
        run = Remote(self, cast(RunOptions, options))
        await run.reopen(results_id, _by_place(decisions))
        return await outcome(run)


def _by_place(decisions: Mapping[Any, bool | Decision]) -> list[tuple[str, Decision]]:
    placed = []
    for where, given in decisions.items():
        if not isinstance(given, bool | Decision):
            raise TypeError(f"the decision on call {where} must be True, False or a Decision")
        place = ".".join(map(str, where)) if type(where) is tuple else str(where)
        placed.append((place, plain(given) if isinstance(given, Decision) else Decision(given)))
    return placed
