"""A Temporal worker for an orchestrator's tools."""

from collections.abc import Callable
from dataclasses import replace
from datetime import timedelta
from typing import Any, cast

from temporalio.client import Client
from temporalio.worker import Worker

from toolweave import Orchestrator

from ._activities import Activities
from ._messages import TASK_QUEUE
from ._room import MAX_CALLS, MAX_HISTORY, MAX_VALUE
from ._tracing import Continuing
from ._workflow import BatchWorkflow

_DEFAULTS: dict[str, Any] = {
    # A call hears that it is cancelled only in the reply to a heartbeat.
    "max_heartbeat_throttle_interval": timedelta(seconds=1),
    # How long a batch waits for the worker that has it in memory, before another replays it.
    "sticky_queue_schedule_to_start_timeout": timedelta(seconds=2),
    # Temporal's default is none, which would leave every running write's outcome unknown.
    "graceful_shutdown_timeout": timedelta(seconds=30),
}


def create_worker(
    orchestrator: Orchestrator,
    client: Client,
    *,
    task_queue: str = TASK_QUEUE,
    deps: Callable[[Any], Any] | None = None,
    **options: Any,
) -> Worker:
    """A worker that runs durable batches with this orchestrator's tools, rules and limits.

    Args:
        deps: Given a batch's caller, returns the `deps` that its tools and keys see.
        options: For Temporal's `Worker`.
    """
    host = orchestrator.with_tools(orchestrator.tools.values())
    host.observers = []  # they would take each call for a batch
    host.tracer_provider = cast(Any, Continuing(host.tracer_provider))
    sizes = host.sizes
    host.sizes = replace(
        sizes,
        max_calls=min(sizes.max_calls, MAX_CALLS),
        max_resolved_size=min(sizes.max_resolved_size, MAX_VALUE),
        max_batch_size=min(sizes.max_batch_size, MAX_HISTORY),
    )
    own = Activities(host, deps)
    return Worker(
        client,
        task_queue=task_queue,
        workflows=[BatchWorkflow],
        activities=[own.plan, own.check, own.ask, own.call, own.report],
        **(_DEFAULTS | options),
    )
