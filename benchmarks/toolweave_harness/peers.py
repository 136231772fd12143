"""Other libraries' tool runners behind one interface, each entered at its narrowest point.

    for peer in installed():  # some of PEERS
        run = driver(peer, [read, edit], safe=True, writes=["edit"])
        texts = await run([Call("a", "read", '{"path": "a.txt"}')])

A driver takes a batch from JSON arguments to the peer's own result messages, and gives their text
in call order. It runs on asyncio, calls no model, and serves any number of batches, at once too.
Ids must differ within a batch. A tool that raises gets the peer's default treatment, so on
LangGraph and pydantic-ai the batch raises.

| Peer | Entry | With `safe` |
|---|---|---|
| langgraph | `ToolNode.ainvoke` | A `Send` per call, one at a time |
| pydantic-ai | The tool step of `Agent.iter` | Each of `writes` is `sequential`, a barrier |
| openai-agents | `Runner.run`, stopped after the tools | One call at a time |
"""

import inspect
import json
import operator
import os
from collections.abc import Awaitable, Callable, Collection, Iterable, Sequence
from contextvars import ContextVar
from importlib.util import find_spec
from typing import Annotated, Any, TypedDict

from toolweave import Call

__all__ = ["PEERS", "Driver", "driver", "installed"]

Driver = Callable[[Sequence[Call]], Awaitable[list[str]]]
Function = Callable[..., Any]

_MODULES = {"langgraph": "langgraph", "pydantic-ai": "pydantic_ai", "openai-agents": "agents"}
PEERS = tuple(_MODULES)
"""Each name is also that of the extra which installs it."""


def installed() -> list[str]:
    """The peers that can be driven here. None is imported."""
    from importlib.metadata import PackageNotFoundError, version

    found = []
    for peer in PEERS:
        try:
            # By distribution: many applications have a package of their own called `agents`.
            version("pydantic-ai-slim" if peer == "pydantic-ai" else peer)
        except PackageNotFoundError:
            continue
        found.append(peer)
    return found


def driver(
    peer: str, functions: Iterable[Function], *, safe: bool = False, writes: Collection[str] = ()
) -> Driver:
    """A runner of batches of calls to these typed functions, which go by their `__name__`.

    Args:
        safe: Keep conflicting calls in order, by the best means that the peer has.
        writes: The names of the functions that change something.
    """
    if peer not in PEERS:
        raise ValueError(f"there is no peer '{peer}'; use {', '.join(PEERS)}")
    if find_spec(_MODULES[peer]) is None:
        raise ModuleNotFoundError(f"{peer} is not installed: pip install 'toolweave[{peer}]'")
    if peer == "langgraph":
        return _langgraph(list(functions), safe)
    if peer == "pydantic-ai":
        return _pydantic_ai(list(functions), writes if safe else ())
    return _openai_agents(list(functions), safe)


def _text(call: Call) -> str:
    return call.arguments if isinstance(call.arguments, str) else json.dumps(call.arguments or {})


class _State(TypedDict):
    messages: Annotated[list[Any], operator.add]


def _langgraph(functions: list[Function], safe: bool) -> Driver:
    # A benchmark must neither time an upload nor fill the user's LangSmith project.
    os.environ["LANGSMITH_TRACING"] = os.environ["LANGSMITH_TRACING_V2"] = "false"
    from langchain_core.messages import AIMessage
    from langchain_core.tools import StructuredTool
    from langgraph.graph import START, StateGraph
    from langgraph.prebuilt import ToolNode
    from langgraph.runtime import Runtime
    from langgraph.types import Send

    def as_tool(fn: Function) -> StructuredTool:
        sync, coroutine = (None, fn) if inspect.iscoroutinefunction(fn) else (fn, None)
        return StructuredTool.from_function(sync, coroutine, description=fn.__doc__ or fn.__name__)

    node = ToolNode([as_tool(fn) for fn in functions])
    builder = StateGraph(_State)
    builder.add_node("tools", node)
    builder.add_conditional_edges(
        START, lambda state: [Send("tools", [call]) for call in state["messages"][0].tool_calls]
    )
    graph = builder.compile() if safe else None

    async def run(calls: Sequence[Call]) -> list[str]:
        parsed = [{"id": c.id, "name": c.name, "args": json.loads(_text(c))} for c in calls]
        state: _State = {"messages": [AIMessage("", tool_calls=parsed)]}
        if graph is None:
            messages = (await node.ainvoke(state, runtime=Runtime()))["messages"]
        else:
            messages = (await graph.ainvoke(state, {"max_concurrency": 1}))["messages"][1:]
        return [message.content for message in messages]

    return run


def _pydantic_ai(functions: list[Function], barriers: Collection[str]) -> Driver:
    os.environ["PYDANTIC_AI_NO_VERSION_CHECK"] = "1"
    from pydantic_ai import Agent, Tool
    from pydantic_ai.messages import ModelRequest, ModelResponse, ToolCallPart
    from pydantic_ai.models.test import TestModel

    tools = [Tool(fn, takes_ctx=False, sequential=fn.__name__ in barriers) for fn in functions]
    agent = Agent(TestModel(), tools=tools)
    prompt = ModelRequest.user_text_prompt("Go.")

    async def run(calls: Sequence[Call]) -> list[str]:
        response = ModelResponse([ToolCallPart(c.name, _text(c), c.id) for c in calls])
        async with agent.iter(message_history=[prompt, response]) as steps:
            node: Any = steps.next_node
            while not Agent.is_model_request_node(node):
                node = await steps.next(node)
        parts: dict[str, Any] = {getattr(p, "tool_call_id", ""): p for p in node.request.parts}
        return [
            part.model_response_str() if part.part_kind == "tool-return" else part.model_response()
            for part in (parts[call.id] for call in calls)
        ]

    return run


_SCRIPT: ContextVar[Sequence[Call]] = ContextVar("toolweave_scripted_calls")


def _openai_agents(functions: list[Function], safe: bool) -> Driver:
    from agents import Agent, Model, ModelResponse, RunConfig, Runner, Usage, function_tool
    from agents.run_config import ToolExecutionConfig
    from openai.types.responses import ResponseFunctionToolCall

    class Scripted(Model):
        async def get_response(self, *_: Any, **__: Any) -> ModelResponse:
            output: list[Any] = [
                ResponseFunctionToolCall.model_construct(
                    type="function_call", call_id=call.id, name=call.name, arguments=_text(call)
                )
                for call in _SCRIPT.get()
            ]
            return ModelResponse(output, Usage(), None)

        def stream_response(self, *_: Any, **__: Any) -> Any:
            raise TypeError("the scripted model does not stream")

    agent: Agent[None] = Agent(
        "bench",
        model=Scripted(),
        tools=[function_tool(fn, strict_mode=False) for fn in functions],
        tool_use_behavior="stop_on_first_tool",
    )
    execution = ToolExecutionConfig(max_function_tool_concurrency=1 if safe else None)
    config = RunConfig(tracing_disabled=True, tool_execution=execution)

    async def run(calls: Sequence[Call]) -> list[str]:
        _SCRIPT.set(calls)
        result = await Runner.run(agent, "Go.", run_config=config)
        items: list[Any] = [i.raw_item for i in result.new_items if i.type.endswith("output_item")]
        texts = {item["call_id"]: item["output"] for item in items}
        return [texts[call.id] for call in calls]

    return run
