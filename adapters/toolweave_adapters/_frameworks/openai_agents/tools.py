"""A function tool of the SDK as a declared tool."""

from typing import Any

from agents import FunctionTool

from toolweave.lowlevel import returns_of

from ..declared import DeclaredTool
from ..toolbox import Toolbox
from .intercept import without_views


def learn(toolbox: Toolbox, tool: FunctionTool) -> DeclaredTool:
    """Show the toolbox a tool."""
    plain = without_views(tool)
    annotations = plain.mcp_annotations
    return toolbox.learn(
        plain.qualified_name,
        plain.params_json_schema,
        reviewed=plain.needs_approval is not False,
        read_only=annotations is not None and annotations.read_only_hint is True,
        function=getattr(plain, "__wrapped__", None),
    )


def returns_of_tool(tool: FunctionTool) -> Any:
    """The JSON Schema of the tool's value, if that is known."""
    function = getattr(tool, "__wrapped__", None)
    return tool.output_json_schema or (function and returns_of(function))
