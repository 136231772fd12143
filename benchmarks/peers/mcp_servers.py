"""toolweave as an MCP client and as a server.

As a client: concurrent edits on the official servers, and the CPU that it adds to a call. As a
server: `toolweave serve` beside the SDK's `MCPServer`. The argument `serve` runs only that part.
"""

import asyncio
import gc
import os
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from itertools import product
from pathlib import Path
from typing import Any

from mcp import Client, StdioServerParameters, types
from mcp.client.streamable_http import streamable_http_client
from mcp.server import MCPServer
from pydantic import BaseModel

from toolweave import Call, Orchestrator, Result, tool
from toolweave_adapters.mcp import load_tools

TRIALS = 400
ROUNDS = 5
SIZES = (1, 8, 64, 1000)
CALLS_PER_ROUND = 192
UNASKED = {"*": {"confirm": False}}

Way = Callable[[Sequence[Call]], Awaitable[object]]


def official(name: str, *args: str, **env: str) -> Client:
    folders = os.pathsep.join(
        [str(Path(__file__).parents[2] / ".services/bin"), *os.get_exec_path()]
    )
    command = shutil.which(f"mcp-server-{name}", path=folders)
    if command is None:
        raise SystemExit(f"mcp-server-{name} is not installed; .ci/services installs it")
    return Client(StdioServerParameters(command=command, args=list(args), env=env))


def send(client: Client, call: Call) -> Awaitable[types.CallToolResult]:
    assert isinstance(call.arguments, dict)
    return client.call_tool(call.name, call.arguments)


def gathered(client: Client) -> Way:
    return lambda calls: asyncio.gather(*(send(client, call) for call in calls))


async def woven(client: Client, *, trusted: bool = True) -> Way:
    return Orchestrator(await load_tools(client, trusted=trusted, declare=UNASKED)).run


async def lost_updates(files: Client, memory: Client, folder: Path) -> None:
    words = ("one", "two")
    changes = [[{"oldText": word, "newText": word.upper()}] for word in words]
    edits = [Call("", "edit_file", {"path": "race.txt", "edits": one}) for one in changes]
    notes = [[{"name": word.upper(), "entityType": "n", "observations": []}] for word in words]
    creations = [Call("", "create_entities", {"entities": one}) for one in notes]
    cases = {
        "filesystem: two edits of one file": (files, edits, folder / "race.txt", "one two"),
        "memory: two new entities": (memory, creations, folder / "memory.jsonl", ""),
    }
    print(f"| Batches of {TRIALS} that lost an update | `gather` | toolweave | not `trusted` |")
    print("|---|--:|--:|--:|")
    for title, (client, calls, file, start) in cases.items():
        losses = []
        for way in (gathered(client), await woven(client), await woven(client, trusted=False)):
            lost = 0
            for _ in range(TRIALS):
                file.write_text(start)
                await way(calls)
                lost += not all(word.upper() in file.read_text() for word in words)
            losses.append(str(lost))
        print(f"| {title} | {' | '.join(losses)} |")
    print()


