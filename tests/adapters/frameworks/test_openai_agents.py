"""The SDK's guardrails, timeouts, approval rules and nested agents, beside the wrapper."""

import asyncio
import copy
import gc
import json
import sys
import weakref
from typing import Annotated

import pytest
from agents import (
    Agent,
    AgentHooks,
    FunctionTool,
    ModelBehaviorError,
    RunConfig,
    RunContextWrapper,
    RunHooks,
    Runner,
    StopAtTools,
    ToolGuardrailFunctionOutput,
    ToolInputGuardrailTripwireTriggered,
    ToolsToFinalOutputResult,
    UserError,
    function_tool,
    handoff,
    tool_input_guardrail,
    tool_output_guardrail,
)
from agents.mcp import MCPServerStdio
from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call
from pydantic import AfterValidator, BaseModel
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


async def test_arguments_that_a_policy_could_not_read_do_not_run():
    shared = Orchestrator(policy=lambda request: "allow")
    calls = [("pay", '{"cents": 1, "cents": 500}')]
    texts, paid = await run(agent_of(calls, pay, orchestrator=shared))
    assert "invalid_arguments" in texts[1] and paid == []


def plain_and_woven(calls, tools, **options):
    agents = [Agent("a", model=openai_model(numbered(calls)), tools=tools, **options) for _ in "ab"]
    return agents[0], weave(agents[1])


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


@pytest.mark.parametrize(
    ("hint", "value"),
    [(int, True), (int, 1), (Annotated[float, AfterValidator(lambda v: v * 1000)], 5.0)],
)
async def test_the_sdks_own_approval_check_decides(hint, value):
    async def act(value):
        return "done"

    act.__annotations__ = {"value": hint}
    tool = function_tool(act, needs_approval=lambda context, arguments, call_id: False)
    calls = [("act", {"value": value})]
    alone = await Runner.run(Agent("a", model=openai_model(numbered(calls)), tools=[tool]), "Go.")
    for agent in plain_and_woven(calls, [tool]):
        assert len((await Runner.run(agent, "Go.")).interruptions) == len(alone.interruptions)
    assert bool(alone.interruptions) == (type(value) is not int)


async def test_arguments_that_are_not_json_meet_the_tools_own_handling():
    calls = [("pay", '{"cents": ')]
    worded = function_tool(pay, failure_error_function=lambda context, error: "Our words.")
    declare = {"pay": {"writes": "till:{cents}"}}
    assert (await run(agent_of(calls, worded, declare=declare)))[0] == {1: "Our words."}
    with pytest.raises(ModelBehaviorError):
        await run(agent_of(calls, function_tool(pay, failure_error_function=None)))


async def test_the_failure_of_a_typed_tool_is_answered_and_noticed():
    def price() -> Price:
        raise ValueError("no such shelf")

    alone, woven = plain_and_woven(
        CHAIN, [function_tool(price, output_type=Price), function_tool(pay)]
    )
    texts, _ = await run(woven)
    assert texts[1] == (await run(alone))[0][1] and "skipped" in texts[2]


async def test_a_hand_made_tool_gets_the_context_that_it_asks_for():
    async def invoke(context: RunContextWrapper, arguments: str) -> str:
        return type(context).__name__

    tool = FunctionTool("kind", "Says.", {"type": "object", "properties": {}}, invoke)
    assert (await run(agent_of([("kind", {})], tool)))[0] == {1: "RunContextWrapper"}


def last_output(context, results):
    return ToolsToFinalOutputResult(True, results[-1].output)


@pytest.mark.parametrize("behavior", [StopAtTools(stop_at_tool_names=["pay"]), last_output])
async def test_a_skip_is_never_the_final_output(behavior):
    calls = [("price", {}), ("pay", {"cents": 1})]
    asking = function_tool(price, needs_approval=True)
    agent = agent_of(calls, asking, pay, tool_use_behavior=behavior)
    stored = (await Runner.run(agent, "Go.", context=[])).to_state()
    stored.approve(*stored.get_interruptions())
    assert "skipped" not in str((await Runner.run(agent, stored)).final_output)

    broken = function_tool(lambda: 1 / 0, name_override="price")
    agent = agent_of(CHAIN, broken, pay, tool_use_behavior=behavior)
    assert (await Runner.run(agent, "Go.", context=[])).final_output == "Ok."


