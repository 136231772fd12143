"""Secrets stay out of records, and leave the journal once no run can need them."""

import asyncio
import json
import logging
from typing import Annotated

import anyio
import pytest
from pydantic import SecretStr

from support.batches import calls
from support.journal_shop import call, codes
from support.wires import CHAT
from toolweave import (
    Call,
    Orchestrator,
    Sensitive,
    SQLiteJournal,
    tool,
)
from toolweave._journal.erasing import erase_expired
from toolweave._journal.stored import StoredBatch
from toolweave._journal.upkeep import UPKEEP
from toolweave.lowlevel import open_batch

pytestmark = pytest.mark.anyio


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


def test_logs_hold_no_argument_value_or_prompt(caplog):
    create = tool(lambda password: "sk-value", name="create", writes="k", confirm=False)
    batch = calls(("create", {"password": "hunter2"}), ("create", {"hunter2": 1}))
    with caplog.at_level(logging.INFO):
        Orchestrator([create]).run_sync(batch, prompt="private")
    assert [json.loads(one.message)["event"] for one in caplog.records] == ["refusal", "write"]
    assert not any(text in caplog.text for text in ("hunter2", "sk-value", "private"))


async def test_a_keyed_batch_that_never_pauses_does_not_store_its_arguments(shop):
    results = await shop.host().run([call("save", "a", note="private")], key="k")
    assert "private" not in json.dumps(await shop.open().load(results.id))


async def test_a_finished_batchs_secrets_are_erased_and_it_still_gives_its_results(open_journal):
    ran = []

    def set_password(user: str, password: SecretStr) -> str:
        ran.append(password.get_secret_value())
        return user

    users = tool(lambda: ["ann", "bo"], name="users", reads=[])
    orchestrator = Orchestrator([users, tool(set_password, writes="u")], journal=open_journal())
    batch = calls(
        "users",
        ("set_password", {"user": "{{call:1[each]}}", "password": 'hun"ter2'}),
        ("set_password", {"user": "{{call:1.absent}}", "password": 'hun"ter3'}),
        ("set_password", {"user": "{{call:3}}", "password": 'hun"ter4'}),
    )
    turn = json.dumps({"role": "assistant", "calls": [json.dumps(one.arguments) for one in batch]})
    paused = await orchestrator.run(batch, attachment=lambda: turn)
    assert "ter2" in str(await open_journal().load(paused.id))
    for _ in range(2):
        results = await orchestrator.resume(paused.id, {one.key: True for one in paused.pending})
        assert codes(results) == [None, None, "invalid_reference", "skipped"]
        assert results[1].value == ["ann", "bo"] and ran == ['hun"ter2'] * 2
        assert json.loads(results.attachment)["role"] == "assistant"
        stored = str(await open_journal().load(paused.id))
        assert not any(f"ter{n}" in stored for n in (2, 3, 4))


SECRET = "hunter-2291"


@pytest.fixture
def login(shop):
    @tool(writes="account:{user}")
    async def log_in(user: str, password: Sensitive, seconds: float = 0):
        shop.done.append(password)
        await asyncio.sleep(seconds)

    return log_in


def log_in(**more):
    return Call("", "log_in", {"user": "ann", "password": SECRET, **more})


async def erased(journal, batch_id):
    """The batch's entries, once the secret has left them."""
    with anyio.fail_after(20):
        while SECRET in str(entries := await journal.load(batch_id)):
            await asyncio.sleep(0.02)
    return entries


@pytest.mark.parametrize("key", [None, "k"])
async def test_an_expired_batchs_secrets_go_unasked_and_nothing_runs_without_them(shop, login, key):
    check = tool(login.fn, name="check", reads="account:{user}")
    host = shop.host(login, check, approval_ttl=0.1)
    batch = [call("save", "a"), log_in(), Call("", "check", log_in().arguments)]
    paused = await host.run(batch, key=key, attachment=lambda: f"said {SECRET}")
    await erased(host.journal, paused.id)
    runs = [await host.resume(paused.id, {2: True}) for _ in range(2)]
    for results in runs + ([await host.run(batch, key=key)] if key else []):
        assert (
            codes(results) == [None, "denied", "skipped"] and "expired" in results[1].error.message
        )
        assert results[0].value == paused[0].value
    assert shop.done == ["a"] and SECRET not in str(await host.journal.load(paused.id))
    assert (await shop.events()).count(("refusal", "log_in")) == 1


