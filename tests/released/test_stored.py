"""What each release stored still opens, and means the same. See write.py for how it was made."""

import json
import shutil
import uuid
from pathlib import Path

import pytest
from temporalio.client import WorkflowHistory
from temporalio.worker import Replayer
from typer.testing import CliRunner

from released import shop
from released.model import weather_model
from toolweave import SQLiteJournal
from toolweave_adapters import AnthropicMessages
from toolweave_adapters.redis import RedisJournal
from toolweave_adapters.temporal import BatchWorkflow
from toolweave_harness.cli.main import app

pytestmark = pytest.mark.anyio

IDEMPOTENCY_KEYS = {
    ("0.1.0", "sqlite"): "2b09dccff79d3369c60a6fe2d6abf98a",
    ("0.1.0", "redis"): "e17fba07eb02e82b79d9c26cdb6cdefc",
    ("0.2.0", "sqlite"): "e078b9c252ee520fd3800e279f75dfb7",
    ("0.2.0", "redis"): "8c2b201fdd13fa359e351f1ab58ab700",
}
"""What each release gives the paused charge. A payment service may have seen it already."""


def lines(path):
    return [json.loads(line) for line in path.read_text("utf-8").splitlines()]


@pytest.fixture(params=["0.1.0", "0.2.0"])
def release(request):
    return request.param


@pytest.fixture
def copy(release, tmp_path):
    return shutil.copytree(Path(__file__).with_name(release), tmp_path / "stored")


@pytest.fixture
def ids(copy, kind):
    return json.loads((copy / "batch-ids.json").read_text())[kind]


@pytest.fixture(params=["sqlite", "redis"])
def kind(request):
    return request.param


@pytest.fixture
def journal(kind, copy, request):
    if kind == "sqlite":
        return SQLiteJournal(copy / "journal.db")
    server, namespace = request.getfixturevalue("redis_server"), uuid.uuid4().hex
    with server.client() as client:
        for command, key, *values in lines(copy / "redis.jsonl"):
            client.execute_command(command, key.replace("released", namespace), *values)
    return RedisJournal(server.url, namespace=namespace)


@pytest.fixture
def toolweave(copy, monkeypatch):
    """Runs the command among copies of the files, and gives its output."""
    monkeypatch.chdir(copy)

    def run(*words):
        done = CliRunner().invoke(app, words, catch_exceptions=False)
        assert done.exit_code == 0, done.output
        return done.stdout

    return run


async def test_a_paused_turn_resumes(journal, ids, release, kind):
    effects = []
    adapter = AnthropicMessages(shop.orchestrator(effects, journal=journal))

    waiting = await adapter.resume(ids["paused"], {}, caller="ann")
    assert [(r.position, r.item) for r in waiting.pending] == [(3, 0), (3, 1), (4, None), (6, None)]
    assert effects == []

    turn = await adapter.resume(ids["paused"], shop.DECISIONS, caller="ann")
    assert sorted(effects) == [
        ("charge", shop.CARD, 250, IDEMPOTENCY_KEYS[release, kind]),
        ("receipt", "R-250"),
        ("refund", 11, "damaged"),
        ("ship", "R-1", "Oslo", "slow"),
    ]
    assert not turn.pending
    assert [result.value for result in turn.results if result.position != 3] == [
        {"orders": [{"id": 11}, {"id": 12}]},
        {"note": "CALLED"},
        {"receipt": "R-250"},
        "Thank you for R-250",
        "R-1 goes to Oslo",
    ]
    assistant, answers = turn.messages
    assert assistant == {"role": "assistant", "content": shop.RESPONSE["content"]}
    assert [block["tool_use_id"] for block in answers["content"]] == [c.id for c in shop.PAUSING]
    assert "refunded 11" in str(answers["content"][2]) and "denied" in str(answers["content"][2])

    await adapter.resume(ids["paused"], shop.DECISIONS, caller="ann")
    assert len(effects) == 4
    *_, charged = (record for record in await journal.audit() if record["tool"] == "charge")
    assert (charged["event"], charged["prompt"]) == ("write", shop.PROMPT)


async def test_stored_decisions_stand(journal, ids):
    effects = []
    adapter = AnthropicMessages(shop.orchestrator(effects, journal=journal))
    decisions = {(3, 1): True, 4: False, 6: True}
    turn = await adapter.resume(ids["partly decided"], decisions, caller="bo")
    assert effects == [("ship", "R-1", "Oslo", "slow")]
    refunds = str(turn.messages[1]["content"][2])
    assert "refunded 11" in refunds and "Too late." in refunds


