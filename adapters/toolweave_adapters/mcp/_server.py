"""An MCP server of an orchestrator's tools, `run_batch` and `run_script`.

Each request is a batch or a script of its own. It waits for the earlier requests that it conflicts
with, runs, and for as long as it pauses for approval is resumed with the host's answers.
"""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from importlib.metadata import version
from typing import Any

import anyio
from anyio.abc import TaskGroup
from mcp import types
from mcp.server import InitializationOptions, NotificationOptions, Server
from mcp.server.subscriptions import ListenHandler, ServerEvent, ToolsListChanged
from mcp.shared.exceptions import MCPError

from toolweave import Call, Orchestrator, Result, ResumeOptions, tool
from toolweave.lowlevel import AnyTool, Refusal, require_positive, shorten

from .._common import run_batch
from .._common.scope import scoped
from ._answers import answer_one
from ._arrivals import Arrivals
from ._client import RemoteFunction
from ._connect import ServerTools
from ._host import Host, RequestContext, Requests
from ._listing import Listing
from ._runs import BatchRun, Run, ScriptRun


def create_server(
    orchestrator: Orchestrator,
    *,
    servers: ServerTools | None = None,
    scripts: bool = False,
    caller: Any = None,
    deps: Any = None,
    approval_timeout: float = 300.0,
) -> Server[Any]:
    """A server of the `mcp` SDK that offers the orchestrator's tools and `run_batch`.

        await serve_stdio(create_server(Orchestrator([get_order, refund])))

    A host gets text clipped and marked as any model would. A server's images, resources and links
    stay blocks, without the annotations on text and images, and your own tools may return `Media`
    or the SDK's blocks. Inside `run_batch` only media stay blocks, and `isError` is set only if
    none of its calls ran.

    A tool's annotations come from its declarations. It has an output schema if its server gave one,
    or if its return type has named fields. Structured content then holds the whole value,
    unclipped, and under `result` if it is not an object. Hosts drop a value that breaks its schema,
    so that is sent as an error which says that the call ran. Any other object is also sent as
    structured content, unless it had to be clipped. An untrusted tool has neither an output schema
    nor structured content, since some hosts would show it to the model in place of the marked text.

    Args:
        orchestrator: Runs every call, under its own limits, policy and journal.
        servers: What `connect` gave. These tools are offered too, and hosts hear of their changes.
        scripts: Also offer `run_script`. It needs the `scripts` extra.
        caller: Who asks, for every request of every host.
        deps: Given to every batch.
        approval_timeout: Seconds after which an unanswered request for approval is denied.
            Until then, calls that conflict with it wait.

    Raises:
        ValueError: A tool has the name of one that the server adds.
    """
    require_positive(approval_timeout=approval_timeout)
    options: ResumeOptions = {"caller": caller, "deps": deps}
    service = _Service(orchestrator, servers, scripts, options, Requests(approval_timeout))
    server = (Server if servers is None else _ChangingServer)(
        "toolweave",
        version=version("toolweave"),
        lifespan=_task_group,
        get_tool_input_schema=service.input_schema,
        on_list_tools=service.list_tools,
        on_call_tool=service.call_tool,
        on_subscriptions_listen=None if servers is None else ListenHandler(_Changes(servers)),
    )
    if servers is not None:
        announce = partial(_announce_changes, servers)
        server.add_notification_handler(
            "notifications/initialized", types.NotificationParams, announce
        )
    return server


class _Service:
    """The handlers of one server's requests."""

    def __init__(
        self,
        orchestrator: Orchestrator,
        servers: ServerTools | None,
        scripts: bool,
        options: ResumeOptions,
        requests: Requests,
    ) -> None:
        self._base = orchestrator
        self._own = _with_shared_key(list(orchestrator.tools.values()))
        self._servers = servers
        self._scripts = scripts
        self._options = options
        self._requests = requests
        self._arrivals = Arrivals()
        self._load_tools()
        if servers is not None:
            servers.subscribe(self._load_tools)

    def _load_tools(self) -> None:
        """A request that has begun goes on with the tools that it began with."""
        orchestrator = self._base.with_tools([*self._own, *(self._servers or ())])
        self._listing = Listing(orchestrator, scripts=self._scripts)
        self._orchestrator = orchestrator

    def input_schema(self, name: str) -> dict[str, Any] | None:
        """Without this, the SDK lists every tool on each call over HTTP."""
        listed = self._listing.tools.get(name)
        return None if listed is None else listed.input_schema

    async def list_tools(self, context: object, params: object) -> types.ListToolsResult:
        return types.ListToolsResult(tools=list(self._listing.tools.values()))

    async def call_tool(
        self, context: RequestContext, params: types.CallToolRequestParams
    ) -> types.CallToolResult | types.InputRequiredResult:
        if params.request_state is not None:
            return await self._requests.resume(context, params)
        try:
            run = self._run_of(Call(str(context.request_id), params.name, params.arguments))
        except Refusal as refusal:
            return answer_one(Result("", params.name, 1, error=refusal.error))
        place = self._arrivals.join(run.claims)

        async def work(host: Host) -> types.CallToolResult:
            async with place:
                return await run.answer(host)

        return await self._requests.start(context, params, work)

    def _run_of(self, call: Call) -> Run:
        if call.name not in self._listing.tools:
            raise MCPError(types.INVALID_PARAMS, f"Unknown tool: {shorten(call.name)}")
        if call.name in self._listing.own_names or call.name == run_batch.NAME:
            return BatchRun(self._orchestrator, self._listing, call, self._options)
        return ScriptRun(self._orchestrator, call, self._options)


def _with_shared_key(tools: list[AnyTool]) -> list[AnyTool]:
    """Put these tools' claims under one key, if any of them runs in a thread.

    A thread that cannot be stopped outlives its request, and keeps only its named keys. A server's
    tools have such a key of their own.
    """
    if all(one.is_async for one in tools):
        return tools
    return [
        one if isinstance(one.fn, RemoteFunction) else tool(one, **scoped(one.options, "served"))
        for one in tools
    ]


@asynccontextmanager
async def _task_group(server: object) -> AsyncIterator[TaskGroup]:
    """The server's lifespan: where a request's work runs on while its question is with the host."""
    async with anyio.create_task_group() as group:
        try:
            yield group
        finally:
            group.cancel_scope.cancel()


class _ChangingServer(Server[TaskGroup]):
    """Tells hosts that its list of tools may change. The SDK's HTTP app has no option for that."""

    def create_initialization_options(
        self, notification_options: NotificationOptions | None = None, *args: Any, **kwargs: Any
    ) -> InitializationOptions:
        changes = notification_options or NotificationOptions(tools_changed=True)
        return super().create_initialization_options(changes, *args, **kwargs)


class _Changes:
    """The SDK's `SubscriptionBus`, for hosts that ask to hear of changes (from 2026-07-28)."""

    def __init__(self, servers: ServerTools) -> None:
        self._servers = servers

    def subscribe(self, listener: Callable[[ServerEvent], None]) -> Callable[[], None]:
        return self._servers.subscribe(partial(listener, ToolsListChanged()))

    async def publish(self, event: ServerEvent) -> None:
        raise NotImplementedError("changes come from the connected servers")


async def _announce_changes(servers: ServerTools, context: RequestContext, params: object) -> None:
    """Earlier hosts are told unasked. The SDK cancels this when the host's connection ends."""
    changed = anyio.Event()
    unsubscribe = servers.subscribe(lambda: changed.set())  # whichever event is current
    try:
        while True:
            await changed.wait()
            changed = anyio.Event()
            await context.session.send_tool_list_changed()
    finally:
        unsubscribe()
