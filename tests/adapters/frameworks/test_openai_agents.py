"""The SDK's guardrails, timeouts, approval rules and nested agents, beside the wrapper."""

import asyncio
import gc
import json
import sys
import weakref

import pytest
from agents import (
    Agent,
    AgentHooks,
    RunConfig,
    RunContextWrapper,
    Runner,
    ToolGuardrailFunctionOutput,
    ToolInputGuardrailTripwireTriggered,
    UserError,
    function_tool,
    tool_input_guardrail,
    tool_output_guardrail,
)
from agents.mcp import MCPServerStdio
from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call
from pydantic import BaseModel
from typing_extensions import TypedDict

from support.frameworks import numbered, openai_model, openai_texts
from toolweave import Orchestrator
from toolweave_adapters.openai_agents import weave

pytestmark = [pytest.mark.anyio, pytest.mark.timeout(20)]

CHAIN = [("price", {}), ("pay", {"cents": "{{call:1.cents}}"})]


class Price(TypedDict):
    cents: int


def price() -> Price:
    return {"cents": 500}


def pay(context: RunContextWrapper[list], cents: int) -> str:
    context.context.append(cents)
    return "paid"


def agent_of(calls, *tools, declare=None, orchestrator=None, **options):
    tools = [function_tool(one) if callable(one) else one for one in tools]
    agent = Agent("shop", model=openai_model(numbered(calls)), tools=tools, **options)
    return weave(agent, declare=declare, orchestrator=orchestrator)


async def run(agent):
    paid = []
    return openai_texts(await Runner.run(agent, "Go.", context=paid)), paid


@pytest.mark.parametrize("instructions", ["Be brief.", lambda context, agent: "Be brief."])
async def test_the_model_is_taught_references(instructions):
    agent = agent_of(CHAIN, price, pay, instructions=instructions)
    await run(agent)
    sent = agent.model.first_call
    assert sent.system_instructions == f"Be brief.\n\n{Orchestrator.instructions}"
    assert sent.tools[0].description == "Returns {cents: integer}"
    integer, reference = sent.tools[1].params_json_schema["properties"]["cents"]["anyOf"]
    assert integer["type"] == "integer" and "call:" in reference["pattern"]


async def test_streaming():
    paid = []
    result = Runner.run_streamed(agent_of(CHAIN, price, pay), "Go.", context=paid)
    assert [event async for event in result.stream_events()]
    assert paid == [500]


async def test_the_agents_own_hooks_still_run():
    seen = []

    class Hooks(AgentHooks):
        async def on_llm_end(self, context, agent, response):
            seen.append("response")

        async def on_tool_end(self, context, agent, tool, result):
            seen.append(tool.name)

    await run(agent_of(CHAIN, price, pay, hooks=Hooks()))
    assert seen == ["response", "price", "pay", "response"]


def guarded(verdict):
    @tool_input_guardrail
    def small(data):
        large = json.loads(data.context.tool_arguments)["cents"] > 100
        return verdict if large else ToolGuardrailFunctionOutput.allow()

    return function_tool(pay, tool_input_guardrails=[small])


@pytest.mark.parametrize("cents", [500, "{{call:1.cents}}"])
async def test_an_input_guardrail_sees_resolved_arguments(cents):
    calls = [("price", {}), ("pay", {"cents": cents}), ("pay", {"cents": 1})]
    refusing = guarded(ToolGuardrailFunctionOutput.reject_content("Too much."))
    texts, paid = await run(agent_of(calls, price, refusing, declare={"pay": {"writes": "till"}}))
    assert (texts[2], paid) == ("Too much.", [])
    with pytest.raises(ToolInputGuardrailTripwireTriggered):
        await run(agent_of(calls, price, guarded(ToolGuardrailFunctionOutput.raise_exception())))


async def test_no_reference_reads_what_an_output_guardrail_blocks():
    checked = []

    @tool_output_guardrail
    def secret(data):
        checked.append(data.output)
        return ToolGuardrailFunctionOutput.reject_content("Withheld.")

    blocked = function_tool(price, tool_output_guardrails=[secret])
    texts, paid = await run(agent_of(CHAIN, blocked, pay))
    assert (texts[1], paid, checked) == ("Withheld.", [], [{"cents": 500}])


