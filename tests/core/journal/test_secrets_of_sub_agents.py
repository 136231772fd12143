"""A secret that a tool hands to a batch of its own is a secret there too, with no second mark."""

import json

import pytest
from pydantic import SecretStr

from support.batches import calls
from toolweave import Call, Orchestrator, tool
from toolweave.lowlevel import open_batch

pytestmark = pytest.mark.anyio

SECRET = 'hunter"2291'


def type_text(text: str) -> None:
    raise ValueError(f"cannot type {text!r}")


def typist(journal, **options):
    return Orchestrator([tool(type_text, writes="screen", **options)], journal=journal)


def manager(inner, is_sync):
    def typing(password):
        return calls(("type_text", {"text": f"log in with {password.get_secret_value()}"}))

    def in_thread(password: SecretStr) -> None:
        inner.run_sync(typing(password))

    async def on_loop(password: SecretStr) -> None:
        await inner.run(typing(password))

    delegate = tool(in_thread if is_sync else on_loop, name="delegate", reads=[])
    return Orchestrator([delegate], journal=inner.journal)


async def assert_masked(journal):
    records = await journal.audit()
    (write,) = [one for one in records if (one["event"], one["tool"]) == ("write", "type_text")]
    assert write["resolved"] == {"text": "log in with **********"}
    assert "hunter" not in str(records)


@pytest.mark.parametrize("is_sync", [False, True])
async def test_the_inner_records_mask_it(open_journal, is_sync):
    outer = manager(typist(open_journal(), confirm=False), is_sync)
    await outer.run(calls(("delegate", {"password": SECRET})))
    await assert_masked(open_journal())


@pytest.mark.parametrize("alone", [False, True])
async def test_a_paused_inner_batch_masks_and_erases_it_however_it_is_resumed(open_journal, alone):
    outer = manager(typist(open_journal()), False)
    paused = await outer.run(calls(("delegate", {"password": SECRET})))
    (request,) = paused.pending
    assert request.masked == {"text": "log in with **********"}
    inner_id, key = request.key
    if alone:  # as by another process, which knows no tool that takes a secret
        await typist(open_journal()).resume(inner_id, {key: True})
    else:
        await outer.resume(paused.id, {request.key: True})
    await assert_masked(open_journal())
    assert "hunter" not in str(await open_journal().load(inner_id))


async def hand_to(sub_agent):
    """Runs `sub_agent` inside a tool that was given the secret."""

    async def delegate(password: SecretStr) -> None:
        await sub_agent()

    await Orchestrator([tool(delegate, reads=[])]).run(calls(("delegate", {"password": SECRET})))


async def test_one_that_is_only_in_the_attachment_is_erased(open_journal):
    inner = typist(open_journal())
    typing = calls(("type_text", {"text": "hello"}))
    await hand_to(lambda: inner.run(typing, attachment=lambda: f"Log in with {SECRET}"))
    (request,) = await inner.pending()
    await inner.resume(request.batch_id, {request.key: True})
    assert "hunter" not in str(await open_journal().load(request.batch_id))


async def test_one_that_is_only_in_a_result_is_masked_where_it_is_used_later(open_journal):
    tools = [tool(lambda: SECRET, name="look", reads=[]), tool(type_text, writes="screen")]
    tools.append(tool(lambda: "log in with", name="ask", reads=[], confirm=True))
    inner = Orchestrator(tools, journal=open_journal())
    typing = calls("look", "ask", ("type_text", {"text": "{{call:2}} {{call:1}}"}))
    await hand_to(lambda: inner.run(typing))
    for _ in range(2):
        (request,) = await inner.pending()
        await inner.resume(request.batch_id, {request.key: True})
    await assert_masked(open_journal())


async def test_a_driver_that_kept_it_in_another_spelling_masks_it_when_resumed(open_journal):
    inner = typist(open_journal())

    async def drive(resume=None):
        async with open_batch(inner, name="driver", resume=resume) as batch:
            batch.remember("code", json.dumps(SECRET))
            for key, text in {"first": "hello", "second": f"log in with {SECRET}"}.items():
                await batch.submit(Call("", "type_text", {"text": text}), key=key)
                if resume is None:
                    return

    await hand_to(drive)
    (request,) = await inner.pending()
    await drive((request.batch_id, {request.key: False}))
    (request,) = await inner.pending()
    assert request.masked == {"text": "log in with **********"}
