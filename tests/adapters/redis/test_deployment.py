"""What operators meet: restricted users, eviction, upgrades, closed loops and long waits."""

import asyncio
import json
import logging
import re
import threading
import time
from pathlib import Path

import pytest

import toolweave_adapters.redis
from support.batches import calls, codes, sleeper, together
from toolweave import Context, Limit, Orchestrator, Statistics, tool
from toolweave.lowlevel import GATE_CONSTANTS, LeaseRequest
from toolweave_adapters.redis import RedisCoordinator, RedisJournal
from toolweave_adapters.redis._script import encode

pytestmark = pytest.mark.anyio

MANUAL = (Path(__file__).parents[3] / "docs" / "redis.md").read_text("utf-8")
ACL = re.search(r"ACL SETUSER[^`]*", MANUAL)[0].split()
NOW = {"seconds": 0}


async def until(condition):
    async with asyncio.timeout(20):
        while not condition():
            await asyncio.sleep(0.005)


def test_the_manual_allows_every_command_that_a_script_calls():
    folder = Path(toolweave_adapters.redis.__file__).parent
    source = "".join(
        path.read_text("utf-8") for path in [*folder.glob("*.lua"), *folder.glob("*.py")]
    )
    called = {f"+{name.lower()}" for name in re.findall(r"call\(\s*'(\w+)'", source)}
    assert len(called) > 20 and called <= set(ACL)


async def test_a_user_with_the_manuals_rights_is_denied_nothing(own_server):
    server = own_server()
    url = f"redis://toolweave:PASSWORD@127.0.0.1:{server.port}/1"
    with server.client() as client:
        client.execute_command(*ACL)
        write = sleeper(
            "w", writes="k", confirm=False, limit=Limit(rate=9, concurrency=1, name="v")
        )
        journal, coordinators = RedisJournal(url), [RedisCoordinator(url, lease=1) for _ in "ab"]
        orchestrators = [
            Orchestrator([write], coordinator=one, journal=journal) for one in coordinators
        ]
        batch = calls(("w", {"seconds": 0.05}))
        results = await together(
            *(orchestrator.run(batch, key=str(id(orchestrator))) for orchestrator in orchestrators)
        )
        assert [codes(one) for one in results] == [["ok"], ["ok"]]
        assert await journal.paused() == [] and len(await journal.audit()) >= 2
        assert (await journal.prune(time.time() + 1))[0] == 2
        for coordinator in coordinators:
            coordinator.close()
        # redis-py says its own name on connecting, and goes on if it may not.
        assert {entry["object"] for entry in client.acl_log()} <= {"client|setinfo"}


async def test_every_eviction_policy_is_refused_unless_memory_has_no_cap(own_server):
    server = own_server()
    with server.client() as client:
        for policy in "volatile-lru", "volatile-ttl", "allkeys-lfu":
            client.config_set("maxmemory", "100mb", "maxmemory-policy", policy)
            with pytest.raises(ValueError, match=f"{policy}.*noeviction"):
                await RedisJournal(server.url).load("b")
        for memory, policy in ("0", "volatile-lru"), ("100mb", "noeviction"):
            client.config_set("maxmemory", memory, "maxmemory-policy", policy)
            assert await RedisJournal(server.url).load("b") == {}


def test_a_key_also_enters_the_lane_that_release_0_1_0_knows_it_by():
    def lanes(name):
        claims = sleeper("w", writes="table:{key}").declaration.claims({"key": name}, None, None)
        return set(encode(LeaseRequest(claims=claims), [])["enters"])

    assert "e4b0675603c77e56a5404fdd1" in lanes("Users") - lanes("users")
    assert lanes("users") < lanes("Users")


async def test_a_file_is_kept_from_an_orchestrator_with_no_coordinator(join, tmp_path):
    (path := tmp_path / "a").touch()

    @tool(writes="file:{path}", confirm=False)
    async def append(path: Path):
        before = path.read_text()
        await asyncio.sleep(0.01)
        path.write_text(before + "x")

    orchestrators = [
        Orchestrator([append], coordinator=join(), concurrency=2),
        Orchestrator([append]),
    ]
    await orchestrators[0].run(batch := calls(("append", {"path": str(path)})))
    await asyncio.gather(*(orchestrator.run(batch * 3) for orchestrator in orchestrators * 3))
    assert len(path.read_text()) == 19


