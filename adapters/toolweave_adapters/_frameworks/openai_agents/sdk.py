"""PRIVATE NAMES: all that is used of the OpenAI Agents SDK beyond its documented API.

The SDK has no public way to ask its own approval check, or to learn that the text a tool gave is
that of a failure. `test_openai_agents.py` fails if any of these changes.
"""

from asyncio import CancelledError
from collections.abc import Callable
from contextvars import ContextVar
from copy import copy
from typing import Any

from agents import FunctionTool, RunContextWrapper
from agents import tool as tool_module
from agents.agent_tool_state import get_agent_tool_state_scope, peek_agent_tool_run_result
from agents.tool_context import ToolContext
from agents.util import _approvals

FAILURES: ContextVar[list[Exception] | None] = ContextVar("toolweave_failures", default=None)
"""Collects the exceptions that the SDK turns into text, in the attempt that is running."""


async def needs_approval(
    tool: FunctionTool, context: RunContextWrapper[Any], arguments: str, call_id: str
) -> bool:
    """The SDK's own verdict, which also asks where validation would change the arguments."""
    verdict = await _approvals.evaluate_function_tool_approval(tool, context, arguments, call_id)
    return verdict.outcome != "invoke"


def asks_without_rule(arguments: str) -> bool:
    """Whether the SDK would ask a person about these arguments without calling a tool's rule."""
    return _approvals.parse_function_tool_arguments(arguments) is None


def context_for(tool: FunctionTool, context: Any) -> Any:
    """The context in the form that the tool's `on_invoke_tool` is annotated to take."""
    if isinstance(tool.on_invoke_tool, tool_module._FailureHandlingFunctionToolInvoker):
        return context
    return tool_module._get_function_tool_invoke_context(tool, context)


async def invoke(
    tool: FunctionTool, context: ToolContext[Any], arguments: str
) -> tuple[Any, Exception | None]:
    """The tool's output, and the failure that it is the SDK's wording of, if any."""
    failures: list[Exception] = []
    token = FAILURES.set(failures)
    try:
        output = await tool.on_invoke_tool(context_for(tool, context), arguments)
    finally:
        FAILURES.reset(token)
    return output, failures[0] if failures else None


def note_failures(invoker: Any) -> None:
    """Have an `on_invoke_tool` made by the SDK add each failure that it words to `FAILURES`."""
    invoker = getattr(invoker, "_invoke", invoker)  # an MCP tool under the agent's approval policy
    report = getattr(invoker, "_on_handled_error", None)
    if isinstance(invoker, tool_module._FailureHandlingFunctionToolInvoker) and not isinstance(
        report, _Noting
    ):
        invoker._on_handled_error = _Noting(invoker._on_handled_error)


class _Noting:
    def __init__(self, report: Callable[..., None]) -> None:
        self._report = report

    def __call__(self, tool: FunctionTool, error: Exception, *rest: Any) -> None:
        if (failures := FAILURES.get()) is not None:
            failures.append(error)
        self._report(tool, error, *rest)


async def excuse_from_output_schema(tool: FunctionTool, context: ToolContext[Any]) -> None:
    """Let the call give text in place of its typed output, as it may after a failure."""
    if tool.output_json_schema is not None:
        plain = tool_module.set_function_tool_failure_error_function(copy(tool))
        # Not an `Exception`, which the run's `tool_error_formatter` would be told of.
        await tool_module.maybe_invoke_function_tool_failure_error_function(
            function_tool=plain, context=context, error=CancelledError()
        )


def nested_run_waits(context: ToolContext[Any]) -> bool:
    """Whether the tool is an agent, whose run has stopped for approval."""
    scope = get_agent_tool_state_scope(context)
    nested = context.tool_call and peek_agent_tool_run_result(context.tool_call, scope_id=scope)
    return bool(nested and nested.interruptions)
