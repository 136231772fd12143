"""LangChain's `create_agent`, with a middleware that runs a turn's calls as a dependency graph."""

import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from copy import copy
from functools import partial
from typing import Any

from toolweave import Orchestrator

from ._declare import Declare
from ._extras import needs_extra
from ._hosted import PATIENCE, Fate, Seat, Toolbox

with needs_extra("langgraph"):
    from langchain import agents
    from langchain.agents.middleware import AgentMiddleware, HumanInTheLoopMiddleware, ModelRequest
    from langchain_core.messages import AIMessage, SystemMessage, ToolCall, ToolMessage
    from langchain_core.runnables import RunnableConfig
    from langchain_core.tools import BaseTool
    from langchain_core.tools import tool as as_tool
    from langgraph.prebuilt.tool_node import ToolCallRequest
    from langgraph.runtime import get_runtime

    from ._hosted.graphs import (
        Handler,
        definition,
        executor,
        message_in,
        output_of,
        recall,
        turn_of,
    )

__all__ = ["create_agent"]

Middleware = AgentMiddleware[Any, Any, Any]
Review = HumanInTheLoopMiddleware[Any, Any, Any]


def create_agent(
    model: Any,
    tools: Sequence[Any] | None = None,
    *,
    declare: Declare | None = None,
    orchestrator: Orchestrator | None = None,
    caller: Callable[[Any], Any] | None = None,
    middleware: Sequence[Middleware] = (),
    **options: Any,
) -> Any:
    """LangChain's `create_agent`, with ordering, references and limits. It takes the same options.

    The middleware is installed here rather than by hand because it has to come before all others,
    know which of them ask for approval, and read the agent's checkpoints.

    Args:
        declare: Options of `tool()` by tool name or pattern. Undeclared tools keep their order.
        orchestrator: One whose claims, limits, policy, journal and traces are to be shared.
        caller: Says who asks, given the agent's `context`, which is also `deps`.
    """
    toolbox = Toolbox(declare=declare, orchestrator=orchestrator, caller=caller)
    given = [one if isinstance(one, BaseTool | dict) else as_tool(one) for one in tools or ()]
    every = [*given, *(one for other in middleware for one in getattr(other, "tools", ()))]
    known = [one for one in every if isinstance(one, BaseTool)]
    toolbox.check(one.name for one in known)
    reviews = [one for one in middleware if isinstance(one, HumanInTheLoopMiddleware)]
    reviewed = {name for review in reviews for name in review.interrupt_on}
    ordering = ToolweaveOrdering(toolbox, reviews)
    others = [_of_literal_calls(toolbox, one) if _is_batched(one) else one for one in middleware]
    chain = [ordering, *others, ToolweaveTeaching(toolbox, known, reviewed)]
    ordering.agent = agents.create_agent(model, given, middleware=chain, **options)
    return ordering.agent


class ToolweaveTeaching(AgentMiddleware[Any, Any, Any]):
    """Shows the model how to write references. It comes last, to see the tools as they are sent."""

    def __init__(self, toolbox: Toolbox, tools: Sequence[BaseTool], reviewed: set[str]) -> None:
        self._toolbox, self._reviewed = toolbox, reviewed
        self._shown: dict[str, tuple[BaseTool, BaseTool]] = {}
        for tool in tools:
            self._show(tool)

    def _show(self, tool: BaseTool) -> BaseTool:
        known = self._shown.get(tool.name)
        if known is None or known[0] is not tool:
            reviewed = tool.name in self._reviewed
            function = definition(self._toolbox, tool, reviewed=reviewed)["function"]
            shown = {"description": function["description"], "args_schema": function["parameters"]}
            known = self._shown[tool.name] = tool, tool.model_copy(update=shown)
        return known[1]

    def _teach(self, request: ModelRequest[Any]) -> ModelRequest[Any]:
        if not request.tools:
            return request
        tools = [self._show(one) if isinstance(one, BaseTool) else one for one in request.tools]
        words = self._toolbox.orchestrator.instructions
        system = request.system_message or SystemMessage("")
        if isinstance(system.content, str):
            content: Any = f"{system.content}\n\n{words}".lstrip("\n")
        else:
            content = [*system.content, {"type": "text", "text": words}]
        system = system.model_copy(update={"content": content})
        return request.override(tools=tools, system_message=system)

    def wrap_model_call(self, request: ModelRequest[Any], handler: Callable[..., Any]) -> Any:
        return handler(self._teach(request))

    async def awrap_model_call(self, request: ModelRequest[Any], handler: Any) -> Any:
        return await handler(self._teach(request))


