"""A capability for pydantic-ai that runs a turn's calls as a dependency graph."""

from collections.abc import Callable
from contextvars import ContextVar
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any

from pydantic import ValidationError

from toolweave import Call, Orchestrator

from ._common.declare import Declare
from ._common.extras import needs_extra
from ._frameworks import Answer, Fate, HostedTurn, HostTool, Reply, Seat, Toolbox

with needs_extra("pydantic-ai"):
    from pydantic_ai import RunContext, ToolDefinition
    from pydantic_ai import exceptions as raised
    from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering
    from pydantic_ai.messages import ModelResponse, ToolCallPart, ToolReturn
    from pydantic_ai.toolsets import FunctionToolset

__all__ = ["Toolweave"]

_INSIDE: ContextVar[object] = ContextVar("toolweave_capability", default=None)
"""The capability that is running a call, whose hooks are then to stand aside."""

_UNRESOLVED = (
    "Not run: it was approved with references in place of values. "
    "Call it again with the values written out."
)
_PAUSES = (raised.ApprovalRequired, raised.CallDeferred)
_FAILURES = (
    *(raised.ModelRetry, raised.ToolRetryError, raised.ToolFailed, raised.ToolFailedError),
    ValidationError,
)


class Toolweave(AbstractCapability[Any]):
    """Gives an agent's tools ordering, references and limits: `Agent(capabilities=[Toolweave()])`.

    Args:
        declare: Options of `tool()` by tool name or pattern. Undeclared tools keep their order.
        orchestrator: One whose claims, limits, policy, journal and traces are to be shared.
        caller: Says who asks, given the run's `deps`.
    """

    def __init__(
        self,
        *,
        declare: Declare | None = None,
        orchestrator: Orchestrator | None = None,
        caller: Callable[[Any], Any] | None = None,
    ) -> None:
        self._toolbox = Toolbox(declare=declare, orchestrator=orchestrator, caller=caller)
        self._names: set[str] = set()
        self._functions: dict[str, Callable[..., Any]] = {}
        self._tools: dict[str, HostTool] = {}
        self._step: _Step | None = None

    def get_ordering(self) -> CapabilityOrdering:
        # Other capabilities are to see resolved arguments, and must not keep a call from us.
        return CapabilityOrdering(position="outermost")

    def get_instructions(self) -> str:
        return self._toolbox.orchestrator.instructions

    async def for_run(self, ctx: RunContext[Any]) -> "Toolweave":
        own = copy(self)
        own._tools, own._step = {}, None
        return own

    async def prepare_tools(
        self, ctx: RunContext[Any], tool_defs: list[ToolDefinition]
    ) -> list[ToolDefinition]:
        names = {one.name for one in tool_defs}
        if not self._names or not names <= self._names:
            for toolset in ctx.agent.toolsets if ctx.agent else ():
                if isinstance(toolset, FunctionToolset):
                    self._functions.update({n: one.function for n, one in toolset.tools.items()})
            # A tool that its `prepare` hides for now is still the agent's.
            names.update(self._functions)
            self._toolbox.check(sorted(names | self._names))
            self._names.update(names)
        return [self._show(one) for one in tool_defs]

    def _show(self, tool_def: ToolDefinition) -> ToolDefinition:
        own = self._toolbox.learn(
            tool_def.name,
            tool_def.parameters_json_schema,
            reviewed=tool_def.kind == "unapproved",
            source=self._functions.get(tool_def.name),
        )
        self._tools[tool_def.name] = own
        description = (
            own.described(tool_def.description or "", returns=tool_def.return_schema) or None
        )
        return replace(tool_def, parameters_json_schema=own.shown, description=description)

    def _step_of(self, ctx: RunContext[Any], call: ToolCallPart) -> "_Step | None":
        """None for a call that the model did not make, such as one from a tool's own code."""
        if _INSIDE.get() is self:
            return None
        response = next((m for m in reversed(ctx.messages) if isinstance(m, ModelResponse)), None)
        if response is None:
            return None
        if self._step is None or self._step.response is not response:
            self._step = _Step(self._toolbox, self._tools, response)
        return self._step if call.tool_call_id in self._step.parts else None

    async def wrap_tool_validate(
        self,
        ctx: RunContext[Any],
        *,
        call: ToolCallPart,
        tool_def: ToolDefinition,
        args: Any,
        handler: Callable[..., Any],
    ) -> Any:
        step = self._step_of(ctx, call)
        if step is None:
            return await handler(args)
        if tool_def.kind != "function" and not ctx.tool_call_approved:
            # Calls to be approved are validated after all others have run, so waiting is safe.
            return await handler(await step.pending(ctx, call) or args)
        refers = self._toolbox.refers(call.tool_name, call.args)
        if refers and not ctx.tool_call_approved:
            # Calls are validated one by one before any runs, so this one's turn comes later.
            step.expect(call, None)
            return call.args_as_dict()
        step.expect(call, Fate.FAILED)
        if refers:  # the history came back from a client that kept the model's own text
            raise raised.ToolFailed(_UNRESOLVED)
        try:
            valid = await handler(args)
        except raised.SkipToolValidation:
            step.expect(call, None)
            raise
        except Exception as error:
            if isinstance(error, _PAUSES) or isinstance(error.__cause__, _PAUSES):
                step.expect(call, Fate.PENDING)
            raise
        step.expect(call, None)
        return valid

    async def wrap_tool_execute(
        self,
        ctx: RunContext[Any],
        *,
        call: ToolCallPart,
        tool_def: ToolDefinition,
        args: Any,
        handler: Callable[..., Any],
    ) -> Any:
        step = self._step_of(ctx, call)
        if step is None:
            return await handler(args)
        turn, seat = step.seat(ctx, call)
        seat.approved = ctx.tool_call_approved
        seat.offer(partial(self._execute, ctx, step, call, partial(handler, args)))
        turn.start()
        return _output(await turn.answer(seat))

    async def _execute(
        self,
        ctx: RunContext[Any],
        step: "_Step",
        call: ToolCallPart,
        handler: Callable[[], Any],
        resolved: dict[str, Any] | None,
        item: bool,
    ) -> Reply:
        _INSIDE.set(self)
        try:
            if resolved is None:
                output = await handler()
            else:
                manager = ctx.tool_manager
                assert manager is not None
                valid = await manager.validate_tool_call(
                    replace(call, args=resolved), wrap_validation_errors=False
                )
                output = await manager.execute_tool_call(valid, wrap_validation_errors=False)
        except raised.SkipToolExecution as skip:
            output = skip.result
        except _PAUSES as pause:
            if resolved is not None and not item:
                step.rewrite(call, resolved)
            return Reply(raised=pause, paused=True)
        except _FAILURES as failure:
            return Reply(raised=failure, failure=str(failure) or "It failed.")
        except (raised.AgentRunError, raised.UserError) as error:
            return Reply(raised=error)
        return Reply(output, output.return_value if isinstance(output, ToolReturn) else output)

    async def wrap_run(self, ctx: RunContext[Any], *, handler: Callable[[], Any]) -> Any:
        try:
            return await handler()
        finally:
            if self._step is not None and self._step.turn is not None:
                await self._step.turn.stop()


