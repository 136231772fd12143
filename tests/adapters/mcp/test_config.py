import json
import os
from pathlib import Path

import pytest

from support import plain_mcp_server as plain
from toolweave_adapters.mcp import connect
from toolweave_adapters.mcp._config import servers_in
from toolweave_harness.cli.mcp_config import mcp_tools
from toolweave_harness.files import InputError

URL = "http://127.0.0.1:1/mcp"  # only ever read, never connected to


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    monkeypatch.setenv("COLOUR", "teal")
    monkeypatch.delenv("ABSENT", raising=False)


def saved(tmp_path, entry):
    file = tmp_path / "mcp.json"
    file.write_text(json.dumps({"mcpServers": {"a": entry}}))
    return file


def test_a_vs_code_file_with_comments_variables_and_an_env_file(tmp_path):
    (tmp_path / ".vscode").mkdir()
    dotenv = '# keys\nexport A="one two"\n\nB=from-file # note\nC=pa$$word\n'
    (tmp_path / ".env").write_text(dotenv, encoding="utf-8-sig", newline="\r\n")
    text = """{
      // for local runs
      "inputs": [],
      "servers": {
        "a": {
          "type": "stdio", /* the default */
          "command": "${userHome}${/}run",
          "args": ["${workspaceFolder}/src", "${workspaceFolderBasename}", "a//b,]", 80,],
          "envFile": "${workspaceFolder}/.env",
          "env": {"B": "${env:COLOUR}", "D": null, "E": true},
          "dev": {"watch": "*.py"},
        },
      },
    }"""
    (tmp_path / ".vscode/mcp.json").write_text(text, encoding="utf-8-sig", newline="\r\n")
    server = servers_in(tmp_path / ".vscode/mcp.json")["a"]
    assert (server.command, server.cwd) == (str(Path.home() / "run"), str(tmp_path))
    assert server.args == [f"{tmp_path}/src", tmp_path.name, "a//b,]", "80"]
    assert server.env == {"A": "one two", "B": "teal", "C": "pa$$word", "E": "true"}


def test_variables_without_braces_are_filled_in_unless_they_are_a_shells_or_a_passwords():
    env = {"A": "$COLOUR", "B": "pa$word", "C": "$2b$10$ABSENT", "D": "${ABSENT:-b}"}
    entry = {"command": "sh", "args": ["-c", "echo $COLOUR $ABSENT $A ${1%.*}"], "env": env}
    server = servers_in({"a": entry})["a"]
    assert server.env == env | {"A": "teal", "D": "b"}
    assert server.args[1] == "echo teal $ABSENT $A ${1%.*}"


@pytest.mark.parametrize(
    ("entry", "seconds"),
    [({"timeout": 30000, "trust": True}, 30), ({"timeout": 60, "autoApprove": []}, 60)],
    ids=["gemini", "cline"],
)
def test_a_timeout_is_read_in_its_hosts_unit(entry, seconds):
    server = servers_in({"a": {"httpUrl": URL, **entry}})["a"]
    assert (server.url, server.defaults, server.trusted) == (URL, {"timeout": seconds}, False)


@pytest.mark.parametrize(
    ("entry", "settings"),
    [
        ({"disabled": True, "type": "sse", "unheard_of": 1}, {}),
        ({"Disabled": True}, {}),
        ({"enabled": False}, {}),
        ({}, {"mcp": {"excluded": ["a"]}}),
        ({}, {"mcp": {"allowed": ["b"]}}),
        ({}, {"excludeMCPServers": ["a"]}),
        ({}, {"disabledMcpjsonServers": ["a"]}),
        ({}, {"projects": {os.getcwd(): {"disabledMcpServers": ["a"]}}}),
    ],
)
def test_every_way_of_switching_a_server_off(entry, settings):
    servers = {"a": {"command": "x", **entry}, "b": {"command": "x", "type": "local"}}
    assert list(servers_in({"theme": "dark", "mcpServers": servers, **settings})) == ["b"]


