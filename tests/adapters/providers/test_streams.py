"""Tools start while the model writes, and nothing that goes wrong lets a write run."""

import asyncio
import json
import os
import sys
import threading
import time
import tracemalloc

import anyio
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.shop import Shop
from support.wires import STREAMS, every
from toolweave import Orchestrator, tool
from toolweave_adapters import ProviderError

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("wire", STREAMS, ids=repr)]
seeded = settings(derandomize=True, deadline=None, max_examples=40, database=None)

FUZZ = int(os.environ.get("TOOLWEAVE_FUZZ", "100"))

CALLS = [
    ("a", "get_order", {"order_id": 7}),
    ("b", "note", {"text": 'a "}" {{call:1.tracking_no}}'}),
    ("c", "note", {}),
    ("d", "now", {}),
]
TRICKY = st.text('{}[]"\\ aé😀:,', max_size=8)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-9, 9) | TRICKY,
    lambda inner: (
        st.lists(inner, min_size=1, max_size=3)
        | st.dictionaries(TRICKY, inner, min_size=1, max_size=3)
    ),
    max_leaves=6,
)


@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
async def test_a_read_starts_before_the_next_event_and_a_write_after_the_last(wire, anyio_backend):
    shop = Shop()
    events = list(wire.stream(CALLS, split=every(3)))
    second = next(n for n, event in enumerate(events) if '"note"' in json.dumps(event))

    async def stream():
        for n, event in enumerate(events):
            with anyio.fail_after(10):
                while n == second and not shop.ran:
                    await anyio.sleep(0.001)
            await anyio.sleep(0)
            assert not shop.writes
            yield event

    turn = await wire.adapter(shop.orchestrator).run(stream())
    assert all(result.ok for result in turn.results)
    assert shop.writes == [("note", 'a "}" T7'), ("note", "blank")]


@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
async def test_a_blocking_stream_does_not_hold_up_the_tools(wire, anyio_backend):
    started = threading.Event()

    @tool(reads=[])
    async def look(at: int) -> None:
        started.set()

    def stream():
        *events, last = wire.stream([("a", "look", {"at": 1})])
        yield from events
        assert started.wait(10)
        yield last

    turn = await wire.adapter(Orchestrator([look])).run(stream())
    assert turn.results[0].ok and turn.cut_off is None


async def test_start_relays_every_event_in_order(wire):
    sent = list(wire.stream(CALLS[:1], "Let me look.", split=every(4)))
    async with wire.adapter(Shop().orchestrator).start(sent) as batch:
        events = [event async for event in batch]
    kinds = [event.kind for event in events]

    assert [event.raw for event in events if event.kind in ("text", "provider")] == sent
    assert [event.text for event in events if event.kind == "text"] == ["Let ", "me l", "ook."]
    assert kinds.index("text") < kinds.index("started") < kinds.index("finished")
    assert wire.check(batch.turn.messages)[0].answer["ok"]


@seeded
@given(values=st.lists(VALUES, min_size=1, max_size=3), random=st.randoms(use_true_random=False))
def test_however_a_stream_is_cut_up_the_turn_is_the_same(wire, values, random):
    def split(text):
        cuts = sorted(random.choices(range(len(text) + 1), k=random.randrange(6)))
        return [text[a:b] for a, b in zip([0, *cuts], [*cuts, len(text)], strict=True)]

    calls = [(f"k{n}", "echo", {"value": value}) for n, value in enumerate(values)]
    adapter = wire.adapter(SHOP.orchestrator)
    whole = adapter.run_sync(wire.whole(calls, "Here 😀."))
    streamed = adapter.run_sync(list(wire.stream(calls, "Here 😀.", split=split)))
    assert [result.value for result in streamed.results] == values
    assert streamed.messages[0] == whole.messages[0]
    assert [(one.id, one.name, one.arguments) for one in wire.check(streamed.messages)] == calls


SHOP = Shop()


@pytest.mark.parametrize("ending", ["silence", "dropped", "error", "cancel", "host cancelled"])
async def test_cut_short_anywhere_no_write_runs_and_the_history_is_valid(wire, ending):
    events = list(wire.stream(CALLS, "Let me look.", split=every(7)))
    for count in range(len(events)):
        shop = Shop()
        batch = await cut_short(wire, shop, events[:count], ending)
        exchanges = wire.check(batch.turn.messages)
        assert not shop.writes and batch.turn.cut_off, count
        assert len(exchanges) == len(batch.results)
        assert all(one.answer["ok"] or one.answer["message"] for one in exchanges)
        assert ("get_order", 7) in shop.ran or not any(one.answer["ok"] for one in exchanges)
    assert len(exchanges) >= 3


async def cut_short(wire, shop, events, ending):
    closed = []

    async def stream():
        try:
            for event in events:
                yield event
            if ending == "dropped":
                raise ConnectionResetError
            if ending == "error":
                yield wire.error
            if ending in ("cancel", "host cancelled"):
                (batch.cancel if ending == "cancel" else host.cancel)()
                await anyio.sleep_forever()
        finally:
            closed.append(True)

    async def consume():
        async with batch:
            async for _ in batch:
                pass

    batch = wire.adapter(shop.orchestrator).start(stream())
    host = asyncio.create_task(consume())
    (outcome,) = await asyncio.gather(host, return_exceptions=True)
    raised = {
        "dropped": ConnectionResetError,
        "error": ProviderError,
        "host cancelled": asyncio.CancelledError,
    }
    assert isinstance(outcome, raised.get(ending, type(None))) and closed
    assert ending != "error" or "overloaded" in str(outcome)
    return batch