class _Step:
    """The calls of one response.

    pydantic-ai validates a group of them and then runs it: first those that need no approval, then
    those that were approved. Each group is a turn, in which the others stand as what they came to.
    """

    def __init__(
        self, toolbox: Toolbox, tools: dict[str, HostTool], response: ModelResponse
    ) -> None:
        self.response = response
        self.parts = {part.tool_call_id: part for part in response.tool_calls}
        self.turn: HostedTurn | None = None
        self._toolbox, self._tools = toolbox, tools
        self._seats: dict[str, Seat] = {}
        self._group: dict[str, Fate | None] = {}

    def expect(self, call: ToolCallPart, fate: Fate | None) -> None:
        self._group[call.tool_call_id] = fate

    def seat(self, ctx: RunContext[Any], call: ToolCallPart) -> tuple[HostedTurn, Seat]:
        if self.turn is None or self._group:
            self.turn = self._next_turn(ctx)
        return self.turn, self._seats[call.tool_call_id]

    def _next_turn(self, ctx: RunContext[Any]) -> HostedTurn:
        assert ctx.tool_manager is not None
        turn = HostedTurn(self._toolbox, map(_call, self.parts.values()), ctx.deps, self._tools)
        earlier, self._seats = self._seats, dict(zip(self.parts, turn.seats, strict=True))
        group, self._group = self._group, {}
        for id, seat in self._seats.items():
            tool_def = ctx.tool_manager.get_tool_def(seat.call.name)
            kind = tool_def and tool_def.kind
            if id in group:
                if fate := group[id]:
                    seat.settle(fate)
            elif kind == "output" or ctx.tool_call_approved:
                # What could stop an approved call was weighed before it was put to a person.
                seat.settle(Fate.APART)
            elif id in earlier and (reply := earlier[id].reply) and reply.paused:
                seat.settle(Fate.PENDING)
            elif id in earlier and earlier[id].answered.result().ok:
                seat.settle(Fate.DONE, earlier[id].value)
            else:
                seat.settle(Fate.PENDING if kind in ("unapproved", "external") else Fate.FAILED)
        return turn

    async def pending(self, ctx: RunContext[Any], call: ToolCallPart) -> dict[str, Any] | None:
        """The resolved arguments of a call that is about to be put to a person."""
        turn, seat = self.seat(ctx, call)
        turn.start()
        answer = await turn.answer(seat)
        if seat.resolved is None:
            raise raised.ToolFailed(answer.text or "")
        if not seat.referring:
            return None
        self.rewrite(call, seat.resolved)
        return seat.resolved

    def rewrite(self, call: ToolCallPart, resolved: dict[str, Any]) -> None:
        """The history's call is what a person is shown, and what a later run will make."""
        call.args = self.parts[call.tool_call_id].args = resolved


def _call(part: ToolCallPart) -> Call:
    return Call(part.tool_call_id, part.tool_name, part.args)


def _output(answer: Answer) -> Any:
    output = answer.reply and answer.reply.output
    if answer.reply is not None and answer.reply.raised is not None:
        raise answer.reply.raised
    if answer.text is None:
        return output
    if not answer.ok:
        raise raised.ToolFailed(answer.text)
    return (
        replace(output, return_value=answer.text) if isinstance(output, ToolReturn) else answer.text
    )
