"""A `ToolNode` for LangGraph that runs a turn's calls as a dependency graph."""

import asyncio
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from contextlib import nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from toolweave import Orchestrator

from ._common.declare import Declare
from ._common.extras import needs_extra
from ._frameworks import Answer, Fate, HostedTurn, Seat, Toolbox

with needs_extra("langgraph"):
    from langchain_core.messages import AIMessage
    from langchain_core.runnables import RunnableConfig, ensure_config
    from langchain_core.tools import BaseTool
    from langgraph import prebuilt
    from langgraph.config import get_config
    from langgraph.errors import GraphInterrupt, ParentCommand
    from langgraph.func import entrypoint, task
    from langgraph.prebuilt.tool_node import ToolCallRequest
    from langgraph.runtime import get_runtime
    from langgraph.types import Command

    from ._frameworks.graphs import (
        Handler,
        definition,
        executor,
        message_in,
        output_of,
        recall,
        turn_of,
    )

__all__ = ["ToolNode"]

_OUTPUTS: ContextVar[dict[int, Any] | None] = ContextVar("toolweave_outputs", default=None)


@dataclass(slots=True)
class _Ready:
    """A call as LangGraph's node prepared it, with its way of running it."""

    request: ToolCallRequest
    handler: Handler


def _intercept(request: ToolCallRequest, handler: Handler) -> Any:
    """Runs nothing. One pass of LangGraph's node collects the calls, another merges commands."""
    outputs = _OUTPUTS.get()
    return _Ready(request, handler) if outputs is None else outputs[id(request.tool_call)]


async def _aintercept(request: ToolCallRequest, handler: Handler) -> Any:
    return _intercept(request, handler)


