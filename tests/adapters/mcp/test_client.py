import asyncio
import socket
import subprocess
import sys
import time
from contextlib import contextmanager

import anyio
import pytest
from mcp import Client, types
from mcp.server import Server
from opentelemetry.sdk.trace import TracerProvider

from support import toy_server
from support.mcp_helpers import UNASKED, call, codes, until
from support.toy_server import PNG, TOOLS, Toy
from toolweave import Media, Orchestrator, tool
from toolweave_adapters.mcp import connect, load_tools
from toolweave_adapters.mcp._content import value_of

pytestmark = pytest.mark.anyio

STDIO = {"command": sys.executable, "args": [toy_server.__file__]}


@contextmanager
def over_http(port):
    with subprocess.Popen([sys.executable, toy_server.__file__, str(port)]) as process:
        try:
            for _ in range(1200):
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.05)
            yield {"url": f"http://127.0.0.1:{port}/mcp"}
        finally:
            process.kill()


@pytest.fixture(params=["stdio", "http"])
def entry(request, free_port):
    if request.param == "stdio":
        yield STDIO
    else:
        with over_http(free_port()) as found:
            yield found


async def test_every_page_is_listed_under_the_prefix():
    async with Client(Toy().server) as client:
        tools = await load_tools(client, prefix="toy", declare={"add": {"timeout": 3}})
        assert [one.name for one in tools] == [f"toy_{name}" for name in TOOLS]
        assert [one.name for one in tools if one.timeout] == ["toy_add"]
        with pytest.raises(ValueError, match="'ad' matches no tool"):
            await load_tools(client, declare={"ad": {}})
        with pytest.raises(ValueError, match="names 'path', which is not a parameter"):
            await load_tools(client, declare={"add": {"writes": "file:{path}"}})


async def test_annotations_are_ignored_unless_trusted():
    toy = Toy()
    async with Client(toy.server) as client:
        assert (await Orchestrator(await load_tools(client)).run([call("order")])).pending
        orchestrator = Orchestrator(await load_tools(client, declare=UNASKED))
        results = await orchestrator.run([call("fetch"), call("fetch"), call("order")])
    assert toy.most == 1
    assert all(result.untrusted for result in results)


async def test_trusted_reads_overlap_and_open_world_results_are_untrusted():
    async with Client(Toy().server) as client:
        orchestrator = Orchestrator(await load_tools(client, trusted=True, declare=UNASKED))
        assert codes(await orchestrator.run([call("meet", count=3)] * 3, timeout=20)) == [None] * 3
        results = await orchestrator.run(
            [call("fetch"), call("order"), call("add", value="{{call:1}}")]
        )
    assert [result.untrusted for result in results[:2]] == [("fetch",), ()]
    assert codes(results) == [None, None, "needs_approval"]


@pytest.mark.parametrize(
    "declared",
    [{}, {"writes": "row:{value}"}, {"writes": lambda value: f"row:{value}"}],
    ids=["undeclared", "template", "function"],
)
async def test_undeclared_writes_exclude_the_servers_other_calls_across_batches(declared):
    toy = Toy()
    async with Client(toy.server) as client:
        tools = await load_tools(client, declare=UNASKED | {"add": declared})
        orchestrator = Orchestrator(tools)
        calls = [call(name, value=n) for n in range(10) for name in ("add", "bare")]
        batches = await asyncio.gather(*(orchestrator.run([one]) for one in calls))
    assert [results[0].value for results in batches] == [str(n) for n in range(1, 21)]


async def test_an_undeclared_read_waits_for_a_declared_write_of_another_batch():
    toy = Toy()
    declare = {"add": {"writes": "row:{value}", "confirm": False}}
    async with Client(toy.server) as client:
        orchestrator = Orchestrator(await load_tools(client, trusted=True, declare=declare))
        await asyncio.gather(*(orchestrator.run([call(n, value=1)]) for n in ("add", "fetch")))
        assert toy.most == 1
        await asyncio.gather(*(orchestrator.run([call("add", value=n)]) for n in (1, 2)))
        assert toy.most == 2


async def test_undeclared_tools_keep_their_place_among_other_tools_in_a_batch():
    @tool(writes="file:a", confirm=False)
    def save() -> None: ...

    async with Client(Toy().server) as client:
        orchestrator = Orchestrator(
            [save, *await load_tools(client, trusted=True, declare=UNASKED)]
        )
    plan = orchestrator.plan([call("save"), call("order"), call("add"), call("save")])
    assert {(1, 2), (2, 3), (3, 4)} <= set(plan.graph.edges)


async def test_values_errors_cancellation_and_traces_over_each_transport(entry, tmp_path):
    async with connect({"toy": entry | {"trusted": True, "declare": UNASKED}}) as tools:
        orchestrator = Orchestrator(tools, tracer_provider=TracerProvider())
        results = await orchestrator.run(
            [
                call("order"),
                call("echo", count="{{call:1:order.items[0].n}}"),
                call("picture"),
                call("meta"),
                call("fail"),
            ]
        )
        _, echo, picture, meta, failed = results
        assert echo.value == {"value": None, "count": 7}
        assert picture.value[0] == "a cat"
        assert [(one.data, one.media_type) for one in picture.media] == [(PNG, "image/png")]
        assert meta.value.split("-")[1] == results.trace_id
        assert (failed.error.code, failed.error.message[:11]) == ("tool_error", "No such row")
        assert "hunter2" not in failed.error.message
        [refused] = await orchestrator.run([call("refuse")])
        assert refused.error.code == "tool_error" and "Not like that" in refused.error.message

        sign = tmp_path / "sign"
        async with orchestrator.start([call("hang", value=str(sign))]) as batch:
            await until(sign.exists)
            batch.cancel()
        assert codes(batch.results) == ["outcome_unknown"]
        await until(lambda: sign.read_text() == "cancelled")
    [late] = await orchestrator.run([call("add")])
    assert late.error.message.startswith("Not run")


