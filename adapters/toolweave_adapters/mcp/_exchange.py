"""One call to a server: sending it, and telling from a failure whether it may have run.

The SDK reports an HTTP 429, a dropped connection and a crashed tool much alike. Only the first
is safe to send again, so each call notes the HTTP response that it got.
"""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import httpx2
from mcp import Client, types
from mcp.client.oauth import OAuthError
from mcp.shared.dispatcher import ProgressFnT
from mcp.shared.exceptions import (
    ConnectionClosedError,
    MCPError,
    RequestTimeoutError,
    SessionNotFoundError,
)

from toolweave import ToolError
from toolweave.lowlevel import CHECK, as_tool_error, mask

from ._host import Host

CURRENT: ContextVar["Exchange | None"] = ContextVar("toolweave_mcp_exchange", default=None)
"""The call being sent. The SDK carries its sender's context into the task that posts a request."""

_REFUSALS = (types.INVALID_PARAMS, types.METHOD_NOT_FOUND, types.INVALID_REQUEST)
_UNSENT = (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.PoolTimeout)
_ANSWER_TYPES = ("application/json", "text/event-stream")


@dataclass(slots=True, kw_only=True, eq=False)
class Exchange:
    """A call to one of a server's tools.

    Attributes:
        server: The server's name, for errors.
        tool: The tool as the server listed it, less any annotations that are not believed.
        writes: Whether it may change something.
        host: The MCP host whose request this call serves, if any.
        on_progress: Takes the server's reports of progress.
        on_end: To be called once the server is known to have stopped working on a failed call,
            which frees the claims that a write of unknown outcome keeps.
        response: Over HTTP, the first success or else the latest response.
    """

    server: str
    tool: types.Tool
    arguments: dict[str, Any]
    writes: bool
    host: Host | None
    on_progress: ProgressFnT | None
    on_end: Callable[[], None]
    response: httpx2.Response | None = None

    async def send(self, client: Client) -> types.CallToolResult:
        """Call the tool. Raises what the SDK raises, which `failure` can word."""
        self.response = None
        token = CURRENT.set(self)
        try:
            return await client.call_tool(
                self.tool.name, self.arguments, progress_callback=self.on_progress
            )
        finally:
            CURRENT.reset(token)

    def lost_session(self, error: Exception) -> bool:
        """Whether the server turned the call away, unread, because it forgot our session."""
        if self.response is None or self.response.is_success:
            return False
        # The protocol says 404, but servers built on the TypeScript SDK's examples say 400.
        return isinstance(error, SessionNotFoundError) or (
            self.response.status_code == 400
            and "mcp-session-id" in self.response.request.headers
            and "session" in str(error).lower()
        )

    def unreachable(self, *, retryable: bool) -> ToolError:
        message = f"Not run: the MCP server '{self.server}' cannot be reached."
        return ToolError(message, retryable=retryable, suggestion="Do without its tools for now.")

    def failure(self, error: Exception) -> ToolError:
        """What to tell the model of an exception that `send` raised."""
        response = self.response
        cause = mask(error.message if isinstance(error, MCPError) else as_tool_error(error).message)
        if response is not None and not response.is_success:
            return self._http_failure(response, cause)
        if response is None and isinstance(error, OAuthError):
            return ToolError(f"Not run: the MCP server '{self.server}' needs a login. {cause}")
        if response is None and isinstance(error.__cause__, _UNSENT):
            return self.unreachable(retryable=True)
        if isinstance(error, ConnectionClosedError | RequestTimeoutError):
            return self._unanswered(cause, transient=True)
        # The SDK words an HTTP success that holds no answer as a refusal.
        if response is not None and not _holds_answer(response):
            return self._unanswered(cause)
        if isinstance(error, MCPError) and error.code in _REFUSALS:
            return ToolError(f"The MCP server '{self.server}' refused the call: {cause}")
        if not isinstance(error, MCPError) or error.code != types.CONNECTION_CLOSED:
            self.on_end()  # it did answer, with an error or with something unreadable
        return self._unanswered(cause)

    def _http_failure(self, response: httpx2.Response, cause: str) -> ToolError:
        status = response.status_code
        usual = as_tool_error(
            httpx2.HTTPStatusError("", request=response.request, response=response)
        )
        cause = f"HTTP {status} {response.reason_phrase} ({cause.rstrip('.')})"
        if status >= 500 and status != 503 and self.writes:
            return self._unanswered(cause)  # a gateway may have passed it on
        return ToolError(
            f"The MCP server '{self.server}' refused the call: {cause}.",
            retryable=usual.retryable,
            retry_after=usual.retry_after,
            suggestion=CHECK if status == 503 and self.writes else None,
        )

    def _unanswered(self, cause: str, *, transient: bool = False) -> ToolError:
        return ToolError(
            f"The MCP server '{self.server}' gave no usable answer: {cause.rstrip('.')}.",
            retryable=transient and not self.writes,
            outcome_unknown=True,
        )


def _holds_answer(response: httpx2.Response) -> bool:
    kind: str = response.headers.get("content-type", "")
    return response.status_code != 202 and kind.lower().startswith(_ANSWER_TYPES)


async def note_response(response: httpx2.Response) -> None:
    """An httpx event hook that gives the current `Exchange` its response."""
    exchange, request = CURRENT.get(), response.request
    # Logging in and resuming a stream make requests in the same context.
    is_message = request.method == "POST" and "event-stream" in request.headers.get("accept", "")
    if exchange is None or not is_message:
        return
    # Once the server has taken the call, no later refusal shows that it did not run.
    if exchange.response is None or not exchange.response.is_success:
        exchange.response = response
