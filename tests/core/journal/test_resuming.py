"""A paused batch goes on as it was shown, on every kind of journal."""

import asyncio
import time
from typing import Any

import pytest
from pydantic import BaseModel

from support.journal_shop import call, codes
from toolweave import (
    Call,
    Caller,
    Decision,
    tool,
)

pytestmark = pytest.mark.anyio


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
