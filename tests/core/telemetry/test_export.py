"""`configure_tracing` sets global state, so each case is a process of its own."""

import socket
import subprocess
import sys

import pytest

from support.collector import collecting, environment

PRELUDE = """
import sys
from toolweave import Call, Orchestrator, configure_tracing, tool

@tool(reads=[])
async def echo(text: str = "") -> str:
    return text

def batch(size=1, id="a", **options):
    results = Orchestrator([echo], **options).run_sync([Call(id, "echo")] * size)
    assert all(result.ok for result in results)
    return results
"""


def run(code, **variables):
    done = subprocess.run(
        [sys.executable, "-c", PRELUDE + code],
        env=environment(**variables),
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert done.returncode == 0, done.stderr
    return done


def test_without_a_provider_nothing_of_opentelemetry_is_loaded():
    run("""
assert batch().trace_id is None
assert not [name for name in sys.modules if name.startswith("opentelemetry")]
import opentelemetry.metrics, opentelemetry.trace
assert batch().trace_id is None
assert not {"toolweave._telemetry.spans", "toolweave._telemetry.metrics"} & set(sys.modules)
""")


def test_the_standard_variables_are_honoured_and_exit_sends_what_is_left():
    with collecting() as collector:
        done = run(
            "assert configure_tracing(service_name='mine') is configure_tracing()\n"
            "print(batch().trace_id)",
            OTEL_EXPORTER_OTLP_ENDPOINT=collector.url,
            OTEL_EXPORTER_OTLP_HEADERS="x-team=support",
            OTEL_EXPORTER_OTLP_COMPRESSION="gzip",
            OTEL_SERVICE_NAME="desk",
            OTEL_RESOURCE_ATTRIBUTES="region=eu",
        )
    assert done.stderr == ""
    assert [span.name for span in collector.spans] == ["execute_tool echo", "execute_batch"]
    assert {span.trace_id.hex() for span in collector.spans} == {done.stdout.strip()}
    assert collector.resources[0].items() >= {"service.name": "desk", "region": "eu"}.items()
    assert {path for path, _ in collector.requests} == {"/v1/traces", "/v1/metrics"}
    assert all(headers["x-team"] == "support" for _, headers in collector.requests)
    assert "gen_ai.execute_tool.duration" in {metric.name for metric in collector.metrics}


@pytest.mark.parametrize(
    ("variables", "paths"),
    [
        ({"OTEL_METRICS_EXPORTER": "none"}, {"/v1/traces"}),
        ({"OTEL_TRACES_EXPORTER": "None"}, {"/v1/metrics"}),
        ({"OTEL_TRACES_SAMPLER": "always_off"}, {"/v1/metrics"}),
        ({"OTEL_SDK_DISABLED": "true"}, set()),
    ],
)
def test_each_signal_can_be_turned_off(variables, paths):
    with collecting() as collector:
        run("configure_tracing(); batch()", OTEL_EXPORTER_OTLP_ENDPOINT=collector.url, **variables)
    assert {path for path, _ in collector.requests} == paths


def test_a_large_batch_with_an_unencodable_id_loses_no_span():
    with collecting() as collector:
        done = run(
            "provider = configure_tracing(service_name='mine')\n"
            "batch(5000, id='\\ud800')\n"
            "assert provider.force_flush()\n"
            "from opentelemetry import metrics\n"
            "assert 'sdk' not in type(metrics.get_meter_provider()).__module__",
            OTEL_EXPORTER_OTLP_TRACES_ENDPOINT=f"{collector.url}/v1/traces",
        )
    assert done.stderr == ""
    assert sum(not span.name.startswith("wait") for span in collector.spans) == 5001
    assert collector.resources[0]["service.name"] == "mine"


def test_a_collector_that_never_answers_holds_up_neither_calls_nor_exit():
    # Each export would wait an hour, so ending at all shows that nothing waited for one.
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        run(
            "configure_tracing()\nfor _ in range(5): batch(300)",
            OTEL_EXPORTER_OTLP_ENDPOINT=f"http://127.0.0.1:{deaf.getsockname()[1]}",
            OTEL_EXPORTER_OTLP_TIMEOUT="3600",
        )


def test_a_forked_worker_sends_its_spans_at_exit():
    with collecting() as collector:
        run(
            "import os\nconfigure_tracing()\nos.wait() if os.fork() else batch()",
            OTEL_EXPORTER_OTLP_TRACES_ENDPOINT=collector.url,
        )
    assert "execute_tool echo" in [span.name for span in collector.spans]


def test_a_program_that_seeds_random_still_gets_new_trace_ids():
    run(
        "import random\nconfigure_tracing()\n"
        "assert len({random.seed(0) or batch().trace_id for _ in range(2)}) == 2",
        OTEL_TRACES_EXPORTER="none",
    )


def test_flushing_says_when_spans_were_refused():
    with collecting(status=404) as collector:
        run(
            "provider = configure_tracing(); batch(); assert not provider.force_flush()",
            OTEL_EXPORTER_OTLP_TRACES_ENDPOINT=collector.url,
        )


def test_the_hosts_own_provider_is_left_alone():
    run("""
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
own = TracerProvider()
trace.set_tracer_provider(own)
assert configure_tracing() is own
assert batch().trace_id
""")


def test_an_exporter_that_is_not_installed_is_named():
    code = "try: configure_tracing()\nexcept ValueError as error: print(error)"
    assert "exporter 'pigeon'" in run(code, OTEL_TRACES_EXPORTER="pigeon").stdout
    assert "not http/json" in run(code, OTEL_EXPORTER_OTLP_PROTOCOL="http/json").stdout
