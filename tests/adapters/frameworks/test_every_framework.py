"""What holds in every framework."""

import asyncio
import json
import random
import shlex
import threading
import time
from pathlib import Path
from typing import Annotated

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from pydantic import BaseModel, BeforeValidator, SecretStr

from support.frameworks import FRAMEWORKS, Graph, Node, OpenAI
from toolweave import Call, Caller, Limit, Orchestrator, Quote, Sensitive, Verbatim, tool

pytestmark = [pytest.mark.anyio, pytest.mark.timeout(20)]

DECLARE = {
    "get_order": {"reads": "order:{order}"},
    "refund": {"writes": "order:{order}"},
    "append": {"writes": "note:{name}"},
    "read": {"reads": "note:{name}"},
}


@pytest.fixture(params=FRAMEWORKS)
async def framework(request):
    before = asyncio.all_tasks()
    yield FRAMEWORKS[request.param]
    files = [task.get_coro().cr_code.co_filename for task in asyncio.all_tasks() - before]
    assert not [
        file
        for file in files
        if any(part.startswith("toolweave") for part in Path(file).parts[-3:])
    ]


class Shop:
    def __init__(self):
        self.notes, self.log = {}, []
        self.tools = [self.get_order, self.refund, self.append, self.read, self.fail]

    def get_order(self, order: int) -> dict:
        self.log.append(f"get {order}")
        return {"id": order, "cents": 1250, "lines": [1, 2, 3]}

    def refund(self, order: int, cents: int) -> str:
        self.log.append(f"refund {order} {cents!r}")
        return f"refunded {cents}"

    def append(self, name: str, text: str) -> str:
        before = self.notes.get(name, "")
        time.sleep(0.03)
        self.notes[name] = before + text
        return "ok"

    def read(self, name: str) -> str:
        return self.notes.get(name, "empty")

    def fail(self, cents: int) -> str:
        """Every framework answers a call to this that lacks its argument."""
        raise OSError("the disk is full")


def append(text, name="a"):
    return "append", {"name": name, "text": text}


def code(text):
    return json.loads(text)["error"]


async def test_the_framework_alone_loses_an_update(framework):
    both_have_read = threading.Barrier(2)
    notes = [""]

    def append(name: str, text: str) -> str:
        before = notes[0]
        both_have_read.wait(5)
        notes[0] = before + text
        return "ok"

    await framework([append], woven=False).run([("append", {"name": "a", "text": t}) for t in "xy"])
    assert notes[0] in ("x", "y")


@pytest.mark.parametrize("declare", [None, DECLARE], ids=["undeclared", "declared"])
@pytest.mark.parametrize("cap", [None, 1, 2])
async def test_no_update_is_lost(framework, declare, cap):
    shop = Shop()
    calls = [append("x"), append("y"), ("read", {"name": "a"}), append("z")]
    outcome = await framework(shop.tools, declare=declare, cap=cap).run(calls)
    assert shop.notes == {"a": "xyz"}
    assert outcome.texts == {1: "ok", 2: "ok", 3: "xy", 4: "ok"}


async def test_calls_that_do_not_conflict_overlap(framework):
    together = threading.Barrier(3)

    def save(name: str) -> str:
        together.wait(5)
        return name

    app = framework([save], declare={"sa*": {"writes": "note:{name}"}})
    outcome = await app.run([("save", {"name": name}) for name in "abc"])
    assert outcome.texts == {1: "a", 2: "b", 3: "c"}


@pytest.mark.parametrize("cap", [None, 1])
async def test_a_reference_fills_an_int_parameter(framework, cap):
    shop = Shop()
    refund = {"order": "{{call:1.id}}", "cents": "{{call:1:get_order.cents}}"}
    outcome = await framework(shop.tools, declare=DECLARE, cap=cap).run(
        [("get_order", {"order": 7}), ("refund", refund), append("{{call:2}}!")]
    )
    assert shop.log == ["get 7", "refund 7 1250"]
    assert outcome.texts[2] == "refunded 1250"
    assert shop.notes == {"a": "refunded 1250!"}


async def test_a_whole_value_keeps_its_type(framework):
    def numbers() -> list[int]:
        return [1, 2, 3]

    def digits() -> str:
        return "42"

    def show(values: list[int], label: str) -> str:
        return f"{label!r} {sum(values)}"

    outcome = await framework([numbers, digits, show]).run(
        [("numbers", {}), ("digits", {}), ("show", {"values": "{{call:1}}", "label": "{{call:2}}"})]
    )
    assert outcome.texts[3] == "'42' 6"


async def test_each_repeats_a_call(framework):
    shop = Shop()
    outcome = await framework(shop.tools, declare=DECLARE).run(
        [("get_order", {"order": 7}), ("refund", {"order": 7, "cents": "{{call:1.lines[each]}}"})]
    )
    assert json.loads(outcome.texts[2]) == ["refunded 1", "refunded 2", "refunded 3"]


