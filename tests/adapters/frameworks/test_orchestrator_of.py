"""An agent's tools as an orchestrator."""

import agents
import langchain.agents
import pydantic_ai
import pytest
from langgraph import prebuilt
from langgraph.graph import START, MessagesState, StateGraph
from pydantic_ai.models.test import TestModel as Model
from typer.testing import CliRunner

from support.frameworks import Chat
from toolweave import Call, Orchestrator
from toolweave_adapters.frameworks import orchestrator_of
from toolweave_adapters.langchain import ToolweaveMiddleware, create_agent
from toolweave_adapters.langgraph import ToolNode
from toolweave_adapters.openai_agents import weave
from toolweave_adapters.pydantic_ai import Toolweave
from toolweave_harness.cli.main import app


def get_order(number: int) -> dict:
    """Look up an order."""
    return {"number": number}


def refund(number: int) -> str:
    """Refund an order."""
    raise ValueError("the till is closed")


TOOLS = [get_order, refund]
DECLARE = {"get_*": {"reads": "order:{number}"}, "refund": {"writes": "order:{number}"}}


def builder(**options):
    return StateGraph(MessagesState).add_node("t", ToolNode(TOOLS, **options)).add_edge(START, "t")


def with_middleware(**options):
    middleware = [ToolweaveMiddleware(**options)]
    return langchain.agents.create_agent(Chat(calls=[]), TOOLS, middleware=middleware)


def sdk_agent():
    return agents.Agent("shop", tools=[agents.function_tool(one) for one in TOOLS])


AGENTS = {
    "node": lambda **options: ToolNode(TOOLS, **options),
    "builder": builder,
    "graph": lambda **options: builder(**options).compile(),
    "middleware": with_middleware,
    "create_agent": lambda **options: create_agent(Chat(calls=[]), TOOLS, **options),
    "pydantic-ai": lambda **options: pydantic_ai.Agent(
        Model(), tools=TOOLS, capabilities=[Toolweave(**options)]
    ),
    "openai-agents": lambda **options: weave(sdk_agent(), **options),
}
PLAIN = {
    "node": lambda: prebuilt.ToolNode(TOOLS),
    "agent": lambda: langchain.agents.create_agent(Chat(calls=[]), TOOLS),
    "pydantic-ai": lambda: pydantic_ai.Agent(Model(), tools=TOOLS),
    "openai-agents": sdk_agent,
}


@pytest.mark.parametrize("kind", AGENTS)
def test_the_tools_have_their_declarations_and_run(kind):
    agent = AGENTS[kind](declare=DECLARE, orchestrator=Orchestrator(approve=lambda request: True))
    loaded = orchestrator_of(agent)
    read, write = loaded.tools.values()
    assert (read.description, read.read_only, write.read_only) == ("Look up an order.", True, False)
    assert write.options["writes"] == "order:{number}"
    calls = [Call("a", "get_order", {"number": 7}), Call("b", "refund", {"number": 7})]
    order, refunded = loaded.run_sync(calls)
    assert order.value == {"number": 7}
    assert "the till is closed" in refunded.error.message


@pytest.mark.parametrize("kind", PLAIN)
def test_an_agent_without_a_drop_in_has_undeclared_tools(kind):
    kept = with_middleware(declare=DECLARE)  # the same tools in another agent
    tools = orchestrator_of(PLAIN[kind]()).tools
    assert {name: one.declared for name, one in tools.items()} == dict.fromkeys(tools, False)
    assert list(tools) == list(orchestrator_of(kept).tools) == ["get_order", "refund"]


def test_a_wrapped_toolset_gives_its_own_names_and_the_deps():
    def whoami(ctx: pydantic_ai.RunContext[str]) -> str:
        return ctx.deps

    hidden = pydantic_ai.FunctionToolset([refund]).filtered(lambda ctx, tool: ctx.deps.is_admin)
    agent = pydantic_ai.Agent(
        Model(),
        toolsets=[pydantic_ai.FunctionToolset([whoami]).prefixed("my"), hidden],
        capabilities=[Toolweave(declare={"my_*": {"reads": []}})],
    )
    loaded = orchestrator_of(agent)
    assert list(loaded.tools) == ["my_whoami", "refund"]
    assert loaded.run_sync([Call("a", "my_whoami")], deps="ann")[0].value == "ann"


def test_a_tool_with_an_approval_rule_needs_approval():
    agent = agents.Agent("shop", tools=[agents.function_tool(get_order, needs_approval=True)])
    loaded = orchestrator_of(weave(agent, declare={"get_order": {"reads": []}}))
    assert loaded.run_sync([Call("a", "get_order", {"number": 7})]).pending


def test_anything_else_is_none():
    assert [orchestrator_of(one) for one in (TOOLS, StateGraph(MessagesState), Model())] == [
        None
    ] * 3


APP = """
from langgraph.graph import START, MessagesState, StateGraph
from toolweave import Orchestrator
from toolweave_adapters.langgraph import ToolNode

def delete_order(number: int) -> None:
    "Delete an order from the shop, for good."

shared = Orchestrator()
node = ToolNode([delete_order], declare={"*": {"reads": "order:{number}"}}, orchestrator=shared)
graph = StateGraph(MessagesState).add_node("t", node).add_edge(START, "t").compile()
"""


@pytest.mark.parametrize("name", ["", ":graph"])
def test_lint_loads_an_agent(tmp_path, monkeypatch, name):
    path = tmp_path / f"shop_agent_{len(name)}.py"
    path.write_text(APP)
    monkeypatch.syspath_prepend(tmp_path)
    ran = CliRunner().invoke(app, ["lint", f"{path}{name}"])
    assert ran.exit_code == 1 and "write-declared-as-read" in ran.output
