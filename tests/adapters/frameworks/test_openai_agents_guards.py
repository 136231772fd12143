"""The SDK's guardrails, approval rules and timeouts, beside a turn's order and references."""

import asyncio
import json
from typing import Annotated

import pytest
from agents import (
    Agent,
    RunContextWrapper,
    RunHooks,
    Runner,
    ToolGuardrailFunctionOutput,
    ToolInputGuardrailTripwireTriggered,
    UserError,
    function_tool,
    tool_input_guardrail,
    tool_output_guardrail,
)
from pydantic import AfterValidator

from adapters.frameworks.openai_shop import CHAIN, agent_of, pay, plain_and_woven, price, run
from support.frameworks import numbered, openai_model
from toolweave import Orchestrator

pytestmark = [pytest.mark.anyio, pytest.mark.timeout(20)]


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


async def test_arguments_that_a_policy_could_not_read_do_not_run():
    shared = Orchestrator(policy=lambda request: "allow")
    calls = [("pay", '{"cents": 1, "cents": 500}')]
    texts, paid = await run(agent_of(calls, pay, orchestrator=shared))
    assert "invalid_arguments" in texts[1] and paid == []


async def test_a_timeout_does_not_count_the_wait():
    async def nap(seconds: float) -> str:
        await asyncio.sleep(seconds)
        return "rested"

    quick = function_tool(nap, name_override="quick", timeout=0.2)
    calls = [("nap", {"seconds": 0.4}), ("quick", {"seconds": 0}), ("quick", {"seconds": 9})]
    texts, _ = await run(agent_of([*calls, ("nap", {"seconds": 0})], nap, quick))
    assert texts[2] == texts[4] == "rested" and "timed out" in texts[3]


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
