"""What an application puts around its tools: middleware, verdicts, progress and cancelling."""

import threading

import anyio
import pytest

from support.batches import calls, codes, sleeper, starts
from support.virtual_time import virtual
from toolweave import Context, Orchestrator, ToolError, tool

NO = {"confirm": False}


@virtual
async def test_middleware_runs_outermost_first_around_each_attempt():
    log = []

    def layer(name):
        async def middleware(request, call_next):
            log.append((name, request.name, request.deps))
            return f"{name}({await call_next()})"

        return middleware

    async def flaky(context: Context) -> str:
        if context.attempt == 1:
            raise ConnectionError
        return "value"

    orchestrator = Orchestrator([tool(flaky, reads=[])], middleware=[layer("a"), layer("b")])
    (result,) = await orchestrator.run(calls("flaky"), deps="db")
    assert (result.value, result.attempts) == ("a(b(value))", 2)
    assert log == [("a", "flaky", "db"), ("b", "flaky", "db")] * 2


def test_middleware_may_refuse_a_call_but_not_change_its_arguments():
    ran = []

    async def guard(request, call_next):
        if request.arguments["text"] == "rude":
            raise ToolError("Not polite.", code="guardrail")
        if request.arguments["text"] == "edit":
            request.arguments["text"] = "other"
        return await call_next()

    say = tool(lambda text: ran.append(text), name="say", reads=[])
    batch = calls(*[("say", {"text": text}) for text in ("rude", "edit", "hello")])
    results = Orchestrator([say], middleware=[guard]).run_sync(batch)
    assert (codes(results), ran) == (["guardrail", "tool_error", "ok"], ["hello"])
    with pytest.raises(TypeError, match="middleware="):
        Orchestrator([say], middleware=guard)


def shell(**options):
    async def run(command: str, context: Context) -> dict:
        await anyio.sleep(1)
        if command == "cat flaky" and context.attempt == 1:
            raise ConnectionError
        return {"command": command, "exit": int("bad" in command)}

    return tool(run, name="sh", writes="repo:", **options)


def commands(*texts):
    return calls(*[("sh", {"command": text}) for text in texts])


def is_read(command):
    return {"cat": True, "rm": False}[command.split()[0]]


@virtual
async def test_a_call_that_read_only_vouches_for_is_a_read_in_every_respect():
    orchestrator = Orchestrator([shell(read_only=is_read)])
    results = await orchestrator.run(commands("cat a", "cat flaky", "rm a", "unknown"))
    assert codes(results) == ["ok", "ok", "needs_approval", "needs_approval"]
    assert starts(results)[:2] == [0, 0] and results[1].attempts == 2
    assert [record["event"] for record in await orchestrator.journal.audit()] == ["request"] * 2
    cautious = Orchestrator([shell(read_only=is_read)], read_only=True)
    assert codes(await cautious.run(commands("cat a", "rm a"))) == ["ok", "permission_denied"]


@virtual
async def test_it_is_a_write_until_its_arguments_are_known():
    tools = [shell(read_only=is_read), sleeper("name", reads=[])]
    batch = calls(
        ("name", {"key": "a", "seconds": 3}),
        ("sh", {"command": "cat {{call:1}}"}),
        ("sh", {"command": "cat b"}),
    )
    results = await Orchestrator(tools).run(batch)
    assert (codes(results), starts(results)) == (["ok"] * 3, [0, 3, 3])


@virtual
async def test_failed_makes_an_error_of_a_value_and_keeps_the_value():
    def verdict(value):
        return value["exit"] and f"Exit status {value['exit']}."

    results = await Orchestrator([shell(failed=verdict, **NO)]).run(commands("good", "bad", "next"))
    assert codes(results) == ["ok", "tool_error", "skipped"]
    assert (results[1].error.message, results[1].value["exit"]) == ("Exit status 1.", 1)
    broken = Orchestrator([shell(failed=lambda value: value["absent"], **NO)])
    assert codes(await broken.run(commands("good"))) == ["tool_error"]


@virtual
async def test_later_writes_wait_for_a_precondition_and_need_its_success():
    async def check(passes: bool) -> bool:
        await anyio.sleep(3)
        return passes

    tools = [
        tool(check, reads=[], precondition=True, failed=lambda passed: not passed),
        sleeper("write", writes="k:{key}", **NO),
        sleeper("read", reads=[]),
    ]
    orchestrator = Orchestrator(tools)
    for passes, last in [(True, "ok"), (False, "skipped")]:
        batch = calls(
            "write",
            ("check", {"passes": True}),
            ("check", {"passes": passes}),
            "read",
            ("write", {"key": "other"}),
        )
        results = await orchestrator.run(batch)
        assert codes(results)[3:] == ["ok", last] and starts(results) == [0, 0, 0, 0, 3]
    assert orchestrator.plan(batch).graph.edges[3, 5]["kind"] == "precondition"


@virtual
async def test_too_many_preconditions_let_no_write_through():
    tools = [sleeper("check", reads=[], precondition=True), sleeper("write", writes="k", **NO)]
    for count, code in (256, "ok"), (257, "too_large"), (300, "too_large"):
        results = await Orchestrator(tools).run(calls(*["check"] * count, "write"))
        assert codes(results) == ["ok"] * count + [code]


@pytest.mark.anyio
async def test_progress_comes_from_a_thread_in_order_and_on_resuming():
    def copy(context: Context) -> None:
        assert threading.current_thread() is not threading.main_thread()
        context.progress("copying", 1, 2)
        context.progress("done")

    orchestrator = Orchestrator([tool(copy, writes="k")])
    paused = await orchestrator.run(calls("copy"))
    async with orchestrator.start_resume(paused.id, {1: True}) as batch:
        events = [(e.kind, e.message, e.done, e.total) async for e in batch]
    assert events == [
        ("started", None, None, None),
        ("progress", "copying", 1, 2),
        ("progress", "done", None, None),
        ("finished", None, None, None),
    ]


@virtual
async def test_cancelling_one_call_skips_only_what_depends_on_it():
    async def never(request):
        await anyio.sleep_forever()

    tools = [sleeper("read", reads=[]), sleeper("pay", writes="k")]
    batch = calls(
        ("read", {"seconds": 50}), ("read", {"key": "{{call:1}}"}), ("read", {"seconds": 2}), "pay"
    )
    async with Orchestrator(tools, approve=never).start(batch) as running:
        await anyio.sleep(1)
        running.cancel(1)
        running.cancel(4)
    assert codes(running.results) == ["cancelled", "skipped", "ok", "cancelled"]
    assert max(result.ended for result in running.results) == 2
