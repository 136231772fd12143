"""Claims and limits mean across coordinators what they mean within one orchestrator."""

import asyncio
import random
import threading
import time
from contextlib import asynccontextmanager

import pytest
import trio

from support.serial_cases import World, approve, make_case, outcomes, serial
from toolweave import Call, Caller, Context, Limit, Orchestrator, ToolError, tool
from toolweave._scheduling.claim_table import conflict
from toolweave._scheduling.keys import parse_key
from toolweave.lowlevel import LeaseRequest, end_notice, engine_of
from toolweave_adapters.redis import RedisJournal

pytestmark = pytest.mark.anyio


class Desk:
    """Tools that note when they start, and end when the test lets them."""

    def __init__(self, join, **options):
        self.started = []
        self._doors = {}

        async def work(name: str, key: str = "", cost: float = 1):
            self.started.append(name)
            await self._door(name).wait()

        self.tools = [
            tool(work, name="read", reads=lambda key: key),
            tool(work, name="write", writes=lambda key: key, confirm=False),
            tool(work, name="limited", reads=lambda key: key, **options),
        ]
        self._join = join

    def _door(self, name):
        return self._doors.setdefault(name, asyncio.Event())

    def orchestrator(self):
        return Orchestrator(self.tools, coordinator=self._join())

    async def begin(self, kind, name, key="", **options):
        """Starts a batch on a coordinator of its own, and waits until Redis has its request."""
        orchestrator = self.orchestrator()
        task = asyncio.create_task(
            orchestrator.run([Call("", kind, {"name": name, "key": key})], **options)
        )
        await until(lambda: task.done() or name in self.started or waiting(orchestrator))
        return task

    async def end(self, name, *then):
        """Lets a call end, and checks that just these start because of it."""
        before = len(self.started)
        self._door(name).set()
        await until(lambda: len(self.started) >= before + len(then))
        await asyncio.sleep(0.03)
        assert sorted(self.started[before:]) == sorted(then)


def waiting(orchestrator):
    return len(engine_of(orchestrator).coordinator._worker()._waiting)


async def until(condition):
    async with asyncio.timeout(20):
        while not condition():
            await asyncio.sleep(0.002)


@pytest.fixture(autouse=True)
async def opened(join):
    """Sits out the lease for which a new server grants nothing."""
    lease = await join().acquire(LeaseRequest(claims=[(("opening",), "reads")]))
    lease.release()


async def test_reads_share_and_nobody_overtakes_a_waiting_write(join):
    desk = Desk(join)
    order = [("read", "r1"), ("read", "r2"), ("write", "w1"), ("read", "r3"), ("write", "w2")]
    tasks = [await desk.begin(kind, name, "row:1") for kind, name in order]
    assert desk.started == ["r1", "r2"]
    await desk.end("r1")
    await desk.end("r2", "w1")
    await desk.end("w1", "r3")
    await desk.end("r3", "w2")
    await desk.end("w2")
    results = [one[0] for one in await asyncio.gather(*tasks)]
    assert all(result.ok for result in results)
    assert results[0].waited["claims"] < results[4].waited["claims"] > 0.08


async def test_keys_nest(join):
    desk = Desk(join)
    keys = {"orders": "db:shop/orders", "other": "db:shopping", "shop": "db:shop", "all": "db:"}
    tasks = [await desk.begin("write", name, key) for name, key in keys.items()]
    assert desk.started == ["orders", "other"]
    await desk.end("orders", "shop")
    await desk.end("shop")
    await desk.end("other", "all")
    await desk.end("all")
    await asyncio.gather(*tasks)


async def test_a_cancelled_waiter_leaves_the_queue(join):
    desk = Desk(join)
    first = await desk.begin("read", "r1", "k")
    writer = await desk.begin("write", "w", "k")
    last = await desk.begin("read", "r2", "k")
    writer.cancel()
    await until(lambda: "r2" in desk.started)
    await desk.end("r1")
    await desk.end("r2")
    await asyncio.gather(first, last)


async def test_a_call_that_waits_for_one_thing_holds_no_other(join):
    desk = Desk(join, limit=Limit(concurrency=1, name="one"))
    tasks = [await desk.begin("write", "holder", "a"), await desk.begin("limited", "on a", "a")]
    tasks += [await desk.begin("limited", "on b", "b"), await desk.begin("limited", "on c", "c")]
    tasks += [await desk.begin("write", "writes c", "c")]
    assert desk.started == ["holder", "on b", "writes c"]
    await desk.end("writes c")
    await desk.end("on b", "on c")
    await desk.end("holder")
    await desk.end("on c", "on a")
    await desk.end("on a")
    await asyncio.gather(*tasks)


