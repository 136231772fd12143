"""Approval, audit and traces, when the workflow and the calls are apart."""

import asyncio
import json

import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from temporalio.worker import Replayer

from support.serial_cases import outcomes
from toolweave import (
    Call,
    Caller,
    Decision,
    Orchestrator,
    Sensitive,
    SQLiteJournal,
    ToolError,
    tool,
)
from toolweave_adapters.temporal import BatchWorkflow, TemporalOrchestrator

pytestmark = pytest.mark.anyio


class Shop:
    def __init__(self):
        self.log = []
        self.tools = [self.orders, self.refund, self.mail]

    @tool(reads="orders")
    def orders(self):
        self.log.append("orders")
        return [1, 2, 3]

    @tool(writes="order:{id}")
    def refund(self, id: int, note: str = "sorry"):
        self.log.append(f"refund {id}")

    @tool(writes="mail", confirm=False)
    def mail(self):
        self.log.append("mail")


CALLS = [Call("o", "orders"), Call("r", "refund", {"id": "{{call:1[0]}}"}), Call("m", "mail")]


async def test_only_its_caller_resumes_a_batch_and_the_first_answer_stands(serve):
    shop = Shop()
    async with serve(shop.tools) as durable:
        paused = await durable.run(CALLS, caller="ann")
        assert outcomes(paused) == [[1, 2, 3], "needs_approval", "skipped"]
        (request,) = paused.pending
        assert (request.position, request.arguments) == (2, {"id": 1, "note": "sorry"})
        with pytest.raises(PermissionError):
            await durable.resume(paused.id, {2: True}, caller="bob")
        with pytest.raises(ValueError, match="call 3 of this batch did not ask"):
            await durable.resume(paused.id, {2: True, 3: True}, caller="ann")
        with pytest.raises(TypeError, match="True, False or a Decision"):
            await durable.resume(paused.id, {2: "no"}, caller="ann")
        with pytest.raises(LookupError):
            await durable.resume("absent", {2: True}, caller="ann")
        assert (await durable.resume(paused.id, {}, caller="ann")).pending == paused.pending
        assert shop.log == ["orders"]
        clicks = [durable.resume(paused.id, {2: True}, caller="ann") for _ in range(4)]
        answers = await asyncio.gather(*clicks)
        answers.append(await durable.resume(paused.id, {2: False}, caller="ann"))
    assert [outcomes(one) for one in answers] == [[[1, 2, 3], None, None]] * 5
    assert shop.log == ["orders", "refund 1", "mail"]


async def test_items_are_decided_one_by_one(serve):
    shop = Shop()
    async with serve(shop.tools) as durable:
        paused = await durable.run([CALLS[0], Call("r", "refund", {"id": "{{call:1[each]}}"})])
        assert [one.item for one in paused.pending] == [0, 1, 2]
        paused = await durable.resume(paused.id, {(2, 0): True})
        assert [one.item for one in paused.pending] == [1, 2]
        with pytest.raises(ValueError, match="several items"):
            await durable.resume(paused.id, {2: True})
        second, third = (request.key for request in paused.pending)
        done = await durable.resume(paused.id, {second: Decision(False, "eve", "No."), third: True})
    assert outcomes(done[1].items) == [None, "denied", None]
    assert shop.log == ["orders", "refund 1", "refund 3"]


async def test_a_request_expires_and_the_workflow_ends(serve, client):
    shop = Shop()
    async with serve(Orchestrator(shop.tools, approval_ttl=1)) as durable:
        paused = await durable.run(CALLS)
        await client.get_workflow_handle(f"toolweave-{paused.id}").result()
        late = await durable.resume(paused.id, {2: True})
    assert outcomes(late) == [[1, 2, 3], "denied", "skipped"]
    assert "expired" in late[1].error.message


async def test_permission_is_checked_again_after_a_pause(serve):
    def policy(request):
        return "allow" if request.read_only or "write" in request.caller.scopes else "deny"

    shop = Shop()
    async with serve(Orchestrator(shop.tools, policy=policy)) as durable:
        paused = await durable.run(CALLS, caller=Caller("ann", ["write"]))
        done = await durable.resume(paused.id, {2: True}, caller=Caller("ann"))
    assert outcomes(done) == [[1, 2, 3], "permission_denied", "skipped"]
    assert shop.log == ["orders"]


async def test_audit_records_match_those_of_one_process(serve, tmp_path):
    @tool(reads=[], untrusted=True)
    def page():
        return "eve"

    @tool(reads=[], sensitive=True)
    def vault():
        return "opensesame"

    @tool(reads=[])
    def login(password: Sensitive):
        return None

    @tool(writes="mail", confirm=False)
    def send(to: str, body: str):
        raise ValueError(f"cannot send {body}, nor hunter2")

    calls = [
        Call("1", "page"),
        Call("2", "vault"),
        Call("3", "login", {"password": "hunter2"}),
        Call("4", "send", {"to": "{{call:1}}", "body": "{{call:2}}"}),
        Call("5", "send", {"to": "ann", "body": "hi"}),
        Call("6", "login", {}),
    ]

    async def audit(orchestrator):
        paused = await orchestrator.run(calls, caller="ann", prompt="my password is hunter2")
        assert paused.pending[0].untrusted == ("page",)
        done = await orchestrator.resume(paused.id, {4: Decision(True, "boss")}, caller="ann")
        records = await orchestrator.journal.audit()
        assert {(one.pop("batch"), one.pop("time") > 0) for one in records} == {(done.id, True)}
        return [one.error for one in done], sorted(json.dumps(one) for one in records)

    tools = [page, vault, login, send]
    local = Orchestrator(tools, journal=SQLiteJournal(tmp_path / "a.db"))
    async with serve(local, plaintext_secrets=True) as durable:
        errors, records = await audit(durable)
    expected = await audit(Orchestrator(tools, journal=SQLiteJournal(tmp_path / "b.db")))
    assert errors == expected[0]
    assert list(map(json.loads, records)) == list(map(json.loads, expected[1]))
    assert len(records) == 5 and '"decided_by": "boss"' in str(records)
    assert "hunter2" not in str((errors, records)) and "opensesame" not in str((errors, records))


