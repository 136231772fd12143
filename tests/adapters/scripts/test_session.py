"""What a script gives, and what it is told when it goes wrong."""

import json
import os
from datetime import date

import anyio
import pytest
from pydantic import BaseModel

from support.script_world import World
from toolweave import Decision, Media, Orchestrator, tool
from toolweave_adapters.scripts import Session
from toolweave_adapters.scripts._pool import Pool


def test_output_value_and_results_in_program_order(run):
    outcome = run("print(get(1), row(key=2))\nput(1, 9)\n{'n': get(1), 'pair': (1, {2})}")
    assert outcome.output == "4 {'n': 6, 'ids': [2, 3]}\n"
    assert outcome.value == {"n": 9, "pair": [1, [2]]}
    assert [(one.position, one.name) for one in outcome.results] == list(
        enumerate(["get", "row", "put", "get"], 1)
    )
    assert json.loads(outcome.as_result("a").json) == {
        "output": outcome.output,
        "value": outcome.value,
    }


def test_variables_carry_over_even_from_a_script_that_failed(run):
    assert run("xs = [get(1)]\ndef f(): return xs + [get(2)]\n1 / 0").line == 3
    assert run("f()").value == [4, 7]


def test_an_error_has_the_line_the_output_and_the_writes(run):
    outcome = run(
        "print('begun')\nput(1, 2)\ndef f(n):\n    return {}[n]\nput(key=3, value=4)\nf(7)"
    )
    assert outcome.as_result("a").error.message == (
        "Error on line 4: KeyError: 7\nOutput so far:\nbegun\n"
        "These writes took effect. Do not repeat them:\n"
        "line 2: put(1, 2)\nline 5: put(key=3, value=4)"
    )


def test_a_failed_call_raises_and_keeps_its_code(run):
    assert run("try: check(5)\nexcept ToolError as e: r = str(e)\nr").value == "5 is not there."
    outcome = run("x = [\n  1,\n  check('é' and 5),\n]")
    assert (outcome.error.code, outcome.line) == ("not_found", 3)
    assert run("get('seven')").error.code == "invalid_arguments"


def test_an_error_that_passes_an_except_is_not_blamed_on_it(run):
    code = "x = 1\ntry:\n    {}\nexcept OSError:\n    pass"
    assert run(code.format("1 / 0")).error.message.startswith("Error in the try on line 2: Zero")
    assert run(code.format("check(5)")).line == 3
    run("def earlier(): check(5)")
    assert run(code.format("earlier()")).error.message.startswith("Error in the try on line 2")


def test_a_write_may_follow_a_failed_write_that_was_caught(run, world):
    assert run("try: put(1, 'x')\nexcept ToolError: put(1, 2)").ok
    assert world.writes == [("put", 1, 2)]


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("gett(1)", "Did you mean 'get'?"),
        ("def f(): return gett(1)", "'gett' is not defined"),
        ("json.dumps(1)", "'json' is not defined"),
        ("final_answer('x')", "'final_answer' is not defined"),
        ("get(1, 2)", "takes 1 positional"),
        ("x = (", "SyntaxError"),
        ("del x", "'del'"),
        ("def f(): yield 1", "yield"),
        ("class Mine(Exception): pass", "subclassing"),
        ("import requests", "No module named 'requests'"),
        ("from json import load_all", "load_all"),
        ("import sys; sys.exit(1)", "no attribute 'exit'"),
        ("import asyncio; asyncio.Semaphore(3)", "'asyncio' has no attribute 'Semaphore'"),
        ("bytearray(1)", "'bytearray' is not defined"),
        ("g = (put(i, i) for i in [1])", "not lazy"),
        ("g = (get(i) for i in [1, 2])\nfor n in g: put(2, n)", "not lazy"),
        ("def __bool__(self): return False", "cannot have __bool__"),
    ],
)
def test_what_cannot_run_is_found_before_any_write(run, world, line, said):
    outcome = run(f"x = put(1, 2)\n{line}")
    assert (outcome.error.code, outcome.line, world.writes) == ("invalid_script", 2, [])
    assert said in f"{outcome.error.message} {outcome.error.suggestion}"


