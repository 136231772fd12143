"""A LangChain tool as a declared tool, and as the model is shown it."""

from contextlib import suppress
from typing import Any

from langchain_core.tools import BaseTool
from langchain_core.utils.function_calling import convert_to_openai_tool

from toolweave.lowlevel import loads

from ..declared import DeclaredTool
from ..toolbox import Toolbox


def learn(toolbox: Toolbox, tool: BaseTool, review: Any = None) -> DeclaredTool:
    """Show the toolbox a tool, and the rule that `HumanInTheLoopMiddleware` has for it."""
    return toolbox.learn(
        tool.name,
        _parameters(tool),
        reviewed=review is not None,
        always_reviewed=review is not None and review.get("when") is None,
        read_only=_is_annotated_read_only(tool.metadata or {}),
        function=getattr(tool, "coroutine", None) or getattr(tool, "func", None),
        model=tool.args_schema,
        read_value=_parsed,
    )


def definition(
    toolbox: Toolbox, tool: BaseTool, declared: DeclaredTool, *, teach: bool = False
) -> dict[str, Any]:
    """The tool as `bind_tools` takes it, admitting references unless those are off."""
    plain = convert_to_openai_tool(tool)
    if not toolbox.references or "function" not in plain:
        return plain
    function = plain["function"]
    description = declared.described(function.get("description", ""), teach=teach)
    return plain | {
        "function": function | {"description": description, "parameters": declared.shown}
    }


def _is_annotated_read_only(metadata: dict[str, Any]) -> bool:
    match metadata:
        case {"mcp": {"tool": {"annotations": {"read_only_hint": True}}}}:  # from langchain.mcp
            return True
        case {"readOnlyHint": True} | {"read_only_hint": True}:  # from langchain-mcp-adapters
            return True
    return False


def _parameters(tool: BaseTool) -> dict[str, Any]:
    try:
        parameters: dict[str, Any] = convert_to_openai_tool(tool)["function"]["parameters"]
    except Exception:  # a node can run a tool that has no JSON Schema, so we must too
        return {}
    return parameters


def _parsed(content: Any) -> Any:
    """LangChain gives a dict, a list or a number as JSON text."""
    with suppress(ValueError):
        return loads(content) if isinstance(content, str) else content
    return content