async def test_a_timeout_does_not_count_the_wait():
    async def nap(seconds: float) -> str:
        await asyncio.sleep(seconds)
        return "rested"

    quick = function_tool(nap, name_override="quick", timeout=0.2)
    calls = [("nap", {"seconds": 0.4}), ("quick", {"seconds": 0}), ("quick", {"seconds": 9})]
    texts, _ = await run(agent_of([*calls, ("nap", {"seconds": 0})], nap, quick))
    assert texts[2] == texts[4] == "rested" and "timed out" in texts[3]


async def test_the_tools_own_handling_of_failures_stands():
    def price() -> dict:
        raise KeyError("gone")

    worded = function_tool(price, failure_error_function=lambda context, error: f"No: {error}")
    texts, _ = await run(agent_of(CHAIN, worded, pay))
    assert texts[1] == "No: 'gone'" and "skipped" in texts[2]
    with pytest.raises(UserError, match="gone"):
        await run(agent_of(CHAIN, function_tool(price, failure_error_function=None), pay))


async def test_a_tool_with_an_output_schema_can_be_skipped():
    class Receipt(BaseModel):
        cents: int

    def pay(cents: int) -> Receipt:
        return Receipt(cents=cents)

    calls = [*CHAIN, ("pay", {"cents": "{{call:1.euros}}"})]
    texts, _ = await run(agent_of(calls, price, function_tool(pay, output_type=Receipt)))
    assert json.loads(texts[2]) == {"cents": 500} and "invalid_reference" in texts[3]


@pytest.mark.parametrize(
    ("cents", "outcome"),
    [
        (5, "paid"),
        (500, "asked"),
        ("500", "asked"),
        ("{{call:1.low}}", "paid"),
        ("{{call:1.high}}", "needs_approval"),
    ],
)
async def test_an_approval_rule_sees_the_arguments_that_would_run(cents, outcome):
    def price() -> dict:
        return {"low": 5, "high": 500}

    async def large(context, arguments, call_id):
        return arguments["cents"] == 500

    ruled = function_tool(pay, needs_approval=large)
    texts, paid = await run(agent_of([("price", {}), ("pay", {"cents": cents})], price, ruled))
    assert outcome in texts.get(2, "asked")
    assert paid == ([5] if outcome == "paid" else [])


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


async def test_a_handoff_among_calls_holds_nothing_up():
    other = Agent("desk", model=openai_model())
    calls = [("transfer_to_desk", {}), ("pay", {"cents": 1})]
    assert (await run(agent_of(calls, pay, handoffs=[other])))[1] == [1]


async def test_nothing_is_kept_of_a_finished_run():
    class Till(list):
        pass

    agent, till = agent_of(CHAIN, price, pay, tool_use_behavior="stop_on_first_tool"), Till()
    await Runner.run(agent, "Go.", context=till)
    kept = weakref.ref(till)
    del till
    await asyncio.sleep(0)
    for _ in range(2):
        gc.collect()
    assert kept() is None


async def test_a_clone_is_woven_with_the_tools_that_it_is_given():
    agent = agent_of(CHAIN, price)
    with pytest.raises(ValueError, match="woven already"):
        weave(agent)
    assert (await run(agent.clone(tools=[*agent.tools, function_tool(pay)])))[1] == [500]


async def test_a_disabled_tool_holds_nothing_up():
    hidden = function_tool(price, is_enabled=lambda context, agent: False)
    config = RunConfig(tool_not_found_behavior="return_error_to_model")
    result = await Runner.run(agent_of(CHAIN, hidden, pay), "Go.", context=[], run_config=config)
    assert "skipped" in openai_texts(result)[2]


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


async def test_arguments_that_a_policy_could_not_read_do_not_run():
    shared = Orchestrator(policy=lambda request: "allow")
    calls = [("pay", '{"cents": 1, "cents": 500}')]
    texts, paid = await run(agent_of(calls, pay, orchestrator=shared))
    assert "invalid_arguments" in texts[1] and paid == []
