"""The way back to the host from a request that is being served: questions and progress.

Up to protocol 2025-11-25 a server asks its question while the request is open. From 2026-07-28
it must answer the request with `input_required` and a token, and the host then sends the request
again with the token and the answer. `Requests` hides the difference: the work of a request runs on
in a task of its own, and to that work a question is always one `await`.
"""

import math
import secrets
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import count, islice
from typing import Any, overload

import anyio
from anyio.abc import TaskGroup
from mcp import types
from mcp.server import ServerRequestContext
from mcp.shared.exceptions import MCPError
from mcp.shared.message import ServerMessageMetadata
from mcp.types.version import MODERN_PROTOCOL_VERSIONS

from toolweave import ToolError

RequestContext = ServerRequestContext[TaskGroup]
Question = types.ElicitRequest | types.CreateMessageRequest
Reply = types.ElicitResult | types.CreateMessageResult

HOST: ContextVar["Host | None"] = ContextVar("toolweave_mcp_host", default=None)
"""The host of the request being served. Tools run in a copy of their batch's context."""

_MAX_ABANDONED = 1_000  # results kept for hosts that have not come back for them
_PROGRESS_BURST, _PROGRESS_PER_SECOND = 100, 10


class Unanswered(ToolError):
    """The host gave no answer to a question. The message says why."""


@overload
async def ask_host(question: types.ElicitRequest) -> types.ElicitResult: ...
@overload
async def ask_host(question: types.CreateMessageRequest) -> types.CreateMessageResult: ...
async def ask_host(question: Question) -> Reply:
    """From an async tool that is being served, ask the MCP host's user or its model.

        form = ElicitRequestFormParams(message="Which account?", requested_schema=schema)
        answer = await ask_host(ElicitRequest(params=form))

    The call keeps its claims while it waits.

    Args:
        question: An elicitation or a sampling request.

    Raises:
        ToolError: There is no host, it cannot answer such questions, or it did not answer within
            the server's `approval_timeout`.
    """
    if (host := HOST.get()) is None:
        raise Unanswered("There is no MCP host to ask.")
    return await host.ask(question)


@dataclass(slots=True)
class _Asked:
    question: Question
    answered: anyio.Event = field(default_factory=anyio.Event)
    reply: object = None
    sent: bool = False


class Host:
    """The host of one request.

    Attributes:
        context: The SDK's context of the request, as it was last sent.
        news: Set when there is a question or a result to send.
    """

    def __init__(self, context: RequestContext, timeout: float) -> None:
        self.context = context
        self.news = anyio.Event()
        self._timeout = timeout
        self._asked: dict[str, _Asked] = {}
        self._numbers = count(1)
        self._began = anyio.current_time()
        self._reports = 0
        self._progress = -math.inf
        self._total: float | None = None
        self._measured = False

    async def ask(self, question: Question) -> Reply:
        """Put a question to the host, or raise `Unanswered`."""
        is_form = isinstance(question, types.ElicitRequest)
        kind: type[Reply] = types.ElicitResult if is_form else types.CreateMessageResult
        if not _can_answer(self.context.session.client_capabilities, question):
            feature = "elicitation" if is_form else "sampling"
            raise Unanswered(f"This MCP host cannot be asked, as it does not support {feature}.")
        try:
            with anyio.fail_after(self._timeout):
                reply = await self._exchange(question, kind)
        except TimeoutError:
            raise Unanswered("The question to the MCP host was not answered in time.") from None
        except (MCPError, ValueError):
            reply = None
        if not isinstance(reply, kind):
            raise Unanswered("The MCP host gave no usable answer to the question.")
        return reply

    async def _exchange(self, question: Question, kind: type[Reply]) -> object:
        context = self.context
        if context.protocol_version not in MODERN_PROTOCOL_VERSIONS:
            related = ServerMessageMetadata(related_request_id=context.request_id)
            return await context.session.send_request(question, kind, metadata=related)
        key = f"question_{next(self._numbers)}"
        asked = self._asked[key] = _Asked(question)
        self.news.set()
        try:
            await asked.answered.wait()
        finally:
            del self._asked[key]
        return asked.reply

    def take_questions(self) -> dict[str, types.InputRequest]:
        """The questions that the host has yet to see."""
        self.news = anyio.Event()
        unsent = {key: asked for key, asked in self._asked.items() if not asked.sent}
        for asked in unsent.values():
            asked.sent = True
        return {key: asked.question for key, asked in unsent.items()}

    def deliver(self, context: RequestContext, replies: types.InputResponses) -> None:
        """The host has sent the request again, with its replies to the questions that it saw."""
        self.context = context
        for key, asked in self._asked.items():
            if asked.sent and not asked.answered.is_set():
                asked.reply = replies.get(key)
                asked.answered.set()

    async def report(self, message: str | None, done: float | None, total: float | None) -> None:
        """Send progress if the host asked for it. A flood is thinned, as the protocol advises."""
        allowed = _PROGRESS_BURST + _PROGRESS_PER_SECOND * (anyio.current_time() - self._began)
        completes = done is not None and done == total and done > self._progress
        if self._reports >= allowed and not completes:
            return
        self._reports += 1
        if done is not None and math.isfinite(done):
            self._measured, self._total = True, total
        else:
            done = self._progress if self._measured else self._reports
        # The protocol wants a higher number each time, even after a retry or for a bare message.
        self._progress = max(done, math.nextafter(self._progress, math.inf))
        await self.context.session.report_progress(self._progress, self._total, message or None)


