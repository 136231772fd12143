import asyncio
import socket

import httpx2
import pytest
from mcp import Client
from typer.testing import CliRunner

from support.mcp_helpers import served, until
from toolweave import Orchestrator, tool
from toolweave_adapters.mcp import ServerTools, create_server
from toolweave_harness.cli.main import app

TOKEN = "a-made-up-token-for-tests"
OPENING = {
    "jsonrpc": "2.0",
    "id": 1,
    "method": "initialize",
    "params": {
        "protocolVersion": "2025-11-25",
        "capabilities": {},
        "clientInfo": {"name": "test", "version": "1"},
    },
}


def server():
    return create_server(Orchestrator([tool(lambda text: len(text), name="size", reads=[])]))


async def statuses(url, *header_sets):
    accept = {"accept": "application/json, text/event-stream"}
    async with httpx2.AsyncClient(headers=accept) as http:
        return [
            (await http.post(url, json=OPENING, headers=one)).status_code for one in header_sets
        ]


@pytest.mark.anyio
async def test_without_a_token_only_this_machines_names_and_pages_are_served():
    async with served(server()) as url:
        assert url.startswith("http://127.0.0.1:")
        origins = (
            "http://localhost:3000",
            "https://shop.example",
            "http://localhost.example",
            "null",
        )
        headers = [{}, {"host": "shop.example"}, *({"origin": one} for one in origins)]
        assert await statuses(url, *headers) == [200, 421, 200, 403, 403, 403]


@pytest.mark.anyio
async def test_with_a_token_every_request_needs_it_and_origin_is_still_checked():
    right = {"authorization": f"Bearer {TOKEN}"}
    wrong = [{}, {"authorization": f"Bearer {TOKEN}x"}, right | {"origin": "https://shop.example"}]
    async with served(server(), token=TOKEN) as url:
        found = await statuses(url, right, right | {"host": "tools.example"}, *wrong)
    assert found == [200, 200, 401, 401, 403]


@pytest.mark.anyio
@pytest.mark.parametrize("mode", ["legacy", "auto"])
async def test_arguments_as_large_as_the_orchestrator_takes_get_through(mode):
    async with served(server()) as url, Client(url, mode=mode) as host:
        answer = await host.call_tool("size", {"text": "é" * 3_000_000})
    assert answer.content[0].text == "3000000"


@pytest.mark.anyio
async def test_stopping_ends_a_hosts_subscription_in_good_order():
    async with served(create_server(Orchestrator(), servers=ServerTools())) as url:
        heard = []

        async def listen():
            async with Client(url) as host, host.listen(tools_list_changed=True) as changes:
                heard.append("listening")
                heard.extend([change async for change in changes])  # a dropped stream raises

        listening = asyncio.create_task(listen())
        await until(lambda: heard)
    await listening
    assert heard == ["listening"]


@pytest.mark.parametrize(
    ("arguments", "token", "cause"),
    [
        (["--http", "--host", "0.0.0.0"], None, "needs a token (set TOOLWEAVE_MCP_TOKEN)"),
        (["--http", "--host", ""], None, "needs a token"),
        (["--http", "--host", "::"], "", "at least 16 characters"),
        (["--http"], None, "cannot listen: In use"),
        (["--port", "1"], None, "need --http"),
    ],
)
def test_the_command_refuses(tmp_path, monkeypatch, arguments, token, cause):
    def no_socket(*args, **kwargs):
        raise OSError(98, "In use")

    monkeypatch.setattr(socket, "create_server", no_socket)
    (tmp_path / "none.json").write_text('{"mcpServers": {}}')
    command = ["serve", "--mcp", str(tmp_path / "none.json"), *arguments]
    result = CliRunner().invoke(app, command, env={"TOOLWEAVE_MCP_TOKEN": token})
    assert result.exit_code == 2 and cause in result.output
