import asyncio
import json
import logging
import weakref

import anyio
import pytest
import structlog
from hypothesis import given, settings
from hypothesis import strategies as st
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.sdk.trace.sampling import ALWAYS_OFF, Decision, StaticSampler
from opentelemetry.trace import StatusCode
from pydantic import SecretStr

from support.virtual_time import virtual
from toolweave import Call, Context, Limit, Orchestrator, ToolError, tool


@tool(reads="doc:{key}")
async def read(key: str, seconds: float = 1, note: object = None) -> list[str]:
    """Read a document."""
    await anyio.sleep(seconds)
    return ["a", "b"]


@tool(writes="doc:{key}", confirm=False)
async def write(key: str, seconds: float = 1, note: object = None, fail: bool = False) -> str:
    await anyio.sleep(seconds)
    if fail:
        raise ToolError(f"cannot write {key}")
    return key


@tool(writes="money:")
async def refund() -> None:
    await anyio.sleep(1)


class Traced:
    def __init__(self, *tools, sampler=None, **options):
        self.exporter = InMemorySpanExporter()
        self.provider = TracerProvider(sampler, shutdown_on_exit=False)
        self.provider.add_span_processor(SimpleSpanProcessor(self.exporter))
        self.tracer = self.provider.get_tracer("host")
        tools = tools or (read, write)
        self.orchestrator = Orchestrator(tools, tracer_provider=self.provider, **options)

    async def run(self, *calls, **options):
        return await self.orchestrator.run(batch_of(calls), **options)

    @property
    def spans(self):
        return self.exporter.get_finished_spans()

    def named(self, name):
        return [span for span in self.spans if span.name == name]

    @property
    def batch(self):
        return self.named("execute_batch")[-1]

    @property
    def calls(self):
        """By position, or by position and item."""
        found = {}
        for span in self.spans:
            if "gen_ai.tool.name" in span.attributes:
                position, item = map(span.attributes.get, ("toolweave.position", "toolweave.item"))
                found[position if item is None else (position, item)] = span
        return found

    @property
    def edges(self):
        place = {span.context.span_id: where for where, span in self.calls.items()}
        return {
            (place[link.context.span_id], where, link.attributes["toolweave.edge"])
            for where, span in self.calls.items()
            for link in span.links
        }

    @property
    def everything(self):
        return "".join(span.to_json() for span in self.spans)


def batch_of(calls):
    return [Call(f"c{n}", name, arguments) for n, (name, arguments) in enumerate(calls, 1)]


def waits(span):
    prefix = "toolweave.wait."
    items = span.attributes.items()
    return {key.removeprefix(prefix): value for key, value in items if key.startswith(prefix)}


@virtual
async def test_a_batch_nests_under_the_hosts_span_with_the_genai_attributes():
    traced = Traced()
    with traced.tracer.start_as_current_span("request") as request:
        results = await traced.run(("read", {"key": "a"}))
        assert trace.get_current_span() is request
    assert [span.name for span in traced.spans] == ["execute_tool read", "execute_batch", "request"]
    assert traced.batch.parent == request.get_span_context()
    assert traced.calls[1].parent == traced.batch.context
    assert results.trace_id == f"{traced.batch.context.trace_id:032x}"
    assert {k: v for k, v in traced.calls[1].attributes.items() if k.startswith("gen_ai")} == {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": "read",
        "gen_ai.tool.type": "function",
        "gen_ai.tool.call.id": "c1",
        "gen_ai.tool.description": "Read a document.",
    }


@virtual
async def test_each_wait_is_put_down_to_its_cause_and_the_critical_path_is_named():
    async def approve(request):
        await anyio.sleep(7)
        return True

    limited = tool(read, name="limited", limit=Limit(rate=1, per=20))
    traced = Traced(read, write, limited, refund, approve=approve)
    await traced.run(
        ("limited", {"key": "x"}),
        ("limited", {"key": "y"}),
        ("write", {"key": "a", "seconds": 2, "note": "{{call:1}} {{call:2}}"}),
        ("read", {"key": "a", "seconds": 3}),
        ("refund", {}),
    )
    none = {"data": 0, "claims": 0, "rate": 0, "approval": 0}
    assert [waits(traced.calls[position]) for position in range(1, 6)] == [
        none,
        none | {"rate": 20},
        none | {"data": 21},
        none | {"claims": 23},
        none | {"claims": 23, "approval": 7},
    ]
    assert traced.batch.attributes["toolweave.critical_path"] == "2 limited > 3 write > 5 refund"
    assert traced.batch.attributes["toolweave.batch.bottleneck"] == (
        "limited waited 20.00 s for rate; refund waited 7.00 s for approval; write ran 2.00 s"
    )
    linked = [link.context.span_id for link in traced.batch.links]
    assert linked == [traced.calls[n].context.span_id for n in (2, 3, 5)]
    assert traced.calls[4].attributes["toolweave.after"] == "3 write"


