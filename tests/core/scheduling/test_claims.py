import os
from pathlib import Path

import anyio
import pytest

from support.batches import calls, codes, sleeper, starts, together
from support.virtual_time import virtual
from toolweave import Caller, Limit, Orchestrator, ToolError, tool

NO = {"confirm": False}


@pytest.mark.parametrize(
    ("first", "a", "second", "b", "conflict"),
    [
        ("db:{key}", "shop", "db:shop/{key}", "orders", True),
        ("db:{key}", "shop", "db:{key}", "shopping", False),
        ("db:", "", "db:{key}", "shop", True),
        ("db:{key}", "", "db:{key}", "shop", False),
        ("db:{key}", "shop", "db:{key}", "shop/orders", False),
        ("db:{key:path}", "shop", "db:{key:path}", "shop/orders", True),
        ("db:{key:path}", "", "db:{key}", "shop", True),
        ("db:t-{key}", "1", "db:t-1", "", True),
        (["a:{key}", "b:{key}"], "1", lambda key: [f"b:{key}"], "1", True),
        (lambda args: f"b:{args['key']}", "1", "b:{key}", "2", False),
        ("db:{caller.tenant}/{key}", "x", "db:acme/x", "", True),
        ("db:{deps.shard}", "", lambda deps: f"db:{deps['shard']}", "", True),
    ],
)
@virtual
async def test_which_keys_overlap(first, a, second, b, conflict):
    orchestrator = Orchestrator([sleeper("w", writes=first, **NO), sleeper("r", reads=second)])
    options = {"caller": Caller("ann", tenant="acme"), "deps": {"shard": 3}}
    batch = calls(("w", {"key": a}), ("r", {"key": b}))
    assert starts(await orchestrator.run(batch, **options)) == [0, conflict]
    apart = await together(*(orchestrator.run([call], **options) for call in batch))
    assert starts(apart[1]) == [conflict]


@virtual
async def test_a_list_claims_each_element_and_none_claims_all():
    @tool(writes="row:{ids}", **NO)
    async def update(ids: list[int] | None = None):
        await anyio.sleep(1)

    batch = calls(*(("update", {"ids": ids}) for ids in ([1, 2], [3], ["2"], None)))
    assert starts(await Orchestrator([update]).run(batch)) == [0, 0, 1, 2]


@virtual
async def test_spellings_of_one_file_are_one_key(tmp_path):
    (tmp_path / "link").symlink_to("sub/a.txt")
    save = sleeper("save", writes="file:{key}", root=tmp_path, **NO)
    paths = [
        "sub/a.txt",
        "./sub/x/../a.txt",
        "link",
        f"{tmp_path}/sub/a.txt",
        "sub",
        "subway",
        "\0",
    ]
    results = await Orchestrator([save]).run(calls(*(("save", {"key": path}) for path in paths)))
    assert starts(results) == [0, 1, 2, 3, 4, 0, 5]


@virtual
async def test_a_file_key_is_worked_out_again_after_a_link_is_made(tmp_path):
    @tool(writes=["file:{name}", "file:{target}"], root=tmp_path, **NO)
    async def link(name: str, target: str):
        os.symlink(target, tmp_path / name)

    @tool(writes="file:{path}", root=tmp_path, **NO)
    async def append(path: Path, text: str, seconds: int):
        before = (tmp_path / path).read_text()
        await anyio.sleep(seconds)
        (tmp_path / path).write_text(before + text)

    (tmp_path / "a").touch()
    batch = calls(
        ("link", {"name": "b", "target": "a"}),
        ("append", {"path": "b", "text": "1", "seconds": 5}),
        ("append", {"path": "b", "text": "2", "seconds": 3}),
        ("append", {"path": "a", "text": "3", "seconds": 1}),
    )
    await Orchestrator([link, append]).run(batch)
    assert (tmp_path / "a").read_text() == "123"


@virtual
async def test_named_keys_are_first_come_first_served_across_batches():
    tools = [sleeper("w", writes="k:{key}", **NO), sleeper("r", reads="k:{key}")]
    orchestrator = Orchestrator(tools)
    results = await together(*(orchestrator.run(calls(name)) for name in "rrwrrw"))
    assert [starts(one)[0] for one in results] == [0, 0, 1, 2, 2, 3]
    assert results[2][0].waited["claims"] == pytest.approx(1)


@virtual
async def test_anything_and_widened_claims_stay_in_their_batch():
    tools = [sleeper("any", **NO), sleeper("w", writes="k:{key}", **NO), sleeper("p", reads=[])]
    orchestrator = Orchestrator(tools)
    widened = calls("p", ("w", {"key": "{{call:1}}"}))
    batches = [calls("any"), calls("any"), widened, calls("w")]
    results = await together(*map(orchestrator.run, batches))
    assert [starts(one)[0] for one in results] == [0, 0, 0, 0]


