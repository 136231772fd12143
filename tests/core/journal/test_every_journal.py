"""What holds whichever journal is used."""

import asyncio
import json
import logging
import time
from typing import Annotated, Any

import pytest
import trio
from opentelemetry.sdk.trace import TracerProvider
from pydantic import BaseModel, SecretStr

from toolweave import (
    Call,
    Caller,
    Context,
    Decision,
    Media,
    Orchestrator,
    Sensitive,
    ToolError,
    tool,
)
from toolweave.lowlevel import derive

pytestmark = pytest.mark.anyio


class Shop:
    """Each `host()` stands for a new process on the same store."""

    def __init__(self, open_journal):
        self.open = open_journal
        self.done = []
        self.keys = []
        self.hold = None

        async def act(name: str, context: Context, note: str = ""):
            self.done.append(name)
            self.keys.append(context.idempotency_key)
            if self.hold:
                await self.hold.wait()
            if name == "bad":
                raise ToolError("it failed")
            return {"name": name, "number": len(self.done)}

        self.act = act
        self.tools = {
            "look": tool(act, name="look", reads=[]),
            "save": tool(act, name="save", writes="k:{name}", confirm=False),
            "put": tool(act, name="put", writes="k:{name}", confirm=False, idempotent=True),
            "refund": tool(act, name="refund", writes="k:{name}"),
            "names": tool(lambda: ["x", "y", "z"], name="names", reads=[]),
        }

    def host(self, *tools, **options):
        tools = self.tools | {one.name: one for one in tools}
        return Orchestrator(tools.values(), journal=self.open(), **options)

    async def events(self):
        return [(record["event"], record["tool"]) for record in await self.open().audit()]


@pytest.fixture
def shop(open_journal):
    return Shop(open_journal)


def call(kind, name, **more):
    return Call("id", kind, {"name": name, **more})


def codes(results):
    return [result.error and result.error.code for result in results]


def failing(host, when):
    """Makes the saves that `when` picks fail, until the returned list is cleared."""
    journal, broken = host.journal, [True]

    class Failing:
        def __getattr__(self, name):
            return getattr(journal, name)

        async def save(self, batch_id, entries, *rest):
            if broken and when(entries):
                raise OSError("the disk is full")
            await journal.save(batch_id, entries, *rest)

    vars(host).update(vars(derive(host, journal=Failing())))
    return broken


def has(kind):
    return lambda entries: any(name.startswith(kind) and entries[name] for name in entries)


async def test_a_key_returns_what_was_stored(shop):
    picture = tool(lambda: {"é": Media(b"\0\xff", "image/png")}, name="picture", reads=[])
    calls = [call("look", "a"), call("save", "{{call:1.name}}"), call("save", "bad")]
    calls += [call("save", "bad"), Call("", "picture"), Call("", "nothing")]
    first = await shop.host(picture).run(calls, key="k")
    audit = await shop.events()
    again = await shop.host(picture).run(calls, key="k")
    assert sorted(shop.done) == ["a", "a", "bad"] and again.id == first.id
    assert codes(again) == [None, None, "tool_error", "skipped", None, "unknown_tool"]
    assert [(r.json, r.error, r.attempts) for r in again] == [
        (r.json, r.error, r.attempts) for r in first
    ]
    assert again[4].media[0].data == b"\0\xff" and again[1].timestamp == first[1].timestamp
    assert await shop.events() == audit


async def test_a_key_belongs_to_its_calls_and_its_caller(shop):
    host = shop.host()
    await host.run([Call("1", "save", '{"name":"a","note":"n"}')], key="k", caller="ann")
    [same] = await host.run([Call("2", "save", {"note": "n", "name": "a"})], key="k", caller="ann")
    assert same.id == "2" and shop.done == ["a"]
    with pytest.raises(ValueError, match="different calls"):
        await host.run([call("save", "b")], key="k", caller="ann")
    await host.run([call("save", "c")], key="k", caller="bob")
    await host.run([call("save", "d")], key="k", caller=Caller("ann", tenant="other"))
    with pytest.raises(TypeError, match="needs an `id`"):
        await host.run([call("save", "e")], key="k", caller=object())
    assert shop.done == ["a", "c", "d"]


async def test_ids_that_references_name_are_part_of_the_calls(shop):
    def calls(one, two):
        looks = [Call(one, "look", {"name": "a"}), Call(two, "look", {"name": "b"})]
        return [*looks, call("save", "{{call:x.name}}")]

    await shop.host().run(calls("x", "y"), key="k")
    with pytest.raises(ValueError, match="different calls"):
        await shop.host().run(calls("y", "x"), key="k")