STEP = st.tuples(
    st.sampled_from(["read", "write", "write", "nonsense"]),
    st.sampled_from("abc"),
    st.integers(0, 3),
    st.none() | st.integers(0, 7),
    st.sampled_from([{}, {}, {}, {"fail": True}, {"invalid": 1}]),
)


@settings(max_examples=150)
@given(st.lists(STEP, min_size=1, max_size=8), st.none() | st.just(1.5))
def test_links_are_the_plans_edges_whatever_fails_is_skipped_or_is_cancelled(steps, timeout):
    calls = []
    for index, (name, key, seconds, source, extra) in enumerate(steps):
        note = None if source is None else f"{{{{call:c{source % len(steps) + 1}}}}}"
        calls.append((name, {"key": key, "seconds": seconds + index / 16, "note": note, **extra}))
    traced = Traced()
    graph = traced.orchestrator.plan(batch_of(calls)).graph
    results = virtual(traced.run)(*calls, timeout=timeout)
    assert traced.edges == set(graph.edges(data="kind"))
    assert len([span for span in traced.spans if span.name.startswith("execute_tool")]) == len(
        calls
    )
    for result in results:
        span = traced.calls[result.position]
        assert span.attributes.get("error.type") == (result.error and result.error.code)
        assert (span.status.status_code is StatusCode.ERROR) != result.ok
        assert traced.batch.start_time <= span.start_time <= span.end_time <= traced.batch.end_time


@virtual
async def test_the_items_of_an_each_call_nest_under_it_and_carry_its_resource_edges():
    traced = Traced()
    await traced.run(
        ("read", {"key": "list"}),
        ("write", {"key": "a", "seconds": 5}),
        ("write", {"key": "{{call:1[each]}}"}),
        ("read", {"key": "b"}),
        ("read", {"key": "z", "note": "{{call:3}}"}),
    )
    assert traced.calls[3].name == "execute_each write"
    assert traced.calls[3, 0].parent == traced.calls[3, 1].parent == traced.calls[3].context
    assert traced.edges == {
        (1, 3, "data"),
        (2, (3, 0), "resource"),
        ((3, 1), 4, "resource"),
        (3, 5, "data"),
    }
    assert traced.batch.attributes["toolweave.critical_path"] == "2 write > 3[0] write > 5 read"


@virtual
async def test_links_and_the_path_are_bounded():
    traced = Traced(read, write, tool(read, name="survey", reads=None, read_only=True))
    await traced.run(*[("write", {"key": str(n)}) for n in range(200)], ("survey", {"key": ""}))
    assert len(traced.calls[201].links) == 128
    await traced.run(*[("write", {"key": "a"})] * 300)
    assert "50 write > (200 more) > 251 write" in traced.batch.attributes["toolweave.critical_path"]


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_spans_and_batches_started_inside_a_tool_nest_under_it(backend):
    def in_thread() -> None:
        traced.tracer.start_span("from a thread").end()

    async def in_task() -> None:
        await anyio.lowlevel.checkpoint()
        traced.tracer.start_span("from a task").end()
        await traced.run(("read", {"key": "a", "seconds": 0}))

    traced = Traced(read, tool(in_thread, reads=[]), tool(in_task, reads=[]))
    anyio.run(traced.run, ("in_thread", {}), ("in_task", {}), backend=backend)
    [thread], [task] = traced.named("execute_tool in_thread"), traced.named("execute_tool in_task")
    assert traced.named("from a thread")[0].parent == thread.context
    assert traced.named("from a task")[0].parent == task.context
    assert traced.named("execute_batch")[0].parent == task.context


