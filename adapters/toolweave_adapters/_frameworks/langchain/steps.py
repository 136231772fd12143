"""Each call of a LangChain agent is a task of its own. Here the tasks of one step meet."""

import threading
import time
from collections import deque
from functools import partial
from typing import Any
from uuid import UUID

from langchain_core.messages import AIMessage, ToolCall, ToolMessage
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple
from langgraph.prebuilt.tool_node import ToolCallRequest

from ..calls import Status, TurnCall
from ..feeder import ARRIVAL_TIMEOUT
from ..toolbox import Toolbox
from .messages import message_in, recall, turn_of

_NO_TASK = str(UUID(int=0))
"""The author of what `Command(update=...)` writes from outside the graph."""


class Step:
    """One turn's calls in the agent's state.

    Attributes:
        first: The call whose task came first.
        saver: Where that task is to look for calls that finished before an interrupt, if any may.
        checkpoint: What to look up there.
    """

    def __init__(self, toolbox: Toolbox, request: ToolCallRequest) -> None:
        messages = request.state["messages"]
        start = next(
            n for n in reversed(range(len(messages))) if isinstance(messages[n], AIMessage)
        )
        calls: list[ToolCall] = messages[start].tool_calls
        if all(call["id"] != request.tool_call["id"] for call in calls):
            calls = [request.tool_call]
        self.turn = turn = turn_of(toolbox, calls, request.runtime.context)
        answers = {m.tool_call_id: m for m in messages[start:] if isinstance(m, ToolMessage)}
        self._untaken: dict[str, list[TurnCall]] = {}
        for call in turn.calls:
            answer = answers.get(call.call.id)
            if answer is None or call.call.id == request.tool_call["id"]:
                self._untaken.setdefault(call.call.id, []).append(call)
            elif answer.status == "error":  # refused by a person or a middleware, before any ran
                turn.settle(call, Status.DENIED)
            else:
                recall(turn, call, answer)
        first = self.take(request.tool_call)
        assert first is not None
        self.first = first
        # The running config carries the checkpointer, which may be a parent graph's or a server's.
        given = request.runtime.config["configurable"]
        savers = (one for one in given.values() if isinstance(one, BaseCheckpointSaver))
        self.saver = next(savers, None) if any(self._untaken.values()) else None
        self.checkpoint: RunnableConfig = {"configurable": given | _place(request)}

    def take(self, written: ToolCall) -> TurnCall | None:
        """The turn's call that a task is for, unless another task has taken it."""
        untaken = self._untaken.get(written["id"] or "", [])
        # Some providers repeat ids.
        for call in untaken:
            same = (call.call.name, call.written) == (written["name"], written["args"])
            if same or len(untaken) == 1:
                untaken.remove(call)
                return call
        return None

    @property
    def expects_tasks(self) -> bool:
        """Whether LangGraph may yet start a task for one of the calls."""
        return any(call.status is None for calls in self._untaken.values() for call in calls)

    def recall(self, saved: CheckpointTuple | None) -> None:
        """Settle the calls whose results are in the checkpoint. They will have no task."""
        writes = (saved and saved.pending_writes) or ()
        results = [value for task, key, value in writes if key == "messages" and task != _NO_TASK]
        # If this very call has a result, the step is being replayed on purpose.
        if results and not message_in(results, self.first.call.id):
            for call in self.turn.calls:
                if message := message_in(results, call.call.id):
                    recall(self.turn, call, message)


class Steps:
    """The steps that are under way, over all runs of an agent."""

    def __init__(self, toolbox: Toolbox) -> None:
        self._toolbox = toolbox
        self._steps: dict[object, Step] = {}
        self._ended: deque[tuple[float, object, Step]] = deque()
        self._lock = threading.Lock()

    def join(self, request: ToolCallRequest) -> tuple[Step, TurnCall]:
        """The step that a task belongs to, and its call there."""
        key = tuple(_place(request).values())
        with self._lock:
            while self._ended and self._ended[0][0] < time.monotonic() - ARRIVAL_TIMEOUT:
                self._drop(*self._ended.popleft()[1:])
            step = self._steps.get(key)
            call = None if step is None else step.take(request.tool_call)
            if step is None or call is None:
                step = self._steps[key] = Step(self._toolbox, request)
                call = step.first
                step.turn.on_end = partial(self._end, key, step)
        return step, call

    def forget(self, request: ToolCallRequest, step: Step) -> None:
        """The step's run has stopped. If it is resumed, its tasks are to make a new one."""
        step.turn.halt()
        with self._lock:
            self._drop(tuple(_place(request).values()), step)

    def _end(self, key: object, step: Step) -> None:
        with self._lock:
            # After an error, a queued task may still start. It must learn that it is not to run.
            if step.expects_tasks:
                self._ended.append((time.monotonic(), key, step))
            else:
                self._drop(key, step)

    def _drop(self, key: object, step: Step) -> None:
        if self._steps.get(key) is step:
            del self._steps[key]


def _place(request: ToolCallRequest) -> dict[str, Any]:
    """The checkpoint that the call's step started from."""
    info = request.runtime.execution_info
    assert info is not None
    return {
        "thread_id": info.thread_id and str(info.thread_id),
        "checkpoint_ns": info.checkpoint_ns.rpartition("|")[0],
        "checkpoint_id": info.checkpoint_id,
    }