async def test_a_paused_turn_keeps_its_owner(journal, ids):
    with pytest.raises(PermissionError):
        await shop.orchestrator([], journal=journal).resume(ids["paused"], {}, caller="bo")


async def test_a_finished_key_repeats_nothing(journal):
    effects = []
    orchestrator = shop.orchestrator(effects, journal=journal)
    note, mail, label, receipt, unknown = await orchestrator.run(
        shop.FINISHING, key="turn-1", caller="ann"
    )
    assert effects == []
    assert (note.value, receipt.value) == ({"note": "PAID"}, "Thank you for PAID")
    assert (mail.value, mail.untrusted) == ("Où est mon colis ?", ("read_mail",))
    assert [(media.data, media.name) for media in label.media] == [(b"%PDF-1.4 label", "label.pdf")]
    assert unknown.error.code == "unknown_tool"
    with pytest.raises(ValueError, match="key"):
        await orchestrator.run(shop.FINISHING[:2], key="turn-1", caller="ann")


async def test_audit_records_are_whole(journal, copy):
    records, exported = await journal.audit(), lines(copy / "audit.jsonl")
    same_in_both = exported[0].keys() - {"version", "time", "batch"}

    def facts(some):
        return sorted(json.dumps([one[name] for name in sorted(same_in_both)]) for one in some)

    assert facts(records) == facts(exported)
    assert {record["prompt"] for record in records} == {"Note the payment.", shop.PROMPT}


def test_the_journal_exports_what_it_did(toolweave, copy):
    again = toolweave("audit", "journal.db", "--format", "jsonl").splitlines()
    for before, now in zip(lines(copy / "audit.jsonl"), map(json.loads, again), strict=True):
        assert now.items() >= before.items()


def test_an_audit_export_gives_its_metrics(toolweave):
    metrics = json.loads(toolweave("bench", "--journal", "audit.jsonl", "--json"))
    assert (metrics["calls"], metrics["errors"]) == (6, {"unknown_tool": 1, "denied": 1})
    assert metrics["success_rate"] == pytest.approx(4 / 6)


@pytest.mark.parametrize("name", ["temporal-paused.json", "temporal-finished.json"])
async def test_a_temporal_history_replays(copy, name):
    history = WorkflowHistory.from_json("stored", (copy / name).read_text("utf-8"))
    replayed = await Replayer(workflows=[BatchWorkflow]).replay_workflow(history)
    assert replayed.replay_failure is None


def test_a_recording_replays(toolweave, release):
    report = json.loads(toolweave("bench", "recording.jsonl", "--only", "none", "--json"))
    assert (report["workload"]["batches"], report["workload"]["calls"]) == (2, 11)
    graph = next(one for one in report["strategies"] if one["name"] == "graph")
    assert graph["equals_serial"] and graph["execution"]["errors"] == {"invalid_arguments": 1}
    # One search and then two greetings of one user; six searches at two in 0.1 s.
    chain = {"0.1.0": 0.054, "0.2.0": 0.051}[release]
    assert (graph["p50"], graph["p99"]) == pytest.approx((chain, 0.210), abs=0.001)
    assert [cost["name"] for cost in report["costs"]] == ["search", "greet"]


def test_a_saved_run_is_compared(toolweave):
    options = ["--clock", "virtual", "--only", "none", "--batches", "4"]
    report = json.loads(toolweave("bench", *options, "--compare", "saved-run.json", "--json"))
    checks = {check["figure"]: check for check in report["comparison"]["checks"]}
    assert checks["p50"]["saved"] == pytest.approx(0.0555, abs=0.0001)
    # In virtual time the same seed is the same work, or the comparison would mean nothing.
    assert [c["now"] for c in checks.values()] == pytest.approx(
        [c["saved"] for c in checks.values()], abs=0.001
    )


EVALUATE = "eval questions.jsonl --answers answers.jsonl --predictions predictions.jsonl --json"


def test_predictions_are_scored(toolweave):
    report = json.loads(toolweave(*EVALUATE.split()))
    assert report["counts"]["accuracy"] == {"count": 1, "total": 3}
    assert report["wrong"] == [{"id": "both", "faults": ["missing call to weather.get"]}]


def test_a_stopped_evaluation_asks_only_what_is_missing(toolweave):
    asked = []
    with weather_model(asked) as endpoint:
        report = json.loads(toolweave(*EVALUATE.split(), *endpoint))
    assert asked == ["fog?"]
    assert [wrong["id"] for wrong in report["wrong"]] == ["both", "fog"]
