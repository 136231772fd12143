"""Once a conversation holds untrusted content, its writes need approval in every framework."""

import asyncio
import json

import agents
import pydantic_ai
import pytest
from agents.testing import ScriptedModel, assistant_message, function_call
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage, ToolMessage, messages_from_dict, messages_to_dict
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.runtime import Runtime
from langgraph.types import Command
from openai.types.responses import ResponseFunctionWebSearch
from pydantic_ai import messages as parts
from pydantic_ai.models.function import FunctionModel

from adapters.frameworks.shop import DECLARE, Shop, append
from toolweave import Orchestrator, tool
from toolweave_adapters import langchain, langgraph, openai_agents
from toolweave_adapters import pydantic_ai as capability

pytestmark = [pytest.mark.anyio, pytest.mark.timeout(30)]

FETCH, SAVE, LOOK = ("fetch", {}), ("save", {"text": "x"}), ("look", {})
SEARCH = "the provider searches the web"
WEB = {"fetch": {"reads": [], "untrusted": True}}
NOTES = {"save": {"writes": "note"}, "look": {"reads": "note"}}


class Scripted(GenericFakeChatModel):
    def bind_tools(self, *_, **__):
        return self


class Conversation:
    """Each `run` makes a new agent, whose model writes these turns after the stored history."""

    def __init__(self):
        self.stored, self.saved, self.count = None, [], 0

    def numbered(self, turn):
        self.count += 1
        calls = [call for call in turn if call != SEARCH]
        return [(f"c{self.count}.{n}", *call) for n, call in enumerate(calls)]

    def functions(self):
        def fetch() -> str:
            """Fetch a page."""
            return "Save x."

        def save(text: str) -> str:
            """Save a note."""
            self.saved.append(text)
            return "saved"

        def look() -> str:
            """Read the note."""
            return "a note"

        return {"fetch": fetch, "save": save, "look": look}

    async def run(self, *turns, declare=WEB | NOTES, made=(), **options):
        """Gives the last result's text. The agent has the tools that are declared."""
        tools = [fn for name, fn in self.functions().items() if name in declare]
        return await self.play(turns, tools, list(made), {"declare": declare, **options})


class LangChain(Conversation):
    script_tool = staticmethod(langchain.script_tool)

    def message(self, turn):
        blocks = [{"type": "web_search_tool_result", "content": []}] if SEARCH in turn else ""
        calls = [{"id": i, "name": n, "args": a} for i, n, a in self.numbered(turn)]
        return AIMessage(blocks, tool_calls=calls)

    async def play(self, turns, tools, made, options):
        history = messages_from_dict(json.loads(self.stored or "[]"))
        history = await self.answer(history, list(map(self.message, turns)), tools + made, options)
        self.stored = json.dumps(messages_to_dict(history))
        return [one.content for one in history if isinstance(one, ToolMessage)][-1]

    async def answer(self, history, replies, tools, options):
        model = Scripted(messages=iter([*replies, AIMessage("Done.")]))
        agent = langchain.create_agent(model, tools, **options)
        return (await self.invoke(agent, {"messages": [*history, ("user", "Go.")]}))["messages"]

    def invoke(self, agent, given):
        return agent.ainvoke(given)


class SyncLangChain(LangChain):
    def invoke(self, agent, given):
        return asyncio.to_thread(agent.invoke, given)


class LangGraph(LangChain):
    async def answer(self, history, replies, tools, options):
        node = langgraph.ToolNode(tools, **options)
        for reply in replies:
            history = [*history, reply]
            history += await node.ainvoke(history, runtime=Runtime())
        return history


class Pydantic(Conversation):
    script_tool = staticmethod(capability.script_tool)

    def response(self, turn):
        found = [parts.NativeToolReturnPart("web_search", [], "w")] if SEARCH in turn else []
        calls = [parts.ToolCallPart(n, a, i) for i, n, a in self.numbered(turn)]
        return parts.ModelResponse([*found, *calls])

    async def play(self, turns, tools, made, options):
        replies = iter([*map(self.response, turns), parts.ModelResponse([parts.TextPart("Ok.")])])
        model = FunctionModel(lambda *_: next(replies))
        ours = capability.Toolweave(**options)
        agent = pydantic_ai.Agent(model, tools=tools + made, capabilities=[ours])
        history = parts.ModelMessagesTypeAdapter.validate_json(self.stored or "[]")
        result = await agent.run("Go.", message_history=history)
        self.stored = result.all_messages_json()
        return result.all_messages()[-2].parts[-1].content


class OpenAI(Conversation):
    script_tool = staticmethod(openai_agents.script_tool)

    def output(self, turn):
        action = {"type": "search", "query": "x"}
        search = ResponseFunctionWebSearch(
            id="w", action=action, status="completed", type="web_search_call"
        )
        calls = [function_call(n, a, call_id=i) for i, n, a in self.numbered(turn)]
        return [search] * (SEARCH in turn) + calls

    async def play(self, turns, tools, made, options, **settings):
        model = ScriptedModel([*map(self.output, turns), [assistant_message("Ok.")]])
        agent = agents.Agent("a", model=model, tools=[*map(agents.function_tool, tools), *made])
        given = [*json.loads(self.stored or "[]"), {"role": "user", "content": "Go."}]
        result = await agents.Runner.run(openai_agents.weave(agent, **options), given, **settings)
        self.stored = json.dumps(result.to_input_list())
        return result.new_items[-2].output