async def test_a_failure_leaves_every_call_answered(framework):
    shop = Shop()
    outcome = await framework(shop.tools, declare=DECLARE | {"fail": {"writes": "note:a"}}).run(
        [
            ("fail", {}),
            append("{{call:1}}", "b"),
            append("x"),
            ("get_order", {"order": 7}),
            ("refund", {"order": 7, "cents": "{{call:4.euros}}"}),
            append("y", "c"),
        ]
    )
    assert sorted(outcome.texts) == [1, 2, 3, 4, 5, 6]
    assert "error" in outcome.texts[1].lower()
    assert '"skipped"' in outcome.texts[2].replace("\\", "") and "call 1" in outcome.texts[2]
    assert "skipped" in outcome.texts[3]
    assert "invalid_reference" in outcome.texts[5] and "cents" in outcome.texts[5]
    assert (shop.notes, shop.log) == ({"c": "y"}, ["get 7"])


@pytest.mark.parametrize(
    "bad", [("no such tool", {}), ("nope", {}), ("refund", {"order": 7, "cents": "many"})]
)
async def test_a_call_that_the_framework_refuses_holds_nothing_up(framework, bad):
    shop = Shop()
    outcome = await framework(shop.tools).run([bad, ("read", {"name": "a"}), append("x")])
    assert sorted(outcome.texts) == [1, 2, 3]
    assert (shop.notes, shop.log) == ({"a": "x"}, [])


async def test_the_frameworks_coercions_still_apply(framework):
    def ship(to: Annotated[list[str], BeforeValidator(str.split)], fast: bool, n: int = 2) -> str:
        return f"{to} {fast} {n}"

    outcome = await framework([ship]).run([("ship", {"to": "a b", "fast": "yes"})])
    assert outcome.texts == {1: "['a', 'b'] True 2"}


async def test_a_key_takes_a_parameters_default(framework):
    together = threading.Barrier(2)

    def save(name: str = "a") -> str:
        together.wait(5)
        return name

    app = framework([save], declare={"save": {"writes": "note:{name}"}})
    assert (await app.run([("save", {}), ("save", {"name": "b"})])).texts == {1: "a", 2: "b"}


async def test_approval_and_resume_repeat_no_write(framework):
    shop = Shop()
    app = framework(shop.tools, declare=DECLARE, ask=["refund"])
    paused = await app.run([append("x"), ("refund", {"order": 7, "cents": 5})])
    assert paused.asked == {2: {"order": 7, "cents": 5}}
    assert shop.log == []
    done = await app.resume({2: True})
    assert (done.asked, done.texts) == ({}, {1: "ok", 2: "refunded 5"})
    assert (shop.notes, shop.log) == ({"a": "x"}, ["refund 7 5"])


@pytest.mark.parametrize("cap", [None, 1])
async def test_what_is_approved_is_the_resolved_arguments(framework, cap):
    shop = Shop()
    app = framework(shop.tools, declare=DECLARE, ask=["refund"], cap=cap)
    refund = {"order": 7, "cents": "{{call:2.cents}}"}
    paused = await app.run([append("x"), ("get_order", {"order": 7}), ("refund", refund)])
    assert (shop.notes, shop.log) == ({"a": "x"}, ["get 7"])
    if framework is OpenAI:  # it binds an approval to the text that the model wrote
        assert not paused.asked
        assert code(paused.texts[3]) == "needs_approval"
        return
    assert paused.asked == {3: {"order": 7, "cents": 1250}}
    done = await app.resume({3: True})
    assert done.texts[3] == "refunded 1250"
    assert (shop.notes, shop.log) == ({"a": "x"}, ["get 7", "refund 7 1250"])


@pytest.mark.parametrize("yes", [True, False])
async def test_nothing_overtakes_a_call_that_waits_for_approval(framework, yes):
    shop = Shop()
    # Nothing tells the node beforehand that a tool will interrupt.
    shared = Orchestrator(serial_writes=issubclass(framework, Node))
    app = framework(shop.tools, declare=DECLARE, ask=["refund"], orchestrator=shared)
    calls = [("refund", {"order": 7, "cents": 5}), append("refunded!"), ("get_order", {"order": 7})]
    paused = await app.run(calls)
    assert list(paused.asked) == [1]
    assert (shop.notes, shop.log) == ({}, [])
    done = await app.resume({1: yes})
    assert sorted(done.texts) == [1, 2, 3]
    if issubclass(framework, Graph):
        assert shop.log == ["refund 7 5"] * yes + ["get 7"]
        assert shop.notes == ({"a": "refunded!"} if yes else {})
    else:  # these cannot leave a call open without asking about it
        assert (shop.notes, shop.log) == ({}, ["refund 7 5"] * yes)
        assert "waiting for approval" in done.texts[2] and "waiting for approval" in done.texts[3]