@virtual
async def test_batches_that_wake_each_other_keep_their_own_traces():
    traced = Traced()
    async with anyio.create_task_group() as group:
        for _ in range(3):
            group.start_soon(traced.run, ("write", {"key": "a"}))
    batches = {span.context[:2] for span in traced.named("execute_batch")}
    assert {span.parent[:2] for span in traced.named("execute_tool write")} == batches
    assert len({trace_id for trace_id, _ in batches}) == 3
    assert traced.batch.attributes["toolweave.batch.bottleneck"].startswith(
        "write waited 2.00 s for claims"
    )


@pytest.mark.parametrize(("name", "seconds"), [("read", 4), ("write", 4.5)])
@virtual
async def test_a_slow_model_is_named_as_the_turn(name, seconds):
    async def stream():
        await anyio.sleep(4)
        yield Call("a", name, {"key": "a"})
        await anyio.sleep(0.5)

    traced = Traced()
    await traced.orchestrator.run(stream())
    expected = f"{name} waited {seconds:.2f} s for turn; {name} ran 1.00 s"
    assert traced.batch.attributes["toolweave.batch.bottleneck"] == expected


@pytest.mark.anyio
async def test_idle_stretches_of_the_critical_path_get_spans():
    @tool(reads=[], limit=Limit(rate=2, per=0.5))
    async def flaky(context: Context, fail: bool = False) -> None:
        if fail and context.attempt == 1:
            raise ToolError("busy", retryable=True)

    traced = Traced(flaky)
    await traced.run(("flaky", {"fail": True}))
    [backoff], call = traced.named("wait for backoff: flaky"), traced.calls[1]
    assert backoff.parent == call.context
    assert call.attributes["toolweave.attempts"] == 2
    assert [(e.name, e.attributes["toolweave.attempt"]) for e in call.events] == [("retry", 1)]
    await traced.run(("flaky", {}), ("flaky", {}))
    [wait] = traced.named("wait for rate: flaky")
    assert wait.parent == traced.batch.context
    assert traced.batch.start_time <= wait.start_time < wait.end_time == traced.calls[2].start_time


@virtual
async def test_a_pause_is_no_error_and_a_resume_marks_what_it_did_not_run():
    traced = Traced(read, refund)
    paused = await traced.run(("read", {"key": "a"}), ("refund", {}))
    assert traced.calls[2].attributes["toolweave.paused"]
    assert {span.status.status_code for span in traced.spans} == {StatusCode.UNSET}
    assert traced.batch.attributes["toolweave.batch.pending"] == 1
    await traced.orchestrator.resume(paused.id, {2: True})
    assert [n for n, s in traced.calls.items() if "toolweave.replayed" in s.attributes] == [1]
    assert traced.batch.attributes["toolweave.batch.id"] == paused.id


@virtual
async def test_a_shared_value_is_marked():
    traced = Traced(tool(read, cache=60))
    await traced.run(("read", {"key": "a"}), ("read", {"key": "a"}))
    assert [n for n, s in traced.calls.items() if "toolweave.cached" in s.attributes] == [2]


@pytest.mark.anyio
async def test_a_cancelled_batch_still_ends_its_spans():
    traced = Traced()
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(traced.run(*[("write", {"key": "a", "seconds": 60})] * 2), 0.05)
    assert traced.batch.attributes["error.type"] == "cancelled"
    codes = [traced.calls[n].attributes["error.type"] for n in (1, 2)]
    assert codes == ["outcome_unknown", "cancelled"]


CONTENT = [
    ("write", {"key": "zebra"}),
    ("write", {"key": "zebra", "fail": True}),
    ("made up zebra", {}),
]


@virtual
async def test_content_is_left_out_by_default():
    traced = Traced()
    await traced.run(*CONTENT)
    assert "zebra" not in traced.everything
    assert traced.calls[3].name == "execute_tool unknown"


@virtual
async def test_content_is_recorded_on_request_and_clipped():
    traced = Traced(record_content=True)
    await traced.run(*CONTENT, ("read", {"key": "k", "note": "x" * 100_000}))
    first, second, _, long = (traced.calls[n] for n in range(1, 5))
    assert json.loads(first.attributes["gen_ai.tool.call.arguments"])["key"] == "zebra"
    assert first.attributes["gen_ai.tool.call.result"] == '"zebra"'
    assert "gen_ai.tool.call.result" not in second.attributes
    assert second.status.description == "cannot write zebra"
    assert second.links[0].attributes["toolweave.reason"] == "both write doc:zebra"
    assert len(long.attributes["gen_ai.tool.call.arguments"]) < 17_000


