"""The tools that the MCP conformance suite's scenarios call, written as toolweave tools.

Run as a script, it serves them over stdio in the protocol of 2025-11-25 only.
"""

import sys

import anyio
from mcp import types
from mcp.server.runner import serve_loop
from mcp.server.stdio import stdio_server

from toolweave import Context, Media, Orchestrator, ToolError, tool
from toolweave_adapters.mcp import ask_host, create_server

LEGACY_STDIO = {"command": sys.executable, "args": [__file__]}
PICTURE = Media(b"\x89PNG\r\n\x1a\n", "image/png")
NOTE = types.EmbeddedResource(
    resource=types.TextResourceContents(uri="test://note", mime_type="text/plain", text="A note.")
)
ADDRESSED = {
    "$schema": "https://json-schema.org/draft/2020-12/schema",
    "type": "object",
    "$defs": {"address": {"type": "object", "properties": {"city": {"type": "string"}}}},
    "properties": {"name": {"type": "string"}, "address": {"$ref": "#/$defs/address"}},
    "additionalProperties": False,
}


def fail():
    raise ToolError("It always fails.")


async def count(context: Context):
    for done in (0, 50, 100):
        context.progress("counting", done, 100)
        await anyio.sleep(0.05)
    return "counted"


async def elicit(message: str):
    schema = {"type": "object", "properties": {"username": {"type": "string"}}}
    form = types.ElicitRequestFormParams(message=message, requested_schema=schema)
    answer = await ask_host(types.ElicitRequest(params=form))
    return f"{answer.action}: {answer.content}"


async def sample(prompt: str):
    message = types.SamplingMessage(role="user", content=types.TextContent(text=prompt))
    params = types.CreateMessageRequestParams(messages=[message], max_tokens=100)
    return (await ask_host(types.CreateMessageRequest(params=params))).content.text


FUNCTIONS = {
    "test_simple_text": lambda: "Some text.",
    "test_image_content": lambda: PICTURE,
    "test_audio_content": lambda: Media(b"RIFF", "audio/wav"),
    "test_embedded_resource": lambda: NOTE,
    "test_multiple_content_types": lambda: ["Several kinds:", PICTURE, NOTE],
    "test_error_handling": fail,
    "test_tool_with_progress": count,
    "test_elicitation": elicit,
    "test_sampling": sample,
}
TOOLS = [tool(fn, name=name, description=name, reads=[]) for name, fn in FUNCTIONS.items()]
TOOLS.append(
    tool(
        lambda **_: "", name="json_schema_2020_12_tool", description="-", schema=ADDRESSED, reads=[]
    )
)


async def main():
    server = create_server(Orchestrator(TOOLS))
    async with stdio_server() as streams, server.lifespan(server) as state:
        await serve_loop(server, *streams, lifespan_state=state)


if __name__ == "__main__":
    anyio.run(main)
