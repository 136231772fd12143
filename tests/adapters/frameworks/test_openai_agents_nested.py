"""Agents used as tools, handoffs and MCP servers in a woven agent."""

import asyncio
import sys

import pytest
from agents import (
    Agent,
    Runner,
    function_tool,
)
from agents.mcp import MCPServerStdio
from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call

from adapters.frameworks.openai_shop import CHAIN, agent_of, pay, price, run
from support.frameworks import numbered, openai_model, openai_texts
from toolweave_adapters.openai_agents import weave

pytestmark = [pytest.mark.anyio, pytest.mark.timeout(20)]


def stateless(calls):
    def respond(call):
        answered = any(item.get("type") == "function_call_output" for item in call.input)
        made = [function_call(n, a, call_id=i) for i, n, a in numbered(calls)]
        return [assistant_message("Ok.")] if answered else made

    return ScriptedModel([ModelStep.respond(respond)] * 10)


async def test_one_agent_serves_as_a_tool_twice_at_once():
    inner = agent_of([], price, pay)
    inner.model = stateless(CHAIN)
    model = openai_model(numbered([("clerk", {"input": "Pay."})] * 2))
    outer = Agent("boss", model=model, tools=[inner.as_tool("clerk", "Pays.")])
    assert (await run(weave(outer, declare={"clerk": {"reads": []}})))[1] == [500, 500]


async def test_nothing_overtakes_a_nested_agent_that_waits_for_approval():
    inner = agent_of([("pay", {"cents": 1})], function_tool(pay, needs_approval=True))
    calls = [("clerk", {"input": "Pay."}), ("pay", {"cents": 2})]
    outer = agent_of(calls, inner.as_tool("clerk", "Pays."), pay)
    paid = []
    paused = await Runner.run(outer, "Go.", context=paid)
    state = paused.to_state()
    state.approve(*paused.interruptions)
    assert paid == []
    assert openai_texts(await Runner.run(outer, state))[1] == "Ok."
    assert paid == [1]


async def test_nested_agents_that_were_approved_resume_side_by_side():
    together = asyncio.Barrier(2)

    async def meet() -> int:
        return await together.wait()

    asking = [function_tool(meet, needs_approval=True)]
    inner = [Agent(n, model=openai_model([(n, "meet", {})]), tools=asking) for n in "ab"]
    tools = [one.as_tool(one.name, "Meets.") for one in inner]
    outer = agent_of([(n, {"input": "Go."}) for n in "ab"], *tools, declare={"*": {"reads": []}})
    state = (await Runner.run(outer, "Go.")).to_state()
    for one in state.get_interruptions():
        state.approve(one)
    assert openai_texts(await Runner.run(outer, state)) == {1: "Ok.", 2: "Ok."}


async def test_a_handoff_among_calls_holds_nothing_up():
    other = Agent("desk", model=openai_model())
    calls = [("transfer_to_desk", {}), ("pay", {"cents": 1})]
    assert (await run(agent_of(calls, pay, handoffs=[other])))[1] == [1]


SERVER = """
import anyio
from mcp.server.mcpserver import MCPServer

server, notes = MCPServer("notes"), [""]

@server.tool()
async def append(text: str) -> str:
    before = notes[0]
    await anyio.sleep(0.05)
    notes[0] = before + text
    return notes[0]

@server.tool()
def erase() -> str:
    return "erased"

@server.tool()
def fail() -> str:
    raise OSError("full")

arrived = []

@server.tool(annotations={"readOnlyHint": True})
async def meet() -> str:
    arrived.append(1)
    while len(arrived) < 2:
        await anyio.sleep(0.01)
    return "met"

server.run()
"""


async def test_the_tools_of_an_mcp_server_are_ordered_too():
    command = {"command": sys.executable, "args": ["-c", SERVER]}
    approval = {"erase": "always"}
    async with MCPServerStdio(
        command, client_session_timeout_seconds=15, require_approval=approval
    ) as server:
        calls = [("append", {"text": text}) for text in ("x", "y", "{{call:1}}")]
        model = openai_model(numbered([*calls, ("erase", {})]))
        agent = Agent("shop", model=model, mcp_servers=[server])
        weave(agent, declare={"append": {"writes": "note"}, "fail": {"writes": "note"}})
        paused = await Runner.run(agent, "Go.")
        assert openai_texts(paused)[3] == [{"type": "input_text", "text": "xyx"}]
        state = paused.to_state()
        state.approve(*paused.interruptions)
        assert "erased" in str(openai_texts(await Runner.run(agent, state))[4])

        agent.model = openai_model(numbered([("fail", {}), calls[0]]))
        assert "skipped" in openai_texts(await Runner.run(agent, "Go."))[2]

        agent.model = openai_model(numbered([("meet", {})] * 2))  # undeclared, but annotated
        assert str(openai_texts(await Runner.run(agent, "Go."))).count("met") == 2
