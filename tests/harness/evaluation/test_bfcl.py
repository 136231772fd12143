import json

import jsonschema_rs
import pytest

from toolweave_harness import bfcl
from toolweave_harness.files import InputError


def answers_in(file, functions=()):
    parameters = {each.name: list(each.schema["properties"]) for each in functions}
    return bfcl.read_by_id(file, lambda record: bfcl.answer(record, parameters))


def test_the_dialect_changes_but_properties_with_its_words_as_names_do_not():
    schema = {
        "type": "dict",
        "optional": [],
        "properties": {
            "type": {"type": "any", "default": {"type": "dict"}},
            "optional": {"type": "tuple", "items": {"type": "float"}, "optional": True},
        },
    }
    assert bfcl.json_schema(schema) == {
        "type": "object",
        "properties": {
            "type": {"default": {"type": "dict"}},
            "optional": {"type": "array", "items": {"type": "number"}},
        },
    }


@pytest.mark.parametrize(
    ("name", "count"), [("parallel", 200), ("parallel_multiple", 200), ("irrelevance", 240)]
)
def test_every_published_schema_becomes_json_schema(shared_data, name, count):
    questions = bfcl.read_questions(shared_data / f"bfcl/BFCL_v4_{name}.json")
    assert len(questions) == count
    for question in questions.values():
        assert all(jsonschema_rs.meta.is_valid(each.schema) for each in question.functions)


def test_conversations_name_their_positional_arguments(shared_data):
    docs = (shared_data / "bfcl/multi_turn_func_doc").iterdir()
    functions = [function for doc in docs for function in bfcl.read_functions(doc)]
    file = shared_data / "bfcl/possible_answer/BFCL_v4_multi_turn_base.json"
    [call] = answers_in(file, functions)["multi_turn_base_0"].turns[2]
    assert (call.name, list(call.arguments)) == ("sort", ["file_name"])
    with pytest.raises(InputError, match=r"line 1: .* needs the schema of sort"):
        answers_in(file)


def test_gold_arguments_are_the_first_accepted_at_every_depth(tmp_path):
    accepted = {"a": [1, 2], "b": ["", 3], "c": [[{"d": ["x", "y"], "e": [""]}]]}
    line = json.dumps({"id": "q", "ground_truth": [{"f": accepted}]})
    file = tmp_path / "answers.json"
    file.write_text(line)
    assert answers_in(file)["q"].turns[0][0].arguments == {"a": 1, "c": [{"d": "x"}]}
    file.write_text(f"{line}\n{line}")
    with pytest.raises(InputError, match="line 2: the id 'q' is already on line 1"):
        answers_in(file)
