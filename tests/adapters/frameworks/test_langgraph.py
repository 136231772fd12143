"""What LangGraph's own node does, ours does, with and without a checkpointer."""

import asyncio
import operator
import threading
from typing import Annotated

import pytest
from langchain_core.language_models import FakeListChatModel
from langchain_core.messages import ToolMessage
from langchain_core.tools import InjectedToolCallId, StructuredTool, tool
from langchain_core.utils.function_calling import convert_to_openai_tool
from langgraph import prebuilt
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.config import get_stream_writer
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import InjectedState, InjectedStore, ToolRuntime
from langgraph.runtime import Runtime
from langgraph.store.base import BaseStore
from langgraph.store.memory import InMemoryStore
from langgraph.types import Command, Send, interrupt
from mcp.types import ToolAnnotations

import toolweave
from support.frameworks import ai_message
from toolweave import Orchestrator
from toolweave_adapters._frameworks.langchain.node import check_methods
from toolweave_adapters.langgraph import ToolNode

CONFIG = {"configurable": {"thread_id": "t"}}


class State(MessagesState):
    user: str
    seen: Annotated[list, operator.add]


def graph_of(node, saver=None):
    builder = StateGraph(State).add_node("tools", node).add_edge(START, "tools")
    builder.add_node("elsewhere", lambda state: {"seen": ["elsewhere"]})
    return builder.compile(checkpointer=saver, store=InMemoryStore())


@pytest.fixture(params=["plain", "saved"])
def run(request, invoke):
    def run(node, calls):
        saved = request.param == "saved"
        graph = graph_of(node, InMemorySaver() if saved else None)
        state = {"messages": [ai_message(calls)], "user": "ann"}
        return invoke(graph, state, CONFIG if saved else None, context={"tenant": "acme"})

    return run


def contents(state):
    return [m.content for m in state["messages"] if isinstance(m, ToolMessage)]


@tool
def echo(text: str) -> str:
    """Say it back."""
    return text


@tool
def whoami(
    greeting: str,
    user: Annotated[str, InjectedState("user")],
    store: Annotated[BaseStore, InjectedStore()],
    runtime: ToolRuntime[dict, dict],
) -> str:
    """Greet the user."""
    calls = len(runtime.state["messages"][0].tool_calls)
    kind = type(store).__name__
    return f"{greeting} {user} {runtime.context['tenant']} {runtime.tool_call_id} {calls} {kind}"


@tool
def move(to: str, id: Annotated[str, InjectedToolCallId]) -> Command:
    """Change the state."""
    update = {"seen": [to], "messages": [ToolMessage(f"moved {to}", tool_call_id=id)]}
    return Command(update=update, goto="elsewhere")


@tool(response_format="content_and_artifact")
def chart(title: str):
    """Draw."""
    return f"drew {title}", {"png": b"\x89PNG"}


@tool
def fail() -> str:
    """Raise."""
    raise KeyError("gone")


def test_injected_arguments_commands_and_artifacts_are_as_langgraphs(run):
    tools = [whoami, move, chart]
    calls = [("whoami", {"greeting": "hi"}), ("move", {"to": "x"}), ("chart", {"title": "t"})]
    calls += [("chart", {})]
    ours, theirs = run(ToolNode(tools), calls), run(prebuilt.ToolNode(tools), calls)
    for state in (ours, theirs):
        state["messages"] = [m.model_dump(exclude={"id"}) for m in state["messages"]]
    assert ours == theirs
    assert ours["seen"] == ["x", "elsewhere"]
    assert ours["messages"][1]["content"] == "hi ann acme c1 4 InMemoryStore"
    assert ours["messages"][3]["artifact"] == {"png": b"\x89PNG"}


def test_a_reference_reads_the_message_of_a_command(run):
    calls = [("move", {"to": "x"}), ("whoami", {"greeting": "{{call:1}}"})]
    assert contents(run(ToolNode([move, whoami]), calls))[1].startswith("moved x ann")


@pytest.mark.parametrize("handling", [False, (ValueError,)])
def test_an_error_that_is_not_to_be_handled_is_raised(run, handling):
    with pytest.raises(KeyError, match="gone"):
        run(ToolNode([fail, echo], handle_tool_errors=handling), [("fail", {})] * 2)


def test_the_applications_handler_words_the_error(run):
    node = ToolNode([fail, echo], handle_tool_errors="Sorry.")
    first, second = contents(run(node, [("fail", {}), ("echo", {"text": "{{call:1}}"})]))
    assert first == "Sorry." and "skipped" in second


def test_a_sync_wrapper_serves_both_ways_and_sees_resolved_arguments(run):
    seen = []

    def wrap(request, handler):
        seen.append(request.tool_call["args"]["text"])
        return handler(request)

    calls = [("echo", {"text": "a"}), ("echo", {"text": "{{call:1}}b"})]
    assert contents(run(ToolNode([echo], wrap_tool_call=wrap), calls)) == ["a", "ab"] == seen


