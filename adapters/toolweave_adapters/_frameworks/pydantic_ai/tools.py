"""The tools of a pydantic-ai agent, as declared tools."""

from collections.abc import Callable, Sequence
from typing import Any

from pydantic_ai import ToolDefinition
from pydantic_ai.toolsets import AbstractToolset, FunctionToolset

from ..declared import DeclaredTool
from ..toolbox import Toolbox


def functions_in(toolsets: Sequence[AbstractToolset[Any]]) -> dict[str, Callable[..., Any]]:
    """The functions of those tools that are not behind a wrapper, which may rename them."""
    return {
        name: one.function
        for toolset in toolsets
        if isinstance(toolset, FunctionToolset)
        for name, one in toolset.tools.items()
    }


def learn(toolbox: Toolbox, definition: ToolDefinition, function: Any) -> DeclaredTool:
    """Show the toolbox a tool, and the function behind it if that is in sight."""
    annotations = definition.annotations
    return toolbox.learn(
        definition.name,
        definition.parameters_json_schema,
        reviewed=definition.kind == "unapproved",
        read_only=annotations is not None and annotations.read_only is True,
        function=function,
    )
