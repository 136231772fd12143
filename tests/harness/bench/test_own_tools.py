import json
import sys

import pytest

TOOLS = """
import asyncio, itertools, time
from pathlib import Path
from toolweave import Context, Orchestrator, tool

FILE = Path("notes.txt")
ticks = itertools.count()

@tool(writes="file:notes.txt")
def append(text: str) -> dict:
    print("noise")
    before = FILE.read_text()
    time.sleep(0.05)
    FILE.write_text(before + text)
    return {"id": text}

@tool(reads=[])
async def echo(text: str) -> str:
    await asyncio.sleep(0.002)
    return text

@tool(reads=[])
async def words() -> list[str]:
    return ["a", "{{call:1}}"]

@tool(reads=[])
async def tick() -> int:
    return next(ticks)

@tool(reads=[], scopes="admin")
async def whoami(context: Context) -> str:
    return context.caller.id

@tool(writes="file:notes.txt", confirm=False)
def wipe() -> None:
    FILE.unlink()

def reset():
    FILE.write_text("")

async def state():
    return FILE.read_text()

host = Orchestrator(
    [append, echo, words, tick, whoami, wipe],
    policy=lambda request: "deny" if request.name == "wipe" else "allow",
)
"""
OWN = ("batches.jsonl", "--tools", "own_tools:host", "--repeat", 1)


def call(name, **arguments):
    return {"name": name, "arguments": arguments}


@pytest.fixture
def batches(tmp_path):
    (tmp_path / "own_tools.py").write_text(TOOLS)
    (tmp_path / "notes.txt").write_text("precious")
    return lambda *lines: (tmp_path / "batches.jsonl").write_text("\n".join(map(json.dumps, lines)))


EDITS = [call("append", text="a"), call("append", text="b"), call("echo", text="{{call:1.id}}")]


def test_no_strategy_or_peer_writes_unless_asked(batches, bench, cli, tmp_path):
    batches(EDITS)
    data = bench(*OWN)
    assert (tmp_path / "notes.txt").read_text() == "precious"
    assert data["workload"]["stood_in"] == ["append"] and len(data["strategies"]) == 11
    assert all(one["execution"]["success_rate"] == 1 for one in data["strategies"])
    assert all(one["equals_serial"] is None for one in data["strategies"])
    assert (data["gather"]["outcome"]["reordered"], data["graph"]["outcome"]["reordered"]) == (1, 0)
    assert "Give --allow-writes" in cli(*OWN, "--only", "none").stdout


def test_real_writes_show_the_lost_edit(batches, bench):
    batches(EDITS)
    hooks = ("--reset", "own_tools:reset", "--state", "own_tools:state")
    only = [word for name in ("gather", "locks", "pydantic-ai") for word in ("--only", name)]
    data = bench(*OWN, "--allow-writes", *hooks, *only)
    wrong = [one["name"] for one in data["strategies"] if not one["equals_serial"]]
    assert wrong == ["gather", "pydantic-ai"]
    assert not sys.modules["own_tools"].host.journal._records


def test_the_users_policy_and_scopes_still_hold(batches, bench, tmp_path):
    batches([call("wipe"), call("whoami")])
    for caller, denied in (((), 1), (("--scope", "admin"), 0.5)):
        data = bench(*OWN, "--allow-writes", *caller)
        assert {one["execution"]["permission_denial_rate"] for one in data["strategies"]} == {
            denied
        }
    assert (tmp_path / "notes.txt").exists()


def test_a_value_that_changes_by_itself_is_not_blamed_on_the_order(batches, bench):
    batches([call("tick"), call("echo", text="a")], [call("tick")])
    data = bench(*OWN, "--only", "none")
    assert data["workload"]["unsteady"] == ["tick"]
    assert data["graph"]["equals_serial"] is True and data["graph"]["outcome"]["compared"] == 1


def test_each_calls_bad_calls_and_provider_messages_run_alike_everywhere(batches, bench):
    function = {"name": "echo", "arguments": '{"text": "a"}'}
    batches(
        [call("words"), call("echo", text="{{call:1[each]}}"), call("echo", text="{{call:2[1]}}")],
        {"calls": [call("ecko"), call("echo", text="{{call:1}}"), call("echo")]},
        {
            "role": "assistant",
            "tool_calls": [{"id": "x", "type": "function", "function": function}],
        },
        [],
    )
    data = bench(*OWN, "--what-if", "echo.latency=2x")
    assert data["workload"]["calls"] == 8
    for one in data["strategies"]:
        assert one["equals_serial"] and one["execution"]["success_rate"] == 5 / 8, one["name"]
    assert data["what_ifs"][1]["change"] > 0


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ([{"arguments": {}}], "call 1: `name` is missing"),
        ([{"name": "echo", "argumnts": {}}], "call 1: `argumnts`"),
        ("echo", "expected a response"),
    ],
)
def test_a_malformed_batch_names_its_file_line_and_cause(batches, cli, line, cause):
    batches(EDITS, line)
    done = cli(*OWN)
    assert done.exit_code == 2 and "batches.jsonl, line 2" in done.stderr and cause in done.stderr


def test_batches_without_their_tools_get_advice(batches, cli):
    batches(EDITS, EDITS)
    assert "add --tools" in cli("batches.jsonl").stderr
    batches([call("other")])
    assert "calls none of the tools" in cli(*OWN).stderr


def test_the_file_that_run_takes_is_one_batch(batches, bench, cli, tmp_path):
    saved = json.dumps(EDITS, indent=2)
    (tmp_path / "batches.jsonl").write_text(saved, encoding="utf-8-sig", newline="\r\n")
    assert bench(*OWN, "--only", "none")["graph"]["execution"]["calls"] == 3
    (tmp_path / "batches.jsonl").write_text(saved.replace('"b"', "b"))
    assert "batches.jsonl, line 11: not valid JSON" in cli(*OWN).output


def test_what_exists_is_not_called_missing(batches, cli):
    assert "does not read standard input" in cli("-", "--tools", "own_tools:host").output
    assert "own_tools.py: is a module" in cli("--journal", "own_tools.py").output
