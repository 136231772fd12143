"""examples/coding_agent.py as a program, on a real git repository."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"
PROMPT = "Run it? [y]es, [a]lways, [N]o: "


@pytest.fixture
def start(program):
    """Starts Python with the example imported as `agent`, and its repository made."""
    program("git")

    def start(code):
        command = [sys.executable, "-c", f"import coding_agent as agent; agent.reset()\n{code}"]
        pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
        return subprocess.Popen(command, cwd=EXAMPLES, text=True, **pipes)

    return start


def converse(start, answers):
    process = start("agent.main('Fix it.', agent.scratch); print(agent.state()['commits'])")
    output, _ = process.communicate(answers)
    assert process.returncode == 0
    return output


def test_it_commits_only_behind_passing_tests_and_remembers_always(start):
    output = converse(start, "a\ny\n")
    assert "1 edit_file: ok\n2 run_tests: tool_error\n3 shell: skipped\n" in output
    assert "  run_tests: 'FAILED (failures=1)'" in output
    assert output.count(PROMPT) == 2  # the first edit and the one commit, and no `git log`
    assert output.endswith("['Fix the total', 'Add prices']\n")


def test_with_no_answer_nothing_is_written(start):
    output = converse(start, "")
    assert "edit_file: ok" not in output
    assert output.endswith("['Add prices']\n")


def test_ctrl_c_cancels_the_turn_and_ends_its_program(start):
    process = start("""
agent.scratch.allowed.add("shell echo $$; sleep 600")
call = {"name": "shell", "arguments": {"command": "echo $$; sleep 600"}}
calls = [{"id": id, "function": call} for id in "ab"]
agent.ask_model = lambda *_: {"role": "assistant", "tool_calls": calls}
try:
    agent.main("Wait.", agent.scratch)
except KeyboardInterrupt:
    print("interrupted")
""")
    shell = int(process.stdout.readline().split("'")[1])
    process.send_signal(signal.SIGINT)
    output, _ = process.communicate()
    assert output == "1 shell: outcome_unknown\n2 shell: cancelled\ninterrupted\n"
    with pytest.raises(ProcessLookupError):
        os.kill(shell, 0)


def test_what_could_write_or_leave_the_project_does_not_pass_for_a_read(start):
    process = start("""
from toolweave import Call
commands = ["git status --short", "git diff --output=x", "git log; touch x", "git", ""]
calls = [Call("", "shell", {"command": command}) for command in commands]
calls += [Call("", "read_file", {"path": path}) for path in ("../x", ".git/config", "prices.py")]
for call in calls:
    (result,) = agent.orchestrator.run_sync([call], deps=agent.scratch)
    print(result.error.code if result.error else "ok")
""")
    codes = process.communicate()[0].split()
    assert codes == ["ok", *["needs_approval"] * 4, "tool_error", "tool_error", "ok"]