async def test_a_call_id_is_no_key(shop):
    for _ in range(2):
        await shop.host().run([call("save", "a")])
    assert shop.done == ["a", "a"] and len(set(shop.keys)) == 2


async def test_repeats_at_once_from_loops_and_threads(shop):
    calls, one = [call("save", "a"), call("save", "b")], shop.host()
    runs = await asyncio.gather(
        *(host.run(calls, key="k") for host in (one, one, shop.host())),
        asyncio.to_thread(one.run_sync, calls, key="k"),
        asyncio.to_thread(trio.run, lambda: shop.host().run(calls, key="k")),
    )
    assert sorted(shop.done) == ["a", "b"]
    assert len({tuple(result.json for result in results) for results in runs}) == 1


async def test_a_repeat_that_cannot_wait_does_not_claim_that_nothing_ran(shop):
    shop.hold = asyncio.Event()
    first = asyncio.create_task(shop.host().run([call("save", "a")], key="k"))
    while not shop.done:
        await asyncio.sleep(0.005)
    hurried = await shop.host().run([call("save", "a")], key="k", timeout=0.05)
    shop.hold.set()
    assert codes(hurried) == ["outcome_unknown"] and codes(await first) == [None]
    assert codes(await shop.host().run([call("save", "a")], key="k")) == [None]
    assert shop.done == ["a"]


async def test_a_cancelled_batch_is_finished_by_its_key(shop):
    shop.hold = asyncio.Event()
    calls = [call("save", "a"), call("put", "b"), call("save", "c", note="{{call:2.name}}")]
    task = asyncio.create_task(shop.host().run(calls, key="k"))
    while len(shop.done) < 2:
        await asyncio.sleep(0.005)
    task.cancel()
    await asyncio.wait([task])
    shop.hold = None
    assert codes(await shop.host().run(calls, key="k")) == ["outcome_unknown", None, None]
    assert shop.done == ["a", "b", "b", "c"]
    assert shop.keys[1] == shop.keys[2] and len(set(shop.keys)) == 3


async def test_idempotency_keys_hold_across_retries_and_differ_among_items(shop):
    seen = []

    @tool(writes="k:{name}", idempotent=True)
    async def flaky(name: str, context: Context):
        seen.append((name, context.idempotency_key))
        if context.attempt == 1 and name == "x":
            raise ConnectionError

    paused = await shop.host(flaky).run([Call("", "names"), call("flaky", "{{call:1[each]}}")])
    await shop.host(flaky).resume(paused.id, {request.key: True for request in paused.pending})
    assert len(seen) == 4 and len(set(seen)) == len({key for _, key in seen}) == 3


async def test_resuming_repeats_nothing(shop):
    calls = [call("look", "a"), call("save", "b"), call("refund", "{{call:1.name}}")]
    calls += [call("save", "mail")]
    paused = await shop.host().run(calls, attachment=lambda: "mine")
    assert codes(paused) == [None, None, "needs_approval", "skipped"]
    runs = await asyncio.gather(*(shop.host().resume(paused.id, {3: True}) for _ in range(3)))
    runs.append(await shop.host().resume(paused.id, {3: False}))
    for results in runs:
        assert codes(results) == [None] * 4 and results.attachment == "mine"
        assert results[0].value == paused[0].value and not results.pending
    assert sorted(shop.done) == ["a", "a", "b", "mail"]


async def test_a_key_shows_the_pause_and_then_its_end(shop):
    calls = [call("refund", "a")]
    first, again = [await shop.host().run(calls, key="k") for _ in range(2)]
    assert again.pending == first.pending and await shop.events() == [("request", "refund")]
    await shop.host().resume(again.id, {1: True})
    assert codes(await shop.host().run(calls, key="k")) == [None] and shop.done == ["a"]


async def test_bad_resumes_change_nothing(shop):
    ann = Caller("ann", tenant="t")
    paused = await shop.host().run([call("look", "a"), call("refund", "b")], caller=ann)
    for other in (None, "bob", Caller("ann", tenant="u")):
        with pytest.raises(PermissionError):
            await shop.host().resume(paused.id, {2: True}, caller=other)
    with pytest.raises(LookupError):
        await shop.host().resume("unknown", {2: True}, caller=ann)
    with pytest.raises(ValueError, match="call 1 of this batch did not ask"):
        await shop.host().resume(paused.id, {2: True, 1: True}, caller=ann)
    for vague in ("no", 1, Decision("no")):
        with pytest.raises(TypeError, match="must be True, False"):
            await shop.host().resume(paused.id, {2: vague}, caller=ann)
    assert len((await shop.host().resume(paused.id, {}, caller=ann)).pending) == 1
    assert shop.done == ["a"]


