"""The promise: a batch gives the results of a serial run, in the time of its longest chain."""

import itertools
import random

import anyio
import pytest

from support.serial_cases import World, approve, conflict, make_case, outcomes, serial
from support.virtual_time import virtual
from toolweave import Call, Limit, Orchestrator, tool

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
            results = await orchestrator.resume(results.id, {request.key: decision})
        values = [one if isinstance(one, dict) else None for one in serial(calls).outcome[0]]
        assert [result.value for result in results] == values, seed
        assert world.cells == serial(calls).cells, seed
    assert pauses > 200


@virtual
async def test_an_open_batch_gives_the_same_results():
    for seed in SEEDS[:400]:
        rng, world, calls = random.Random(seed), WORLD.reset(), make_case(seed, size=16)
        async with Orchestrator(TOOLS, approve=approve).open() as batch:
            for call in calls:
                batch.submit(call)
                await anyio.sleep(rng.choice([0, 0, 1, 5]))
        assert (outcomes(batch.results), world.cells) == serial(calls).outcome, seed


@virtual
async def test_items_approved_and_denied_in_any_mix_and_any_number_of_rounds():
    ran = []

    async def names(count: int) -> list[int]:
        return list(range(count))

    async def drop(tag: int, name: int) -> None:
        ran.append((tag, name))

    orchestrator = Orchestrator([tool(names, reads=[]), tool(drop, writes="db:{name}")])
    for seed in SEEDS[:200]:
        rng, ran[:] = random.Random(seed), []
        count, tags = rng.randint(1, 4), range(rng.randint(1, 3))
        wanted = {(tag, name): rng.random() < 0.6 for tag in tags for name in range(count)}
        calls = [Call("", "names", {"count": count})]
        calls += [Call("", "drop", {"tag": tag, "name": "{{call:1[each]}}"}) for tag in tags]
        results = await orchestrator.run(calls)
        while results.pending:
            some = rng.sample(results.pending, rng.randint(1, len(results.pending)))
            decisions = {one.key: wanted[tuple(one.arguments.values())] for one in some}
            results = await orchestrator.resume(results.id, decisions)
        assert ran == [pair for pair in wanted if wanted[pair]], seed


@virtual
async def test_no_edit_is_lost_among_orchestrators_or_after_a_cancelled_batch(tmp_path):
    """An edit that is cancelled still lands a moment later, as a request already sent does."""

    async def edit(path: str, mark: int, ticks: int) -> None:
        name = path.lower().removeprefix("./")
        before = files[name]

        async def land():
            await anyio.sleep(ticks)
            files[name] = [*before, mark]
            landed.append((name, mark))
            done.set()

        done = anyio.Event()
        service.start_soon(land)
        await done.wait()

    async def host(rng, marks):
        for _ in range(3):
            paths = [rng.choice(["a", "A", "./a", "b"]) for _ in range(rng.randint(1, 4))]
            calls = [
                Call("", "edit", {"path": path, "mark": next(marks), "ticks": rng.randint(1, 4)})
                for path in paths
            ]
            with anyio.move_on_after(rng.choice([1.5, 3.5, 1000])):
                await Orchestrator([declared]).run(calls)

    declared = tool(edit, writes="file:{path}", root=tmp_path, confirm=False)
    for seed in SEEDS[:60]:
        files, landed, marks = {"a": [], "b": []}, [], itertools.count()
        async with anyio.create_task_group() as service:
            for number in range(3):
                service.start_soon(host, random.Random(f"{seed} {number}"), marks)
        assert files == {name: [mark for one, mark in landed if one == name] for name in files}
        await anyio.sleep(10)


@pytest.mark.anyio
async def test_on_asyncio_in_real_time():
    async def check(seed):
        world, calls = World(), make_case(seed)
        results = await Orchestrator(world.tools(), approve=approve).run(calls)
        assert (outcomes(results), world.cells) == serial(calls).outcome, seed

    async with anyio.create_task_group() as group:
        for seed in SEEDS[:50]:
            group.start_soon(check, seed)