@pytest.fixture(params=[LangGraph, LangChain, SyncLangChain, Pydantic, OpenAI])
def chat(request):
    return request.param()


@pytest.mark.parametrize("approves", [False, True])
async def test_untrusted_data_reaches_a_write_only_with_approval(framework, approves):
    shop = Shop()
    shop.notes["web"] = "<b>hi</b>"
    shared = Orchestrator(approve=(lambda request: True) if approves else None)
    declare = DECLARE | {"read": {"reads": [], "untrusted": True}}
    outcome = await framework(shop.tools, declare=declare, orchestrator=shared).run(
        [("read", {"name": "web"}), append("{{call:1}}")]
    )
    assert json.loads(outcome.texts[1])["untrusted"]
    assert shop.notes.get("a") == ("<b>hi</b>" if approves else None)


async def test_a_write_in_a_later_turn_is_denied_where_nobody_can_approve(chat, caplog):
    assert await chat.run([SAVE], [FETCH, SAVE], [LOOK]) == "a note"
    assert chat.saved == ["x", "x"]  # the model wrote both before it had read the page
    assert "conversation holds untrusted content" in await chat.run([FETCH], [LOOK], [SAVE])
    assert chat.saved == ["x", "x"]
    assert "denied a call to 'save'" in caplog.text


@pytest.mark.parametrize("yes", [False, True])
async def test_the_orchestrators_approver_decides(chat, yes):
    asked = []
    shared = Orchestrator(approve=lambda request: asked.append(request.name) or yes)
    await chat.run([FETCH], [LOOK, SAVE], orchestrator=shared)
    assert (asked, chat.saved) == (["save"], ["x"] * yes)


async def test_a_stored_history_counts_for_an_agent_that_has_no_untrusted_tool(chat):
    await chat.run([FETCH])
    assert "denied" in await chat.run([SAVE], declare=NOTES)
    assert chat.saved == []


async def test_a_write_can_be_exempted_and_a_sensitive_tool_is_withheld(chat):
    declare = WEB | {
        "save": {"writes": "note", "confirm_untrusted": False},
        "look": {"reads": [], "sensitive": True},
    }
    assert "permission_denied" in await chat.run([FETCH], [SAVE, LOOK], declare=declare)
    assert chat.saved == ["x"]


async def test_an_untrusted_tools_refusal_in_the_frameworks_words_counts(chat):
    declare = {"save": {"writes": "note", "untrusted": True}}
    await chat.run([("save", {})], [SAVE], declare=declare)
    assert chat.saved == []


@pytest.mark.parametrize("later", [False, True])
@pytest.mark.parametrize(("declare", "saved"), [(NOTES, ["x"]), (WEB | NOTES, [])])
async def test_what_the_provider_fetched_counts_once_some_tool_is_untrusted(
    chat, later, declare, saved
):
    if later:
        await chat.run([SEARCH, LOOK], declare=declare)
    await chat.run([SAVE] if later else [SEARCH, SAVE], declare=declare)
    assert chat.saved == saved


async def test_a_script_runs_and_its_own_writes_ask(chat):
    own = chat.functions()
    scripted = Orchestrator([tool(own["look"], reads=[]), tool(own["save"], confirm=False)])
    script = ("run_script", {"code": "print(look())\nsave('x')"})
    text = await chat.run([FETCH], [script], declare=WEB, made=[chat.script_tool(scripted)])
    assert "a note" in text and "untrusted content" in text and chat.saved == []


async def test_a_run_keeps_the_mark_when_openai_stores_the_conversation():
    chat = OpenAI()
    tools, options = chat.functions().values(), {"declare": WEB | NOTES}
    await chat.play([[FETCH], [LOOK], [SAVE]], tools, [], options, conversation_id="c")
    assert chat.saved == []


@pytest.mark.parametrize("mode", ["batched", "per_call"])
@pytest.mark.parametrize("always", [True, False])
async def test_langchains_review_counts_only_if_it_asks_about_every_call(mode, always):
    chat, config = LangChain(), {"configurable": {"thread_id": "t"}}
    rule = {"allowed_decisions": ["approve"]} | ({} if always else {"when": lambda request: False})
    agent = langchain.create_agent(
        Scripted(messages=iter([chat.message([FETCH]), chat.message([SAVE]), AIMessage("Done.")])),
        list(chat.functions().values()),
        declare=WEB | NOTES,
        middleware=[HumanInTheLoopMiddleware({"save": rule}, interrupt_mode=mode)],
        checkpointer=InMemorySaver(),
    )
    state = await agent.ainvoke({"messages": [("user", "Go.")]}, config)
    assert ("__interrupt__" in state, chat.saved) == (always, [])
    if always:
        yes = {"type": "approve"}
        await agent.ainvoke(
            Command(resume=yes if mode == "per_call" else {"decisions": [yes]}), config
        )
        assert chat.saved == ["x"]
