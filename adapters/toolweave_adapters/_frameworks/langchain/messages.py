"""LangChain's calls and messages, as a turn takes and gives them."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from langchain_core.messages import BaseMessage, ToolCall, ToolMessage, convert_to_messages
from langgraph.errors import GraphInterrupt, is_invalid_resume
from langgraph.prebuilt.tool_node import ToolCallRequest
from langgraph.types import Command

from toolweave import Call
from toolweave.lowlevel import loads

from ..._common.fetched import FETCHED_BY_PROVIDER
from ..calls import Answer, Reply, Status, TurnCall
from ..turn import Turn
from ..untrusted import FETCHED, Entry

Handler = Callable[[ToolCallRequest], Any]

_UNTRUSTED = '{"ok":true,"untrusted":'
_NO_EACH = "It ran, but its change to the graph was dropped. Write one call for each element."


def calls_of(calls: Iterable[ToolCall]) -> list[Call]:
    """A message's calls, as a turn takes them."""
    return [Call(one["id"] or "", one["name"], one["args"]) for one in calls]


def history_of(messages: Iterable[Any]) -> Iterator[Entry]:
    """The messages, as far as they may hold untrusted content."""
    for message in messages:
        if isinstance(message, dict):  # a state without `add_messages` keeps them as given
            yield message.get("name"), message.get("content")
        elif isinstance(message, BaseMessage):
            content = message.content
            yield message.name if message.type == "tool" else None, content
            if isinstance(content, list) and any(map(_is_fetched, content)):
                yield FETCHED


def _is_fetched(block: Any) -> bool:
    """In the provider's own form, or in LangChain's standard one."""
    if not isinstance(block, dict):
        return False
    if block.get("type") == "server_tool_call":
        return block.get("name") in ("web_search", "web_fetch", "remote_mcp")
    return block.get("type") in FETCHED_BY_PROVIDER


class Executor:
    """Has LangGraph run one call.

    Args:
        written: The call as the model wrote it.
        handler: Runs the call that it is given.
    """

    __slots__ = ("_handler", "_written")

    def __init__(self, written: ToolCall, handler: Callable[[ToolCall], Any]) -> None:
        self._written, self._handler = written, handler

    async def run(self, resolved: dict[str, Any] | None, item: bool) -> Reply:
        """The `Execute` of an async handler."""
        call = self._written
        try:
            output = await self._handler(call if resolved is None else {**call, "args": resolved})
        except Exception as error:
            return _raised(error)
        return self._reply(output, item)

    def run_sync(self, resolved: dict[str, Any] | None, item: bool) -> Reply:
        """The `Execute` of a sync handler."""
        call = self._written
        try:
            output = self._handler(call if resolved is None else {**call, "args": resolved})
        except Exception as error:
            return _raised(error)
        return self._reply(output, item)

    def _reply(self, output: Any, item: bool) -> Reply:
        if item and not isinstance(output, ToolMessage):
            return Reply(failure=_NO_EACH)
        message = message_in(output, self._written["id"])
        if message is not None and message.status == "error":
            return Reply(output, failure=message.text or "It failed.")
        return Reply(output, _value(message))


def _raised(error: Exception) -> Reply:
    if isinstance(error, GraphInterrupt) or is_invalid_resume(error):
        return Reply(raised=error, paused=True)
    return Reply.ending_run(error)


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
    if answer.text is None:
        return answer.own_output()
    output = answer.reply and answer.reply.output
    status: Any = "success" if answer.ok else "error"
    if message := message_in(output, call.call.id):
        message.content, message.status = answer.text, status
    return output or ToolMessage(
        answer.text, name=call.call.name, tool_call_id=call.call.id, status=status
    )
