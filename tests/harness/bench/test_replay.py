import asyncio
import json
import time
from random import Random
from statistics import fmean

import pytest
from aiolimiter import AsyncLimiter

from toolweave import Call, Context, Limit, Orchestrator, ToolError, tool
from toolweave_harness.recorder import record


def shop(*, rate=3, per=1.0, lookup=None, concurrency=None, confirm=False, speed=1.0):
    """Every call says how long it takes, so that two orchestrators can be given the same work."""

    @tool(reads=[], limit=Limit(rate=rate, per=per))
    async def search(seconds: float) -> list[str]:
        await asyncio.sleep(seconds * speed)
        return ["ann", "bob"]

    @tool(name="lookup", confirm=False, **(lookup or {}))
    async def look(user: str, seconds: float) -> str:
        await asyncio.sleep(seconds)
        return user

    @tool(writes="user:{user}", confirm=confirm)
    async def update(user: str, seconds: float) -> None:
        await asyncio.sleep(seconds)
        if user == "eve":
            raise ToolError("No such user.")

    async def approve(request):
        await asyncio.sleep(2)
        return request.arguments["user"] != "cat"

    return Orchestrator([search, look, update], concurrency=concurrency, approve=approve)


def mixed(seed, count=30, scale=1.0):
    rng = Random(seed)

    def call(name, **arguments):
        return Call("", name, {"seconds": round(rng.uniform(0.1, 1) * scale, 3), **arguments})

    def user():
        return rng.choice(["ann", "bob", "cat", "dan", "eve", "{{call:1[0]}}"])

    def batch():
        names = rng.choices(["lookup", "lookup", "update"], k=3)
        return [call("search"), *(call(name, user=user()) for name in names), call("search")]

    return [(round(n * 0.7 * scale + rng.random() / 100, 4), batch()) for n in range(count)]


def replayed(bench, *options):
    return bench("traffic.jsonl", "--only", "none", *options)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "options",
    [{}, {"lookup": {"reads": "user:{user}"}}, {"lookup": {"read_only": True}, "confirm": True}],
    ids=["undeclared", "declared", "approvals"],
)
def test_a_replay_takes_as_long_as_what_was_recorded(traffic, bench, seed, options):
    seconds = traffic(shop(**options), mixed(seed))
    data = replayed(bench)
    assert data["recorded"]["mean"] == pytest.approx(fmean(seconds))
    assert data["graph"]["mean"] == pytest.approx(fmean(seconds), rel=1e-3)
    assert data["graph"]["wall"] == pytest.approx(data["recorded"]["wall"], rel=1e-3)
    assert data["graph"]["equals_serial"]


@pytest.mark.parametrize(
    ("change", "before", "after"),
    [
        ("search.rate=2x", {"rate": 2}, {"rate": 4}),
        ("search.latency=0.5x", {}, {"speed": 0.5}),
        ("lookup.reads=", {}, {"lookup": {"reads": []}}),
        ("lookup.read_only=true", {}, {"lookup": {"read_only": True}}),
        ("lookup.reads=user:{user}", {}, {"lookup": {"reads": "user:{user}"}}),
        ("orchestrator.concurrency=8", {"concurrency": 3}, {"concurrency": 8}),
        ("search.rate=9; lookup.reads=", {}, {"rate": 9, "lookup": {"reads": []}}),
    ],
)
def test_a_what_if_predicts_what_the_change_really_does(traffic, bench, change, before, after):
    truth = fmean(traffic(shop(**after), mixed(0)))
    recorded = fmean(traffic(shop(**before), mixed(0)))
    assert truth * 1.05 < recorded
    _, answer = replayed(bench, "--what-if", change)["what_ifs"]
    # Not exact: a call that was skipped when it was recorded has no latency of its own.
    assert answer["mean"] == pytest.approx(truth, rel=0.05)


def test_more_traffic_is_predicted(traffic, bench):
    truth = fmean(traffic(shop(), [(at / 2, calls) for at, calls in mixed(0)]))
    traffic(shop(), mixed(0))
    _, answer = replayed(bench, "--what-if", "traffic=2x")["what_ifs"]
    assert answer["mean"] == pytest.approx(truth, rel=0.03) and answer["change"] > 0.2


def test_a_declared_file_meets_the_keys_of_other_tools(traffic, bench):
    @tool(writes="file:{path}", confirm=False)
    async def save(path: str):
        await asyncio.sleep(2)

    @tool(read_only=True)
    async def show(name: str):
        await asyncio.sleep(1)

    batches = [
        (at, [Call("", "save", {"path": "a"}), Call("", "show", {"name": name})])
        for at, name in ((0, "a"), (10, "b"))
    ]
    traffic(Orchestrator([save, show]), batches)
    now, declared = replayed(bench, "--what-if", "show.reads=file:{name}")["what_ifs"]
    assert (now["mean"], declared["mean"]) == (3, 2.5)


