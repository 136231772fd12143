"""The `run_script` tool, for LangChain and LangGraph."""

from collections.abc import Callable
from typing import Any

from langchain_core.tools import BaseTool, StructuredTool, ToolException
from langgraph.runtime import get_runtime

from toolweave import Orchestrator
from toolweave.lowlevel import run_blocking

from ..hints import with_options
from ..script import OPTIONS, ScriptRunner


def script_tool(
    orchestrator: Orchestrator, *, caller: Callable[[Any], Any] | None = None
) -> BaseTool:
    """The tool `run_script`, with which a model calls an orchestrator's tools from Python.

    It needs the `scripts` extra. Variables do not carry over from one script to the next.

    Args:
        orchestrator: Whose tools scripts may call. It needs `approve=` if any needs approval.
        caller: Says who asks, given the graph's `context`, which is also `deps`.
    """
    runner = ScriptRunner(orchestrator, caller)
    name, description, schema = runner.definition

    async def run(code: Any = None, **_: Any) -> str:
        text, ok = await runner.run(code, _context())
        if not ok:
            raise ToolException(text)
        return text

    return StructuredTool(
        name=name,
        description=description,
        args_schema=schema,
        coroutine=with_options(run, OPTIONS),
        func=lambda **arguments: run_blocking(run(**arguments)),
        handle_tool_error=True,
    )


def _context() -> Any:
    try:
        runtime = get_runtime()
    except RuntimeError:  # the tool was called outside a graph
        return None
    return runtime and runtime.context