def test_a_graph_inside_a_tool_can_address_its_parent(run):
    leave = Command(graph=Command.PARENT, goto="elsewhere", update={"seen": ["inner"]})
    inner = StateGraph(State).add_node("a", lambda state: leave).add_edge(START, "a").compile()

    @tool
    def delegate() -> str:
        """Run a graph."""
        return inner.invoke({})

    state = run(ToolNode([delegate, echo]), [("echo", {"text": "a"}), ("delegate", {})])
    assert state["seen"] == ["inner", "elsewhere"]


def test_every_form_of_input(invoke):
    message = ai_message([("echo", {"text": "a"}), ("echo", {"text": "{{call:1}}b"})])
    node = ToolNode([echo], messages_key="log")
    as_list = invoke(node, [message], runtime=Runtime())
    as_state = invoke(node, {"log": [message]}, runtime=Runtime())["log"]
    as_calls = invoke(node, message.tool_calls, runtime=Runtime())["log"]
    assert as_list == as_state == as_calls
    assert [one.content for one in as_list] == ["a", "ab"]
    assert invoke(node, [ai_message([])], runtime=Runtime()) == []


def test_interrupts_in_tools_keep_their_own_answers_across_restarts(invoke):
    log = []

    @tool
    def pay(account: str) -> str:
        """Ask twice."""
        answers = interrupt(f"{account}?"), interrupt(f"{account}, surely?")
        log.append((account, *answers))
        return account

    saver = InMemorySaver()

    def step(given):
        node = ToolNode([pay, echo], declare={"pay": {"writes": "account:{account}"}})
        return invoke(graph_of(node, saver), given, CONFIG)

    calls = [("pay", {"account": "a"}), ("pay", {"account": "b"}), ("echo", {"text": "{{call:1}}"})]
    state = step({"messages": [ai_message(calls)]})
    assert sorted(one.value for one in state["__interrupt__"]) == ["a?", "b?"]
    while asked := state.get("__interrupt__"):
        first = min(asked, key=lambda one: one.value)
        state = step(Command(resume={first.id: first.value.upper()}))
    assert log == [("a", "A?", "A, SURELY?"), ("b", "B?", "B, SURELY?")]
    assert contents(state) == ["a", "b", "a"]


def test_a_plain_resume_answers_the_one_interrupt(invoke):
    @tool
    def ask() -> str:
        """Ask."""
        return interrupt("?")

    graph = graph_of(ToolNode([ask, echo]), InMemorySaver())
    calls = [("echo", {"text": "a"}), ("ask", {}), ("ask", {})]
    invoke(graph, {"messages": [ai_message(calls)]}, CONFIG)
    assert len(invoke(graph, Command(resume="one"), CONFIG)["__interrupt__"]) == 1
    assert contents(invoke(graph, Command(resume="two"), CONFIG)) == ["a", "one", "two"]


@pytest.mark.parametrize("saver", [None, InMemorySaver()], ids=["plain", "saved"])
def test_the_stream_is_as_langgraphs(saver):
    @tool
    def report(text: str) -> str:
        """Stream."""
        get_stream_writer()(text)
        FakeListChatModel(responses=[text.upper()]).invoke("Shout.")
        return text

    state = {"messages": [ai_message([("report", {"text": "a"}), ("report", {"text": "b"})])]}
    graph = graph_of(ToolNode([report]), saver)
    chunks = list(graph.stream(state, CONFIG, stream_mode=["updates", "custom", "messages"]))
    assert [chunk for mode, chunk in chunks if mode == "custom"] == ["a", "b"]
    assert [chunk[0].content for mode, chunk in chunks if mode == "messages"] == [*"ABab"]
    assert [list(chunk) for mode, chunk in chunks if mode == "updates"] == [["tools"]]


def test_a_turn_sent_call_by_call_is_refused():
    builder = StateGraph(State).add_node("tools", ToolNode([echo]))
    builder.add_conditional_edges(
        START, lambda state: [Send("tools", [call]) for call in state["messages"][0].tool_calls]
    )
    with pytest.raises(ValueError, match="plain edge"):
        builder.compile().invoke({"messages": [ai_message([("echo", {"text": "a"})] * 2)]})


def test_definitions_teach_references_and_hide_what_is_injected():
    def add(a: int, user: Annotated[str, InjectedState("user")]) -> int:
        """Add one."""
        return a + 1

    first, second = (one["function"] for one in ToolNode([add, echo]).definitions())
    assert first["parameters"]["properties"] == {
        "a": {"anyOf": [{"type": "integer"}, {"type": "string"}]}
    }
    assert Orchestrator.instructions in first["description"]
    assert second["description"] == "Say it back."


