"""Each call of a LangChain agent is a task of its own. Here the tasks of one step meet."""

import threading
import time
from collections import deque
from functools import partial
from typing import Any, Generic, TypeVar
from uuid import UUID

from langchain_core.messages import AIMessage, ToolCall, ToolMessage
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple
from langgraph.prebuilt.tool_node import ToolCallRequest

from ..calls import Status, TurnCall
from ..feeder import ARRIVAL_TIMEOUT
from ..task_turn import TaskTurn
from ..thread_turn import ThreadTurn
from ..toolbox import Toolbox
from ..untrusted import holds_untrusted
from .messages import calls_of, history_of, message_in, recall

_NO_TASK = str(UUID(int=0))
"""The author of what `Command(update=...)` writes from outside the graph."""

_PLACE = "thread_id", "checkpoint_ns", "checkpoint_id"

T = TypeVar("T", TaskTurn, ThreadTurn)


class Step(Generic[T]):
    """One turn's calls in the agent's state.

    Attributes:
        key: Tells it from the agent's other steps.
        first: The call whose task came first.
        saver: Where that task is to look for calls that finished before an interrupt, if any may.
        checkpoint: What to look up there.
    """

    def __init__(
        self, toolbox: Toolbox, request: ToolCallRequest, kind: type[T], key: object
    ) -> None:
        self.key = key
        messages = request.state["messages"]
        start = next(
            n for n in reversed(range(len(messages))) if isinstance(messages[n], AIMessage)
        )
        calls: list[ToolCall] = messages[start].tool_calls
        if all(call["id"] != request.tool_call["id"] for call in calls):
            calls = [request.tool_call]
        turn = kind(toolbox, calls_of(calls), request.runtime.context)
        self.turn: T = turn
        if holds_untrusted(history_of(messages[: start + 1]), toolbox.tools):
            turn.distrust()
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
        place = dict(zip(_PLACE, _place(request), strict=True))
        self.checkpoint: RunnableConfig = {"configurable": given | place}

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
        self._steps: dict[object, Step[Any]] = {}
        self._ended: deque[tuple[float, Step[Any]]] = deque()
        self._lock = threading.Lock()

    def join(self, request: ToolCallRequest, kind: type[T]) -> tuple[Step[T], TurnCall]:
        """The step that a task belongs to, with a turn of this `kind`, and its call there."""
        key = kind, _place(request)
        with self._lock:
            while self._ended and self._ended[0][0] < time.monotonic() - ARRIVAL_TIMEOUT:
                self._drop(self._ended.popleft()[1])
            step = self._steps.get(key)
            call = None if step is None else step.take(request.tool_call)
            if step is None or call is None:
                step = self._steps[key] = Step(self._toolbox, request, kind, key)
                call = step.first
                step.turn.on_end = partial(self._end, step)
        return step, call

    def forget(self, step: Step[Any]) -> None:
        """The step's run has stopped. If it is resumed, its tasks are to make a new one."""
        step.turn.halt()
        with self._lock:
            self._drop(step)

    def _end(self, step: Step[Any]) -> None:
        with self._lock:
            # After an error, a queued task may still start. It must learn that it is not to run.
            if step.expects_tasks:
                self._ended.append((time.monotonic(), step))
            else:
                self._drop(step)

    def _drop(self, step: Step[Any]) -> None:
        if self._steps.get(step.key) is step:
            del self._steps[step.key]


def _place(request: ToolCallRequest) -> tuple[str | None, str, str]:
    """The checkpoint that the call's step started from, as the values of `_PLACE`."""
    info = request.runtime.execution_info
    assert info is not None
    namespace = info.checkpoint_ns.rpartition("|")[0]
    return info.thread_id and str(info.thread_id), namespace, info.checkpoint_id
