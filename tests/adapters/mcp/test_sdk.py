"""Each of these fails if the `mcp` SDK changes a private part that `_sdk.py` relies on."""

from contextlib import ExitStack

import anyio
import pytest
from mcp import Client, StdioServerParameters
from mcp.client.oauth import BearerAuth
from mcp.client.streamable_http import streamable_http_client

from support import plain_mcp_server as plain
from support.mcp_helpers import UNASKED, call, codes, until
from toolweave import Orchestrator, tool
from toolweave_adapters.mcp import _sdk, load_tools

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize(
    "client_of",
    [
        Client,
        lambda url: Client(streamable_http_client(url)),
        lambda url: Client(url, auth=BearerAuth("made-up")),
    ],
    ids=["url", "transport", "auth"],
)
async def test_a_dead_http_server_does_not_cancel_the_clients_block(client_of):
    @tool(writes="bank", confirm=False)
    async def transfer() -> str:
        await anyio.sleep(0.05)
        return "both halves"

    with ExitStack() as server:
        web = server.enter_context(plain.over_http())
        async with client_of(web.url) as client:
            tools = await load_tools(client, declare={"get": {"reads": [], "retries": 0}})
            server.close()
            results = await Orchestrator([transfer, *tools]).run([call("transfer"), call("get")])
    assert results[0].value == "both halves"
    assert results[1].error.message == "Not run: the MCP server 'plain' cannot be reached."


async def test_a_write_to_a_server_that_has_died_is_not_run(tmp_path):
    entry = plain.entry(tmp_path)
    async with Client(
        StdioServerParameters(command=entry["command"], args=entry["args"])
    ) as client:
        tools = await load_tools(client, declare=UNASKED)
        assert codes(await Orchestrator(tools).run([call("die")])) == ["outcome_unknown"]
        await until(lambda: _sdk.is_closed(client))
        [result] = await Orchestrator(tools).run([call("put")])
    assert result.error.message.startswith("Not run")


async def test_the_users_own_calls_keep_the_sdks_output_check():
    with plain.over_http() as web:
        async with Client(web.url) as client:
            orchestrator = Orchestrator(await load_tools(client, trusted=True))
            assert codes(await orchestrator.run([call("price", value="free")])) == [None]
            with pytest.raises(RuntimeError, match="Invalid structured content"):
                await client.call_tool("price", {"value": "free"})
