"""The tools of a LangGraph node or graph, or of a LangChain agent, as toolweave tools."""

from contextlib import suppress
from typing import Any
from weakref import WeakSet

from langchain_core.messages import ToolMessage
from langchain_core.tools import BaseTool
from langgraph.prebuilt.tool_node import ToolCallRequest, ToolNode
from langgraph.runtime import Runtime

from toolweave.lowlevel import AnyTool

from ..toolbox import Toolbox
from .tools import learn

TOOLBOXES: WeakSet[Toolbox] = WeakSet()
"""Those of our middleware, in all the agents that have it."""

_PROBE = "toolweave: which toolbox?"


def load(given: Any) -> tuple[Toolbox, list[AnyTool]] | None:
    """The options and tools of a tool node, or of all those of a graph. None for anything else."""
    builder = getattr(given, "builder", given)
    parts = [getattr(one, "runnable", None) for one in getattr(builder, "nodes", {}).values()]
    nodes = [one for one in (given, *parts) if isinstance(one, ToolNode)]
    if not nodes:
        return None
    toolboxes = list(map(_toolbox_of, nodes))
    tools = {
        name: _standalone(toolbox, tool)
        for toolbox, node in zip(toolboxes, nodes, strict=True)
        for name, tool in node.tools_by_name.items()
    }
    return toolboxes[0], list(tools.values())


def _toolbox_of(node: ToolNode) -> Toolbox:
    if isinstance(own := getattr(node, "toolbox", None), Toolbox):
        return own
    # An agent does not show its middleware. Ours comes first in the node, and answers this call.
    if any(all(map(one.find, node.tools_by_name)) for one in TOOLBOXES):
        call = {"name": _PROBE, "args": {}, "id": "", "type": "tool_call"}
        with suppress(Exception):  # it is another agent with the same tools
            (message,) = node.invoke([call], {}, runtime=Runtime())["messages"]
            if isinstance(message.artifact, Toolbox):
                return message.artifact
    return Toolbox()


def answer_probe(request: ToolCallRequest, toolbox: Toolbox) -> ToolMessage | None:
    """The answer to the call with which `load` finds a middleware's toolbox, if this is it."""
    # By identity, which no name from a model can have.
    if request.tool_call["name"] is not _PROBE:
        return None
    return ToolMessage("", tool_call_id="", artifact=toolbox)


def _standalone(toolbox: Toolbox, tool: BaseTool) -> AnyTool:
    async def run(**arguments: Any) -> Any:
        return await tool.ainvoke(arguments)

    return (toolbox.find(tool.name) or learn(toolbox, tool)).standalone(run, tool.description)
