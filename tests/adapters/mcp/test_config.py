import json
import sys

import pytest

from support import toy_server
from toolweave_adapters.mcp._config import servers_in
from toolweave_harness.cli.mcp_config import mcp_tools, read_mcp_config
from toolweave_harness.files import InputError


def saved(tmp_path, entry):
    file = tmp_path / "mcp.json"
    file.write_text(json.dumps({"mcpServers": {"a": entry}}))
    return file


def test_other_hosts_files_are_read_as_they_are(tmp_path, monkeypatch):
    monkeypatch.setenv("FOLDER", "/data")
    monkeypatch.delenv("ABSENT", raising=False)
    servers = {
        "a": {"command": "x", "args": ["${env:FOLDER}", "${ABSENT:-b}", 80], "autoApprove": []},
        "b": {"type": "streamable-http", "serverUrl": "http://127.0.0.1:1/mcp", "env": None},
        "off": {"disabled": True, "type": "sse"},
    }
    file = tmp_path / "mcp.json"
    text = json.dumps({"theme": "dark", "mcpServers": servers}, indent=2)
    file.write_text(text, encoding="utf-8-sig", newline="\r\n")
    found = servers_in(read_mcp_config(file))
    assert list(found) == ["a", "b"]
    assert found["a"].args == ["/data", "b", "80"]
    assert found["b"].url == "http://127.0.0.1:1/mcp"


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ("x", 'expected {"mcpServers"'),
        ({}, "either a `command` or a `url`"),
        ({"url": "http://127.0.0.1:1", "type": "sse"}, "'sse' is not supported"),
        ({"url": "127.0.0.1:1"}, "must start with http"),
        ({"command": "x", "args": "-v"}, "`args`: Input should be a valid list"),
        ({"command": "x", "env": {"A": "${ABSENT}"}}, "`env.A`: the environment variable ABSENT"),
        ({"command": "x", "args": ["${workspaceFolder}"]}, "workspaceFolder is not set"),
        ({"command": "x", "trusted": "false"}, "`trusted`: Input should be a valid boolean"),
        ({"command": "x", "Declare": {}}, "did you mean 'declare'"),
        ({"command": "x", "Disabled": True}, "did you mean 'disabled'"),
        ({"command": "x", "declare": {"*": {"read_only": "no"}}}, "`declare.*.read_only`: Input"),
        ({"command": "x", "declare": {"*": {"write": "a"}}}, "no such option"),
        ({"command": "x", "declare": {"*": {"limit": {"rate": 0}}}}, "`declare.*.limit`: rate"),
    ],
)
def test_a_mistake_is_named_with_its_file(tmp_path, monkeypatch, entry, cause):
    monkeypatch.delenv("ABSENT", raising=False)
    with pytest.raises(InputError, match=r"mcp\.json: ") as caught:
        read_mcp_config(saved(tmp_path, entry))
    assert cause in str(caught.value)


@pytest.mark.anyio
async def test_a_file_can_say_trusted_prefix_and_declare(tmp_path):
    entry = {"command": sys.executable, "args": [toy_server.__file__], "trusted": True}
    declare = {"*": {"limit": {"concurrency": 2}}, "add": {"confirm": False, "timeout": 5}}
    async with mcp_tools(saved(tmp_path, entry | {"prefix": "t", "declare": declare})) as tools:
        named = {one.name: one for one in tools}
    assert named["t_order"].read_only
    assert (named["t_add"].confirm, named["t_add"].timeout) == (False, 5)
    assert named["t_add"].limits[0] is named["t_order"].limits[0]
    with pytest.raises(InputError, match="MCP server 'a': declare: 'nope' matches no tool"):
        async with mcp_tools(saved(tmp_path, entry | {"declare": {"nope": {}}})):
            pass
