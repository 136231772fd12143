"""A client's requests to Temporal, which outlast a server or a worker that is away."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

from temporalio.api.enums.v1 import TaskQueueType
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice.v1 import DescribeTaskQueueRequest
from temporalio.client import Client, WorkflowHandle
from temporalio.common import RawValue
from temporalio.service import RPCError, RPCStatusCode

from toolweave.lowlevel import logger

from ._codec import unpack
from ._messages import ID_PREFIX

T = TypeVar("T")

_QUIET = 5.0
"""Seconds after which a client that is still waiting checks that there are workers."""
_PASSING = {
    RPCStatusCode.UNAVAILABLE,
    RPCStatusCode.DEADLINE_EXCEEDED,
    RPCStatusCode.CANCELLED,
    RPCStatusCode.RESOURCE_EXHAUSTED,
    # What a query gets while no worker polls, or while the workflow's task is failing.
    RPCStatusCode.FAILED_PRECONDITION,
}


@dataclass(frozen=True, slots=True)
class Service:
    """One task queue of a Temporal server. `TemporalOrchestrator` describes the settings."""

    client: Client
    task_queue: str
    worker_timeout: float
    max_value_size: int

    def workflow(self, batch_id: str) -> WorkflowHandle[Any, RawValue]:
        """The workflow of a batch, which need not have started."""
        return self.client.get_workflow_handle(ID_PREFIX + batch_id, result_type=RawValue)

    async def query(self, batch_id: str, kind: type[T], name: str, *arguments: object) -> T:
        """Ask a batch's workflow. A worker answers."""
        timeout = timedelta(seconds=self.worker_timeout + 5)
        query = partial(self.workflow(batch_id).query, args=arguments, result_type=RawValue)
        return unpack(kind, await persist(lambda: query(name, rpc_timeout=timeout)))

    @contextmanager
    def expecting_workers(self, batch_id: str | None) -> Iterator[None]:
        """Logs a queue that nobody serves, perhaps for a misspelt name: it looks like a hang."""
        check = asyncio.create_task(self._look_for_workers(batch_id))
        try:
            yield
        finally:
            check.cancel()

    async def _look_for_workers(self, batch_id: str | None) -> None:
        client, queue = self.client, self.task_queue
        await asyncio.sleep(min(self.worker_timeout, _QUIET))
        request = DescribeTaskQueueRequest(
            namespace=client.namespace,
            task_queue=TaskQueue(name=queue),
            task_queue_type=TaskQueueType.TASK_QUEUE_TYPE_WORKFLOW,
        )
        with suppress(RPCError):
            found = await client.workflow_service.describe_task_queue(request)
            if not found.pollers and (log := logger("toolweave", logging.ERROR)):
                cause = f"The batch waits for `toolweave worker --task-queue {queue}`."
                log.error("no_worker", batch=batch_id, namespace=client.namespace, error=cause)


async def persist(request: Callable[[], Awaitable[T]]) -> T:
    """Repeat a request for as long as it fails for a reason that may pass."""
    while True:
        try:
            return await request()
        except RPCError as error:
            # A busy server sometimes disowns its own token for the history's next page.
            outdated = b"CurrentBranchChanged" in error.raw_grpc_status
            if error.status not in _PASSING and not outdated:
                raise
        await asyncio.sleep(0.25)


@contextmanager
def unless_gone() -> Iterator[None]:
    """Passes over a request to a workflow that has ended, or that Temporal has dropped."""
    try:
        yield
    except RPCError as error:
        if error.status is not RPCStatusCode.NOT_FOUND:
            raise
