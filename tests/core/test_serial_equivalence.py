"""The promise: a batch gives the results of a serial run, in the time of its longest chain."""

import itertools
import random

import anyio
import pytest

from support.serial_cases import World, approve, conflict, make_case, outcomes, serial
from support.virtual_time import virtual
from toolweave import Limit, Orchestrator

SEEDS = range(1500)
WORLD = World(tick=1)
TOOLS = WORLD.tools()


def assert_no_overlap(world, expected):
    for (i, first), (j, second) in itertools.combinations(enumerate(expected.turns, 1), 2):
        if i in world.spans and j in world.spans and conflict(first, first.claims, second):
            assert world.spans[i][1] <= world.spans[j][0]


@virtual
async def test_results_state_and_every_start_time_match_the_oracle():
    for seed in SEEDS:
        world, calls = WORLD.reset(), make_case(seed, size=16)
        expected, began = serial(calls), anyio.current_time()
        results = await Orchestrator(TOOLS, approve=approve).run(calls)
        assert (outcomes(results), world.cells) == expected.outcome, seed
        assert_no_overlap(world, expected)
        # Equal times mean that no call waited without a reason.
        starts = {position: span[0] - began for position, span in world.spans.items()}
        assert starts == {
            position: turn.start
            for position, turn in enumerate(expected.turns, 1)
            if turn.start is not None
        }, seed


def test_the_cases_reach_every_outcome():
    seen = {
        turn.outcome if isinstance(turn.outcome, str) else "ok"
        for seed in SEEDS[:300]
        for turn in serial(make_case(seed, size=16)).turns
    }
    codes = {"skipped", "denied", "tool_error", "unknown_tool", "invalid_arguments"}
    assert seen == {"ok", "invalid_reference", *codes}


@virtual
async def test_limits_change_the_times_only():
    for seed in SEEDS[:150]:
        rng = random.Random(seed)
        rate, per, slots = rng.randint(1, 4), rng.randint(1, 6), rng.randint(1, 3)
        world, calls = WORLD.reset(), make_case(seed, size=16)
        tools = world.tools(limit=Limit(rate=rate, per=per))
        results = await Orchestrator(tools, approve=approve, concurrency=slots).run(calls)
        assert (outcomes(results), world.cells) == serial(calls).outcome, seed
        starts = sorted(start for start, _ in world.spans.values())
        assert all(late - early >= per for early, late in zip(starts, starts[rate:], strict=False))
        for start in starts:
            assert sum(began <= start < ended for began, ended in world.spans.values()) <= slots


@virtual
async def test_a_stream_gives_the_same_results():
    async def stream(calls, rng):
        for call in calls:
            await anyio.sleep(rng.choice([0, 1, 5]))
            yield call

    for seed in SEEDS[:400]:
        world, calls = WORLD.reset(), make_case(seed, size=16)
        orchestrator = Orchestrator(TOOLS, approve=approve)
        results = await orchestrator.run(stream(calls, random.Random(seed)))
        assert (outcomes(results), world.cells) == serial(calls).outcome, seed


@virtual
async def test_pausing_and_resuming_in_any_order_gives_the_same_results():
    pauses = 0
    for seed in SEEDS[:600]:
        rng, world, calls = random.Random(seed), WORLD.reset(), make_case(seed, size=16)
        orchestrator, approved = Orchestrator(TOOLS), set()
        results = await orchestrator.run(calls)
        while results.pending:
            pauses += 1
            paid = {position for position in world.spans if calls[position - 1].name == "pay"}
            assert paid <= approved
            request = rng.choice(results.pending)
            decision = await approve(request)
            approved |= {request.position} if decision else set()
            results = await orchestrator.resume(results.id, {request.position: decision})
        values = [one if isinstance(one, dict) else None for one in serial(calls).outcome[0]]
        assert [result.value for result in results] == values, seed
        assert world.cells == serial(calls).cells, seed
    assert pauses > 200


@pytest.mark.anyio
async def test_on_asyncio_in_real_time():
    async def check(seed):
        world, calls = World(), make_case(seed)
        results = await Orchestrator(world.tools(), approve=approve).run(calls)
        assert (outcomes(results), world.cells) == serial(calls).outcome, seed

    async with anyio.create_task_group() as group:
        for seed in SEEDS[:50]:
            group.start_soon(check, seed)
