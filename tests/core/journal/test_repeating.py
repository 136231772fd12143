"""A batch with a key runs once, on every kind of journal."""

import asyncio
import gc

import pytest
import trio

from support.journal_shop import call, codes
from toolweave import (
    Call,
    Caller,
    Context,
    Media,
    tool,
)

pytestmark = pytest.mark.anyio


async def test_a_key_returns_what_was_stored(shop):
    picture = tool(lambda: {"é": Media(b"\0\xff", "image/png")}, name="picture", reads=[])
    calls = [call("look", "a"), call("save", "{{call:1.name}}"), call("save", "bad")]
    calls += [call("save", "bad"), Call("", "picture"), Call("", "nothing")]
    first = await shop.host(picture).run(calls, key="k")
    audit = await shop.events()
    again = await shop.host(picture).run(calls, key="k")
    assert sorted(shop.done) == ["a", "a", "bad"] and again.id == first.id
    assert codes(again) == [None, None, "tool_error", "skipped", None, "unknown_tool"]
    assert [(r.json, r.error, r.attempts) for r in again] == [
        (r.json, r.error, r.attempts) for r in first
    ]
    assert again[4].media[0].data == b"\0\xff" and again[1].timestamp == first[1].timestamp
    assert await shop.events() == audit


async def test_a_key_belongs_to_its_calls_and_its_caller(shop):
    host = shop.host()
    await host.run([Call("1", "save", '{"name":"a","note":"n"}')], key="k", caller="ann")
    [same] = await host.run([Call("2", "save", {"note": "n", "name": "a"})], key="k", caller="ann")
    assert same.id == "2" and shop.done == ["a"]
    with pytest.raises(ValueError, match="different calls"):
        await host.run([call("save", "b")], key="k", caller="ann")
    await host.run([call("save", "c")], key="k", caller="bob")
    await host.run([call("save", "d")], key="k", caller=Caller("ann", tenant="other"))
    with pytest.raises(TypeError, match="needs an `id`"):
        await host.run([call("save", "e")], key="k", caller=object())
    assert shop.done == ["a", "c", "d"]


async def test_ids_that_references_name_are_part_of_the_calls(shop):
    def calls(one, two):
        looks = [Call(one, "look", {"name": "a"}), Call(two, "look", {"name": "b"})]
        return [*looks, call("save", "{{call:x.name}}")]

    await shop.host().run(calls("x", "y"), key="k")
    with pytest.raises(ValueError, match="different calls"):
        await shop.host().run(calls("y", "x"), key="k")


async def test_a_call_id_is_no_key(shop):
    for _ in range(2):
        await shop.host().run([call("save", "a")])
    assert shop.done == ["a", "a"] and len(set(shop.keys)) == 2


async def test_repeats_at_once_from_loops_and_threads(shop):
    calls, one = [call("save", "a"), call("save", "b")], shop.host()
    runs = await asyncio.gather(
        *(host.run(calls, key="k") for host in (one, one, shop.host())),
        asyncio.to_thread(one.run_sync, calls, key="k"),
        asyncio.to_thread(trio.run, lambda: shop.host().run(calls, key="k")),
    )
    assert sorted(shop.done) == ["a", "b"]
    assert len({tuple(result.json for result in results) for results in runs}) == 1


async def test_a_repeat_that_cannot_wait_does_not_claim_that_nothing_ran(shop):
    shop.hold = asyncio.Event()
    first = asyncio.create_task(shop.host().run([call("save", "a")], key="k"))
    while not shop.done:
        await asyncio.sleep(0.005)
    hurried = await shop.host().run([call("save", "a")], key="k", timeout=0.05)
    shop.hold.set()
    assert codes(hurried) == ["outcome_unknown"] and codes(await first) == [None]
    assert codes(await shop.host().run([call("save", "a")], key="k")) == [None]
    assert shop.done == ["a"]


async def test_a_cancelled_batch_is_finished_by_its_key(shop):
    shop.hold = asyncio.Event()
    calls = [call("save", "a"), call("put", "b"), call("save", "c", note="{{call:2.name}}")]
    task = asyncio.create_task(shop.host().run(calls, key="k"))
    while len(shop.done) < 2:
        await asyncio.sleep(0.005)
    task.cancel()
    await asyncio.wait([task])
    shop.hold = None
    assert codes(await shop.host().run(calls, key="k")) == ["outcome_unknown", None, None]
    assert shop.done == ["a", "b", "b", "c"]
    assert shop.keys[1] == shop.keys[2] and len(set(shop.keys)) == 3


async def test_idempotency_keys_hold_across_retries_and_differ_among_items(shop):
    seen = []

    @tool(writes="k:{name}", idempotent=True)
    async def flaky(name: str, context: Context):
        seen.append((name, context.idempotency_key))
        if context.attempt == 1 and name == "x":
            raise ConnectionError

    paused = await shop.host(flaky).run([Call("", "names"), call("flaky", "{{call:1[each]}}")])
    await shop.host(flaky).resume(paused.id, {request.key: True for request in paused.pending})
    assert len(seen) == 4 and len(set(seen)) == len({key for _, key in seen}) == 3


async def test_a_nested_batch_with_its_parents_key_is_refused(shop):
    @tool(reads=[])
    async def delegate(own_key: bool, context: Context):
        key = context.idempotency_key if own_key else "k"
        return codes(await host.run([call("save", "a")], key=key))

    host = shop.host(delegate)
    calls = [Call("", "delegate", {"own_key": own}) for own in (False, True)]
    same, own = await host.run(calls, key="k", timeout=20)
    assert "a key of its own" in same.error.message and own.value == [None]


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_loop_that_is_closed_mid_batch_frees_its_key(shop):
    async def until_it_runs():
        while not shop.done:
            await asyncio.sleep(0.005)
        await asyncio.sleep(0.02)

    batch, host, loop = [call("put", "a")], shop.host(), asyncio.new_event_loop()
    shop.hold = asyncio.Event()
    abandoned = [loop.create_task(host.run(batch, key="k")) for _ in range(2)]
    loop.run_until_complete(until_it_runs())
    loop.close()
    shop.hold = None
    assert codes(host.run_sync(batch, key="k", timeout=20)) == [None] and shop.done == ["a", "a"]
    del abandoned
    gc.collect()


@pytest.mark.parametrize("size", [10, 2_000_000])
async def test_a_stored_value_comes_back_as_its_type(shop, size):
    def fetch() -> tuple[str, set[int]]:
        shop.done.append("fetch")
        return '"é\n' * (size // 3), {1}

    host = shop.host(tool(fetch, reads=[]))
    first, again = [(await host.run([Call("", "fetch")], key="k"))[0] for _ in range(2)]
    assert (again.value, again.json, shop.done) == (first.value, first.json, ["fetch"])
