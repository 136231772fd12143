import asyncio
import http.server
import itertools
import threading
import urllib.request

import anyio
import httpx
import pytest

from support.batches import calls, codes, sleeper, starts
from support.virtual_time import virtual
from toolweave import Call, Context, Limit, Orchestrator, ToolError, TurnCutOff, tool

NO = {"confirm": False}
BOTH = pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])


def raising(error, **options):
    async def fail():
        raise error

    return tool(fail, **options)


@virtual
async def test_transient_failures_retry_with_growing_capped_backoff():
    times = []

    @tool(reads=[], retries=9)
    async def flaky():
        times.append(anyio.current_time())
        raise ConnectionResetError

    result = (await Orchestrator([flaky]).run(calls("flaky")))[0]
    gaps = [late - early for early, late in itertools.pairwise(times)]
    assert (result.attempts, result.error.retryable) == (10, True)
    assert 0.1 <= gaps[0] <= 0.2 and 5 <= gaps[-1] <= 10
    assert result.waited["backoff"] == pytest.approx(sum(gaps))


@pytest.mark.parametrize(
    ("error", "options", "attempts", "code"),
    [
        (ValueError(), {"reads": []}, 1, "tool_error"),
        (ToolError("x", code="not_found"), {"reads": []}, 1, "not_found"),
        (ToolError("x", retryable=True), {"reads": []}, 3, "tool_error"),
        (httpx.ReadTimeout("x"), {"reads": []}, 3, "tool_error"),
        (ExceptionGroup("g", [ConnectionError()]), {"reads": []}, 3, "tool_error"),
        (ToolError("x", retryable=True), NO, 1, "tool_error"),
        (ConnectionError(), NO, 1, "tool_error"),
        (TimeoutError(), NO, 1, "outcome_unknown"),
        (ConnectionError(), {**NO, "idempotent": True}, 3, "tool_error"),
    ],
)
@virtual
async def test_what_is_retried(error, options, attempts, code):
    result = (await Orchestrator([raising(error, **options)]).run(calls("fail")))[0]
    assert (result.attempts, result.error.code) == (attempts, code)


@pytest.mark.parametrize(("status", "attempts"), [(429, 2), (503, 2), (408, 2), (404, 1)])
def test_http_errors_of_real_clients(status, attempts):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status)
            self.send_header("Retry-After", "0.3")
            self.end_headers()

    def with_httpx():
        httpx.get(address, trust_env=False).raise_for_status()

    def with_urllib():
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(address)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        address = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        tools = [tool(fn, reads=[], retries=1) for fn in (with_httpx, with_urllib)]
        results = Orchestrator(tools).run_sync(calls("with_httpx", "with_urllib"))
        server.shutdown()
    for result in results:
        assert result.attempts == attempts
        assert (result.waited["backoff"] >= 0.29) == (attempts == 2)


@virtual
async def test_a_retry_passes_the_limit_again_with_fresh_arguments_and_the_same_key():
    seen = []

    @tool(**NO, idempotent=True, limit=Limit(rate=1, per=10))
    async def put(items: list[int], context: Context):
        seen.append((anyio.current_time(), list(items), context.idempotency_key))
        items.clear()
        raise ConnectionError

    await Orchestrator([put]).run(calls(("put", {"items": [1]})))
    assert [(when - seen[0][0], *rest) for when, *rest in seen] == [
        (when, [1], seen[0][2]) for when in (0, 10, 20)
    ]


@virtual
async def test_a_timeout_counts_from_the_start_of_execution():
    read = sleeper("r", reads="k:{key}", timeout=2, retries=0)
    write = sleeper("w", writes="k:{key}", timeout=6, **NO)
    batch = calls(
        ("w", {"seconds": 5}), "r", ("r", {"seconds": 3}), ("w", {"seconds": 9}), "w", "r"
    )
    results = await Orchestrator([read, write]).run(batch)
    assert codes(results) == ["ok", "ok", "timeout", "outcome_unknown", "skipped", "ok"]
    assert results[3].ended == 13


@virtual
async def test_the_deadline_answers_every_call():
    tools = [
        sleeper("r", reads=[]),
        sleeper("w", **NO),
        sleeper("l", reads=[], limit=Limit(rate=1, per=9)),
    ]
    slow = {"seconds": 9}
    batch = calls("r", ("r", slow), ("w", slow), "w", ("r", {"value": "{{call:2}}"}), "l", "l")
    results = await Orchestrator(tools).run(batch, timeout=2)
    assert codes(results) == [
        "ok",
        "timeout",
        "outcome_unknown",
        "timeout",
        "timeout",
        "ok",
        "timeout",
    ]
    assert max(result.ended for result in results) == 2
    assert [r.attempts for r in await Orchestrator(tools).run(batch, timeout=0)] == [0] * 7


@pytest.mark.anyio
@BOTH
async def test_when_the_host_is_cancelled_the_batch_ends_first_and_keeps_its_results():
    cleaned = []

    @tool(writes="k:k", **NO)
    async def write():
        try:
            await anyio.sleep_forever()
        finally:
            with anyio.CancelScope(shield=True):
                await anyio.sleep(0.02)
            cleaned.append(True)

    orchestrator = Orchestrator([write, sleeper("r", reads="k:{key}")])
    before = len(anyio.get_running_tasks())
    with anyio.CancelScope() as scope:
        async with orchestrator.start(calls("write", "r")) as batch:
            async for _ in batch:
                scope.cancel()
    assert (codes(batch.results), cleaned) == (["outcome_unknown", "cancelled"], [True])
    await anyio.sleep(0.01)
    assert len(anyio.get_running_tasks()) == before
    assert codes(await orchestrator.run(calls(("r", {"seconds": 0})))) == ["ok"]


