"""The tools of a pydantic-ai agent, as declared tools."""

from collections.abc import Callable
from typing import Any

from pydantic_ai import Tool, ToolDefinition
from pydantic_ai.toolsets import AbstractToolset, FunctionToolset

from ..declared import DeclaredTool
from ..toolbox import Toolbox


def tools_in(toolset: AbstractToolset[Any]) -> list[Tool[Any]]:
    """The function tools of a toolset, through any wrappers, which may hide or rename them."""
    leaves: list[AbstractToolset[Any]] = []
    toolset.apply(leaves.append)
    return [t for one in leaves if isinstance(one, FunctionToolset) for t in one.tools.values()]


class Functions:
    """Finds the function behind a tool's definition, for the marks in its hints.

    Attributes:
        by_name: Those of the tools that no wrapper stands around.
    """

    def __init__(self) -> None:
        self.by_name: dict[str, Callable[..., Any]] = {}
        self._by_schema: dict[int, Tool[Any]] = {}

    def add(self, toolset: AbstractToolset[Any]) -> None:
        """Take in the tools of a toolset."""
        for tool in tools_in(toolset):
            # A wrapper keeps the schema object, whatever it does to the name.
            self._by_schema[id(tool.function_schema.json_schema)] = tool
            if isinstance(toolset, FunctionToolset):
                self.by_name[tool.name] = tool.function

    def find(self, definition: ToolDefinition) -> Callable[..., Any] | None:
        """The function, unless it is out of sight."""
        tool = self._by_schema.get(id(definition.parameters_json_schema))
        return self.by_name.get(definition.name) if tool is None else tool.function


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
