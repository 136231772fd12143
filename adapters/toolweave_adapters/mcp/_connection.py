"""Keeps one MCP server connected, and its list of tools current, for as long as a host runs.

A session is one run of a stdio server, or one conversation with an HTTP server. Each lives in a
task of its own, because a transport that breaks cancels the task that it was opened in. When a
session is lost the next is started, after a delay that doubles while sessions keep failing.

A call is sent a second time only if the server is known not to have read it.
"""

import logging
import math
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from contextvars import copy_context
from dataclasses import dataclass, field
from typing import Any

import anyio
import httpx2
from anyio.abc import TaskGroup
from mcp import Client, StdioServerParameters, stdio_client, types
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import SessionNotFoundError
from mcp.types.version import MODERN_PROTOCOL_VERSIONS

from toolweave import ToolError
from toolweave.lowlevel import as_tool_error, logger, mask

from ._client import list_tools
from ._config import ServerConfig
from ._exchange import CURRENT, Exchange, note_response
from ._host import Question, Reply, Unanswered
from ._streams import Incoming, Outgoing

FIRST_DELAY, MAX_DELAY = 0.5, 30.0
"""Seconds before the second restart in a row, and the most that they grow to."""
_HEALTHY_AFTER = 10.0  # a session that lasted this many seconds resets the delay
_MAX_CALL_DELAY = 2.0  # a call waits for a restart that is due within this many seconds
_RELIST_INTERVAL = 0.2  # some servers announce a change for each tool that they add
_MAX_ANSWER_BYTES = 256 * 2**20  # the SDK's own limit drops an answer of over 1 MiB
_MAX_UNANSWERED = 1_000

OnListed = Callable[[Client, dict[str, types.Tool]], Awaitable[None]]


@dataclass(eq=False, slots=True)
class _Session:
    """The state of one session.

    Attributes:
        due: When it is to be started.
        started: When it had started and listed its tools.
        client: Set from then until it ends.
        refusal: The HTTP status of its latest message, if that was an error. The SDK drops it.
        calls: Those in flight.
        wanted: Starts it before it is due.
        settled: It has started, or has failed to.
        stale: Its tools must be listed again.
        finished: It has been replaced, and no call is still using it.
        unanswered: `Exchange.on_end` of each write that was sent and has no answer, by request id.
    """

    due: float
    started: float = math.inf
    client: Client | None = None
    refusal: str | None = None
    calls: set[Exchange] = field(default_factory=set)
    wanted: anyio.Event = field(default_factory=anyio.Event)
    settled: anyio.Event = field(default_factory=anyio.Event)
    stale: anyio.Event = field(default_factory=anyio.Event)
    finished: anyio.Event = field(default_factory=anyio.Event)
    unanswered: dict[types.RequestId, Callable[[], None]] = field(default_factory=dict)