@pytest.mark.anyio
async def test_native_cancellation_is_passed_on_and_leaves_no_task():
    orchestrator = Orchestrator([sleeper("r", reads=[])])
    before = asyncio.all_tasks()
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(orchestrator.run(calls(("r", {"seconds": 99}))), 0.02)
    assert asyncio.all_tasks() == before


@pytest.mark.parametrize("turns", range(4))
def test_a_loop_can_shut_down_at_any_moment_of_a_batch(turns):
    orchestrator = Orchestrator([sleeper("w", writes="k:{key}")], approve=approve_at_once)

    async def main():
        task = asyncio.create_task(orchestrator.run(calls(("w", {"seconds": 99}), "w")))
        for _ in range(turns + 1):
            await asyncio.sleep(0)
        return task

    assert asyncio.run(main()).cancelled()
    assert codes(orchestrator.run_sync(calls(("w", {"seconds": 0})))) == ["ok"]


async def approve_at_once(request):
    return True


@pytest.mark.anyio
@BOTH
async def test_a_write_cancelled_before_its_first_line_does_not_run():
    async with Orchestrator([sleeper("w", **NO)]).start(calls("w")) as batch:
        batch.cancel()
    assert (codes(batch.results), batch.results[0].attempts) == (["cancelled"], 0)


@virtual
async def test_events_come_as_things_happen():
    orchestrator = Orchestrator([sleeper("r", reads=[])])
    async with orchestrator.start(calls(("r", {"seconds": 2}), "nope", "r")) as batch:
        events = [(event.kind, event.position) async for event in batch]
    assert events[0] == ("finished", 2)
    assert set(events[1:3]) == {("started", 1), ("started", 3)}
    assert events[3:] == [("finished", 3), ("finished", 1)]


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError


@pytest.mark.anyio
@BOTH
@pytest.mark.parametrize("error", [asyncio.CancelledError(), SystemExit(2), Unprintable()])
async def test_whatever_a_tool_raises_harms_only_its_call(error):
    def in_thread():
        raise error

    tools = [raising(error, reads=[]), tool(in_thread, reads=[]), sleeper("r", reads=[])]
    results = await Orchestrator(tools).run(calls("fail", "in_thread", ("r", {"seconds": 0.01})))
    assert [result.ok for result in results] == [False, False, True]


def circular():
    value = []
    value.append(value)
    return value


@pytest.mark.parametrize("make", [object, circular, lambda: b"\xff"])
def test_a_value_with_no_json_form_harms_only_its_call(make):
    tools = [tool(lambda: make(), name="odd", reads=[]), sleeper("r", reads=[])]
    results = Orchestrator(tools).run_sync(calls("odd", ("r", {"seconds": 0})))
    assert codes(results) == ["tool_error", "ok"]
    assert "cannot be sent as JSON" in results[0].error.message


def test_ctrl_c_in_a_tool_reaches_the_host():
    with pytest.raises(KeyboardInterrupt):
        Orchestrator([raising(KeyboardInterrupt(), reads=[])]).run_sync(calls("fail"))


@pytest.mark.parametrize(
    "text",
    [
        "postgres://app:hunter2@db/shop refused",
        "GET /v1?api_key=hunter2&q=1",
        "GET /v1?q=1&key=hunter2",
        "headers={'Authorization': 'Bearer hunter2'}",
        "Authorization: Bearer hunter2",
        'login failed: {"password": "a hunter2 b"}',
        "bad key sk-proj-hunter2hunter2hunter2",
        "AWS_SECRET_ACCESS_KEY=hunter2",
    ],
)
def test_credentials_are_masked(text):
    error = Orchestrator([raising(OSError(text), reads=[])]).run_sync(calls("fail"))[0].error
    assert error.message.startswith("OSError: " + text[:3])
    assert "hunter2" not in error.message


async def streamed(ending):
    for call in calls("r", "w", "r", ("r", {"key": "other"})):
        yield call
        await anyio.sleep(2)
    if ending:
        raise ending


STREAMING = [sleeper("r", reads="k:{key}"), sleeper("w", writes="k:{key}", **NO)]


@virtual
async def test_reads_start_during_a_stream_and_writes_after_it():
    results = await Orchestrator(STREAMING).run(streamed(None))
    assert starts(results) == [0, 8, 9, 6]
    assert results[1].waited["turn"] == 6


@virtual
async def test_no_write_runs_in_a_turn_that_was_cut_off():
    results = await Orchestrator(STREAMING).run(streamed(TurnCutOff("length")))
    assert codes(results) == ["ok", "cancelled", "ok", "ok"]
    with pytest.raises(ConnectionError):
        async with Orchestrator(STREAMING).start(streamed(ConnectionError())) as batch:
            pass
    assert codes(batch.results) == ["ok", "cancelled", "ok", "ok"]


@virtual
async def test_the_deadline_stops_a_stream_that_hangs():
    results = await Orchestrator(STREAMING).run(streamed(None), timeout=3)
    assert codes(results) == ["ok", "timeout"]


@pytest.mark.anyio
async def test_a_hosts_mistake_raises():
    orchestrator = Orchestrator(STREAMING)
    with pytest.raises(TypeError, match="no option 'timout'"):
        await orchestrator.run([], timout=1)
    for wrong in (Call("a", "r"), [{"name": "r"}], ({"name": "r"},)):
        with pytest.raises(TypeError, match="Call"):
            await orchestrator.run(wrong)
    assert list(await orchestrator.run([])) == []
