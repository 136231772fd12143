import json
import re
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from toolweave_harness.evaluation.questions import read_questions

ECHO = {"name": "text.echo", "parameters": {"type": "object", "properties": {"text": {}}}}


@pytest.fixture
def ask(toolweave, save, model):
    """Asks twelve questions of a model that answers them rightly unless told otherwise."""
    lines = [
        {
            "id": id,
            "prompt": id,
            "tools": [ECHO],
            "calls": [{"name": "text.echo", "arguments": {"text": id}}],
        }
        for id in "abcdefghijkl"
    ]
    save("q.jsonl", lines)
    model.reply = model.rightly = lambda request: model.calling(
        ("text_echo", {"text": said(request)})
    )
    return lambda *more: toolweave("eval", "q.jsonl", *model.options, "--json", *more)


def said(request):
    return request["messages"][-1]["content"]


def saved():
    return Path("q.m.predictions.jsonl")


def test_bfcl_is_asked_in_a_form_that_openai_accepts(toolweave, model, shared_data):
    questions = shared_data / "bfcl/BFCL_v4_parallel_multiple.json"
    answers = questions.parent / "possible_answer" / questions.name
    gold = {each.turns[0][-1]["content"]: each for each in read_questions(questions, answers)}
    model.reply = lambda request: model.calling(
        *((call.name.replace(".", "_"), call.arguments) for call in gold[said(request)].answer)
    )
    done = toolweave("eval", questions, "--answers", answers, *model.options, "--json")
    assert json.loads(done.stdout)["accuracy"] == 1.0
    offered = [tool["function"] for request, _ in model.seen for tool in request["tools"]]
    assert len(offered) == 520
    assert all(re.fullmatch(r"[\w-]{1,64}", each["name"]) for each in offered)
    assert {each["parameters"]["type"] for each in offered} == {"object"}


def test_requests_overlap_up_to_the_concurrency(ask, model):
    together, running, peaks = threading.Barrier(4), set(), []

    def reply(request):
        running.add(said(request))
        peaks.append(len(running))
        together.wait(30)
        running.remove(said(request))
        return model.rightly(request)

    model.reply = reply
    assert json.loads(ask("--concurrency", 4).stdout)["accuracy"] == 1.0
    assert max(peaks) == 4


def test_a_second_run_asks_only_what_failed(ask, model, toolweave):
    faults = {
        "b": (400, {"error": "too long"}),
        "c": (200, {"object": "list"}),
        "d": model.calling(finish_reason="length"),
    }
    model.reply = lambda request: faults.get(said(request)) or model.rightly(request)
    first = ask()
    report = json.loads(first.stdout)
    assert (first.exit_code, report["accuracy"], report["under_call_rate"]) == (1, 0.75, 0)
    assert "too long" in report["unanswered"]["b"]
    faults.clear()
    model.seen.clear()
    assert ask().exit_code == 0
    assert sorted(said(request) for request, _ in model.seen) == ["b", "c", "d"]
    offline = toolweave("eval", "q.jsonl", "--predictions", saved(), "--json")
    assert json.loads(offline.stdout)["accuracy"] == 1.0


def test_a_busy_endpoint_is_asked_again(ask, model):
    busy = [(429, {}), (503, {})]
    model.reply = lambda request: busy.pop() if busy else model.rightly(request)
    assert json.loads(ask("--limit", 1).stdout)["accuracy"] == 1.0
    assert len(model.seen) == 3


@pytest.mark.parametrize(("cut", "asked"), [(1, 0), (20, 1)], ids=["line end", "mid-line"])
def test_a_file_cut_short_is_resumed(ask, model, cut, asked):
    ask("--limit", 5)
    saved().write_bytes(saved().read_bytes()[:-cut])
    assert json.loads(ask().stdout)["accuracy"] == 1.0
    assert len(model.seen) == 12 + asked


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT])
def test_a_stopped_run_keeps_its_answers(ask, model, stop):
    release = threading.Event()
    model.reply = lambda request: (
        (said(request) < "f" or release.wait(60)) and model.rightly(request)
    )
    program = Path(sys.executable).with_name("toolweave")
    with subprocess.Popen(
        [program, "eval", "q.jsonl", *model.options], stderr=subprocess.PIPE
    ) as run:
        while run.poll() is None and not (
            saved().exists() and saved().read_text().count("\n") == 5
        ):
            time.sleep(0.02)
        assert "another run is writing" in ask().stderr
        run.send_signal(stop)
        assert b"Traceback" not in run.stderr.read()
    release.set()
    assert json.loads(ask().stdout)["accuracy"] == 1.0
    assert sorted(said(request) for request, _ in model.seen if said(request) < "f") == list(
        "abcde"
    )


@pytest.mark.parametrize("change", [["--model", "other"], ["--body", '{"temperature": 0}']])
def test_predictions_of_two_set_ups_are_not_mixed(ask, change):
    ask("--limit", 2)
    before = saved().read_bytes()
    done = ask("--predictions", saved(), *change)
    assert (done.exit_code, saved().read_bytes()) == (2, before)
    assert "line 1: this prediction was made with another" in done.stderr


def test_a_key_is_sent_only_when_named_and_is_never_shown(ask, model, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "made-up-for-this-test")
    model.reply = lambda _: (401, {"error": f"No: {model.seen[-1][1]['Authorization']}"[-21:]})
    unnamed = ask("--concurrency", 1)
    assert [headers["Authorization"] for _, headers in model.seen] == [None]
    assert "--api-key-env" in unnamed.output
    named = ask("--concurrency", 1, "--api-key-env", "OPENAI_API_KEY")
    assert model.seen[1][1]["Authorization"] == "Bearer made-up-for-this-test"
    assert (named.exit_code, json.loads(named.stdout)["accuracy"]) == (1, None)
    assert "made-up" not in named.output + saved().read_text()


def test_an_endpoint_that_is_down_is_named(ask, model):
    model.shutdown()
    model.server_close()
    done = ask("--retries", 0)
    assert done.exit_code == 1
    assert f"ConnectError from 127.0.0.1:{model.server_port}" in done.stdout


def test_the_users_own_tools_are_offered_but_never_run(toolweave, model, save, tmp_path):
    (tmp_path / "eval_shop.py").write_text(
        "def refund(order_id: str):\n    open('ran', 'w')\n\ntools = [refund]\n"
    )
    call = {"name": "refund", "arguments": {"order_id": "1"}}
    save("q", [{"id": "a", "prompt": "Refund 1", "calls": [call]}])
    model.reply = lambda _: model.calling(("refund", {"order_id": "1"}))
    done = toolweave("eval", "q", "--tools", "eval_shop:tools", *model.options, "--json")
    assert json.loads(done.stdout)["accuracy"] == 1.0
    assert model.seen[0][0]["tools"][0]["function"]["parameters"]["required"] == ["order_id"]
    assert not (tmp_path / "ran").exists()