@pytest.mark.parametrize(
    ("code", "advice"),
    [
        ("add = set().add", "lacks that method"),
        ("import datetime\ndatetime.date.min.isocalendar()", "lacks that method"),
        ("import itertools\nlist(itertools.takewhile(get, [1]))", "cannot call a tool here"),
        ("g = (check(i) for i in [1, 5])\nnext(g)", "not lazy"),
    ],
)
def test_a_failure_that_cpython_would_not_have_says_so(run, code, advice):
    assert advice in run(code).error.suggestion
    assert run("{}.title").error.suggestion is None


def test_a_tool_left_out_by_only_is_found_before_any_write(run, world):
    assert run("put(1, 2)\nget(1)", only=["put"]).error.code == "invalid_script"
    assert world.writes == []


@pytest.mark.parametrize(
    ("code", "value"),
    [
        ("", None),
        ("\ufeffx = get(1)\r\n\r\nx\r\n", 4),
        ("    x = get(1)\n    x", 4),
        ("```python\nget(1)\n```\n", 4),
        ("'''a\n  \nb'''", "a\n  \nb"),
        ("from __future__ import annotations\nget(1)", 4),
        ("try: import numpy\nexcept ImportError: numpy = 0\nnumpy", 0),
        ("next(i for i in range(9) if get(i) > 5)", 2),
        ("xs = [1, 2, 3]\nxs.sort(key=get, reverse=True)\nxs", [3, 2, 1]),
        ('r = row(1)\nf"{r["n"]:>{1 + 1}} {{}} {"\\n".join(["a", f"{r["n"]!r}"])}"', " 3 {} a\n3"),
        ("[get(id) for id in [id for id, type in [(1, 2)]]]", [4]),
        ("d = {'a': 1, 'B': 2}\n[max(d, key=d.get), *sorted(d, key=str.lower)]", ["B", "a", "B"]),
        ("g = (i for i in [1, 2])\n[next(g), next(zip([3], [4])), *g]", [1, [3, 4], 2]),
        ("[float('inf')]", ["inf"]),
        ("max(1, 2, key=get)", 2),
        ("raise SystemExit", None),
        ("for n in (check(i) for i in range(1, 9)):\n  if n > 9: break\nn", 10),
        ("i = 9\nfor n in (get(i) for i in [1, 2, 3] if i < 3): put(2, n)\n[i, n]", [9, 4]),
        ("for i, n in enumerate(map(get, [1, 2]), start=5): put(2, i)\n[i, n]", [6, 5]),
        ("xs = [1, 2, 3]\nfor i, x in enumerate(xs[:0] or xs): xs[i - 2] += x\nxs", [7, 3, 6]),
        ("g = (get(i) for i in [1, 2])\nn = sum(g)\nput(1, n)\nn", 11),
        ("a, b = map(get, [1, 2])\nany(map(check, [a, 5])) and b", 7),
        ("import re\nre.sub(r'\\d', lambda m: str(get(int(m[0]))), 'a1 é2 3', count=2)", "a4 é7 3"),
        ("import re\ndef up(m): return m[0].upper()\nre.compile('b').sub(up, 'abc')", "aBc"),
        ("[hasattr(row(1), 'keys'), hasattr(get(1), 'keys')]", [True, False]),
        ("{True: 1, None: 2, 1.5: 3}", {"true": 1, "null": 2, "1.5": 3}),
        ("if __name__ == '__main__': x = 1\nx", 1),
    ],
)
def test_code_as_models_write_it(run, code, value):
    outcome = run(code)
    assert (outcome.error, outcome.value) == (None, value)


