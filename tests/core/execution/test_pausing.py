"""What a pause keeps and what it drops: cancelled calls, open batches and edited arguments."""

import itertools
import sqlite3
from decimal import Decimal
from typing import Annotated

import anyio
import pytest
from pydantic import AfterValidator, SecretStr

from support.batches import calls, codes, sleeper
from support.virtual_time import virtual
from toolweave import (
    Call,
    Caller,
    Decision,
    MemoryJournal,
    Orchestrator,
    SQLiteJournal,
    ToolError,
    tool,
)

NO = {"confirm": False}
UNSET = object()


@virtual
async def test_a_cancelled_call_cannot_be_approved_later():
    orchestrator = Orchestrator([sleeper("pay", writes="{key}"), sleeper("read", reads="{key}")])
    batch_of = calls(("pay", {"key": "a"}), ("read", {"key": "a"}), "pay", ("read", {"key": "b"}))
    async with orchestrator.start(batch_of) as batch:
        batch.cancel(1)
    assert codes(batch.results) == ["cancelled", "cancelled", "needs_approval", "ok"]
    assert [request.key for request in await orchestrator.pending()] == [3]
    assert codes(await orchestrator.resume(batch.id, {1: True}))[0] == "cancelled"
    async with orchestrator.start(batch_of) as batch:
        batch.cancel()
    assert codes(batch.results) == ["cancelled"] * 4
    assert not batch.results.pending and not await orchestrator.pending()


def test_a_batch_can_be_resumed_from_code_that_is_not_async():
    orchestrator = Orchestrator([tool(lambda: "paid", name="pay", writes="k")])
    paused = orchestrator.run_sync(calls("pay"))
    assert orchestrator.resume_sync(paused.id, {1: True})[0].value == "paid"


@virtual
async def test_a_call_can_be_cancelled_before_it_has_been_read():
    orchestrator = Orchestrator([sleeper("write", writes="k", **NO)], journal=MemoryJournal())
    async with orchestrator.start(calls("write", "write"), key="k") as batch:
        batch.cancel(2)
    assert codes(batch.results) == ["ok", "cancelled"]
    async with orchestrator.start(calls("write", "write"), key="k") as repeat:
        repeat.cancel(1)
    assert repeat.results[0].ok


@virtual
async def test_a_repeat_that_never_reads_the_journal_does_not_say_that_nothing_ran():
    orchestrator = Orchestrator([sleeper("pay", writes="k", **NO)], journal=MemoryJournal())
    await orchestrator.run(calls("pay"), key="k")
    assert codes(await orchestrator.run(calls("pay"), key="k", timeout=0)) == ["outcome_unknown"]


@virtual
async def test_to_have_awaited_a_pause_is_not_to_have_seen_its_denial():
    orchestrator = Orchestrator([sleeper("back_up", writes="k"), sleeper("drop", writes="k", **NO)])
    async with orchestrator.open() as batch:
        for call in calls("back_up", "drop"):
            await batch.submit(call)
    assert codes(await orchestrator.resume(batch.id, {1: False})) == ["denied", "skipped"]


@virtual
async def test_an_open_batch_resumes_with_its_calls_as_they_came():
    orchestrator = Orchestrator([sleeper("read", reads=[]), sleeper("write", writes="k")])
    arguments = {}
    async with orchestrator.open() as batch:
        for id, name, key in ("x", "read", "a"), ("y", "write", "{{call:x}}"), ("x", "read", "b"):
            arguments["key"] = key
            batch.submit(Call(id, name, arguments))
    results = await orchestrator.resume(batch.id, {2: True})
    assert [result.value for result in results] == ["a", "a", "b"]


@virtual
async def test_a_check_that_is_repeated_after_its_failure_was_seen_takes_its_place():
    verdicts = [False, True]

    async def check() -> None:
        if not verdicts.pop(0):
            raise ToolError("red")

    tools = [tool(check, reads="k", precondition=True), sleeper("commit", writes="k")]
    orchestrator = Orchestrator(tools)
    async with orchestrator.open() as batch:
        for call in calls("check", "commit", "check", "commit"):
            await batch.submit(call)
    results = await orchestrator.resume(batch.id, {4: True})
    assert codes(results) == ["tool_error", "skipped", "ok", "ok"]


