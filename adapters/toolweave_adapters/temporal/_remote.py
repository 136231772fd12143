"""The client's side of one `run` or `resume`: sends it to the workflow, and reads what follows.

It is a `Run`, so streams, events, deadlines, cancellation and the batch's span are the core's.
"""

import asyncio
import logging
import os
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from temporalio.api.enums.v1 import EventType, TaskQueueType
from temporalio.api.history.v1 import HistoryEvent
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice.v1 import DescribeTaskQueueRequest
from temporalio.client import WorkflowFailureError, WorkflowHandle
from temporalio.common import RawValue, WorkflowIDReusePolicy
from temporalio.converter import WorkflowSerializationContext
from temporalio.exceptions import TerminatedError, WorkflowAlreadyStartedError
from temporalio.service import RPCError, RPCStatusCode

from toolweave import Call, Caller, Decision, Error, Results
from toolweave._base.context import scopes_of
from toolweave._base.errors import shorten
from toolweave._base.json import jsonable
from toolweave._base.log import logger
from toolweave._base.options import RunOptions
from toolweave._execution.run import Run
from toolweave._journal.format import fingerprint, stored_calls
from toolweave._journal.writer import check_id, keyed_id
from toolweave._planning.job import Job

from ._answers import Answers
from ._messages import VERSION, Admission, Asker, Order, Page, Stop, Visit, pack, size_of, unpack
from ._room import MAX_CALLS, MAX_PAYLOAD
from ._tracing import current_headers
from ._workflow import BatchWorkflow

if TYPE_CHECKING:
    from ._client import TemporalOrchestrator

T = TypeVar("T")

_MAX_PROMPT = 32_000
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
_EXCEPTIONS = {"caller": PermissionError, "value": ValueError}


