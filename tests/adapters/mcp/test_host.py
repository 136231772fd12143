"""Progress and questions, from a served tool and from a server behind it."""

from contextlib import asynccontextmanager

import anyio
import pytest
from mcp import Client, types

from support import conformance_tools
from support.mcp_helpers import batch, call, served, until
from toolweave import Context, Orchestrator, tool
from toolweave_adapters.mcp import connect, create_server, load_tools

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("mode", ["legacy", "auto"])]


@tool(writes="disk")
def copy(steps: list[int | None], context: Context) -> None:
    for done in steps:
        context.progress(f"at {done}", done, None if done is None else 10)


async def tick(context, params):
    return types.ElicitResult(action="accept", content={"call_1": True, "username": "Ada"})


async def progress_of(host, name, arguments, last):
    seen = []

    async def note(*report):
        seen.append(report)

    assert not (await host.call_tool(name, arguments, progress_callback=note)).is_error
    await until(lambda: seen and seen[-1][0] >= last)
    return seen


async def test_progress_after_an_approval_reaches_the_host_and_always_rises(mode):
    server = create_server(Orchestrator([copy]))
    async with Client(server, mode=mode, elicitation_callback=tick) as host:
        seen = await progress_of(host, "copy", {"steps": [0, 4, None, 2, 10]}, 10)
    assert [(round(done), total) for done, total, _ in seen] == [(n, 10) for n in (0, 4, 4, 4, 10)]
    assert sorted({done for done, *_ in seen}) == [done for done, *_ in seen]
    assert [message for *_, message in seen] == ["at 0", "at 4", "at None", "at 2", "at 10"]


async def test_a_flood_of_progress_is_thinned_but_ends_complete(mode):
    async with Client(create_server(Orchestrator([tool(copy, confirm=False)])), mode=mode) as host:
        seen = await progress_of(host, "copy", {"steps": [1] * 5000 + [10]}, 10)
    assert 100 <= len(seen) < 2500


async def test_run_batch_counts_its_finished_calls(mode):
    calls = batch(("copy", {"steps": [5]}), ("copy", {"steps": []}))
    async with Client(create_server(Orchestrator([tool(copy, confirm=False)])), mode=mode) as host:
        seen = await progress_of(host, "run_batch", calls, 2)
    assert seen == [(0, 2, "copy: at 5"), (1, 2, "copy finished"), (2, 2, "copy finished")]


async def test_a_servers_progress_becomes_events(mode):
    server = create_server(Orchestrator(conformance_tools.TOOLS))
    async with Client(server, mode=mode) as client:
        orchestrator = Orchestrator(await load_tools(client, trusted=True))
        async with orchestrator.start([call("test_tool_with_progress")]) as running:
            events = [event async for event in running if event.kind == "progress"]
    assert [(one.done, one.total, one.message) for one in events] == [
        (done, 100, "counting") for done in (0, 50, 100)
    ]


@asynccontextmanager
async def asking(behind):
    """A server of tools that ask questions: its own, or those of a server behind it."""
    own = create_server(Orchestrator(conformance_tools.TOOLS))
    if behind is None:
        yield own
        return
    async with served(own) as url:
        entry = {"url": url} if behind == "http" else conformance_tools.LEGACY_STDIO
        entry = entry | {"trusted": True, "askHost": True}
        async with connect({"forms": entry}, taken=["run_batch"]) as tools:
            yield create_server(Orchestrator(), servers=tools)


@pytest.mark.parametrize("behind", [None, "http", "stdio"])
async def test_a_tools_question_reaches_the_host(mode, behind):
    asked = []

    async def elicit(context, params):
        asked.append(params.message)
        return await tick(context, params)

    async with asking(behind) as server:
        async with Client(server, mode=mode, elicitation_callback=elicit) as host:
            answer = await host.call_tool("test_elicitation", {"message": "Who?"})
        async with Client(server, mode=mode) as host:
            unasked = await host.call_tool("test_elicitation", {"message": "Who?"})
    assert asked == ["The MCP server 'forms' asks: Who?" if behind else "Who?"]
    assert "Ada" in answer.content[0].text and unasked.is_error


async def test_cancelling_a_request_cancels_its_call(mode):
    states = []

    @tool(reads=[])
    async def wait() -> None:
        states.append("started")
        try:
            await anyio.sleep_forever()
        finally:
            states.append("stopped")

    async with Client(create_server(Orchestrator([wait])), mode=mode) as host:
        async with anyio.create_task_group() as group:
            group.start_soon(host.call_tool, "wait")
            await until(lambda: states)
            group.cancel_scope.cancel()
        await until(lambda: states == ["started", "stopped"])
