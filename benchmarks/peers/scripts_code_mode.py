"""pydantic-ai's side of `peers.scripts`, which runs it in an environment of its own."""

import asyncio
import os
from collections.abc import AsyncIterator
from importlib import import_module
from typing import Any

from peers.scripts_cases import Shop, pieces, serve


async def main() -> None:
    os.environ["PYDANTIC_AI_NO_VERSION_CHECK"] = "1"
    from pydantic_ai import Agent
    from pydantic_ai.models.function import DeltaToolCall, FunctionModel

    shop, script = Shop(), [""]

    async def write(history: list[Any], info: Any) -> AsyncIterator[Any]:
        if len(history) > 1:
            assert history[-1].parts[0].part_kind == "tool-return", history[-1]
            yield "Done."
            return
        yield {0: DeltaToolCall(name="run_code", tool_call_id="a")}
        for piece in pieces(script[0]):
            yield {0: DeltaToolCall(json_args=piece)}

    async def drain(context: Any, events: Any) -> None:
        async for _ in events:
            pass

    code_mode = import_module("pydantic_ai_harness").CodeMode(
        eager=True,
        speculate=["get_order", "get_customer"],
        max_tool_calls=10_000,
        resource_limits={"max_suspensions": 100_000},
    )
    tools: list[Any] = [shop.get_order, shop.get_customer, shop.append]
    agent = Agent(FunctionModel(stream_function=write), tools=tools, capabilities=[code_mode])

    async def run(code: str) -> None:
        script[0] = code
        await agent.run("Go.", event_stream_handler=drain)

    await serve(shop, run)


if __name__ == "__main__":
    asyncio.run(main())
