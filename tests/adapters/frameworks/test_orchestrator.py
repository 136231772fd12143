"""In every framework, the orchestrator's policy, audit records and traces apply."""

import asyncio
import time

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from pydantic import SecretStr

from adapters.frameworks.shop import DECLARE, Shop, append, double
from support.frameworks import FRAMEWORKS, OpenAI
from toolweave import (
    Caller,
    Decision,
    Orchestrator,
    ToolError,
)

pytestmark = [pytest.mark.anyio, pytest.mark.timeout(20)]


async def test_the_policy_sees_the_caller_and_resolved_arguments(framework):
    shop, seen = Shop(), []

    def policy(request):
        seen.append((request.caller.id, request.name, dict(request.arguments)))
        return ("deny", "No refunds.") if request.name == "refund" else "allow"

    app = framework(
        shop.tools,
        orchestrator=Orchestrator(policy=policy),
        deps={"user": "ann"},
        caller=lambda deps: Caller(deps["user"]),
    )
    outcome = await app.run(
        [("get_order", {"order": 7}), ("refund", {"order": "7", "cents": "{{call:1.cents}}"})]
    )
    assert seen[1] == ("ann", "refund", {"order": 7, "cents": 1250})
    assert "No refunds." in outcome.texts[2]
    assert shop.log == ["get 7"]


async def test_calls_are_traced_without_their_secrets(framework):
    def login(user: str, pin: SecretStr) -> str:
        with provider.get_tracer("app").start_as_current_span("inside"):
            return "in"

    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    shared = Orchestrator(tracer_provider=provider, record_content=True)
    await framework([login], orchestrator=shared).run([("login", {"user": "ann", "pin": "x8842x"})])
    inside, *ours = exporter.get_finished_spans()
    (call,) = (span for span in ours if span.context.span_id == inside.parent.span_id)
    assert "login" in call.name and "ann" in call.to_json()
    assert not any("x8842x" in span.to_json() for span in ours)


async def test_a_writes_audit_record_is_there_when_the_run_returns(framework):
    shared = Orchestrator()
    calls = [append("x", name) for name in "abc"]
    await framework(Shop().tools, declare=DECLARE, orchestrator=shared).run(calls)
    records = await shared.journal.audit()
    assert [one["ok"] for one in records if one["event"] == "write"] == [True] * 3


async def test_drop_ins_without_an_orchestrator_exclude_each_other(framework):
    notes = [""]

    def append(text: str) -> str:
        before = notes[0]
        time.sleep(0.02)
        notes[0] = before + text
        return "ok"

    declare = {"append": {"writes": "note"}}
    apps = [kind([append], declare=declare) for kind in (framework, FRAMEWORKS["node"], OpenAI)]
    await asyncio.gather(*(app.run([("append", {"text": "x"})]) for app in apps))
    assert notes == ["xxx"]


async def test_the_orchestrators_middleware_can_watch_change_and_refuse(framework):
    seen = []

    async def middleware(request, call_next):
        if request.arguments["n"] == 3:
            raise ToolError("Three is not allowed.")
        value = await call_next()
        seen.append((request.deps, str(value)))
        return "changed" if request.arguments["n"] == 2 else value

    app = framework([double], orchestrator=Orchestrator(middleware=[middleware]), deps={"db": 1})
    texts = (await app.run([("double", {"n": n}) for n in (1, 2, 3)])).texts
    assert (texts[1], texts[2]) == ("2", "changed") and "not allowed" in texts[3]
    assert seen == [({"db": 1}, "2"), ({"db": 1}, "4")]


async def test_the_arguments_that_an_approver_gives_are_those_that_run(framework):
    paid = []

    def pay(cents: int) -> str:
        paid.append(cents)
        return "paid"

    shared = Orchestrator(approve=lambda request: Decision(True, arguments={"cents": 5}))
    app = framework([pay], declare={"pay": {"confirm": True}}, orchestrator=shared)
    text = (await app.run([("pay", {"cents": 500})])).texts[1]
    assert paid == [5] and "paid" in text and "cents" in text
