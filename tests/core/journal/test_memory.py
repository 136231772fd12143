import asyncio
import logging

import pytest
import structlog

from toolweave import Call, MemoryJournal, Orchestrator, tool

pytestmark = pytest.mark.anyio

done = []


@tool(writes="k", confirm=False)
async def save(text: str):
    done.append(text)
    return text


@tool(writes="k")
async def refund(text: str = ""): ...


def host(approval_ttl=100.0, **bounds):
    done.clear()
    return Orchestrator([save, refund], journal=MemoryJournal(**bounds), approval_ttl=approval_ttl)


@pytest.mark.parametrize("bounds", [{"max_batches": 5}, {"max_size": 10_000}])
async def test_the_oldest_go_first_but_never_a_paused_batch(bounds):
    shop = host(**bounds)
    paused = await shop.run([Call("", "refund")])
    texts = [f"{n:01000}" for n in range(100)]
    ids = [(await shop.run([Call("", "save", {"text": text})], key=text)).id for text in texts]
    kept = []
    for text, id in zip(texts, ids, strict=True):
        try:
            kept.append(bool(await shop.journal.load(id)))
        except LookupError:
            kept.append(False)
            with pytest.raises(LookupError, match="has run before"):
                await shop.run([Call("", "save", {"text": text})], key=text)
    assert kept == sorted(kept) and 3 <= sum(kept) <= 9
    assert (await shop.resume(paused.id, {1: True}))[0].ok


async def test_audit_records_are_bounded():
    shop = host(max_size=100_000)
    for n in range(200):
        await shop.run([Call("", "save", {"text": str(n)})])
    results = [record["result"] for record in await shop.journal.audit()]
    assert results[-1] == "199" and 10 < len(results) < 40


async def test_a_full_journal_refuses_the_next_pause_until_one_expires():
    shop = host(max_batches=2, approval_ttl=0.5)
    runs = [await shop.run([Call("", "refund")]) for _ in range(3)]
    assert [len(results.pending) for results in runs] == [1, 1, 0]
    assert runs[2][0].error.code == "denied" and runs[2][0].error.retryable
    with pytest.raises(MemoryError, match="no room"):
        await shop.run([Call("", "save", {"text": ""})], key="k")
    assert not done
    await asyncio.sleep(0.5)
    assert (await shop.run([Call("", "refund")])).pending


async def test_a_pause_too_large_to_keep_pushes_nothing_out():
    shop, calls = host(max_size=5000), [Call("", "save", {"text": "a"})]
    await shop.run(calls, key="k")
    assert not (await shop.run([Call("", "refund", {"text": "x" * 5000})])).pending
    await shop.run(calls, key="k")
    assert done == ["a"]


async def test_records_reach_structlog_and_outlast_its_failure(caplog):
    shop, calls = host(), [Call("", "save", {"text": "a"})]
    try:
        structlog.configure()
        with structlog.testing.capture_logs() as logs:
            await shop.run(calls)
        assert [(log["event"], log["tool"], log["ok"]) for log in logs] == [("write", "save", True)]
        structlog.configure(processors=[lambda *_: 1 / 0])
        with caplog.at_level(logging.ERROR):
            assert (await shop.run(calls))[0].ok
    finally:
        structlog.reset_defaults()
    assert len(await shop.journal.audit()) == 2 and "audit log failed" in caplog.text


@pytest.mark.parametrize(("id", "name"), [(None, "save"), (3, "save"), ('"\\', None)])
async def test_a_record_keeps_ids_and_names_as_they_came(id, name):
    shop = host()
    await shop.run([Call(id, name, {"text": "a"})])
    [record] = await shop.journal.audit()
    assert (record["call_id"], record["tool"]) == (id, name)


async def test_a_subclass_that_replaces_save_sees_every_record():
    seen = []

    class Forwarding(MemoryJournal):
        async def save(self, batch_id, entries, records=(), paused_until=None):
            seen.extend(records)
            await super().save(batch_id, entries, records, paused_until)

    shop = Orchestrator([save], journal=Forwarding())
    await shop.run([Call("", "save", {"text": "a"}), Call("", "unknown")])
    assert len(seen) == len(await shop.journal.audit()) == 2
