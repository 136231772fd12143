"""`connect` in a host that outlives its servers."""

import asyncio
import os
import signal
import sys

import anyio
import pytest
from mcp import Client
from mcp.client.oauth import BearerAuth

from support import plain_mcp_server as plain
from support.mcp_helpers import UNASKED, call, codes, served, until
from toolweave import Orchestrator, tool
from toolweave_adapters.mcp import _connection, connect, create_server

pytestmark = pytest.mark.anyio


def log(folder):
    return (folder / "log").read_text().split() if (folder / "log").exists() else []


def names(tools):
    return [one.name for one in tools]


@pytest.fixture
def long_hold(monkeypatch):
    """A write of unknown outcome keeps its keys until its end is known, not for a few seconds."""
    monkeypatch.setattr("toolweave._scheduling.gate.STOP_GRACE", 600)


@pytest.fixture
def web():
    with plain.over_http() as state:
        state.config = {"web": {"url": state.url, "trusted": True, "declare": UNASKED}}
        yield state


async def test_a_server_that_dies_is_restarted_and_the_write_is_not_repeated(tmp_path, long_hold):
    declare = UNASKED | {"die": {"idempotent": True}}
    async with connect({"a": plain.entry(tmp_path, declare=declare)}) as tools:
        orchestrator = Orchestrator(tools)
        assert codes(await orchestrator.run([call("die")])) == ["outcome_unknown"]
        # Nothing of the dead process still runs, so its claims are free at once.
        assert codes(await orchestrator.run([call("put")], timeout=20)) == [None]
    assert log(tmp_path) == ["start", "die", "start", "put"]


async def test_a_death_between_calls_costs_no_call(tmp_path):
    async with connect({"a": plain.entry(tmp_path)}) as tools:
        orchestrator = Orchestrator(tools)
        [first] = await orchestrator.run([call("get")])
        os.kill(int(first.value), signal.SIGKILL)
        await until(lambda: log(tmp_path).count("start") == 2)
        [second] = await orchestrator.run([call("put")])
    assert second.ok and second.value != first.value
    with pytest.raises(ProcessLookupError):
        os.kill(int(second.value), 0)


async def test_restarts_slow_down_and_calls_do_not_wait_for_a_distant_one(tmp_path, monkeypatch):
    delays, grow = [], _connection._next_delay
    monkeypatch.setattr(_connection, "FIRST_DELAY", 0.01)

    def next_delay(delay):
        delays.append(delay)
        return grow(delay) if len(delays) < 4 else 600

    monkeypatch.setattr(_connection, "_next_delay", next_delay)
    async with connect({"a": plain.entry(tmp_path)}) as tools:
        (tmp_path / "broken").touch()
        await Orchestrator(tools).run([call("die")])
        await until(lambda: len(delays) == 5)
        [result] = await Orchestrator(tools).run([call("put")], timeout=20)
    assert delays == [0, 0.01, 0.02, 0.04, 600] and grow(600) == 30
    assert result.error.message == "Not run: the MCP server 'a' cannot be reached."
    assert log(tmp_path) == ["start", "die", *["broken"] * 4]


async def test_a_cancelled_write_keeps_its_claims_until_the_server_answers(tmp_path, long_hold):
    async with connect({"a": plain.entry(tmp_path)}) as tools:
        orchestrator = Orchestrator(tools)
        async with orchestrator.start([call("put", until=str(tmp_path / "go"))]) as batch:
            await until(lambda: "put" in log(tmp_path))
            batch.cancel()
        assert codes(batch.results) == ["outcome_unknown"]
        later = asyncio.create_task(orchestrator.run([call("get")], timeout=20))
        await anyio.sleep(0.1)
        (tmp_path / "go").touch()
        assert codes(await later) == [None]
    assert log(tmp_path) == ["start", "put", "done", "get"]


async def test_a_server_that_does_not_start_leaves_the_others_and_joins_later(tmp_path):
    (late := tmp_path / "late").mkdir()
    (late / "broken").touch()
    config = {
        "late": plain.entry(late, includeTools=["get", "put"]),
        "early": plain.entry(tmp_path, includeTools=["get"]),
    }
    with pytest.warns(UserWarning, match="'late' did not start"):
        async with connect(config) as tools:
            assert (names(tools), list(tools.failures)) == (["get"], ["late"])
            [early] = tools
            (late / "broken").unlink()
            await until(lambda: len(tools) == 3)
            # The name that a conversation already knows stays with its tool.
            assert names(tools) == ["put", "late_get", "get"] and tools[2] is early
            assert not tools.failures


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ({"command": "./no-such-program"}, "did not start: FileNotFoundError"),
        ({"command": sys.executable, "args": ["-c", "pass"]}, "did not start: .*closed"),
    ],
)
async def test_with_no_tools_at_all_the_failure_is_raised(entry, cause):
    with pytest.raises(ConnectionError, match=f"'broken' {cause}"):
        async with connect({"broken": entry}):
            pass


