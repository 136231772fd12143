"""The rules at the head of `gate.py`, held against that gate and against the Redis script."""

import random
import subprocess
from pathlib import Path

import pytest

from support.gates import InProcess, InRedis, SimCall
from toolweave import Limit
from toolweave_adapters.redis._script import encode, script


@pytest.fixture
def client(redis_server):
    with redis_server.client() as client:
        yield client


@pytest.fixture(params=["in process", "in redis"])
def new(request):
    """Makes simulations."""
    if request.param == "in process":
        return InProcess
    client = request.getfixturevalue("client")
    return lambda: InRedis(client)


def keep_busy(sim, make, until, start=0.0):
    """A client that sends a batch as soon as its last one has ended."""

    def again():
        if sim.now < until:
            sim.submit(*make(), then=again)

    sim.at(start, again)


def random_load(sim, rng, until, nested):
    """Clients that each want one thing, which keeps it busy, and a few that want several."""
    limits = [
        Limit(concurrency=1, name="a"),
        Limit(concurrency=2, name="b"),
        Limit(rate=3, per=2, name="c"),
        Limit(rate=4, per=3, concurrency=2, name="d"),
    ]
    keys = ["k", "k/1", "k/2", "j"]

    def greedy(nests):
        return SimCall(
            reads=" ".join(rng.sample(keys, rng.randrange(2))),
            writes=" ".join(rng.sample(keys, rng.randrange(3))),
            limits=rng.sample(limits, rng.randrange(4)),
            seconds=rng.uniform(0.1, 1),
            cost=rng.choice([1, 1, 3]),
            inner=[greedy(False) for _ in range(rng.randrange(3) * nests)],
        )

    for _ in range(3):
        for options in [{"reads": "k/1"}, *({"limits": [one]} for one in rng.sample(limits, 3))]:
            keep_busy(sim, lambda o=options: [SimCall(seconds=rng.uniform(1, 2), **o)], until)
        keep_busy(sim, lambda: [greedy(nested) for _ in range(rng.randint(1, 2))], until)


@pytest.mark.parametrize("nested", [False, True])
def test_under_steady_load_every_call_starts_within_a_bound(new, nested):
    for seed in range(15 if new is InProcess else 2):
        sim = new()
        random_load(sim, random.Random(seed), 200, nested)
        sim.run()
        assert all(call.over for call in sim.calls) and sim.is_empty(), seed
        assert max(map(sim.wait_of, sim.calls)) < 60, seed
        assert {call.refusal for call in sim.calls if not call.ancestors} == {None}


@pytest.mark.parametrize("options", [{"concurrency": 1}, {"rate": 1, "per": 0.3}])
@pytest.mark.parametrize("other", ["key", "limit", "nested readers"])
def test_a_call_that_needs_two_busy_things_is_not_passed_for_ever(new, options, other):
    sim, vendor, pool = new(), Limit(name="vendor", **options), Limit(concurrency=1, name="pool")
    makers = {
        "key": lambda: [SimCall(reads="k", seconds=0.47)],
        "limit": lambda: [SimCall(limits=[pool], seconds=0.47)],
        "nested readers": lambda: [
            SimCall(reads="agent", seconds=0, inner=[SimCall(reads="k", seconds=0.47)])
        ],
    }
    for number in range(3):
        keep_busy(sim, makers[other], 30, start=0.16 * number)
        keep_busy(sim, lambda: [SimCall(limits=[vendor], seconds=0.31)], 30)
    sim.run(until=3)
    sim.submit(call := SimCall(writes="k", limits=[vendor, pool]))
    sim.run()
    assert sim.wait_of(call) < 6


def test_calls_from_a_busy_key_do_not_jump_the_queue_of_a_limit(new):
    sim, limit = new(), Limit(concurrency=1, name="one")
    for _ in range(3):
        keep_busy(sim, lambda: [SimCall(writes="k", limits=[limit])], 60)
    sim.run(until=5.5)
    sim.submit(call := SimCall(limits=[limit]))
    sim.run()
    assert sim.wait_of(call) < 4


def test_a_dear_call_is_not_passed_for_ever_by_cheap_ones(new):
    sim, limit = new(), Limit(rate=4, per=2, name="tokens")
    for _ in range(4):
        keep_busy(sim, lambda: [SimCall(limits=[limit], seconds=0.3)], 40)
    sim.run(until=5)
    sim.submit(call := SimCall(limits=[limit], cost=4))
    sim.run()
    assert sim.wait_of(call) < 6


def test_a_reservation_does_not_deadlock_a_nested_call(new):
    # The slower rate is reserved first.
    first, second = Limit(rate=99, per=9, concurrency=1, name="a"), Limit(concurrency=1, name="b")
    sim, both = new(), SimCall(limits=[first, second])
    sim.submit(SimCall(limits=[first]))
    sim.submit(SimCall(limits=[second], seconds=2))
    sim.submit(both)
    sim.run(until=1.5)
    sim.submit(SimCall(limits=[first], seconds=2))
    sim.submit(SimCall(limits=[second], seconds=3, inner=[inner := SimCall(limits=[first])]))
    sim.run()
    assert inner.refusal is None and 5 <= inner.started < both.started < 9