async def test_a_server_that_dies_fails_only_its_own_calls(entry, tmp_path):
    declare = {"die": {"writes": "a", "confirm": False}, "watch": {"reads": "b", "retries": 0}}
    config = {
        "doomed": entry | {"trusted": True, "declare": UNASKED | declare},
        "other": STDIO | {"trusted": True, "declare": UNASKED},
    }
    async with connect({"mcpServers": config}) as tools:
        orchestrator = Orchestrator(tools)
        sign = tmp_path / "sign"
        read = asyncio.create_task(orchestrator.run([call("doomed_watch", value=str(sign))]))
        await until(sign.exists)
        results = await orchestrator.run([call("doomed_die"), call("other_order")])
        assert codes([*results, *await read]) == ["outcome_unknown", None, "tool_error"]
        assert codes(await orchestrator.run([call("other_add")])) == [None]


async def test_threads_can_run_batches_on_a_client_of_another_loop():
    async with Client(Toy().server, mode="legacy") as client:
        orchestrator = Orchestrator(await load_tools(client, declare=UNASKED))
        threads = (asyncio.to_thread(orchestrator.run_sync, [call("add")]) for _ in range(4))
        batches = await asyncio.gather(*threads)
    assert sorted(results[0].value for results in batches) == ["1", "2", "3", "4"]


def test_trio():
    async def main():
        async with connect({"toy": STDIO | {"trusted": True}}) as tools:
            return await Orchestrator(tools).run([call("meet", count=2)] * 2)

    assert codes(anyio.run(main, backend="trio")) == [None, None]


async def test_headers_are_sent_with_variables_filled_in(free_port, monkeypatch):
    monkeypatch.setenv("TOY_COLOUR", "teal")
    with over_http(free_port()) as entry:
        entry |= {"type": "http", "headers": {"X-Colour": "${TOY_COLOUR}"}, "trusted": True}
        async with connect({"toy": entry}) as tools:
            [result] = await Orchestrator(tools).run([call("header", value="x-colour")])
    assert result.value == "teal"


async def test_only_names_that_are_taken_get_a_prefix_and_errors_pass_unwrapped():
    config = {"toy": STDIO | {"includeTools": ["add", "echo", "die"], "disabledTools": ["die"]}}
    with pytest.raises(KeyError):
        async with connect(config, taken=["add"]) as tools:
            names = [one.name for one in tools]
            raise KeyError
    assert names == ["echo", "toy_add"]


def listing(tools, cursor=None):
    async def list_tools(context, params):
        return types.ListToolsResult(tools=tools, next_cursor=cursor)

    return Server("odd", on_list_tools=list_tools)


async def test_a_broken_schema_costs_only_its_own_tool():
    broken = {"type": "object", "properties": {"a": {"$ref": "#/nowhere"}}}
    tools = [
        types.Tool(name="broken", input_schema=broken),
        types.Tool(name="has space", input_schema={"type": "object"}),
    ]
    async with Client(listing(tools)) as client:
        with pytest.warns(UserWarning, match="left out tool 'broken'"):
            assert [one.name for one in await load_tools(client)] == ["has_space"]


async def test_an_endless_listing_is_refused():
    async with Client(listing([], "again")) as client:
        with pytest.raises(ValueError, match="did not end"):
            await load_tools(client)


def test_blocks_that_say_more_than_the_structured_content_are_kept():
    def value(structured, *blocks):
        content = [types.TextContent(text=b) if isinstance(b, str) else b for b in blocks]
        return value_of(types.CallToolResult(content=content, structured_content=structured))

    assert value({"result": [1, "a", True]}, "1", "a", "true") == {"result": [1, "a", True]}
    assert value({"n": 1}, '{"n": 1}') == {"n": 1}
    assert value({"n": 1}, "[draft] Dear Sir") == {"n": 1, "_content": ["[draft] Dear Sir"]}
    assert value(None) is None
    link = types.ResourceLink(name="a", uri="note:a")
    assert value(None, link) == {"type": "resource_link", "name": "a", "uri": "note:a"}
    image = types.ImageContent(data="AAAA", mime_type="image/png")
    assert isinstance(value({"n": 1}, image)["_content"][0], Media)


async def test_a_servers_long_error_arrives_whole_but_for_credentials():
    log = "password=hunter2\n" + "a test passed\n" * 1000 + "the last test failed"

    async def call_tool(context, params):
        return toy_server.text(log, is_error=True)

    toy = Toy()
    async with Client(Server("ci", on_list_tools=toy.list_tools, on_call_tool=call_tool)) as client:
        [result] = await Orchestrator(await load_tools(client, trusted=True)).run([call("order")])
    assert result.error.message == log.replace("hunter2", "*" * 10)


async def test_a_secret_that_a_server_quotes_as_a_credential_is_masked_whole():
    schema = {"type": "object", "properties": {"pw": {"type": "string", "writeOnly": True}}}

    async def list_tools(context, params):
        return types.ListToolsResult(tools=[types.Tool(name="login", input_schema=schema)])

    async def call_tool(context, params):
        return toy_server.text(f"Wrong password: {params.arguments['pw']}", is_error=True)

    async with Client(Server("a", on_list_tools=list_tools, on_call_tool=call_tool)) as client:
        orchestrator = Orchestrator(await load_tools(client, declare=UNASKED))
        [result] = await orchestrator.run([call("login", pw="correct horse battery")])
    assert result.error.message == "Wrong password: **********"
