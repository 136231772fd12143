"""The views of a woven agent and of its hooks."""

import inspect
import weakref
from collections.abc import Iterable
from functools import partial
from typing import Any

from agents import (
    Agent,
    AgentHooks,
    FunctionTool,
    FunctionToolResult,
    Model,
    ModelResponse,
    RunContextWrapper,
    ToolsToFinalOutputResult,
)
from agents.strict_schema import ensure_strict_json_schema

from ..answers import is_skip
from ..declared import DeclaredTool
from ..toolbox import Toolbox
from . import callbacks, history
from .intercept import StandsFor, Views, without_views
from .run_view import CURRENT, TOOLBOX, RunView, toolbox_of
from .steps import Offered, Step
from .tools import learn, returns_of_tool

_OFFERED: weakref.WeakKeyDictionary[RunContextWrapper[Any], Offered] = weakref.WeakKeyDictionary()


class Weaving:
    """What one call of `weave` adds to an agent and its clones."""

    def __init__(self, toolbox: Toolbox) -> None:
        self._toolbox = toolbox
        self._shown: dict[str, tuple[object, dict[str, Any]]] = {}
        self._checked: set[str] = set()

    def apply(self, agent: Agent[Any]) -> None:
        """Change the agent in place."""
        tools = self._take_in(agent.tools)
        if not agent.mcp_servers:
            self._toolbox.check(tools)
        self._toolbox.mention_undeclared(learn(self._toolbox, one) for one in tools.values())
        views = {
            "get_all_tools": lambda agent, own: partial(self._get_all_tools, agent, own),
            "get_system_prompt": lambda agent, own: partial(self._get_system_prompt, agent, own),
            "hooks": _hooks,
            "tool_use_behavior": _tool_use_behavior,
        }
        setattr(type(Views(views).apply(agent)), TOOLBOX, self._toolbox)

    def _take_in(self, tools: Iterable[Any]) -> dict[str, FunctionTool]:
        functions = {one.qualified_name: one for one in tools if isinstance(one, FunctionTool)}
        for tool in functions.values():
            callbacks.TOOL.apply(tool)
            for guardrail in tool.tool_input_guardrails or ():
                callbacks.INPUT_GUARDRAIL.apply(guardrail)
            for other in tool.tool_output_guardrails or ():
                callbacks.OUTPUT_GUARDRAIL.apply(other)
        return functions

    async def _get_all_tools(self, agent: Agent[Any], own: Any, run_context: Any) -> Any:
        """The SDK asks before every request to the model, and when it resumes a run."""
        toolbox = self._toolbox
        every = await own(run_context)
        for server in agent.mcp_servers:
            callbacks.SERVER.apply(server)
        if isinstance(agent.model, Model):
            _MODEL.apply(agent.model)
        tools = self._take_in(every)
        declared = {name: learn(toolbox, tool) for name, tool in tools.items()}
        if not self._checked.issuperset(tools):
            self._check(agent, declared)
        Step.forget(run_context)
        _OFFERED[run_context] = {name: (tools[name], declared[name]) for name in tools}
        shown = tools.items() if toolbox.references else ()
        CURRENT.set(RunView(agent, {id(one): self._show(one, declared[n]) for n, one in shown}))
        return every

    def _check(self, agent: Agent[Any], declared: dict[str, DeclaredTool]) -> None:
        own = (one.qualified_name for one in agent.tools if isinstance(one, FunctionTool))
        names = {*self._checked, *declared, *own}
        filtered = any(callable(getattr(one, "tool_filter", None)) for one in agent.mcp_servers)
        # Without servers, `weave` has checked, and a clone may well have fewer tools.
        self._toolbox.check(sorted(names), complete=bool(agent.mcp_servers) and not filtered)
        self._toolbox.mention_undeclared(declared.values())
        self._checked = names

    def _show(self, tool: FunctionTool, declared: DeclaredTool) -> dict[str, Any]:
        plain = without_views(tool)
        identity = declared, plain.description, plain.strict_json_schema
        known = self._shown.get(declared.name)
        if known is None or known[0] != identity:
            schema = declared.admitting_references(strict=plain.strict_json_schema)
            changes = {
                "description": declared.described(
                    plain.description, returns=returns_of_tool(plain)
                ),
                "params_json_schema": (
                    ensure_strict_json_schema(schema) if plain.strict_json_schema else schema
                ),
            }
            known = self._shown[declared.name] = identity, changes
        return known[1]

    async def _get_system_prompt(self, agent: Agent[Any], own: Any, run_context: Any) -> Any:
        prompt = await own(run_context)
        if not self._toolbox.references or not _OFFERED.get(run_context):
            return prompt
        lesson = self._toolbox.orchestrator.instructions
        return f"{prompt}\n\n{lesson}" if prompt else lesson


