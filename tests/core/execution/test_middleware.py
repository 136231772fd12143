"""Middleware that does more than watch: it gives up, refuses, fails, or changes the value."""

import threading

import anyio
import pytest

from support.batches import calls, codes, sleeper
from support.virtual_time import virtual
from toolweave import Cache, Orchestrator, ToolError, tool

WRITE = {"writes": "k", "confirm": False}


@pytest.mark.anyio
async def test_a_thread_that_it_stops_waiting_for_keeps_its_claims():
    log, began, go_on = [], threading.Event(), threading.Event()

    def write(slow: bool) -> None:
        began.set()
        assert not slow or go_on.wait(20)
        log.append(slow)

    async def impatient(request, call_next):
        if not request.arguments["slow"]:
            return await call_next()
        async with anyio.create_task_group() as group:
            group.start_soon(call_next)
            await anyio.to_thread.run_sync(began.wait)
            group.cancel_scope.cancel()
        threading.Timer(0.1, go_on.set).start()
        return "still at it"

    orchestrator = Orchestrator([tool(write, **WRITE)], middleware=[impatient])
    results = await orchestrator.run(calls(("write", {"slow": True}), ("write", {"slow": False})))
    assert (results[0].value, log) == ("still at it", [True, False])


@virtual
async def test_a_value_that_it_made_for_one_caller_is_not_shared_with_another():
    async def redact(request, call_next):
        return await call_next() if request.caller == "admin" else "[redacted]"

    document = sleeper("document", reads="k", cache=Cache(60, shared=True))
    orchestrator = Orchestrator([document], middleware=[redact])
    for caller, value in ("admin", "k"), ("guest", "[redacted]"):
        assert (await orchestrator.run(calls("document"), caller=caller))[0].value == value


@virtual
async def test_a_write_that_it_turns_away_is_audited_as_a_refusal():
    async def guard(request, call_next):
        raise ToolError("blocked", code="permission_denied")

    orchestrator = Orchestrator([sleeper("write", **WRITE)], middleware=[guard])
    assert codes(await orchestrator.run(calls("write"))) == ["permission_denied"]
    assert [record["event"] for record in await orchestrator.journal.audit()] == ["refusal"]


@virtual
async def test_its_failure_after_a_write_does_not_invite_a_second():
    async def log(request, call_next):
        await call_next()
        raise ToolError("The log is down.", retryable=True)

    (result,) = await Orchestrator([sleeper("write", **WRITE)], middleware=[log]).run(
        calls("write")
    )
    assert (result.error.message, result.error.retryable) == ("The log is down.", False)
    assert "took effect" in result.error.suggestion


@virtual
async def test_call_next_is_awaited_for_one_that_forgot_to():
    async def forgetful(request, call_next):
        return call_next()

    orchestrator = Orchestrator([sleeper("write", **WRITE)], middleware=[forgetful])
    assert (await orchestrator.run(calls("write")))[0].value == "k"


@pytest.mark.parametrize("declared", [WRITE, {"reads": "k"}])
@virtual
async def test_each_call_of_the_tool_gets_the_arguments_as_they_were_written(declared):
    async def consume(items: list[int]) -> int:
        return items.pop()

    async def twice(request, call_next):
        return [await call_next(), await call_next()]

    orchestrator = Orchestrator([tool(consume, **declared)], middleware=[twice])
    assert (await orchestrator.run(calls(("consume", {"items": [1, 2]}))))[0].value == [2, 2]