async def test_a_request_expires(shop):
    paused = await shop.host(approval_ttl=0.05).run([call("refund", "a")])
    await asyncio.sleep(paused.pending[0].expires - time.time() + 0.01)
    [result] = await shop.host().resume(paused.id, {1: True})
    assert result.error.code == "denied" and "expired" in result.error.message
    assert not shop.done


async def test_decisions_may_come_one_by_one(shop):
    calls = [call("refund", name) for name in "abc"] + [call("refund", "{{call:1.name}}2")]
    paused = await shop.host().run(calls)
    assert [request.position for request in paused.pending] == [1, 2, 3]
    second = await shop.host().resume(paused.id, {"2": True})
    assert codes(second) == ["needs_approval", "skipped", "needs_approval", "skipped"]
    third = await shop.host().resume(paused.id, {1: True, 3: Decision(False, "eve", "Too much.")})
    assert codes(third) == [None, None, "denied", "needs_approval"]
    assert "Too much." in third[2].error.message and third.pending[0].arguments["name"] == "a2"
    await shop.host().resume(paused.id, {3: True, 4: True})
    assert shop.done == ["a", "b", "a2"]


async def test_an_approval_can_be_taken_back_until_its_call_begins(shop):
    paused = await shop.host().run([call("refund", "a"), call("refund", "b")])
    await shop.host().resume(paused.id, {2: True})
    assert codes(await shop.host().resume(paused.id, {1: True, 2: False})) == [None, "denied"]
    assert shop.done == ["a"]


async def test_items_are_decided_and_stored_one_by_one(shop):
    paused = await shop.host().run([Call("", "names"), call("refund", "{{call:1[each]}}")])
    assert [request.item for request in paused.pending] == [0, 1, 2]
    second = await shop.host().resume(paused.id, {(2, 0): True})
    assert [request.item for request in second.pending] == [1, 2]
    with pytest.raises(ValueError, match="several items"):
        await shop.host().resume(paused.id, {2: True})
    await shop.host().resume(paused.id, {second.pending[0].key: False})
    last = await shop.host().resume(paused.id, {2: True})  # now it can mean only one
    assert codes(last[1].items) == [None, "denied", None] and shop.done == ["x", "z"]


@pytest.mark.parametrize("nested", [False, True])
async def test_an_approval_binds_to_the_arguments_shown(shop, nested):
    def release(fee):
        class Terms(BaseModel):
            rate: int = fee if nested else 0

        @tool(writes="k")
        async def pay(terms: Terms, extra: int = 0 if nested else fee):
            shop.done.append(terms.rate + extra)

        return shop.host(pay)

    paused = await release(1).run([Call("", "pay", {"terms": {}})])
    for _ in range(2):  # one answer, delivered twice
        changed = await release(99).resume(paused.id, {1: True})
        assert codes(changed) == ["denied"] and "changed" in changed[0].error.message

    calls = [Call("", "pay", {"terms": {}})]
    paused = await release(1).run(calls, key="k")
    await release(99).run(calls, key="k")  # a retry that the approver never sees
    assert codes(await release(99).resume(paused.id, {1: True})) == ["denied"]
    assert not shop.done


async def test_a_default_that_only_prints_differently_is_no_change(shop):
    def release(tags, client):
        @tool(writes="k")
        async def pay(tags: frozenset[int] = frozenset(tags), client: Any = client): ...

        return shop.host(pay)

    clients = object(), object()
    before, after = release([0, 8], clients[0]), release([8, 0], clients[1])
    paused = await before.run([Call("", "pay")])
    assert codes(await after.resume(paused.id, {1: True})) == [None]


async def test_a_bad_id_is_named_and_harms_no_other_batch(shop):
    host = shop.host()
    paused = await host.run([call("refund", "a")])
    bad = [host.resume(id, {1: True}) for id in (paused, None, "\ud800", "")]
    *errors, other = await asyncio.gather(
        *bad, host.run([call("save", "b")], key="k"), return_exceptions=True
    )
    assert [type(error) for error in errors] == [TypeError, TypeError, LookupError, LookupError]
    assert codes(other) == [None]


