"""Published plans run on local stand-ins, and each call gets the arguments that its plan means."""

import json
import re

import pytest

from toolweave import Call, Orchestrator
from toolweave_harness.files import InputError
from toolweave_harness.importers import read_plans, stand_ins

pytestmark = pytest.mark.anyio

# Gold calls that their own schema rejects, as plan:position by fault.
REJECTED_NESTFUL = {
    "geoId: unknown key": "2:2",
    "query: unknown key": "4:2 5:2 6:2 7:2 8:2",
    "sortBy: unknown key": "20:1 21:1 22:1 23:1 24:1 25:1 26:1 27:1 28:1 29:1 30:1",
    "product_id: unknown key": "21:2 23:2 26:2 27:3 29:2 30:2",
    "page: expected string, got integer": "31:1 31:2 32:1 33:1 33:2",
    "date: unknown key": "40:4 41:7 42:4 43:7",
}
REJECTED_BFCL = {
    "x: expected array, got string": "parallel_multiple_21:2",
    "type: unknown key": "parallel_multiple_26:2",
    "elements[0]: expected integer, got string": "parallel_multiple_94:1",
}


async def run(plan, check):
    ran = []
    tools = stand_ins(plan, check=check, on_call=lambda *call: ran.append(call))
    return await Orchestrator(tools).run(plan.calls), ran


def same_calls(ran, expected):
    return sorted(map(json.dumps, ran)) == sorted(map(json.dumps, expected))


async def rejected(plan, calls):
    """Each call is tried with its final arguments, so that one fault cannot hide another."""
    batch = [Call("", name, arguments) for name, arguments in calls]
    results = await Orchestrator(stand_ins(plan)).run(batch)
    faults = [result for result in results if not result.ok]
    assert all(result.error.code == "invalid_arguments" for result in faults)
    return [(plan.id, result.position, result.error.message) for result in faults]


def summary(faults):
    found = {}
    for plan, position, message in faults:
        fault = message.removeprefix("Invalid arguments. ").partition(";")[0]
        found[fault] = f"{found.get(fault, '')} {plan.removeprefix('nestful_')}:{position}".strip()
    return found


def filled(text, values):
    """NESTFUL's own meaning of an argument, worked out without the importer or the core."""

    def value(found):
        part = values[found[1]]
        for key, index in re.findall(r"\.([^.\[]+)|\[(\d+)\]", found[2]):
            part = part[key or int(index)]
        return part

    variable = re.compile(r"\$?(var\d+)([^$]*)\$")
    if not isinstance(text, str):
        return text
    if whole := variable.fullmatch(text):
        return value(whole)
    return variable.sub(lambda found: str(value(found)), text)


async def test_nestful(shared_data):
    file = shared_data / "nestful/executable-data.json"
    plans = read_plans(file, shared_data / "nestful/executable-spec.json")
    assert (len(plans), sum(len(plan.calls) for plan in plans)) == (85, 233)
    faults = []
    for plan, task in zip(plans, json.loads(file.read_text()), strict=True):
        results, ran = await run(plan, check=False)
        values, expected = {}, []
        for step, result in zip(task["output"][:-1], results, strict=True):
            assert result.ok, (plan.id, result.error)
            arguments = {key: filled(text, values) for key, text in step["arguments"].items()}
            expected.append((step["name"], arguments))
            values[step["label"]] = result.value
        assert same_calls(ran, expected), plan.id
        faults += await rejected(plan, expected)
    assert summary(faults) == REJECTED_NESTFUL


def accepted(value, choices):
    def fits(value, choice):
        if isinstance(choice, dict) and isinstance(value, dict):
            return all(accepted(value.get(key, ""), choice.get(key, [])) for key in value | choice)
        if isinstance(choice, list) and isinstance(value, list):
            return len(value) == len(choice) and all(map(fits, value, choice))
        return value == choice

    return any(
        fits(value, choice) for choice in (choices if isinstance(choices, list) else [choices])
    )


