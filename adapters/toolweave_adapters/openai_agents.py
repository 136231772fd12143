"""Runs the function tools of an OpenAI Agents SDK agent as a dependency graph."""

import asyncio
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from copy import copy
from functools import partial
from typing import Any, TypeVar

from toolweave import Call, Orchestrator

from ._common.declare import Declare
from ._common.extras import needs_extra
from ._frameworks import Fate, HostedTurn, Seat, Toolbox

with needs_extra("openai-agents"):
    from agents import (
        Agent,
        AgentHooks,
        FunctionTool,
        Handoff,
        ModelResponse,
        RunContextWrapper,
        ToolGuardrailFunctionOutput,
        ToolInputGuardrail,
        ToolInputGuardrailData,
        ToolOutputGuardrail,
        ToolOutputGuardrailData,
        UserError,
    )
    from agents.strict_schema import ensure_strict_json_schema
    from agents.tool_context import ToolContext

    from ._frameworks.agents import Original, Verdicts, awaited, notice_errors

__all__ = ["weave"]

A = TypeVar("A", bound=Agent[Any])


def weave(
    agent: A,
    *,
    declare: Declare | None = None,
    orchestrator: Orchestrator | None = None,
    caller: Callable[[Any], Any] | None = None,
) -> A:
    """Give an agent's function tools ordering, references and limits, and return the agent.

    The agent is changed in place, so that handoffs to it still lead to it. Its tools are copied.

    Args:
        declare: Options of `tool()` by tool name or pattern. Undeclared tools keep their order.
        orchestrator: One whose claims, limits, policy, journal and traces are to be shared.
        caller: Says who asks, given the run's `context`, which is also `deps`.
    """
    if isinstance(agent.hooks, _Hooks):
        raise ValueError(f"agent '{agent.name}' is woven already")
    toolbox = Toolbox(declare=declare, orchestrator=orchestrator, caller=caller)
    hooks = _Hooks(toolbox, agent.hooks)
    for server in agent.mcp_servers:
        notice_errors(server)
    if agent.mcp_servers:
        listing = partial(_list_mcp_tools, hooks, agent.get_mcp_tools)
        agent.get_mcp_tools = listing  # type: ignore[method-assign]
    else:
        toolbox.check(one.qualified_name for one in agent.tools if isinstance(one, FunctionTool))
    agent.tools = [
        _Woven(hooks, one).tool if isinstance(one, FunctionTool) else one for one in agent.tools
    ]
    agent.hooks = hooks
    words = toolbox.orchestrator.instructions
    if callable(agent.instructions):
        agent.instructions = partial(_instruct, agent.instructions, words)
    else:
        agent.instructions = _joined(agent.instructions, words)
    return agent


async def _list_mcp_tools(hooks: "_Hooks", own: Callable[..., Any], context: Any) -> list[Any]:
    """The SDK asks its servers for their tools at every turn."""
    tools = [_Woven(hooks, one).tool for one in await own(context)]
    hooks.toolbox.check(hooks.tools)
    hooks.kept_with(context).served = tools
    return tools


def _joined(own: str | None, words: str) -> str:
    return f"{own}\n\n{words}" if own else words


async def _instruct(own: Callable[..., Any], words: str, context: Any, agent: Any) -> str:
    return _joined(await awaited(own(context, agent)), words)


class _Run:
    """One run's latest turn.

    A run that resumes after approval has no response to announce its calls. They are gathered as
    the SDK takes them up, which it does in order, and start together once the first is to run.
    """

    def __init__(self, toolbox: Toolbox) -> None:
        self._toolbox = toolbox
        self.served: list[FunctionTool] = []
        self.clear()

    def clear(self) -> None:
        self.items: list[Any] = []
        self.seats: dict[str, tuple[HostedTurn, Seat]] = {}
        self.verdicts: dict[str, Verdicts] = {}
        self.gathered: dict[str, Call] = {}
        self.turn: HostedTurn | None = None
        self.before: dict[HostedTurn, Future[None]] = {}

    def open(self, calls: list[Call], deps: Any) -> HostedTurn:
        self.turn = turn = HostedTurn(self._toolbox, calls, deps)
        self.seats |= {seat.call.id: (turn, seat) for seat in reversed(turn.seats)}
        return turn

    def settle(self, call_id: str, fate: Fate) -> None:
        self.gathered.pop(call_id, None)
        if call_id in self.seats:
            self.seats[call_id][1].settle(fate)

    def refers(self, call_id: str) -> bool:
        return call_id in self.seats and bool(self.seats[call_id][1].referring)

    async def seat(self, call: Call, deps: Any) -> tuple[HostedTurn, Seat]:
        if call.id not in self.seats:
            calls, self.gathered = list((self.gathered | {call.id: call}).values()), {}
            before = self.turn
            turn = self.open(calls, deps)
            if before is not None and before.started:
                self.before[turn] = before.ended
        turn, seat = self.seats[call.id]
        if turn in self.before:
            await asyncio.wrap_future(self.before[turn])
        return turn, seat


