"""A Temporal worker for an orchestrator's tools."""

from collections.abc import Callable
from dataclasses import replace
from datetime import timedelta
from typing import Any

from temporalio.client import Client
from temporalio.worker import Worker

from toolweave import Orchestrator
from toolweave.lowlevel import CallWorker, derive, engine_of

from ._activities import Activities
from ._budget import MAX_CALLS, MAX_HISTORY, MAX_VALUE
from ._messages import TASK_QUEUE
from ._secrets import refuse_plaintext_secrets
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
    plaintext_secrets: bool = False,
    **options: Any,
) -> Worker:
    """A worker that runs durable batches with this orchestrator's tools, rules and limits.

    Example:
        ```python
        await create_worker(orchestrator, await Client.connect("localhost:7233")).run()
        ```

    Args:
        orchestrator: Give all the workers of a queue the same tools.
        client: Connected to Temporal.
        task_queue: The queue to take work from.
        deps: Given a batch's caller, returns the `deps` that its tools and keys see.
        plaintext_secrets: Let Temporal store secrets although the client has no codec.
        options: For Temporal's `Worker`.

    Raises:
        ValueError: A tool takes or returns a secret, and nothing would encrypt it.
    """
    if deps is not None and not callable(deps):
        raise TypeError("deps= takes a function from a batch's caller to its deps")
    sizes = orchestrator.sizes
    sizes = replace(
        sizes,
        max_calls=min(sizes.max_calls, MAX_CALLS),
        max_resolved_size=min(sizes.max_resolved_size, MAX_VALUE),
        max_batch_size=min(sizes.max_batch_size, MAX_HISTORY),
    )
    engine = engine_of(derive(orchestrator, sizes=sizes))
    if plaintext_secrets is not True:
        refuse_plaintext_secrets(engine, client)
    own = Activities(CallWorker(engine, deps), client)
    return Worker(
        client,
        task_queue=task_queue,
        workflows=[BatchWorkflow],
        activities=[own.plan, own.check, own.ask, own.call, own.report],
        **(_DEFAULTS | options),
    )