async def test_a_closed_loop_gives_up_its_lease(join):
    started = threading.Event()

    @tool(writes="k", confirm=False)
    async def write(seconds: float):
        started.set()
        await asyncio.sleep(seconds)

    def abandon():
        loop = asyncio.new_event_loop()
        loop.set_exception_handler(lambda *_: None)
        task = loop.create_task(one.run(calls(("write", {"seconds": 600}))))
        loop.run_until_complete(until(started.is_set))
        loop.close()
        return task

    one, other = (Orchestrator([write], coordinator=join()) for _ in range(2))
    task = await asyncio.to_thread(abandon)
    assert codes(await other.run(calls(("write", NOW)), timeout=20)) == ["ok"] and not task.done()


@pytest.mark.parametrize("cause", ["claims", "slots"])
async def test_a_long_wait_names_its_holder_in_another_process(join, caplog, monkeypatch, cause):
    monkeypatch.setitem(GATE_CONSTANTS, "LONG_WAIT", 0.1)
    caplog.set_level(logging.WARNING, "toolweave")
    finish = asyncio.Event()
    guard = {"writes": "{key}"} if cause == "claims" else {"limit": Limit(concurrency=1, name="v")}

    @tool(confirm=False, **guard)
    async def work(key: str, context: Context):
        tokens.append(context.fencing_token)
        await finish.wait()

    tokens, batch = [], calls(("work", {"key": "private"}))
    one, other = (Orchestrator([work], coordinator=join()) for _ in range(2))
    holder = asyncio.create_task(one.run(batch))
    await until(lambda: tokens)
    waiter = asyncio.create_task(other.run(batch))
    await until(lambda: "call_waiting" in caplog.text)
    [running], [waiting] = one.statistics().running, other.statistics().waiting
    assert (waiting.waits_for, waiting.claims) == ("coordinator", running.claims)
    finish.set()
    await asyncio.gather(holder, waiter)
    event = next(json.loads(r.message) for r in caplog.records if "call_waiting" in r.message)
    assert (event["waits_for"], event["held_by"]) == (cause, [running.call])
    assert "private" not in caplog.text and other.statistics() == Statistics()


async def test_a_write_whose_outcome_is_unknown_keeps_its_key_but_not_its_slot(join, monkeypatch):
    monkeypatch.setitem(GATE_CONSTANTS, "STOP_GRACE", 1.5)
    options = {"writes": "k:{key}", "confirm": False, "limit": Limit(concurrency=1, name="v")}
    tools = [sleeper("cut", timeout=0.05, **options), sleeper("w", **options)]
    one, other = (Orchestrator(tools, coordinator=join()) for _ in range(2))
    began = time.monotonic()
    assert codes(await one.run(calls("cut"))) == ["outcome_unknown"]
    same, free = await other.run(calls(("w", NOW), ("w", {"key": "free", **NOW})), timeout=20)
    assert same.ok and free.ended < same.started and time.monotonic() - began > 1.5


async def test_a_call_that_needs_a_busy_key_and_a_busy_local_limit_gets_both(join, monkeypatch):
    monkeypatch.setattr("toolweave._execution.grant._LEASE_WAIT", 0.005)
    local = Limit(concurrency=1)
    tools = [
        sleeper("r", reads="k"),
        sleeper("limited", reads=[], limit=local),
        sleeper("both", writes="k", limit=local, confirm=False),
    ]
    orchestrator, done = Orchestrator(tools, coordinator=join()), False

    async def client(name, seconds):
        while not done:
            await orchestrator.run(calls((name, {"seconds": seconds})))

    await orchestrator.run(calls(("r", NOW)))
    load = asyncio.gather(
        *(client(name, s) for name in ("r", "limited") for s in (0.05, 0.07, 0.11))
    )
    await asyncio.sleep(0.1)
    results, done = await orchestrator.run(calls(("both", NOW)), timeout=30), True
    await load
    assert codes(results) == ["ok"]


async def test_a_timeout_ends_the_wait_for_a_frozen_journal_which_then_catches_up(own_server):
    server = own_server()

    @tool(confirm=False)
    async def write():
        server.freeze()
        return "done"

    orchestrator = Orchestrator([write], journal=RedisJournal(server.url, timeout=60, lease=60))
    async with asyncio.timeout(20):
        [first] = await orchestrator.run(calls("write"), key="k", timeout=1)
        server.thaw()
        other = Orchestrator([write], journal=RedisJournal(server.url))
        [again] = await other.run(calls("write"), key="k")
    assert first.value == again.value == "done"


async def test_paused_batches_are_found_among_many(redis_server, namespace):
    journal = RedisJournal(redis_server.url, namespace=namespace)
    until = {0: time.time() + 600, 1: time.time() - 1, 2: None}
    await asyncio.gather(*(journal.save(str(n), {"a": ""}, (), until[n % 3]) for n in range(1200)))
    await journal.save("0", {}, (), 0)
    assert sorted(map(int, await journal.paused())) == list(range(3, 1200, 3))