class Connection:
    """Starts a server in `group`, and keeps it running until that group is cancelled.

    Args:
        on_listed: Given the server's tools after each start and each change.
        start_timeout: Seconds after which a start that has not finished is tried again.

    Attributes:
        failure: Why the latest start failed, until one succeeds.
    """

    def __init__(
        self,
        name: str,
        config: ServerConfig,
        group: TaskGroup,
        *,
        auth: httpx2.Auth | None,
        on_listed: OnListed,
        start_timeout: float,
    ) -> None:
        self.failure: Exception | None = None
        self._name = name
        self._config = config
        self._group = group
        self._auth = auth
        self._on_listed = on_listed
        self._start_timeout = start_timeout
        self._listed: dict[str, types.Tool] = {}
        self._delay = 0.0
        self._context = copy_context()
        self._first = self._session = self._schedule()

    async def first_start(self) -> None:
        """Wait until the first start has succeeded or failed."""
        await self._first.settled.wait()

    async def send(self, exchange: Exchange, *, renew: bool = True) -> types.CallToolResult:
        """Get a call to the server, and raise `ToolError` if it gets no answer."""
        session = self._session
        if not session.settled.is_set():
            if self._config.url:  # trying costs no more than the call itself
                session.wanted.set()
            elif session.due - anyio.current_time() > _MAX_CALL_DELAY:
                raise exchange.unreachable(retryable=True)
            await session.settled.wait()
        if session.client is None or session is not self._session:
            raise exchange.unreachable(retryable=not self._closed)
        self._check_still_listed(exchange.tool)
        session.calls.add(exchange)
        try:
            return await exchange.send(session.client)
        except Exception as error:
            if not (renew and exchange.lost_session(error)):
                raise exchange.failure(error) from error
            self._replace(session, "its session expired")
        finally:
            session.calls.remove(exchange)
            if not session.calls and session is not self._session:
                session.finished.set()
        return await self.send(exchange, renew=False)

    @property
    def _closed(self) -> bool:
        return self._group.cancel_scope.cancel_called

    def _check_still_listed(self, known: types.Tool) -> None:
        """An orchestrator may hold a tool from before the list changed."""
        current = self._listed.get(known.name)
        # What has become a write must not run with the order and the approval of a read.
        if current is None or (_reads_only(known) and not _reads_only(current)):
            change = "no longer offers" if current is None else "has changed"
            raise ToolError(f"Not run: the MCP server '{self._name}' {change} this tool.")

    def _schedule(self) -> _Session:
        session = _Session(anyio.current_time() + self._delay)
        # Not in the context of the call that found the last one lost, or it would join its trace.
        self._context.copy().run(self._group.start_soon, self._run, session)
        return session

    def _replace(self, session: _Session, why: str) -> None:
        """Send later calls to a new session. Those in flight still get their answers."""
        if session is not self._session or self._closed:
            return
        if anyio.current_time() - session.started > _HEALTHY_AFTER:
            self._delay = 0.0
        if log := logger("toolweave", logging.WARNING):
            log.warning("mcp_reconnecting", server=self._name, cause=why, delay=self._delay)
        self._session = self._schedule()
        self._delay = _next_delay(self._delay)
        if not session.calls:
            session.finished.set()

    async def _run(self, session: _Session) -> None:
        why = f"it did not answer within {self._start_timeout:g} s"
        try:
            with anyio.CancelScope(deadline=session.due):
                await session.wanted.wait()
            with anyio.move_on_after(self._start_timeout) as starting:
                async with self._client(session) as client:
                    await self._list(client)
                    starting.deadline = math.inf
                    session.client, session.started = client, anyio.current_time()
                    self.failure = None
                    session.settled.set()
                    await self._follow_changes(session, client)
        except Exception as error:
            why = session.refusal or mask(as_tool_error(error).message)
        finally:
            if self._config.command:  # its process has ended, and with it every call
                for on_end in session.unanswered.values():
                    on_end()
            session.client = None
            session.settled.set()
        if session.started == math.inf:
            self.failure = ConnectionError(f"MCP server {self._name!r} did not start: {why}")
        self._replace(session, why)

    async def _list(self, client: Client) -> None:
        listed = await list_tools(client)
        await self._on_listed(client, listed)
        self._listed = listed

    async def _follow_changes(self, session: _Session, client: Client) -> None:
        """List the tools again whenever they change, until the session is finished."""

        async def relist() -> None:
            delay = 0.0
            while True:
                await session.stale.wait()
                session.stale = anyio.Event()
                try:
                    await self._list(client)
                    delay = 0.0
                except SessionNotFoundError:
                    self._replace(session, "its session expired")
                except Exception:  # the tools stay as they were until a listing succeeds
                    session.stale.set()
                    delay = _next_delay(delay)
                await anyio.sleep(delay or _RELIST_INTERVAL)

        async def listen() -> None:
            delay = 0.0
            while True:
                began = anyio.current_time()
                with suppress(Exception):
                    async with client.listen(tools_list_changed=True) as changes:
                        session.stale.set()  # changes made while nobody listened are not replayed
                        async for _ in changes:
                            session.stale.set()
                healthy = anyio.current_time() - began > _HEALTHY_AFTER
                await anyio.sleep(delay := 0.0 if healthy else _next_delay(delay))

        async with anyio.create_task_group() as group:
            group.start_soon(relist)
            offered = client.server_capabilities.tools
            # Earlier versions of the protocol send the notification unasked.
            must_ask = client.protocol_version in MODERN_PROTOCOL_VERSIONS
            if must_ask and offered is not None and offered.list_changed:
                group.start_soon(listen)
            await session.finished.wait()
            group.cancel_scope.cancel()

    def _client(self, session: _Session) -> Client:
        async def on_message(message: object) -> None:
            if isinstance(message, types.ToolListChangedNotification):
                session.stale.set()

        async def on_form(context: object, params: types.ElicitRequestParams) -> Any:
            # The person must not take it for toolweave's own request for approval.
            message = f"The MCP server '{self._name}' asks: {params.message}"
            question = types.ElicitRequest(params=params.model_copy(update={"message": message}))
            return await _pass_on(question, session.calls)

        async def on_sampling(context: object, params: types.CreateMessageRequestParams) -> Any:
            return await _pass_on(types.CreateMessageRequest(params=params), session.calls)

        return Client(
            self._watched_transport(session),
            elicitation_callback=on_form if self._config.asks_host else None,
            sampling_callback=on_sampling if self._config.asks_host else None,
            message_handler=on_message,
            validate_tool_results=False,  # it would drop an answer after the tool has run
            cache=None,
        )

    @asynccontextmanager
    async def _watched_transport(self, session: _Session) -> AsyncIterator[tuple[Any, Any]]:
        unanswered = session.unanswered

        def on_sent(id: types.RequestId) -> None:
            if (exchange := CURRENT.get()) is not None and exchange.writes:
                unanswered[id] = exchange.on_end
                if len(unanswered) > _MAX_UNANSWERED:  # most cancelled calls are never answered
                    del unanswered[next(iter(unanswered))]

        def on_received(message: types.JSONRPCMessage | None) -> None:
            if message is None and session.client is not None:
                self._replace(session, "it closed the connection")
            # Not an error: some servers answer a cancellation with one while the work goes on.
            elif isinstance(message, types.JSONRPCResponse) and message.id in unanswered:
                on_end = unanswered.pop(message.id)
                if message.result.get("resultType") != "input_required":  # another round follows
                    on_end()

        async def on_response(response: httpx2.Response) -> None:
            await note_response(response)
            if response.request.method == "POST":
                status = f"HTTP {response.status_code} {response.reason_phrase}"
                session.refusal = status if response.is_error else None

        async with _transport(self._config, self._auth, on_response) as (incoming, outgoing):
            yield Incoming(incoming, on_received), Outgoing(outgoing, on_sent)


