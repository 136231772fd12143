"""Pauses, keys and upgrades: nothing runs twice."""

import json
import subprocess
import sys
from pathlib import Path

import anyio
import pytest

from support.script_world import World
from support.virtual_time import virtual
from toolweave import Decision, MemoryJournal, SQLiteJournal
from toolweave_adapters.scripts import Session, _state

pytestmark = pytest.mark.usefixtures("on_the_loop")

RANDOM = (
    "import time, random, datetime\nn = int(time.time() * 1e6) % 997 + random.randrange(10**9)\n"
)


@virtual
async def test_a_script_pauses_at_the_line_and_goes_on_from_there():
    world = World()
    session = Session(world.orchestrator)
    paused = await session.run("a = get(1) + get(2)\nprint(a)\npay(3, a)\nget(3)", caller="ann")
    assert (paused.output, paused.line, paused.error, paused.ok) == ("11\n", 3, None, False)
    assert [(one.key, dict(one.arguments)) for one in paused.pending] == [
        (3, {"key": 3, "value": 11})
    ]
    with pytest.raises(PermissionError):
        await Session(world.orchestrator).resume(paused.id, {3: True}, caller="bo")
    for _ in range(2):
        done = await session.resume(paused.id, {3: True}, caller="ann")
        assert (done.output, done.value, len(done.results)) == ("11\n", 11, 4)
        assert len(world.started) == 4


@virtual
async def test_a_request_can_be_found_in_the_journal_and_decided_there():
    world = World()
    await Session(world.orchestrator).run("pay(3, 4)")
    (request,) = await world.orchestrator.pending()
    assert (await Session(world.orchestrator).resume(request.batch_id, {request.key: True})).ok
    assert world.writes == [("pay", 3, 4)]


@virtual
async def test_a_denial_raises_in_the_script():
    world = World()
    session = Session(world.orchestrator)
    paused = await session.run("try: pay(1, 2)\nexcept ToolError as e: print(e); put(1, 3)")
    done = await session.resume(paused.id, {1: Decision(False, message="Too much.")})
    assert "Too much." in done.output
    assert world.writes == [("put", 1, 3)]


@virtual
async def test_gathered_requests_are_asked_together():
    world = World()
    session = Session(world.orchestrator)
    outcome = await session.run("await asyncio.gather(pay(1, 5), pay(2, 6), get(1))")
    assert [request.key for request in outcome.pending] == [1, 2]
    outcome = await session.resume(outcome.id, {1: True})
    assert [request.key for request in outcome.pending] == [2]
    assert (await session.resume(outcome.id, {2: True})).value == [4, 7, 5]
    assert len(world.started) == 3


@virtual
async def test_a_session_that_went_on_after_a_pause_keeps_its_variables():
    session = Session(World().orchestrator)
    await session.run("n = 1")
    paused = await session.run("pay(1, n)\nn")
    await session.run("n = 2")
    assert (await session.resume(paused.id, {1: True})).value == 1
    assert (await session.run("n")).value == 2


@pytest.mark.parametrize("same_session", [True, False])
@virtual
async def test_a_repeat_of_a_key_executes_nothing_twice(same_session):
    world = World(journal=MemoryJournal())
    session = Session(world.orchestrator)
    await session.run("count = 0")
    code = RANDOM + "count += 1\nput(count, n + get(2) + get(3))\n[n, str(datetime.datetime.now())]"
    first = await session.run(code, key="turn-1")
    again = session if same_session else Session(world.orchestrator)
    assert (await again.run(code, key="turn-1")).value == first.value
    assert len(world.started) == 3
    assert (await again.run("count")).value == 1
    with pytest.raises(ValueError, match="another script"):
        await again.run("put(9, 9)", key="turn-1")


