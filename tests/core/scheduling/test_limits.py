import random
import time

import anyio
import pytest
from aiolimiter import AsyncLimiter

from support.batches import calls, codes, sleeper, starts, together
from support.virtual_time import virtual
from toolweave import Caller, Limit, Orchestrator, ToolError, tool


def limited(limit, **options):
    return Orchestrator([sleeper("r", reads=[], limit=limit)], **options)


@virtual
async def test_the_first_n_start_at_once_and_no_window_holds_more():
    results = await limited(Limit(rate=3, per=10)).run(calls(*"r" * 7))
    assert starts(results) == [0, 0, 0, 10, 10, 10, 20]
    assert results[6].waited["rate"] == 20


@virtual
async def test_random_traffic_keeps_every_limit_and_all_of_it_is_served():
    for seed in range(40):
        await random_traffic(random.Random(seed))


async def random_traffic(rng):
    shared, own = Limit(rate=5, per=3, cost=lambda n: n), Limit(concurrency=2)
    log, running = [], {"all": 0, "own": 0}

    def make(name, limit, **claims):
        async def run(n: int, key: int, seconds: float):
            log.append((anyio.current_time(), n))
            counted = ["all", "own"] if own in limit else ["all"]
            running.update({one: running[one] + 1 for one in counted})
            assert running["all"] <= 4 and running["own"] <= 2
            await anyio.sleep(seconds)
            running.update({one: running[one] - 1 for one in counted})

        return tool(run, name=name, limit=limit, **claims)

    writer = make("w", [own, shared], writes="k:{key}", confirm=False)
    orchestrator = Orchestrator([make("r", [shared], reads="k:{key}"), writer], concurrency=4)

    def call():
        numbers = {"n": rng.randint(1, 5), "key": rng.randrange(3), "seconds": rng.randrange(6)}
        return rng.choice("rw"), numbers

    batches = [calls(*(call() for _ in range(rng.randint(1, 8)))) for _ in range(8)]
    with anyio.fail_after(10_000):
        results = await together(*map(orchestrator.run, batches))
    assert {code for one in results for code in codes(one)} == {"ok"}
    for start, _ in log:
        assert sum(n for when, n in log if start <= when < start + 3 - 1e-9) <= 5


def test_a_real_window_holds_when_the_loop_is_slow_to_start_the_first_calls():
    seen = []

    @tool(reads=[], limit=Limit(rate=3, per=0.1))
    async def slow_start():
        seen.append(time.monotonic())
        time.sleep(0.02 if len(seen) <= 3 else 0)

    Orchestrator([slow_start]).run_sync(calls(*["slow_start"] * 6))
    # The slack is for the moment between the gate's reading of the clock and the tool's.
    assert min(late - early for early, late in zip(seen, seen[3:], strict=False)) > 0.085


@virtual
async def test_one_limit_per_tenant_and_idle_ones_are_forgotten():
    limit = Limit(rate=1, by="{caller.tenant}")
    orchestrator = limited(limit)
    runs = [orchestrator.run(calls("r"), caller=Caller("u", tenant=name)) for name in "aab"]
    assert [starts(one)[0] for one in await together(*runs)] == [0, 1, 0]
    for n in range(500):
        await orchestrator.run(calls("r"), caller=Caller("u", tenant=str(n)))
    assert len(limit.buckets()) <= 64


@virtual
async def test_tenants_whose_names_fold_alike_have_limits_of_their_own():
    orchestrator = limited(Limit(rate=1, by="{caller.tenant}"))
    tenants = ["acme", "Acme", "7", "07", "acme"]
    runs = [orchestrator.run(calls("r"), caller=Caller("u", tenant=name)) for name in tenants]
    assert [starts(one)[0] for one in await together(*runs)] == [0, 0, 0, 0, 1]


@virtual
async def test_a_limit_is_shared_among_orchestrators():
    limit = Limit(rate=1, per=5)
    results = await together(limited(limit).run(calls("r")), limited(limit).run(calls("r")))
    assert starts(results[1]) == [5]


@virtual
async def test_max_wait():
    results = await limited(Limit(rate=1, per=10, max_wait=15)).run(calls(*"rrr"))
    assert codes(results) == ["ok", "ok", "rate_limited"]
    results = await limited(Limit(concurrency=1, max_wait=0.5)).run(calls(*"rr"))
    assert (codes(results), results[1].ended) == (["ok", "rate_limited"], 0.5)


@virtual
async def test_a_cost_that_can_never_fit_is_refused():
    orchestrator = limited(Limit(rate=5, cost=lambda seconds: seconds))
    assert codes(await orchestrator.run(calls(("r", {"seconds": 6}), "r"))) == ["too_large", "ok"]


