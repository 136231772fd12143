import asyncio
import json

import pytest

from toolweave import Call, Limit, Orchestrator, tool
from toolweave_harness.bench.metrics import percentiles
from toolweave_harness.bench.shapes import SHAPES
from toolweave_harness.peers import PEERS

VIRTUAL = ("--clock", "virtual")


def test_each_strategy_takes_the_time_worked_out_on_paper(traffic, bench):
    @tool(reads="doc:{name}")
    async def read(name: str, seconds: int):
        await asyncio.sleep(seconds)

    @tool(writes="doc:{name}", confirm=False)
    async def edit(name: str, seconds: int):
        await asyncio.sleep(seconds)

    steps = [
        ("read", "a", 3),
        ("read", "a", 2),
        ("edit", "a", 1),
        ("edit", "b", 2),
        ("read", "c", 1),
    ]
    calls = [Call("", tool, {"name": name, "seconds": s}) for tool, name, s in steps]
    traffic(Orchestrator([read, edit]), [(0, calls)])
    data = bench("traffic.jsonl")
    strategies = data["strategies"]
    assert {one["name"]: one["p50"] for one in strategies} == {
        "serial": 9,
        "gather": 3,
        "barriers": 7,
        "locks": 6,
        "graph": 4,
    }
    assert data["lower_bound"] == 4
    assert [one["over_bound"] for one in strategies] == [1.25, -0.25, 0.75, 0.5, 0]
    assert [one["waits"]["claims"] * 5 for one in strategies] == [22, 0, 13, 8, 3]
    assert [one["outcome"]["reordered"] for one in strategies] == [0, 1, 0, 0, 0]
    assert data["graph"]["throughput"] == 0.25


def test_a_plain_lock_lets_a_write_overtake_one_that_awaits_a_value(traffic, bench):
    @tool(reads=[])
    async def draft() -> str:
        await asyncio.sleep(1)
        return "text"

    @tool(writes="doc", confirm=False)
    async def save(text: str):
        await asyncio.sleep(0.1)

    calls = [Call("", "draft"), *(Call("", "save", {"text": t}) for t in ("{{call:1}}", "last"))]
    traffic(Orchestrator([draft, save]), [(0, calls)])
    verdicts = {one["name"]: one["equals_serial"] for one in bench("traffic.jsonl")["strategies"]}
    assert [name for name in verdicts if not verdicts[name]] == ["gather", "locks"]


def test_behind_a_limit_the_baselines_go_in_the_order_written(traffic, bench):
    @tool(writes="doc", confirm=False, limit=Limit(concurrency=1))
    async def save(text: str) -> str:
        await asyncio.sleep(1)
        return text

    calls = [Call("", "save", {"text": text}) for text in ("a", "b", "{{call:2}}")]
    traffic(Orchestrator([save]), [(0, calls)])
    assert all(one["equals_serial"] for one in bench("traffic.jsonl")["strategies"])


@pytest.mark.parametrize("shape", SHAPES)
def test_the_graph_equals_serial_and_meets_the_bound_unless_limited(bench, shape):
    data = bench(shape, *VIRTUAL)
    assert data["graph"]["equals_serial"] and data["barriers"]["equals_serial"]
    assert data["gather"]["equals_serial"] is (shape != "coding-edits")
    if shape == "rate-limited":
        assert data["graph"]["waits"]["rate"] > 0
        assert [(cost["kind"], cost["name"]) for cost in data["costs"]] == [("limit", "api")]
    else:
        assert data["graph"]["over_bound"] == pytest.approx(0, abs=1e-6)
    assert (data["graph"]["mean"] == pytest.approx(data["serial"]["mean"])) is (shape == "chain")
    assert bool(data["graph"]["execution"]["retry_rate"]) is (shape == "flaky")


def test_a_seed_gives_the_same_run_and_repeats_give_the_spread(bench):
    three = bench("flaky", *VIRTUAL, "--seed", 5)
    assert three == bench("flaky", *VIRTUAL, "--seed", 5)
    alone = [bench("flaky", *VIRTUAL, "--seed", n, "--repeat", 1)["graph"] for n in (5, 6, 7)]
    medians = [one["p50"] for one in alone]
    assert len(set(medians)) == 3
    assert three["graph"]["spread"]["p50"] == pytest.approx([min(medians), max(medians)])


def test_throughput_follows_the_load(bench):
    options = ("fan-out", *VIRTUAL, "--only", "none", "--batches", 400, "--repeat", 1)
    one, eight = (bench(*options, "--concurrency", n)["graph"]["throughput"] for n in (1, 8))
    assert eight == pytest.approx(8 * one, rel=0.03)
    assert bench(*options, "--rate", 7)["graph"]["throughput"] == pytest.approx(7, rel=0.15)


def test_an_arrival_rate_past_a_limit_shows_as_a_backlog(bench):
    options = ("rate-limited", *VIRTUAL, "--only", "none", "--batches", 200, "--repeat", 1)
    calm, swamped = (bench(*options, "--rate", rate)["graph"] for rate in (5, 500))
    assert swamped["throughput"] == pytest.approx(50, rel=0.05)
    assert swamped["p95"] > 20 * calm["p95"]


