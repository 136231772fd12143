"""Scripts that must be stopped, in real time and on real processes."""

import os
import signal
import threading
from pathlib import Path

import anyio
import pytest

from support.script_world import World
from toolweave import Orchestrator, tool
from toolweave_adapters.scripts import ScriptLimits, Session, _pool, _workers

pytestmark = [
    pytest.mark.anyio,
    pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"]),
    pytest.mark.skipif(not Path("/proc/self/task").is_dir(), reason="finds processes in /proc"),
]
PATIENT = ScriptLimits(cpu_seconds=200)


def workers():
    """This process's own children that are Monty's."""
    found = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        try:
            pid, name, _, parent = stat.read_text().split()[:4]
        except OSError:
            continue
        if name == "(monty)" and parent == str(os.getpid()):
            found.append(int(pid))
    return found


async def until(condition):
    with anyio.fail_after(30):
        while not condition():
            await anyio.sleep(0.01)


@pytest.fixture(autouse=True)
async def no_process_is_left(anyio_backend):
    yield
    await until(lambda: not workers())


@pytest.mark.parametrize(
    ("code", "limit", "said"),
    [
        ("try:\n  while True: pass\nexcept BaseException: put(2, 2)", {"cpu_seconds": 0.2}, "0.2"),
        ("try: [0] * 10**10\nexcept BaseException: put(2, 2)", {}, "memory"),
        ("x = []\nwhile True: x.append(str(len(x)) * 999)", {"memory": 20_000_000}, "memory"),
        ("while True:\n  try: get(1)\n  except BaseException: pass", {"calls": 50}, "50 calls"),
        ("while True: print('a' * 99)", {"output": 1000}, "1,000 characters"),
        ("import time\nwhile True: time.time()", {"calls": 50}, "clock"),
        ("while True:\n  try: open('a')\n  except OSError: pass", {}, "no files"),
        ("import time\ntime.sleep(999)", {}, "sleep"),
    ],
)
async def test_a_limit_stops_the_script_and_restores_the_variables(code, limit, said):
    world = World(lambda name, key: 0)
    session = Session(world.orchestrator, limits=ScriptLimits(**{"cpu_seconds": 200} | limit))
    await session.run("n = 1")
    outcome = await session.run(f"n = 2\nput(1, 1)\n{code}")
    assert outcome.error.code == "too_large"
    assert said in outcome.error.message
    assert outcome.writes == ("line 2: put(1, 1)",)
    assert world.writes == [("put", 1, 1)]
    assert (await session.run("n")).value == 1


async def test_a_session_that_is_loaded_with_higher_limits_has_them():
    world = World(lambda name, key: 0)
    small = Session(world.orchestrator, limits=ScriptLimits(memory=5_000_000))
    await small.run("n = put(1, 2)")
    large = Session.load(world.orchestrator, small.dump())
    for _ in range(2):
        assert (await large.run("n + len([0] * 1_000_000)")).value == 1_000_004
    assert world.writes == [("put", 1, 2)]


async def test_a_value_that_is_endless_as_text_is_refused():
    session = Session(World().orchestrator, limits=ScriptLimits(output=1000))
    assert (
        await session.run("x = [1]\nfor i in range(60): x = [x, x]\nx")
    ).error.code == "too_large"
    assert (await session.run("10**99999")).error.code == "too_large"
    assert (await session.run("[" * 5000 + "]" * 5000)).error.code == "invalid_script"
    assert (await session.run("1" + "+1" * 40_000)).error.code == "invalid_script"
    assert (await session.run("#" * 200_000)).error.code == "too_large"


async def test_a_long_computation_moves_to_a_thread_and_repeats_nothing():
    threads = {}

    def note_threads(name, key):
        threads[key] = [thread.name for thread in threading.enumerate()]
        return 0

    world = World(note_threads)
    code = "print(put(1, 2))\nn = 0\nfor i in range(9_000_000): n += 1\nput(2, n)"
    outcome = await Session(world.orchestrator, limits=PATIENT).run(code)
    assert (outcome.output, world.writes) == ("4\n", [("put", 1, 2), ("put", 2, 9_000_000)])
    assert "toolweave-script" in threads[2]
    assert "toolweave-script" not in [thread.name for thread in threading.enumerate()]


