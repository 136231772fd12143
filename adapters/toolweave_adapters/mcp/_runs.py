"""The work of one request to the server: a call, a `run_batch` or a `run_script`."""

import math
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TYPE_CHECKING, Protocol

import anyio
from mcp import types

from toolweave import Batch, Call, Event, Orchestrator, Results, ResumeOptions, tool
from toolweave.lowlevel import Claim, Refusal

from .._common import run_batch
from ._answers import answer_batch, answer_one
from ._approval import ask_approval
from ._host import Host
from ._listing import Listing

if TYPE_CHECKING:
    from ..scripts import Outcome


class Run(Protocol):
    """A request that has been read. Making one raises `Refusal` if it is malformed."""

    def claims(self) -> list[Claim]:
        """All that it may touch."""

    async def answer(self, host: Host) -> types.CallToolResult:
        """Run it to its end, asking the host for approval and reporting progress."""


class BatchRun:
    """A call of one tool, or of `run_batch`."""

    def __init__(
        self, orchestrator: Orchestrator, listing: Listing, call: Call, options: ResumeOptions
    ) -> None:
        self._orchestrator = orchestrator
        self._options = options
        self._output = listing.outputs.get(call.name)
        # A lone call has nothing to refer to, so text that looks like a reference is just text.
        self._is_many = call.name == run_batch.NAME
        calls = [call]
        if self._is_many:
            calls = run_batch.expand(call.id, call.arguments, orchestrator.sizes)
        names = listing.own_names
        self._calls = [Call(one.id, names.get(one.name, one.name), one.arguments) for one in calls]
        self._finished: set[int] = set()

    def claims(self) -> list[Claim]:
        return self._orchestrator.plan(
            self._calls, references=self._is_many, **self._options
        ).claims

    async def answer(self, host: Host) -> types.CallToolResult:
        orchestrator, options = self._orchestrator, self._options
        batch = orchestrator.start(self._calls, references=self._is_many, **options)
        while (results := await self._watch(host, batch)).pending:
            decisions = await ask_approval(host, orchestrator, results.pending)
            batch = orchestrator.start_resume(results.id, decisions, **options)
        return answer_batch(results) if self._is_many else answer_one(results[0], self._output)

    async def _watch(self, host: Host, batch: Batch) -> Results:
        async with batch:
            async for event in batch:
                await self._report(host, event)
        return batch.results

    async def _report(self, host: Host, event: Event) -> None:
        """One call's progress is passed on as it is. That of several counts the finished ones."""
        if not self._is_many:
            if event.kind == "progress":
                await host.report(event.message, event.done, event.total)
        elif event.kind == "progress":
            await host.report(_message_of(event), len(self._finished), len(self._calls))
        elif event.kind == "finished" and event.item is None and not _awaits_approval(event):
            self._finished.add(event.position)
            await host.report(_message_of(event), len(self._finished), len(self._calls))


class ScriptRun:
    """A call of `run_script`. The protocol has no conversations, so each starts a new session."""

    def __init__(self, orchestrator: Orchestrator, call: Call, options: ResumeOptions) -> None:
        match call.arguments:
            case {"code": str(code), **others} if not others:
                self._code = code
            case _:
                message = f'{call.name} takes only "code", the text of a Python script.'
                raise Refusal("invalid_arguments", message)
        self._id = call.id
        self._orchestrator = orchestrator
        self._options = options

    def claims(self) -> list[Claim]:
        """Its calls are known only as it runs, so it claims to read or to write everything."""
        from ..scripts._functions import may_write

        stand_in = _ANY_WRITE if may_write(self._code, self._orchestrator.offered()) else _ANY_READ
        return self._orchestrator.with_tools([stand_in]).plan([Call("", stand_in.name)]).claims

    async def answer(self, host: Host) -> types.CallToolResult:
        from ..scripts import Session

        session = Session(self._orchestrator)
        outcome = await self._watch(host, partial(session.run, self._code))
        while outcome.pending:
            decisions = await ask_approval(host, self._orchestrator, outcome.pending)
            outcome = await self._watch(host, partial(session.resume, outcome.id, decisions))
        return answer_one(outcome.as_result(self._id))

    async def _watch(self, host: Host, run: Callable[..., Awaitable["Outcome"]]) -> "Outcome":
        send, events = anyio.create_memory_object_stream[Event](math.inf)

        async def report() -> None:
            with events:
                async for event in events:
                    if event.kind != "finished":  # a resumed script finishes its old calls again
                        await host.report(_message_of(event), None, None)

        async with anyio.create_task_group() as group:
            group.start_soon(report)
            with send:
                outcome = await run(on_event=send.send_nowait, **self._options)
        return outcome


_ANY_READ = tool(lambda: None, name="script", read_only=True)
_ANY_WRITE = tool(lambda: None, name="script")


def _message_of(event: Event) -> str:
    return f"{event.name}: {event.message}" if event.message else f"{event.name} {event.kind}"


def _awaits_approval(event: Event) -> bool:
    error = event.result.error if event.result else None
    return error is not None and error.code == "needs_approval"