class ToolNode(prebuilt.ToolNode):
    """LangGraph's `ToolNode`, with ordering, references and limits. It takes the same options.

    A tool that raises is answered with an error, unless `handle_tool_errors` says otherwise.

    Args:
        declare: Options of `tool()` by tool name or pattern. Undeclared tools keep their order.
        orchestrator: One whose claims, limits, policy, journal and traces are to be shared.
        caller: Says who asks, given the graph's `context`, which is also `deps`.
    """

    def __init__(
        self,
        tools: Sequence[BaseTool | Callable[..., Any]],
        *,
        declare: Declare | None = None,
        orchestrator: Orchestrator | None = None,
        caller: Callable[[Any], Any] | None = None,
        wrap_tool_call: Callable[..., Any] | None = None,
        awrap_tool_call: Callable[..., Any] | None = None,
        messages_key: str = "messages",
        **options: Any,
    ) -> None:
        super().__init__(
            tools,
            wrap_tool_call=_intercept,
            awrap_tool_call=_aintercept,
            messages_key=messages_key,
            **options,
        )
        self._toolbox = Toolbox(declare=declare, orchestrator=orchestrator, caller=caller)
        self._toolbox.check(self.tools_by_name)
        self._wrappers = {True: wrap_tool_call, False: awrap_tool_call}
        self._key = messages_key
        self._answers = "handle_tool_errors" not in options
        self.definitions()

    def definitions(self) -> list[dict[str, Any]]:
        """The tools for `model.bind_tools`, admitting references and saying how to write one."""
        tools = enumerate(self.tools_by_name.values())
        return [definition(self._toolbox, tool, teach=not index) for index, tool in tools]

    def invoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        stock = super().invoke
        outputs: Any
        collected = stock(input, config, **kwargs)
        ready = self._ready(input, collected)
        turn = self._turn(ready)
        cap = ensure_config(config).get("max_concurrency")
        slots = threading.Semaphore(cap) if cap else None
        if _resumable(ready):

            def one(index: int) -> Any:
                alone = self._alone(input, ready[index])
                own = stock(alone, _task_config(ready[index], cap), **kwargs)
                self._offer(turn.seats[index], ready[index], self._ready(alone, own)[0], slots)
                return _task_output(turn.seats[index], turn.answer_sync(turn.seats[index]))

            def batch(_: int) -> list[Any]:
                futures = self._spawn(turn, one)
                wait([seat.arrived for seat in turn.seats])
                turn.start_sync()
                wait([*futures, turn.ended])
                return _results(futures)

            outputs = entrypoint()(batch).invoke(0, _batch_config(config, turn))
        else:
            for seat, call in zip(turn.seats, ready, strict=True):
                self._offer(seat, call, call, slots)
            turn.start_sync()
            outputs = _outputs(turn, [turn.answer_sync(seat) for seat in turn.seats])
        if not _has_commands(outputs):
            return self._shaped(collected, outputs)
        token = _OUTPUTS.set(_by_call(ready, outputs))
        try:
            return stock(input, config, **kwargs)
        finally:
            _OUTPUTS.reset(token)

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        if self._wrappers[True] and not self._wrappers[False]:
            return await asyncio.to_thread(self.invoke, input, config, **kwargs)
        stock = super().ainvoke
        outputs: Any
        collected = await stock(input, config, **kwargs)
        ready = self._ready(input, collected)
        turn = self._turn(ready)
        if _resumable(ready):
            cap = ensure_config(config).get("max_concurrency")

            async def one(index: int) -> Any:
                alone = self._alone(input, ready[index])
                own = await stock(alone, _task_config(ready[index], cap), **kwargs)
                self._offer(turn.seats[index], ready[index], self._ready(alone, own)[0], sync=False)
                return _task_output(turn.seats[index], await turn.answer(turn.seats[index]))

            async def batch(_: int) -> list[Any]:
                futures = self._spawn(turn, one)
                for seat in turn.seats:
                    await asyncio.wrap_future(seat.arrived)
                turn.start()
                await asyncio.wait(futures)
                return _results(futures)

            outputs = await entrypoint()(batch).ainvoke(0, _batch_config(config, turn))
        else:
            for seat, call in zip(turn.seats, ready, strict=True):
                self._offer(seat, call, call, sync=False)
            turn.start()
            outputs = _outputs(turn, [await turn.answer(seat) for seat in turn.seats])
        if not _has_commands(outputs):
            return self._shaped(collected, outputs)
        token = _OUTPUTS.set(_by_call(ready, outputs))
        try:
            return await stock(input, config, **kwargs)
        finally:
            _OUTPUTS.reset(token)

    def _ready(self, input: Any, collected: Any) -> list[_Ready]:
        ready: list[_Ready] = collected if isinstance(collected, list) else collected[self._key]
        if ready and _is_sent(input):
            state = ready[0].request.state
            messages = state.get(self._key) if isinstance(state, dict) else state
            for message in reversed(messages if isinstance(messages, list) else []):
                if isinstance(message, AIMessage):
                    ids = {call["id"] for call in message.tool_calls}
                    if len(ids) > len(ready) and ready[0].request.tool_call["id"] in ids:
                        raise ValueError(
                            "toolweave's ToolNode orders the calls of a whole turn, but was sent a "
                            "part of one. Route to it with a plain edge instead of a Send for each "
                            'call; create_react_agent does so with version="v1".'
                        )
                    break
        return ready

    def _turn(self, ready: list[_Ready]) -> HostedTurn:
        deps = ready[0].request.runtime.context if ready else None
        return turn_of(self._toolbox, [call.request.tool_call for call in ready], deps)

    def _offer(
        self,
        seat: Seat,
        call: _Ready,
        runner: _Ready,
        slots: threading.Semaphore | None = None,
        *,
        sync: bool = True,
    ) -> None:
        """`runner` is the same call, prepared under the config that it is to run with."""
        handler, request = runner.handler, call.request
        if runner is not call:
            runtime = replace(request.runtime, config=runner.request.runtime.config)
            request = replace(request, runtime=runtime)
        if wrapper := self._wrappers[sync]:
            handler = partial(_wrapped, wrapper, handler)
        if sync:
            handler = partial(_within, slots, handler)
        seat.offer(executor(request, handler, sync=sync, answers=self._answers))

    def _alone(self, input: Any, call: _Ready) -> Any:
        """An input of the same kind with just this call. The kind decides what a tool may give."""
        messages = [AIMessage("", tool_calls=[call.request.tool_call])]
        return (
            messages if isinstance(input, list) and not _is_sent(input) else {self._key: messages}
        )

    def _spawn(self, turn: HostedTurn, one: Callable[[int], Any]) -> list[Any]:
        """A LangGraph task for each call.

        A node is run again from its start after an interrupt. A finished task is not, in this
        process or another, and each task has its own answers to its own interrupts.
        """
        run: Any = task(one, name=self.name)  # type: ignore[call-overload]
        futures = [run(index) for index in range(len(turn.seats))]
        for seat, future in zip(turn.seats, futures, strict=True):
            future.add_done_callback(partial(_task_ended, seat))
        return futures

    def _shaped(self, collected: Any, outputs: list[Any]) -> Any:
        return outputs if isinstance(collected, list) else {self._key: outputs}


