import json
import os
import subprocess
import sys
import threading
from typing import Annotated

import pytest
from pydantic import BaseModel

from toolweave import Call, Limit, Orchestrator, Sensitive, Verbatim, tool
from toolweave.lowlevel import engine_of
from toolweave_harness import recorder
from toolweave_harness.recorder import record


@tool(writes="user:{user}", confirm=False, limit=Limit(rate=100, by="{user}"))
async def greet(user: str) -> str:
    return f"Hello, {user}"


@tool(reads="file:{path}")
async def load(path: str) -> None:
    raise OSError(f"{path} is missing")


@tool(reads=lambda token: f"session:{token}")
async def sign_in(token: Annotated[str, Sensitive]) -> None: ...


@tool(reads=[], schema={"type": "object", "additionalProperties": True})
async def free(**arguments) -> None: ...


CALLS = [
    Call("id-marker", "greet", {"user": "user-marker"}),
    Call("", "greet", {"user": "{{call:1}}"}),
    Call("", "load", {"path": "folder-marker/name-marker"}),
    Call("", "sign_in", {"token": "token-marker"}),
    Call("", "free", {"key-marker": "x"}),
    Call("", "greet", {"wrong-marker": 1}),
    Call("", "tool-marker", {}),
]


@pytest.fixture
def host():
    return Orchestrator([greet, load, sign_in, free])


def lines(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


def test_nothing_that_the_model_or_a_tool_wrote_is_kept(host, tmp_path):
    with record(host, file := tmp_path / "r.jsonl"):
        host.run_sync(CALLS, caller="caller-marker")
    assert len(lines(file)[0]["steps"]) == len(CALLS)
    assert "marker" not in file.read_text() and "Hello" not in file.read_text()
    assert file.stat().st_mode & 0o777 == 0o600


def test_values_are_kept_on_request_but_never_sensitive_ones(host, tmp_path):
    with record(host, file := tmp_path / "r.jsonl", values=True):
        host.run_sync(CALLS)
    assert "user-marker" in file.read_text() and "token-marker" not in file.read_text()


def test_equal_values_hash_alike_only_under_one_salt(host, tmp_path):
    file = tmp_path / "r.jsonl"
    for salt in (None, None, "shared", "shared"):
        with record(host, file, salt=salt):
            host.run_sync(CALLS[:1] * 2)
    keys = [{json.dumps(step["keys"]) for step in line["steps"]} for line in lines(file)]
    assert [len(one) for one in keys] == [1] * 4
    assert keys[0] != keys[1] and keys[2] == keys[3]


def test_a_stalled_disk_holds_up_no_batch_and_the_backlog_is_bounded(host, tmp_path, monkeypatch):
    monkeypatch.setattr(recorder, "_BACKLOG", 3)
    disk = threading.Event()
    with record(host, file := tmp_path / "r.jsonl") as recording:
        recording._writer.submit(disk.wait, 60)
        assert all(host.run_sync(CALLS[:1])[0].ok for _ in range(10))
        assert not lines(file)
        disk.set()
    assert (len(lines(file)), recording.dropped) == (3, 7)


def test_a_failing_or_full_file_is_logged_once_and_fails_no_batch(host, tmp_path, caplog):
    with record(host, file := tmp_path / "r.jsonl", max_bytes=1000) as recording:
        assert all(host.run_sync(CALLS[:1])[0].ok for _ in range(10))
    assert len(lines(file)) + recording.dropped == 10 and 0 < file.stat().st_size <= 1000
    assert caplog.text.count("reached max_bytes") == 1
    with record(host, file) as recording:
        file.unlink()
        file.mkdir()
        assert host.run_sync(CALLS[:1])[0].ok
    assert recording.dropped == 1
    with pytest.raises(FileNotFoundError):
        record(host, tmp_path / "nowhere" / "r.jsonl")
    assert not engine_of(host).shared.listeners


def test_a_sub_agents_batch_counts_as_its_tools_time(tmp_path):
    @tool(writes="user:", confirm=False)
    async def delegate() -> bool:
        return (await host.run(CALLS[:1]))[0].ok

    host = Orchestrator([greet, delegate])
    with record(host, file := tmp_path / "r.jsonl"):
        assert host.run_sync([Call("", "delegate")])[0].value
    assert [list(line["tools"]) for line in lines(file)] == [["delegate"]]


PROGRAM = """
import os, sys
from toolweave import Call, Orchestrator
from toolweave_harness.recorder import record

async def now() -> int:
    return 1

host = Orchestrator([now])
record(host, sys.argv[1])
host.run_sync([Call("", "now")])
child = os.fork()
for _ in range(200):
    host.run_sync([Call("", "now")])
if child:
    os.wait()
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_one_line_is_enough_through_a_fork_and_an_exit(tmp_path):
    file = tmp_path / "r.jsonl"
    subprocess.run([sys.executable, "-c", PROGRAM, file], check=True, timeout=60)
    assert len(lines(file)) == 401


def test_a_verbatim_field_is_no_reference(tmp_path):
    class Page(BaseModel):
        title: str
        body: Verbatim

    @tool(reads=[])
    async def preview(page: Page) -> None: ...

    host = Orchestrator([greet, preview])
    page = {"title": "{{call:1}}", "body": "{{call:9}}"}
    with record(host, file := tmp_path / "r.jsonl"):
        host.run_sync([CALLS[0], Call("", "preview", {"page": page})])
    assert lines(file)[0]["steps"][1]["referenced"] == {"page": [0]}