class _Hooks(AgentHooks[Any]):
    """Sees each response's calls together, and passes everything on to the agent's own hooks."""

    def __init__(self, toolbox: Toolbox, own: AgentHooks[Any] | None) -> None:
        self.toolbox = toolbox
        self.tools: dict[str, None] = {}
        self._own = own or AgentHooks()
        self._runs: dict[int, _Run] = {}
        self._by_item: weakref.WeakValueDictionary[int, _Run] = weakref.WeakValueDictionary()
        for name in vars(AgentHooks.__origin__):  # type: ignore[attr-defined]
            if name.startswith("on_") and name != "on_llm_end":
                setattr(self, name, getattr(self._own, name))

    def run(self, context: RunContextWrapper[Any]) -> _Run:
        """The run that a hook was given this context for."""
        if (known := self._by_item.get(id(getattr(context, "tool_call", None)))) is not None:
            return known
        # A tool's context is made for the call. All of a resumed run's share its usage.
        return self.kept_with(context.usage)

    def kept_with(self, owner: object) -> _Run:
        if id(owner) not in self._runs:
            self._runs[id(owner)] = _Run(self.toolbox)
            weakref.finalize(owner, self._runs.pop, id(owner), None)
        return self._runs[id(owner)]

    def announced(self, context: RunContextWrapper[Any]) -> _Run | None:
        """The run whose own context this is, if it has had a response."""
        return self._runs.get(id(context))

    async def on_llm_end(
        self, context: RunContextWrapper[Any], agent: Agent[Any], response: ModelResponse
    ) -> None:
        await self._own.on_llm_end(context, agent, response)
        items = [item for item in response.output if item.type == "function_call"]
        run = self.kept_with(context)
        for item in run.items:
            self._by_item.pop(id(item), None)
        run.clear()
        run.items = items
        self._by_item.update(dict.fromkeys(map(id, items), run))
        turn = run.open([_call(item) for item in items], context.context)
        if items and agent.mcp_servers and "get_mcp_tools" not in vars(agent):
            raise UserError(f"agent '{agent.name}' has mcp_servers: clone it before weave()")
        every = (*agent.tools, *run.served)
        tools = {one.qualified_name: one for one in every if isinstance(one, FunctionTool)}
        handoffs = {
            one.tool_name if isinstance(one, Handoff) else Handoff.default_tool_name(one)
            for one in agent.handoffs
        }
        for item, seat in zip(items, turn.seats, strict=True):
            name = seat.call.name
            if name in handoffs or run.seats[item.call_id][1] is not seat:
                seat.settle(Fate.APART)  # the SDK drops a call that repeats an id
            elif name not in tools or not await _is_enabled(tools[name], context, agent):
                seat.settle(Fate.FAILED)
            elif not isinstance(getattr(tools[name].on_invoke_tool, "__self__", None), _Woven):
                raise UserError(f"tool '{name}' was given to agent '{agent.name}' after weave()")
            elif _decision(context, item) is False:
                seat.settle(Fate.DENIED)


async def _is_enabled(tool: FunctionTool, context: Any, agent: Agent[Any]) -> bool:
    rule = tool.is_enabled
    return bool(await awaited(rule(context, agent)) if callable(rule) else rule)


def _decision(context: RunContextWrapper[Any], item: Any) -> bool | None:
    return context.get_approval_status(item.name, item.call_id, tool_namespace=item.namespace)


def _call(item: Any) -> Call:
    name = (
        f"{item.namespace}.{item.name}"
        if item.namespace not in (None, "", item.name)
        else item.name
    )
    return Call(item.call_id, name, item.arguments)


