"""An orchestrator whose batches are run by a backend, such as a workflow engine.

Streams, events, deadlines, cancellation and the batch's span stay in this process, and work as
they do for a local batch.
"""

import os
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from typing import Any, Protocol, Self

from .._base.caller import Identity, identity_of
from .._base.calls import Call, Error
from .._base.errors import outcome_unknown
from .._base.options import RunOptions
from .._base.requests import Decision, Decisions, Request
from .._base.text import listing
from .._execution.engine import Engine
from .._execution.lifetime import CANCELLED, Lifetime
from .._journal.format import fingerprint, stored_calls
from .._orchestrator import Orchestrator
from .._permissions.approval import by_place
from .answers import Answers, pending_request
from .messages import CallOutcome, News, StoredCaller, store_caller, store_decision


class Connection(Protocol):
    """A backend's side of one `run` or `resume`. It passes what it hears to `RemoteRun.take`.

    If the run is `aborted` before `submit` or `resume` begins, they send nothing.
    """

    async def submit(self, cut: Error | None) -> None:
        """Send the run's calls, and return once all are answered. With `cut`, no write may run."""

    async def reopen(
        self, decisions: list[tuple[str, Decision]]
    ) -> tuple[Sequence[Call], str | None]:
        """Find the batch, and check these decisions. Returns its calls and its attachment."""

    async def resume(self) -> None:
        """After `reopen`: send the decisions, and return once every call is answered."""

    def abort(self, reason: Error) -> None:
        """Have the batch stopped. `submit` or `resume` must then return within a bounded time."""

    def cancel(self, position: int) -> None:
        """Have one call stopped."""


class Backend(Protocol):
    """Runs batches somewhere else."""

    def connect(self, run: "RemoteRun") -> Connection:
        """Prepare for one run, or raise if the backend cannot take it. This does no I/O."""

    async def pending(self, caller: str | None) -> list[tuple[str, str | None, Call, News]]:
        """The calls that wait for approval: the batch's id, its caller, the call and its news.

        Args:
            caller: The `identity` of the one whose calls are wanted, or None for everyone's.
        """


class RemoteRun(Lifetime):
    """One `run` or `resume`, as its `Connection` sees it. `Lifetime` has its other attributes.

    Attributes:
        calls: By position.
        fingerprint: Set if the batch has a key. It is equal for batches with the same calls.
        trace: The W3C headers of the batch's span.
        silence: The connection sets this once a call may have started, to why it might hear
            nothing of that call. Writes that get no answer are then `outcome_unknown`.
    """

    fingerprint: str | None = None
    silence: str | None = None

    def __init__(
        self, backend: Backend, engine: Engine, options: RunOptions, batch_id: str | None = None
    ) -> None:
        super().__init__(engine, options, batch_id)
        self.calls: list[Call] = []
        self.trace: dict[str, str] = {}
        self._answers = Answers()
        self._connection = backend.connect(self)

    @property
    def seen(self) -> Collection[str]:
        """The names of the news that has been taken."""
        return self._answers.seen

    @property
    def caller(self) -> StoredCaller | None:
        """The batch's caller in the form that travels. Raises `TypeError` if it has none."""
        return store_caller(self.info.caller)

    @property
    def written(self) -> list[list[str]]:
        """Each call as its id, its name and the text of its arguments."""
        return [[str(part) for part in call] for call in stored_calls(self.calls)]

    def take(self, news: Iterable[News]) -> None:
        """Note what has become of some calls. To hear the same news twice does no harm."""
        for one in news:
            for event in self._answers.take(self.calls[one.position - 1], one):
                if self.emit is not None:
                    self.emit(event)

    def begin(self) -> None:
        super().begin()
        if self.observer is not None:
            from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

            self.context.run(TraceContextTextMapPropagator().inject, self.trace)

    def add(self, calls: Sequence[Call]) -> None:
        self.calls += calls

    async def claim_key(self, calls: Sequence[Call]) -> None:
        """The backend does a journal's work, by the id that the key gave the batch."""

    def close(self, calls: Sequence[Call] = (), cut: Error | None = None) -> None:
        self.calls += calls
        self.closed = True
        if self.options.get("key") is not None:
            if cut is None:
                self.fingerprint = fingerprint(self.written)
            else:  # it must not use up the key of the whole turn that is to follow
                self.info.id = os.urandom(16).hex()
        if self.calls:
            self.in_background(partial(self._connection.submit, cut))
        else:
            self.pump()

    async def reopen(self, decisions: Decisions) -> None:
        placed = [(place, store_decision(decision)) for place, decision in by_place(decisions)]
        calls, self.attachment = await self._connection.reopen(placed)
        self.calls += calls
        self.closed = True
        self.begin()
        self.in_background(self._connection.resume)

    def abort(self, reason: Error) -> None:
        if self.results is not None or self.aborted is not None:
            return
        self.aborted = reason
        if self.closed:
            self._connection.abort(reason)
        elif self.background:  # its stream is still being read
            self.background.cancel()

    def cancel_call(self, position: int) -> None:
        if self.results is None:
            self._connection.cancel(position)

    def pump(self) -> None:
        if not self.closed or self.background or self.results is not None:
            return
        answers, positions = self._answers, range(1, len(self.calls) + 1)
        self.take([self._unanswered(one) for one in positions if one not in answers.results])
        pending = [
            pending_request(self.info.id, self.info.caller, self.calls[news.position - 1], news)
            for _, news in sorted(answers.paused.items())
        ]
        results = [answers.results[position] for position in positions]
        self.conclude(results, pending, len(answers.provisional))

    def _unanswered(self, position: int) -> News:
        tool = self.engine.config.tools.get(str(self.calls[position - 1].name))
        error = self.aborted or CANCELLED
        if self.silence is not None and not (tool is not None and tool.read_only):
            error = outcome_unknown(self.silence)
        return News(position, None, 0.0, CallOutcome(error, timestamp=time.time()))


class RemoteOrchestrator(Orchestrator):
    """Has the tools and settings of `orchestrator`, and gives its batches to `backend`."""

    def __init__(self, orchestrator: Orchestrator, backend: Backend) -> None:
        self._engine = orchestrator._engine
        self._backend = backend
        self._make_run: Callable[..., Lifetime] = partial(RemoteRun, backend)
        self._known = orchestrator.tools.keys()

    def with_tools(self, tools: Iterable[Callable[..., Any]]) -> Self:
        """An orchestrator of some of these tools. The workers refuse its calls to the others.

        Raises:
            TypeError: A tool is not among those that the workers are known to have.
        """
        other = super().with_tools(tools)
        if unknown := other.tools.keys() - self._known:
            raise TypeError(
                "a durable batch runs only the workers' own tools, so it cannot be given "
                f"{listing(sorted(unknown))}; neither can an adapter's read_result=True add its own"
            )
        other._make_run = partial(_confined_run, self._backend)
        return other

    async def pending(self, caller: Any = None) -> list[Request]:
        """The requests for approval that wait in the backend, each with its `batch_id`."""
        requests = []
        for batch_id, owner, call, news in await self._backend.pending(identity_of(caller)):
            whose = caller if caller is not None or owner is None else Identity(owner)
            requests.append(pending_request(batch_id, whose, call, news))
        return [request for request in requests if (request.expires or 0) >= time.time()]


def _confined_run(
    backend: Backend, engine: Engine, options: RunOptions, batch_id: str | None = None
) -> RemoteRun:
    offered = engine.config.offered(options.get("only"), False)
    return RemoteRun(backend, engine, {**options, "only": [one.name for one in offered]}, batch_id)