async def test_the_oldest_batch_and_the_smallest_take_turns(join):
    desk = Desk(join, limit=Limit(concurrency=1, name="one"))
    tasks = [await desk.begin("limited", "first")]
    for batch, size in ("a", 5), ("b", 2):
        orchestrator = desk.orchestrator()
        calls = [Call("", "limited", {"name": f"{batch}{n}"}) for n in range(size)]
        tasks.append(asyncio.create_task(orchestrator.run(calls)))
        await until(lambda one=orchestrator, size=size: waiting(one) == size)
    turns = ["first", "a0", "b0", "a1", "b1", "a2", "a3", "a4"]
    for index, name in enumerate(turns):
        await desk.end(name, *turns[index + 1 : index + 2])
    await asyncio.gather(*tasks)


async def test_cost_by_and_max_wait(join):
    limit = Limit(
        rate=10, per=600, cost=lambda cost: cost, by="{caller.tenant}", max_wait=1, name="quota"
    )

    @tool(reads=[], limit=limit)
    async def spend(cost: float): ...

    async def code(tenant, cost):
        orchestrator = Orchestrator([spend], coordinator=join())
        [result] = await orchestrator.run(
            [Call("", "spend", {"cost": cost})], caller=Caller("u", (), tenant)
        )
        return result.error and (result.error.code, result.error.retryable)

    assert await code("a", 7.5) is None
    assert await code("a", 3) == ("rate_limited", True)
    assert await code("b", 10) is None
    assert await code("a", 2.5) is None
    assert await code("a", 0.1) == ("rate_limited", True)


async def test_max_wait_ends_a_wait_for_a_slot(join):
    desk = Desk(join, limit=Limit(concurrency=1, max_wait=0.2, name="one"))
    holder = await desk.begin("limited", "holder")
    [result] = await (await desk.begin("limited", "late"))
    assert result.error.code == "rate_limited" and result.ended >= 0.19
    await desk.end("holder")
    await holder


async def test_a_start_counts_from_when_the_tool_began(join):
    starts = []

    @tool(writes="k:{n}", confirm=False, limit=Limit(rate=1, per=0.3, name="slow"))
    async def send(n: int):
        starts.append(time.monotonic())
        await asyncio.sleep(0.7)

    late, prompt = (Orchestrator([send], coordinator=join()) for _ in range(2))
    save, saving = late.journal.save, asyncio.Event()

    async def slow_save(*arguments):
        saving.set()
        await asyncio.sleep(0.5)
        await save(*arguments)

    late.journal.save, late.journal.durable = slow_save, True
    first = asyncio.create_task(late.run([Call("", "send", {"n": 1})]))
    await saving.wait()
    await asyncio.gather(first, prompt.run([Call("", "send", {"n": 2})]))
    assert starts[1] - starts[0] >= 0.3


async def test_retry_after_pauses_the_limit_for_all(join):
    times = []

    @tool(reads=[], retries=0, limit=Limit(rate=100, name="vendor"))
    async def ask(seconds: float | None = None):
        times.append(time.monotonic())
        if seconds:
            raise ToolError("slow down", retry_after=seconds)

    async def run(**arguments):
        orchestrator = Orchestrator([ask], coordinator=join())
        [result] = await orchestrator.run([Call("", "ask", arguments)])
        engine_of(orchestrator).coordinator.close()
        return result

    await run(seconds=0.4)
    assert (await run()).ok and times[1] - times[0] >= 0.399
    await run(seconds=600)
    assert (await run()).error.code == "rate_limited"


async def test_a_breaker_opens_for_all_and_lets_one_test_through(join):
    calls = []

    @tool(reads=[], retries=0, limit=Limit(breaker=2, cooldown=1, name="vendor"))
    async def ask(fail: bool):
        calls.append(fail)
        await asyncio.sleep(0.05)
        if fail:
            raise ConnectionError

    async def codes(*fails):
        orchestrator = Orchestrator([ask], coordinator=join())
        results = await orchestrator.run([Call("", "ask", {"fail": fail}) for fail in fails])
        engine_of(orchestrator).coordinator.close()
        return [result.error and result.error.code for result in results]

    assert await codes(True) == await codes(True) == ["tool_error"]
    assert await codes(False) == ["unavailable"] and len(calls) == 2
    await asyncio.sleep(1)
    assert await codes(False, False) == [None, "unavailable"]
    assert await codes(False, False) == [None, None]


async def test_limits_without_a_name_stay_local(join):
    desk = Desk(join)
    orchestrators = []
    for _ in range(2):
        own = tool(desk.tools[0].fn, name="own", reads=[], limit=Limit(concurrency=1))
        orchestrators.append(Orchestrator([own], coordinator=join()))
    calls = [Call("", "own", {"name": "x"})] * 2
    tasks = [asyncio.create_task(orchestrator.run(calls)) for orchestrator in orchestrators]
    await until(lambda: len(desk.started) == 2)
    await desk.end("x", "x", "x")
    await asyncio.gather(*tasks)