async def test_bfcl_parallel(shared_data):
    every, faults = [], []
    for name in ("BFCL_v4_parallel.json", "BFCL_v4_parallel_multiple.json"):
        file = shared_data / "bfcl/possible_answer" / name
        every += (plans := read_plans(file, shared_data / "bfcl" / name))
        for plan, line in zip(plans, file.read_text().splitlines(), strict=True):
            results, ran = await run(plan, check=False)
            assert all(result.ok for result in results), plan.id
            for (name, arguments), gold in zip(ran, json.loads(line)["ground_truth"], strict=True):
                assert accepted(arguments, [gold[name]]), plan.id
            faults += await rejected(plan, ran)
    assert len(every) == 400
    assert summary(faults) == REJECTED_BFCL


LLMCOMPILER = """\
Question: Who is older?
Thought: look both up.
1. search("Ada")
2. search(query="Alan, for $100")

4. math("max(${1}, $2)", context=[$1, "$2"])
5. join()<END_OF_PLAN>
###
1. search("Grace")
"""


@pytest.mark.parametrize("saved", [str, lambda text: "\ufeff" + text.replace("\n", "\r\n")])
async def test_llmcompiler_steps(tmp_path, saved):
    (file := tmp_path / "plans.txt").write_bytes(saved(LLMCOMPILER).encode())
    first, second = read_plans(file)
    results, ran = await run(first, check=True)
    ada, alan, _ = (result.value for result in results)

    assert (first.question, len(second.calls)) == ("Who is older?", 1) and ada != alan
    assert ran == [
        ("search", {"arg1": "Ada"}),
        ("search", {"query": "Alan, for $100"}),
        ("math", {"arg1": f"max({ada}, {alan})", "context": [ada, alan]}),
    ]


async def test_a_label_means_its_latest_call_and_latency_is_simulated(tmp_path):
    steps = [
        {"name": "a.b", "arguments": {"n": 1}, "label": "var1"},
        {"name": "a.b", "arguments": {"n": "$var1.the id$"}, "label": "var1"},
        {"name": "c", "arguments": {"n": "$var1.rows[1].id$", "price": "$100-$200"}},
    ]
    (file := tmp_path / "plans.jsonl").write_text(json.dumps({"output": steps}))
    (plan,) = read_plans(file)
    assert plan.calls[2].arguments == {"n": "{{call:2.rows[1].id}}", "price": "$100-$200"}
    results = await Orchestrator(stand_ins(plan, latency=0.02)).run(plan.calls)
    assert results[2].ok and results[2].ended > 0.05


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "holds no plan"),
        ("[]", "holds no plans"),
        ('[\n{"output": []},\n{"output": [}\n]', "line 3: not valid JSON"),
        ('{"output": []}\n\n{\n"output": [}', "line 4: not valid JSON"),
        ('[\n{"output": []},\n{"input": "x"}]', "line 3: `output` is missing"),
        ('{"output": [{"name": "f", "arguments": {"x": "$var2$"}}]}', "line 1: call 1: no earlier"),
        ('{"id": "x", "ground_truth": [["cd()"]]}', "line 1: this is a conversation"),
        ('1. f("x")\n2. g("$3")\n3. h()', r"line 2: \$3 is not the value of an earlier step"),
        ('1. f("x")\n1. f("y")', "line 2: there is already a step 1"),
        ("1. f(open('x'))", "line 1: .* not a call with literal arguments"),
        ("1. f(1)\ng(2)", "line 2: this step has no number"),
        ("1. f(1, arg1=2)", "line 1: f is given too many arguments, or one of them twice"),
    ],
)
def test_malformed_input_names_its_file_line_and_cause(tmp_path, text, message):
    (file := tmp_path / "plans").write_text(text)
    with pytest.raises(InputError, match=message) as caught:
        read_plans(file)
    assert str(caught.value).startswith(str(file))