@pytest.mark.parametrize("code", ["while True: pass", "get(1), get(2)"])
async def test_cancellation_answers_every_call(code):
    world = World(lambda name, key: 999 if name == "get" else 0)
    session = Session(world.orchestrator, limits=PATIENT)
    async with anyio.create_task_group() as group:
        group.start_soon(session.run, f"put(1, 2)\n{code}")
        await until(lambda: world.writes and workers())
        await (
            until(lambda: world.start_of("get", 1) is not None)
            if "get" in code
            else anyio.sleep(0.1)
        )
        group.cancel_scope.cancel()
    assert session.last.error.code == "cancelled"
    assert session.last.writes == ("line 1: put(1, 2)",)
    assert [one.error.code for one in session.last.results[1:]] == ["cancelled"] * ("get" in code)


@pytest.mark.parametrize("code", ["while True: pass", "try: get(1)\nexcept Exception: put(1, 2)"])
async def test_a_timeout_cannot_be_caught(code):
    world = World(lambda name, key: 999)
    outcome = await Session(world.orchestrator, limits=PATIENT).run(code, timeout=0.2)
    assert outcome.error.code == "timeout"
    assert world.start_of("put", 1, 2) is None


async def test_a_killed_worker_is_an_error_and_the_session_goes_on(on_the_loop):
    def kill_workers(name, key):
        for pid in workers() * (name == "put"):
            os.kill(pid, signal.SIGKILL)
        return 0.05

    session = Session(World(kill_workers).orchestrator)
    await session.run("n = 1")
    outcome = await session.run("n = put(1, 2)\nput(3, 4)")
    assert "interpreter failed" in outcome.error.message
    assert outcome.writes == ("line 1: put(1, 2)",)
    assert (await session.run("n + get(1)")).value == 3


async def run_all(orchestrator, scripts, **options):
    outcomes = {}

    async def run(number, code):
        outcomes[number] = await Session(orchestrator, **options).run(code)

    with anyio.fail_after(60):
        async with anyio.create_task_group() as group:
            for script in enumerate(scripts):
                group.start_soon(run, *script)
    return [outcomes[number] for number in range(len(scripts))]


@pytest.fixture
def two_processes(monkeypatch, on_the_loop):
    monkeypatch.setattr(_pool, "SIZE", 2)


async def test_more_scripts_than_processes_all_wait_for_their_tools_at_once(two_processes):
    arrived, everyone, most = [], anyio.Event(), []

    @tool(read_only=True)
    async def meet(n: int) -> int:
        arrived.append(n)
        most.append(len(workers()))
        if len(arrived) == 24:
            everyone.set()
        await everyone.wait()
        return n

    code = "print('a')\nn = meet({0})\nprint('b')\nn + sum(await asyncio.gather(meet(0), meet(1)))"
    outcomes = await run_all(Orchestrator([meet]), [code.format(n) for n in range(8)])
    assert [(one.output, one.value) for one in outcomes] == [("a\nb\n", n + 1) for n in range(8)]
    assert max(most) == 2


async def test_tools_that_run_scripts_nest_deeper_than_there_are_processes(two_processes):
    async def descend(depth: int) -> int:
        below = Orchestrator([tool(descend, read_only=True)])
        return (await Session(below).run(f"descend({depth - 1}) + 1")).value if depth else 0

    outcomes = await run_all(Orchestrator([tool(descend, read_only=True)]), ["descend(4)"] * 3)
    assert [one.value for one in outcomes] == [4] * 3


async def test_the_limit_on_processes_holds_across_event_loops(two_processes):
    most, values = [], []

    def count_processes(name, key):
        most.append(len(workers()))
        return 0.01

    def run():
        values.append(Session(World(count_processes).orchestrator).run_sync("get(get(1))").value)

    async with anyio.create_task_group() as group:
        for _ in range(8):
            group.start_soon(anyio.to_thread.run_sync, run)
    assert (values, max(most)) == ([13] * 8, 2)


async def test_giving_a_process_back_does_not_renew_the_time_to_compute(monkeypatch):
    monkeypatch.setattr(_pool.Pool, "keep", lambda pool: False)
    session = Session(
        World(lambda name, key: 0.001).orchestrator, limits=ScriptLimits(cpu_seconds=0.1)
    )
    outcome = await session.run(
        "for _ in range(500):\n  put(1, 1)\n  for i in range(200_000): pass"
    )
    assert "at most 0.1 seconds" in outcome.error.message


async def test_a_script_that_gets_no_process_is_refused_and_leaves_the_line(monkeypatch):
    session = Session(World(lambda name, key: 0).orchestrator)
    with monkeypatch.context() as patch:
        patch.setattr(_pool, "_LONGEST_WAIT", 0.01)
        patch.setattr(_workers._QUICK_POOL, "_taken", _pool.SIZE)
        assert (await session.run("get(1)")).error.code == "rate_limited"
        assert not _workers._QUICK_POOL._line
    assert (await session.run("get(1)")).value == 4