async def test_a_silent_server_is_not_waited_for():
    silent = {"command": sys.executable, "args": ["-c", "import sys; sys.stdin.read()"]}
    with pytest.warns(UserWarning, match=r"'silent' did not answer within 0\.2 s"):
        async with connect({"silent": silent}, taken=["mine"], timeout=0.2) as tools:
            assert tools == []


async def test_a_changed_list_is_followed_and_stale_tools_do_not_run(tmp_path):
    declare = UNASKED | {"die": {"timeout": 1}}
    config = {"a": plain.entry(tmp_path, declare=declare, excludeTools=["die", "pr*"])}
    async with connect(config) as tools:
        before, heard = Orchestrator(tools), []
        tools.subscribe(lambda: heard.append(names(tools)))
        await before.run([call("relist", value=[["get", False], ["new", True], ["prune", False]])])
        await until(lambda: heard)
        assert heard == [["relist", "get", "new"]] and tools[0] is before.tools["relist"]
        assert [one.read_only for one in tools] == [False, False, True]
        [gone], [changed] = [await before.run([call(name)]) for name in ("put", "get")]
        assert "no longer offers" in gone.error.message and "changed" in changed.error.message
        assert codes(await before.with_tools(tools).run([call("get"), call("new")])) == [None] * 2
    assert log(tmp_path) == ["start", "relist", "get", "new"]


@pytest.mark.parametrize("mode", ["legacy", "auto"])
async def test_changes_pass_through_two_servers_to_a_host(tmp_path, mode):
    heard = []

    async def on_message(message):
        heard.append(message)

    async with (
        connect({"a": plain.entry(tmp_path)}) as tools,
        served(create_server(Orchestrator(), servers=tools)) as url,
        Client(url, mode=mode, message_handler=on_message) as host,
        connect({"front": {"url": url}}) as outer,  # it listens as 2026-07-28 asks
    ):
        assert host.server_capabilities.tools.list_changed
        await host.call_tool("relist", {"value": [["new", True]]})
        await until(lambda: names(outer) == ["relist", "new", "run_batch"])
        assert not (await host.call_tool("new")).is_error
        if mode == "legacy":
            await until(lambda: heard)
            assert heard[0].method == "notifications/tools/list_changed"


@pytest.mark.parametrize("status", [404, 400])
async def test_an_expired_session_is_renewed_once_and_each_call_runs_once(web, status):
    web.config["web"]["declare"] = {
        "put": {"confirm": False, "writes": lambda args: "n" * args.get("value")}
    }
    web.plain.tools[0]["inputSchema"]["properties"] = {"value": {"type": "integer"}}
    async with connect(web.config) as tools:
        web.session, web.expired_status = "second", status
        results = await Orchestrator(tools).run([call("put", value=n) for n in range(1, 7)])
    assert codes(results) == [None] * 6
    assert web.log == ["start", "start", *["put"] * 6]


async def test_an_http_server_is_used_again_as_soon_as_it_is_back(free_port):
    port, server = free_port(), create_server(Orchestrator([tool(lambda: 7, name="n", reads=[])]))
    config = {"a": {"url": f"http://127.0.0.1:{port}/mcp", "declare": UNASKED}}
    with pytest.warns(UserWarning, match="did not start"):
        async with connect(config, taken=["mine"]) as tools:
            async with served(server, port):
                await until(lambda: tools)
            [down] = await Orchestrator(tools).run([call("n")])
            async with served(server, port):
                [back] = await Orchestrator(tools).run([call("n")])
    assert (down.error.message[:7], back.value) == ("Not run", "7")


async def test_an_auth_provider_logs_in_to_its_own_server_only(web):
    token = "a-made-up-token-for-tests"
    server = create_server(Orchestrator([tool(lambda: 7, name="n", reads=[])]))
    async with served(server, token=token) as url:
        config = web.config | {"mine": {"url": url, "trusted": True, "oauth": {"enabled": True}}}
        async with connect(config, auth={"mine": BearerAuth(token)}) as tools:
            assert codes(await Orchestrator(tools).run([call("n"), call("get")])) == [None, None]
        with pytest.raises(ConnectionError, match="HTTP 401"):
            async with connect({"mine": {"url": url}}):
                pass
    assert not any("authorization" in headers for headers in web.headers)
    with pytest.raises(TypeError, match="a provider for each server"):
        async with connect(web.config, auth=BearerAuth(token)):
            pass
    with pytest.raises(ValueError, match="names no server: wbe"):
        async with connect(web.config, auth={"wbe": BearerAuth(token)}):
            pass


async def test_an_answer_of_several_megabytes_arrives(web):
    async with connect(web.config) as tools:
        [result] = await Orchestrator(tools).run([call("price", value="9" * 3_000_000)])
    assert len(result.value["price"]) == 3_000_000
