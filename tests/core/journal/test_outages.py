"""What a batch does when its journal fails, stalls or is locked."""

import sqlite3
import time

import anyio
import pytest

from support.batches import calls
from support.journal_shop import call, codes, failing, has
from support.virtual_time import virtual
from toolweave import (
    MemoryJournal,
    Orchestrator,
    SQLiteJournal,
    tool,
)

pytestmark = pytest.mark.anyio

put = tool(lambda n: n, name="put", writes="row:{n}", confirm=False)
PUT = calls(("put", {"n": 0}))


async def test_no_write_runs_without_its_intent(shop):
    host, calls = shop.host(), [call("look", "a"), call("save", "b"), call("save", "b")]
    broken = failing(host, has("intent"))
    results = await host.run(calls, key="k")
    assert codes(results) == [None, "unavailable", "skipped"] and results[1].error.retryable
    broken.clear()
    assert codes(await host.run(calls, key="k")) == [None] * 3
    assert shop.done == ["a", "b", "b"]


async def test_a_result_that_cannot_be_stored_is_returned_and_never_repeated(shop):
    host, calls = shop.host(), [call("save", "a"), call("save", "b", note="{{call:1.name}}")]
    failing(host, has("result"))
    assert codes(await host.run(calls, key="k")) == [None, "unavailable"]
    assert ("write", "save") in await shop.events()
    assert codes(await shop.host().run(calls, key="k")) == ["outcome_unknown", "skipped"]
    assert shop.done == ["a"]


async def test_a_write_that_was_once_skipped_is_not_run_twice(shop):
    host, calls = shop.host(), [call("save", "a"), call("save", "a", note="second")]
    failing(host, has("intent"))
    await host.run(calls, key="k")
    host = shop.host()
    failing(host, has("result:2"))
    await host.run(calls, key="k")
    assert codes(await shop.host().run(calls, key="k")) == [None, "outcome_unknown"]
    assert shop.done == ["a", "a"]


async def test_an_interrupted_write_stays_unknown_when_its_tool_is_gone(shop):
    host = shop.host()
    failing(host, has("result"))
    await host.run([call("save", "a")], key="k")
    results = await Orchestrator([], journal=shop.open()).run([call("save", "a")], key="k")
    assert codes(results) == ["outcome_unknown"]


async def test_a_pause_that_cannot_be_stored_is_not_offered(shop):
    host = shop.host()
    failing(host, has("pause"))
    results = await host.run([call("save", "a"), call("refund", "b")])
    assert codes(results) == [None, "denied"] and not results.pending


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
        assert anyio.current_time() - began <= 5.35  # the quarter of a second is for all waits


def test_a_locked_file_runs_no_write_and_frees_the_key_afterwards(tmp_path):
    orchestrator = Orchestrator([put], journal=SQLiteJournal(tmp_path / "j.db", timeout=60))
    other = sqlite3.connect(tmp_path / "j.db", isolation_level=None)
    other.execute("BEGIN IMMEDIATE")
    assert codes(orchestrator.run_sync(PUT, timeout=0.1)) == ["timeout"]
    assert not orchestrator.run_sync(PUT, timeout=0.1, key="k")[0].ok
    other.rollback()
    time.sleep(0.05)
    assert codes(orchestrator.run_sync(PUT, timeout=60, key="k")) == [None]
