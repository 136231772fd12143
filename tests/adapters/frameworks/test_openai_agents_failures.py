"""How a woven agent's failures and skips reach the SDK."""

import json

import pytest
from agents import (
    ModelBehaviorError,
    RunConfig,
    Runner,
    StopAtTools,
    ToolsToFinalOutputResult,
    UserError,
    function_tool,
)
from pydantic import BaseModel

from adapters.frameworks.openai_shop import CHAIN, Price, agent_of, pay, plain_and_woven, price, run
from support.frameworks import openai_texts

pytestmark = [pytest.mark.anyio, pytest.mark.timeout(20)]


async def test_the_tools_own_handling_of_failures_stands():
    def price() -> dict:
        raise KeyError("gone")

    worded = function_tool(price, failure_error_function=lambda context, error: f"No: {error}")
    texts, _ = await run(agent_of(CHAIN, worded, pay))
    assert texts[1] == "No: 'gone'" and "skipped" in texts[2]
    with pytest.raises(UserError, match="gone"):
        await run(agent_of(CHAIN, function_tool(price, failure_error_function=None), pay))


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


async def test_a_tool_with_an_output_schema_can_be_skipped():
    class Receipt(BaseModel):
        cents: int

    def pay(cents: int) -> Receipt:
        return Receipt(cents=cents)

    calls = [*CHAIN, ("pay", {"cents": "{{call:1.euros}}"})]
    texts, _ = await run(agent_of(calls, price, function_tool(pay, output_type=Receipt)))
    assert json.loads(texts[2]) == {"cents": 500} and "invalid_reference" in texts[3]


async def test_a_disabled_tool_holds_nothing_up():
    hidden = function_tool(price, is_enabled=lambda context, agent: False)
    config = RunConfig(tool_not_found_behavior="return_error_to_model")
    result = await Runner.run(agent_of(CHAIN, hidden, pay), "Go.", context=[], run_config=config)
    assert "skipped" in openai_texts(result)[2]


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
