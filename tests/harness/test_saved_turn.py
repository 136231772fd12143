import json

import pytest

from toolweave import Orchestrator
from toolweave_harness.saved_turn import read_turns

TURNS = [[{"name": "a"}, {"name": "b"}], [{"name": "c"}]]


@pytest.mark.parametrize(
    ("text", "names"),
    [
        (json.dumps(TURNS), ["ab", "c"]),
        (json.dumps(TURNS, indent=2), ["ab", "c"]),
        ("\n\n".join(map(json.dumps, TURNS)), ["ab", "c"]),
        (json.dumps(TURNS[0]), ["ab"]),
        (json.dumps(TURNS[0], indent=2), ["ab"]),
        ("\n", []),
    ],
)
def test_one_turn_or_several_in_any_layout(tmp_path, text, names):
    (file := tmp_path / "turns.json").write_text(text)
    calls = [turn.calls(Orchestrator()) for turn in read_turns(file)]
    assert ["".join(call.name for call in turn) for turn in calls] == names
