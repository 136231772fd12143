"""A function tool of the OpenAI Agents SDK, run by the SDK's own rules on resolved arguments."""

import inspect
import json
from contextlib import suppress
from contextvars import ContextVar
from copy import copy
from functools import cached_property
from typing import Any

from agents import (
    Agent,
    FunctionTool,
    RunContextWrapper,
    ToolGuardrailFunctionOutput,
    ToolInputGuardrailData,
    ToolInputGuardrailTripwireTriggered,
    ToolOutputGuardrailData,
    ToolOutputText,
    ToolTimeoutError,
)
from agents.agent_tool_state import get_agent_tool_state_scope, peek_agent_tool_run_result
from agents.function_schema import function_schema
from agents.tool import (
    default_tool_timeout_error_message,
    invoke_function_tool,
    maybe_invoke_function_tool_failure_error_function,
    set_function_tool_failure_error_function,
)
from agents.tool_context import ToolContext
from pydantic import BaseModel, ValidationError

from toolweave import ToolError
from toolweave.lowlevel import as_tool_error, returns_of

from .seat import Reply

Verdicts = dict[int, ToolGuardrailFunctionOutput]
"""What each output guardrail said of a call, by the guardrail's `id`."""

_HANDLED: ContextVar[list[Exception]] = ContextVar("toolweave_handled")


class Original:
    def __init__(self, given: FunctionTool) -> None:
        self._given = given
        self.function = getattr(given, "__wrapped__", None)
        # The SDK turns a failure into text, which could not be told from a value.
        self._telling = set_function_tool_failure_error_function(copy(given), self._note_failure)
        self._telling.timeout_behavior = "raise_exception"

    async def _note_failure(self, context: RunContextWrapper[Any], error: Exception) -> Any:
        _HANDLED.get().append(error)
        return await maybe_invoke_function_tool_failure_error_function(
            function_tool=self._given, context=context, error=error
        )

    def returns(self) -> dict[str, Any] | None:
        return self._given.output_json_schema or (self.function and returns_of(self.function))

    @cached_property
    def _model(self) -> type[BaseModel] | None:
        with suppress(AttributeError):  # it was not made from a function
            schema = function_schema(self._given.__wrapped__, strict_json_schema=False)
            return schema.params_pydantic_model
        return None

    async def needs_approval(
        self, context: RunContextWrapper[Any], arguments: dict[str, Any], call_id: str
    ) -> bool:
        rule = self._given.needs_approval
        if not callable(rule):
            return rule
        # As in the SDK, a rule is not trusted with arguments that validation would change.
        if self._model is not None:
            try:
                valid = self._model(**arguments).model_dump(mode="json", by_alias=True)
            except ValidationError:
                return True
            if valid != arguments:
                return True
        return bool(await awaited(rule(context, arguments, call_id)))

    async def execute(
        self,
        context: ToolContext[Any],
        arguments: str,
        approved: bool,
        verdicts: Verdicts,
        resolved: dict[str, Any] | None,
        item: bool,
    ) -> Reply:
        agent: Any = context.agent
        if resolved is not None:
            context = copy(context) if item else context
            context.tool_arguments = arguments = json.dumps(resolved, ensure_ascii=False)
            if not approved and await self.needs_approval(context, resolved, context.tool_call_id):
                # The SDK binds an approval to the arguments as the model wrote them.
                raise ToolError(
                    "Not run: it needs approval, which cannot be given to a call with references.",
                    code="needs_approval",
                    suggestion="Call it again with the values written out.",
                )
            if refusal := await self._guard_input(context, agent):
                return refusal
        try:
            reply = await self._invoke(context, arguments)
        except Exception as error:
            return Reply(raised=error)
        if _asks_within(context):
            return Reply(reply.output, paused=True)
        for guardrail in self._given.tool_output_guardrails or ():
            # Before any reference can read what it blocks.
            verdict = await guardrail.run(ToolOutputGuardrailData(context, agent, reply.output))
            if verdict.behavior["type"] != "allow":
                verdicts[id(guardrail)] = verdict
                return Reply(reply.output, failure="A guardrail withheld its output.")
            if not item:
                verdicts[id(guardrail)] = verdict
        return reply

    async def _guard_input(self, context: ToolContext[Any], agent: Agent[Any]) -> Reply | None:
        for guardrail in self._given.tool_input_guardrails or ():
            try:
                verdict = await guardrail.run(ToolInputGuardrailData(context, agent))
            except Exception as error:
                return Reply(raised=error)
            if verdict.behavior["type"] == "raise_exception":
                return Reply(raised=ToolInputGuardrailTripwireTriggered(guardrail, verdict))
            if verdict.behavior["type"] == "reject_content":
                message = verdict.behavior["message"]
                return Reply(await self.say(context, message), failure=message)
        return None

    async def _invoke(self, context: ToolContext[Any], arguments: str) -> Reply:
        given = self._given
        handled: list[Exception] = []
        _HANDLED.set(handled)
        try:
            output = await invoke_function_tool(
                function_tool=self._telling, context=context, arguments=arguments
            )
        except ToolTimeoutError as late:
            if given.timeout_behavior == "raise_exception":
                raise
            if given.timeout_error_function is not None:
                output = await awaited(given.timeout_error_function(context, late))
            else:
                text = default_tool_timeout_error_message(
                    tool_name=given.name, timeout_seconds=late.timeout_seconds
                )
                output = await self.say(context, text)
            return Reply(output, failure=str(output))
        if not handled:
            return Reply(output, _value(output))
        # The SDK keeps an exception's text from the model, and so must we.
        cause = as_tool_error(handled[0])
        failure = ToolError(str(output), retryable=cause.retryable, retry_after=cause.retry_after)
        return Reply(output, failure=failure)

    async def say(self, context: ToolContext[Any], text: str) -> str:
        """Text in place of the tool's output, which the SDK is not to hold to its output schema."""
        if self._given.output_json_schema is not None:
            plain = set_function_tool_failure_error_function(copy(self._given))
            await maybe_invoke_function_tool_failure_error_function(
                function_tool=plain, context=context, error=ToolError(text)
            )
        return text


def notice_errors(server: Any) -> None:
    """The SDK hands on an MCP server's `isError` result like any other, so look as it arrives."""
    call_tool = server.call_tool

    async def noticing(*args: Any, **options: Any) -> Any:
        result = await call_tool(*args, **options)
        if result.is_error:
            _HANDLED.get([]).append(ToolError("The server reported an error."))
        return result

    if "call_tool" not in vars(server):
        server.call_tool = noticing


def _value(output: Any) -> Any:
    if isinstance(output, ToolOutputText):
        return output.text
    is_text = isinstance(output, dict) and output.keys() == {"type", "text"}
    return output["text"] if is_text and output["type"] == "text" else output


def _asks_within(context: ToolContext[Any]) -> bool:
    """Whether the tool is an agent, and has stopped for approval."""
    scope = get_agent_tool_state_scope(context)
    nested = context.tool_call and peek_agent_tool_run_result(context.tool_call, scope_id=scope)
    return bool(nested and nested.interruptions)


async def awaited(value: Any) -> Any:
    return await value if inspect.isawaitable(value) else value
