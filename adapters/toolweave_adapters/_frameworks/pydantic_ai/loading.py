"""The tools of a pydantic-ai agent, as toolweave tools."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from pydantic_ai import Agent, RunContext, ToolDefinition
from pydantic_ai.models.test import TestModel
from pydantic_ai.toolsets import AbstractToolset, FunctionToolset
from pydantic_ai.usage import RunUsage

from toolweave import Context
from toolweave.lowlevel import AnyTool, run_blocking

from ..toolbox import Toolbox
from .tools import learn, tools_in


def load(agent: Any) -> tuple[Toolbox, list[AnyTool]] | None:
    """The options and function tools of an agent. None for anything else."""
    if not isinstance(agent, Agent):
        return None
    found: list[Any] = []
    agent.root_capability.apply(lambda one: found.append(getattr(one, "toolbox", None)))
    toolbox = next((one for one in found if isinstance(one, Toolbox)), None) or Toolbox()
    context = RunContext(deps=None, model=TestModel(), usage=RunUsage())
    return toolbox, [tool for one in agent.toolsets for tool in _tools_in(toolbox, one, context)]


def _tools_in(
    toolbox: Toolbox, toolset: AbstractToolset[Any], context: RunContext[Any]
) -> Iterator[AnyTool]:
    leaves: list[AbstractToolset[Any]] = []
    toolset.apply(leaves.append)
    tools = tools_in(toolset)
    definitions = [one.tool_def for one in tools]
    # A wrapper may rename them. Listing a server's tools would start it, so those are left out.
    if leaves != [toolset] and all(isinstance(one, FunctionToolset) for one in leaves):
        definitions = _as_wrapped(toolset, definitions, context)
    for tool, definition in zip(tools, definitions, strict=True):
        yield _standalone(toolbox, tool, definition, context)


def _as_wrapped(
    toolset: AbstractToolset[Any], definitions: list[ToolDefinition], context: RunContext[Any]
) -> list[ToolDefinition]:
    try:
        listed = run_blocking(toolset.get_tools(context)).values()
    except Exception:  # a filter needs the run's deps
        return definitions
    wrapped = {id(one.tool_def.parameters_json_schema): one.tool_def for one in listed}
    return [wrapped.get(id(one.parameters_json_schema), one) for one in definitions]


def _standalone(
    toolbox: Toolbox, tool: Any, definition: ToolDefinition, context: RunContext[Any]
) -> AnyTool:
    async def run(_toolweave: Context, **arguments: Any) -> Any:
        valid = tool.function_schema.validator.validate_python(arguments)
        own = replace(context, deps=_toolweave.deps, tool_name=definition.name)
        return await tool.function_schema.call(valid, own)

    declared = learn(toolbox, definition, tool.function)
    return declared.standalone(run, definition.description or "", definition.return_schema)
