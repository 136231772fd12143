import json
import re

DESK = ("--tools", "desk")


def test_a_script_prints_its_output_and_its_value(toolweave, folder):
    code = "\ufeffprint(add(1, 2), '\\x1b[2J', sep='\\t')\r\n{'n': add(b=4)}\r\n"
    (folder / "Sum.PY").write_text(code, encoding="utf-8", newline="")
    done = toolweave("run", "Sum.PY", *DESK)
    assert (done.exit_code, done.stdout) == (0, '3\t\\x1b[2J\n{\n  "n": 4\n}\n')


def test_an_error_names_the_line_and_the_writes(toolweave, folder):
    (folder / "s.py").write_text("print(send('a'))\n1 / 0")
    done = toolweave("run", "s.py", *DESK, "--yes")
    assert (done.exit_code, done.stdout) == (1, "A\n")
    assert "Error on line 2: ZeroDivisionError" in done.stderr
    assert "line 1: send('a')" in done.stderr


def test_a_script_pauses_and_is_resumed_or_repeated_without_a_second_write(toolweave, folder):
    (folder / "s.py").write_text("for word in 'ab': print(send(word))")
    stored = (*DESK, "--journal", "j.db")
    paused = toolweave("run", "s.py", *stored, "--key", "k")
    assert paused.exit_code == 3
    id = re.search(r"--resume (\w+)", paused.stderr)[1]
    assert toolweave("run", "--resume", id, *stored, "--yes").stdout == "A\nB\n"
    assert toolweave("run", "s.py", *stored, "--key", "k").stdout == "A\nB\n"
    assert (folder / "sent.txt").read_text() == "a\nb\n"


def test_a_saved_turn_may_hold_a_script(toolweave, folder):
    turn = [{"name": "run_script", "arguments": {"code": "send(str(add(1, 2)))"}}]
    stored = (*DESK, "--journal", "j.db")
    id = re.search(r"--resume (\w+)", toolweave("run", "-", *stored, turn=turn).stderr)[1]
    (message,) = json.loads(toolweave("run", "--resume", id, *stored, "--yes").stdout)
    assert json.loads(message["content"])["data"] == {"value": "3"}


def test_the_demos_script_runs(toolweave, folder):
    (folder / "rain.py").write_text(toolweave("demo", "--script").stdout)
    done = toolweave("run", "rain.py", "--tools", "toolweave_harness.shop:tools")
    assert done.stdout.startswith("Rain in ['Paris']")