async def test_one_trace_spans_the_client_and_the_workers(serve, client, queue):
    def traced():
        exporter, provider, reader = (
            InMemorySpanExporter(),
            TracerProvider(),
            InMemoryMetricReader(),
        )
        provider.add_span_processor(SimpleSpanProcessor(exporter))
        meters = MeterProvider([reader])
        orchestrator = Orchestrator(Shop().tools, tracer_provider=provider, meter_provider=meters)
        return orchestrator, exporter, reader

    def metrics(reader):
        (scope,) = reader.get_metrics_data().resource_metrics[0].scope_metrics
        return {metric.name for metric in scope.metrics}

    (near, at_client, client_reader), (far, at_worker, worker_reader) = traced(), traced()
    async with serve(far):
        durable = TemporalOrchestrator(near, client, task_queue=queue)
        results = await durable.run([*CALLS, Call("x", "absent")])
    (batch,) = at_client.get_finished_spans()
    spans = {span.name: span for span in at_worker.get_finished_spans() if "execute" in span.name}
    assert [name.split()[1] for name in spans] == ["orders", "refund", "mail", "unknown"]
    assert {f"{span.context.trace_id:032x}" for span in spans.values()} == {results.trace_id}
    assert {span.parent.span_id for span in spans.values()} == {batch.context.span_id}
    (link,) = spans["execute_tool refund"].links
    assert link.context.span_id == spans["execute_tool orders"].context.span_id
    assert batch.attributes["toolweave.batch.failed"] == 1
    assert "toolweave.batch.duration" in metrics(client_reader) - metrics(worker_reader)
    assert "toolweave.calls" in metrics(worker_reader) - metrics(client_reader)


async def test_an_approval_can_be_taken_back_until_its_call_begins(serve):
    shop = Shop()
    async with serve(shop.tools) as durable:
        paused = await durable.run([Call("", "refund", {"id": id}) for id in (1, 2)])
        assert outcomes(await durable.resume(paused.id, {2: True})) == ["needs_approval", "skipped"]
        assert outcomes(await durable.resume(paused.id, {1: True, 2: False})) == [None, "denied"]
    assert shop.log == ["refund 1"]


async def test_a_tool_that_says_denied_has_failed(serve):
    def back_up():
        raise ToolError("The disk said no.", code="denied")

    shop = Shop()
    async with serve([tool(back_up, confirm=False), shop.refund]) as durable:
        results = await durable.run([Call("a", "back_up"), Call("b", "refund", {"id": 1})])
    assert (outcomes(results), results.pending) == (["denied", "skipped"], ())


async def test_a_printed_request_shows_no_secret(serve):
    @tool(writes="k")
    async def log_in(user: str, password: Sensitive): ...

    given = {"user": "ann", "password": "hunter22"}
    async with serve([log_in], plaintext_secrets=True) as durable:
        (request,) = (await durable.run([Call("", "log_in", given)])).pending
    assert request.arguments == given
    assert "ann" in repr(request) and "hunter22" not in repr(request)


async def test_a_queue_without_workers_is_named(client, queue, serve, caplog):
    shop = Shop()
    durable = TemporalOrchestrator(
        Orchestrator(shop.tools), client, task_queue=queue, worker_timeout=2
    )
    waiting = asyncio.create_task(durable.run(CALLS[:1]))
    async with asyncio.timeout(20):
        while "no_worker" not in caplog.text:
            await asyncio.sleep(0.05)
    assert f"--task-queue {queue}" in caplog.text
    async with serve(shop.tools):
        assert outcomes(await waiting) == [[1, 2, 3]]


@pytest.mark.parametrize("paused", [True, False])
async def test_an_edit_of_a_key_runs_the_later_reads_of_that_key_again(serve, client, paused):
    rows, reads = [0, 1, 2, 3], []

    @tool(reads="row:{row}")
    async def get(row: int):
        reads.append(row)
        return rows[row]

    @tool(writes="row:{row}")
    async def put(row: int, value: int):
        rows[row] = value

    def decide(request):
        return Decision(True, arguments={"row": 1, "value": 3} if request.position == 1 else None)

    async def approve(request):
        while len(reads) < 3:
            await asyncio.sleep(0.01)
        return decide(request)

    given = [{"row": 0, "value": 3}, {"row": 1}, {"row": "{{call:2}}"}, {"row": 2}]
    given += [{"row": 2, "value": "{{call:2}}"}]
    calls = [Call("", "put" if "value" in one else "get", one) for one in given]
    async with serve(Orchestrator([get, put], approve=None if paused else approve)) as durable:
        async with durable.start(calls) as batch:
            pass
        results = batch.results
        if paused:
            decisions = {json.dumps(one.key): decide(one) for one in results.pending}
            results = await durable.resume(results.id, decisions)
    # A request that showed the stale value is not taken for one on the fresh value.
    assert outcomes(results) == [None, 3, 3, 2, "denied" if paused else None]
    assert rows == [0, 3, 2 if paused else 3, 3] and reads.count(2) == 1
    history = await client.get_workflow_handle(f"toolweave-{results.id}").fetch_history()
    await Replayer(workflows=[BatchWorkflow]).replay_workflow(history)