class ToolweaveOrdering(AgentMiddleware[Any, Any, Any]):
    """Each call is a task of its own in the agent's graph. Here the tasks of one step meet."""

    agent: Any

    def __init__(self, toolbox: Toolbox, reviews: Sequence[Review]) -> None:
        self._toolbox = toolbox
        self._reviews = reviews
        self._steps: dict[object, _Step] = {}
        self._ended: deque[tuple[float, object, _Step]] = deque()
        self._lock = threading.Lock()

    def wrap_tool_call(self, request: ToolCallRequest, handler: Handler) -> Any:
        step, seat = self._join(request)
        with step.lock:
            if step.checkpoint is not None:
                step.recall(self.agent.get_state(step.checkpoint))
        self._offer(seat, request, handler, sync=True)
        step.turn.start_sync()
        return output_of(seat, step.turn.answer_sync(seat))

    async def awrap_tool_call(self, request: ToolCallRequest, handler: Handler) -> Any:
        step, seat = self._join(request)
        self._offer(seat, request, handler, sync=False)
        if step.first is seat:
            try:
                if step.checkpoint is not None:
                    step.recall(await self.agent.aget_state(step.checkpoint))
            except BaseException:
                step.turn.cancel()
                raise
            finally:
                step.turn.start()
        return output_of(seat, await step.turn.answer(seat))

    def _join(self, request: ToolCallRequest) -> tuple["_Step", Seat]:
        info = request.runtime.execution_info
        assert info is not None
        key = info.thread_id, info.checkpoint_ns.rpartition("|")[0], info.checkpoint_id
        with self._lock:
            while self._ended and self._ended[0][0] < time.monotonic() - PATIENCE:
                self._drop(*self._ended.popleft()[1:])
            step = self._steps.get(key)
            seat = None if step is None else step.take(request.tool_call)
            if step is None or seat is None:
                step = self._steps[key] = _Step(self._toolbox, request)
                seat = step.first
                step.turn.ended.add_done_callback(partial(self._end, key, step))
        return step, seat

    def _end(self, key: object, step: "_Step", _: object) -> None:
        with self._lock:
            # A call can be answered, as skipped say, before LangGraph gets round to its task.
            if not step.turn.cancelled and any(seat.fate is None for seat in step.turn.seats):
                self._ended.append((time.monotonic(), key, step))
            else:
                self._drop(key, step)

    def _drop(self, key: object, step: "_Step") -> None:
        if self._steps.get(key) is step:
            del self._steps[key]

    def _offer(self, seat: Seat, request: ToolCallRequest, handler: Handler, *, sync: bool) -> None:
        reviews = [one for one in self._reviews if seat.call.name in one.interrupt_on]
        for review in filter(_is_batched, reviews if seat.referring else ()):
            handler = partial(_reviewed if sync else _areviewed, review, handler)
        seat.offer(executor(request, handler, sync=sync, answers=True))


class _Step:
    """One turn's calls in the agent's state.

    Attributes:
        checkpoint: Where to look for calls that finished before an interrupt, until that is done.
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
        self.checkpoint = _checkpoint(request) if any(self._free.values()) else None

    def take(self, call: ToolCall) -> Seat | None:
        free = self._free.get(call["id"] or "", [])
        # Some providers repeat ids.
        for seat in free:
            if (seat.call.name, seat.written) == (call["name"], call["args"]) or len(free) == 1:
                free.remove(seat)
                return seat
        return None

    def recall(self, snapshot: Any) -> None:
        self.checkpoint = None
        results = [task.result for task in snapshot.tasks if task.result]
        # If this very call has a result, the step is being replayed on purpose.
        if results and not message_in(results, self.first.call.id):
            for seat in self.turn.seats:
                if message := message_in(results, seat.call.id):
                    recall(seat, message)


def _checkpoint(request: ToolCallRequest) -> RunnableConfig | None:
    info = request.runtime.execution_info
    if info is None or info.thread_id is None:
        return None
    place = {
        "checkpoint_ns": info.checkpoint_ns.rpartition("|")[0],
        "checkpoint_id": info.checkpoint_id,
    }
    # The running config carries the checkpointer, which may be a parent graph's or a server's.
    return {"configurable": request.runtime.config["configurable"] | place}


def _is_batched(middleware: Any) -> bool:
    return isinstance(middleware, HumanInTheLoopMiddleware) and (
        middleware.interrupt_mode == "batched"
    )


def _of_literal_calls(toolbox: Toolbox, review: Any) -> Review:
    """A review before the turn that leaves out calls with references: `_review` asks for those."""

    def when(own: Callable[..., bool] | None, request: ToolCallRequest) -> bool:
        refers = toolbox.refers(request.tool_call["name"], request.tool_call["args"])
        return not refers and (own is None or own(request))

    early: Review = copy(review)
    early.interrupt_on = {
        name: {**rule, "when": partial(when, rule.get("when"))}  # type: ignore[typeddict-item]
        for name, rule in review.interrupt_on.items()
    }
    return early


def _review(review: Review, request: ToolCallRequest) -> ToolCallRequest | ToolMessage:
    """Put one resolved call to the application's review, in the form that it always takes."""
    asked = AIMessage("", tool_calls=[request.tool_call])
    state: Any = {**request.state, "messages": [*request.state["messages"], asked]}
    update = review.after_model(state, get_runtime()) or {}
    if refusal := message_in(update.pop("messages", None), request.tool_call["id"]):
        return refusal
    # The rest of the update is the reviewer's edit, which the review applies further in.
    return request.override(state={**request.state, **update})


def _reviewed(review: Review, handler: Handler, request: ToolCallRequest) -> Any:
    outcome = _review(review, request)
    return outcome if isinstance(outcome, ToolMessage) else handler(outcome)


async def _areviewed(review: Review, handler: Handler, request: ToolCallRequest) -> Any:
    outcome = _review(review, request)
    return outcome if isinstance(outcome, ToolMessage) else await handler(outcome)
