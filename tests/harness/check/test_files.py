"""Files and programs, as audit events show them."""

import importlib
import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from toolweave import tool
from toolweave_adapters.sandbox import Workers
from toolweave_harness.check.watch import files


@tool(writes="file:{path}", confirm=False)
def save(path: str) -> None:
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text("saved")


def reading(action, **options):
    def look() -> None:
        action()

    return tool(look, **{"reads": "other:"} | options)


def in_a_thread():
    with ThreadPoolExecutor(1) as pool:
        pool.submit(Path("a").write_text, "new").result()


@pytest.mark.parametrize(
    ("action", "path"),
    [
        (lambda: Path("a").write_text("old"), "a"),
        (lambda: Path("b").touch(), "b"),
        (lambda: os.remove(b"a"), "a"),
        (lambda: os.rename("a", "b"), "a"),
        (lambda: os.truncate("a", 0), "a"),
        (lambda: os.chmod("a", 0o700), "a"),
        (lambda: os.symlink("a", "b"), "b"),
        (lambda: os.mkdir("b"), "b"),
        (lambda: shutil.copy("a", "b"), "b"),
        (lambda: shutil.rmtree("d"), "d"),
        (lambda: subprocess.run("echo more >> a", shell=True), "a"),
        (lambda: subprocess.run(["rm", os.path.abspath("a")], cwd="d"), "a"),
        (lambda: os.system("touch d/new"), "d/new"),
        (in_a_thread, "a"),
    ],
)
def test_a_read_that_wrote(found, action, path):
    Path("a").write_text("old")
    save("d/inner")
    assert found([reading(action)], "look") == [("read-wrote", 1, f"file:{path}")]


def scratch_work():
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as file:
        Path(folder, "x").write_text("x")
        file.write(b"x")


def failed_write():
    with pytest.raises(OSError):
        Path("nowhere/a").write_text("x")


@pytest.mark.parametrize(
    "action",
    [
        scratch_work,
        failed_write,
        lambda: Path("a").open("r+").close(),
        lambda: Path(os.devnull).write_text("x"),
        lambda: Path("d").mkdir(exist_ok=True),
        lambda: subprocess.run(["cat", "a"], capture_output=True),
    ],
)
def test_what_leaves_nothing_changed_is_no_write(checked, action):
    Path("a").write_text("old")
    Path("d").mkdir()
    report = checked([reading(action)], "look")
    assert report.ok and "ended as" not in str(report)


def test_an_import_neither_writes_nor_lists(found, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    Path("late_module.py").write_text("")
    importlib.invalidate_caches()
    look = reading(lambda: importlib.import_module("late_module"))
    assert found([look, save], "look", ("save", {"path": "new"})) == []
    assert Path("__pycache__").is_dir()


@pytest.mark.parametrize(
    ("action", "path", "meets"),
    [
        (lambda: Path("d/a").read_text(), "d/a", True),
        (lambda: Path("link").read_text(), "d/a", True),
        (lambda: os.listdir("d"), "d/new", True),
        (lambda: os.listdir("d"), "d/a", False),
        (lambda: Path("d/a").read_text(), "d/new", False),
    ],
)
def test_a_read_beside_a_write(found, action, path, meets):
    save("d/a")
    os.symlink("d/a", "link")
    findings = found([save, reading(action)], ("save", {"path": path}), "look")
    assert findings == [("overlap", 1, 2, f"file:{path}")] * meets


def test_removing_a_folder_meets_what_is_under_it(found):
    wipe = tool(lambda: shutil.rmtree("d"), name="wipe", writes="other:")
    findings = found([save, wipe], ("save", {"path": "d/a"}), "wipe")
    assert [one[:3] for one in findings] == [("overlap", 1, 2)]


def test_the_right_keys_give_no_finding(found):
    look = reading(lambda: Path("d/a").read_text(), reads="file:d")
    assert found([save, look], ("save", {"path": "d/a"}), ("save", {"path": "d/b"}), "look") == []


def test_a_read_may_write_what_it_uses_or_what_is_ignored(found):
    assert found([reading(lambda: save("cache/a"), uses="file:cache")], "look") == []
    assert found([reading(lambda: save("a.log"))], "look", ignore=["file:*.log"]) == []


def test_it_says_what_it_cannot_see_of_a_program(checked, monkeypatch):
    monkeypatch.setattr(files, "MAX_COMPARED", 1)
    save("a")
    report = checked([reading(lambda: os.system("TOKEN=hunter2 cat a"))], "look")
    assert report.unseen[0].startswith("look ran cat. Of a program, only writes")
    assert "files to compare" in report.unseen[1]


def test_a_tool_in_another_process_is_said_to_be_unwatched(checked):
    Path("elsewhere.py").write_text("def count() -> int:\n    return 1\n")
    importlib.invalidate_caches()
    count = tool(importlib.import_module("elsewhere").count, reads=[], sandbox=Workers(processes=1))
    report = checked([count], "count")
    assert report.ok
    assert report.unseen[0] == "count runs in a sandbox, where nothing is watched."
