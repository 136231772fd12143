"""LangChain's calls and messages, as a turn takes and gives them."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

from langchain_core.messages import ToolCall, ToolMessage, convert_to_messages
from langgraph.errors import GraphBubbleUp, GraphInterrupt, is_invalid_resume
from langgraph.prebuilt.tool_node import ToolCallRequest
from langgraph.types import Command

from toolweave import Call
from toolweave.lowlevel import loads

from ..calls import Answer, Reply, Status, TurnCall
from ..toolbox import Toolbox
from ..turn import Turn

Handler = Callable[[ToolCallRequest], Any]

_UNTRUSTED = '{"ok":true,"untrusted":'
_NO_EACH = "It ran, but its change to the graph was dropped. Write one call for each element."


def turn_of(toolbox: Toolbox, calls: Iterable[ToolCall], deps: Any) -> Turn:
    """The turn of a message's calls."""
    return Turn(toolbox, [Call(one["id"] or "", one["name"], one["args"]) for one in calls], deps)


class Executor:
    """Has LangGraph run one call.

    Args:
        handled: LangGraph will turn an exception from `handler` into a message, and go on.
    """

    def __init__(self, request: ToolCallRequest, handler: Handler, handled: bool = False) -> None:
        self._request, self._handler, self._handled = request, handler, handled

    async def run(self, resolved: dict[str, Any] | None, item: bool) -> Reply:
        """The `Execute` of an async handler."""
        try:
            output = await self._handler(self._with(resolved))
        except Exception as error:
            return self._raised(error)
        return self._reply(output, item)

    def run_sync(self, resolved: dict[str, Any] | None, item: bool) -> Reply:
        """The `Execute` of a sync handler."""
        try:
            output = self._handler(self._with(resolved))
        except Exception as error:
            return self._raised(error)
        return self._reply(output, item)

    def _with(self, resolved: dict[str, Any] | None) -> ToolCallRequest:
        request = self._request
        if resolved is None:
            return request
        return request.override(tool_call={**request.tool_call, "args": resolved})

    def _raised(self, error: Exception) -> Reply:
        if isinstance(error, GraphInterrupt) or is_invalid_resume(error):
            return Reply(raised=error, paused=True)
        if self._handled and not isinstance(error, GraphBubbleUp):
            return Reply(failure=error, raised=error)
        return Reply.ending_run(error)

    def _reply(self, output: Any, item: bool) -> Reply:
        if item and not isinstance(output, ToolMessage):
            return Reply(failure=_NO_EACH)
        message = message_in(output, self._request.tool_call["id"])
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


def recall(turn: Turn, call: TurnCall, message: ToolMessage | None) -> None:
    """Settle a call that ran before an interrupt."""
    value = _value(message)
    if isinstance(value, str) and value.startswith(_UNTRUSTED):
        with suppress(ValueError, KeyError):
            value = loads(value)["data"]
    failed = message is not None and message.status == "error"
    turn.settle(call, Status.FAILED if failed else Status.DONE, value)


def output_of(call: TurnCall, answer: Answer) -> Any:
    """What a tool node returns for the call, or raises."""
    if answer.held:
        # An interrupt with nothing to ask leaves its task to be run again on resuming.
        raise GraphInterrupt(())
    if answer.raised is not None:
        raise answer.raised
    if answer.text is None:
        return answer.output
    status: Any = "success" if answer.ok else "error"
    if message := message_in(answer.output, call.call.id):
        message.content, message.status = answer.text, status
    return answer.output or ToolMessage(
        answer.text, name=call.call.name, tool_call_id=call.call.id, status=status
    )
