"""`Orchestrator.open`, and the extras that `lowlevel.open_batch` gives to drivers."""

import anyio
import pytest

from support.batches import codes
from support.virtual_time import virtual
from toolweave import Call, Error, MemoryJournal, Orchestrator, ToolError, tool
from toolweave.lowlevel import Paused, Supplied, claims_of, conflict, open_batch


def shop(**options):
    ran = []

    async def act(key: str = "k", seconds: float = 1, fail: bool = False) -> str:
        await anyio.sleep(seconds)
        if fail:
            raise ToolError("planted")
        ran.append(key)
        return key

    tools = [
        tool(act, name="read", reads="k:{key}"),
        tool(act, name="write", writes="k:{key}", confirm=False),
        tool(act, name="pay", writes="k:{key}"),
        tool(act, name="undeclared", confirm=False),
    ]
    return Orchestrator(tools, **options), ran


def call(name, key="k", **more):
    return Call("", name, {"key": key, **more})


@virtual
async def test_calls_start_as_they_are_submitted_and_keep_that_order():
    orchestrator, _ = shop()
    async with orchestrator.open() as batch:
        write, read, other = map(batch.submit, [call("write"), call("read"), call("read", "x")])
        assert (write.position, write.done, write.result) == (1, False, None)
        assert (await write).ended == 1 and not read.done
        later = batch.submit(call("read", "{{call:3}}"))
    assert [result.started for result in batch.results] == [0, 1, 0, 1]
    assert other.result.value == later.result.value == "x"
    with pytest.raises(RuntimeError, match="has ended"):
        batch.submit(call("read"))


@virtual
async def test_a_failure_that_was_awaited_skips_no_later_write():
    orchestrator, _ = shop()
    async with orchestrator.open() as batch:
        failing = batch.submit(call("write", fail=True))
        blind = batch.submit(call("write"))
        await failing, await blind
        batch.submit(call("write"))
        batch.submit(call("pay"))
    assert codes(batch.results) == ["tool_error", "skipped", "ok", "needs_approval"]
    resumed = await orchestrator.resume(batch.id, {batch.results.pending[0].key: True})
    assert codes(resumed) == ["tool_error", "skipped", "ok", "ok"]


@virtual
async def test_an_exception_or_a_timeout_answers_every_call():
    orchestrator, ran = shop()
    with pytest.raises(KeyError):
        async with orchestrator.open() as batch:
            batch.submit_all([call("read"), call("write")])
            await anyio.sleep(0.5)
            raise KeyError
    assert codes(batch.results) == ["cancelled", "cancelled"]
    async with orchestrator.open(timeout=0.5) as batch:
        await batch.submit(call("read"))
        await batch.submit(call("write"))
    assert (codes(batch.results), ran) == (["timeout", "timeout"], [])


@virtual
async def test_events_come_until_every_call_so_far_is_answered():
    async with shop()[0].open() as batch:
        batch.submit_all([call("write"), call("read")])
        events = [(event.kind, event.position) async for event in batch]
    assert events == [("started", 1), ("finished", 1), ("started", 2), ("finished", 2)]


@virtual
async def test_a_repeat_under_a_key_runs_nothing_twice_and_must_be_the_same():
    orchestrator, ran = shop(journal=MemoryJournal())
    for keys in ("a", "ab"):
        async with orchestrator.open(key="job") as batch:
            assert [(await batch.submit(call("write", key))).value for key in keys] == list(keys)
    assert ran == ["a", "b"]
    with pytest.raises(ValueError, match="call 1 differs"):
        async with orchestrator.open(key="job") as batch:
            batch.submit(call("write", "other"))
    with pytest.raises(ValueError, match="needs a journal"):
        async with shop()[0].open(key="job"):
            pass


@virtual
async def test_a_driver_resumes_by_the_names_that_it_gave():
    orchestrator, ran = shop()

    async def drive(guesses, **options):
        async with open_batch(orchestrator, name="script", **options) as batch:
            remembered = batch.recall("clock")
            batch.remember("clock", "noon")
            for _ in range(guesses):
                batch.submit(call("read", "guess"), early=True)
            declined = batch.submit(call("write", "never"), early=True)
            await batch.submit(call("write", "a"), key="w1")
            paid = await batch.submit(call("pay", "b"), key="w2")
        return batch.results, paid, remembered, declined.result.error.code

    results, paid, remembered, declined = await drive(2)
    assert (paid.error.code, remembered, declined) == ("needs_approval", None, "not_early")
    assert [request.key for request in await orchestrator.pending()] == ["w2"]
    with pytest.raises(ValueError, match="resumed by what started it: script"):
        await orchestrator.resume(results.id, {})
    _, paid, remembered, _ = await drive(0, resume=(results.id, {results.pending[0].key: True}))
    assert (paid.value, remembered, sorted(ran)) == ("b", "noon", ["a", "b", "guess", "guess"])
    assert "never" not in str(await orchestrator.journal.audit())


@virtual
async def test_a_driver_supplies_answers_and_holds_pauses():
    async def approve(request):
        raise Paused

    orchestrator, ran = shop()
    async with open_batch(orchestrator, approve=approve) as batch:
        batch.submit_all([Supplied(call("write", "x"), error=Error("tool_error", "refused there"))])
        await batch.submit(call("write", "x"))
    assert codes(batch.results) == ["tool_error", "skipped"]
    async with open_batch(orchestrator, approve=approve) as batch:
        *_, paused, behind = batch.submit_all(
            [
                Supplied(call("write"), "given"),
                call("read", "{{call:1}}"),
                call("pay", "y"),
                call("read", "y"),
            ]
        )
    assert codes(batch.results) == ["ok", "ok", "needs_approval", "skipped"]
    assert paused.paused and behind.paused and not batch.results.pending and ran == ["given"]


@virtual
async def test_a_driver_can_let_writes_follow_an_undeclared_failure():
    for skips, expected in [(True, "skipped"), (False, "ok")]:
        async with open_batch(shop()[0], undeclared_failures_skip=skips) as batch:
            batch.submit_all([call("undeclared", fail=True), call("undeclared")])
        assert codes(batch.results) == ["tool_error", expected]


@virtual
async def test_a_driver_can_distrust_and_conceal_what_follows():
    orchestrator, _ = shop()
    async with open_batch(orchestrator) as batch:
        batch.conceal()
        await batch.submit(call("write", "private"))
        batch.distrust()
        await batch.submit(call("write"))
    assert codes(batch.results) == ["ok", "needs_approval"]
    assert "private" not in str(await orchestrator.journal.audit())


def test_claims_widen_for_what_is_unknown():
    orchestrator, _ = shop()
    write = claims_of(orchestrator, call("write", "a"))
    assert not conflict(write, claims_of(orchestrator, call("read", "b")))
    assert conflict(write, claims_of(orchestrator, call("read", "b"), unknown=["key"]))
    assert conflict(write, claims_of(orchestrator, call("read", "{{call:1}}")))


@virtual
async def test_when_slots_are_short_the_longest_chain_goes_first():
    async with shop(concurrency=1)[0].open() as batch:
        batch.submit_all([call("read", "alone"), call("write", "chain"), call("write", "chain")])
    assert batch.results[1].started == 0


@virtual
async def test_a_callback_may_submit_and_cancel():
    async with shop()[0].open() as batch:
        first = batch.submit(call("read"))
        first.on_done(lambda: batch.cancel(batch.submit(call("write")).position))
        await first
    assert codes(batch.results) == ["ok", "cancelled"]
