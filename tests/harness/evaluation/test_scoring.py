import copy
import json
import random

import pytest

from toolweave_harness.evaluation.questions import read_questions, wire_names

PERFECT = {
    "accuracy": 1.0,
    "tool_selection_accuracy": 1.0,
    "argument_accuracy": 1.0,
    "call_necessity": 1.0,
    "over_call_rate": 0.0,
    "under_call_rate": 0.0,
}
WEATHER = {
    "name": "get_weather",
    "parameters": {"properties": {"city": {"type": "string"}, "days": {"default": 1}}},
}


@pytest.fixture
def score(toolweave, save):
    def score(questions, answers, predictions):
        options = ["--answers", answers] if answers else []
        done = toolweave(
            "eval", questions, *options, "--predictions", save("p.jsonl", predictions), "--json"
        )
        assert done.exit_code == 0, done.output
        return json.loads(done.stdout)

    return score


@pytest.fixture
def bfcl(shared_data):
    def load(name):
        questions = shared_data / f"bfcl/BFCL_v4_{name}.json"
        answers = (
            None if name == "irrelevance" else questions.parent / "possible_answer" / questions.name
        )
        gold = [
            {"id": q.id, "calls": [{"name": c.name, "arguments": c.arguments} for c in q.answer]}
            for q in read_questions(questions, answers)
        ]
        return questions, answers, gold

    return load


def metrics(report):
    return {name: report[name] for name in PERFECT}


@pytest.mark.parametrize("name", ["parallel", "parallel_multiple", "multi_turn_base"])
def test_gold_answers_score_one_in_any_order(bfcl, score, name):
    questions, answers, gold = bfcl(name)
    for line in gold:
        random.Random(line["id"]).shuffle(line["calls"])
    report = score(questions, answers, gold[::-1])
    assert (report["questions"], metrics(report)) == (200, PERFECT)


@pytest.mark.parametrize("name", ["parallel", "parallel_multiple"])
def test_any_accepted_values_score_one_as_a_provider_would_send_them(bfcl, score, name):
    """Built from the answer file itself, so that the reader is not checked against itself."""
    questions, answers, _ = bfcl(name)
    choose = random.Random(0).choice

    def pick(value):
        if isinstance(value, dict):
            chosen = {key: choose(values) for key, values in value.items()}
            return {key: pick(each) for key, each in chosen.items() if each != ""}
        return [pick(each) for each in value] if isinstance(value, list) else value

    predictions = [
        {
            "id": line["id"],
            "calls": [
                {"name": name.replace(".", "_"), "arguments": json.dumps(pick(accepted))}
                for call in line["ground_truth"][::-1]
                for name, accepted in call.items()
            ],
        }
        for line in map(json.loads, answers.read_text().splitlines())
    ]
    assert metrics(score(questions, answers, predictions)) == PERFECT


def test_irrelevance_needs_no_answers_and_metrics_without_data_are_null(bfcl, score, toolweave):
    questions, _, gold = bfcl("irrelevance")
    no_data = dict.fromkeys(["tool_selection_accuracy", "argument_accuracy", "under_call_rate"])
    assert metrics(score(questions, None, gold)) == PERFECT | no_data
    shown = toolweave("eval", questions, "--predictions", "p.jsonl").stdout
    assert "no data" in next(line for line in shown.splitlines() if "Argument accuracy" in line)
    for line in gold[:24]:
        line["calls"].append({"name": "anything", "arguments": {}})
    moved = {"accuracy": 0.9, "call_necessity": 0.9, "over_call_rate": 0.1}
    assert metrics(score(questions, None, gold)) == PERFECT | no_data | moved


def spoil_a_value(calls):
    calls[0]["arguments"][next(iter(calls[0]["arguments"]))] = "planted"


FAULTS = {
    "wrong tool": (lambda calls: calls[0].update(name="other"), ["tool_selection_accuracy"]),
    "wrong value": (spoil_a_value, ["argument_accuracy"]),
    "extra argument": (lambda calls: calls[0]["arguments"].update(x_=1), ["argument_accuracy"]),
    "broken JSON": (lambda calls: calls[0].update(arguments='{"a'), ["argument_accuracy"]),
    "repeated call": (lambda calls: calls.append(calls[0]), ["over_call_rate"]),
    "dropped call": (list.pop, ["under_call_rate"]),
    "no call": (list.clear, ["under_call_rate", "call_necessity"]),
}


@pytest.mark.parametrize("name", ["parallel", "parallel_multiple"])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_moves_its_own_metric_by_its_share(bfcl, score, name, fault):
    questions, answers, gold = bfcl(name)
    calls = sum(len(line["calls"]) for line in gold)
    plant, moves = FAULTS[fault]
    for line in random.Random(1).sample(gold, 20):
        plant(line["calls"])
    amounts = {
        "accuracy": 180 / 200,
        "tool_selection_accuracy": (calls - 20) / calls,
        "argument_accuracy": (calls - 20) / calls,
        "call_necessity": 180 / 200,
        "over_call_rate": 20 / 200,
        "under_call_rate": 20 / 200,
    }
    report = score(questions, answers, gold)
    assert metrics(report) == PERFECT | {each: amounts[each] for each in ["accuracy", *moves]}
    assert len(report["wrong"]) == 20