async def test_a_call_that_waits_on_redis_holds_no_slot_of_its_process(join):
    desk = Desk(join)
    holder = await desk.begin("write", "holder", "k")
    orchestrator = Orchestrator(desk.tools, coordinator=join(), concurrency=1)

    def begin(name, key):
        return asyncio.create_task(
            orchestrator.run([Call("", "write", {"name": name, "key": key})])
        )

    waiter = begin("waiter", "k")
    await until(lambda: waiting(orchestrator))
    other = begin("other", "elsewhere")
    await until(lambda: "other" in desk.started)
    # Nor does it hold its key for long while it waits for the slot.
    later = await desk.begin("write", "later", "k")
    await desk.end("holder", "later")
    await desk.end("other")
    await desk.end("later", "waiter")
    await desk.end("waiter")
    assert all(results[0].ok for results in await asyncio.gather(holder, waiter, other, later))


async def test_a_local_rate_holds_for_calls_that_waited_on_redis(join):
    starts = []

    @tool(writes="k", confirm=False, limit=Limit(rate=3, per=0.2))
    async def send():
        starts.append(time.monotonic())
        await asyncio.sleep(0.01)

    orchestrator = Orchestrator([send], coordinator=join())
    runs = await asyncio.gather(*(orchestrator.run([Call("", "send")]) for _ in range(9)))
    assert all(results[0].ok for results in runs)
    assert min(b - a for a, b in zip(starts, starts[3:], strict=False)) >= 0.19


async def test_limits_that_cannot_be_shared_are_refused(join):
    twice = [Limit(rate=1, name="v"), Limit(concurrency=1, name="v")]
    tools = [
        tool(lambda: 1, name="twice", reads=[], limit=twice),
        tool(lambda: 1, name="odd", reads=[], limit=Limit(rate=1, by=lambda deps: deps, name="o")),
    ]
    orchestrator = Orchestrator(tools, coordinator=join())
    first, second = await orchestrator.run([Call("", "twice"), Call("", "odd")], deps=object())
    assert "two different limits named 'v'" in first.error.message
    assert "by= gave a value of type object" in second.error.message


async def test_a_nested_batch_borrows_and_overtakes(join):
    limit, order, go = Limit(concurrency=1, name="one"), [], asyncio.Event()
    running = 0

    @tool(writes="doc:a/{name}", confirm=False, limit=limit)
    async def child(name: str):
        nonlocal running
        running += 1
        await asyncio.sleep(0.01)
        order.append((name, running))
        running -= 1

    @tool(writes="doc:a", confirm=False, limit=limit)
    async def parent():
        order.append("parent")
        await go.wait()
        return [r.ok for r in await one.run([Call("", "child", {"name": n}) for n in "xyz"])]

    one, other = (Orchestrator([parent, child], coordinator=join()) for _ in range(2))
    outer = asyncio.create_task(one.run([Call("", "parent")]))
    await until(lambda: order)
    outsider = asyncio.create_task(other.run([Call("", "child", {"name": "outsider"})]))
    await until(lambda: waiting(other))
    go.set()
    assert (await outer)[0].value == [True] * 3 and (await outsider)[0].ok
    assert order == ["parent", ("x", 1), ("y", 1), ("z", 1), ("outsider", 1)]


async def test_a_circle_of_nested_waits_is_broken(join):
    both = asyncio.Barrier(2)

    @tool(writes="k:{mine}", confirm=False)
    async def outer(mine: str, theirs: str, context: Context):
        await both.wait()
        [result] = await context.deps.run([Call("", "inner", {"key": theirs})])
        return result.error and result.error.code

    @tool(writes="k:{key}", confirm=False)
    async def inner(key: str): ...

    async def run(mine, theirs):
        orchestrator = Orchestrator([outer, inner], coordinator=join())
        results = await orchestrator.run(
            [Call("", "outer", {"mine": mine, "theirs": theirs})], deps=orchestrator
        )
        return results[0].value

    assert set(await asyncio.gather(run("a", "b"), run("b", "a"))) == {None, "resource_busy"}


async def test_a_thread_that_cannot_be_stopped_keeps_its_claim(join):
    end = threading.Event()

    @tool(writes="k", confirm=False, timeout=0.2)
    def hang():
        end.wait(30)

    @tool(writes="k", confirm=False)
    async def write(): ...

    one, other = (Orchestrator([hang, write], coordinator=join()) for _ in range(2))
    # Its loop is gone long before its thread ends.
    [result] = await asyncio.to_thread(asyncio.run, one.run([Call("", "hang")]))
    assert result.error.code == "outcome_unknown"
    [result] = await other.run([Call("", "write")])
    assert result.error.code == "resource_busy" and result.ended >= 4.9
    end.set()
    await until(lambda: not engine_of(one).coordinator._worker()._known)
    assert (await other.run([Call("", "write")]))[0].ok


