"""The `run_script` tool, for pydantic-ai."""

from collections.abc import Callable
from typing import Any

from pydantic_ai import RunContext, Tool
from pydantic_ai.exceptions import ToolFailed

from toolweave import Orchestrator

from ..hints import with_options
from ..script import OPTIONS, ScriptRunner


def script_tool(
    orchestrator: Orchestrator, *, caller: Callable[[Any], Any] | None = None
) -> Tool[Any]:
    """The tool `run_script`, with which a model calls an orchestrator's tools from Python.

    It needs the `scripts` extra. Variables do not carry over from one script to the next.

    Args:
        orchestrator: Whose tools scripts may call. It needs `approve=` if any needs approval.
        caller: Says who asks, given the run's `deps`.
    """
    runner = ScriptRunner(orchestrator, caller)
    name, description, schema = runner.definition

    async def run(ctx: RunContext[Any], code: Any = None, **_: Any) -> str:
        text, ok = await runner.run(code, ctx.deps)
        if not ok:
            raise ToolFailed(text)
        return text

    return Tool.from_schema(with_options(run, OPTIONS), name, description, schema, takes_ctx=True)
