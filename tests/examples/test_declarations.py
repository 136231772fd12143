"""`toolweave check` on the examples: as they are, and with one declaration made wrong."""

import json
import shlex
import shutil
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from toolweave_harness.cli.main import app

EXAMPLES = Path(__file__).parents[2] / "examples"
ORDER = '"order:{caller.tenant}/{order_id}"'


@pytest.fixture
def findings(tmp_path, monkeypatch, program):
    """Runs the command in an example's docstring, on a copy with `right` changed to `wrong`."""
    program("git")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def check(example, right="", wrong=""):
        source = (EXAMPLES / f"{example}.py").read_text()
        assert not right or source.count(right) == 1
        Path(f"{example}.py").write_text(source.replace(right, wrong))
        command = source[source.index("    toolweave check") :].partition("\n\n")[0]
        words = shlex.split(command.replace("\\\n", ""))[1:]
        shutil.copy(EXAMPLES / words[1], tmp_path)
        done = CliRunner().invoke(app, [*words, "--json"])
        del sys.modules[example]
        found = json.loads(done.stdout)["findings"]
        assert done.exit_code == bool(found)
        return {(one["kind"], *one["tools"]) for one in found}

    return check


@pytest.mark.parametrize("example", ["coding_agent", "support_service"])
def test_the_examples_are_right(findings, example):
    assert findings(example) == set()


def test_a_commit_taken_for_a_read(findings):
    found = findings("coding_agent", "read_only=only_looks", "read_only=lambda command: True")
    assert {("read-wrote", "shell"), ("order", "shell", "shell")} <= found


def test_a_read_of_a_file_under_another_key(findings):
    found = findings("coding_agent", 'reads="file:{deps.root}/{path}"', 'reads="source:{path}"')
    assert found == {("overlap", "edit_file", "read_file"), ("order", "edit_file", "read_file")}


def test_tests_that_claim_to_read_nothing(findings):
    """What a program reads is out of sight, so only another order shows this one."""
    found = findings("coding_agent", 'reads="file:{deps.root}", failed', "reads=[], failed")
    assert found == {("order", "edit_file", "run_tests")}


def test_a_note_taken_for_a_read(findings):
    found = findings("support_service", f"writes={ORDER}, confirm=False", f"reads={ORDER}")
    assert ("read-wrote", "add_note") in found


def test_a_read_of_a_row_under_another_key(findings):
    found = findings("support_service", f"reads={ORDER}", 'reads="orders:{order_id}"')
    kinds, writers = ("overlap", "order"), ("add_note", "refund_order")
    assert found == {(kind, writer, "get_order") for kind in kinds for writer in writers}