@virtual
async def test_a_call_holds_nothing_while_it_waits_for_a_person_or_backs_off():
    async def slowly(request):
        await anyio.sleep(100)
        return True

    @tool(writes="k:k", idempotent=True, retries=1, **NO)
    async def flaky():
        raise ToolError("busy", retry_after=50)

    tools = [sleeper("pay", writes="k:{key}"), flaky, sleeper("r", reads="k:{key}")]
    orchestrator = Orchestrator(tools, approve=slowly, concurrency=1)
    results = await together(*(orchestrator.run(calls(name)) for name in ("pay", "flaky", "r")))
    assert [one[0].ended for one in results] == pytest.approx([101, 50, 1])
    assert results[0][0].waited["approval"] == pytest.approx(100)


@virtual
async def test_serial_writes():
    orchestrator = Orchestrator([sleeper("w", writes="k:{key}", **NO)], serial_writes=True)
    assert starts(await orchestrator.run(calls(("w", {"key": "a"}), ("w", {"key": "b"})))) == [0, 1]


@virtual
async def test_a_key_function_that_raises_fails_only_its_call():
    orchestrator = Orchestrator([sleeper("r", reads=lambda key: f"k:{int(key)}")])
    results = await orchestrator.run(calls(("r", {"key": "x"}), ("r", {"key": "1"})))
    assert codes(results) == ["tool_error", "ok"]


def nesting(**options):
    """`agent` holds `key`, waits, then runs the calls of `inner` as a batch of its own."""

    @tool(writes="k:{key}", **NO, **options)
    async def agent(key: str, inner: list):
        await anyio.sleep(1)
        results = await orchestrator.run(calls(*map(tuple, inner)))
        return [result.value if result.ok else result.error.code for result in results]

    orchestrator = Orchestrator([agent, sleeper("w", writes="k:{key}", **NO, **options)])
    return orchestrator


@virtual
async def test_a_nested_batch_ignores_its_ancestors_and_overtakes_their_queue():
    orchestrator = nesting()
    inner = [["agent", {"key": "k", "inner": [["w", {}]]}]]
    outer, queued = await together(
        orchestrator.run(calls(("agent", {"key": "k", "inner": inner}))),
        orchestrator.run(calls("w")),
    )
    assert (outer[0].value, starts(queued)) == ([["k"]], [3])


@virtual
async def test_nested_batches_borrow_their_ancestors_slot_one_call_at_a_time():
    orchestrator = nesting(limit=Limit(concurrency=2))
    batch = calls(
        *(("agent", {"key": a, "inner": [["w", {"key": a + b}] for b in "123"]}) for a in "abcd")
    )
    results = await orchestrator.run(batch)
    assert [result.ended for result in results] == [4, 4, 8, 8]
    assert results[3].value == ["d1", "d2", "d3"]


@virtual
async def test_a_wait_that_would_close_a_circle_is_refused():
    batch = calls(*(("agent", {"key": a, "inner": [["w", {"key": b}]]}) for a, b in ("ab", "ba")))
    values = [result.value for result in await nesting().run(batch)]
    assert values in ([["b"], ["resource_busy"]], [["resource_busy"], ["a"]])


@virtual
async def test_a_circle_through_two_limits_is_refused():
    def agent(name, limit, inner):
        async def run():
            await anyio.sleep(1)
            return codes(await orchestrator.run(calls(inner)))[0]

        return tool(run, name=name, reads=[], limit=limit)

    x, y = Limit(concurrency=1), Limit(concurrency=1)
    leaves = [sleeper("x", reads=[], limit=x), sleeper("y", reads=[], limit=y)]
    orchestrator = Orchestrator([agent("a", x, "y"), agent("b", y, "x"), *leaves])
    results = await orchestrator.run(calls("a", "b"))
    assert sorted(result.value for result in results) == ["ok", "resource_busy"]


def test_the_plan_gives_each_edge_its_kind_and_reason():
    tools = [sleeper("w", writes="k:{key}", **NO), sleeper("r", reads="k:{key}")]
    batch = calls("w", "r", "r", "w", ("r", {"key": "x", "value": "{{call:2}}"}), ("r", {"no": 1}))
    plan = Orchestrator(tools).plan(batch)
    assert dict(plan.graph.edges.items()).keys() >= {(1, 2), (1, 3), (2, 4), (3, 4), (2, 5)}
    assert (plan.graph.edges[2, 5]["kind"], plan.graph.edges[2, 4]["kind"]) == ("data", "resource")
    assert not plan.graph.has_edge(2, 3)
    assert "2 r waits for 1: 1 writes k:k, 2 reads k:k" in plan.explain()
    assert "6 r will not run: invalid_arguments" in plan.explain()


def test_a_long_chain_has_few_edges():
    tools = [sleeper("w", writes="k:{key}", **NO), sleeper("r", read_only=True)]
    assert Orchestrator(tools).plan(calls(*"wr" * 1000)).graph.number_of_edges() < 4000


def test_what_a_model_wrote_stays_text_in_a_plan():
    plan = Orchestrator([]).plan(calls('x"] --> evil\n\x1b[2J<b>'))
    assert "\x1b" not in plan.explain()
    assert plan.to_mermaid().splitlines()[1].count('"') == 2
    assert "<" not in plan.to_mermaid()
