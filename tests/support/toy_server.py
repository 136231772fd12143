"""A small MCP server for the tests. `toy_server.py` serves stdio, `toy_server.py PORT` HTTP."""

import base64
import os
import sys
from pathlib import Path

import anyio
from mcp import types
from mcp.server import Server
from mcp.server.stdio import stdio_server
from mcp.shared.exceptions import MCPError

PNG = b"\x89PNG\r\n\x1a\n not much of an image"
READ = types.ToolAnnotations(read_only_hint=True, open_world_hint=False)
WRITE = types.ToolAnnotations(read_only_hint=False, open_world_hint=False)
TOOLS = {
    "order": READ,
    "echo": READ,
    "meet": READ,
    "picture": READ,
    "meta": READ,
    "header": READ,
    "watch": READ,
    "fetch": types.ToolAnnotations(read_only_hint=True, open_world_hint=True),
    "add": WRITE,
    "hang": WRITE,
    "fail": WRITE,
    "refuse": WRITE,
    "die": WRITE,
    "bare": None,
}
SCHEMA = {"type": "object", "properties": {"value": {}, "count": {"type": "integer"}}}


def text(value, **fields):
    return types.CallToolResult(content=[types.TextContent(text=str(value))], **fields)


class Toy:
    def __init__(self):
        self.total = 0
        self.met = 0
        self.running = 0
        self.most = 0
        self.server = Server("toy", on_list_tools=self.list_tools, on_call_tool=self.call_tool)

    async def list_tools(self, context, params):
        start = int((params and params.cursor) or 0)
        page = list(TOOLS.items())[start : start + 4]
        return types.ListToolsResult(
            tools=[types.Tool(name=n, input_schema=SCHEMA, annotations=hints) for n, hints in page],
            next_cursor=str(start + 4) if start + 4 < len(TOOLS) else None,
        )

    async def call_tool(self, context, params):
        self.running += 1
        self.most = max(self.most, self.running)
        try:
            return await self.answer(context, params.name, **(params.arguments or {}))
        finally:
            self.running -= 1

    async def answer(self, context, name, value=None, count=0):
        match name:
            case "order":
                return text('{"items": [{"n": 7}]}', structured_content={"items": [{"n": 7}]})
            case "echo":
                return text(count, structured_content={"value": value, "count": count})
            case "meet":  # ends only once `count` calls run together
                self.met += 1
                while self.met < count:
                    await anyio.sleep(0.001)
                return text("met")
            case "picture":
                image = types.ImageContent(data=base64.b64encode(PNG), mime_type="image/png")
                return types.CallToolResult(content=[types.TextContent(text="a cat"), image])
            case "meta":
                return text(context.meta.get("traceparent"))
            case "header":
                return text(context.request.headers.get(value))
            case "add" | "bare":
                before = self.total
                await anyio.sleep(0.003)
                self.total = before + 1
                return text(self.total)
            case "hang" | "watch":
                Path(value).write_text("started")
                try:
                    await anyio.sleep(60)
                finally:
                    Path(value).write_text("cancelled")
            case "fail":
                return text("No such row; password=hunter2", is_error=True)
            case "refuse":
                raise MCPError(types.INVALID_PARAMS, "Not like that")
            case "die":
                os._exit(1)
        await anyio.sleep(0.003)
        return text("from the web")


async def over_stdio(server):
    async with stdio_server() as streams:
        await server.run(*streams, server.create_initialization_options())


if __name__ == "__main__":
    if len(sys.argv) == 1:
        anyio.run(over_stdio, Toy().server)
    else:
        import uvicorn

        app = Toy().server.streamable_http_app()
        uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]), log_level="error")