async def test_a_nested_batch_with_its_parents_key_is_refused(shop):
    @tool(reads=[])
    async def delegate(own_key: bool, context: Context):
        key = context.idempotency_key if own_key else "k"
        return codes(await host.run([call("save", "a")], key=key))

    host = shop.host(delegate)
    calls = [Call("", "delegate", {"own_key": own}) for own in (False, True)]
    same, own = await host.run(calls, key="k", timeout=20)
    assert "a key of its own" in same.error.message and own.value == [None]


async def test_a_printed_request_shows_no_secret(shop):
    @tool(reads=[], sensitive=True)
    async def vault():
        return "swordfish"

    @tool(writes="k")
    async def log_in(user: str, password: Sensitive, header: str): ...

    def policy(request):
        return "ask", f"Given {request.arguments.get('password')}."

    given = {"user": "ann", "password": "hunter22", "header": "Key {{call:1}}"}
    host = shop.host(vault, log_in, policy=lambda r: policy(r) if r.position == 2 else "allow")
    (request,) = (await host.run([Call("", "vault"), Call("", "log_in", given)])).pending
    assert request.arguments == given | {"header": "Key swordfish"}
    printed = f"{request} {request.arguments}"
    assert "ann" in printed and "hunter22" not in printed and "swordfish" not in printed


async def test_a_denial_holds_when_the_rules_no_longer_ask(shop):
    strict = shop.host(policy=lambda r: ("ask", "Large.") if r.position == 1 else "allow")
    paused = await strict.run([call("save", "a"), call("save", "mail")])
    for lax in (shop.host(policy=lambda request: "allow"), shop.host()):
        assert (await lax.resume(paused.id, {})).pending[0].reason == "Large."
    assert codes(await lax.resume(paused.id, {1: False})) == ["denied", "skipped"]
    assert not shop.done


async def test_a_resume_out_of_time_still_reports_what_ran(shop):
    paused = await shop.host().run([call("save", "a"), call("refund", "b")])
    try:
        late = await shop.host().resume(paused.id, {2: True}, timeout=0)
    except TimeoutError:
        assert shop.open().durable
    else:
        assert codes(late) == [None, "timeout"]
    assert codes(await shop.host().resume(paused.id, {2: True})) == [None, None]
    assert shop.done == ["a", "b"]


async def test_no_write_runs_without_its_intent(shop):
    host, calls = shop.host(), [call("look", "a"), call("save", "b"), call("save", "b")]
    broken = failing(host, has("intent"))
    results = await host.run(calls, key="k")
    assert codes(results) == [None, "unavailable", "skipped"] and results[1].error.retryable
    broken.clear()
    assert codes(await host.run(calls, key="k")) == [None] * 3
    assert shop.done == ["a", "b", "b"]


async def test_a_result_that_cannot_be_stored_is_returned_and_never_repeated(shop):
    host, calls = shop.host(), [call("save", "a"), call("save", "b", note="{{call:1.name}}")]
    failing(host, has("result"))
    assert codes(await host.run(calls, key="k")) == [None, "unavailable"]
    assert ("write", "save") in await shop.events()
    assert codes(await shop.host().run(calls, key="k")) == ["outcome_unknown", "skipped"]
    assert shop.done == ["a"]


async def test_a_write_that_was_once_skipped_is_not_run_twice(shop):
    host, calls = shop.host(), [call("save", "a"), call("save", "a", note="second")]
    failing(host, has("intent"))
    await host.run(calls, key="k")
    host = shop.host()
    failing(host, has("result:2"))
    await host.run(calls, key="k")
    assert codes(await shop.host().run(calls, key="k")) == [None, "outcome_unknown"]
    assert shop.done == ["a", "a"]


async def test_an_interrupted_write_stays_unknown_when_its_tool_is_gone(shop):
    host = shop.host()
    failing(host, has("result"))
    await host.run([call("save", "a")], key="k")
    results = await Orchestrator([], journal=shop.open()).run([call("save", "a")], key="k")
    assert codes(results) == ["outcome_unknown"]


async def test_a_pause_that_cannot_be_stored_is_not_offered(shop):
    host = shop.host()
    failing(host, has("pause"))
    results = await host.run([call("save", "a"), call("refund", "b")])
    assert codes(results) == [None, "denied"] and not results.pending