def _is_sent(input: Any) -> bool:
    last = input[-1] if isinstance(input, list) else input
    return isinstance(last, dict) and ("tool_call" in last or last.get("type") == "tool_call")


def _resumable(ready: list[_Ready]) -> bool:
    info = ready[0].request.runtime.execution_info if len(ready) > 1 else None
    return info is not None and info.thread_id is not None


def _batch_config(config: RunnableConfig | None, turn: HostedTurn) -> RunnableConfig:
    # A task that waits for its turn holds one of LangGraph's slots, so each needs its own.
    return {**ensure_config(config), "max_concurrency": len(turn.seats) + 2}


def _task_config(call: _Ready, cap: int | None) -> RunnableConfig:
    """The task's config, except that what the tool streams comes from the node."""
    config, node = get_config(), call.request.runtime
    own = get_runtime()
    streaming = own.override(stream_writer=node.stream_writer)
    return {
        **config,
        "configurable": {
            k: streaming if v is own else v for k, v in config["configurable"].items()
        },
        "metadata": node.config["metadata"],
        "max_concurrency": cap,
    }


def _task_ended(seat: Seat, future: Any) -> None:
    """A task that ends without offering its call is one whose output was in the checkpoint."""
    if future.cancelled() or future.exception() is not None:
        seat.settle(Fate.FAILED)
    elif seat.fate is None:
        recall(seat, message_in(future.result(), seat.call.id))


def _task_output(seat: Seat, answer: Answer) -> Any:
    try:
        return output_of(seat, answer)
    except ParentCommand as bubbling:
        # A graph run by the tool addresses its parent, which is the graph that this node is in.
        return replace(bubbling.args[0], graph=None)


def _results(futures: list[Any]) -> list[Any]:
    # Each task has reported its own interrupt already.
    errors = [future.exception() for future in futures]
    _raise_any([GraphInterrupt(()) if isinstance(e, GraphInterrupt) else e for e in errors])
    return [future.result() for future in futures]


def _outputs(turn: HostedTurn, answers: list[Answer]) -> list[Any]:
    _raise_any([answer.reply and answer.reply.raised for answer in answers])
    return [output_of(seat, answer) for seat, answer in zip(turn.seats, answers, strict=True)]


def _raise_any(errors: list[Any]) -> None:
    interrupts = [error for error in errors if isinstance(error, GraphInterrupt)]
    for error in errors:
        if error is not None and error not in interrupts:
            raise error
    if interrupts:
        raise GraphInterrupt([one for error in interrupts for one in error.args[0]])


def _has_commands(outputs: list[Any]) -> bool:
    return any(isinstance(output, Command | list) for output in outputs)


def _by_call(ready: list[_Ready], outputs: list[Any]) -> dict[int, Any]:
    return {id(call.request.tool_call): one for call, one in zip(ready, outputs, strict=True)}


def _wrapped(wrapper: Callable[..., Any], handler: Handler, request: ToolCallRequest) -> Any:
    return wrapper(request, handler)


def _within(slots: threading.Semaphore | None, handler: Handler, request: ToolCallRequest) -> Any:
    with slots or nullcontext():
        return handler(request)
