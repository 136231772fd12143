"""The cheapest tool runners that we know of: Haystack's agent, Anthropic's SDK, and none at all.

toolweave has no drop-in for them, so they are not among `toolweave_harness.peers`. Each function
prepares one batch, and gives the work that answers it with the results' text. No model is called.
"""

import asyncio
import functools
import json
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from typing import Any

from pydantic import validate_call
from pydantic_core import from_json, to_json

from toolweave import Call

Answers = Callable[[], Awaitable[list[str]]]


def by_hand(function: Callable[..., Awaitable[Any]], calls: Sequence[Call]) -> Answers:
    """The least that overlaps calls. It keeps no order, and one failure loses every result."""
    validated = validate_call(function)

    async def answer(call: Call) -> dict[str, str]:
        value = await validated(**from_json(str(call.arguments)))
        return {"role": "tool", "tool_call_id": call.id, "content": to_json(value).decode()}

    async def answers() -> list[str]:
        return [message["content"] for message in await asyncio.gather(*map(answer, calls))]

    return answers


def haystack_agent(function: Callable[..., Any], calls: Sequence[Call]) -> Answers:
    """`Agent.run_async`, stopped after the tools, so that it pays for no second turn."""
    os.environ["HAYSTACK_TELEMETRY_ENABLED"] = "False"  # read on import; else it calls its makers
    from haystack import component
    from haystack.components.agents import Agent
    from haystack.dataclasses import ChatMessage, ToolCall
    from haystack.tools.from_function import create_tool_from_function

    @component
    class Scripted:
        @component.output_types(replies=list[ChatMessage])
        def run(self, messages: list[ChatMessage], tools: Any = None) -> dict[str, Any]:
            parsed = [
                ToolCall(call.name, json.loads(str(call.arguments)), call.id) for call in calls
            ]
            return {"replies": [ChatMessage.from_assistant(tool_calls=parsed)]}

        # Without this, each turn would cost a hand-over to a thread.
        @component.output_types(replies=list[ChatMessage])
        async def run_async(self, messages: list[ChatMessage], tools: Any = None) -> dict[str, Any]:
            return self.run(messages)

    agent = Agent(
        chat_generator=Scripted(),
        tools=[create_tool_from_function(function)],
        exit_conditions=[function.__name__],
        # At its default of 4, calls would also pay for queueing on a semaphore.
        tool_concurrency_limit=len(calls),
    )
    prompt = [ChatMessage.from_user("Go.")]

    async def answers() -> list[str]:
        messages = (await agent.run_async(prompt))["messages"]
        return [message.tool_call_result.result for message in messages[2:]]

    return answers


@asynccontextmanager
async def anthropic_runner(
    function: Callable[..., Awaitable[Any]], calls: Sequence[Call]
) -> AsyncIterator[Answers]:
    """`generate_tool_call_response` alone. The reply is fetched and parsed once, beforehand."""
    import anthropic
    import httpx2

    @functools.wraps(function)
    async def as_text(**arguments: Any) -> str:  # the runner takes only text or content blocks
        return json.dumps(await function(**arguments))

    blocks = [
        {"type": "tool_use", "id": c.id, "name": c.name, "input": json.loads(str(c.arguments))}
        for c in calls
    ]
    reply = {
        "id": "msg_1",
        "type": "message",
        "role": "assistant",
        "model": "scripted",
        "content": blocks,
        "stop_reason": "tool_use",
        "usage": {"input_tokens": 1, "output_tokens": 1},
    }
    transport = httpx2.MockTransport(lambda _: httpx2.Response(200, json=reply))
    http = httpx2.AsyncClient(transport=transport)
    async with anthropic.AsyncAnthropic(api_key="unused", http_client=http) as client:
        runner = client.beta.messages.tool_runner(
            model="scripted",
            max_tokens=1000,
            messages=[{"role": "user", "content": "Go."}],
            tools=[anthropic.beta_async_tool(as_text)],
        )
        await anext(runner)

        async def answers() -> list[str]:
            runner.append_messages()  # drops the cached response, so that the tools run again
            response: Any = await runner.generate_tool_call_response()
            return [block["content"] for block in response["content"]]

        yield answers
        await runner.close()