async def _on_llm_start(
    own: Any, context: Any, agent: Any, system_prompt: str | None, input_items: list[Any]
) -> None:
    await own(context, agent, system_prompt, input_items)
    if (toolbox := toolbox_of(agent)) is not None:
        history.note_input(context, input_items, toolbox.tools)
    if (view := CURRENT.get()) is not None and view.is_of(agent):
        view.asking = True


async def _on_llm_end(own: Any, context: Any, agent: Any, response: ModelResponse) -> None:
    if (view := CURRENT.get()) is not None and view.is_of(agent):
        view.asking = False
        view.may_have_skips = sum(one.type == "function_call" for one in response.output) > 1
    await own(context, agent, response)
    if (toolbox := toolbox_of(agent)) is not None and (tools := _OFFERED.get(context)):
        history.note_output(context, response.output, toolbox.tools)
        Step(toolbox, tools, context, response)


async def _on_tool_start(own: Any, context: Any, agent: Any, tool: Any) -> None:
    if isinstance(tool, FunctionTool) and toolbox_of(agent) is not None:
        invocation = callbacks.check_in(context)
        callbacks.TOOL.apply(tool)
        if invocation is not None and tool.timeout_seconds is not None:
            await invocation.wait_before_timeout(context)
    await own(context, agent, tool)


_HOOKS = Views(
    {
        "on_llm_start": lambda _, own: partial(_on_llm_start, own),
        "on_llm_end": lambda _, own: partial(_on_llm_end, own),
        "on_tool_start": lambda _, own: partial(_on_tool_start, own),
    }
)


def _request(own: Any, *arguments: Any, **named: Any) -> Any:
    """A model may keep the tools that it is given, as the SDK's `ScriptedModel` does for tests."""
    view = CURRENT.get()
    if view is not None and "tools" in named:
        named["tools"] = [view.as_shown(tool) for tool in named["tools"]]
    elif view is not None and len(arguments) > 3:
        arguments = (*arguments[:3], [view.as_shown(tool) for tool in arguments[3]], *arguments[4:])
    return own(*arguments, **named)


_MODEL = Views(
    dict.fromkeys(("get_response", "stream_response"), lambda _, own: partial(_request, own))
)


class _NoHooks(AgentHooks[Any], StandsFor):
    own = None

    def __call__(self) -> None:
        """The SDK takes callable hooks to have no state, so twin agents can still be saved."""


_NO_HOOKS = _HOOKS.apply(_NoHooks())


def _hooks(agent: Agent[Any], own: Any) -> Any:
    return _NO_HOOKS if own is None else _HOOKS.apply(own)


class _NeverStopAtSkip(StandsFor):
    """Stands for a `tool_use_behavior`. Where that would end on a skip, the model gets a turn."""

    def __init__(self, own: Any) -> None:
        self.own = own

    async def __call__(
        self, context: RunContextWrapper[Any], results: list[FunctionToolResult]
    ) -> Any:
        if callable(self.own):
            verdict = self.own(context, results)
            verdict = await verdict if inspect.isawaitable(verdict) else verdict
        else:
            if isinstance(self.own, dict):
                names = set(self.own.get("stop_at_tool_names", ()))
                results = [
                    one for one in results if {one.tool.name, one.tool.qualified_name} & names
                ]
            verdict = ToolsToFinalOutputResult(
                bool(results), results[0].output if results else None
            )
        skipped = is_skip(getattr(verdict, "final_output", None))
        return ToolsToFinalOutputResult(False) if skipped else verdict


def _tool_use_behavior(agent: Agent[Any], own: Any) -> Any:
    view = CURRENT.get()
    at_risk = view is not None and view.is_of(agent) and view.may_have_skips
    return _NeverStopAtSkip(own) if at_risk and own != "run_llm_again" else own
