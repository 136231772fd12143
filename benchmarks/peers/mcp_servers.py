"""Concurrent edits on the official MCP servers, and the CPU that toolweave adds to an MCP call."""

import asyncio
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import Any

from mcp import Client, StdioServerParameters, types
from mcp.server import Server

from toolweave import Call, Orchestrator, tool
from toolweave_adapters.mcp import create_server, load_tools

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
                started = time.process_time()
                for _ in range(repeats):
                    answers: Any = await way(calls)
                times.append((time.process_time() - started) / repeats / size * 1e6)
                assert all(one.ok if hasattr(one, "ok") else not one.is_error for one in answers)
        before, after = map(statistics.median, spent)
        figures = f"{before:.0f} | {after:.0f} | {after - before:.0f} | {after / before:.2f}x"
        print(f"| {title} | {size} | {figures} |")


async def echo(n: int) -> int:
    return n


def bare_server() -> Server[Any]:
    """The least that the SDK can do: no validation, no order."""

    async def list_tools(context: object, params: object) -> types.ListToolsResult:
        return types.ListToolsResult(
            tools=[types.Tool(name="echo", input_schema={"type": "object"})]
        )

    async def call_tool(context: object, params: Any) -> types.CallToolResult:
        value = await echo(**params.arguments)
        return types.CallToolResult(content=[types.TextContent(text=str(value))])

    return Server("bare", on_list_tools=list_tools, on_call_tool=call_tool)


async def main(folder: Path) -> None:
    for index in range(max(SIZES)):
        (folder / f"{index}.txt").write_text("hello")

    def read(index: int) -> Call:
        return Call("", "read_text_file", {"path": f"{index}.txt"})

    def write(index: int) -> Call:
        return Call("", "write_file", {"path": f"{index}.txt", "content": "hello"})

    def ask(index: int) -> Call:
        return Call("", "echo", {"n": index})

    served = create_server(Orchestrator([tool(echo, reads="row:{n}")]))
    async with (
        official("filesystem", str(folder)) as files,
        official("memory", MEMORY_FILE_PATH=str(folder / "memory.jsonl")) as memory,
        Client(bare_server(), mode="legacy") as bare,
        Client(served, mode="legacy") as host,
    ):
        await lost_updates(files, memory, folder)
        print("| CPU µs per call | at once | SDK alone | with toolweave | added | ratio |")
        print("|---|--:|--:|--:|--:|--:|")
        ours = await woven(files)
        await cpu("client: filesystem reads over stdio", gathered(files), ours, read)
        await cpu("client: filesystem writes over stdio", gathered(files), ours, write)
        await cpu("server and its host, in one process", gathered(bare), gathered(host), ask)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run(main(Path(scratch)))