def _can_answer(capabilities: types.ClientCapabilities | None, question: Question) -> bool:
    if capabilities is None:
        return False
    if isinstance(question, types.CreateMessageRequest):
        return capabilities.sampling is not None
    if (modes := capabilities.elicitation) is None:
        return False
    if question.params.mode == "url":
        return modes.url is not None
    # Before there were two modes, an empty capability meant forms.
    return modes.form is not None or modes.url is None


Work = Callable[[Host], Awaitable[types.CallToolResult]]


@dataclass(slots=True)
class _Running:
    """The work of a request that may be sent more than once."""

    request: tuple[str, dict[str, Any]]
    host: Host
    scope: anyio.CancelScope = field(default_factory=anyio.CancelScope)
    outcome: types.CallToolResult | Exception | None = None

    async def run(self, work: Work) -> None:
        try:
            with self.scope:
                self.outcome = await _as_host(self.host, work)
        except Exception as error:  # it is the request's, and must not end the server
            self.outcome = error
        finally:
            self.outcome = self.outcome or MCPError(types.CONNECTION_CLOSED, "The server stopped.")
            self.host.news.set()


class Requests:
    """Runs the work of tool calls, across the questions that it asks.

    Args:
        timeout: Seconds for the host to answer a question.
    """

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._waiting: dict[str, _Running] = {}

    async def start(
        self, context: RequestContext, params: types.CallToolRequestParams, work: Work
    ) -> types.CallToolResult | types.InputRequiredResult:
        """Begin `work`, whatever happens next, and return its result or its first questions."""
        host = Host(context, self._timeout)
        if context.protocol_version not in MODERN_PROTOCOL_VERSIONS:
            return await _as_host(host, work)
        running = _Running((params.name, params.arguments or {}), host)
        context.lifespan_context.start_soon(running.run, work)
        return await self._next(running)

    async def resume(
        self, context: RequestContext, params: types.CallToolRequestParams
    ) -> types.CallToolResult | types.InputRequiredResult:
        """Go on with a request that was sent again. A token works once, for its own request."""
        token = params.request_state or ""
        running = self._waiting.get(token)
        if running is None or running.request != (params.name, params.arguments or {}):
            raise MCPError(types.INVALID_PARAMS, "No such request is waiting for an answer.")
        del self._waiting[token]
        running.host.deliver(context, params.input_responses or {})
        return await self._next(running)

    async def _next(self, running: _Running) -> types.CallToolResult | types.InputRequiredResult:
        while running.outcome is None:
            if questions := running.host.take_questions():
                token = secrets.token_urlsafe()
                self._waiting[token] = running
                self._forget_abandoned()
                return types.InputRequiredResult(input_requests=questions, request_state=token)
            try:
                await running.host.news.wait()
            except anyio.get_cancelled_exc_class():
                running.scope.cancel()
                raise
        if isinstance(running.outcome, Exception):
            raise running.outcome
        return running.outcome

    def _forget_abandoned(self) -> None:
        """A host need not come back. One that comes late still learns what did run."""
        excess = max(0, len(self._waiting) - _MAX_ABANDONED)
        for token in list(islice(self._waiting, excess)):
            if self._waiting[token].outcome is not None:
                del self._waiting[token]


async def _as_host(host: Host, work: Work) -> types.CallToolResult:
    token = HOST.set(host)
    try:
        return await work(host)
    finally:
        HOST.reset(token)