async def test_what_a_record_holds(shop):
    host = shop.host(tracer_provider=TracerProvider())
    calls = [call("look", "a"), Call("c2", "refund", '{"name": "{{call:1.name}}"}')]
    calls += [Call("", "nothing"), call("look", "{{call:3}}")]
    began = time.time()
    paused = await host.run(calls, caller="ann", prompt=[{"role": "user", "content": "hi"}])
    results = await host.resume(paused.id, {2: Decision(True, "eve")}, caller="ann")
    records = [record for record in await shop.open().audit() if record["event"] != "intent"]
    assert sorted(record["event"] for record in records) == ["refusal", "request", "write"]
    assert began <= records[-1].pop("time") <= time.time()
    assert records[-1] == {
        "event": "write",
        "proposed": None,
        "batch": paused.id,
        "position": 2,
        "item": None,
        "call_id": "c2",
        "caller": "ann",
        "prompt": [{"role": "user", "content": "hi"}],
        "tool": "refund",
        "written": {"name": "{{call:1.name}}"},
        "resolved": {"name": "a", "note": ""},
        "ok": True,
        "result": {"name": "a", "number": 2},
        "error": None,
        "message": None,
        "attempts": 1,
        "reason": "It is a write.",
        "approved": True,
        "decided_by": "eve",
        "untrusted": [],
        "trace_id": results.trace_id,
    }
    assert results.trace_id


async def test_text_of_any_kind_is_recorded(shop):
    odd = "\0\ud800'\"; --\n"
    calls = [call("refund", "\0é"), Call(odd, odd, odd)]
    paused = await shop.host().run(calls, key=odd, caller=odd, prompt=odd)
    assert codes(await shop.host().resume(paused.id, {1: False}, caller=odd))[0] == "denied"
    assert {record["caller"] for record in await shop.open().audit()} == {odd}


async def test_secrets_are_in_no_record_or_log(shop, caplog):
    @tool(writes="k")
    async def log_in(password: SecretStr, pin: Annotated[int, Sensitive], fail: bool = False):
        if fail:
            raise ValueError(f"{password.get_secret_value()} and {pin} are wrong")
        return f"welcome, {password.get_secret_value()}"

    vault = tool(lambda: {"token": "vault-7731"}, name="vault", reads=[], sensitive=True)
    secret = {"password": "hunter-2291", "pin": 88412}

    async def stream():
        yield Call("", "look", {})  # refused before the secrets in the prompt are known
        yield Call("", "vault")
        yield call("save", "a", note="{{call:2.token}}")
        yield Call("", "log_in", secret)
        yield Call("", "log_in", secret | {"fail": True})
        yield Call("", "log_in", secret | {"pin": "x88412"})
        yield Call("", "login", secret)

    with caplog.at_level(logging.INFO, "toolweave"):
        paused = await shop.host(log_in, vault).run(stream(), prompt="use hunter-2291")
        results = await shop.host(log_in, vault).resume(paused.id, {3: True, 4: True, 5: True})
    assert codes(results)[2:5] == [None, None, "tool_error"]
    records = await shop.open().audit()
    for record in records:
        del record["time"], record["batch"]
    assert len(records) >= 8
    for value in ("hunter-2291", "x88412", " 88412", "vault-7731"):
        assert value not in json.dumps(records) + caplog.text


async def test_a_keyed_batch_that_never_pauses_does_not_store_its_arguments(shop):
    results = await shop.host().run([call("save", "a", note="private")], key="k")
    assert "private" not in json.dumps(await shop.open().load(results.id))


async def test_pruning_spares_the_new_the_paused_and_the_running(shop):
    journal = shop.open()
    await shop.host().run([call("save", "old")], key="old")
    await shop.host(approval_ttl=0.001).run([call("refund", "expired")])
    paused = await shop.host().run([call("refund", "paused")])
    await journal.lock("running")
    await journal.save("running", {"a": "b"})
    await asyncio.sleep(0.01)
    count, before = len(await journal.audit()), time.time()
    await shop.host().run([call("save", "new")], key="new")
    assert await shop.open().prune(before) == (2, count)
    assert await journal.load("running") == {"a": "b"}
    await journal.unlock("running")
    assert {record["written"]["name"] for record in await journal.audit()} == {"new"}
    await shop.host().resume(paused.id, {1: True})
    for name in ("old", "new"):
        await shop.host().run([call("save", name)], key=name)
    assert shop.done == ["old", "new", "paused", "old"]


async def test_many_records_are_read_in_order_and_pruned(open_journal):
    journal = open_journal()
    await asyncio.gather(
        *(journal.save(f"b{n}", {"a": "b"}, [json.dumps({"time": n})]) for n in range(1200))
    )
    assert [record["time"] for record in await journal.audit(100, 1150)] == list(range(100, 1150))
    assert await journal.prune(time.time() + 1) == (1200, 1200)
    assert await journal.audit() == [] and await journal.load("b7") == {}
