"""The views of tools, guardrails and MCP servers, through which the SDK's calls reach a turn."""

import asyncio
import json
from functools import partial
from typing import Any

from agents import FunctionTool, RunContextWrapper
from agents.tool_context import ToolContext

from toolweave import ToolError

from ..calls import Status, references_in
from . import sdk
from .intercept import StandsFor, Views, changed_copy, without_views
from .invocation import LOST_REFERENCES, Invocation, is_approved
from .run_view import CURRENT, toolbox_of
from .steps import Step, resumed_call

_INVOCATION = "_toolweave_invocation"


def check_in(context: Any) -> Invocation | None:
    """Give a call of a woven agent its place, as the SDK takes it up. None for other agents'."""
    invocation: Invocation | None = vars(context).get(_INVOCATION)
    if invocation is not None or not isinstance(context, ToolContext):
        return invocation
    if (toolbox := toolbox_of(context.agent)) is None:
        return None
    step = Step.of_call(context)
    if step is not None and (call := step.find(context.tool_call_id)) is not None:
        step.reached(call)
        invocation = Invocation(step.turn, call, step.tools[call.call.name])
    else:
        turn, call = resumed_call(toolbox, context)
        invocation = Invocation(turn, call, None)
        refers = toolbox.references and references_in(context.tool_arguments, call.tool)
        if refers and not sdk.nested_run_waits(context):
            invocation.refused = LOST_REFERENCES
    vars(context)[_INVOCATION] = invocation
    return invocation


async def _in_new_task(work: Any, *arguments: Any) -> Any:
    """The SDK starts a task for its start hooks. Doing likewise keeps all calls in its order."""

    async def task() -> Any:
        return work(*arguments)

    return await asyncio.ensure_future(task())


class _Invoker(StandsFor):
    """Stands for a tool's `on_invoke_tool`."""

    def __init__(self, tool: FunctionTool, own: Any) -> None:
        self.own, self.tool = own, without_views(tool)
        sdk.note_failures(own)

    def __getattr__(self, name: str) -> Any:
        if name == "own" or name in ("__wrapped__", "__signature__", "__annotations__"):
            raise AttributeError(name)  # the SDK would take this for what it stands for
        return getattr(self.own, name)

    async def __call__(self, context: ToolContext[Any], arguments: str) -> Any:
        invocation: Invocation | None = getattr(context, _INVOCATION, None)
        # An agent that is used as a tool is resumed without the start hooks.
        if (
            invocation is None
            and isinstance(context, ToolContext)
            and sdk.nested_run_waits(context)
        ):
            invocation = check_in(context)
            await asyncio.sleep(0)  # for the turn's other calls to check in before it starts
        # The application may have wrapped this in another invoker, which has then taken the call.
        is_outermost = self.tool.on_invoke_tool is self.own
        if invocation is None or invocation.running or not is_outermost:
            given = sdk.context_for(self.tool, context) if is_outermost else context
            return await self.own(given, arguments)
        return await invocation.invoke(self.tool, context, arguments)


class _ApprovalRule(StandsFor):
    """Stands for a tool's `needs_approval`, to learn which calls will wait for a person."""

    def __init__(self, tool: FunctionTool, own: Any) -> None:
        self.own, self.tool = own, without_views(tool)

    async def __call__(
        self, context: RunContextWrapper[Any], arguments: dict[str, Any], call_id: str
    ) -> bool:
        step = Step.of_run(context)
        call = None if step is None else step.find(call_id, self.tool)
        if step is None or call is None:
            return await self._ask(context, json.dumps(arguments), call_id)
        if call.references:
            return False  # the rule is applied once they have values
        if not await self._ask(context, str(call.call.arguments), call_id):
            return False
        await _in_new_task(step.reached, call)
        step.turn.settle(call, Status.PENDING)
        await step.turn.wait(call)
        # Nobody is asked about a call that an earlier failure rules out. It is answered instead.
        if call.resolved is not None:
            step.asked.add(call_id)
        return call.resolved is not None

    async def _ask(self, context: RunContextWrapper[Any], arguments: str, call_id: str) -> bool:
        tool = self.tool
        if tool.needs_approval is not self.own:  # the application has wrapped this in another rule
            tool = changed_copy(tool, {"needs_approval": self.own})
        return await sdk.needs_approval(tool, context, arguments, call_id)


def _kept(kind: type[_Invoker | _ApprovalRule], tool: FunctionTool, own: Any) -> Any:
    """The SDK checks that these stay the same object while it asks for approval."""
    state, key = vars(tool), f"_toolweave{kind.__name__}"
    kept = state.get(key)
    if kept is None or kept.own is not own or vars(kept.tool) is not state:
        kept = state[key] = kind(tool, own)
    return kept


def _shown(name: str, tool: FunctionTool, own: Any) -> Any:
    view = CURRENT.get()
    return own if view is None else view.shown(tool, name, own)


def _rule(tool: FunctionTool, own: Any) -> Any:
    return _kept(_ApprovalRule, tool, own) if own is True or callable(own) else own


TOOL = Views(
    {
        "on_invoke_tool": partial(_kept, _Invoker),
        "needs_approval": _rule,
        "description": partial(_shown, "description"),
        "params_json_schema": partial(_shown, "params_json_schema"),
    },
    unchanged=["__wrapped__"],
)


async def _guard_input(run: Any, data: Any) -> Any:
    context = data.context
    if toolbox_of(context.agent) is None:
        return await run(data)
    invocation = getattr(context, _INVOCATION, None)
    if invocation is None:
        step = Step.of_call(context)
        if step is not None and context.tool_call_id in step.asked and not is_approved(context):
            return await run(data)  # the SDK may guard a call before it asks about it
        invocation = await _in_new_task(check_in, context)
    return await (run(data) if invocation.running else invocation.guard_input(run, data))


async def _guard_output(guardrail: object, run: Any, data: Any) -> Any:
    invocation = getattr(data.context, _INVOCATION, None)
    return await (
        run(data) if invocation is None else invocation.guard_output(guardrail, run, data)
    )


async def _call_server(call_tool: Any, *arguments: Any, **options: Any) -> Any:
    """The SDK hands on an MCP server's `isError` result like any other, so look as it arrives."""
    result = await call_tool(*arguments, **options)
    if result.is_error and (failures := sdk.FAILURES.get()) is not None:
        failures.append(ToolError("The server reported an error."))
    return result


INPUT_GUARDRAIL = Views({"run": lambda _, run: partial(_guard_input, run)})
OUTPUT_GUARDRAIL = Views({"run": lambda guardrail, run: partial(_guard_output, guardrail, run)})
SERVER = Views({"call_tool": lambda _, call_tool: partial(_call_server, call_tool)})