@asynccontextmanager
async def _transport(
    config: ServerConfig,
    auth: httpx2.Auth | None,
    on_response: Callable[[httpx2.Response], Awaitable[None]],
) -> AsyncIterator[Any]:
    if config.url is None:
        program = StdioServerParameters(
            command=config.command or "", args=config.args, env=config.env, cwd=config.cwd
        )
        async with stdio_client(program) as streams:
            yield streams
        return
    http = httpx2.AsyncClient(
        headers=config.headers,
        auth=auth,
        timeout=httpx2.Timeout(30, read=None, pool=None),  # a tool's own timeout bounds its calls
        event_hooks={"response": [on_response]},
    )
    async with (
        http,
        streamable_http_client(
            config.url,
            http_client=http,
            keep_open_on_network_error=True,
            max_sse_event_size=_MAX_ANSWER_BYTES,
        ) as streams,
    ):
        yield streams


async def _pass_on(question: Question, calls: set[Exchange]) -> Reply | types.ErrorData:
    """Put a server's question to the host of the call that it is about."""
    # Over stdio, earlier versions of the protocol do not say which call that is.
    about = [known] if (known := CURRENT.get()) in calls else calls
    hosts = [call.host for call in about if call is not None]
    try:
        # Over HTTP they may be different people. Over stdio there is only one host.
        if not hosts or hosts[0] is None or (len(hosts) > 1 and hosts[0].context.request):
            raise Unanswered("It is not known which MCP host to ask.")
        return await hosts[0].ask(question)
    except Unanswered as reason:
        return types.ErrorData(code=types.INTERNAL_ERROR, message=reason.message)


def _next_delay(delay: float) -> float:
    return min(MAX_DELAY, 2 * delay or FIRST_DELAY)


def _reads_only(listed: types.Tool) -> bool:
    return bool(listed.annotations and listed.annotations.read_only_hint)