async def test_approved_calls_keep_their_order_whatever_their_guardrails_and_timeouts():
    async def note(context: RunContextWrapper[list], n: int) -> None:
        context.context.append(n)

    allow = tool_input_guardrail(lambda data: ToolGuardrailFunctionOutput.allow())
    kinds = {"bare": {}, "guarded": {"tool_input_guardrails": [allow]}, "timed": {"timeout": 5}}
    tools = [function_tool(note, name_override=k, needs_approval=True, **kinds[k]) for k in kinds]
    names = ["bare", "guarded", "timed", "bare", "timed", "guarded"]
    agent, notes = agent_of([(name, {"n": n}) for n, name in enumerate(names)], *tools), []
    state = (await Runner.run(agent, "Go.", context=notes)).to_state()
    for one in state.get_interruptions():
        state.approve(one)
    await Runner.run(agent, state)
    assert notes == [*range(6)]


async def test_a_hook_that_raises_leaves_no_key_held():
    class Refusing(RunHooks):
        async def on_tool_start(self, context, agent, tool):
            raise PermissionError

    allow = tool_input_guardrail(lambda data: ToolGuardrailFunctionOutput.allow())
    tool, calls = function_tool(pay, tool_input_guardrails=[allow]), [("pay", {"cents": 1})] * 2
    options = {"declare": {"pay": {"writes": "till"}}, "orchestrator": Orchestrator()}
    with pytest.raises(UserError):
        await Runner.run(agent_of(calls, tool, **options), "Go.", context=[], hooks=Refusing())
    assert (await run(agent_of(calls, tool, **options)))[1] == [1, 1]


async def test_twin_agents_without_hooks_can_still_be_saved():
    tool = function_tool(price, needs_approval=True)
    model = ScriptedModel([[function_call(n, {}, call_id=n)] for n in ("one", "price")])
    twins = [weave(Agent("twin", model=model, tools=[tool])) for _ in "ab"]
    handoffs = [
        handoff(t, tool_name_override=n) for t, n in zip(twins, ("one", "two"), strict=True)
    ]
    result = await Runner.run(Agent("root", model=model, handoffs=handoffs), "Go.")
    assert result.to_state().to_json()["current_agent"]["name"] == "twin" and twins[0] == twins[1]


@pytest.mark.parametrize("timeout", [None, 5])
async def test_each_element_meets_the_guardrails(timeout):
    def price() -> list:
        return [5, 500, 7]

    async def pay(context: RunContextWrapper[list], cents: int) -> None:
        context.context.append(cents)

    refusing = guarded(ToolGuardrailFunctionOutput.reject_content("Too much."))
    tool = function_tool(pay, tool_input_guardrails=refusing.tool_input_guardrails, timeout=timeout)
    calls = [("price", {}), ("pay", {"cents": "{{call:1[each]}}"})]
    texts, paid = await run(agent_of(calls, price, tool))
    assert paid == [5, 7] and "Too much." in texts[2]


async def test_a_declared_timeout_stops_the_tool_and_no_other():
    stopped = []

    async def nap(seconds: float) -> str:
        try:
            await asyncio.sleep(seconds)
        finally:
            stopped.append(seconds)
        return "rested"

    calls = [("nap", {"seconds": 9}), ("nap", {"seconds": 0})]
    declare = {"nap": {"reads": [], "uses": "bed", "timeout": 0.2, "retries": 0}}
    texts, _ = await run(agent_of(calls, nap, declare=declare))
    assert "timeout" in texts[1] and (texts[2], stopped) == ("rested", [9, 0])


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
