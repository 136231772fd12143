"""The client's side of one `run` or `resume`: sends it to the workflow, and stops it if told to."""

import asyncio
import os
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from datetime import timedelta

from temporalio.common import WorkflowIDReusePolicy
from temporalio.exceptions import WorkflowAlreadyStartedError
from temporalio.service import RPCError

from toolweave import Call, Decision, Error
from toolweave.lowlevel import WITHDRAWN, RemoteRun, jsonable

from ._budget import MAX_CALLS, MAX_PAYLOAD, MAX_VALUE
from ._codec import pack, size_of
from ._following import Follower
from ._messages import ID_PREFIX, VERSION, Admission, BatchInput, RunInput, Stop
from ._service import Service, unless_gone
from ._workflow import BatchWorkflow

_MAX_PROMPT = 32_000
_EXCEPTIONS = {"caller": PermissionError, "value": ValueError}
_NO_ANSWER = "The batch's workflow gave no answer for it."


class WorkflowConnection:
    """The core's `Connection`, on Temporal."""

    def __init__(self, service: Service, run: RemoteRun) -> None:
        self._service, self._run = service, run
        caller, timeout = run.caller, run.options.get("timeout")
        self._input = RunInput(os.urandom(8).hex(), caller, timeout, run.trace)
        self._admission = Admission()
        self._stops: asyncio.Queue[Stop] = asyncio.Queue()
        self._deadline: asyncio.Timeout | None = None

    async def submit(self, cut: Error | None) -> None:
        """Start the workflow, or join the one that has the batch's key."""
        run, service = self._run, self._service
        if run.aborted is not None:
            return None
        if len(run.calls) > (most := min(MAX_CALLS, run.engine.config.sizes.max_calls)):
            return self._refuse(f"A durable batch may have at most {most:,} calls.")
        packed = pack(self._batch_input(cut))
        if (size := len(packed.payload.data)) > MAX_PAYLOAD:
            return self._refuse(
                f"It takes {size:,} bytes; a durable batch may take {MAX_PAYLOAD:,}."
            )
        async with self._stoppable():
            try:
                await service.client.start_workflow(
                    BatchWorkflow.run,
                    packed,
                    id=ID_PREFIX + run.info.id,
                    task_queue=service.task_queue,
                    id_reuse_policy=WorkflowIDReusePolicy.REJECT_DUPLICATE,
                    task_timeout=timedelta(seconds=min(service.worker_timeout, 60)),
                )
            except WorkflowAlreadyStartedError:
                await self._admit()
                await self._join()
            else:
                await Follower(service, run, self._input.id).follow(0)

    async def reopen(
        self, decisions: list[tuple[str, Decision]]
    ) -> tuple[Sequence[Call], str | None]:
        """Ask the workflow whether it takes these decisions from this caller."""
        if (size := size_of(decisions)) > MAX_VALUE:
            raise ValueError(f"the decisions take {size:,} bytes; the limit is {MAX_VALUE:,}")
        self._input.decisions = decisions
        async with asyncio.timeout(self._input.timeout):
            with self._service.expecting_workers(self._run.info.id):
                await self._admit()
        self._run.silence = _NO_ANSWER
        return [Call(*call) for call in self._admission.calls], self._admission.attachment

    async def resume(self) -> None:
        """Send the decisions, and follow the run that they start."""
        self._complete_input()
        if self._run.aborted is None:
            async with self._stoppable():
                await self._join()

    def abort(self, reason: Error) -> None:
        """Signal the workflow, and wait only so long for its answer."""
        self._stops.put_nowait(Stop(self._input.id, reason))
        if self._deadline is not None:
            # Long enough for the workflow to find that a call's worker is lost, and to say so.
            seconds = self._service.worker_timeout + 5
            self._deadline.reschedule(asyncio.get_running_loop().time() + seconds)

    def cancel(self, position: int) -> None:
        """Signal the workflow, or if the run has yet to be sent, say so in its input."""
        if self._deadline is None:
            self._input.cancelled += (position,)
        else:
            self._stops.put_nowait(Stop(self._input.id, WITHDRAWN, position=position))

    def _refuse(self, message: str) -> None:
        self._run.abort(Error("too_large", f"Not run. {message}", False, "Send less at a time."))

    def _complete_input(self) -> None:
        run = self._run
        self._input.fingerprint, self._input.watched = run.fingerprint, run.emit is not None

    def _batch_input(self, cut: Error | None) -> BatchInput:
        run, options = self._run, self._run.options
        self._complete_input()
        only, prompt = options.get("only"), jsonable(options.get("prompt"))
        if size_of(prompt) > _MAX_PROMPT:  # it goes with every write
            prompt = f"(a prompt of {size_of(prompt):,} bytes)"
        attachment = options.get("attachment") if cut is None else None
        return BatchInput(
            VERSION,
            run.info.id,
            run.written,
            cut,
            None if only is None else [only] if isinstance(only, str) else sorted(only),
            bool(options.get("untrusted")),
            prompt,
            attachment() if attachment else None,
            self._service.worker_timeout,
            self._service.max_value_size,
            self._input,
            references=bool(options.get("references", True)),
        )

    async def _admit(self) -> None:
        batch_id = self._run.info.id
        with unless_gone():
            self._admission = await self._service.query(
                batch_id, Admission, "admit", pack(self._input)
            )
            if (problem := self._admission.problem) is not None:
                raise _EXCEPTIONS[problem[0]](problem[1])
            return
        raise LookupError(f"Temporal has no batch '{batch_id}'; it may have expired")

    async def _join(self) -> None:
        """Run a batch that exists again, unless that would change nothing."""
        service, run, admission = self._service, self._run, self._admission
        if admission.answered_by is not None:
            await Follower(service, run, admission.answered_by).read()
            return
        with unless_gone():
            await service.workflow(run.info.id).signal(BatchWorkflow.run_again, pack(self._input))
        await Follower(service, run, self._input.id).follow(admission.waits)

    @asynccontextmanager
    async def _stoppable(self) -> AsyncIterator[None]:
        """Passes stops on, and ends the block if it goes on for too long after an abort."""
        run = self._run
        run.silence = _NO_ANSWER
        sender = asyncio.create_task(self._send_stops())
        try:
            async with asyncio.timeout(None) as self._deadline:
                with self._service.expecting_workers(run.info.id):
                    yield
        except TimeoutError:
            if run.aborted is None:
                raise
            run.silence = f"{run.aborted.message} No worker confirmed that it stopped."
        finally:
            self._deadline = None
            sender.cancel()

    async def _send_stops(self) -> None:
        workflow = self._service.workflow(self._run.info.id)
        while True:
            stop = await self._stops.get()
            try:
                await workflow.signal(BatchWorkflow.stop, pack(stop))
            except RPCError:  # it is not yet started, or has just ended, or the server is away
                self._stops.put_nowait(stop)
                await asyncio.sleep(0.1)
