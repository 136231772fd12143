import json

import pytest

PLAN = ("plan", "-", "--tools", "desk")
TURN = [
    {"id": "sum", "name": "add"},
    {"id": "a", "name": "send", "arguments": {"text": "is {{call:sum}}"}},
    {"id": "b", "name": "send", "arguments": {"text": "bye"}},
]


def test_text_says_what_each_call_waits_for_and_nothing_runs(toolweave):
    done = toolweave(*PLAN, turn=TURN)
    lines = done.stdout.splitlines()
    assert lines[:2] == ["1 add waits for nothing", "2 send waits for 1: 2 uses the value of 1"]
    assert lines[2].startswith("3 send waits for 2: both write file:")
    assert (done.exit_code, done.stderr) == (0, "noise on import\n")


def test_json_and_mermaid_hold_the_same_graph(toolweave):
    graph = json.loads(toolweave(*PLAN, "--format", "JSON", turn=TURN).stdout)
    assert graph == json.loads(toolweave(*PLAN, "--json", turn=TURN).stdout)
    assert graph["calls"][0] == {"position": 1, "id": "sum", "name": "add", "error": None}
    edges = [(edge["source"], edge["target"], edge["kind"]) for edge in graph["edges"]]
    assert (edges, graph["critical_path"]) == ([(1, 2, "data"), (2, 3, "resource")], [1, 2, 3])
    chart = toolweave(*PLAN, "--format", "mermaid", turn=TURN).stdout
    assert chart.startswith("flowchart LR\n")
    assert "c1 -->|" in chart and "c2 -.->|" in chart


@pytest.mark.parametrize("format", ["text", "mermaid", "json"])
def test_a_made_up_name_stays_text(toolweave, format):
    done = toolweave(*PLAN, "--format", format, turn=[{"name": '[/bold]"]\x1b[2J\x9b'}])
    assert done.exit_code == 0
    assert "bold" in done.stdout
    assert done.stdout.replace("\n", "").isprintable()


def test_every_recorded_response_is_recognised(toolweave, shared_data):
    files = [file for file in shared_data.glob("wire/*/*.json") if calls_of(file).exists()]
    assert len(files) > 40
    for file in files:
        done = toolweave("plan", file, "--tools", "desk", "--json")
        assert done.exit_code == 0, (file, done.stderr)
        expected = [call["name"] for call in json.loads(calls_of(file).read_bytes())]
        assert [call["name"] for call in json.loads(done.stdout)["calls"]] == expected, file


def calls_of(file):
    return file.with_suffix(".expected.json")


def test_an_ascii_locale_spells_out_other_characters(process):
    turn = [{"name": "größe", "arguments": {}}]
    done = process("plan", "-", "--tools", "desk", turn=turn, PYTHONIOENCODING="ascii")
    assert done.returncode == 0, done.stderr
    assert "gr\\xf6\\xdfe" in done.stdout
