import logging

import anyio
import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from support.script_world import World
from support.virtual_time import virtual
from toolweave import Orchestrator, tool
from toolweave_adapters.scripts import Session

pytestmark = pytest.mark.usefixtures("on_the_loop")


@tool(read_only=True, untrusted=True)
async def fetch(url: str) -> str:
    await anyio.sleep(1)
    return "a page"


@tool(read_only=True, sensitive=True)
async def salary() -> str:
    return "ninety-thousand"


@tool(writes="notes", confirm=False)
async def note(text: str) -> None: ...


@pytest.fixture
def spans():
    return InMemorySpanExporter()


@pytest.fixture
def provider(spans):
    provider = TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(spans))
    return provider


@virtual
async def test_after_an_untrusted_value_output_is_marked_and_writes_ask():
    session = Session(Orchestrator([fetch, note]))
    assert (await session.run("note('a')\npage = fetch('x')")).ok
    session = Session.load(session.orchestrator, session.dump())
    assert (await session.run("print(page)")).as_result("a").untrusted == ("fetch",)
    assert [one.name for one in (await session.run("note('b')")).pending] == ["note"]


@virtual
async def test_an_untrusted_read_that_is_never_reached_marks_nothing():
    session = Session(Orchestrator([*World().tools, fetch, note]))
    outcome = await session.run("check(5)\nfetch('x')")
    assert (outcome.error.code, outcome.untrusted) == ("not_found", ())
    assert (await session.run("note('a')")).ok


@virtual
async def test_with_both_marks_even_a_read_asks():
    session = Session(Orchestrator([fetch, salary]))
    paused = await session.run("s = salary()\npage = fetch('x')\nfetch(page + s)")
    assert [one.key for one in paused.pending] == [3]
    assert (await session.resume(paused.id, {3: True})).value == "a page"


@virtual
async def test_after_a_sensitive_value_nothing_is_recorded(spans, provider, caplog):
    caplog.set_level(logging.DEBUG)
    orchestrator = Orchestrator([salary, note], tracer_provider=provider, record_content=True)
    session = Session(orchestrator)
    await session.run("note('in the open')\ns = salary()\nnote(s.upper())\nprint(s)")
    await session.run("note(s[::-1])\nraise ValueError(s)")
    records = repr(await orchestrator.journal.audit())
    recorded = "".join([caplog.text, records, *(s.to_json() for s in spans.get_finished_spans())])
    assert "in the open" in recorded
    assert not any(word in recorded.lower() for word in ("ninety", "ytenin"))


@virtual
async def test_a_trace_has_the_script_with_each_call_its_line_and_whether_it_was_early(
    spans, provider
):
    world = World(lambda name, key: 9 if key == 3 else 1, tracer_provider=provider)
    await Session(world.orchestrator).run("get(1)\nput(7, get(2))\ncheck(5)\nget(3)")
    (script,) = (span for span in spans.get_finished_spans() if span.parent is None)
    assert (script.name, script.attributes["error.type"]) == ("run_script", "not_found")
    names = (
        "gen_ai.tool.name",
        "toolweave.script.line",
        "toolweave.early",
        "toolweave.script.unused",
    )
    calls = [span for span in spans.get_finished_spans() if span.parent == script.context]
    assert {tuple(map(span.attributes.get, names)) for span in calls} >= {
        ("get", 1, None, None),
        ("get", 2, True, False),
        ("put", 2, None, None),
        ("check", 3, True, False),
        ("get", 4, True, True),
    }
