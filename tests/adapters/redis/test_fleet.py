"""Real processes on a real server, with some of them killed."""

import signal
import subprocess
import sys
import time
from bisect import bisect_left
from os import kill

import pytest

from support import redis_workers as workers
from support.journal_processes import CONTEXT, Child, noted
from toolweave import Call, Context, Orchestrator, tool


@pytest.fixture
def fleet(redis_server, namespace, join):
    """The arguments that every worker begins with, once the server grants leases."""
    assert write(join()).ok
    return redis_server.url, namespace


def write(coordinator, **options):
    def token(context: Context):
        return context.fencing_token

    orchestrator = Orchestrator([tool(token, writes="k", confirm=False)], coordinator=coordinator)
    return orchestrator.run_sync([Call("", "token")], **options)[0]


def wait_for(condition):
    give_up = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < give_up
        time.sleep(0.005)


def test_four_processes_fill_a_rate_and_never_pass_it(fleet):
    rate, per, barrier = 100, 2.0, CONTEXT.Barrier(4)
    children = [Child(workers.spend_quota, *fleet, barrier, rate, per, 100) for _ in range(4)]
    starts = sorted(start for child in children for start in child.result())
    assert len(starts) == 400
    assert max(bisect_left(starts, start + per) - n for n, start in enumerate(starts)) == rate
    # Each start frees a place one window later. This is the share of the time they were taken.
    gaps = [later - earlier for earlier, later in zip(starts, starts[rate:], strict=False)]
    assert per * len(gaps) / sum(gaps) >= 0.95


def test_no_update_is_lost_in_10_000_contended_writes(fleet, tmp_path):
    (path := tmp_path / "counter").write_bytes(bytes(8))
    barrier = CONTEXT.Barrier(4)
    children = [Child(workers.add_to_counters, *fleet, barrier, path, 2500) for _ in range(4)]
    shares = [child.result() for child in children]
    values, tokens = zip(*sorted(pair for share in shares for pair in share), strict=True)
    assert values == tuple(range(1, 10_001)) and int.from_bytes(path.read_bytes()) == 10_000
    assert list(tokens) == sorted(set(tokens))
    assert max(min(share)[0] for share in shares) < min(max(share)[0] for share in shares)


def test_a_killed_holder_frees_its_claim_and_slot_and_a_live_one_does_not(fleet, join, tmp_path):
    effects = tmp_path / "effects"
    holder = Child(workers.hold, *fleet, effects, 60)
    try:
        wait_for(lambda: noted(effects))
        next_in_line = Child(workers.hold, *fleet, effects, 0)
        assert write(join(), timeout=1.5 * workers.LEASE).error.code == "timeout"
    finally:
        holder.kill()
    assert next_in_line.result() == "ok"
    first, second = map(int, noted(effects))
    assert first < second


def test_a_frozen_holder_learns_that_it_lost_its_lease(fleet, join, tmp_path):
    effects = tmp_path / "effects"
    holder = Child(workers.hold, *fleet, effects, 1)
    try:
        wait_for(lambda: noted(effects))
        kill(holder.process.pid, signal.SIGSTOP)
        assert write(join()).value > int(noted(effects)[0])
        kill(holder.process.pid, signal.SIGCONT)
        assert holder.result() == "outcome_unknown"
    finally:
        holder.kill()


def test_a_process_that_exits_at_once_has_released(fleet, join, tmp_path):
    for _ in range(5):
        assert Child(workers.hold, *fleet, tmp_path / "effects", 0, 600).result() == "ok"
        assert write(join(), timeout=10).ok


FORKS = """
import asyncio, os, sys
from toolweave import Call, Orchestrator, tool
from toolweave_adapters.redis import RedisCoordinator, RedisJournal

url, namespace = sys.argv[1:]
orchestrator = Orchestrator(
    [tool(os.getpid, name="pid", writes="k", confirm=False)],
    coordinator=RedisCoordinator(url, namespace=namespace, lease=600),
    journal=RedisJournal(url, namespace=namespace),
)
run = lambda key: asyncio.run(orchestrator.run([Call("", "pid")], key=key, timeout=20))[0].value
run("before")
if child := os.fork():
    assert os.waitpid(child, 0)[1] == 0 and run("child") == child and run("after") == os.getpid()
else:
    assert run("before") == os.getppid() and run("child") == os.getpid()
"""


def test_a_forked_child_has_leases_of_its_own(fleet, join):
    subprocess.run([sys.executable, "-c", FORKS, *fleet], check=True, timeout=60)
    assert write(join(), timeout=10).ok


def test_redis_is_restarted_mid_run(own_server, namespace, tmp_path):
    server, effects = own_server("--appendfsync", "always"), tmp_path / "effects"
    arguments = server.url, namespace, effects
    children = [Child(workers.serve_through_restarts, *arguments, name, 30) for name in "abcd"]
    for lines in (40, 140):
        wait_for(lambda lines=lines: len(noted(effects)) >= lines)
        server.restart()
    codes = {what: code for child in children for what, code in child.result().items()}
    steps = [line.split() for line in noted(effects)]
    begun = [what for _, what, _ in steps[::2]]

    assert len(codes) == 120 and set(codes.values()) <= {None, "outcome_unknown"}
    assert len(begun) == len(set(begun)), "an effect happened twice"
    assert {what for what, code in codes.items() if code is None} <= set(begun)
    assert list(codes.values()).count(None) >= 112  # at most one a worker and restart is in doubt
    assert [["end", *step[1:]] for step in steps[::2]] == steps[1::2], "two writes overlapped"
    tokens = [int(token) for _, _, token in steps[::2]]
    assert tokens == sorted(set(tokens))
