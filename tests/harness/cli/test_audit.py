import csv
import json
import stat

import pytest
from typer.testing import CliRunner

from toolweave import Call, Caller, Decision, Orchestrator, SQLiteJournal, tool
from toolweave_adapters.redis import RedisJournal
from toolweave_harness.cli.main import app

HOSTILE = ["=1+1", " @SUM(A1)", "-2", "\t=1", "\x1b[2J[red]\u202e"]


def fill(journal):
    tools = [
        tool(lambda text: text, name="say", writes="k", confirm=False),
        tool(lambda: -5, name="refund", writes="k"),
    ]
    host = Orchestrator(tools, journal=journal, approve=lambda request: Decision(True, "eve"))
    host.run_sync([Call("", "refund")], caller=Caller("ann", tenant="t"), key="k")
    for text in HOSTILE:
        host.run_sync([Call("", "say", {"text": text}), Call("", text)], caller=text, prompt="é")


@pytest.fixture
def path(tmp_path):
    fill(SQLiteJournal(tmp_path / "journal.db"))
    return tmp_path / "journal.db"


def audit(*arguments, status=0, **options):
    result = CliRunner().invoke(app, ["audit", *map(str, arguments)], **options)
    assert result.exit_code == status, result.output
    return result


def records(*arguments):
    return list(map(json.loads, audit(*arguments, "--format", "jsonl").stdout.splitlines()))


def test_filters(path):
    assert len(records(path)) == 17
    [one] = records(path, "--caller", "ann", "--event", "write", "--decided-by", "eve")
    assert one["result"] == -5 and one["version"] == 1
    assert len(records(path, "--batch", one["batch"])) == 2
    assert len(records(path, "--tool", "say", "--tool", "refund")) == 12
    assert [r["tool"] for r in records(path, "--error", "unknown_tool", "--last", 2)] == HOSTILE[3:]
    assert len(records(path, "--since", "1h", "--until", "2999-01-01")) == 17
    assert (
        records(path, "--until", "1h") == records(path, "--since", "2999-01-01T00:00+02:00") == []
    )


def test_the_table_obeys_no_escape_code(path):
    shown = audit(path).stdout
    assert len(shown.splitlines()) == 18 and shown.replace("\n", "").isprintable()
    assert "\\x1b[2J[red]" in shown


def test_a_spreadsheet_gets_no_formula(path, tmp_path):
    audit(path, "-o", tmp_path / "out.CSV")
    assert stat.S_IMODE((tmp_path / "out.CSV").stat().st_mode) == 0o600
    with open(tmp_path / "out.CSV", encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert rows[0].keys() == records(path)[0].keys() - {"version"} and rows[-1]["prompt"] == "é"
    cells = {cell for row in rows for cell in row.values()}
    assert {cell for cell in cells if cell.strip().startswith(tuple("=+-@"))} == {"-5"}
    assert "'=1+1" in cells


def test_pruning_asks_first(path):
    audit(path, "--prune", "0s", input="n\n", status=1)
    assert "batches: 0" in audit(path, "--prune", "30d", "--yes").stdout
    assert (
        "batches: 1. Deleted audit records: 17" in audit(path, "--prune", "0s", input="y\n").stdout
    )
    assert records(path) == []


def test_mistakes_name_their_cause_and_change_nothing(path, tmp_path, free_port):
    (tmp_path / "text").write_text("hello\n" * 200)
    for arguments, cause in [
        ([tmp_path / "missing"], "there is no journal"),
        ([tmp_path / "text"], "not a database"),
        ([path, "--since", "01/02/2026"], "ISO 8601"),
        ([path, "--prune", "0s", "--tool", "say", "--yes"], "no filter"),
        ([path, "-o", path], "exists already"),
        ([f"redis://:hunter2@127.0.0.1:{free_port()}", "-o", tmp_path / "missing"], "refused"),
    ]:
        said = audit(*arguments, status=2).stderr
        assert cause in said and "hunter2" not in said
    assert not (tmp_path / "missing").exists() and len(records(path)) == 17


def test_a_journal_on_redis(redis_server):
    fill(RedisJournal(redis_server.url, namespace="command"))
    assert len(records(redis_server.url, "--namespace", "command", "--event", "refusal")) == 5
