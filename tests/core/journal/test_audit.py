"""What audit records hold, and how they are read and pruned."""

import asyncio
import json
import sqlite3
import time

import pytest
from opentelemetry.sdk.trace import TracerProvider

from support.batches import calls
from support.journal_shop import call, codes
from toolweave import (
    Call,
    Decision,
    Orchestrator,
    SQLiteJournal,
    tool,
)

pytestmark = pytest.mark.anyio

put = tool(lambda n: n, name="put", writes="row:{n}", confirm=False)
PUTS = calls(*[("put", {"n": n}) for n in range(20)])


async def test_what_a_record_holds(shop):
    host = shop.host(tracer_provider=TracerProvider())
    calls = [call("look", "a"), Call("c2", "refund", '{"name": "{{call:1.name}}"}')]
    calls += [Call("", "nothing"), call("look", "{{call:3}}")]
    began = time.time()
    paused = await host.run(calls, caller="ann", prompt=[{"role": "user", "content": "hi"}])
    results = await host.resume(paused.id, {2: Decision(True, "eve")}, caller="ann")
    records = [record for record in await shop.open().audit() if record["event"] != "intent"]
    assert sorted(record["event"] for record in records) == ["refusal", "request", "write"]
    assert began <= records[-1].pop("time") <= time.time()
    assert records[-1] == {
        "event": "write",
        "proposed": None,
        "batch": paused.id,
        "position": 2,
        "item": None,
        "call_id": "c2",
        "caller": "ann",
        "prompt": [{"role": "user", "content": "hi"}],
        "tool": "refund",
        "written": {"name": "{{call:1.name}}"},
        "resolved": {"name": "a", "note": ""},
        "ok": True,
        "result": {"name": "a", "number": 2},
        "error": None,
        "message": None,
        "attempts": 1,
        "reason": "It is a write.",
        "approved": True,
        "decided_by": "eve",
        "untrusted": [],
        "trace_id": results.trace_id,
    }
    assert results.trace_id


async def test_text_of_any_kind_is_recorded(shop):
    odd = "\0\ud800'\"; --\n"
    calls = [call("refund", "\0é"), Call(odd, odd, odd)]
    paused = await shop.host().run(calls, key=odd, caller=odd, prompt=odd)
    assert codes(await shop.host().resume(paused.id, {1: False}, caller=odd))[0] == "denied"
    assert {record["caller"] for record in await shop.open().audit()} == {odd}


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


async def test_pruning_spares_the_new_the_paused_and_the_running(shop):
    journal = shop.open()
    await shop.host().run([call("save", "old")], key="old")
    await shop.host(approval_ttl=0.001).run([call("refund", "expired")])
    paused = await shop.host().run([call("refund", "paused")])
    await journal.lock("running")
    await journal.save("running", {"a": "b"})
    await asyncio.sleep(0.01)
    count, before = len(await journal.audit()), time.time()
    await shop.host().run([call("save", "new")], key="new")
    assert await shop.open().prune(before) == (2, count)
    assert await journal.load("running") == {"a": "b"}
    await journal.unlock("running")
    assert {record["written"]["name"] for record in await journal.audit()} == {"new"}
    await shop.host().resume(paused.id, {1: True})
    for name in ("old", "new"):
        await shop.host().run([call("save", name)], key=name)
    assert shop.done == ["old", "new", "paused", "old"]


async def test_many_records_are_read_in_order_and_pruned(open_journal):
    journal = open_journal()
    await asyncio.gather(
        *(journal.save(f"b{n}", {"a": "b"}, [json.dumps({"time": n})]) for n in range(1200))
    )
    assert [record["time"] for record in await journal.audit(100, 1150)] == list(range(100, 1150))
    assert await journal.prune(time.time() + 1) == (1200, 1200)
    assert await journal.audit() == [] and await journal.load("b7") == {}
