"""The `run_script` tool, for the OpenAI Agents SDK."""

from collections.abc import Callable
from typing import Any

from agents import FunctionTool, RunContextWrapper, default_tool_error_function, function_tool

from toolweave import Orchestrator

from ..hints import with_options
from ..script import OPTIONS, ScriptRunner


def script_tool(
    orchestrator: Orchestrator, *, caller: Callable[[Any], Any] | None = None
) -> FunctionTool:
    """The tool `run_script`, with which a model calls an orchestrator's tools from Python.

    It needs the `scripts` extra. Variables do not carry over from one script to the next.

    Args:
        orchestrator: Whose tools scripts may call. It needs `approve=` if any needs approval.
        caller: Says who asks, given the run's `context`, which is also `deps`.
    """
    runner = ScriptRunner(orchestrator, caller)
    name, description, schema = runner.definition

    async def run(context: RunContextWrapper[Any], code: str) -> str:
        text, ok = await runner.run(code, context.context)
        if not ok:
            raise _ScriptFailed(text)
        return text

    made = function_tool(
        with_options(run, OPTIONS),
        name_override=name,
        description_override=description,
        failure_error_function=_word_failure,
    )
    made.params_json_schema = schema
    return made


class _ScriptFailed(Exception):
    """Its text is for the model."""


def _word_failure(context: RunContextWrapper[Any], error: Exception) -> str:
    is_ours = isinstance(error, _ScriptFailed)
    return str(error) if is_ours else default_tool_error_function(context, error)