@pytest.mark.anyio
@pytest.mark.parametrize("paused", [True, False])
@pytest.mark.parametrize("form", ["arguments", "masked"])
async def test_an_edit_leaves_the_other_arguments_exactly_as_they_were(paused, form):
    versions, got = itertools.count(1), []
    latest = AfterValidator(lambda name: f"v{next(versions)}" if name == "latest" else name)

    async def pay(n: int, sum: Decimal, pin: SecretStr, app: Annotated[str, latest], note=UNSET):
        got.append((n, str(sum), pin.get_secret_value(), app, note))

    def edit(request):
        return Decision(True, arguments={**getattr(request, form), "n": 2})

    orchestrator = Orchestrator([tool(pay, writes="k")], approve=None if paused else edit)
    written = '{"n": 1, "sum": 0.12345678901234567890123, "pin": "hunter22", "app": "latest"}'
    results = await orchestrator.run([Call("", "pay", written)])
    if paused:
        await orchestrator.resume(results.id, {1: edit(results.pending[0])})
    assert got == [(2, "0.12345678901234567890123", "hunter22", "v1", UNSET)]


@pytest.mark.anyio
async def test_the_policy_rules_on_the_arguments_that_will_run():
    state = {"current": "staging", "frozen": None}

    async def deploy(to: Annotated[str, AfterValidator(lambda name: state.get(name, name))]): ...

    def policy(request):
        return "deny" if request.arguments["to"] == state["frozen"] else "allow"

    orchestrator = Orchestrator([tool(deploy, writes="k")], policy=policy)
    paused = await orchestrator.run(calls(("deploy", {"to": "current"})))
    state.update(current="dev", frozen="staging")
    assert codes(await orchestrator.resume(paused.id, {1: True})) == ["permission_denied"]


@virtual
async def test_a_read_that_is_edited_into_a_write_obeys_the_preconditions():
    check = sleeper("check", reads=[], precondition=True, failed=lambda value: True)
    git = sleeper("git", writes="repo", read_only=lambda key: key == "status")

    async def approve(request):
        return Decision(True, arguments={"key": "commit"})

    async def policy(request):
        return "ask" if request.name == "git" else "allow"

    orchestrator = Orchestrator([check, git], policy=policy, approve=approve)
    results = await orchestrator.run(calls("check", ("git", {"key": "status"})))
    assert codes(results) == ["tool_error", "skipped"]


@pytest.mark.anyio
async def test_a_write_gets_the_very_object_that_a_validator_looked_up():
    live = {"ann": [], "db": sqlite3.connect(":memory:")}
    by_name = Annotated[str, AfterValidator(live.get)]

    async def credit(account: by_name, databases: list[by_name]):
        account.append(databases[0].execute("select 5").fetchone()[0])

    call = "credit", {"account": "ann", "databases": ["db"]}
    await Orchestrator([tool(credit, writes="k", **NO)]).run(calls(call))
    live["db"].close()
    assert live["ann"] == [5]


@virtual
async def test_an_attempt_that_timed_out_cannot_land_after_the_next_write():
    async def put(first: bool) -> None:
        await anyio.sleep(delays.pop() if first else 0)

    delays = [0, 9]
    orchestrator = Orchestrator([tool(put, writes="k", idempotent=True, timeout=1, **NO)])
    one, two = await orchestrator.run(calls(("put", {"first": True}), ("put", {"first": False})))
    assert (one.ok, one.attempts) == (True, 2)
    assert two.started - one.ended == pytest.approx(5, abs=0.01)


@pytest.mark.anyio
async def test_an_inbox_says_whose_request_it_is_and_no_file_keeps_an_erased_secret(tmp_path):
    async def log_in(password: SecretStr) -> None: ...

    journal, ann = SQLiteJournal(tmp_path / "j.db"), Caller("ann (2)", tenant="acme")
    orchestrator = Orchestrator([tool(log_in, writes="k")], journal=journal)
    await orchestrator.run(calls(("log_in", {"password": "hunter22"})), caller=ann)
    (request,) = await orchestrator.pending()
    assert Caller(request.caller.id, tenant=request.caller.tenant) == ann
    await orchestrator.resume(request.batch_id, {request.key: True}, caller=ann)
    files = [file for file in tmp_path.iterdir() if file.is_file()]
    assert len(files) > 1 and not any(b"hunter22" in file.read_bytes() for file in files)