def test_percentiles_are_values_that_occurred():
    assert percentiles(range(100, 0, -1)) == {"p50": 50, "p95": 95, "p99": 99}
    assert percentiles([2, 1]) == {"p50": 1, "p95": 2, "p99": 2}


def test_installed_peers_run_by_default_and_lose_edits_until_made_safe(bench):
    data = bench("--batches", 2, "--calls", 20, "--repeat", 1, "--latency", 0.01)
    for peer in PEERS:
        assert data[peer]["equals_serial"] is False
        assert data[f"{peer} safe"]["equals_serial"] is True
        assert data[peer]["waits"] is None


def test_peers_get_references_resolved_between_turns(bench):
    data = bench(
        "diamond", "--batches", 2, "--repeat", 1, "--latency", 0.001, "--only", "langgraph"
    )
    assert data["langgraph"]["equals_serial"] is True
    assert data["langgraph"]["execution"]["success_rate"] == 1


def test_llmcompiler_plans_keep_their_edges(bench, tmp_path):
    (tmp_path / "plan.txt").write_text('1. search("a")\n2. math("$1 + 1")\n3. join()\n')
    data = bench("plan.txt", *VIRTUAL)
    assert data["workload"]["calls"] == 2
    assert data["graph"]["mean"] == pytest.approx(data["serial"]["mean"])


def test_public_plans_run(bench, shared_data):
    nestful = next(f for f in (shared_data / "nestful").glob("*.json") if "spec" not in f.name)
    answers = [f for f in (shared_data / "bfcl").rglob("*parallel.json") if "answer" in str(f)]
    for file, batches in ((nestful, 85), (answers[0], 200)):
        data = bench(file, *VIRTUAL, "--repeat", 1, "--only", "none")
        assert data["workload"]["batches"] == batches
        assert data["graph"]["execution"]["success_rate"] == 1
        assert data["graph"]["equals_serial"] and data["graph"]["mean"] < data["serial"]["mean"]


def saved_with(tmp_path, change):
    data = json.loads((tmp_path / "saved.json").read_text())
    change(data, next(one for one in data["strategies"] if one["name"] == "graph"))
    (tmp_path / "other.json").write_text(json.dumps(data))
    return "other.json"


def test_compare_sets_the_exit_status(cli, tmp_path):
    options = ("flaky", *VIRTUAL, "--only", "none")
    assert cli(*options, "--save", "saved.json").exit_code == 0
    assert cli(*options, "--compare", "saved.json", "--tolerance", 0).exit_code == 0

    def faster(data, graph):
        for run in graph["runs"]:
            run["p95"] /= 1.15

    file = saved_with(tmp_path, faster)
    before = (tmp_path / file).read_text()
    worse = cli(*options, "--compare", file, "--save", file)
    assert worse.exit_code == 1 and worse.stdout.count("WORSE") == 1
    assert (tmp_path / file).read_text() == before
    assert cli(*options, "--compare", file, "--tolerance", 20).exit_code == 0

    file = saved_with(tmp_path, lambda _, graph: graph["runs"][0].update(p50=0))
    assert cli(*options, "--compare", file).exit_code == 0, "one noisy run of three"
    file = saved_with(tmp_path, lambda _, graph: graph["execution"].update(success_rate=1.0))
    assert cli(*options, "--compare", file).exit_code == 1

    for other, cause in (("--seed", "seed 0"), ("--batches", "batches 20")):
        refused = cli(*options, other, 3, "--compare", "saved.json")
        assert refused.exit_code == 2 and cause in refused.stderr
    newer = cli(*options, "--compare", saved_with(tmp_path, lambda data, _: data.update(version=2)))
    assert newer.exit_code == 2 and "format 2" in newer.stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("fanout", "the shapes are fan-out"),
        ("--rate 1 --concurrency 2", "not both"),
        ("--rate nan", "--rate takes"),
        ("--latency nan", "--latency takes"),
        ("--only lock", "no strategy 'lock'"),
        ("--only langgraph --clock virtual", "real time only"),
        ("--allow-writes", "goes with --tools"),
        ("--html nowhere/report.html", "cannot be written"),
        ("--html a --save a", "would overwrite"),
        ("--batches 100000 --calls 100", "at most 1,000,000"),
        ("--what-if faster", "write LIMIT.rate=2x"),
        ("--what-if edit.latency=2x", "the tools are"),
        ("--what-if edit_file.rate=2x", "limits: none"),
        ("--what-if edit_file.writes=doc:{name}", "whole argument in braces: path"),
        ("rate-limited --what-if api.concurrency=2x", "none to multiply"),
        ("rate-limited --what-if api.rate=0", "from 0.001 up"),
    ],
)
def test_a_bad_option_is_named_before_anything_runs(cli, arguments, cause):
    done = cli(*arguments.split())
    assert done.exit_code == 2 and cause in done.stderr and "Trials" not in done.stderr