@pytest.mark.parametrize(
    "code", ["open('/etc/passwd').read()", "import os\nos.environ['PATH']", "import socket"]
)
def test_a_script_has_no_files_environment_or_network(run, code):
    assert not run(code).ok


def test_values_cross_in_their_json_form_and_text_is_never_scanned():
    class Trip(BaseModel):
        day: date
        note: str

    @tool(read_only=True)
    def plan(day: date, note: str) -> Trip:
        return Trip(day=day, note=note)

    run = Session(Orchestrator([plan])).run_sync
    outcome = run("import datetime\nplan(datetime.date(2027, 1, 2), '{{call:1}}')")
    assert outcome.value == {"day": "2027-01-02", "note": "{{call:1}}"}
    assert outcome.results[0].value == Trip(day=date(2027, 1, 2), note="{{call:1}}")
    assert "JSON values" in run("plan(len, '')").error.message


def test_names_that_python_cannot_spell():
    schema = {"type": "object", "properties": {"from": {}, "X-Id": {}}, "required": ["X-Id"]}
    tools = [
        tool(lambda name=name, **given: [name, given], name=name, schema=schema, read_only=True)
        for name in ["git.log-all", "open"]
    ]
    outcome = Session(Orchestrator(tools)).run_sync("[git_log_all(1, 2), open_(from_=3, X_Id=4)]")
    assert outcome.value == [
        ["git.log-all", {"X-Id": 1, "from": 2}],
        ["open", {"from": 3, "X-Id": 4}],
    ]


def test_the_value_of_a_call_that_counts_as_failed_is_in_the_error():
    test = tool(lambda: {"log": "2 failed"}, name="test", read_only=True, failed=bool)
    assert "2 failed" in Session(Orchestrator([test])).run_sync("test()").error.message


def test_the_model_is_told_of_arguments_that_the_approver_changed():
    edited = Decision(True, arguments={"key": 1, "value": 5})
    world = World(lambda name, key: 0, approve=lambda request: edited)
    assert Session(world.orchestrator).run_sync("pay(1, 9)").as_result("a").note.startswith("pay: ")
    assert world.writes == [("pay", 1, 5)]


def test_media_reaches_the_model():
    chart = Media(b"png", "image/png")
    session = Session(Orchestrator([tool(lambda: chart, name="draw", read_only=True)]))
    assert session.run_sync("x = draw()").as_result("a").media == (chart,)


def test_a_final_answer_ends_the_script_even_if_caught(world):
    run = Session(world.orchestrator, final_answer=True).run_sync
    outcome = run("try: final_answer(f'It is {get(1)}.')\nexcept: put(1, 2)")
    assert (outcome.answer, outcome.error, world.writes) == ("It is 4.", None, [])


def test_a_session_is_bytes_and_belongs_to_one_caller(world):
    first = Session(world.orchestrator)
    first.run_sync("n = get(1)", caller="ann")
    second = Session.load(world.orchestrator, first.dump())
    for session in (first, second):
        assert session.run_sync("n + 1", caller="ann").value == 5
        for caller in ("bo", None):
            with pytest.raises(PermissionError, match="another caller"):
                session.run_sync("n", caller=caller)
    with pytest.raises(ValueError, match="not what"):
        Session.load(world.orchestrator, b"\xff")


def test_a_child_forked_after_a_script_is_refused_instead_of_hanging(run, monkeypatch):
    assert run("1").ok
    monkeypatch.setattr(Pool, "_first_process", os.getpid() + 1)
    with pytest.raises(RuntimeError, match="forked"):
        run("1")


def test_temporal_refuses_scripts_and_says_why(world):
    client = pytest.importorskip("temporalio.client")
    from toolweave_adapters.temporal import TemporalOrchestrator

    async def run():
        unconnected = await client.Client.connect("127.0.0.1:1", lazy=True)
        await Session(TemporalOrchestrator(world.orchestrator, unconnected)).run("get(1)")

    with pytest.raises(TypeError, match=r"scripts .* in this process"):
        anyio.run(run)
