"""Offers an orchestrator's tools, and `run_batch`, to one MCP host.

Each request is a batch. One that needs approval pauses, and is resumed with the host's answer.
Up to protocol 2025-11-25 the server asks during the request. From 2026-07-28 it answers
`input_required`, and the host sends the request again with the answer and a token.
"""

import re
import secrets
import sys
import time
from contextlib import redirect_stdout
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

import anyio
from mcp import types
from mcp.server import Server, ServerRequestContext
from mcp.server.stdio import stdio_server
from mcp.shared.exceptions import MCPError
from mcp.types.version import MODERN_PROTOCOL_VERSIONS

from toolweave import Call, Decisions, Orchestrator, Result, Results, ResumeOptions, tool
from toolweave.lowlevel import (
    AnyTool,
    Cancellable,
    Refusal,
    current_runtime,
    loads,
    require_positive,
    shorten,
)

from .._common import run_batch
from .._common.definitions import describe, parameters, shown_names
from .._common.render import MAX_RESULT_SIZE, render, render_all
from . import _approval
from ._arrivals import Arrivals, Place
from ._content import block_of
from ._scope import scoped

_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")  # hosts pass names on to their models
_QUESTION = "approval"
_CANNOT_ASK = "This MCP host cannot ask a person, as it does not support elicitation."
_UNANSWERED = "The request for approval was not answered in time."

Answer = types.CallToolResult | types.InputRequiredResult


def create_server(
    orchestrator: Orchestrator,
    *,
    caller: Any = None,
    deps: Any = None,
    approval_timeout: float = 300.0,
) -> Server[Any]:
    """An MCP server of the orchestrator's tools and `run_batch`, for one host.

    Args:
        caller, deps: Given to every batch.
        approval_timeout: Seconds after which an unanswered request for approval is denied.
            Until then, calls that conflict with it wait.
    """
    require_positive(approval_timeout=approval_timeout)
    service = _Service(orchestrator, {"caller": caller, "deps": deps}, approval_timeout)
    return Server(
        "toolweave",
        version=version("toolweave"),
        on_list_tools=service.list_tools,
        on_call_tool=service.call_tool,
    )


async def serve_stdio(server: Server[Any]) -> None:
    """Serve on standard input and output until the host closes them."""
    async with stdio_server() as (read, write):
        # What a tool prints would otherwise sit in a buffer, and reach the host on exit.
        with redirect_stdout(sys.stderr):
            await server.run(read, write, server.create_initialization_options())


@dataclass(frozen=True, slots=True)
class _Paused:
    """A request whose question is with the host."""

    request: tuple[str, Any]
    results: Results
    place: Place
    timer: Cancellable