@pytest.mark.parametrize("cap", [None, 2])
async def test_approved_calls_keep_their_order(framework, cap):
    shop = Shop()
    app = framework(shop.tools, ask=["append"], cap=cap)
    outcome = await app.run([append(text) for text in "wxyz"])
    asked = []
    while outcome.asked:
        asked += outcome.asked
        outcome = await app.resume(dict.fromkeys(outcome.asked, True))
    assert asked == [1, 2, 3, 4]
    assert shop.notes == {"a": "wxyz"}


async def test_one_approval_does_not_answer_for_another(framework):
    shop = Shop()
    app = framework(shop.tools, declare=DECLARE, ask=["refund"])
    outcome = await app.run([("refund", {"order": n, "cents": 5}) for n in (1, 2)])
    while outcome.asked:
        outcome = await app.resume({n: n == 1 for n in outcome.asked})
    assert shop.log == ["refund 1 5"]
    assert sorted(outcome.texts) == [1, 2]


async def test_an_approved_write_does_not_follow_a_failed_one(framework):
    shop = Shop()
    app = framework(shop.tools, ask=["refund"], declare={"fail": {"writes": "order"}})
    outcome = await app.run([("fail", {}), ("refund", {"order": 7, "cents": 5})])
    if outcome.asked:
        outcome = await app.resume({2: True})
    assert shop.log == []
    assert "skipped" in outcome.texts[2]


async def test_claims_are_shared_with_an_orchestrator(framework):
    shop = Shop()
    shared = Orchestrator([tool(shop.append, writes="note:{name}", confirm=False)])
    direct = [Call("", *append("d")) for _ in range(3)]
    apps = [framework(shop.tools, declare=DECLARE, orchestrator=shared) for _ in range(2)]
    await asyncio.gather(shared.run(direct), *(app.run([append("h")] * 2) for app in apps))
    assert sorted(shop.notes["a"]) == sorted("dddhhhh")


@pytest.mark.parametrize("cap", [None, 2])
async def test_a_limit_holds_under_the_frameworks_own_cap(framework, cap):
    running, most = [], []

    def work(n: int) -> int:
        running.append(n)
        most.append(len(running))
        time.sleep(0.005)
        running.remove(n)
        return n

    # The last calls head the longest chain, so they would be given the slot first.
    calls = [("work", {"n": n}) for n in range(8)] + [("work", {"n": "{{call:8}}"})]
    declare = {"work": {"reads": [], "limit": Limit(concurrency=1)}}
    outcome = await framework([work], declare=declare, cap=cap).run(calls)
    assert list(outcome.texts.values()) == [*"01234567", "7"]
    assert max(most) == 1


async def test_a_transient_failure_of_a_read_is_retried(framework):
    tries = []

    def flaky() -> str:
        tries.append(1)
        if len(tries) == 1:
            raise ConnectionError("reset")
        return "up"

    outcome = await framework([flaky], declare={"flaky": {"reads": []}}).run([("flaky", {})])
    assert outcome.texts == {1: "up"}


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


@pytest.mark.parametrize("approves", [False, True])
async def test_untrusted_data_reaches_a_write_only_with_approval(framework, approves):
    shop = Shop()
    shop.notes["web"] = "<b>hi</b>"
    shared = Orchestrator(approve=(lambda request: True) if approves else None)
    declare = DECLARE | {"read": {"reads": [], "untrusted": True}}
    outcome = await framework(shop.tools, declare=declare, orchestrator=shared).run(
        [("read", {"name": "web"}), append("{{call:1}}")]
    )
    assert json.loads(outcome.texts[1])["untrusted"]
    assert shop.notes.get("a") == ("<b>hi</b>" if approves else None)


async def test_a_tool_can_run_a_batch_on_its_own_key(framework):
    shop = Shop()
    shared = Orchestrator([tool(shop.append, writes="note:{name}", confirm=False)])

    def delegate(name: str) -> str:
        return shared.run_sync([Call("", *append("inner", name))])[0].value

    app = framework(
        [delegate], declare={"delegate": {"writes": "note:{name}"}}, orchestrator=shared
    )
    assert (await app.run([("delegate", {"name": "a"})])).texts == {1: "ok"}


async def test_a_write_that_times_out_has_an_unknown_outcome(framework):
    def slow() -> str:
        time.sleep(0.3)
        return "late"

    outcome = await framework([slow], declare={"slow": {"timeout": 0.1}}).run([("slow", {})])
    assert "outcome_unknown" in outcome.texts[1]


