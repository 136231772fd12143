"""Each real framework behind one interface, with a model that writes one turn of calls."""

import asyncio
import functools
import inspect
import json
from dataclasses import dataclass, field

import agents
import langchain.agents
import pydantic_ai
from agents.run_config import ToolExecutionConfig
from agents.testing import ScriptedModel, assistant_message, function_call
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.tools import StructuredTool
from langgraph import prebuilt
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command, interrupt
from pydantic_ai.messages import (
    ModelMessagesTypeAdapter,
    ModelResponse,
    TextPart,
    ToolCallPart,
    ToolReturnPart,
)
from pydantic_ai.models.function import FunctionModel

from toolweave_adapters.langchain import ToolweaveMiddleware, create_agent
from toolweave_adapters.langgraph import ToolNode
from toolweave_adapters.openai_agents import weave
from toolweave_adapters.pydantic_ai import Toolweave


@dataclass
class Outcome:
    """`texts` and `asked` are by position."""

    texts: dict
    asked: dict = field(default_factory=dict)


def numbered(calls):
    return [(f"c{n}", name, arguments) for n, (name, arguments) in enumerate(calls, 1)]


def ai_message(calls):
    return AIMessage(
        "", tool_calls=[{"id": i, "name": n, "args": a} for i, n, a in numbered(calls)]
    )


class Chat(BaseChatModel):
    calls: list
    seen: list = []  # noqa: RUF012 (pydantic copies it)

    @property
    def _llm_type(self):
        return "scripted"

    def bind_tools(self, tools, **_):
        self.seen.append(tools)
        return self

    def _generate(self, messages, *_, **__):
        self.seen.append(messages)
        done = any(isinstance(message, AIMessage) for message in messages)
        message = AIMessage("Done.") if done else ai_message(self.calls)
        return ChatResult(generations=[ChatGeneration(message=message)])


class Application:
    """`resume` builds the application afresh from stored state, as another process would.

    Args:
        ask: The names of the tools that the framework's own means put to a person.
        made: Further tools, already in the framework's own form.
        cap: The framework's own limit on concurrent calls.
    """

    def __init__(self, functions, *, woven=True, ask=(), cap=None, deps=None, made=(), **options):
        self.functions, self.woven, self.ask, self.cap = functions, woven, ask, cap
        self.deps, self.made, self.options = deps, list(made), options


class Graph(Application):
    sync = False
    saved = False

    def tools(self):
        return self.made + [
            StructuredTool.from_function(
                *((None, fn) if inspect.iscoroutinefunction(fn) else (fn,)), description="A tool."
            )
            for fn in self.functions
        ]

    async def run(self, calls):
        self.calls = calls
        self.saver = InMemorySaver() if self.saved or self.ask else None
        return await self.invoke(self.opening())

    async def invoke(self, given):
        config = {"configurable": {"thread_id": "t"}} if self.saver else {}
        config |= {"max_concurrency": self.cap} if self.cap else {}
        graph = self.build()
        if self.sync:
            state = await asyncio.to_thread(graph.invoke, given, config, context=self.deps)
        else:
            state = await graph.ainvoke(given, config, context=self.deps)
        self.interrupts = state.get("__interrupt__", [])
        messages = [m for m in state["messages"] if isinstance(m, ToolMessage)]
        texts = {int(m.tool_call_id[1:]): m.content for m in messages}
        assert len(texts) == len(messages)
        return Outcome(texts, self.asked())


class Node(Graph):
    def opening(self):
        return {"messages": [ai_message(self.calls)]}

    def refusal(self, request):
        call = request.tool_call
        if call["name"] in self.ask and not interrupt(call)["yes"]:
            return ToolMessage("Refused.", tool_call_id=call["id"], status="error")
        return None

    def wrap(self, request, handler):
        return self.refusal(request) or handler(request)

    async def awrap(self, request, handler):
        return self.refusal(request) or await handler(request)

    def build(self):
        hooks = {"wrap_tool_call": self.wrap, "awrap_tool_call": self.awrap} if self.ask else {}
        node = (ToolNode if self.woven else prebuilt.ToolNode)(
            self.tools(), **hooks, **self.options
        )
        builder = StateGraph(MessagesState).add_node("tools", node).add_edge(START, "tools")
        return builder.compile(checkpointer=self.saver)

    def asked(self):
        return {int(one.value["id"][1:]): one.value["args"] for one in self.interrupts}

    async def resume(self, decisions):
        answers = {i.id: {"yes": decisions[int(i.value["id"][1:])]} for i in self.interrupts}
        return await self.invoke(Command(resume=answers))