@virtual
async def test_secrets_stay_out_of_recorded_content():
    @tool(writes="session:{password}", confirm=False)
    async def log_in(password: SecretStr, count: int = 0) -> None:
        raise ValueError(f"wrong: {password.get_secret_value()}")

    @tool(reads=[], sensitive=True)
    async def vault(fail: bool = False) -> dict:
        if fail:
            raise ValueError("found walrus")
        return {"walrus": "walrus", "many": ["walrus"]}

    async def shout(text: str) -> None:
        raise ValueError(text.upper())

    traced = Traced(read, write, log_in, vault, tool(shout, reads=[]), record_content=True)

    async def stream():
        for call in batch_of(
            [
                ("read", {"key": "k", "seconds": 0, "note": "walrus/1"}),  # not yet known as secret
                ("log_in", {"password": "walrus/1"}),
                ("log_in", {"password": "walrus/1"}),
                ("log_in", {"passwrd": "walrus/2", "count": "walrus/3"}),
                ("log_in", '{"password": "walrus/4'),
                ("vault", {}),
                ("vault", {"fail": True}),
                ("shout", {"text": "{{call:6.walrus}}"}),
                ("shout", {"text": "{{call:6.many[each]}}"}),
                ("shout", {"text": "{{call:6.missing}}"}),
                ("write", {"key": "{{call:6.walrus}}"}),
                ("write", {"key": "{{call:6.walrus}}"}),
            ]
        ):
            yield call
            await anyio.sleep(1)

    await traced.orchestrator.run(stream())
    assert len(traced.calls) == 13
    # A call that did not run is recorded as written, and a reference holds no value.
    assert "walrus" not in traced.everything.lower().replace("{{call:6.walrus}}", "")


@virtual
async def test_an_unsampled_batch_makes_no_call_spans():
    @tool(reads=[])
    async def current() -> bool:
        return trace.get_current_span().is_recording()

    traced = Traced(current, sampler=ALWAYS_OFF)
    assert (await traced.run(("current", {})))[0].value is False
    assert traced.spans == ()


@pytest.mark.parametrize("prefix", ["execute_batch", "execute_tool"])
@virtual
async def test_a_broken_sampler_fails_no_call(prefix, caplog):
    class Broken(StaticSampler):
        def should_sample(self, context, trace_id, name, *rest):
            if name.startswith(prefix):
                raise RuntimeError("broken")
            return super().should_sample(context, trace_id, name, *rest)

    traced = Traced(sampler=Broken(Decision.RECORD_AND_SAMPLE))
    results = await traced.run(("read", {"key": "a"}), ("write", {"key": "a"}))
    assert all(result.ok for result in results)
    assert "tracing_failed" in caplog.text


@virtual
async def test_log_events_carry_the_ids_of_the_span(caplog):
    traced = Traced()
    with caplog.at_level(logging.INFO, "toolweave"):
        results = await traced.run(("write", {"key": "a", "fail": True}))
    events = {event["event"]: event for event in map(json.loads, caplog.messages)}
    assert {event["trace_id"] for event in events.values()} == {results.trace_id}
    assert events["call_failed"]["span_id"] == f"{traced.calls[1].context.span_id:016x}"

    capture = structlog.testing.LogCapture()
    structlog.configure(processors=[capture])
    try:
        results = await traced.run(("write", {"key": "a", "fail": True}))
    finally:
        structlog.reset_defaults()
    assert {event["trace_id"] for event in capture.entries} == {results.trace_id}


@virtual
async def test_a_span_is_handed_over_as_its_call_finishes():
    traced = Traced()
    batch = [Call("", "read", {"key": "a", "seconds": seconds}) for seconds in (1, 100)]
    async with traced.orchestrator.start(batch):
        await anyio.sleep(2)
        assert [span.attributes["toolweave.position"] for span in traced.spans] == [1]


@virtual
async def test_a_span_that_was_handed_over_is_let_go_and_can_still_be_linked_to():
    kept = []

    @tool(writes="doc:a", confirm=False)
    async def look() -> int:
        kept.append(weakref.ref(trace.get_current_span()))
        return sum(span() is not None for span in kept)

    traced = Traced(look)
    results = await traced.run(*[("look", {})] * 20)
    assert results[-1].value <= 2
    assert traced.edges == {(n, n + 1, "resource") for n in range(1, 20)}
