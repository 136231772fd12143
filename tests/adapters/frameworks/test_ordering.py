"""In every framework, calls keep their order where they conflict, and overlap where they do not."""

import asyncio
import random
import threading
import time

import pytest

from adapters.frameworks.shop import DECLARE, Shop, append
from support.frameworks import FRAMEWORKS
from toolweave import Call, Limit, Orchestrator, tool

pytestmark = [pytest.mark.anyio, pytest.mark.timeout(20)]


@pytest.fixture(params=FRAMEWORKS)
def framework_name(request):
    return request.param


async def test_the_framework_alone_loses_an_update(framework):
    both_have_read = threading.Barrier(2)
    notes = [""]

    def append(name: str, text: str) -> str:
        before = notes[0]
        both_have_read.wait(5)
        notes[0] = before + text
        return "ok"

    await framework([append], woven=False).run([("append", {"name": "a", "text": t}) for t in "xy"])
    assert notes[0] in ("x", "y")


@pytest.mark.parametrize("declare", [None, DECLARE], ids=["undeclared", "declared"])
@pytest.mark.parametrize("cap", [None, 1, 2])
async def test_no_update_is_lost(framework, declare, cap):
    shop = Shop()
    calls = [append("x"), append("y"), ("read", {"name": "a"}), append("z")]
    outcome = await framework(shop.tools, declare=declare, cap=cap).run(calls)
    assert shop.notes == {"a": "xyz"}
    assert outcome.texts == {1: "ok", 2: "ok", 3: "xy", 4: "ok"}


async def test_calls_that_do_not_conflict_overlap(framework):
    together = threading.Barrier(3)

    def save(name: str) -> str:
        together.wait(5)
        return name

    app = framework([save], declare={"sa*": {"writes": "note:{name}"}})
    outcome = await app.run([("save", {"name": name}) for name in "abc"])
    assert outcome.texts == {1: "a", 2: "b", 3: "c"}


async def test_a_key_takes_a_parameters_default(framework):
    together = threading.Barrier(2)

    def save(name: str = "a") -> str:
        together.wait(5)
        return name

    app = framework([save], declare={"save": {"writes": "note:{name}"}})
    assert (await app.run([("save", {}), ("save", {"name": "b"})])).texts == {1: "a", 2: "b"}


async def test_a_failure_leaves_every_call_answered(framework):
    shop = Shop()
    outcome = await framework(shop.tools, declare=DECLARE | {"fail": {"writes": "note:a"}}).run(
        [
            ("fail", {}),
            append("{{call:1}}", "b"),
            append("x"),
            ("get_order", {"order": 7}),
            ("refund", {"order": 7, "cents": "{{call:4.euros}}"}),
            append("y", "c"),
        ]
    )
    assert sorted(outcome.texts) == [1, 2, 3, 4, 5, 6]
    assert "error" in outcome.texts[1].lower()
    assert '"skipped"' in outcome.texts[2].replace("\\", "") and "call 1" in outcome.texts[2]
    assert "skipped" in outcome.texts[3]
    assert "invalid_reference" in outcome.texts[5] and "cents" in outcome.texts[5]
    assert (shop.notes, shop.log) == ({"c": "y"}, ["get 7"])


async def test_claims_are_shared_with_an_orchestrator(framework):
    shop = Shop()
    shared = Orchestrator([tool(shop.append, writes="note:{name}", confirm=False)])
    direct = [Call("", *append("d")) for _ in range(3)]
    apps = [framework(shop.tools, declare=DECLARE, orchestrator=shared) for _ in range(2)]
    await asyncio.gather(shared.run(direct), *(app.run([append("h")] * 2) for app in apps))
    assert sorted(shop.notes["a"]) == sorted("dddhhhh")


@pytest.mark.parametrize("cap", [None, 2])
async def test_a_limit_holds_under_the_frameworks_own_cap(framework, cap):
    running, most = [], []

    def work(n: int) -> int:
        running.append(n)
        most.append(len(running))
        time.sleep(0.005)
        running.remove(n)
        return n

    # The last calls head the longest chain, so they would be given the slot first.
    calls = [("work", {"n": n}) for n in range(8)] + [("work", {"n": "{{call:8}}"})]
    declare = {"work": {"reads": [], "limit": Limit(concurrency=1)}}
    outcome = await framework([work], declare=declare, cap=cap).run(calls)
    assert list(outcome.texts.values()) == [*"01234567", "7"]
    assert max(most) == 1


async def test_a_transient_failure_of_a_read_is_retried(framework):
    tries = []

    def flaky() -> str:
        tries.append(1)
        if len(tries) == 1:
            raise ConnectionError("reset")
        return "up"

    outcome = await framework([flaky], declare={"flaky": {"reads": []}}).run([("flaky", {})])
    assert outcome.texts == {1: "up"}


async def test_a_tool_can_run_a_batch_on_its_own_key(framework):
    shop = Shop()
    shared = Orchestrator([tool(shop.append, writes="note:{name}", confirm=False)])

    def delegate(name: str) -> str:
        return shared.run_sync([Call("", *append("inner", name))])[0].value

    app = framework(
        [delegate], declare={"delegate": {"writes": "note:{name}"}}, orchestrator=shared
    )
    assert (await app.run([("delegate", {"name": "a"})])).texts == {1: "ok"}


async def test_a_write_that_times_out_has_an_unknown_outcome(framework):
    def slow() -> str:
        time.sleep(0.3)
        return "late"

    outcome = await framework([slow], declare={"slow": {"timeout": 0.1}}).run([("slow", {})])
    assert "outcome_unknown" in outcome.texts[1]


@pytest.mark.parametrize("name", [name for name in FRAMEWORKS if "sync" not in name])
async def test_cancelling_the_run_stops_its_calls(name):
    started, log = asyncio.Event(), []

    async def write(n: int) -> str:
        started.set()
        try:
            await asyncio.sleep(10 * n)
        finally:
            log.append(n)
        return "ok"

    options = {"declare": {"write": {"reads": [], "uses": "key"}}, "orchestrator": Orchestrator()}
    run = asyncio.create_task(FRAMEWORKS[name]([write], **options).run([("write", {"n": 1})] * 2))
    await started.wait()
    run.cancel()
    with pytest.raises(asyncio.CancelledError):
        await run
    # The key is free again, and the second call never started.
    assert (await FRAMEWORKS[name]([write], **options).run([("write", {"n": 0})])).texts == {
        1: "ok"
    }
    assert log == [1, 0]


@pytest.mark.parametrize("seed", range(2))
async def test_a_random_batch_gives_the_results_of_a_serial_run(framework, seed):
    rng, notes = random.Random(seed), dict.fromkeys("abc", "-")

    def read(name: str) -> str:
        time.sleep(rng.random() / 200)
        return notes[name]

    def append(name: str, text: str) -> str:
        notes[name] = read(name) + text[-2:]
        return notes[name]

    calls, serial = [], {}
    for n in range(1, 15):
        name, source = rng.choice("abc"), rng.randrange(n)
        if rng.random() < 0.5:
            calls.append(("read", {"name": name}))
            serial[n] = read(name)
        else:
            calls.append(
                ("append", {"name": name, "text": f"{{{{call:{source}}}}}" if source else "x"})
            )
            serial[n] = append(name, serial.get(source, "x"))
    notes.update(dict.fromkeys("abc", "-"))
    declare = {name: DECLARE[name] for name in ("read", "append")}
    app = framework([read, append], declare=declare, cap=[None, 3][seed])
    assert (await app.run(calls)).texts == serial
