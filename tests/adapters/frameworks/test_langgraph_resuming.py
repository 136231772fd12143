"""The node's record over an interrupt. These fail if LangGraph changes its scratchpad."""

import pytest
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.func import task
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command, interrupt
from pydantic import ValidationError

from adapters.frameworks.test_langgraph import CONFIG, contents, echo, graph_of
from support.frameworks import ai_message
from toolweave_adapters.langgraph import ToolNode

APART = {"*": {"reads": []}}


@tool
def ask(about: str) -> str:
    """Ask."""
    return interrupt(about)


def start(*calls):
    return {"messages": [ai_message(calls)]}


def answers(state):
    return Command(resume={one.id: one.value.upper() for one in state["__interrupt__"]})


def test_graphs_inside_tools_resume_where_they_stopped(invoke):
    log = []
    builder = StateGraph(dict).add_edge(START, "first").add_edge("first", "second")
    builder.add_node("first", lambda state: log.append(state["name"]) or state)
    builder.add_node("second", lambda state: {"name": interrupt(state["name"])})
    inner = builder.compile()

    @tool
    def delegate(name: str) -> str:
        """Run a graph."""
        return inner.invoke({"name": name})["name"]

    graph = graph_of(ToolNode([delegate], declare=APART), InMemorySaver())
    state = invoke(graph, start(*[("delegate", {"name": name}) for name in "abc"]), CONFIG)
    while asked := state.get("__interrupt__"):
        state = invoke(graph, answers({"__interrupt__": asked[:1]}), CONFIG)
    assert (contents(state), sorted(log)) == ([*"ABC"], [*"abc"])


def test_a_task_in_a_tool_never_gets_another_calls_value(invoke):
    ran = []

    @task
    def shout(text):
        ran.append(text)
        return text.upper()

    def work(text: str) -> str:
        value = shout(text).result()
        return value if text == "a" else value + interrupt("?")

    async def awork(text: str) -> str:
        value = await shout(text)
        return value if text == "a" else value + interrupt("?")

    both = tool(work, description="Work.").model_copy(update={"coroutine": awork})
    graph = graph_of(ToolNode([both]), InMemorySaver())
    invoke(graph, start(("work", {"text": "a"}), ("work", {"text": "b"})), CONFIG)
    assert contents(invoke(graph, Command(resume="!"), CONFIG)) == ["A", "B!"]
    assert ran == ["a", "b"]


@pytest.mark.parametrize("second", [("ask", {"about": "tool"}), ("echo", {"text": "TOOL"})])
def test_the_node_can_run_between_the_applications_own_interrupts(second):
    node, heard = ToolNode([ask, echo]), []

    def around(state):
        before = interrupt("before")
        update = node.invoke(state)
        heard.extend([before, interrupt("after")])
        return update

    graph = StateGraph(MessagesState).add_node(around).add_edge(START, "around")
    graph = graph.compile(checkpointer=InMemorySaver())
    state = graph.invoke(start(("echo", {"text": "a"}), second), CONFIG)
    while "__interrupt__" in state:
        state = graph.invoke(answers(state), CONFIG)
    assert (heard, contents(state)) == (["BEFORE", "AFTER"], ["a", "TOOL"])


def test_a_run_that_failed_goes_on_without_repeating_a_call(invoke):
    log = []

    @tool
    def pay(cents: int) -> str:
        """Pay."""
        log.append(cents)
        if log == [1, 2]:
            raise ConnectionError
        return "paid"

    graph = graph_of(ToolNode([pay]), InMemorySaver())
    with pytest.raises(ConnectionError):
        invoke(graph, start(*[("pay", {"cents": n}) for n in (1, 2, 3)]), CONFIG)
    assert contents(invoke(graph, None, CONFIG)) == ["paid"] * 3
    assert log == [1, 2, 2, 3]


@pytest.mark.parametrize("by_id", [False, True])
def test_an_invalid_answer_can_be_given_again(invoke, by_id):
    @tool
    def count() -> int:
        """Ask for a number."""
        return interrupt("How many?", response_schema=int)

    graph = graph_of(ToolNode([count, echo]), InMemorySaver())
    (asked,) = invoke(graph, start(("echo", {"text": "a"}), ("count", {})), CONFIG)["__interrupt__"]
    with pytest.raises(ValidationError):
        invoke(graph, Command(resume={asked.id: "many"} if by_id else "many"), CONFIG)
    state = invoke(graph, Command(resume={asked.id: 3} if by_id else 3), CONFIG)
    assert contents(state) == ["a", "3"]


def test_an_answer_is_not_taken_by_a_call_that_has_not_asked(invoke):
    graph = graph_of(ToolNode([ask]), InMemorySaver())
    invoke(graph, start(*[("ask", {"about": one}) for one in "abc"]), CONFIG)
    state = invoke(graph, Command(resume="yes"), CONFIG)
    state = invoke(graph, answers(state), CONFIG)
    assert [one.value for one in state["__interrupt__"]] == ["c"]
    assert contents(invoke(graph, Command(resume="no"), CONFIG)) == ["yes", "B", "no"]