@pytest.mark.parametrize("size", [4, 25])
@pytest.mark.parametrize("options", [{"concurrency": 2}, {"rate": 2}])
def test_in_a_burst_as_many_batches_finish_as_fit(new, size, options):
    sim, limit = new(), Limit(name="v", **options)
    batches = [
        sim.submit(*(SimCall(limits=[limit]) for _ in range(size)), timeout=5 * size + 0.9)
        for _ in range(20)
    ]
    sim.run()
    assert sum(not batch.timed_out for batch in batches) >= 9  # ten would fill the time exactly


@pytest.mark.parametrize("options", [{"concurrency": 2}, {"rate": 2}])
def test_under_lasting_overload_capacity_goes_to_batches_that_can_finish(new, options):
    sim, limit, batches = new(), Limit(name="v", **options), []
    for number in range(200):  # four times what fits
        sim.run(until=number / 2)
        sim.now = number / 2
        batches.append(sim.submit(*(SimCall(limits=[limit]) for _ in range(4)), timeout=10.2))
    sim.run()
    assert sum(not batch.timed_out for batch in batches) >= 50


def test_the_chain_behind_a_call_counts_towards_its_batchs_time(new):
    sim, limit = new(), Limit(concurrency=1, name="one")
    sim.submit(SimCall(limits=[limit]))
    sim.submit(long := SimCall(limits=[limit], chain=9), timeout=8)
    sim.submit(short := SimCall(limits=[limit], chain=2), timeout=8)
    sim.run()
    assert (short.started, long.started) == (1, 2)


def test_a_batch_that_cannot_finish_still_gets_what_nobody_else_wants(new):
    sim, limit = new(), Limit(concurrency=1, name="one")
    hopeless = sim.submit(*(SimCall(limits=[limit]) for _ in range(20)), timeout=6.5)
    other = sim.submit(*(SimCall(limits=[limit]) for _ in range(3)))
    sim.run()
    assert [call.started for call in other.calls] == [1, 2, 3]
    assert [call.started for call in hopeless.calls[:5]] == [0, 4, 5, 6, None]


def test_a_large_batch_and_small_ones_do_not_hold_each_other_up(new):
    sim, limit = new(), Limit(concurrency=1, name="one")
    large = sim.submit(*(SimCall(limits=[limit]) for _ in range(200)))
    for _ in range(2):
        keep_busy(sim, lambda: [SimCall(limits=[limit]) for _ in range(2)], 500)
    sim.run()
    assert large.ended <= 400
    assert max(sim.wait_of(call) for call in sim.calls if call.batch is not large) <= 8


@pytest.mark.parametrize("step", [-3600, -3])
def test_a_rate_neither_stalls_nor_overflows_when_the_servers_clock_steps_back(client, step):
    sim, limit = InRedis(client), Limit(rate=2, per=5, name="v")
    batch = sim.submit(*(SimCall(limits=[limit]) for _ in range(8)))
    sim.run(until=6.5)
    sim.clock_error = step
    sim.run()
    assert batch.ended < 17 + 5  # the time since the last message is not known to have passed


@pytest.mark.parametrize(("step", "lasts"), [(-30, 1), (0, 1), (0.5, 0.5)])
def test_a_silent_workers_lease_outlasts_no_step_back_and_is_cut_by_one_forward(
    client, step, lasts
):
    """Times are in leases."""
    sim = InRedis(client)
    sim.submit(holder := SimCall(writes="k"))
    sim.running.remove(holder)  # its process has died
    sim.worker, sim.clock_error = "another", step * sim.LEASE
    sim.submit(waiter := SimCall(writes="k"))
    for leases in lasts - 0.01, lasts + 0.01:
        assert waiter.started is None
        sim.now = leases * sim.LEASE
        sim.send("update", waiter)
    assert waiter.started is not None


def test_the_script_of_the_last_release_can_share_the_keys(client):
    def released(part):
        command = ["git", "show", f"e926150:adapters/toolweave_adapters/redis/{part}.lua"]
        shown = subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, text=True)
        return shown.stdout or pytest.skip("this checkout has no history")

    def either_encoding(request, ancestors):
        encoded = encode(request, ancestors)
        if rng.random() < 0.5:
            return encoded
        rng.shuffle(encoded["needs"])
        known = ["enters", "opposes", "needs", "ancestors", "batch", "priority"]
        return {name: encoded[name] for name in known}

    scripts = ["".join(map(released, ["state", "gate", "sync"])), script()]
    for seed in range(4):
        rng = random.Random(seed)
        sim = InRedis(client, scripts, rng.choice)
        sim.encode = either_encoding
        random_load(sim, rng, 100, nested=seed % 2)
        sim.run()
        assert all(call.over for call in sim.calls), seed
