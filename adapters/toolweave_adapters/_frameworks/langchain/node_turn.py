"""One invocation of the tool node: LangGraph's own node runs each call, when the turn lets it."""

import asyncio
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

from langchain_core.messages import AIMessage, ToolCall
from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import var_child_runnable_config
from langgraph.errors import GraphInterrupt, is_invalid_resume
from langgraph.prebuilt import ToolRuntime

from ..attempts import stand_ins
from ..calls import Status, TurnCall
from ..toolbox import Toolbox
from ..turn import Turn
from ..untrusted import holds_untrusted
from .messages import Executor, calls_of, history_of, message_in, output_of, recall
from .resuming import NodeRecord

_NEEDS_WHOLE_TURN = (
    "toolweave's ToolNode orders the calls of a whole turn, but was sent a part of one. Route to "
    "it with a plain edge instead of a Send for each call; create_react_agent does so with "
    'version="v1".'
)


class NodeTurn(Turn):
    """An `async with` block in which the node `offer`s its calls, in order.

    What the calls raise is raised as the block ends.

    Args:
        key: Where the node's state has its messages.
        input: The node's, in any form that LangGraph's node takes. That node refuses others.
        threads: If the calls are sync, how many may be under way at once.
    """

    _offered = 0

    def __init__(
        self,
        toolbox: Toolbox,
        key: str,
        input: Any,
        config: RunnableConfig,
        deps: Any,
        threads: int | None,
    ) -> None:
        self._key = key
        self._sent = _sent_calls(input)
        calls = self._sent or _latest_calls(_messages(input, key))
        Turn.__init__(self, toolbox, calls_of(calls), deps)
        self._threads = threads
        self._queued: deque[TurnCall] | None = None if threads is None else deque()
        self._outputs: dict[TurnCall, asyncio.Future[Any]] = {}
        self._raised: dict[int, BaseException] = {}
        kept = len(calls) > 1 and NodeRecord.is_kept(config)
        self._record = NodeRecord(config, [call["id"] or "" for call in calls]) if kept else None

    def offer(
        self, written: ToolCall, run: Callable[[ToolCall], Any], runtime: ToolRuntime[Any, Any]
    ) -> "asyncio.Future[Any]":
        """Have `run` called for the next call when its turn comes. Gives the call's output."""
        if not self._offered:
            self._read_state(runtime.state)
        call, record = self.calls[self._offered], self._record
        if call.call.id != (written["id"] or ""):
            raise RuntimeError("LangGraph's node has other calls than its input, so none is run")
        output = self._loop.create_future()
        key, self._offered = str(self._offered), call.position
        if record is not None:
            if key in record.finished:
                output.set_result(record.finished[key])
                recall(self, call, message_in(record.finished[key], call.call.id))
                return output
            record.isolate(call.position - 1, runtime.config)
            run = partial(_with_config, runtime.config, run)
        self._outputs[call] = output
        if self._threads is None or self._queued is None:
            call.execute = Executor(written, run).run
        else:
            call.execute = Executor(written, run).run_sync
            if len(self._outputs) > self._threads:
                self._queued.append(call)
                return output
        self.settle(call, Status.OFFERED)
        return output

    def _read_state(self, state: Any) -> None:
        messages = _messages(state, self._key)
        if self._sent and _is_part(self._sent, _latest_calls(messages)):
            raise ValueError(_NEEDS_WHOLE_TURN)
        if holds_untrusted(history_of(messages), self._tools):
            self.distrust()

    def _answered(self, call: TurnCall) -> None:
        Turn._answered(self, call)
        if (future := self._outputs.pop(call, None)) is None:
            return
        if self._queued:
            self.settle(self._queued.popleft(), Status.OFFERED)
        index, record, output = call.position - 1, self._record, None
        try:
            assert call.answer is not None
            output = output_of(call, call.answer)
        except BaseException as error:
            # Raised at once, it would leave other calls running.
            self._raised[index] = error
            if record is not None and isinstance(error, GraphInterrupt) and error.args[0]:
                record.note_asked(index, error.args[0])
            elif record is not None and is_invalid_resume(error):
                record.take_back(index)
        else:
            if record is not None:
                record.finished[str(index)] = output
        if not future.done():
            future.set_result(output)

    async def __aenter__(self) -> None:
        tools = stand_ins(self.calls, needs_thread=None if self._threads is None else _always)
        self._batch = await self._open(tools)

    async def __aexit__(self, kind: Any, raised: BaseException | None, traceback: Any) -> None:
        """Raise the first error of a call, or else all their interrupts as one."""
        try:
            if raised is not None:
                self.halt()
            await self._batch.__aexit__(kind, raised, traceback)
        finally:
            self._let_go()
        if raised is not None:
            return
        if self._record is not None:
            self._record.save(complete=not self._raised)
        if self._raised:
            errors = [self._raised[index] for index in sorted(self._raised)]
            for error in errors:
                if not isinstance(error, GraphInterrupt):
                    raise error
            raise GraphInterrupt([one for error in errors for one in error.args[0]])


def _always(call: TurnCall) -> bool:
    return True


def _with_config(config: RunnableConfig, run: Callable[[ToolCall], Any], call: ToolCall) -> Any:
    var_child_runnable_config.set(config)  # for an `interrupt` in the application's wrapper
    return run(call)


def _sent_calls(input: Any) -> list[ToolCall]:
    """The calls, if the input is calls and not a state."""
    if isinstance(input, dict):
        return [input["tool_call"]] if input.get("__type") == "tool_call_with_context" else []
    last = input[-1] if isinstance(input, list) and input else None
    return input if isinstance(last, dict) and last.get("type") == "tool_call" else []


def _messages(state: Any, key: str) -> list[Any]:
    if isinstance(state, dict):
        return state.get(key) or []
    return state if isinstance(state, list) else getattr(state, key, None) or []


def _latest_calls(messages: list[Any]) -> list[ToolCall]:
    for message in reversed(messages):
        if isinstance(message, AIMessage):
            return message.tool_calls
    return []


def _is_part(sent: list[ToolCall], whole: list[ToolCall]) -> bool:
    ids = {call["id"] for call in whole}
    return len(ids) > len(sent) and sent[0]["id"] in ids