class Remote(Run):
    host: "TemporalOrchestrator"

    def __init__(self, host: "TemporalOrchestrator", options: RunOptions) -> None:
        if asyncio._get_running_loop() is None:
            raise RuntimeError("Temporal's client needs asyncio; on trio, use run_sync in a thread")
        if options.get("deps") is not None:
            raise TypeError("deps= cannot travel to another process; give it to create_worker")
        self._key = options.get("key")
        super().__init__(host, {**options, "key": None})  # the workflow's id does a journal's work
        self._keyed_id = None if self._key is None else keyed_id(self._key, self.caller)
        self._visit = Visit(os.urandom(8).hex(), _asker(self.caller), None, {})
        self._calls: list[Call] = []
        self._answers = Answers(self._calls, self.caller, self._tell)
        self._reading = self._visit.id
        self._attachment: str | None = None
        self._sent = False
        self._silence = "The batch's workflow gave no answer for it."
        self._stopping = asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    @property
    def _handle(self) -> WorkflowHandle[Any, RawValue]:
        return self.host.client.get_workflow_handle(f"toolweave-{self.id}", result_type=RawValue)

    def begin(self) -> None:
        super().begin()
        if self.trace is not None:
            self._visit.trace = self.context.run(current_headers)

    def add(self, call: Call) -> None:
        self._calls.append(call)

    def add_all(self, calls: Sequence[Call], cut: Error | None = None) -> None:
        self._calls += calls
        self.close(cut)

    def close(self, cut: Error | None) -> None:
        self._spawn(partial(self._submit, cut))

    def pump(self) -> None:
        """The scheduler is in the workflow."""

    def abort(self, reason: Error) -> None:
        super().abort(reason)
        self._stopping.set()

    async def reopen(self, batch_id: str, decisions: list[tuple[str, Decision]]) -> None:
        check_id(batch_id)
        self.id, self._visit.decisions = batch_id, decisions
        async with asyncio.timeout(self.options.get("timeout")):
            with self._explaining():
                admission = await self._admission()
        self._calls += (Call(id, name) for id, name in admission.calls)
        self._attachment, self._sent = admission.attachment, True
        self.begin()
        self._spawn(partial(self._join, admission))

    def _tell(self, event: object) -> None:
        if self.emit is not None:
            self.emit(event)

    def _spawn(self, work: Callable[[], Awaitable[None]]) -> None:
        self._task = asyncio.create_task(self._supervise(work), context=self.context.copy())
        self._task.add_done_callback(lambda _: self._end())  # even if it never had its first line

    async def _supervise(self, work: Callable[[], Awaitable[None]]) -> None:
        """Do `work`, unless it goes on for too long after the batch is told to stop."""
        try:
            if self.aborted is None:
                async with asyncio.timeout(None) as deadline:
                    stopper = asyncio.create_task(self._stop(deadline))
                    try:
                        with self._explaining():
                            await work()
                    finally:
                        stopper.cancel()
        except TimeoutError:
            self._silence = (
                f"{self.aborted and self.aborted.message} No worker confirmed that it stopped."
            )
        except Exception as error:
            self.failure = self.failure or error

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        """A queue that nobody serves, perhaps for a misspelt name, would look like a hang."""
        check = asyncio.create_task(self._look_for_workers())
        try:
            yield
        finally:
            check.cancel()

    async def _look_for_workers(self) -> None:
        client, queue = self.host.client, self.host.task_queue
        await asyncio.sleep(min(self.host.worker_timeout, _QUIET))
        request = DescribeTaskQueueRequest(
            namespace=client.namespace,
            task_queue=TaskQueue(name=queue),
            task_queue_type=TaskQueueType.TASK_QUEUE_TYPE_WORKFLOW,
        )
        with suppress(RPCError):
            found = await client.workflow_service.describe_task_queue(request)
            if not found.pollers and (log := logger("toolweave", logging.ERROR)):
                cause = f"The batch waits for `toolweave worker --task-queue {queue}`."
                log.error("no_worker", batch=self.id, namespace=client.namespace, error=cause)

    async def _stop(self, deadline: asyncio.Timeout) -> None:
        await self._stopping.wait()
        assert self.aborted is not None
        # Long enough for the workflow to find that a call's worker is lost, and to say so.
        deadline.reschedule(asyncio.get_running_loop().time() + self.host.worker_timeout + 5)
        stop = pack(Stop(self._visit.id, self.aborted))
        while True:
            try:
                return await self._handle.signal(BatchWorkflow.stop, stop)
            except RPCError:  # it is not yet started, or has just ended, or the server is away
                await asyncio.sleep(0.1)

    def _end(self) -> None:
        answers = self._answers
        answers.fill(self._silence if self._sent else None, self.aborted, self.host.tools)
        self.results = Results(answers.results(), self.id, answers.pending())
        self.results.attachment = self._attachment
        if self.trace is not None:
            self.results.trace_id = self.trace.id
            for result in self.results:  # the batch's span counts the failures among these
                self.planner.jobs.append(job := Job())
                job.error, job.provisional = result.error, result.position in answers.provisional
            self.trace.finish(self.results)
        if "timers" in self.__dict__:
            self.timers.close()
        self.done.set()
        self._tell(self.results)

    async def _submit(self, cut: Error | None) -> None:
        if not self._calls:
            return
        if len(self._calls) > (most := min(MAX_CALLS, self.host.sizes.max_calls)):
            self._refuse(f"A durable batch may have at most {most:,} calls.")
            return
        order = self._order(cut)
        if (size := size_of(order)) > MAX_PAYLOAD:
            self._refuse(f"The batch takes {size:,} bytes; a durable one may take {MAX_PAYLOAD:,}.")
            return
        self._sent = True
        try:
            await self.host.client.start_workflow(
                BatchWorkflow.run,
                pack(order),
                id=self._handle.id,
                task_queue=self.host.task_queue,
                id_reuse_policy=WorkflowIDReusePolicy.REJECT_DUPLICATE,
                task_timeout=timedelta(seconds=min(self.host.worker_timeout, 60)),
            )
        except WorkflowAlreadyStartedError:
            await self._join(await self._admission())
        else:
            await self._follow(0)

    def _refuse(self, message: str) -> None:
        self.aborted = Error("too_large", f"Not run. {message}", False, "Send less at a time.")

    def _order(self, cut: Error | None) -> Order:
        options, host, visit = self.options, self.host, self._visit
        calls = [[str(one) for one in call] for call in stored_calls(self._calls)]
        # A turn that was cut off must not use up the key of the whole turn that is to follow.
        if self._keyed_id is not None and cut is None:
            self.id, visit.fingerprint = self._keyed_id, fingerprint(calls)
        visit.timeout = options.get("timeout")
        only, prompt = options.get("only"), jsonable(options.get("prompt"))
        if size_of(prompt) > _MAX_PROMPT:  # it goes with every write
            prompt = f"(a prompt of {size_of(prompt):,} bytes)"
        attachment = options.get("attachment") if cut is None else None
        return Order(
            VERSION,
            self.id,
            calls,
            cut,
            None if only is None else [only] if isinstance(only, str) else sorted(only),
            bool(options.get("untrusted")),
            prompt,
            attachment() if attachment else None,
            host.worker_timeout,
            host.max_value_size,
            visit,
        )

    async def _admission(self) -> Admission:
        try:
            admission = await self._query(Admission, "admit", pack(self._visit))
        except RPCError as error:
            if error.status is not RPCStatusCode.NOT_FOUND:
                raise
            batch = shorten(str(self.id))
            raise LookupError(f"Temporal has no batch '{batch}'; it may have expired") from None
        if admission.problem is not None:
            raise _EXCEPTIONS[admission.problem[0]](admission.problem[1])
        return admission

    async def _join(self, admission: Admission) -> None:
        """Visit a batch that exists."""
        if admission.answered_by is not None:
            self._reading = admission.answered_by
            await self._read()
            return
        self._visit.timeout = self.options.get("timeout")
        try:
            await self._handle.signal(BatchWorkflow.visit, pack(self._visit))
        except RPCError as error:
            if error.status is not RPCStatusCode.NOT_FOUND:  # else it has ended
                raise
        await self._follow(admission.waits)

    async def _follow(self, waits: int) -> None:
        """Read the visit's entries whenever the history says that there may be some."""
        changed = asyncio.Event()
        watcher = asyncio.create_task(_persist(partial(self._watch, changed, waits)))
        watcher.add_done_callback(lambda _: changed.set())
        try:
            while True:
                await changed.wait()
                changed.clear()
                if watcher.done():
                    break
                if await self._read():
                    return
        finally:
            watcher.cancel()
        # The last event holds the result. Temporal's own way to it is one more round trip.
        payloads = watcher.result().workflow_execution_completed_event_attributes.result.payloads
        if not payloads:
            await self._salvage()
            return
        client = self.host.client
        context = WorkflowSerializationContext(
            namespace=client.namespace, workflow_id=self._handle.id
        )
        (packed,) = await client.data_converter.with_context(context).decode(payloads, [RawValue])
        page = unpack(Page, packed)
        if page.visit == self._reading:
            self._answers.take(page.entries)
            if page.last:
                return
        await self._read()

    async def _watch(self, changed: asyncio.Event, waits: int) -> HistoryEvent:
        """Returns the event that ends the workflow. Its first `waits` were before this visit."""
        async for event in self._handle.fetch_history_events(wait_new_event=True):
            if event.event_type == EventType.EVENT_TYPE_WORKFLOW_PROPERTIES_MODIFIED:
                waits -= 1
                if waits < 0:
                    changed.set()
            elif event.event_type == EventType.EVENT_TYPE_WORKFLOW_TASK_COMPLETED and self.emit:
                changed.set()
        return event

    async def _salvage(self) -> None:
        """It failed, or it was terminated. Then a worker can still say how far it had got."""
        try:
            await _persist(self._handle.result)
        except WorkflowFailureError as failure:
            root: BaseException = failure
            while root.__cause__ is not None:
                root = root.__cause__
            if not isinstance(root, TerminatedError):
                raise RuntimeError(f"the workflow of batch '{self.id}' failed: {root}") from failure
        with suppress(TimeoutError):
            async with asyncio.timeout(self.host.worker_timeout):
                await self._read()

    async def _read(self) -> bool:
        """Take the entries so far. Returns whether they are all there will be."""
        while True:
            page = await self._query(Page, "read", self._reading, " ".join(self._answers.seen))
            self._answers.take(page.entries)
            if not page.more:
                return page.last

    async def _query(self, kind: type[T], name: str, *arguments: object) -> T:
        timeout = timedelta(seconds=self.host.worker_timeout + 5)
        query = partial(self._handle.query, args=arguments, result_type=RawValue)
        return unpack(kind, await _persist(lambda: query(name, rpc_timeout=timeout)))


async def _persist(request: Callable[[], Awaitable[T]]) -> T:
    """The batch outlasts a server or a worker that is away, so its client does too."""
    while True:
        try:
            return await request()
        except RPCError as error:
            # A busy server sometimes disowns its own token for the history's next page.
            outdated = b"CurrentBranchChanged" in error.raw_grpc_status
            if error.status not in _PASSING and not outdated:
                raise
        await asyncio.sleep(0.25)


def _asker(caller: Any) -> Asker | None:
    if caller is None or isinstance(caller, str):
        return None if caller is None else Asker(caller)
    # Of any other object, a copy could hold its tokens, or lack what a policy looks at.
    if type(caller) is not Caller:
        raise TypeError(
            f"on Temporal, caller= is a Caller or a string, not {type(caller).__name__}"
        )
    tenant = None if caller.tenant is None else str(caller.tenant)
    return Asker(str(caller.id), sorted(scopes_of(caller)), tenant)