class Agent(Graph):
    mode = "per_call"

    def opening(self):
        return {"messages": [("user", "Go.")]}

    def build(self):
        rule = {
            "allowed_decisions": ["approve", "reject", "edit"],
            "description": lambda call, *_: call["id"],
        }
        review = HumanInTheLoopMiddleware(dict.fromkeys(self.ask, rule), interrupt_mode=self.mode)
        middleware = [review] if self.ask else []
        if self.woven and self.mode == "batched":
            make = functools.partial(create_agent, **self.options)
        else:
            make = langchain.agents.create_agent
            middleware[:0] = [ToolweaveMiddleware(**self.options)] if self.woven else []
        model = Chat(calls=self.calls)
        return make(model, self.tools(), middleware=middleware, checkpointer=self.saver)

    def requests(self, one):
        return one.value.get("action_requests", [one.value])

    def asked(self):
        requests = [request for one in self.interrupts for request in self.requests(one)]
        return {int(request["description"][1:]): request["args"] for request in requests}

    async def resume(self, decisions):
        answers = {}
        for one in self.interrupts:
            made = [
                {"type": "approve" if decisions[int(request["description"][1:])] else "reject"}
                for request in self.requests(one)
            ]
            answers[one.id] = made[0] if self.mode == "per_call" else {"decisions": made}
        return await self.invoke(Command(resume=answers))


def pydantic_model(calls, seen=None):
    def respond(messages, info):
        if seen is not None:
            seen.append(info)
        if any(isinstance(message, ModelResponse) for message in messages):
            return ModelResponse([TextPart("Done.")])
        return ModelResponse([ToolCallPart(n, json.dumps(a), i) for i, n, a in numbered(calls)])

    return FunctionModel(respond)


def pydantic_texts(result):
    parts = [p for m in result.all_messages() for p in m.parts if isinstance(p, ToolReturnPart)]
    return {int(part.tool_call_id[1:]): part.model_response_str() for part in parts}


class Pydantic(Application):
    async def run(self, calls):
        self.calls = calls
        return await self.invoke("Go.")

    async def invoke(self, *prompt, **options):
        agent = pydantic_ai.Agent(
            pydantic_model(self.calls),
            tools=self.made
            + [
                pydantic_ai.Tool(fn, requires_approval=fn.__name__ in self.ask)
                for fn in self.functions
            ],
            output_type=[str, pydantic_ai.DeferredToolRequests],
            capabilities=[Toolweave(**self.options)] if self.woven else [],
            max_tool_concurrency=self.cap,
        )
        result = await agent.run(*prompt, deps=self.deps, **options)
        self.stored = result.all_messages_json()
        requests = getattr(result.output, "approvals", [])
        asked = {int(call.tool_call_id[1:]): call.args_as_dict() for call in requests}
        return Outcome(pydantic_texts(result), asked)

    async def resume(self, decisions):
        approvals = {f"c{position}": yes for position, yes in decisions.items()}
        return await self.invoke(
            message_history=ModelMessagesTypeAdapter.validate_json(self.stored),
            deferred_tool_results=pydantic_ai.DeferredToolResults(approvals=approvals),
        )


def openai_model(calls=()):
    made = [function_call(name, arguments, call_id=id) for id, name, arguments in calls]
    return ScriptedModel([made] * bool(made) + [[assistant_message("Ok.")]])


def openai_texts(result):
    items = [item.raw_item for item in result.new_items if item.type == "tool_call_output_item"]
    return {int(item["call_id"][1:]): item["output"] for item in items}


class OpenAI(Application):
    def build(self, model):
        tools = self.made + [
            agents.function_tool(fn, needs_approval=fn.__name__ in self.ask)
            for fn in self.functions
        ]
        agent = agents.Agent("shop", model=model, tools=tools)
        return weave(agent, **self.options) if self.woven else agent

    async def run(self, calls):
        return await self.invoke(
            self.build(openai_model(numbered(calls))), "Go.", context=self.deps
        )

    async def invoke(self, agent, given, **options):
        execution = ToolExecutionConfig(max_function_tool_concurrency=self.cap)
        config = agents.RunConfig(
            tool_execution=execution, tool_not_found_behavior="return_error_to_model"
        )
        result = await agents.Runner.run(agent, given, run_config=config, **options)
        self.stored = result.to_state().to_string() if result.interruptions else None
        asked = {int(one.call_id[1:]): json.loads(one.arguments) for one in result.interruptions}
        return Outcome(openai_texts(result), asked)

    async def resume(self, decisions):
        agent = self.build(openai_model())
        state = await agents.RunState.from_string(agent, self.stored)
        for one in state.get_interruptions():
            (state.approve if decisions[int(one.call_id[1:])] else state.reject)(one)
        return await self.invoke(agent, state)


def variant(base, **traits):
    return type(base.__name__, (base,), traits)


FRAMEWORKS = {
    "node": Node,
    "node-sync": variant(Node, sync=True),
    "node-saved": variant(Node, saved=True),
    "node-saved-sync": variant(Node, sync=True, saved=True),
    "agent": Agent,
    "agent-sync": variant(Agent, sync=True),
    "agent-saved": variant(Agent, saved=True, mode="batched"),
    "agent-saved-sync": variant(Agent, sync=True, saved=True, mode="batched"),
    "pydantic-ai": Pydantic,
    "openai-agents": OpenAI,
}
