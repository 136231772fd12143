"""Caching and hedging."""

from functools import partial

import anyio

from support.batches import calls, codes, together
from support.virtual_time import virtual
from toolweave import Cache, Context, Limit, Orchestrator, ToolError, tool


def store(cache, **options):
    cells, reads = {"a": [0], "b": [0]}, []

    @tool(reads="k:{key}", cache=cache, **options)
    async def get(key: str):
        reads.append(key)
        await anyio.sleep(1)
        return list(cells[key])

    @tool(writes="k:{key}", confirm=False)
    async def bump(key: str):
        cells[key] = [cells[key][0] + 1]

    return Orchestrator([get, bump, tool(bump.fn, name="undeclared", confirm=False)]), reads


A, B = ("get", {"key": "a"}), ("get", {"key": "b"})


@virtual
async def test_identical_calls_in_flight_share_one_execution_and_one_permit():
    orchestrator, reads = store(0, limit=Limit(rate=2, per=100))
    run = partial(orchestrator.run, caller="ann")
    first, second = await together(run(calls(A, A, B)), run(calls(A)))
    assert sorted(reads) == ["a", "b"]
    assert first[0].value == first[1].value == second[0].value
    assert first[0].value is not first[1].value
    await run(calls(A))
    assert len(reads) == 3


@virtual
async def test_a_value_is_kept_until_it_expires_or_a_conflicting_write_ends():
    orchestrator, reads = store(60)
    run = partial(orchestrator.run, caller="ann")
    (await run(calls(A, B)))[1].value.append("changed by the host")
    results = await run(calls(A, ("bump", {"key": "a"}), A, B))
    assert [result.value for result in results] == [[0], None, [1], [0]]
    assert len(reads) == 3
    assert (await run(calls(("undeclared", {"key": "b"}), B)))[1].value == [1]
    await anyio.sleep(61)
    await run(calls(B))
    assert len(reads) == 5


@virtual
async def test_callers_share_nothing_unless_the_tool_says_so():
    for cache, expected in [(60, 4), (Cache(60, shared=True), 1)]:
        orchestrator, reads = store(cache)
        for options in [
            {"caller": "ann"},
            {"caller": "ann"},
            {"caller": "bo"},
            {"deps": 1},
            {"deps": 2},
        ]:
            await orchestrator.run(calls(A), **options)
        assert len(reads) == expected


@virtual
async def test_a_follower_runs_itself_if_the_leaders_batch_is_cut_short():
    orchestrator, reads = store(60)
    results = await together(orchestrator.run(calls(A), timeout=0.5), orchestrator.run(calls(A)))
    assert [codes(one) for one in results] == [["timeout"], ["ok"]]
    assert len(reads) == 2


@virtual
async def test_a_failure_is_not_kept():
    orchestrator, reads = store(60)
    for _ in range(2):
        assert (
            codes(await orchestrator.run(calls(*[("get", {"key": "c"})] * 2))) == ["tool_error"] * 2
        )
    assert len(reads) == 2


async def hedged(delays, **options):
    ended = []

    @tool(reads=[], hedge=2, retries=0, **options)
    async def read():
        delay = delays.pop(0)
        await anyio.sleep(abs(delay))
        ended.append(delay)
        if delay < 0:
            raise ToolError("failed")
        return delay

    result = (await Orchestrator([read]).run(calls("read")))[0]
    return result.value, result.ended, result.attempts, ended


@virtual
async def test_a_slow_read_is_started_again_and_the_first_value_wins():
    assert await hedged([1]) == (1, 1, 1, [1])
    assert await hedged([9, 1]) == (1, 3, 2, [1])
    assert await hedged([3, 9]) == (3, 3, 2, [3])
    assert await hedged([-3, 4]) == (4, 6, 2, [-3, 4])
    assert await hedged([-3, -4]) == (None, 6, 2, [-3, -4])


@virtual
async def test_the_second_attempt_obeys_the_limit():
    assert await hedged([9, 1], limit=Limit(rate=1, per=100)) == (9, 9, 1, [9])


@virtual
async def test_nothing_is_shared_without_a_caller_or_among_different_deps():
    orchestrator, reads = store(60)
    await orchestrator.run(calls(A, A))
    await orchestrator.run(calls(A))
    assert len(reads) == 2
    first, equal = {"shop": 1}, {"shop": 1}
    for deps in (first, first, equal, "a", "a", "b"):
        await orchestrator.run(calls(A), caller="ann", deps=deps)
    assert len(reads) == 6


@virtual
async def test_spellings_of_a_key_share_its_order_but_not_its_value():
    async def whose(context: Context) -> str:
        return context.deps

    orchestrator = Orchestrator([tool(whose, reads="shop:{deps}", cache=Cache(60, shared=True))])
    assert [(await orchestrator.run(calls("whose"), deps=one))[0].value for one in "aA"] == [
        "a",
        "A",
    ]


@virtual
async def test_nobody_follows_a_call_that_waits_for_its_own_tenants_quota():
    orchestrator, reads = store(Cache(60, shared=True), limit=Limit(rate=1, per=50, by="{caller}"))
    await orchestrator.run(calls(A), caller="noisy")
    runs = [orchestrator.run(calls(B), caller=caller) for caller in ("noisy", "quiet")]
    noisy, quiet = await together(*runs)
    assert (round(noisy[0].ended), round(quiet[0].ended), reads) == (1, 1, ["a", "b"])
    assert (noisy[0].attempts, noisy[0].value) == (0, [0])


@virtual
async def test_thousands_of_followers_are_answered_when_their_leader_is_cut_short():
    limit = Limit(rate=1, per=20, max_wait=1)
    orchestrator, _ = store(Cache(60, shared=True), limit=limit)
    runs = [orchestrator.run(calls(A), timeout=0.5), orchestrator.run(calls(*[A] * 3000))]
    leader, followers = await together(*runs)
    assert (codes(leader), set(codes(followers))) == (["timeout"], {"rate_limited"})


@virtual
async def test_a_file_that_another_orchestrator_writes_is_read_afresh(tmp_path):
    reads = []

    @tool(reads="file:{path}", root=tmp_path, cache=60)
    async def read(path: str):
        reads.append(path)
        return (tmp_path / path).read_text()

    @tool(writes="file:{path}", root=tmp_path, confirm=False)
    async def write(path: str, text: str):
        (tmp_path / path).write_text(text)

    reader, writer = Orchestrator([read]), Orchestrator([write])
    await writer.run(calls(*[("write", {"path": path, "text": "old"}) for path in "ab"]))
    both = calls(*[("read", {"path": path}) for path in "ab"])
    await reader.run(both, caller="ann")
    await writer.run(calls(("write", {"path": "a", "text": "new"})))
    assert [one.value for one in await reader.run(both, caller="ann")] == ["new", "old"]
    assert sorted(reads) == ["a", "a", "b"]
