"""Reads start while the model is still writing. The write waits until its turn has ended.

    python examples/streaming.py

The model's stream and the weather service are simulated, so this needs no key or network.
"""

import asyncio
import json
import time

from toolweave import Orchestrator, tool
from toolweave_adapters import OpenAIChat


@tool(reads=[])
async def get_weather(city: str) -> str:
    """Today's weather in a city."""
    await asyncio.sleep(0.15)
    return f"sun in {city}"


@tool(writes="notes:", confirm=False)
async def save_note(text: str) -> str:
    """Save a note."""
    return f"saved: {text}"


async def model():
    """What `await client.chat.completions.create(..., stream=True)` would give."""
    calls = [
        ("get_weather", {"city": "Lima"}),
        ("get_weather", {"city": "Turku"}),
        ("save_note", {"text": "{{call:1}} and {{call:2}}"}),
    ]
    yield {"choices": [{"delta": {"content": "Let me look."}}]}
    for index, (name, arguments) in enumerate(calls):
        await asyncio.sleep(0.2)
        function = {"name": name, "arguments": json.dumps(arguments)}
        call = {"index": index, "id": f"call_{index}", "function": function}
        yield {"choices": [{"delta": {"tool_calls": [call]}}]}
    await asyncio.sleep(0.2)
    yield {"choices": [{"delta": {}, "finish_reason": "tool_calls"}]}


async def main():
    chat = OpenAIChat(Orchestrator([get_weather, save_note]))
    began = time.perf_counter()
    async with chat.start(model()) as batch:
        async for event in batch:
            if event.kind != "provider":  # a server would relay these to its own client
                detail = event.text if event.kind == "text" else event.name
                print(f"{time.perf_counter() - began:.2f} s  {event.kind} {detail}")
    print(batch.turn.messages[-1]["content"])


if __name__ == "__main__":
    asyncio.run(main())