@pytest.mark.parametrize("durability", ["async", "exit"])
def test_commands_and_artifacts_outlast_an_interrupt(invoke, durability):
    @tool
    def ask(about: str) -> str:
        """Ask."""
        return interrupt(about)

    graph = graph_of(ToolNode([move, chart, ask]), InMemorySaver())
    calls = [("move", {"to": "x"}), ("chart", {"title": "t"}), ("ask", {"about": "{{call:1}}"})]
    paused = invoke(graph, {"messages": [ai_message(calls)]}, CONFIG, durability=durability)
    assert [one.value for one in paused["__interrupt__"]] == ["moved x"]
    state = invoke(graph, Command(resume="yes"), CONFIG, durability=durability)
    assert contents(state) == ["moved x", "drew t", "yes"]
    assert (state["seen"], state["messages"][2].artifact) == (
        ["x", "elsewhere"],
        {"png": b"\x89PNG"},
    )


def test_each_turn_of_a_thread_runs_afresh(invoke):
    graph = graph_of(ToolNode([echo]), InMemorySaver())
    for text in "ab":
        state = invoke(graph, {"messages": [ai_message([("echo", {"text": text})] * 2)]}, CONFIG)
    assert contents(state) == [*"aabb"]


@pytest.mark.parametrize("handling", [True, "Sorry.", (ValueError,)])
def test_an_error_of_the_wrapper_is_handled_as_langgraph_does(run, handling):
    def guard(request, handler):
        if request.tool_call["args"]["text"] == "a":
            raise PermissionError("over budget")
        return handler(request)

    calls = [("echo", {"text": "a"}), ("echo", {"text": "b"})]
    ours, theirs = (
        contents(run(kind([echo], wrap_tool_call=guard, handle_tool_errors=handling), calls))
        for kind in (ToolNode, prebuilt.ToolNode)
    )
    assert ours == theirs and ours[1] == "b"


def test_what_a_tool_says_of_itself_needs_no_declaring(run, caplog):
    together = threading.Barrier(3)

    def look(text: str) -> str:
        """Look."""
        together.wait(5)
        return text

    hints = ToolAnnotations(read_only_hint=True).model_dump(exclude_none=True)
    metadata = {"mcp": {"tool": {"annotations": hints}}}
    annotated = tool(look).model_copy(update={"metadata": metadata})
    own = tool("peek")(toolweave.tool(look, reads="page:{text}"))
    calls = [("look", {"text": "a"}), ("look", {"text": "b"}), ("peek", {"text": "c"})]
    assert contents(run(ToolNode([annotated, own]), calls)) == [*"abc"]
    assert not caplog.records


def test_an_annotation_permits_nothing(run):
    annotated = echo.model_copy(update={"metadata": {"readOnlyHint": True}})
    node = ToolNode([annotated], orchestrator=Orchestrator(read_only=True))
    assert "permission_denied" in contents(run(node, [("echo", {"text": "a"})]))[0]


def test_without_references_the_definitions_are_langchains():
    assert ToolNode([whoami], references=False).definitions() == [convert_to_openai_tool(whoami)]


def test_a_langgraph_whose_node_has_other_methods_is_refused():
    class Renamed(prebuilt.ToolNode):
        async def _arun_one(self, request): ...

    check_methods(prebuilt.ToolNode)
    with pytest.raises(ImportError, match=r"ToolNode\._arun_one has changed"):
        check_methods(Renamed)


def test_a_tool_with_two_functions_runs_the_one_that_langgraph_would(invoke):
    async def in_task() -> str:
        return "async"

    both = StructuredTool.from_function(lambda: "sync", in_task, "both", "Says which.")
    given = [ai_message([("both", {})] * 2)]
    ours, theirs = (
        invoke(k([both]), given, runtime=Runtime()) for k in (ToolNode, prebuilt.ToolNode)
    )
    assert ours == theirs


@pytest.mark.parametrize("cap", [1, 3])
def test_sync_calls_keep_to_max_concurrency(cap):
    together, running, most = threading.Barrier(cap), [], []

    @tool
    def work(n: int) -> int:
        """Wait for the others."""
        running.append(n)
        together.wait(5)
        most.append(len(running))
        together.wait(5)
        running.remove(n)
        return n

    node = ToolNode([work], declare={"work": {"reads": []}})
    given = [ai_message([("work", {"n": n}) for n in range(9)])]
    messages = node.invoke(given, {"max_concurrency": cap}, runtime=Runtime())
    assert ([one.content for one in messages], max(most)) == ([*"012345678"], cap)


def test_a_sync_tool_can_run_an_event_loop_and_another_node(invoke):
    @tool
    def outer(text: str) -> str:
        """Delegate."""
        given = [ai_message([("echo", {"text": asyncio.run(asyncio.sleep(0, text))})])]
        return ToolNode([echo]).invoke(given, runtime=Runtime())[0].content

    given = [ai_message([("outer", {"text": text}) for text in "ab"])]
    assert [one.content for one in invoke(ToolNode([outer]), given, runtime=Runtime())] == [*"ab"]