def test_a_call_that_fits_two_answers_leaves_the_one_another_call_needs(save, score):
    questions = save("q", [{"id": "q", "question": [[]], "function": [WEATHER]}])
    truth = [{"get_weather": {"city": ["Oslo", "St. John's"]}}, {"get_weather": {"city": ["Oslo"]}}]
    calls = [{"name": "get_weather", "arguments": {"city": c}} for c in ("OSLO", "st johns'")]
    answers = save("a", [{"id": "q", "ground_truth": truth}])
    assert score(questions, answers, [{"id": "q", "calls": calls}])["accuracy"] == 0
    calls[1]["arguments"]["city"] = "st john's"
    assert score(questions, answers, [{"id": "q", "calls": calls}])["accuracy"] == 1


@pytest.mark.parametrize(
    ("arguments", "faults"),
    [
        ({"city": "Oslo"}, None),
        ({"city": "Oslo", "days": 1.0}, None),
        ({"city": "Oslo", "days": True}, "days"),
        ({"city": "Oslo", "days": "1"}, "days"),
        ({"city": "oslo", "unit": "C"}, "city, unit"),
        (None, "city"),
    ],
)
def test_our_format_compares_exactly_but_knows_defaults(save, score, arguments, faults):
    call = {"name": "get_weather", "arguments": {"city": "Oslo"}}
    tools = [{"type": "function", "function": WEATHER}]
    questions = save("q", [{"id": 7, "prompt": "Oslo?", "tools": tools, "calls": [call]}])
    report = score(questions, None, [{"id": "7", "calls": [call | {"arguments": arguments}]}])
    expected = [{"id": "7", "faults": [f"wrong arguments to get_weather: {faults}"]}]
    assert report["wrong"] == (expected if faults else [])


def test_a_question_without_a_prediction_is_not_a_right_refusal(save, score):
    questions = save("q", [{"id": id, "prompt": "Hello", "calls": []} for id in "ab"])
    report = score(questions, None, [{"id": "a", "calls": []}])
    assert (report["accuracy"], list(report["unanswered"])) == (0.5, ["b"])
    assert report["counts"]["call_necessity"] == {"count": 1, "total": 1}


def test_names_that_would_collide_on_the_wire_stay_apart():
    names = ["a.b", "a_b", "a b", "x" * 70, "x" * 71]
    wire = wire_names(names)
    assert sorted(wire.values()) == sorted(names)
    assert wire["a_b"] == "a_b"
    assert max(map(len, wire)) == 64


GOOD = {
    "q": [{"id": id, "prompt": "?", "tools": [WEATHER]} for id in "ab"],
    "a": [{"id": id, "calls": []} for id in "ab"],
    "p": [{"id": id, "calls": []} for id in "ab"],
}


@pytest.mark.parametrize(
    ("file", "line", "cause"),
    [
        ("p", [], "Input should be a JSON object"),
        ("p", {"calls": []}, "`id` is missing"),
        ("p", {"id": "b"}, "`calls` is missing"),
        ("p", {"id": "a", "calls": []}, "the id 'a' is already on line 1"),
        ("p", {"id": "z", "calls": []}, "no question has the id 'z'"),
        ("p", {"id": "b", "calls": [{"arguments": {}}]}, "`calls[0].name` is missing"),
        ("p", {"id": "b", "calls": [{"name": "f", "args": {}}]}, "`calls[0].args`"),
        ("p", {"id": "b", "calls": [{"name": "f", "arguments": 1}]}, "`calls[0].arguments` should"),
        ("p", {"id": "b", "calls": [{"name": "f"}] * 1001}, "1001 calls"),
        ("p", {"id": "b", "calls": [], "version": 2}, "`version`"),
        ("a", {"id": "b", "calls": [{"name": "f"}]}, "the answer calls 'f', which its question"),
        ("a", {"id": "b", "ground_truth": [{"f": {"x": 1}}]}, "`ground_truth[0].f.x`"),
        ("q", {"id": "b"}, "a question needs `prompt`"),
        ("q", {"id": "c", "prompt": "?"}, "the question 'c' has no answer in a"),
    ],
)
def test_a_malformed_line_is_named(toolweave, save, file, line, cause):
    files = copy.deepcopy(GOOD)
    files[file][1] = line
    for name, lines in files.items():
        save(name, lines)
    done = toolweave("eval", "q", "--answers", "a", "--predictions", "p", "--json")
    assert (done.exit_code, done.stdout) == (2, "")
    assert f"{file}, line 2: {cause}" in done.stderr


def test_what_a_model_wrote_is_printed_as_text(toolweave, save):
    save("q", [{"id": "[/b]", "prompt": "?", "calls": []}])
    line = {"id": "[/b]", "calls": [{"name": "[red]x\x1b[2J"}]}
    done = toolweave("eval", "q", "--predictions", "-", input=json.dumps(line))
    assert "[/b]" in done.stdout
    assert "[red]x" in done.stdout
    assert "\x1b" not in done.output


def test_arguments_too_deep_to_compare_are_named(toolweave, tmp_path):
    call = '{"name": "f", "arguments": {"a": ' + "[" * 700 + "]" * 700 + "}}"
    (tmp_path / "q").write_text('{"id": "q", "prompt": "?", "calls": [' + call + "]}")
    done = toolweave("eval", "q", "--predictions", "q", "--json")
    # Later Pythons go deep enough to compare them.
    assert "q, line 1: " in done.stderr or json.loads(done.stdout)["accuracy"] == 1
