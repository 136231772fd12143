"""The agent's other middleware, its structured output and its checkpoints, beside ours."""

import pytest
from langchain import agents
from langchain.agents.middleware import (
    AgentMiddleware,
    HumanInTheLoopMiddleware,
    dynamic_prompt,
    wrap_tool_call,
)
from langchain.agents.structured_output import ToolStrategy
from langchain_core.messages import ToolMessage
from langchain_core.tools import tool
from langchain_core.utils.function_calling import convert_to_openai_tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command, interrupt
from pydantic import BaseModel

from adapters.frameworks.test_langgraph import CONFIG, contents, echo
from support.frameworks import Chat
from toolweave import Orchestrator
from toolweave_adapters.langchain import ToolweaveMiddleware, create_agent

pytestmark = pytest.mark.timeout(20)

TILL = {"pay": {"writes": "till"}}
GO = {"messages": [("user", "Go.")]}


def with_middleware(model, tools, *, middleware=(), declare=None, **options):
    middleware = [ToolweaveMiddleware(declare=declare), *middleware]
    return agents.create_agent(model, tools, middleware=middleware, **options)


@pytest.fixture(params=[create_agent, with_middleware])
def make(request):
    return request.param


@wrap_tool_call
def guard(request, handler):
    if request.tool_call["args"].get("cents", 0) > 100:
        return ToolMessage("Too much.", tool_call_id=request.tool_call["id"], status="error")
    return handler(request)


@pytest.fixture
def log():
    return []


@pytest.fixture
def pay(log):
    @tool
    def pay(cents: int) -> str:
        """Pay."""
        log.append(cents)
        return str(cents)

    return pay


def test_the_model_is_taught_references(make, pay):
    model = Chat(calls=[])
    make(model, [pay], system_prompt="Be brief.").invoke(GO)
    tools, messages = model.seen
    assert messages[0].content == f"Be brief.\n\n{Orchestrator.instructions}"
    cents = convert_to_openai_tool(tools[0])["function"]["parameters"]["properties"]["cents"]
    assert cents == {"anyOf": [{"type": "integer"}, {"type": "string"}]}


def test_other_middleware_sees_resolved_arguments_and_can_refuse(make, pay, log):
    calls = [("echo", {"text": "500"}), ("pay", {"cents": "{{call:1}}"}), ("pay", {"cents": 1})]
    state = make(Chat(calls=calls), [echo, pay], middleware=[guard], declare=TILL).invoke(GO)
    assert contents(state)[1] == "Too much."
    assert log == []


@pytest.mark.parametrize("mode", ["batched", "per_call"])
def test_a_reviews_rule_and_edit_apply_to_resolved_arguments(invoke, pay, log, mode):
    rule = {"allowed_decisions": ["edit"], "when": lambda r: r.tool_call["args"]["cents"] > 100}
    review = HumanInTheLoopMiddleware({"pay": rule}, interrupt_mode=mode)
    calls = [("echo", {"text": "5"})]
    calls += [("pay", {"cents": "{{call:1}}"}), ("pay", {"cents": "{{call:1}}00"})]
    agent = create_agent(
        Chat(calls=calls), [echo, pay], middleware=[review], checkpointer=InMemorySaver()
    )
    (asked,) = invoke(agent, GO, CONFIG)["__interrupt__"]
    assert asked.value.get("action_requests", [asked.value])[0]["args"] == {"cents": 500}
    edit = {"type": "edit", "edited_action": {"name": "pay", "args": {"cents": 99}}}
    invoke(agent, Command(resume={"decisions": [edit]} if mode == "batched" else edit), CONFIG)
    assert log == [5, 99]


def test_an_agent_inside_a_graph_resumes_from_the_parents_checkpoints(make, invoke, pay, log):
    @tool
    def ask(about: str) -> str:
        """Ask."""
        return interrupt(about)

    calls = [("pay", {"cents": 1}), ("ask", {"about": "{{call:1}}"})]
    calls += [("pay", {"cents": "{{call:2}}"})]
    saver = InMemorySaver()

    def step(given):
        builder = StateGraph(MessagesState).add_edge(START, "agent")
        builder.add_node("agent", make(Chat(calls=calls), [pay, ask]))
        return invoke(builder.compile(checkpointer=saver), given, CONFIG)

    assert [one.value for one in step(GO)["__interrupt__"]] == ["1"]
    assert contents(step(Command(resume="2"))) == ["1", "2", "2"]
    assert log == [1, 2]


def test_replaying_a_checkpoint_runs_its_calls_again(make, invoke, pay, log):
    calls = [("pay", {"cents": 1}), ("pay", {"cents": 2})]
    agent = make(Chat(calls=calls), [pay], checkpointer=InMemorySaver())
    invoke(agent, GO, CONFIG)
    (before,) = (one for one in agent.get_state_history(CONFIG) if "tools" in one.next)
    invoke(agent, None, before.config)
    assert log == [1, 2, 1, 2]


