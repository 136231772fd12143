"""A real Jaeger on loopback.

The packaged build is older than OTLP, so spans reach it through a bridge that rewrites them in
Thrift's binary protocol, with the field numbers of jaeger.thrift.
"""

import subprocess
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from struct import pack

import httpx

from support.collector import collecting, environment, plain

BOOL, DOUBLE, I32, I64, STRING, STRUCT, LIST = 2, 4, 8, 10, 11, 12, 15
FOLLOWS_FROM, STATUS_ERROR = 1, 2
_LISTENERS = (
    "admin.http.host-port",
    "collector.grpc-server.host-port",
    "collector.http-server.host-port",
    "http-server.host-port",
    "processor.jaeger-binary.server-host-port",
    "processor.jaeger-compact.server-host-port",
    "processor.zipkin-compact.server-host-port",
    "query.grpc-server.host-port",
    "query.http-server.host-port",
)


def _encode(kind, value):
    if kind == STRUCT:
        fields = (pack(">bh", of, number) + _encode(of, inner) for number, of, inner in value)
        return b"".join(fields) + b"\0"
    if kind == LIST:
        return pack(">bi", STRUCT, len(value)) + b"".join(_encode(STRUCT, one) for one in value)
    if kind == STRING:
        return pack(">i", len(value.encode())) + value.encode()
    return pack({BOOL: ">?", DOUBLE: ">d", I32: ">i", I64: ">Q"}[kind], value)


def _tags(facts):
    kinds = {str: (0, STRING), float: (1, DOUBLE), bool: (2, BOOL), int: (3, I64)}
    return [
        [(1, STRING, key), (2, I32, tag_type), (3 + tag_type, kind, value)]
        for key, value in facts.items()
        for tag_type, kind in [kinds[type(value)]]
    ]


def _ids(of, first):
    parts = of.trace_id[8:], of.trace_id[:8], of.span_id
    return [(number, I64, int.from_bytes(part)) for number, part in enumerate(parts, first)]


def _span(span):
    facts = plain(span.attributes) | ({"error": True} if span.status.code == STATUS_ERROR else {})
    logs = [
        [
            (1, I64, event.time_unix_nano // 1000),
            (2, LIST, _tags({"event": event.name, **plain(event.attributes)})),
        ]
        for event in span.events
    ]
    return [
        *_ids(span, 1),
        (4, I64, int.from_bytes(span.parent_span_id)),
        (5, STRING, span.name),
        (6, LIST, [[(1, I32, FOLLOWS_FROM), *_ids(link, 2)] for link in span.links]),
        (7, I32, 1),
        (8, I64, span.start_time_unix_nano // 1000),
        (9, I64, (span.end_time_unix_nano - span.start_time_unix_nano) // 1000),
        (10, LIST, _tags(facts)),
        (11, LIST, logs),
    ]


def _eventually(attempt):
    deadline = time.monotonic() + 30
    while time.monotonic() < deadline:
        with suppress(httpx.HTTPError):
            if found := attempt():
                return found
        time.sleep(0.05)
    raise TimeoutError("Jaeger did not give the answer in time")


@dataclass
class Jaeger:
    page: str
    client: httpx.Client
    bridge: object

    @property
    def environment(self):
        endpoint = f"{self.bridge.url}/v1/traces"
        return environment(
            OTEL_EXPORTER_OTLP_TRACES_ENDPOINT=endpoint, TOOLWEAVE_JAEGER_URL=self.page
        )

    def spans(self, trace_id):
        """As its query API gives them, once it has stored all that were sent."""
        sent = sum(span.trace_id.hex() == trace_id for span in self.bridge.spans)

        def stored():
            response = self.client.get(f"{self.page}/api/traces/{trace_id}").raise_for_status()
            spans = response.json()["data"][0]["spans"]
            return spans if len(spans) == sent else None

        return _eventually(stored)


@contextmanager
def running(program, free_port):
    # Every listener is named, because the defaults are on all interfaces.
    at = {name: f"127.0.0.1:{free_port()}" for name in _LISTENERS}
    at["reporter.grpc.host-port"] = at["collector.grpc-server.host-port"]
    page = f"http://{at['query.http-server.host-port']}"
    intake = f"http://{at['collector.http-server.host-port']}/api/traces"
    server = subprocess.Popen(
        [program, "--log-level=error", *(f"--{name}={address}" for name, address in at.items())],
        env=environment(JAEGER_DISABLED="true", SPAN_STORAGE_TYPE="memory"),
    )

    def forward(resource, spans):
        process = [(1, STRING, resource["service.name"])]
        batch = _encode(STRUCT, [(1, STRUCT, process), (2, LIST, list(map(_span, spans)))])
        headers = {"Content-Type": "application/x-thrift"}
        client.post(intake, content=batch, headers=headers).raise_for_status()

    try:
        with httpx.Client(trust_env=False) as client, collecting(forward) as bridge:
            _eventually(lambda: client.get(f"{page}/api/services").is_success)
            yield Jaeger(page, client, bridge)
    finally:
        server.terminate()
        server.wait()