async def cpu(title: str, plain: Way, ours: Way, make: Callable[[int], Call]) -> None:
    """CPU of this process. The two take turns, so that noise falls on both alike."""
    for size in SIZES:
        calls = [make(index) for index in range(size)]
        repeats = max(1, CALLS_PER_ROUND // size)
        spent: list[list[float]] = [[], []]
        for _ in range(ROUNDS):
            for way, times in zip((plain, ours), spent, strict=True):
                gc.collect()  # or a full collection falls on the same side in every round
                started = time.process_time()
                for _ in range(repeats):
                    answers: Any = await way(calls)
                times.append((time.process_time() - started) / repeats / size * 1e6)
                assert all(
                    one.ok if isinstance(one, Result) else not one.is_error for one in answers
                )
        before, after = map(statistics.median, spent)
        figures = f"{before:.0f} | {after:.0f} | {after - before:.0f} | {after / before:.2f}x"
        print(f"| {title} | {size} | {figures} |")


async def echo(text: str) -> str:
    """Give back the text."""
    return text


class Row(BaseModel):
    id: int
    name: str
    paid: bool


async def rows(count: int) -> list[Row]:
    """Some rows of a table."""
    return [Row(id=index, name="Ada", paid=True) for index in range(count)]


async def cpu_seconds() -> str:
    """The CPU time of this process."""
    return str(time.process_time())


TOOLS = [tool(echo, reads=[]), tool(rows, reads="rows"), tool(cpu_seconds, name="cpu", reads=[])]


def run_sdk_server(port: int | None) -> None:
    """The same tools on the SDK's own server, with its defaults."""
    server = MCPServer("sdk", log_level="WARNING")
    server.tool(structured_output=False)(echo)  # as toolweave, which sends text only once
    server.tool()(rows)
    server.tool(name="cpu")(cpu_seconds)
    if port is None:
        server.run()
    else:
        server.run("streamable-http", host="127.0.0.1", port=port)


@asynccontextmanager
async def hosted(ours: bool, transport: str, mode: str) -> AsyncIterator[Client]:
    """A client of a server in a process of its own. Each has a tool `cpu` that reads its clock."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    http = transport == "HTTP"
    arguments = ["-m", "peers.mcp_servers", "sdk", *([str(port)] if http else [])]
    if ours:
        arguments = ["-m", "toolweave_harness", "serve", "--tools", "peers.mcp_servers:TOOLS"]
        arguments += ["--http", "--port", str(port)] if http else []
    folder = Path(__file__).parents[1]
    async with AsyncExitStack() as stack:
        target: Any = StdioServerParameters(command=sys.executable, args=arguments, cwd=folder)
        if http:
            command = [sys.executable, *arguments]
            process = subprocess.Popen(command, cwd=folder, stderr=subprocess.DEVNULL)
            stack.enter_context(process)
            stack.callback(process.kill)
            await until_listening(port)
            url = f"http://127.0.0.1:{port}/mcp"
            target = streamable_http_client(url, max_sse_event_size=None)
        # The host's own check of each answer would only take CPU from the server.
        yield await stack.enter_async_context(
            Client(target, mode=mode, validate_tool_results=False)
        )


async def until_listening(port: int) -> None:
    for _ in range(600):
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return
        await asyncio.sleep(0.05)
    raise SystemExit("the server did not start")


async def server_cpu(host: Client, call: Call, at_once: int, repeats: int) -> tuple[float, float]:
    """The server's CPU and the time that passes, in µs for each call."""

    async def clock() -> float:
        block = (await host.call_tool("cpu")).content[0]
        assert isinstance(block, types.TextContent)
        return float(block.text)

    before, began = await clock(), time.perf_counter()
    for _ in range(repeats):
        answers = await asyncio.gather(*(send(host, call) for _ in range(at_once)))
        assert not any(answer.is_error for answer in answers)
    passed, calls = time.perf_counter() - began, repeats * at_once
    return (await clock() - before) / calls * 1e6, passed / calls * 1e6


async def serving() -> None:
    cases = {
        "a word": (Call("", "echo", {"text": "hi"}), 1, 60),
        "a word, 64 at once": (Call("", "echo", {"text": "hi"}), 64, 1),
        "1 MB of text": (Call("", "echo", {"text": "a line of text\n" * 66_667}), 1, 2),
        "2,000 rows": (Call("", "rows", {"count": 2000}), 1, 2),
    }
    print("| Server CPU, µs per call | transport | protocol | SDK | toolweave | ratio | in time |")
    print("|---|---|---|--:|--:|--:|--:|")
    for transport, mode in product(("stdio", "HTTP"), ("legacy", "auto")):
        async with hosted(False, transport, mode) as sdk, hosted(True, transport, mode) as ours:
            for title, case in cases.items():
                # They take turns, so that noise falls on both alike.
                rounds = [[await server_cpu(h, *case) for h in (sdk, ours)] for _ in range(ROUNDS)]
                theirs, mine = (statistics.median(r[side][0] for r in rounds) for side in (0, 1))
                in_time = statistics.median(r[1][1] / r[0][1] for r in rounds)
                figures = f"{theirs:.0f} | {mine:.0f} | {mine / theirs:.2f}x | {in_time:.2f}x"
                print(f"| {title} | {transport} | {ours.protocol_version} | {figures} |")


async def calling(folder: Path) -> None:
    for index in range(max(SIZES)):
        (folder / f"{index}.txt").write_text("hello")

    def read(index: int) -> Call:
        return Call("", "read_text_file", {"path": f"{index}.txt"})

    def write(index: int) -> Call:
        return Call("", "write_file", {"path": f"{index}.txt", "content": "hello"})

    async with (
        official("filesystem", str(folder)) as files,
        official("memory", MEMORY_FILE_PATH=str(folder / "memory.jsonl")) as memory,
    ):
        await lost_updates(files, memory, folder)
        print("| CPU µs per call | at once | SDK alone | with toolweave | added | ratio |")
        print("|---|--:|--:|--:|--:|--:|")
        ours = await woven(files)
        await cpu("client: filesystem reads over stdio", gathered(files), ours, read)
        await cpu("client: filesystem writes over stdio", gathered(files), ours, write)
        print()


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["sdk", *port]:
            run_sdk_server(int(port[0]) if port else None)
        case parts:
            if parts != ["serve"]:
                with tempfile.TemporaryDirectory() as scratch:
                    asyncio.run(calling(Path(scratch)))
            asyncio.run(serving())
