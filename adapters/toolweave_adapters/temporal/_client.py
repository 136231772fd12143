"""An orchestrator whose batches run on Temporal's workers."""

import asyncio

from temporalio.client import Client

from toolweave import Call, Orchestrator
from toolweave.lowlevel import News, RemoteOrchestrator, RemoteRun, engine_of

from ._budget import MAX_VALUE
from ._connection import WorkflowConnection
from ._messages import ID_PREFIX, TASK_QUEUE, WORKFLOW, Waiting
from ._secrets import refuse_plaintext_secrets
from ._service import Service, unless_gone

_MIN_VALUE = 32_000
"""Enough for the longest error."""
_QUERIES = 16
"""How many workflows `pending` asks at once."""

_Pending = tuple[str, str | None, Call, News]


def TemporalOrchestrator(
    orchestrator: Orchestrator,
    client: Client,
    *,
    task_queue: str = TASK_QUEUE,
    worker_timeout: float = 15.0,
    max_value_size: int = MAX_VALUE,
    plaintext_secrets: bool = False,
) -> Orchestrator:
    """An orchestrator that runs each batch as a workflow. Use it on asyncio.

    Example:
        ```python
        durable = TemporalOrchestrator(orchestrator, await Client.connect("localhost:7233"))
        results = await durable.run(calls, caller="ann", key=response.id)
        ```

    The calls run in other processes, so these things differ from a local batch:

    - A `started` event means that the call was handed to the queue. Cancelling takes about a
      second. If no worker confirms it within `worker_timeout` + 5 s, the client answers unfinished
      writes `outcome_unknown`.
    - Progress reports stay in the history, so they are bounded. A call reports every 0.25 s at
      most, and after 5 s, every twentieth of the time that it has run. A report has the newest 10
      messages, clipped to 200 characters. A batch has 3,000 reports, shared evenly among its
      unanswered calls; later messages are dropped.
    - `pending()` asks each open workflow, so it needs a worker and takes longer the more are open.
      It may miss a batch that has only just started.
    - An `approve` callback runs on a worker. If that worker dies, another asks again.
    - `cache=` has no effect, since a worker would not hear of a write on another. Each worker has
      its own `statistics()`.
    - Each call's audit records hold the prompt, unless it is over 32,000 bytes. A refusal or a
      request can be recorded twice if a worker dies while writing it.
    - One trace holds the client's batch span and the workers' call spans, with links for data
      edges. It has no critical path, no span for an `[each]` call as a whole, and no links for the
      claims of calls that ran.

    Args:
        orchestrator: Describes the tools to a model. The workers' own is the one that runs them.
        client: Connected to Temporal.
        task_queue: The queue that the workers take from.
        worker_timeout: Seconds of silence after which a worker counts as lost.
        max_value_size: Bytes that one call's result may take. The lower it is, the more of a
            batch's calls can run at once.
        plaintext_secrets: Let Temporal store secrets although the client has no codec.

    Raises:
        ValueError: A tool takes or returns a secret, and nothing would encrypt it.
    """
    if not isinstance(orchestrator, Orchestrator) or not isinstance(client, Client):
        raise TypeError("TemporalOrchestrator takes an Orchestrator and a connected Client")
    if not isinstance(task_queue, str) or not isinstance(plaintext_secrets, bool):
        raise TypeError("task_queue= takes a name, and plaintext_secrets= True or False")
    if not 1 <= worker_timeout <= 3600:
        raise ValueError("worker_timeout must be from 1 to 3600 seconds")
    if not isinstance(max_value_size, int) or not _MIN_VALUE <= max_value_size <= MAX_VALUE:
        raise ValueError(f"max_value_size must be an integer from {_MIN_VALUE:,} to {MAX_VALUE:,}")
    if not plaintext_secrets:
        refuse_plaintext_secrets(engine_of(orchestrator), client)
    service = Service(client, task_queue, worker_timeout, max_value_size)
    return RemoteOrchestrator(orchestrator, _Backend(service, plaintext_secrets))


class _Backend:
    """The core's `Backend`, on Temporal."""

    def __init__(self, service: Service, plaintext_secrets: bool) -> None:
        self._service = service
        self._plaintext_secrets = plaintext_secrets

    def connect(self, run: RemoteRun) -> WorkflowConnection:
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            message = "Temporal's client needs asyncio; on trio, use run_sync in a thread"
            raise RuntimeError(message) from None
        if run.info.deps is not None:
            raise TypeError("deps= cannot travel to another process; give it to create_worker")
        if not self._plaintext_secrets:  # `with_tools` may have brought other tools
            refuse_plaintext_secrets(run.engine, self._service.client)
        return WorkflowConnection(self._service, run)

    async def pending(self, caller: str | None) -> list[_Pending]:
        service = self._service
        wanted = f"WorkflowType = '{WORKFLOW}' AND ExecutionStatus = 'Running'"
        found = [
            (one.start_time, one.id.removeprefix(ID_PREFIX))
            async for one in service.client.list_workflows(wanted)
            if one.task_queue == service.task_queue
        ]
        ids, requests = [batch_id for _, batch_id in sorted(found)], []
        with service.expecting_workers(None):
            for first in range(0, len(ids), _QUERIES):
                asking = (self._requests(one, caller) for one in ids[first : first + _QUERIES])
                requests += [one for its_own in await asyncio.gather(*asking) for one in its_own]
        return requests

    async def _requests(self, batch_id: str, caller: str | None) -> list[_Pending]:
        found: dict[str, _Pending] = {}
        more = True
        with unless_gone():
            while more:
                page = await self._service.query(batch_id, Waiting, "pending", " ".join(found))
                owner, more = page.caller.identity if page.caller else None, page.more
                if caller not in (None, owner):
                    break
                for call_id, name, news in page.requests:
                    found[news.name] = batch_id, owner, Call(call_id, name), news
        return sorted(found.values(), key=lambda one: (one[3].position, one[3].item or 0))
