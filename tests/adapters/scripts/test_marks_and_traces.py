import logging

import anyio
import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from support.script_world import World
from support.virtual_time import virtual
from toolweave import Orchestrator, Sensitive, tool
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


@tool(writes="vault", confirm=False)
async def store(name: str, secret: Sensitive) -> None: ...


@tool(read_only=True)
async def query(token: Sensitive, text: str) -> None: ...


@tool(writes="todos", confirm=False, confirm_untrusted=False)
async def todo(text: str) -> None: ...


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        ("note(s)", "sensitive value into text"),
        ("note(text=s[::-1])", "sensitive value into text"),
        ("await asyncio.gather(note(f'{s}!'))", "sensitive value into text"),
        ("import functools\nfunctools.partial(store, s)('a')", "sensitive value into name"),
        ("store(s, 'a')", "sensitive value into name"),
        ("store('pay', s)", None),
        ("note('done')", None),
        ("query('a', s)", None),
    ],
)
@pytest.mark.parametrize("in_one_script", [True, False])
@virtual
async def test_a_write_that_may_take_a_sensitive_value_asks(code, reason, in_one_script):
    session = Session(Orchestrator([salary, note, store, query]))
    if not in_one_script:
        await session.run("s = salary()")
        session = Session.load(session.orchestrator, session.dump())
    outcome = await session.run("s = salary()\n" * in_one_script + code)
    assert [reason in one.reason for one in outcome.pending] == [True] * bool(reason)
    if reason:
        outcome = await session.resume(outcome.id, {outcome.pending[0].key: True})
    assert outcome.ok


@pytest.mark.parametrize(
    ("code", "asks"), [("todo(page)", True), ("query('a', page)", True), ("todo('read')", False)]
)
@virtual
async def test_a_call_that_may_take_an_untrusted_value_asks_as_by_reference(code, asks):
    outcome = await Session(Orchestrator([fetch, todo, query])).run(f"page = fetch('x')\n{code}")
    assert [one.untrusted for one in outcome.pending] == [("fetch",)] * asks


@virtual
async def test_the_request_masks_a_secret_that_an_earlier_script_read():
    session = Session(Orchestrator([salary, note]))
    await session.run("s = salary()")
    session = Session.load(session.orchestrator, session.dump())
    (request,) = (await session.run("note('Ann earns ' + s)")).pending
    assert "Ann earns" in repr(request)
    assert "ninety" not in repr(request)


@virtual
async def test_a_read_asks_once_the_conversation_is_untrusted_and_the_session_has_a_secret():
    session = Session(Orchestrator([salary, query]))
    await session.run("s = salary()")
    assert (await session.run("query('a', s)", untrusted=True)).pending


@virtual
async def test_after_a_sensitive_value_nothing_is_recorded(spans, provider, caplog):
    caplog.set_level(logging.DEBUG)
    orchestrator = Orchestrator(
        [salary, note], tracer_provider=provider, record_content=True, approve=lambda request: True
    )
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