def test_a_call_skipped_before_its_task_starts_is_answered(make, invoke, pay):
    calls = [("pay", {"cents": "x"}), *[("pay", {"cents": "{{call:1}}"})] * 3]
    state = invoke(make(Chat(calls=calls), [pay]), GO, {"max_concurrency": 1})
    assert ["skipped" in text for text in contents(state)] == [False, True, True, True]


def test_structured_output_beside_calls_holds_nothing_up(make, pay, log):
    class Receipt(BaseModel):
        total: int

    calls = [("Receipt", {"total": 1}), ("pay", {"cents": 1})]
    state = make(Chat(calls=calls), [pay], response_format=ToolStrategy(Receipt)).invoke(GO)
    assert (state["structured_response"], log) == (Receipt(total=1), [1])


def test_a_thread_id_needs_no_checkpointer(make, invoke, pay, log):
    invoke(make(Chat(calls=[("pay", {"cents": 1}), ("pay", {"cents": 2})]), [pay]), GO, CONFIG)
    assert log == [1, 2]


def test_a_replaced_prompt_does_not_lose_the_lesson(make, pay):
    model = Chat(calls=[])
    make(model, [pay], middleware=[dynamic_prompt(lambda request: "Be brief.")]).invoke(GO)
    tools, messages = model.seen
    assert (messages[0].content + tools[0].description).count(Orchestrator.instructions) == 1


def test_a_declaration_that_fits_no_tool_is_refused(make, pay):
    with pytest.raises(ValueError, match="pai"):
        make(Chat(calls=[]), [pay], declare={"pai": {"reads": []}})


def test_a_second_middleware_of_ours_is_refused(make, pay):
    with pytest.raises(ValueError, match="twice"):
        make(Chat(calls=[]), [pay], middleware=[ToolweaveMiddleware()])


def test_the_middleware_refuses_to_follow_one_that_wraps_calls(pay):
    with pytest.raises(ValueError, match=r"guard would see.*List ToolweaveMiddleware before"):
        agents.create_agent(Chat(calls=[]), [pay], middleware=[guard, ToolweaveMiddleware()])


def test_the_middleware_refuses_batched_review(pay):
    with pytest.raises(ValueError, match="per_call"):
        with_middleware(Chat(calls=[]), [pay], middleware=[HumanInTheLoopMiddleware({"pay": True})])


def test_the_middleware_refuses_to_run_hidden_in_another(pay, log):
    hidden = wrap_tool_call(lambda request, handler: ours.wrap_tool_call(request, handler))
    ours = ToolweaveMiddleware()
    agent = agents.create_agent(Chat(calls=[("pay", {"cents": 1})]), [pay], middleware=[hidden])
    with pytest.raises(ValueError, match="directly"):
        agent.invoke(GO)
    assert log == []


def test_agents_share_a_middleware_unless_their_tools_clash(pay, log):
    middleware = [ToolweaveMiddleware()]
    for cents in (1, 2):
        model = Chat(calls=[("pay", {"cents": cents})])
        agents.create_agent(model, [pay], middleware=middleware).invoke(GO)
    assert log == [1, 2]
    with pytest.raises(ValueError, match="two different tools are named 'pay'"):
        agents.create_agent(model, [echo.model_copy(update={"name": "pay"})], middleware=middleware)


def test_a_tool_added_later_never_runs_without_its_declaration(make, pay, log):
    late = pay.model_copy(update={"name": "pay_later"})

    class Adding(AgentMiddleware):
        def wrap_model_call(self, request, handler):
            return handler(request.override(tools=[*request.tools, late]))

        def wrap_tool_call(self, request, handler):
            return handler(request.override(tool=late))

    model, declare = Chat(calls=[("pay_later", {"cents": 1})]), {"pay*": {"scopes": "billing"}}
    (text,) = contents(make(model, [pay], middleware=[Adding()], declare=declare).invoke(GO))
    assert ("permission_denied" if make is create_agent else "Not run") in text
    assert log == []


def test_without_references_the_request_is_unchanged_and_review_may_be_batched(pay):
    seen = []
    for ours in ([], [ToolweaveMiddleware(references=False)]):
        model, review = Chat(calls=[]), HumanInTheLoopMiddleware({"pay": True})
        agents.create_agent(model, [pay], middleware=[*ours, review]).invoke(GO)
        seen.append((model.seen[0], [message.content for message in model.seen[1]]))
    assert seen[0] == seen[1]


@pytest.mark.parametrize("cap", [None, 1])
def test_a_run_that_failed_goes_on_without_repeating_a_call(make, invoke, log, cap):
    @tool
    def pay(cents: int) -> str:
        """Pay."""
        log.append(cents)
        if log == [1, 2]:
            raise ConnectionError
        return "paid"

    calls = [("pay", {"cents": n}) for n in (1, 2, 3, 4)]
    agent = make(Chat(calls=calls), [pay], checkpointer=InMemorySaver())
    config = CONFIG | {"max_concurrency": cap}
    with pytest.raises(ConnectionError):
        invoke(agent, GO, config)
    assert log == [1, 2]
    assert contents(invoke(agent, None, config)) == ["paid"] * 4
    assert log == [1, 2, 2, 3, 4]
