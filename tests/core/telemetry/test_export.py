"""`configure_tracing` sets global state, so each case is a process of its own."""

import json
import re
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


def test_a_disabled_sdk_needs_no_exporter_and_opens_no_port():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        run(
            "assert configure_tracing().force_flush() and batch().trace_id is None",
            OTEL_SDK_DISABLED=" TRUE",
            OTEL_EXPORTER_OTLP_PROTOCOL="http/json",
            OTEL_METRICS_EXPORTER="prometheus",
            OTEL_EXPORTER_PROMETHEUS_HOST="127.0.0.1",
            OTEL_EXPORTER_PROMETHEUS_PORT=str(taken.getsockname()[1]),
        )


def test_prometheus_is_scraped_beside_an_exporter_that_pushes(free_port):
    port = free_port()
    with collecting() as collector:
        done = run(
            "configure_tracing(); batch(3); from urllib.request import urlopen\n"
            f"print(urlopen('http://127.0.0.1:{port}/metrics').read().decode())",
            OTEL_TRACES_EXPORTER="otlp, otlp_proto_http,",
            OTEL_METRICS_EXPORTER="prometheus,otlp",
            OTEL_EXPORTER_OTLP_ENDPOINT=collector.url,
            OTEL_EXPORTER_PROMETHEUS_HOST="127.0.0.1",
            OTEL_EXPORTER_PROMETHEUS_PORT=str(port),
        )
    assert re.search(r'^toolweave_calls_total\{.*"echo".*\} 3\.0$', done.stdout, re.MULTILINE)
    assert "toolweave.calls" in {metric.name for metric in collector.metrics}
    assert [span.name for span in collector.spans].count("execute_batch") == 1


PLUG_INS = """
from opentelemetry.sdk.trace import id_generator, sampling

def sampler(argument):
    return sampling.ALWAYS_OFF if argument == "drop" else sampling.ALWAYS_ON

class Ids(id_generator.RandomIdGenerator):
    def generate_trace_id(self):
        return 7
"""


@pytest.mark.parametrize(
    ("variables", "printed"),
    [
        ({"OTEL_PYTHON_ID_GENERATOR": "Vendor"}, "True True"),
        ({"OTEL_TRACES_SAMPLER": "Vendor", "OTEL_TRACES_SAMPLER_ARG": "drop"}, "False False"),
        ({"OTEL_TRACES_SAMPLER": "traceidratio", "OTEL_TRACES_SAMPLER_ARG": "0"}, "False False"),
    ],
)
def test_samplers_and_ids_come_from_installed_packages(variables, printed, tmp_path):
    (tmp_path / "vendor.py").write_text(PLUG_INS)
    (metadata := tmp_path / "vendor-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: vendor\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(
        "[opentelemetry_traces_sampler]\nVendor = vendor:sampler\n"
        "[opentelemetry_id_generator]\nVendor = vendor:Ids\n"
    )
    code = (
        f"sys.path.append({str(tmp_path)!r})\n"
        "span = configure_tracing().get_tracer('app').start_span('request')\n"
        "print(span.is_recording(), span.get_span_context().trace_id == 7)"
    )
    assert run(code, OTEL_TRACES_EXPORTER="none", **variables).stdout.strip() == printed


def test_a_configuration_file_replaces_the_variables(tmp_path):
    file = tmp_path / "otel.json"
    with collecting() as collector:
        exporter = {"otlp_http": {"endpoint": f"{collector.url}/v1/traces"}}
        tracing = {"processors": [{"simple": {"exporter": exporter}}]}
        file.write_text(json.dumps({"file_format": "1.0", "tracer_provider": tracing}))
        variables = {"OTEL_CONFIG_FILE": str(file), "OTEL_TRACES_EXPORTER": "none"}
        without = (
            "sys.modules['opentelemetry.configuration'] = None\n"
            "try: configure_tracing()\nexcept ValueError as error: print(error)"
        )
        assert "needs opentelemetry-configuration" in run(without, **variables).stdout
        pytest.importorskip("opentelemetry.configuration", reason="it needs a recent SDK")
        run("configure_tracing(); batch()", **variables)
    assert [span.name for span in collector.spans] == ["execute_tool echo", "execute_batch"]
