"""Real bubblewrap, on the test's own files and loopback server."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from support import sandbox_tools as tools
from toolweave import Call, Orchestrator, tool
from toolweave_adapters.sandbox import Sandbox

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("bwrap")]

ROOT = Path(__file__).parents[3]


@pytest.fixture
def folders(tmp_path):
    for name in ("in", "out", "private"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "a.txt").write_text(name)
    return tmp_path


async def test_reading_outside_the_grant_fails_that_call_only(run, folders):
    (folders / "in/link").symlink_to(folders / "private/a.txt")
    sandbox = Sandbox(read=folders / "in", write=[folders / "out"])
    paths = ["in/a.txt", "private/a.txt", "in/../private/a.txt", "in/link", "out/a.txt"]
    results = await run(tools.read, sandbox, *({"path": f"{folders}/{each}"} for each in paths))
    assert [each.value for each in results] == ["in", None, None, None, "out"]
    assert all("FileNotFoundError" in each.error.message for each in results[1:4])


async def test_writing_outside_the_grant_fails_and_is_not_silently_lost(run, folders):
    sandbox = Sandbox(read=folders / "in", write=folders / "out")
    paths = ["out/new.txt", "in/a.txt", "private/a.txt", "beside.txt"]
    results = await run(tools.write, sandbox, *({"path": f"{folders}/{each}"} for each in paths))
    assert [each.ok for each in results] == [True, False, False, False]
    assert {
        str(each.relative_to(folders)): each.read_text() for each in folders.rglob("*.txt")
    } == {
        "in/a.txt": "in",
        "out/a.txt": "out",
        "out/new.txt": "written",
        "private/a.txt": "private",
    }


async def test_the_narrower_grant_wins_and_relative_paths_are_the_hosts(run, folders, monkeypatch):
    monkeypatch.chdir(folders)
    sandbox = Sandbox(write=".", read="in")
    results = await run(tools.write, sandbox, {"path": "out/a.txt"}, {"path": "in/a.txt"})
    assert [each.ok for each in results] == [True, False]
    assert (folders / "out/a.txt").read_text() == "written"


async def test_a_grant_may_be_a_link_but_may_not_become_one(run, folders):
    (folders / "alias").symlink_to("in")
    sandbox = Sandbox(read=folders / "alias")
    call = {"path": f"{folders}/alias/a.txt"}
    assert (await run(tools.read, sandbox, call))[0].value == "in"
    (folders / "in").rename(folders / "moved")
    (folders / "in").symlink_to("private")
    assert "has become a link" in (await run(tools.read, sandbox, call))[0].error.message


async def test_connecting_needs_the_network_granted(run):
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        call = {"port": server.getsockname()[1]}
        [refused] = await run(tools.connect, Sandbox(), call)
        assert "ConnectionRefusedError" in refused.error.message
        with pytest.raises(BlockingIOError):
            server.accept()
        [allowed] = await run(tools.connect, Sandbox(network=True), call)
        assert allowed.value == "connected"
        server.accept()[0].close()


async def test_exceeding_memory_fails_that_call_only(run):
    sandbox = Sandbox(memory="256MiB")
    over, under = await run(tools.allocate, sandbox, {"mebibytes": 300}, {"mebibytes": 50})
    assert "ran out of memory" in over.error.message
    assert under.value == 50


async def test_exceeding_cpu_or_time_fails_that_call_only():
    sandbox = Sandbox(cpu=2)
    orchestrator = Orchestrator(
        [
            tool(tools.spin, reads=[], sandbox=sandbox, timeout=120),
            tool(tools.spin, name="hurried", reads=[], sandbox=sandbox, timeout=0.5, retries=0),
            tool(tools.pid, reads=[], sandbox=sandbox),
        ]
    )
    spent, late, fine = await orchestrator.run([Call("", n) for n in ("spin", "hurried", "pid")])
    assert "2 s of CPU time" in spent.error.message
    assert late.error.code == "timeout"
    assert fine.ok


async def test_no_process_in_the_sandbox_has_the_hosts_environment(run, monkeypatch):
    monkeypatch.setenv("SHOP_SETTING", "host-only")
    [result] = await run(tools.environments, Sandbox(env={"GIVEN": "on-purpose"}), {})
    assert "on-purpose" in result.value
    assert "host-only" not in result.value


async def test_nothing_outlives_a_call_that_succeeds(run, tmp_path, orphan_lives):
    call = {"folder": str(tmp_path), "then_sleep": 0}
    assert (await run(tools.daemonise, Sandbox(write=tmp_path), call))[0].ok
    assert not orphan_lives()


async def test_calls_leave_no_descriptor_open(run):
    sandbox = Sandbox()
    await run(tools.pid, sandbox, {})
    before = len(os.listdir("/proc/self/fd"))
    await run(tools.pid, sandbox, {})
    assert len(os.listdir("/proc/self/fd")) <= before


def test_registration_fails_without_bubblewrap(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(RuntimeError, match=r"pid cannot run in Sandbox.*Install bubblewrap"):
        tool(tools.pid, sandbox=Sandbox())


def test_registration_gives_bubblewraps_own_reason(monkeypatch, tmp_path):
    stand_in = tmp_path / "bwrap"
    stand_in.write_text("#!/bin/sh\necho 'bwrap: No permissions to create namespace' >&2\nexit 1\n")
    stand_in.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(RuntimeError, match="No permissions to create namespace"):
        tool(tools.pid, sandbox=Sandbox())


def test_registration_names_a_missing_path(tmp_path):
    with pytest.raises(RuntimeError, match="nowhere does not exist"):
        tool(tools.pid, sandbox=Sandbox(read=tmp_path / "nowhere"))


@pytest.mark.parametrize(
    "options", [{"memory": 512}, {"cpu": 0}, {"network": ["example.com"]}, {"read": ""}]
)
def test_an_option_that_would_mislead_is_refused(options):
    with pytest.raises((TypeError, ValueError)):
        Sandbox(**options)


@pytest.mark.parametrize(("name", "value"), [("memory", "lots"), ("env", {"DEBUG": 1})])
def test_a_malformed_option_is_named(name, value):
    with pytest.raises((TypeError, ValueError), match=f"^{name}"):
        Sandbox(**{name: value})


def unsendable() -> object:
    return object()


async def test_a_call_whose_value_is_not_json_is_known_to_have_run(run):
    [result] = await run(unsendable, Sandbox(), {})
    assert result.error.message.startswith("It ran, but")
    assert result.error.suggestion == "Do not call it again."


@pytest.mark.parametrize("grant", [(), ROOT])
async def test_a_shell_and_its_scratch_folder_work_and_pythons_own_files_are_safe(run, grant):
    command = f"echo hi > $TMPDIR/a && cat $TMPDIR/a; test -w {sys.prefix}/lib || echo read-only"
    [result] = await run(shell, Sandbox(read=grant), {"line": command})
    assert result.value == "hi\nread-only"


def shell(line: str) -> str:
    """Here rather than with the others, since pytest imports this module in a way of its own."""
    return subprocess.getoutput(line)
