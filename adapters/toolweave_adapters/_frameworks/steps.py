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

from .graphs import message_in, recall, turn_of
from .seat import Fate, Seat
from .toolbox import Toolbox
from .turn import PATIENCE

_NO_TASK = str(UUID(int=0))
"""The author of what `Command(update=...)` writes from outside the graph."""


class Step:
    """One turn's calls in the agent's state.

    Attributes:
        saver: Where to look for calls that finished before an interrupt, until that is done.
    """

    def __init__(self, toolbox: Toolbox, request: ToolCallRequest) -> None:
        messages = request.state["messages"]
        start = max(n for n, message in enumerate(messages) if isinstance(message, AIMessage))
        calls: list[ToolCall] = messages[start].tool_calls
        if all(call["id"] != request.tool_call["id"] for call in calls):
            calls = [request.tool_call]
        self.turn = turn_of(toolbox, calls, request.runtime.context)
        self.lock = threading.Lock()
        answers = {m.tool_call_id: m for m in messages[start:] if isinstance(m, ToolMessage)}
        self._free: dict[str, list[Seat]] = {}
        for seat in self.turn.seats:
            answer = answers.get(seat.call.id)
            if answer is None or seat.call.id == request.tool_call["id"]:
                self._free.setdefault(seat.call.id, []).append(seat)
            elif answer.status == "error":  # refused by a person or a middleware, before any ran
                seat.settle(Fate.DENIED)
            else:
                recall(seat, answer)
        first = self.take(request.tool_call)
        assert first is not None
        self.first = first
        # The running config carries the checkpointer, which may be a parent graph's or a server's.
        given = request.runtime.config["configurable"]
        savers = (one for one in given.values() if isinstance(one, BaseCheckpointSaver))
        self.saver = next(savers, None) if any(self._free.values()) else None
        self.checkpoint: RunnableConfig = {"configurable": given | _place(request)}

    def take(self, call: ToolCall) -> Seat | None:
        free = self._free.get(call["id"] or "", [])
        # Some providers repeat ids.
        for seat in free:
            if (seat.call.name, seat.written) == (call["name"], call["args"]) or len(free) == 1:
                free.remove(seat)
                return seat
        return None

    def recall(self, saved: CheckpointTuple | None) -> None:
        self.saver = None
        writes = (saved and saved.pending_writes) or ()
        results = [value for task, key, value in writes if key == "messages" and task != _NO_TASK]
        # If this very call has a result, the step is being replayed on purpose.
        if results and not message_in(results, self.first.call.id):
            for seat in self.turn.seats:
                if message := message_in(results, seat.call.id):
                    recall(seat, message)


class Steps:
    def __init__(self, toolbox: Toolbox) -> None:
        self._toolbox = toolbox
        self._steps: dict[object, Step] = {}
        self._ended: deque[tuple[float, object, Step]] = deque()
        self._lock = threading.Lock()

    def join(self, request: ToolCallRequest) -> tuple[Step, Seat]:
        key = tuple(_place(request).values())
        with self._lock:
            while self._ended and self._ended[0][0] < time.monotonic() - PATIENCE:
                self._drop(*self._ended.popleft()[1:])
            step = self._steps.get(key)
            seat = None if step is None else step.take(request.tool_call)
            if step is None or seat is None:
                step = self._steps[key] = Step(self._toolbox, request)
                seat = step.first
                step.turn.ended.add_done_callback(partial(self._end, key, step))
        return step, seat

    def _end(self, key: object, step: Step, _: object) -> None:
        with self._lock:
            # A call can be answered, as skipped say, before LangGraph gets round to its task.
            if not step.turn.cancelled and any(seat.fate is None for seat in step.turn.seats):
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