@pytest.mark.parametrize(
    ("entry", "settings"),
    [
        ({"excludeTools": ["wipe", "drop"]}, {}),
        ({"exclude_tools": ["wipe"], "disabledTools": ["dr*"]}, {}),
        ({"excludedTools": ["wipe", "drop"], "tools": ["*"]}, {}),
        ({"tools": ["look"]}, {}),
        ({"includeTools": ["look", "wipe"], "enabled_tools": ["look", "drop"]}, {}),
        ({}, {"tools": {"exclude": ["run_shell_command", "wipe", "a__drop"]}}),
        ({}, {"permissions": {"deny": ["Bash(rm:*)", "mcp__a__wipe", "mcp__a__d*", "mcp__b"]}}),
    ],
)
def test_every_way_of_switching_a_tool_off(entry, settings):
    server = servers_in({"mcpServers": {"a": {"command": "x", **entry}}, **settings})["a"]
    assert [name for name in ("look", "wipe", "drop") if server.offers("a", name)] == ["look"]


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ("x", 'expected {"mcpServers"'),
        ({}, "either a `command` or a `url`"),
        ({"url": URL, "type": "sse"}, "'sse' is not supported"),
        ({"url": "127.0.0.1:1"}, "must start with http"),
        ({"url": URL, "oauth": {"clientId": "x"}}, "`oauth` is not supported"),
        ({"url": URL, "headersHelper": "./get"}, "`headersHelper` is not supported"),
        ({"url": URL, "headers": {"A": "Bearer $ABSENT"}}, "variable ABSENT is not set"),
        ({"command": "x", "args": "-v"}, "'a': `args` must be a list"),
        ({"command": "x", "env": {"A": "${ABSENT}"}}, "`env.A`: the environment variable ABSENT"),
        ({"command": "x", "env": {"A": "${input:api-key}"}}, "fill in ${input:api-key}"),
        ({"command": "x", "args": ["${command:pickFolder}"]}, "fill in ${command:pickFolder}"),
        ({"command": "x", "envFile": "nowhere.env"}, "nowhere.env: cannot be read"),
        ({"command": "x", "envFile": "mcp.json"}, "line 1 is not NAME=VALUE"),
        ({"command": "x", "sandboxEnabled": True}, "`sandboxEnabled` is not supported"),
        ({"command": "x", "trusted": "false"}, "`trusted` must be true or false"),
        ({"command": "x", "enabled": "no"}, "`enabled` must be true or false"),
        ({"command": "x", "exludeTools": ["a"]}, "did you mean `excludeTools`?"),
        ({"command": "x", "timeout": 30}, "write 30000"),
        ({"command": "x", "declare": {"*": {"limit": {"rate": 0}}}}, "`declare.*.limit`: rate"),
        ({"command": "x", "declare": {"*": {"limit": {"rat": 1}}}}, "'rat'"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(tmp_path, entry, cause):
    with pytest.raises(ValueError) as caught:
        servers_in(saved(tmp_path, entry))
    assert cause in str(caught.value)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "is empty"),
        ('{"a": {\n"command": "C:\\Users"}}', 'on line 2 after the key "command": Invalid .escape'),
        ('// x\n{"a": {"command": "x" "args": []}}', 'JSON after the key "command": Expecting'),
        ('{"a": {"command": "x"}, "a": {"command": "y"}}', "'a' appears twice"),
    ],
)
def test_a_broken_file_is_refused_with_the_place(tmp_path, text, cause):
    (tmp_path / "mcp.json").write_text(text)
    with pytest.raises(ValueError, match=cause):
        servers_in(tmp_path / "mcp.json")


@pytest.mark.anyio
async def test_a_file_can_say_trusted_prefix_and_declare(tmp_path):
    declare = {"*": {"limit": {"concurrency": 2}}, "put": {"confirm": False, "timeout": 5}}
    entry = plain.entry(tmp_path, prefix="t", declare=declare, timeout=9000)
    async with connect(saved(tmp_path, entry)) as tools:
        named = {one.name: one for one in tools}
    assert (named["t_get"].read_only, named["t_get"].timeout) == (True, 9)
    assert (named["t_put"].confirm, named["t_put"].timeout) == (False, 5)
    assert named["t_put"].limits[0] is named["t_get"].limits[0]


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("more", "cause"),
    [
        ({"declare": {"nope": {}}}, "declare: 'nope' matches no tool"),
        ({"declare": {"put": {"read_only": "no"}}}, "declare: 'put': .*read_only"),
        ({"declare": {"put": {"write": "a"}}}, "declare: 'put': .*no option 'write'"),
        ({"excludeTools": ["dye"]}, "the excluded 'dye' matches no tool; the tools are: put, die"),
    ],
)
async def test_a_command_names_the_file_and_the_server(tmp_path, more, cause):
    with pytest.raises(InputError, match=rf"mcp\.json: MCP server 'a': {cause}"):
        async with mcp_tools(saved(tmp_path, plain.entry(tmp_path, **more))):
            pass


@pytest.mark.anyio
async def test_a_command_says_which_server_did_not_start(tmp_path, capsys):
    async with mcp_tools(saved(tmp_path, {"command": "./no-such-program"}), taken=["mine"]):
        assert capsys.readouterr().err.startswith("warning: MCP server 'a' did not start")
