"""The function tools of an OpenAI Agents SDK agent, as toolweave tools."""

import json
from typing import Any

from agents import Agent, FunctionTool
from agents.tool_context import ToolContext

from toolweave import Context
from toolweave.lowlevel import AnyTool

from ..toolbox import Toolbox
from . import sdk
from .intercept import without_views
from .run_view import toolbox_of
from .tools import learn, returns_of_tool


def load(agent: Any) -> tuple[Toolbox, list[AnyTool]] | None:
    """The options and function tools of an agent. None for anything else."""
    if not isinstance(agent, Agent):
        return None
    toolbox = toolbox_of(agent) or Toolbox()
    functions = (without_views(one) for one in agent.tools if isinstance(one, FunctionTool))
    return toolbox, [_standalone(toolbox, one) for one in functions]


def _standalone(toolbox: Toolbox, tool: FunctionTool) -> AnyTool:
    sdk.note_failures(tool.on_invoke_tool)

    async def run(_toolweave: Context, **arguments: Any) -> Any:
        text = json.dumps(arguments)
        context = ToolContext(
            _toolweave.deps,
            tool_name=tool.name,
            tool_call_id=_toolweave.call_id,
            tool_arguments=text,
        )
        output, failure = await sdk.invoke(tool, context, text)
        if failure is not None:
            raise failure
        return output

    return learn(toolbox, tool).standalone(run, tool.description, returns_of_tool(tool))