@virtual
async def test_nothing_is_read_early_while_the_journal_still_has_answers():
    async def slow_policy(request):
        await anyio.sleep(0.1)
        return "allow"

    world = World(journal=MemoryJournal(), policy=slow_policy)
    for _ in range(2):
        assert (await Session(world.orchestrator).run("get(get(1)), row(2)", key="k")).ok
    assert len(world.started) == 3


@virtual
async def test_a_repeat_finishes_a_script_that_was_cancelled():
    world = World(journal=MemoryJournal())
    code = RANDOM + "put(1, n)\ntime.sleep(5)\nput(2, n)"
    with anyio.move_on_after(3):
        await Session(world.orchestrator).run(code, key="k")
    assert (await Session(world.orchestrator).run(code, key="k")).ok
    assert len(world.writes) == 2
    assert world.store[1] == world.store[2]


@virtual
async def test_a_pause_and_a_session_outlive_the_version_of_monty(monkeypatch):
    world = World()
    session = Session(world.orchestrator)
    await session.run(RANDOM + "from collections import Counter\nc = Counter([get(1), get(1)])")
    await session.run("alias = c\nrows = await asyncio.gather(row(1), put(2, n))")
    paused, stored = await session.run("alias[4] += 1\npay(1, c[4])\nn"), session.dump()
    monkeypatch.setattr(_state, "MONTY", "99.0")
    assert _state.State.loads(stored.decode().partition("\n")[2]).image is None
    done = await Session(world.orchestrator).resume(paused.id, {1: True})
    assert (done.value, world.store[1]) == (world.store[2], 3)
    assert (await Session.load(world.orchestrator, stored).run("c[4]")).value == 2
    assert len(world.started) == 5


@virtual
async def test_a_session_from_before_our_helpers_changed_is_rebuilt():
    session = Session(World().orchestrator)
    await session.run("import re\ntry: check(5)\nexcept ToolError: n = re.findall('5', '5')")
    head, state = session.dump().split(b"\n")
    older = {**json.loads(state), "image": "bm90IG91cnM=", "helpers": 0}
    session = Session.load(session.orchestrator, head + b"\n" + json.dumps(older).encode())
    assert (await session.run("n + re.findall('a*', 'a')")).value == ["5", "a", ""]


@virtual
async def test_variables_too_large_to_keep_over_an_upgrade_are_reported_lost(monkeypatch):
    monkeypatch.setattr(_state, "_LARGEST_HISTORY", 1)
    session = Session(World().orchestrator)
    await session.run("n = get(1)")
    stored = session.dump()
    monkeypatch.setattr(_state, "MONTY", "99.0")
    session = Session.load(session.orchestrator, stored)
    assert "lost in an upgrade" in (await session.run("n")).error.message
    assert (await session.run("get(1)")).value == 4


def test_a_pause_resumes_in_another_process(tmp_path):
    world = World(lambda name, key: 0, journal=(journal := SQLiteJournal(tmp_path / "j.db")))
    session = Session(world.orchestrator)
    session.run_sync("n = get(1)")
    paused = session.run_sync("put(2, n)\npay(3, n + get(4))")
    journal.close()
    program = f"""
from support.script_world import World
from toolweave import SQLiteJournal
from toolweave_adapters.scripts import Session
world = World(lambda name, key: 0, journal=SQLiteJournal({str(tmp_path / "j.db")!r}))
print(Session(world.orchestrator).resume_sync({paused.id!r}, {{3: True}}).ok, world.log)
"""
    tests = Path(__file__).parents[2]
    said = subprocess.check_output([sys.executable, "-c", program], cwd=tests, text=True)
    assert said == "True [('pay', 3, 17, 10)]\n"


@virtual
async def test_the_journal_does_not_hold_the_text_of_a_keyed_script():
    world = World(journal=MemoryJournal())
    outcome = await Session(world.orchestrator).run("put(1, len('hunter2'))", key="k")
    stored = repr(await world.orchestrator.journal.load(outcome.id))
    assert "digest" in stored
    assert "hunter2" not in stored
