"""One invocation of the tool node: LangGraph's own node runs each call, when the turn lets it."""

import threading
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

from langchain_core.messages import AIMessage, ToolCall
from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import var_child_runnable_config
from langgraph.errors import GraphInterrupt, is_invalid_resume
from langgraph.prebuilt.tool_node import ToolCallRequest

from ..calls import Answer, TurnCall
from ..toolbox import Toolbox
from ..turn import Turn
from .messages import Executor, Handler, message_in, output_of, recall, turn_of
from .resuming import NodeRecord

_NEEDS_WHOLE_TURN = (
    "toolweave's ToolNode orders the calls of a whole turn, but was sent a part of one. Route to "
    "it with a plain edge instead of a Send for each call; create_react_agent does so with "
    'version="v1".'
)


_CURRENT: ContextVar["NodeTurn"] = ContextVar("toolweave_node_turn")


class NodeOptions(NamedTuple):
    """What all invocations of one node share.

    Attributes:
        handles_errors: LangGraph's node turns what a wrapper raises into a message.
    """

    toolbox: Toolbox
    messages_key: str
    handles_errors: bool


def wrap(request: ToolCallRequest, handler: Handler) -> Any:
    """The `awrap_tool_call` of LangGraph's node."""
    return _CURRENT.get().run(request, handler)


def wrap_sync(request: ToolCallRequest, handler: Handler) -> Any:
    """The `wrap_tool_call` of LangGraph's node."""
    return _CURRENT.get().run_sync(request, handler)


class NodeTurn:
    """A `with` block around LangGraph's node. What the calls raise is raised as the block ends.

    Args:
        input: The node's, in any form that LangGraph's node takes. That node refuses others.
        wrapper: The application's own wrapper of tool calls, if it has one.
    """

    def __init__(
        self,
        options: NodeOptions,
        input: Any,
        config: RunnableConfig,
        wrapper: Callable[..., Any] | None,
    ) -> None:
        self._toolbox, self._key, handles_errors = options
        self._sent = _sent_calls(input)
        self._calls = calls = self._sent or _latest_calls(input, self._key)
        self._wrapper, self._handled = wrapper, handles_errors and wrapper is not None
        self._lock = threading.Lock()
        self._turn: Turn | None = None
        self._indexes: dict[int, list[int]] = {}
        for index, call in enumerate(calls):
            self._indexes.setdefault(id(call), []).append(index)
        self._raised: dict[int, BaseException] = {}
        kept = len(calls) > 1 and NodeRecord.is_kept(config)
        self._record = NodeRecord(config, [call["id"] or "" for call in calls]) if kept else None
        self._finished = {} if self._record is None else self._record.finished

    async def run(self, request: ToolCallRequest, handler: Handler) -> Any:
        """Run one call when its turn comes, unless it finished before an interrupt."""
        turn, call = self._take(request)
        if (key := str(call.position - 1)) in self._finished:
            return self._finished[key]
        return self._output(call, await turn.run(call, self._executor(call, request, handler).run))

    def run_sync(self, request: ToolCallRequest, handler: Handler) -> Any:
        """`run`, for a thread."""
        turn, call = self._take(request)
        if (key := str(call.position - 1)) in self._finished:
            return self._finished[key]
        execute = self._executor(call, request, handler).run_sync
        return self._output(call, turn.run_sync(call, execute))

    def _take(self, request: ToolCallRequest) -> tuple[Turn, TurnCall]:
        with self._lock:
            if (turn := self._turn) is None:
                turn = self._turn = turn_of(self._toolbox, self._calls, request.runtime.context)
                if self._sent and _is_part(self._sent, _latest_calls(request.state, self._key)):
                    self._raised[-1] = ValueError(_NEEDS_WHOLE_TURN)
                    turn.halt()
                for key, output in self._finished.items():
                    call = turn.calls[int(key)]
                    recall(turn, call, message_in(output, call.call.id))
            return turn, turn.calls[self._indexes[id(request.tool_call)].pop(0)]

    def _executor(self, call: TurnCall, request: ToolCallRequest, handler: Handler) -> Executor:
        if self._record is not None:
            self._record.isolate(call.position - 1, request.runtime.config)
            var_child_runnable_config.set(request.runtime.config)  # for the wrapper's `interrupt`
        if self._wrapper is not None:
            handler = partial(_wrapped, self._wrapper, handler)
        return Executor(request, handler, self._handled)

    def _output(self, call: TurnCall, answer: Answer) -> Any:
        index = call.position - 1
        try:
            output = self._finished[str(index)] = output_of(call, answer)
        except Exception as error:
            reply = answer.reply
            if reply is not None and not reply.fatal and not reply.paused:
                raise  # for LangGraph's node to word
            # Raised from here, it would count as the wrapper's, and leave other calls running.
            self._raised[index] = error
            if self._record is not None and isinstance(error, GraphInterrupt) and error.args[0]:
                self._record.note_asked(index, error.args[0])
            elif self._record is not None and is_invalid_resume(error):
                self._record.take_back(index)
            return None
        return output

    def __enter__(self) -> None:
        self._token = _CURRENT.set(self)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """Raise the first error of a call, or else all their interrupts as one."""
        _CURRENT.reset(self._token)
        if kind is not None:
            if self._turn is not None:
                self._turn.halt()
            return
        if self._record is not None:
            self._record.save(complete=not self._raised)
        errors = [self._raised[index] for index in sorted(self._raised)]
        for error in errors:
            if not isinstance(error, GraphInterrupt):
                raise error
        if errors:
            raise GraphInterrupt([one for error in errors for one in error.args[0]])


def _wrapped(wrapper: Callable[..., Any], handler: Handler, request: ToolCallRequest) -> Any:
    return wrapper(request, handler)


def _sent_calls(input: Any) -> list[ToolCall]:
    """The calls, if the input is calls and not a state."""
    if isinstance(input, dict) and input.get("__type") == "tool_call_with_context":
        return [input["tool_call"]]
    last = input[-1] if isinstance(input, list) and input else None
    return input if isinstance(last, dict) and last.get("type") == "tool_call" else []


def _latest_calls(state: Any, key: str) -> list[ToolCall]:
    if not isinstance(state, list):
        state = (state.get(key) if isinstance(state, dict) else getattr(state, key, None)) or ()
    return next((one.tool_calls for one in reversed(state) if isinstance(one, AIMessage)), [])


def _is_part(sent: list[ToolCall], whole: list[ToolCall]) -> bool:
    ids = {call["id"] for call in whole}
    return len(ids) > len(sent) and sent[0]["id"] in ids
