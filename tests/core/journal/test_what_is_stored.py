"""What a journal keeps, for how long, and how long a batch waits for it."""

import json
import logging
import sqlite3
import time

import anyio
import pytest
from pydantic import SecretStr

from support.batches import calls, codes
from support.virtual_time import virtual
from toolweave import MemoryJournal, Orchestrator, SQLiteJournal, tool

put = tool(lambda n: n, name="put", writes="row:{n}", confirm=False)
PUTS = calls(*[("put", {"n": n}) for n in range(20)])


@pytest.mark.anyio
async def test_every_record_is_read_with_its_prompt(open_journal):
    prompt = [{"role": "user", "content": "x" * 1000}]
    await Orchestrator([put], journal=open_journal()).run(PUTS, prompt=prompt)
    records = await open_journal().audit()
    assert len(records) >= 20 and all(record["prompt"] == prompt for record in records)
    late = [record async for record in open_journal().records(since=records[-1]["time"])]
    assert late[-1] == records[-1]


def test_a_prompt_is_stored_once(tmp_path):
    journal = SQLiteJournal(tmp_path / "j.db")
    Orchestrator([put], journal=journal).run_sync(PUTS, prompt="marker" * 1000)
    query = "SELECT count(*) FROM audit WHERE record LIKE '%marker%'"
    assert sqlite3.connect(journal.path).execute(query).fetchone() == (1,)


def test_logs_hold_no_argument_value_or_prompt(caplog):
    create = tool(lambda password: "sk-value", name="create", writes="k", confirm=False)
    batch = calls(("create", {"password": "hunter2"}), ("create", {"hunter2": 1}))
    with caplog.at_level(logging.INFO):
        Orchestrator([create]).run_sync(batch, prompt="private")
    assert [json.loads(one.message)["event"] for one in caplog.records] == ["refusal", "write"]
    assert not any(text in caplog.text for text in ("hunter2", "sk-value", "private"))


@pytest.mark.anyio
async def test_a_finished_batchs_secrets_are_erased_and_it_still_gives_its_results(open_journal):
    ran = []

    def set_password(user: str, password: SecretStr) -> str:
        ran.append(password.get_secret_value())
        return user

    users = tool(lambda: ["ann", "bo"], name="users", reads=[])
    orchestrator = Orchestrator([users, tool(set_password, writes="u")], journal=open_journal())
    batch = calls(
        "users",
        ("set_password", {"user": "{{call:1[each]}}", "password": 'hun"ter2'}),
        ("set_password", {"user": "{{call:1.absent}}", "password": 'hun"ter3'}),
        ("set_password", {"user": "{{call:3}}", "password": 'hun"ter4'}),
    )
    turn = json.dumps({"role": "assistant", "calls": [json.dumps(one.arguments) for one in batch]})
    paused = await orchestrator.run(batch, attachment=lambda: turn)
    assert "ter2" in str(await open_journal().load(paused.id))
    for _ in range(2):
        results = await orchestrator.resume(paused.id, {one.key: True for one in paused.pending})
        assert codes(results) == ["ok", "ok", "invalid_reference", "skipped"]
        assert results[1].value == ["ann", "bo"] and ran == ['hun"ter2'] * 2
        assert json.loads(results.attachment)["role"] == "assistant"
        stored = str(await open_journal().load(paused.id))
        assert not any(f"ter{n}" in stored for n in (2, 3, 4))


class Stalled(MemoryJournal):
    durable = True

    async def save(self, *_):
        await anyio.sleep_forever()


@virtual
async def test_a_timeout_bounds_the_wait_for_any_journal():
    ran = []

    async def write() -> None:
        ran.append(1)

    tools = [tool(write, writes="k", confirm=False), tool(write, name="pay", writes="k")]
    orchestrator = Orchestrator(tools, journal=Stalled())
    for name, key, code in [
        ("write", None, "timeout"),
        ("write", "key", "outcome_unknown"),
        ("pay", None, "denied"),
        ("nonesuch", None, "unknown_tool"),
    ]:
        began = anyio.current_time()
        results = await orchestrator.run(calls(name), timeout=5, key=key)
        assert (codes(results), results.pending, ran) == ([code], (), [])
        assert anyio.current_time() - began <= 6


def test_a_locked_file_runs_no_write_and_frees_the_key_afterwards(tmp_path):
    orchestrator = Orchestrator([put], journal=SQLiteJournal(tmp_path / "j.db", timeout=60))
    other = sqlite3.connect(tmp_path / "j.db", isolation_level=None)
    other.execute("BEGIN IMMEDIATE")
    assert codes(orchestrator.run_sync(PUTS[:1], timeout=0.1)) == ["timeout"]
    assert not orchestrator.run_sync(PUTS[:1], timeout=0.1, key="k")[0].ok
    other.rollback()
    time.sleep(0.05)
    assert codes(orchestrator.run_sync(PUTS[:1], timeout=60, key="k")) == ["ok"]