async def test_a_stream_that_was_never_read_is_closed_too(wire):
    class Stream:
        closed = False

        def __aiter__(self):
            return self

        async def __anext__(self):
            await anyio.sleep_forever()

        async def close(self):
            self.closed = True

    async with wire.adapter(SHOP.orchestrator).start(stream := Stream()) as batch:
        batch.cancel()
    assert stream.closed and (batch.turn.messages, batch.turn.cut_off) == ([], "cancelled")


async def test_a_deadline_ends_a_blocking_stream_and_its_thread(wire):
    closed = threading.Event()

    def stream():
        try:
            *events, _ = wire.stream(CALLS)
            yield from events
            for _ in range(1000):
                time.sleep(0.01)
                yield {}
        finally:
            closed.set()

    shop = Shop()
    turn = await wire.adapter(shop.orchestrator).run(stream(), timeout=0.2)
    assert wire.check(turn.messages) and turn.cut_off and not shop.writes
    assert await anyio.to_thread.run_sync(closed.wait, 5)


def work_for(adapter, events):
    """Steps taken and bytes allocated, which a busy machine does not change as it does time."""
    steps = allocated = 0

    def count(*_):
        nonlocal steps
        steps += 1

    def metered():
        nonlocal allocated
        for event in events:
            tracemalloc.reset_peak()
            before = tracemalloc.get_traced_memory()[0]
            yield event
            allocated += tracemalloc.get_traced_memory()[1] - before

    tracemalloc.start()
    sys.setprofile(count)
    try:
        adapter.calls(metered())
    finally:
        sys.setprofile(None)
        tracemalloc.stop()
    return steps, allocated


@pytest.mark.parametrize("shape", ["braces", "text", "calls"])
def test_work_grows_with_the_length_of_a_stream_and_no_faster(wire, shape):
    def events(n):
        if shape == "calls":
            return list(wire.stream([("k", "echo", {"value": m}) for m in range(n // 8)]))
        value, text = ('}"\\' * n, "") if shape == "braces" else ("", "word" * n)
        return list(wire.stream([("a", "echo", {"value": value})], text, split=every(4)))

    adapter = wire.adapter(SHOP.orchestrator)
    small, large = work_for(adapter, events(400)), work_for(adapter, events(1600))
    assert large[0] < 4.5 * small[0] and large[1] < 5 * small[1]


async def test_an_argument_past_the_limit_fails_its_own_call(wire):
    shop = Shop(max_argument_size=1000)
    calls = [("a", "echo", {"value": "x" * 5000}), CALLS[0]]
    turn = await wire.adapter(shop.orchestrator).run(list(wire.stream(calls, split=every(50))))
    large, small = wire.check(turn.messages)
    assert large.answer["error"] == "too_large" and small.answer["ok"]


@pytest.mark.parametrize("flood", ["text", "calls"])
async def test_a_flood_is_not_read_to_its_end(wire, flood):
    shop = Shop(max_calls=20)
    if flood == "text":
        events = wire.stream(CALLS, "x" * 1_000_000, split=every(100))
    else:
        events = wire.stream([(f"k{n}", "note", {"text": "x"}) for n in range(5000)])

    async def stream():
        for event in events:
            yield event

    turn = await wire.adapter(shop.orchestrator, max_stream_size=20_000).run(stream())
    wire.check(turn.messages)
    assert len(list(events)) > 4000 and not shop.writes
    assert ("20,000 characters" if flood == "text" else "20 calls") in turn.cut_off


JUNK = [
    None,
    "",
    "x",
    "{",
    0,
    1,
    -1,
    10**30,
    1.5,
    True,
    [],
    {},
    [None],
    [[]],
    {"a": None},
    "\ud800",
]


def mutated(value, random):
    """A copy with one part, at any depth, removed or replaced."""
    if not isinstance(value, dict | list) or not value or random.random() < 0.08:
        return random.choice(JUNK)
    value = value.copy()
    key = random.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if random.random() < 0.15:
        del value[key]
    else:
        value[key] = mutated(value[key], random)
    return value


@settings(seeded, max_examples=FUZZ)
@given(random=st.randoms(use_true_random=True))
def test_a_mangled_stream_gives_an_answer_to_each_call_or_a_clear_error(wire, random):
    events = list(wire.stream(CALLS, "Let me look.", split=every(9)))
    for _ in range(random.randint(1, 4)):
        at, other = random.randrange(len(events)), random.randrange(len(events))
        match random.randrange(6):
            case 0:
                del events[at]
            case 1:
                events.insert(other, events[at])
            case 2:
                events[at], events[other] = events[other], events[at]
            case _:
                events[at] = mutated(events[at], random)

    async def stream():
        for event in events:
            yield event

    async def main():
        batch = wire.adapter(SHOP.orchestrator).start(stream())
        try:
            async with batch:
                pass
        except ValueError as error:
            assert wire.adapter.__name__ in str(error)
        return batch.turn

    turn = anyio.run(main)
    assert json.dumps(turn.messages).count("retryable") == sum(not r.ok for r in turn.results)


@settings(seeded, max_examples=FUZZ)
@given(random=st.randoms(use_true_random=True))
def test_a_mangled_response_gives_a_turn_or_a_clear_error(wire, random):
    response = wire.whole(CALLS, "Let me look.")
    for _ in range(random.randint(1, 3)):
        response = mutated(response, random)
    try:
        turn = wire.adapter(SHOP.orchestrator).run_sync(response)
    except (ValueError, TypeError) as error:
        assert wire.adapter.__name__ in str(error)
    else:
        assert json.dumps(turn.messages).count("retryable") == sum(not r.ok for r in turn.results)
