"""A secret that a tool hands to a batch of its own is a secret there too, with no second mark."""

import pytest
from pydantic import SecretStr

from support.batches import calls
from toolweave import Orchestrator, tool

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