@virtual
async def test_waiting_for_rate_holds_neither_key_nor_slot():
    slow = sleeper("w", writes="k:{key}", confirm=False, limit=Limit(rate=1, per=100))
    orchestrator = Orchestrator([slow, sleeper("r", reads="k:{key}")], concurrency=1)
    results = await together(orchestrator.run(calls("w", "w")), orchestrator.run(calls("r")))
    assert [starts(one) for one in results] == [[0, 100], [1]]


@virtual
async def test_waiting_for_a_key_spends_no_rate():
    holder = sleeper("w", writes="k:{key}", confirm=False)
    orchestrator = Orchestrator([holder, sleeper("r", reads="k:{key}", limit=Limit(rate=1, per=9))])
    batches = [calls(("w", {"seconds": 5})), calls("r"), calls(("r", {"key": "free"}))]
    assert [starts(one)[0] for one in await together(*map(orchestrator.run, batches))] == [0, 9, 0]


@virtual
async def test_a_small_batch_takes_turns_with_a_large_one():
    orchestrator = limited(None, concurrency=1)
    big, small = await together(orchestrator.run(calls(*"r" * 50)), orchestrator.run(calls(*"rr")))
    assert (starts(small), starts(big)[-1]) == ([2, 4], 51)


@virtual
async def test_the_longest_chain_goes_first():
    chain = ["r", ("r", {"value": "{{call:4}}"}), ("r", {"value": "{{call:5}}"})]
    results = await limited(None, concurrency=2).run(calls("r", "r", "r", *chain))
    assert max(result.ended for result in results) == 3


@pytest.mark.anyio
async def test_a_leaky_bucket_is_shared_with_the_hosts_own_code():
    limiter = AsyncLimiter(2, 3600)
    await limiter.acquire()
    results = await limited(limiter).run(calls(*[("r", {"seconds": 0})] * 2), timeout=0.3)
    assert codes(results) == ["ok", "timeout"]
    assert not limiter.has_capacity()
    assert (
        codes(await limited(AsyncLimiter(1, 0.02)).run(calls(*[("r", {"seconds": 0})] * 3)))
        == ["ok"] * 3
    )


@virtual
async def test_a_leaky_bucket_on_trio_is_an_error_and_not_a_hang():
    results = await limited(AsyncLimiter(1)).run(calls("r"))
    assert "asyncio" in results[0].error.message


def service(replies, limit, **options):
    """A tool that raises each of `replies` in turn, and the times at which it was called."""
    times, began = [], anyio.current_time()

    @tool(reads=[], limit=limit, **options)
    async def ask():
        times.append(round(anyio.current_time() - began, 6))
        await anyio.sleep(1)
        if replies and (reply := replies.pop(0)):
            raise reply

    return Orchestrator([ask, sleeper("other", reads=[])], concurrency=10), times


@virtual
async def test_retry_after_pauses_the_whole_limit_and_nothing_else():
    orchestrator, times = service([ToolError("429", retry_after=20)], Limit(concurrency=1))
    batch = calls("ask", "ask", ("other", {"seconds": 2}), ("other", {"value": "{{call:3}}"}))
    results = await orchestrator.run(batch)
    assert (codes(results), times, starts(results)[3]) == (["ok"] * 4, [0, 21, 22], 2)


@virtual
async def test_a_very_long_retry_after_fails_calls_rather_than_holding_them():
    orchestrator, times = service([ToolError("429", retry_after=3600)], Limit(concurrency=1))
    assert codes(await orchestrator.run(calls("ask", "ask"))) == ["tool_error", "rate_limited"]
    assert times == [0]


@virtual
async def test_the_breaker_stops_calls_and_then_lets_one_test_the_service():
    down = [ConnectionError()] * 3
    orchestrator, times = service(down, Limit(concurrency=1, breaker=2, cooldown=30), retries=0)
    results = await orchestrator.run(calls(*["ask"] * 4))
    assert codes(results) == ["tool_error"] * 2 + ["unavailable"] * 2
    await anyio.sleep(30)
    assert codes(await orchestrator.run(calls("ask", "ask"))) == ["tool_error", "unavailable"]
    await anyio.sleep(30)
    assert codes(await orchestrator.run(calls("ask"))) == ["ok"]
    assert codes(await orchestrator.run(calls("ask", "ask"))) == ["ok", "ok"]
    assert len(times) == 6


@pytest.mark.parametrize(
    "options", [{}, {"rate": 0}, {"rate": float("nan")}, {"concurrency": 1.5}, {"rate": 0.5}]
)
def test_a_limit_that_makes_no_sense_raises(options):
    with pytest.raises(ValueError):
        Limit(**options)


@pytest.mark.parametrize("options", [{"by": ["{caller.tenant}"]}, {"name": 7}])
def test_an_option_of_the_wrong_type_is_not_ignored(options):
    with pytest.raises(TypeError, match=f"{next(iter(options))}= takes"):
        Limit(rate=1, **options)
