import anyio
import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader

from support.virtual_time import virtual
from toolweave import Call, Context, Limit, Orchestrator, ToolError, tool


@tool(reads=[])
async def fetch(seconds: float = 2, item: object = None) -> list[int]:
    await anyio.sleep(seconds)
    return [1, 2, 3]


@tool(reads=[])
async def flaky(context: Context) -> None:
    if context.attempt < 3:
        raise ToolError("busy", code="busy", retryable=True, retry_after=5)


@tool(writes="money:")
async def refund() -> None: ...


class Metered:
    def __init__(self, *tools):
        self.reader = InMemoryMetricReader()
        provider = MeterProvider([self.reader], shutdown_on_exit=False)
        self.orchestrator = Orchestrator(tools, meter_provider=provider)

    def points(self, name):
        """By tool and then error or cause: a count, or a histogram's count and sum."""
        data = self.reader.get_metrics_data()
        metrics = {one.name: one for one in data.resource_metrics[0].scope_metrics[0].metrics}
        found = {}
        for point in metrics[name].data.data_points if name in metrics else ():
            key = " ".join(v for k, v in point.attributes.items() if k != "gen_ai.tool.type")
            found[key] = point.value if hasattr(point, "value") else (point.count, point.sum)
        return found


@virtual
async def test_durations_waits_and_retries():
    metered = Metered(tool(fetch, limit=Limit(rate=1, per=10)), flaky)
    calls = [Call("", name) for name in ("fetch", "fetch", "flaky", "invented")]
    results = await metered.orchestrator.run(calls)
    assert results.trace_id is None
    assert metered.points("gen_ai.execute_tool.duration") == {"fetch": (2, 4), "flaky": (1, 10)}
    waits = metered.points("toolweave.wait.duration")
    assert waits == {"fetch rate": (1, 10), "flaky backoff": (1, 10)}
    assert metered.points("toolweave.retries") == {"flaky busy": 2}
    assert metered.points("toolweave.calls") == {"fetch": 2, "flaky": 1, "unknown unknown_tool": 1}
    assert metered.points("toolweave.batch.duration") == {"": (1, 12)}


@pytest.mark.parametrize("cancel", [False, True])
@virtual
async def test_calls_in_flight_rise_and_return_to_zero(cancel):
    metered = Metered(tool(fetch, hedge=0.5), flaky)
    async with metered.orchestrator.start([Call("", "fetch")] * 3 + [Call("", "flaky")]) as batch:
        await anyio.sleep(1)
        assert metered.points("toolweave.calls.in_flight") == {"fetch": 3, "flaky": 0}
        if cancel:
            batch.cancel()
    assert metered.points("toolweave.calls.in_flight") == {"fetch": 0, "flaky": 0}


@virtual
async def test_each_call_is_counted_once_across_resumes():
    metered = Metered(fetch, refund, tool(fetch, name="guarded", scopes="admin"))
    calls = [Call("", "fetch"), Call("", "fetch", {"item": "{{call:1[each]}}"})]
    paused = await metered.orchestrator.run([*calls, Call("", "guarded"), Call("", "refund")])
    for _ in range(2):
        await metered.orchestrator.resume(paused.id, {4: False})
    denials = {"guarded permission_denied": 1, "refund denied": 1}
    assert metered.points("toolweave.denials") == denials
    assert metered.points("toolweave.calls") == {"fetch": 4, **denials}
    assert metered.points("gen_ai.execute_tool.duration") == {"fetch": (4, 8)}