class _Woven:
    """A copy of a function tool that waits for its turn.

    Its approval rule, guardrails and timeout would meet a call before its references have values,
    and would count the wait. They are applied when it runs instead.
    """

    def __init__(self, hooks: _Hooks, given: FunctionTool) -> None:
        self._hooks = hooks
        self._name = given.qualified_name
        self._original = Original(given)
        own = hooks.toolbox.learn(
            self._name,
            given.params_json_schema,
            reviewed=given.needs_approval is not False,
            source=self._original.function,
        )
        hooks.tools[self._name] = None
        self.tool = tool = copy(given)
        tool.description = own.described(given.description, returns=self._original.returns())
        tool.params_json_schema = own.admitting(strict=given.strict_json_schema)
        if given.strict_json_schema:
            tool.params_json_schema = ensure_strict_json_schema(tool.params_json_schema)
        tool.on_invoke_tool = self._invoke
        tool.timeout_seconds = None
        if given.needs_approval is not False:
            tool.needs_approval = self._needs_approval
        tool.tool_input_guardrails = [
            ToolInputGuardrail(self._gather, "toolweave"),
            *(
                ToolInputGuardrail(partial(self._guard_input, one), one.get_name())
                for one in given.tool_input_guardrails or ()
            ),
        ]
        tool.tool_output_guardrails = [
            ToolOutputGuardrail(partial(self._guard_output, one), one.get_name())
            for one in given.tool_output_guardrails or ()
        ]

    async def _needs_approval(
        self, context: RunContextWrapper[Any], arguments: dict[str, Any], call_id: str
    ) -> bool:
        run = self._hooks.announced(context)
        if run is not None and run.refers(call_id):
            return False
        needed = await self._original.needs_approval(context, arguments, call_id)
        if not needed or run is None or call_id not in run.seats:
            return needed
        # Nobody is asked about a call that an earlier failure rules out.
        turn, seat = run.seats[call_id]
        seat.settle(Fate.PENDING)
        turn.start()
        await turn.answer(seat)
        if seat.resolved is not None:
            run.seats.pop(call_id, None)
        return seat.resolved is not None

    def _gather(self, data: ToolInputGuardrailData) -> ToolGuardrailFunctionOutput:
        run, id = self._hooks.run(data.context), data.context.tool_call_id
        if id not in run.seats:
            run.gathered[id] = Call(id, self._name, data.context.tool_arguments)
        return ToolGuardrailFunctionOutput.allow()

    async def _guard_input(
        self, guardrail: ToolInputGuardrail[Any], data: ToolInputGuardrailData
    ) -> ToolGuardrailFunctionOutput:
        run, id = self._hooks.run(data.context), data.context.tool_call_id
        if run.refers(id):
            return ToolGuardrailFunctionOutput.allow()
        verdict = await guardrail.run(data)
        if verdict.behavior["type"] != "allow":
            run.settle(id, Fate.FAILED)
        if verdict.behavior["type"] == "raise_exception" and run.turn is not None:
            await run.turn.stop()
        return verdict

    async def _guard_output(
        self, guardrail: ToolOutputGuardrail[Any], data: ToolOutputGuardrailData
    ) -> ToolGuardrailFunctionOutput:
        verdicts = self._hooks.run(data.context).verdicts.get(data.context.tool_call_id, {})
        return verdicts.get(id(guardrail)) or await guardrail.run(data)

    async def _invoke(self, context: ToolContext[Any], arguments: str) -> Any:
        run, id = self._hooks.run(context), context.tool_call_id
        turn, seat = await run.seat(Call(id, self._name, arguments), context.context)
        seat.approved = context.tool_call is not None and bool(
            _decision(context, context.tool_call)
        )
        verdicts = run.verdicts[id] = {}
        seat.offer(partial(self._original.execute, context, arguments, seat.approved, verdicts))
        turn.start()
        try:
            answer = await turn.answer(seat)
        finally:
            run.seats.pop(id, None)
        if answer.reply is not None and answer.reply.raised is not None:
            await turn.stop()  # the run ends here, and will offer no more calls
            raise answer.reply.raised
        if answer.text is None:
            return answer.reply and answer.reply.output
        return await self._original.say(context, answer.text)
