"""The `run_script` tool of each framework."""

import pytest

from support.frameworks import FRAMEWORKS, Graph, Pydantic
from toolweave import Orchestrator, tool
from toolweave_adapters import langgraph, openai_agents, pydantic_ai

pytestmark = [pytest.mark.anyio, pytest.mark.timeout(30)]


@pytest.fixture(params=["node", "agent-sync", "pydantic-ai", "openai-agents"])
def framework(request):
    return FRAMEWORKS[request.param]


def script_tool(framework, orchestrator, **options):
    module = langgraph if issubclass(framework, Graph) else openai_agents
    return (pydantic_ai if framework is Pydantic else module).script_tool(orchestrator, **options)


@pytest.fixture
def notes():
    return []


@pytest.fixture
def note(notes):
    def note(text: str) -> int:
        notes.append(text)
        return len(notes)

    return note


async def test_a_script_keeps_its_place_among_direct_calls(framework, note, notes):
    # One slot, which the script's own calls must be able to borrow.
    shared = Orchestrator([tool(note, writes="notes", confirm=False)], concurrency=1)
    app = framework([note], made=[script_tool(framework, shared)], orchestrator=shared)
    code = "for word in ['b', '{{call:1}}']:\n    print(note(word))"
    calls = [("note", {"text": "a"}), ("run_script", {"code": code}), ("note", {"text": "z"})]
    texts = (await app.run(calls)).texts
    assert notes == ["a", "b", "{{call:1}}", "z"]
    assert "2\\n3" in texts[2]


async def test_a_failed_script_says_what_took_effect_and_skips_later_writes(framework, note, notes):
    scripted = Orchestrator([tool(note, writes="notes", confirm=False)])
    app = framework([note], made=[script_tool(framework, scripted)])
    calls = [("run_script", {"code": "note('a')\n1 / 0"}), ("note", {"text": "z"})]
    texts = (await app.run(calls)).texts
    assert notes == ["a"]
    assert "ZeroDivisionError" in texts[1] and "note" in texts[1] and "skipped" in texts[2]


async def test_a_scripts_calls_have_the_runs_caller(framework, note, notes):
    asked = []

    def approve(request):
        asked.append((request.caller, request.arguments["text"]))
        return request.arguments["text"] == "yes"

    made = script_tool(framework, Orchestrator([note], approve=approve), caller=lambda d: d["user"])
    app = framework([], made=[made], deps={"user": "ann"})
    await app.run([("run_script", {"code": "note('yes')\nnote('no')"})])
    assert (asked, notes) == ([("ann", "yes"), ("ann", "no")], ["yes"])


def test_tools_that_nobody_could_approve_are_refused(framework, note):
    with pytest.raises(ValueError, match="need approval: note"):
        script_tool(framework, Orchestrator([note]))