@pytest.mark.parametrize(
    ("options", "costliest"),
    [
        ({"rate": 100}, ("declaration", "lookup", "undeclared")),
        ({"rate": 1, "lookup": {"reads": []}}, ("limit", "search", "1 per 1 s")),
        ({"rate": 100, "concurrency": 2}, ("limit", "orchestrator", "2 at once")),
    ],
)
def test_the_costliest_declaration_or_limit_is_named(traffic, bench, options, costliest):
    traffic(shop(**options), mixed(1))
    first = replayed(bench)["costs"][0]
    assert (first["kind"], first["name"], first["detail"]) == costliest


def test_streams_each_calls_retries_and_refusals_replay(traffic, bench):
    @tool(reads=[], limit=AsyncLimiter(2, 1))
    async def busy(context: Context):
        await asyncio.sleep(0.5)
        if context.attempt == 1:
            raise ToolError("Slow down.", retry_after=3)

    host = shop()
    host = host.with_tools([*host.tools.values(), busy])

    async def stream():
        for name, arguments in (("search", {}), ("update", {"user": "ann"}), ("search", {})):
            await asyncio.sleep(1)
            yield Call("", name, {"seconds": 0.7, **arguments})
        await asyncio.sleep(1)

    each = [
        Call("a", "update", {"user": "{{call:b[each]}}", "seconds": 1}),
        Call("b", "search", {"seconds": 1}),
        Call("c", "lookup", {"user": "{{call:a}}", "seconds": 1}),
    ]
    refused = [Call("", "serch"), Call("", "search", "{"), Call("", "search", {"seconds": 1})]
    for calls in (stream, each, refused, [Call("", "busy")]):
        (seconds,) = traffic(host, [(0, calls)])
        data = replayed(bench)
        assert data["graph"]["mean"] == pytest.approx(seconds) and seconds >= 1


def test_an_invalid_write_holds_up_no_other_batch(traffic, bench):
    def update(user):
        return [Call("", "update", {"user": user, "seconds": 5})]

    seconds = traffic(shop(), [(0, update("ann")), (1, update(None)), (2, update("bob"))])
    assert seconds == [5, 0, 5]
    assert replayed(bench)["graph"]["mean"] == pytest.approx(10 / 3)


def test_a_call_refused_by_a_limit_runs_once_the_limit_is_raised(traffic, bench):
    @tool(reads=[], limit=Limit(rate=1, per=60, max_wait=1, name="api"))
    async def search():
        await asyncio.sleep(1)

    traffic(Orchestrator([search]), [(0, [Call("", "search")] * 2)])
    answers = replayed(bench, "--what-if", "api.rate=2")["what_ifs"]
    assert [one["execution"]["success_rate"] for one in answers] == [0.5, 1]


def test_a_year_between_batches_does_not_stop_the_clock(traffic, bench):
    (_, first), (_, second) = mixed(0, 2)
    seconds = traffic(shop(rate=1), [(0, first), (3e7, second)])
    assert replayed(bench)["graph"]["mean"] == pytest.approx(fmean(seconds))


def test_a_replay_predicts_a_real_runs_wall_time(bench, tmp_path):
    host = shop(per=0.5)

    async def one(at, calls):
        await asyncio.sleep(at)
        await host.run(calls)

    async def every():
        began = time.monotonic()
        await asyncio.gather(*(one(at, calls) for at, calls in mixed(0, 8, scale=0.6)))
        return time.monotonic() - began

    with record(host, tmp_path / "traffic.jsonl"):
        wall = asyncio.run(every())
    assert replayed(bench)["graph"]["wall"] == pytest.approx(wall, rel=0.05)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda line: line.update(version=2), "recorded in format 2"),
        (lambda line: line.pop("format"), "not a recorded batch"),
        (lambda line: line["steps"][0].update(seconds=-1), "`steps[0].seconds`"),
        (lambda line: line["steps"][0].update(seconds=float("nan")), "`steps[0].seconds`"),
        (lambda line: line["steps"][0].update(secs=1), "`steps[0].secs`"),
        (lambda line: line["steps"][1].update(sources=[1]), "earlier steps"),
        (lambda line: line["steps"][1].update(keys=[[["a"], "eats"]]), "`steps[1].keys[0][1]`"),
        (lambda line: line["tools"].pop("search"), "not in `tools`"),
        (lambda line: line.pop("limits"), "not in `limits`"),
        (lambda line: line["limits"].update(search={}), "needs a rate"),
    ],
)
def test_a_malformed_recording_names_its_file_line_and_cause(traffic, cli, tmp_path, spoil, cause):
    traffic(shop(), mixed(0, 2))
    first, second = map(json.loads, (tmp_path / "traffic.jsonl").read_text().splitlines())
    spoil(second)
    (tmp_path / "bad.jsonl").write_text(f"{json.dumps(first)}\n\n{json.dumps(second)}\n")
    done = cli("bad.jsonl")
    assert done.exit_code == 2 and "bad.jsonl, line 3: " in done.stderr and cause in done.stderr


def test_a_recording_saved_on_windows_or_out_of_order_replays_the_same(traffic, bench, tmp_path):
    traffic(shop(), mixed(0, 5))
    clean = replayed(bench)
    file = tmp_path / "traffic.jsonl"
    lines = file.read_text().splitlines()
    file.write_bytes("\r\n\r\n".join(["", *reversed(lines)]).encode("utf-8-sig"))
    assert replayed(bench) == clean