class _Service:
    def __init__(self, orchestrator: Orchestrator, options: ResumeOptions, patience: float) -> None:
        if run_batch.NAME in orchestrator.tools:
            raise ValueError(f"the server has its own '{run_batch.NAME}'; rename that tool")
        self._orchestrator = orchestrator
        tools = orchestrator.tools.values()
        if not all(one.is_async for one in tools):
            # A thread that cannot be stopped outlives its request, and keeps only its named keys.
            named = (tool(one, **scoped(one.options, "served")) for one in tools)
            self._orchestrator = orchestrator.with_tools(named)
        self._options = options
        self._patience = patience
        self._arrivals = Arrivals(self._orchestrator, options["caller"], options["deps"])
        self._paused: dict[str, _Paused] = {}
        offered = orchestrator.offered()
        shown = shown_names([one.name for one in offered], _NAME)
        self._names = {name: own for own, name in shown.items()}
        self._listing = [_definition(one, shown[one.name]) for one in offered]
        self._listing.append(
            types.Tool(
                name=run_batch.NAME,
                description=f"{run_batch.DESCRIPTION} {orchestrator.instructions}",
                input_schema=run_batch.schema(self._names),
                annotations=types.ToolAnnotations(
                    read_only_hint=all(one.read_only for one in offered),
                    open_world_hint=any(one.untrusted for one in offered),
                ),
            )
        )

    async def list_tools(self, context: object, params: object) -> types.ListToolsResult:
        return types.ListToolsResult(tools=self._listing)

    async def call_tool(
        self, context: ServerRequestContext[Any], params: types.CallToolRequestParams
    ) -> Answer:
        if params.request_state is None:
            try:
                calls = self._calls(str(context.request_id), params)
            except Refusal as refusal:
                return _single(Result("", params.name, 1, error=refusal.error))
            paused, place = None, self._arrivals.join(calls)
        else:
            paused = self._take_up(params)
            place = paused.place
        waits = False
        try:
            if paused is None:
                await place.reached()
                results = await self._orchestrator.run(calls, **self._options)
            else:
                results = await self._resume(paused.results, _answered(paused, params))
            while results.pending:
                if not _approval.can_ask(context.session.client_capabilities):
                    decided = _approval.denials(results.pending, _CANNOT_ASK)
                elif not place.held:
                    decided = _approval.denials(results.pending, _UNANSWERED)
                elif context.protocol_version in MODERN_PROTOCOL_VERSIONS:
                    question = self._pause(params, results, place)
                    waits = True
                    return question
                else:
                    decided = await self._elicit(context, results)
                results = await self._resume(results, decided)
        finally:
            if not waits:
                place.leave()
        return _joined(results) if params.name == run_batch.NAME else _single(results[0])

    def _calls(self, id: str, params: types.CallToolRequestParams) -> list[Call]:
        if params.name == run_batch.NAME:
            calls = run_batch.expand(id, params.arguments, self._orchestrator.sizes)
            return [Call(c.id, self._names.get(c.name, c.name), c.arguments) for c in calls]
        if params.name not in self._names:
            raise MCPError(types.INVALID_PARAMS, f"Unknown tool: {shorten(params.name)}")
        return [Call(id, self._names[params.name], params.arguments)]

    async def _resume(self, results: Results, decided: Decisions) -> Results:
        try:
            return await self._orchestrator.resume(results.id, decided, **self._options)
        except LookupError:
            raise MCPError(types.INVALID_PARAMS, _UNANSWERED) from None

    async def _elicit(self, context: ServerRequestContext[Any], results: Results) -> Decisions:
        form = _approval.form(results.pending, self._orchestrator)
        try:
            with anyio.fail_after(self._patience):
                answer = await context.session.elicit_form(
                    form.message, form.requested_schema, context.request_id
                )
        except TimeoutError:
            return _approval.denials(results.pending, _UNANSWERED)
        except (MCPError, ValueError):
            return _approval.denials(results.pending, "Approval could not be obtained.")
        return _approval.decisions(results.pending, answer)

    def _pause(self, params: types.CallToolRequestParams, results: Results, place: Place) -> Answer:
        # A host need not come back. One that comes late still learns what did run.
        now = time.time()
        while self._paused:
            oldest, paused = next(iter(self._paused.items()))
            if paused.place.held or (paused.results.pending[0].expires or 0) > now:
                break
            del self._paused[oldest]
        runtime = current_runtime()
        timer = runtime.call_at(runtime.now() + self._patience, place.leave)
        token = secrets.token_urlsafe()
        self._paused[token] = _Paused((params.name, params.arguments or {}), results, place, timer)
        question = types.ElicitRequest(params=_approval.form(results.pending, self._orchestrator))
        return types.InputRequiredResult(input_requests={_QUESTION: question}, request_state=token)

    def _take_up(self, params: types.CallToolRequestParams) -> _Paused:
        """A token works once, and only for the request that it was given to."""
        token = params.request_state or ""
        paused = self._paused.get(token)
        if paused is None or paused.request != (params.name, params.arguments or {}):
            raise MCPError(types.INVALID_PARAMS, "No such request is waiting for approval.")
        paused.timer.cancel()
        return self._paused.pop(token)


def _answered(paused: _Paused, params: types.CallToolRequestParams) -> Decisions:
    if not paused.place.held:  # later calls have gone ahead of it
        return _approval.denials(paused.results.pending, _UNANSWERED)
    answer = (params.input_responses or {}).get(_QUESTION)
    return _approval.decisions(paused.results.pending, answer)


def _definition(one: AnyTool, name: str) -> types.Tool:
    return types.Tool(
        name=name,
        description=describe(one),
        input_schema=parameters(one, references=False),
        annotations=types.ToolAnnotations(
            read_only_hint=one.read_only,
            idempotent_hint=one.idempotent,
            open_world_hint=one.untrusted,
        ),
    )


def _single(result: Result) -> types.CallToolResult:
    answer = _answer(render(result, envelope=False), [result], result.ok)
    # Some hosts show the model this in place of the text, so it must need no mark or clipping.
    plain = result.ok and not result.untrusted and len(result.json) <= MAX_RESULT_SIZE
    if plain and result.json[0] == "{" and not result.media:
        answer.structured_content = loads(result.json)
    return answer


def _joined(results: Results) -> types.CallToolResult:
    ok = all(result.ok for result in results)
    # A host may send a failed call again, and with it the calls that succeeded.
    partly = any(result.ok or result.attempts for result in results)
    return _answer(run_batch.join(render_all(results), ok), list(results), partly)


def _answer(text: str, results: list[Result], ok: bool) -> types.CallToolResult:
    media = [block_of(one) for result in results for one in result.media]
    return types.CallToolResult(content=[types.TextContent(text=text), *media], is_error=not ok)