@pytest.mark.parametrize("name", [name for name in FRAMEWORKS if "sync" not in name])
async def test_cancelling_the_run_stops_its_calls(name):
    started, log = asyncio.Event(), []

    async def write(n: int) -> str:
        started.set()
        try:
            await asyncio.sleep(10 * n)
        finally:
            log.append(n)
        return "ok"

    options = {"declare": {"write": {"reads": [], "uses": "key"}}, "orchestrator": Orchestrator()}
    run = asyncio.create_task(FRAMEWORKS[name]([write], **options).run([("write", {"n": 1})] * 2))
    await started.wait()
    run.cancel()
    with pytest.raises(asyncio.CancelledError):
        await run
    # The key is free again, and the second call never started.
    assert (await FRAMEWORKS[name]([write], **options).run([("write", {"n": 0})])).texts == {
        1: "ok"
    }
    assert log == [1, 0]


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        ({"reed_*": {"reads": []}}, r"'reed_\*' matches no tool"),
        ({"read": {"reads": "note:{nome}"}}, "'nome', which is not a parameter"),
        ({"refund": {"confirm": True}}, "nobody could answer"),
        ({"refund": {"name": "other"}}, "cannot have name="),
    ],
)
async def test_a_wrong_declaration_is_an_error(framework, declare, message):
    with pytest.raises(ValueError, match=message):
        await framework(Shop().tools, declare=declare).run([])


async def test_a_verbatim_parameter_is_not_scanned(framework):
    shop = Shop()
    await framework(shop.tools, declare={"append": {"marks": {"text": Verbatim}}}).run(
        [append("{{call:9}}")]
    )
    assert shop.notes == {"a": "{{call:9}}"}


async def test_a_verbatim_field_of_a_model_is_not_scanned(framework):
    class Page(BaseModel):
        body: Verbatim

    def publish(page: Page, copies: int) -> str:
        return page.body

    # Not every framework can put a call that has references to a person.
    app = framework([publish], ask=["publish"])
    page = {"page": {"body": "{{call:9}}"}, "copies": 1}
    assert (await app.run([("publish", page)])).asked == {1: page}
    assert (await app.resume({1: True})).texts == {1: "{{call:9}}"}


async def test_marks_in_a_tools_hints_count(framework):
    def name() -> str:
        return "a; b"

    def shell(command: Annotated[str, Quote(shlex.quote)], label: Verbatim, pin: Sensitive) -> str:
        return f"{label} {command}"

    shared = Orchestrator()
    given = {"command": "cat {{call:1}}", "label": "{{call:9}}", "pin": "x8842x"}
    outcome = await framework([name, shell], orchestrator=shared).run(
        [("name", {}), ("shell", given)]
    )
    assert outcome.texts[2] == "{{call:9}} cat 'a; b'"
    records = json.dumps(await shared.journal.audit())
    assert "cat 'a; b'" in records and "x8842x" not in records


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


@pytest.mark.parametrize("seed", range(2))
async def test_a_random_batch_gives_the_results_of_a_serial_run(framework, seed):
    rng, notes = random.Random(seed), dict.fromkeys("abc", "-")

    def read(name: str) -> str:
        time.sleep(rng.random() / 200)
        return notes[name]

    def append(name: str, text: str) -> str:
        notes[name] = read(name) + text[-2:]
        return notes[name]

    calls, serial = [], {}
    for n in range(1, 15):
        name, source = rng.choice("abc"), rng.randrange(n)
        if rng.random() < 0.5:
            calls.append(("read", {"name": name}))
            serial[n] = read(name)
        else:
            calls.append(
                ("append", {"name": name, "text": f"{{{{call:{source}}}}}" if source else "x"})
            )
            serial[n] = append(name, serial.get(source, "x"))
    notes.update(dict.fromkeys("abc", "-"))
    declare = {name: DECLARE[name] for name in ("read", "append")}
    app = framework([read, append], declare=declare, cap=[None, 3][seed])
    assert (await app.run(calls)).texts == serial


async def test_a_list_from_a_reference_claims_each_of_its_keys(framework):
    shop = Shop()

    def names() -> list[str]:
        return ["a", "b"]

    def stamp(names: list[str] | None) -> list[str]:
        return [shop.append(name, "x") for name in names]

    declare = {"names": {"reads": []}, "stamp": {"writes": "note:{names}"}, "read": DECLARE["read"]}
    outcome = await framework([names, stamp, shop.read], declare=declare).run(
        [("names", {}), ("stamp", {"names": "{{call:1}}"}), ("read", {"name": "b"})]
    )
    assert outcome.texts[3] == "x"


async def test_a_writes_audit_record_is_there_when_the_run_returns(framework):
    shared = Orchestrator()
    calls = [append("x", name) for name in "abc"]
    await framework(Shop().tools, declare=DECLARE, orchestrator=shared).run(calls)
    records = await shared.journal.audit()
    assert [one["ok"] for one in records if one["event"] == "write"] == [True] * 3
