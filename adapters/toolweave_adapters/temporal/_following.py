"""Reads a run's news from its workflow, whenever the history says that there may be some."""

import asyncio
from contextlib import suppress
from functools import partial

from temporalio.api.enums.v1 import EventType
from temporalio.api.history.v1 import HistoryEvent
from temporalio.client import WorkflowFailureError
from temporalio.common import RawValue
from temporalio.converter import WorkflowSerializationContext
from temporalio.exceptions import TerminatedError

from toolweave.lowlevel import RemoteRun

from ._codec import unpack
from ._messages import Page
from ._service import Service, persist


class Follower:
    """Passes to `run` the news of the workflow's run with this id."""

    def __init__(self, service: Service, run: RemoteRun, run_id: str) -> None:
        self._service, self._run, self._run_id = service, run, run_id
        self._workflow = service.workflow(run.info.id)

    async def follow(self, waits: int) -> None:
        """Returns when there will be no more. The workflow's first `waits` were before this run."""
        changed = asyncio.Event()
        watcher = asyncio.create_task(persist(partial(self._watch, changed, waits)))
        watcher.add_done_callback(lambda _: changed.set())
        try:
            while True:
                await changed.wait()
                changed.clear()
                if watcher.done():
                    break
                if await self.read():
                    return
        finally:
            watcher.cancel()
        await self._finish(watcher.result())

    async def read(self) -> bool:
        """Take the news so far. Returns whether it is all that there will be."""
        run = self._run
        while True:
            seen = " ".join(run.seen)
            page = await self._service.query(run.info.id, Page, "read", self._run_id, seen)
            run.take(page.news)
            if not page.more:
                return page.last

    async def _watch(self, changed: asyncio.Event, waits: int) -> HistoryEvent:
        """Returns the event that ends the workflow."""
        watched = self._run.emit is not None
        async for event in self._workflow.fetch_history_events(wait_new_event=True):
            if event.event_type == EventType.EVENT_TYPE_WORKFLOW_PROPERTIES_MODIFIED:
                waits -= 1
                if waits < 0:
                    changed.set()
            elif event.event_type == EventType.EVENT_TYPE_WORKFLOW_TASK_COMPLETED and watched:
                changed.set()
        return event

    async def _finish(self, last: HistoryEvent) -> None:
        # The last event holds the result. Temporal's own way to it is one more round trip.
        payloads = last.workflow_execution_completed_event_attributes.result.payloads
        if not payloads:
            await self._salvage()
            return
        client = self._service.client
        context = WorkflowSerializationContext(
            namespace=client.namespace, workflow_id=self._workflow.id
        )
        (packed,) = await client.data_converter.with_context(context).decode(payloads, [RawValue])
        page = unpack(Page, packed)
        if page.run == self._run_id:
            self._run.take(page.news)
            if page.last:
                return
        await self.read()

    async def _salvage(self) -> None:
        """It failed, or it was terminated. Then a worker can still say how far it had got."""
        try:
            await persist(self._workflow.result)
        except WorkflowFailureError as failure:
            root: BaseException = failure
            while root.__cause__ is not None:
                root = root.__cause__
            if not isinstance(root, TerminatedError):
                message = f"the workflow of batch '{self._run.info.id}' failed: {root}"
                raise RuntimeError(message) from failure
        with suppress(TimeoutError):
            async with asyncio.timeout(self._service.worker_timeout):
                await self.read()
