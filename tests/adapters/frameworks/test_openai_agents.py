"""What `weave` shows the model, and what it leaves as it was."""

import asyncio
import copy
import gc
import weakref

import pytest
from agents import (
    Agent,
    AgentHooks,
    FunctionTool,
    RunConfig,
    RunContextWrapper,
    RunHooks,
    Runner,
    ToolGuardrailFunctionOutput,
    function_tool,
    handoff,
    tool_input_guardrail,
    tool_output_guardrail,
)
from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call

from adapters.frameworks.openai_shop import CHAIN, agent_of, pay, plain_and_woven, price, run
from support.frameworks import openai_model
from toolweave import Orchestrator
from toolweave_adapters.openai_agents import weave

pytestmark = [pytest.mark.anyio, pytest.mark.timeout(20)]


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


async def test_the_applications_objects_are_those_that_it_sees():
    seen = []

    class Hooks(AgentHooks):
        def __len__(self):
            return 0

        async def on_tool_start(self, context, agent, tool):
            seen.append(tool)

    class Watch(RunHooks):
        async def on_tool_end(self, context, agent, tool, result):
            seen.append(tool)

    allow = ToolGuardrailFunctionOutput.allow("fine")
    before, after = (
        tool_input_guardrail(lambda data: allow),
        tool_output_guardrail(lambda data: allow),
    )
    tool = function_tool(pay, tool_input_guardrails=[before], tool_output_guardrails=[after])
    hooks, schema = Hooks(), copy.deepcopy(tool.params_json_schema)
    agent = agent_of(CHAIN, price, tool, hooks=hooks, instructions="Be brief.")
    result = await Runner.run(agent, "Go.", context=[], hooks=Watch())
    assert agent.hooks is hooks and agent.tools[1] is tool and agent.instructions == "Be brief."
    assert [one is tool for one in seen].count(True) == 2
    assert (tool.params_json_schema, tool.__wrapped__) == (schema, pay)
    (first,), (last,) = result.tool_input_guardrail_results, result.tool_output_guardrail_results
    assert first.guardrail is before and last.guardrail is after
    assert first.output is last.output is allow


async def test_an_agent_that_shares_a_woven_agents_tools_is_as_before():
    tool = function_tool(pay)
    schema = copy.deepcopy(tool.params_json_schema)
    plain, woven = plain_and_woven([("pay", {"cents": "{{call:1}}"})], [tool])
    await run(woven)
    assert "invalid_reference" not in (await run(plain))[0][1]
    sent = plain.model.first_call
    assert (sent.system_instructions, sent.tools[0].params_json_schema) == (None, schema)


async def test_a_model_that_the_run_chooses_is_shown_references_too():
    seen = []

    def respond(call):
        seen.append(call.tools[0].params_json_schema["properties"]["cents"])
        return [assistant_message("Ok.")]

    config = RunConfig(model=ScriptedModel([ModelStep.respond(respond)]))
    await Runner.run(weave(Agent("shop", tools=[function_tool(pay)])), "Go.", run_config=config)
    assert "anyOf" in seen[0]


@pytest.mark.parametrize("options", [{"references": False}, {}])
async def test_there_is_no_lesson_without_tools_or_references(options):
    agent = Agent("shop", model=openai_model(), tools=[function_tool(pay)] if options else [])
    await run(weave(agent, **options))
    assert agent.model.first_call.system_instructions is None
    assert agent.model.first_call.tools == agent.tools


async def test_a_hand_made_tool_gets_the_context_that_it_asks_for():
    async def invoke(context: RunContextWrapper, arguments: str) -> str:
        return type(context).__name__

    tool = FunctionTool("kind", "Says.", {"type": "object", "properties": {}}, invoke)
    assert (await run(agent_of([("kind", {})], tool)))[0] == {1: "RunContextWrapper"}


async def test_twin_agents_without_hooks_can_still_be_saved():
    tool = function_tool(price, needs_approval=True)
    model = ScriptedModel([[function_call(n, {}, call_id=n)] for n in ("one", "price")])
    twins = [weave(Agent("twin", model=model, tools=[tool])) for _ in "ab"]
    handoffs = [
        handoff(t, tool_name_override=n) for t, n in zip(twins, ("one", "two"), strict=True)
    ]
    result = await Runner.run(Agent("root", model=model, handoffs=handoffs), "Go.")
    assert result.to_state().to_json()["current_agent"]["name"] == "twin" and twins[0] == twins[1]
