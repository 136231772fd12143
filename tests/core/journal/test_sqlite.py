import asyncio
import sqlite3
import stat
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from support.journal_processes import bank, noted
from toolweave import Call, SQLiteJournal

pytestmark = pytest.mark.anyio

CHARGE = [Call("", "charge", {"name": "a"})]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "journal.db"


def sql(path, script):
    with closing(sqlite3.connect(path)) as db:
        db.executescript(script)


async def test_its_files_are_private(path, tmp_path_factory):
    await bank(SQLiteJournal(path), tmp_path_factory.mktemp("e") / "e").run(CHARGE, key="k")
    modes = [stat.S_IMODE(file.stat().st_mode) for file in path.parent.iterdir()]
    assert modes == [0o600] * 4


def test_other_files_are_refused_and_left_alone(tmp_path):
    (tmp_path / "notes").write_text("my notes\n" * 100)
    sql(tmp_path / "shop", "CREATE TABLE orders (id)")
    SQLiteJournal(tmp_path / "newer")
    sql(tmp_path / "newer", "PRAGMA user_version = 2")
    causes = {"notes": "not a database", "shop": "something else", "newer": "format 2; upgrade"}
    for name, cause in causes.items():
        before = (tmp_path / name).read_bytes()
        with pytest.raises(ValueError, match=cause):
            SQLiteJournal(tmp_path / name)
        assert (tmp_path / name).read_bytes() == before
    with pytest.raises(FileNotFoundError):
        SQLiteJournal(tmp_path / "missing" / "journal.db")
    with pytest.raises(ValueError, match="MemoryJournal"):
        SQLiteJournal(":memory:")


async def test_the_loop_runs_while_another_process_has_the_file(path, tmp_path):
    effects = tmp_path / "effects"
    patient, hasty = (bank(SQLiteJournal(path, timeout=t), effects) for t in (30, 0.1))
    with closing(sqlite3.connect(path, isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")
        task = asyncio.create_task(patient.run(CHARGE))
        [refused] = await hasty.run(CHARGE)
        assert refused.error.code == "unavailable" and not task.done() and not noted(effects)
    assert (await task)[0].ok


async def test_a_deleted_file_is_not_silently_begun_again(path, tmp_path):
    host = bank(SQLiteJournal(path), tmp_path / "effects")
    await host.run(CHARGE, key="k")
    host.journal.close()
    path.unlink()
    with pytest.raises(FileNotFoundError):
        await host.run(CHARGE, key="k")
    assert len(noted(tmp_path / "effects")) == 1


async def test_a_bad_save_stores_nothing_and_harms_no_other(path):
    journal = SQLiteJournal(path)
    saves = [journal.save(str(n), {"a": "b"}, ["{"] if n == 5 else []) for n in range(10)]
    failures = await asyncio.gather(*saves, return_exceptions=True)
    stored = [bool(await journal.load(str(n))) for n in range(10)]
    assert stored == [failure is None for failure in failures] == [n != 5 for n in range(10)]


async def test_what_is_pruned_leaves_the_file(path, tmp_path):
    host = bank(SQLiteJournal(path), tmp_path / "effects")
    await host.run([Call("", "charge", {"name": "private-name"})], key="k")
    host.journal.close()
    assert b"private-name" in path.read_bytes()
    await host.journal.prune(float("inf"))
    host.journal.close()
    assert b"private-name" not in path.read_bytes()


FORKS = """
import asyncio, os, sys
import toolweave
assert "sqlite3" not in sys.modules
from toolweave import Call, Orchestrator, SQLiteJournal, tool

pid = tool(os.getpid, name="pid", writes="k", confirm=False)
host = Orchestrator([pid], journal=SQLiteJournal(sys.argv[1]))
run = lambda key: asyncio.run(host.run([Call("", "pid")], key=key))[0].value
run("before")
if child := os.fork():
    assert os.waitpid(child, 0)[1] == 0 and run("after") == child
else:
    assert run("before") == os.getppid() and run("after") == os.getpid()
"""


def test_it_is_imported_on_demand_and_survives_a_fork(path):
    subprocess.run([sys.executable, "-c", FORKS, path], check=True, timeout=60)
    assert not path.with_name("journal.db-wal").exists()  # so the one file can be copied


async def test_format_1_keeps_opening(path, tmp_path):
    sql(path, (Path(__file__).parent / "format_1.sql").read_text())
    effects = tmp_path / "effects"
    host = bank(SQLiteJournal(path), effects)
    events = [record["event"] for record in await host.journal.audit()]
    assert events == ["intent", "write", "intent", "intent", "write", "request"]

    [finished] = await host.run(CHARGE, key="finished", caller="ann")
    [crashed] = await host.run(CHARGE, key="crashed", caller="ann")
    assert finished.value["did"] == "a" and crashed.error.code == "outcome_unknown"
    resumed = await host.resume("58ad4870e648c43791b01de2271a8b1b", {2: True}, caller="ann")
    assert resumed[1].value["did"] == "for-a" and resumed.attachment == "the host's"
    assert noted(effects) == ["for-a f8d74e74d0927cdb16ffe85a279fec72"]