async def test_a_sensitive_value_goes_with_the_expired_batch_that_fetched_it(shop, login):
    vault = tool(lambda: SECRET + "x" * 1_000_000, name="vault", reads=[], sensitive=True)
    token = tool(lambda: SECRET, name="token", reads=[], sensitive=True)
    host = shop.host(login, vault, token, approval_ttl=0.1)
    paused = await host.run([Call("", "vault"), Call("", "token"), log_in(password="{{call:2}}")])
    await erased(host.journal, paused.id)
    results = await host.resume(paused.id, {})
    assert codes(results) == [None, None, "denied"] and "erased" in results[0].note


async def test_an_expired_call_does_not_deny_that_some_items_ran(shop, login):
    host = shop.host(login)
    paused = await host.run([Call("", "names"), log_in(password=SECRET + "{{call:1[each]}}")])
    await host.resume(paused.id, {(2, 0): True})
    stored = StoredBatch(await host.journal.load(paused.id))
    await host.journal.save(paused.id, erase_expired(stored))  # as if a day had passed
    assert codes(await host.resume(paused.id, {})) == [None, "outcome_unknown"]
    assert shop.done == [SECRET + "x"]


async def test_secrets_go_when_a_timeout_leaves_nothing_to_run_and_stay_while_it_does(shop, login):
    host = shop.host(login)
    for rest in ([], [call("refund", "a")]):
        shop.done.clear()
        paused = await host.run([log_in(user=str(len(rest)), seconds=60), *rest])
        decisions = {request.key: True for request in paused.pending}
        async with host.start_resume(paused.id, decisions) as batch:
            while not shop.done:
                await asyncio.sleep(0.005)
            batch.cancel()
        await host.journal.lock(paused.id)  # behind the last save
        assert (SECRET in str(await host.journal.load(paused.id))) == bool(rest)
        await host.journal.unlock(paused.id)
        assert codes(await host.resume(paused.id, {}))[0] == "outcome_unknown"
        assert SECRET not in str(await host.journal.load(paused.id)) and shop.done == [SECRET]


async def test_another_process_erases_what_a_dead_one_left(open_durable, monkeypatch):
    def set_password(password: Sensitive): ...

    tools, batch = [tool(set_password, writes="k")], calls(("set_password", {"password": SECRET}))
    journal = open_durable()
    with monkeypatch.context() as dead:
        dead.setattr(UPKEEP, "erase_at", lambda *_: None)
        old = await Orchestrator(tools, journal=journal, approval_ttl=0.001).run(batch)
        new = await Orchestrator(tools, journal=journal).run(batch)
    await asyncio.sleep(0.01)
    assert await journal.expired("erasure") == [old.id]
    later = Orchestrator(tools, journal=open_durable())
    assert [request.batch_id for request in await later.pending()] == [new.id]
    await erased(journal, old.id)
    assert SECRET in str(await journal.load(new.id)) and await journal.expired("erasure") == []


async def test_a_drivers_entries_go_when_its_batch_expires(shop, login):
    host = shop.host(login, approval_ttl=0.1)
    async with open_batch(host, name="script") as batch:
        batch.remember("code", f"refund('a'); log_in('ann', '{SECRET}')")
        await batch.submit(call("refund", "a"), key="s1")
    await erased(host.journal, batch.id)
    with pytest.raises(LookupError, match="expired"):
        async with open_batch(host, name="script", resume=(batch.id, {})):
            pass


async def test_a_refused_repeat_leaves_the_paused_batch_as_it_was(shop, login):
    host = shop.host(login)
    paused = await host.run([log_in()], key="k")
    for other in ([], [log_in(user="bo")]):
        with pytest.raises(ValueError, match="different calls"):
            await host.run(other, key="k")
    assert codes(await host.resume(paused.id, {1: True})) == [None] and shop.done == [SECRET]


async def test_no_later_step_of_an_expired_turn_is_given_a_mask_for_its_secret(tmp_path):
    pytest.importorskip("toolweave_adapters.scripts")
    got = []

    def sign_in(password: Sensitive):
        got.append(password)

    tools = [tool(sign_in, writes="k"), tool(sign_in, name="check", reads=[])]
    journal = SQLiteJournal(tmp_path / "j.db")
    adapter = CHAT.adapter(Orchestrator(tools, journal=journal, approval_ttl=0.1), scripts=True)
    written = [("a", "sign_in", {"password": SECRET})]
    written += [("s", "run_script", {"code": f"check('{SECRET}')"})]
    written += [("c", "check", {"password": SECRET})]
    paused = await adapter.run(CHAT.whole(written))
    await erased(journal, paused.results.id)
    assert not any(SECRET.encode() in (tmp_path / one).read_bytes() for one in ("j.db", "j.db-wal"))
    turn = await adapter.resume(paused.results.id, {1: True})
    assert all("expired" in result.error.message for result in turn.results) and not got
    assert len(CHAT.check(turn.messages)) == 3
