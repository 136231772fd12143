import asyncio
import json

import pytest

from toolweave import Call, Context, Orchestrator, SQLiteJournal, ToolError, tool


@tool(writes="row:{row}", confirm=False, idempotent=True, retries=1)
async def put(row: int, faults: int, context: Context) -> None:
    await asyncio.sleep(0.01)
    if context.attempt <= faults:
        raise ToolError("Down.", retryable=True)


@tool(writes="row:9", confirm=False, scopes="admin")
async def drop() -> None: ...


@tool(writes="row:8")
async def refund() -> None: ...


def puts(*faults):
    return [Call("", "put", {"row": row, "faults": count}) for row, count in enumerate(faults)]


# Three succeed at once, one on its retry, one never; one is forbidden, one invalid, one paused.
CALLS = [*puts(0, 0, 0, 1, 2), Call("", "drop"), Call("", "put", {})]
PAUSED = [Call("", "refund")]
RATES = {
    "calls": 7,
    "success_rate": 4 / 7,
    "retry_rate": 2 / 5,
    "recovery_rate": 1 / 2,
    "permission_denial_rate": 1 / 7,
    "errors": {"tool_error": 1, "permission_denied": 1, "invalid_arguments": 1},
}


def test_from_a_bench_run(traffic, bench):
    traffic(Orchestrator([put, drop, refund]), [(0, CALLS), (5, PAUSED)])
    metrics = bench("traffic.jsonl")["graph"]["execution"]
    latency = metrics.pop("latency")
    assert metrics == RATES
    assert latency["p50"] == pytest.approx(0.01) and 0.12 <= latency["p99"] <= 0.22


def test_from_a_journal_or_its_exported_records(cli, tmp_path):
    host = Orchestrator([put, drop, refund], journal=SQLiteJournal(tmp_path / "journal.db"))
    host.run_sync(CALLS)
    assert host.run_sync(PAUSED).pending
    records = asyncio.run(host.journal.audit())
    (tmp_path / "audit.jsonl").write_text("\n".join(map(json.dumps, records)))
    for source in ("journal.db", "audit.jsonl"):
        metrics = json.loads(cli("--journal", source, "--json").stdout)
        assert metrics.pop("latency")["p99"] >= 0.12
        assert metrics == RATES


def test_no_data_is_shown_as_such(cli, tmp_path):
    (tmp_path / "own_tools.py").write_text("import toolweave\nhost = toolweave.Orchestrator()")
    metrics = json.loads(cli("--journal", "own_tools:host", "--json").stdout)
    assert (metrics.pop("calls"), metrics.pop("errors")) == (0, {})
    assert list(metrics.values()) == [None] * 5
    shown = cli("--journal", "own_tools:host").stdout
    assert shown.count("no data") == 5 and "%" not in shown


def test_a_missing_journal_is_not_created_and_a_bad_record_is_named(cli, tmp_path):
    assert "no such file" in cli("--journal", "typo.db").stderr
    assert not list(tmp_path.iterdir())
    (tmp_path / "audit.jsonl").write_text('{"event": "write"}')
    assert "audit.jsonl, line 1: `time` is missing" in cli("--journal", "audit.jsonl").stderr