async def test_asyncio_trio_and_threads_share_a_coordinator(join):
    counter, tokens = [0], []

    @tool(writes="counter", confirm=False)
    def bump(context: Context):
        seen = counter[0]
        time.sleep(0.001)
        counter[0] = seen + 1
        tokens.append(context.fencing_token)

    orchestrator, calls = Orchestrator([bump], coordinator=join()), [Call("", "bump")] * 20
    await asyncio.gather(
        orchestrator.run(calls),
        asyncio.to_thread(trio.run, orchestrator.run, calls),
        *(asyncio.to_thread(orchestrator.run_sync, calls) for _ in range(3)),
    )
    assert counter == [100] and tokens == sorted(set(tokens))


@pytest.mark.parametrize("seed", range(3))
async def test_random_traffic_never_conflicts_and_leaves_nothing(
    join, redis_server, namespace, seed
):
    rng, holders, faults = random.Random(seed), [], []
    keys = ["a:", "a:x", "a:x/1", "a:y", "b:", "b:x", "c:"]
    limits = [Limit(concurrency=3, name="p"), Limit(concurrency=2, rate=60, per=0.1, name="q")]

    @asynccontextmanager
    async def holding(claims, limit, above):
        others = [one for one in holders if not any(one is mine for mine in above)]
        faults.extend(one for one in others if conflict(one[0], claims))
        # A parent lends its slot to a child, so only calls without a parent are counted.
        if not above and sum(one[1:] == (limit, 0) for one in holders) >= limits[limit].concurrency:
            faults.append(limit)
        me = (claims, limit, len(above))
        holders.append(me)
        try:
            yield me
        finally:
            holders[:] = [one for one in holders if one is not me]

    def make(limit):
        async def work(read: str, write: str, nest: bool, context: Context):
            orchestrator, above = context.deps
            end_notice()()  # a cancelled write need not keep its keys
            claims = [(parse_key(k, ""), m) for k, m in ((read, "reads"), (write, "writes")) if k]
            async with holding(claims, limit, above) as me:
                await asyncio.sleep(rng.random() / 500)
                if nest:
                    await orchestrator.run(
                        [call(False), call(False)], deps=(orchestrator, [*above, me])
                    )

        return tool(
            work,
            name=f"t{limit}",
            reads=lambda read: read,
            writes=lambda write: write,
            confirm=False,
            limit=limits[limit],
        )

    def call(may_nest):
        write = rng.choice(keys) if rng.random() < 0.5 else ""
        nest = may_nest and rng.random() < 0.3
        return Call(
            "", rng.choice(["t0", "t1"]), {"read": rng.choice(keys), "write": write, "nest": nest}
        )

    orchestrators = [
        Orchestrator([make(0), make(1)], coordinator=join(), concurrency=n) for n in (3, 4, 9)
    ]

    async def client(orchestrator):
        codes = set()
        for _ in range(10):
            timeout = rng.choice([None, None, rng.random() / 20])
            results = await orchestrator.run(
                [call(True), call(True)], deps=(orchestrator, []), timeout=timeout
            )
            codes |= {result.error and result.error.code for result in results}
        return codes

    async with asyncio.timeout(60):
        codes = set().union(
            *await asyncio.gather(*(client(orchestrator) for orchestrator in orchestrators * 4))
        )
    assert None in codes and codes <= {None, "timeout", "outcome_unknown", "skipped"}
    assert not faults
    for orchestrator in orchestrators:
        engine_of(orchestrator).coordinator.close()
    with redis_server.client() as store:
        lasting = {k.split(":")[2] for k in store.keys(f"{{{namespace}}}*") if store.ttl(k) == -1}
    assert lasting == {"meta", "workers", "sequence"}


async def test_the_serial_equivalence_cases(join, redis_server, namespace):
    """Each case has a world of its own, but all contend for the same keys, limit and journal."""
    limit = Limit(rate=2000, concurrency=4, name="all")
    journal = RedisJournal(redis_server.url, namespace=namespace)

    async def check(seeds):
        world, coordinator = World(tick=0), join(lease=10)
        tools = world.tools(limit=limit)
        orchestrator = Orchestrator(
            tools, approve=approve, coordinator=coordinator, journal=journal
        )
        for seed in seeds:
            world.reset()
            results = await orchestrator.run(calls := make_case(seed, size=16), key=str(seed))
            assert (outcomes(results), world.cells) == serial(calls).outcome, seed

    await asyncio.gather(*(check(range(first, 300, 4)) for first in range(4)))
