"""`check` as a whole, from Python and from the command line."""

import json
import sqlite3
import subprocess
import sys
from pathlib import Path

import anyio
import pytest
from typer.testing import CliRunner

from toolweave import Call, Orchestrator, tool
from toolweave_harness.check import check, check_sync
from toolweave_harness.cli.main import app
from toolweave_harness.files import InputError


def save(name: str) -> str:
    Path(name).write_text("saved")
    return name


def load(name: str) -> str:
    return Path(name).read_text()


SAVE, SAVING = tool(save, writes="file:{name}"), ("save", {"name": "a"})


def test_writes_do_not_run_unless_the_data_is_said_to_be_scratch():
    with pytest.raises(InputError, match="would run save without approval"):
        check_sync([SAVE], [[Call("a", *SAVING)]])
    assert not Path("a").exists()


def test_the_orchestrator_and_the_process_are_left_as_they_were(checked):
    async def log(request, call_next):
        Path("calls.log").write_text(request.name)
        return await call_next()

    connect = sqlite3.connect
    orchestrator = Orchestrator([SAVE, tool(load, reads="file:{name}")], middleware=[log])
    assert checked(orchestrator, SAVING, ("load", {"name": "a"})).ok
    assert Path("calls.log").read_text() == "load"
    assert sqlite3.connect is connect
    assert anyio.run(orchestrator.journal.audit) == []
    assert orchestrator.run_sync([Call("a", *SAVING)])[0].error.code == "needs_approval"


def test_a_reference_keeps_two_calls_apart(found):
    tools = [SAVE, tool(load, reads=[])]
    assert found(tools, SAVING, ("load", {"name": "{{call:1}}"})) == []
    assert found(tools, ("load", {"name": "{{call:c2}}"}), SAVING) == []
    assert found(tools, SAVING, ("load", {"name": "a"})) == [("overlap", 1, 2, "file:a")]


def test_the_items_of_one_call_are_told_apart(checked):
    names = tool(lambda: ["a", "b", "./a"], name="names", reads=[])
    tools = [names, tool(save, writes="note:{name}")]
    (finding,) = checked(tools, "names", ("save", {"name": "{{call:1[each]}}"})).findings
    assert "item 0 (save) wrote file:a, and call 2, item 2 (save) wrote" in finding.problem


def test_failed_calls_and_idle_tools_are_listed(checked):
    unseen = checked([SAVE, tool(load, reads="file:{name}")], ("load", {"name": "absent"})).unseen
    assert unseen[0].startswith("In turn 1, call 1 (load) ended as tool_error")
    assert "No turn ran save." in unseen


def test_an_outdated_sample_is_refused_before_anything_runs(checked):
    with pytest.raises(InputError, match=r"call 2 \(save\) cannot run: invalid_arguments"):
        checked([SAVE], SAVING, ("save", {"title": "a"}))
    assert not Path("a").exists()


def test_a_check_that_ran_nothing_does_not_pass(checked):
    with pytest.raises(InputError, match=r"no tool ran.*permission_denied"):
        checked([tool(SAVE, scopes="admin")], SAVING)
    with pytest.raises(TypeError, match="each a list of Call"):
        check_sync([SAVE], [Call("a", *SAVING)])


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_it_runs_on_the_callers_loop(backend):
    report = anyio.run(check, [tool(save, reads=[])], [[Call("a", *SAVING)]], backend=backend)
    assert [one.kind for one in report.findings] == ["read-wrote"]


NOTES = """
from pathlib import Path
from toolweave import tool

def save(name: str) -> None:
    "Save a note."
    print("noise")
    Path(name).write_text("saved")

def load(name: str) -> str:
    "Load a note."
    return Path(name).read_text()

def broken():
    raise OSError("no disk")

right = [tool(save, writes="file:{name}"), tool(load, reads="file:{name}")]
wrong = [tool(save, reads="file:{name}"), load]
DECLARE = {"save": {"reads": "file:{name}"}, "load": {"reads": "file:{name}"}}
"""
AGENTS = {
    "langgraph": """
from toolweave_adapters.langgraph import ToolNode
agent = ToolNode([save, load], declare=DECLARE)
""",
    "langchain": """
from langchain.agents import create_agent
from langchain_core.language_models import GenericFakeChatModel
from toolweave_adapters.langchain import ToolweaveMiddleware
model = GenericFakeChatModel(messages=iter([]))
agent = create_agent(model, [save, load], middleware=[ToolweaveMiddleware(declare=DECLARE)])
""",
    "pydantic-ai": """
from pydantic_ai import Agent
from toolweave_adapters.pydantic_ai import Toolweave
agent = Agent("test", tools=[save, load], capabilities=[Toolweave(declare=DECLARE)])
""",
    "openai-agents": """
from agents import Agent, function_tool
from toolweave_adapters.openai_agents import weave
agent = weave(Agent("notes", tools=[function_tool(save), function_tool(load)]), declare=DECLARE)
""",
}


def command(*words, name="a", more=""):
    Path("notes.py").write_text(NOTES + more)
    turn = [{"name": tool, "arguments": {"name": name}} for tool in ("save", "load")]
    return CliRunner().invoke(app, ["check", "-", *words], input=json.dumps(turn))


def test_the_command_prints_findings_and_declarations():
    done = command("--tools", "notes:wrong", "--allow-writes", name="a\x1b[2J")
    assert done.exit_code == 1
    assert done.stdout.splitlines()[:2] == [
        "save [read-wrote]",
        r"  In turn 1, call 1 (save) counts as a read, and wrote file:a\x1b[2J.",
    ]
    assert "  @tool(reads='file:{name}')\n" in done.stdout
    assert command("--tools", "notes:right", "--allow-writes").exit_code == 0


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([], "give --reset or --allow-writes"),
        (["--reset", "notes:right"], "--reset takes a function"),
        (["--reset", "notes:broken"], "reset raised OSError: no disk"),
        (
            ["--allow-writes", "--state", "notes:Path.__base__.__base__"],
            "something that JSON can hold",
        ),
    ],
)
def test_bad_input(words, cause):
    done = command("--tools", "notes:right", *words)
    assert done.exit_code == 2 and cause in done.stderr


@pytest.mark.parametrize("framework", AGENTS)
def test_it_checks_a_frameworks_agent(framework):
    done = command("--tools", "notes:agent", "--json", more=AGENTS[framework])
    findings = [(one["kind"], one["tools"]) for one in json.loads(done.stdout)["findings"]]
    assert findings == [("read-wrote", ["save"]), ("overlap", ["save", "load"])]


def test_help_imports_none_of_it():
    code = "import sys, toolweave_harness.cli.commands.check; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {"toolweave", "toolweave_harness.check", "sqlglot", "networkx"}.isdisjoint(modules)
