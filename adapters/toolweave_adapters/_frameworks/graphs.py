"""LangChain's tools and messages, as LangGraph's node and the agent's middleware both see them."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from langchain_core.messages import ToolCall, ToolMessage, convert_to_messages
from langchain_core.tools import BaseTool
from langchain_core.utils.function_calling import convert_to_openai_tool
from langgraph.errors import GraphBubbleUp, GraphInterrupt, is_invalid_resume
from langgraph.prebuilt.tool_node import ToolCallRequest
from langgraph.types import Command

from toolweave import Call
from toolweave.lowlevel import loads

from .seat import Answer, Execute, Fate, Reply, Seat
from .toolbox import Toolbox
from .turn import HostedTurn

Handler = Callable[[ToolCallRequest], Any]

_UNTRUSTED = '{"ok":true,"untrusted":'
_NO_EACH = "It ran, but its change to the graph was dropped. Write one call for each element."


def definition(
    toolbox: Toolbox, tool: BaseTool, *, teach: bool = False, reviewed: bool = False
) -> dict[str, Any]:
    """The tool as `bind_tools` takes it, admitting references."""
    function = convert_to_openai_tool(tool)["function"]
    own = toolbox.learn(
        tool.name, function["parameters"], reviewed=reviewed, source=tool.args_schema
    )
    description = own.described(function.get("description", ""), teach=teach)
    shown = function | {"description": description, "parameters": own.shown}
    return {"type": "function", "function": shown}


def turn_of(toolbox: Toolbox, calls: Iterable[ToolCall], deps: Any) -> HostedTurn:
    return HostedTurn(toolbox, [Call(c["id"] or "", c["name"], c["args"]) for c in calls], deps)


def executor(request: ToolCallRequest, handler: Handler, *, sync: bool, answers: bool) -> Execute:
    """Args:
    answers: An exception that the host does not handle is answered, not raised.
    """
    return partial(_execute_sync if sync else _execute, request, handler, answers)


async def _execute(
    request: ToolCallRequest, handler: Handler, answers: bool, resolved: Any, item: bool
) -> Reply:
    try:
        return _reply(await handler(_with(request, resolved)), request, item)
    except Exception as error:
        return _raised(error, answers)


def _execute_sync(
    request: ToolCallRequest, handler: Handler, answers: bool, resolved: Any, item: bool
) -> Reply:
    try:
        return _reply(handler(_with(request, resolved)), request, item)
    except Exception as error:
        return _raised(error, answers)


def _with(request: ToolCallRequest, resolved: dict[str, Any] | None) -> ToolCallRequest:
    if resolved is None:
        return request
    return request.override(tool_call={**request.tool_call, "args": resolved})


def _raised(error: Exception, answers: bool) -> Reply:
    if isinstance(error, GraphInterrupt) or is_invalid_resume(error):
        return Reply(raised=error, paused=True)
    if isinstance(error, GraphBubbleUp):
        return Reply(raised=error)
    if answers:
        raise error
    return Reply(raised=error, failure=error)


def _reply(output: Any, request: ToolCallRequest, item: bool) -> Reply:
    if item and not isinstance(output, ToolMessage):
        return Reply(failure=_NO_EACH)
    message = message_in(output, request.tool_call["id"])
    if message is not None and message.status == "error":
        return Reply(output, failure=message.text or "It failed.")
    return Reply(output, _value(message))


def message_in(output: Any, call_id: str | None) -> ToolMessage | None:
    """The message that answers a call, in what a tool or a node gave."""
    if isinstance(output, ToolMessage):
        return output if output.tool_call_id == call_id else None
    if isinstance(output, Command):
        return message_in(output.update, call_id)
    if isinstance(output, Mapping):
        if output.get("role") == "tool":
            return message_in(convert_to_messages([dict(output)]), call_id)
        output = list(output.values())
    if isinstance(output, list | tuple):
        return next(filter(None, (message_in(one, call_id) for one in output)), None)
    return None


def _value(message: ToolMessage | None) -> Any:
    content = message and message.content
    # Tools from MCP servers give their text as one block.
    if isinstance(content, list) and len(content) == 1 and message and message.text:
        return str(message.text)
    return content


def recall(seat: Seat, message: ToolMessage | None) -> None:
    """Settle a call that ran before an interrupt."""
    value = _value(message)
    if isinstance(value, str) and value.startswith(_UNTRUSTED):
        with suppress(ValueError, KeyError):
            value = loads(value)["data"]
    seat.settle(Fate.FAILED if message and message.status == "error" else Fate.DONE, value)


def output_of(seat: Seat, answer: Answer) -> Any:
    """What a tool node returns for the call, or raises."""
    if answer.held:
        # An interrupt with nothing to ask leaves its task to be run again on resuming.
        raise GraphInterrupt(())
    output = answer.reply and answer.reply.output
    if answer.reply is not None and answer.reply.raised is not None:
        raise answer.reply.raised
    if answer.text is None:
        return output
    if message := message_in(output, seat.call.id):
        message.content = answer.text
    return output or ToolMessage(
        answer.text,
        name=seat.call.name,
        tool_call_id=seat.call.id,
        status="success" if answer.ok else "error",
    )
