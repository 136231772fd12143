"""The agent that the tests of the OpenAI Agents SDK's drop-in share."""

from agents import (
    Agent,
    RunContextWrapper,
    Runner,
    function_tool,
)
from typing_extensions import TypedDict

from support.frameworks import numbered, openai_model, openai_texts
from toolweave_adapters.openai_agents import weave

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


def plain_and_woven(calls, tools, **options):
    agents = [Agent("a", model=openai_model(numbered(calls)), tools=tools, **options) for _ in "ab"]
    return agents[0], weave(agents[1])
