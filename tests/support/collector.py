"""An OTLP/HTTP receiver on loopback, and a way to run a program that sends to it."""

import gzip
import os
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest


class Collector(ThreadingHTTPServer):
    def __init__(self, forward, status):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.forward, self.status = forward, status
        self.requests, self.resources, self.spans, self.metrics = [], [], [], []


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        collector = self.server
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.headers["Content-Encoding"] == "gzip":
            body = gzip.decompress(body)
        collector.requests.append((self.path, self.headers))
        if self.path.endswith("metrics"):
            for group in ExportMetricsServiceRequest.FromString(body).resource_metrics:
                collector.metrics += [m for scope in group.scope_metrics for m in scope.metrics]
        else:
            for group in ExportTraceServiceRequest.FromString(body).resource_spans:
                resource = plain(group.resource.attributes)
                spans = [span for scope in group.scope_spans for span in scope.spans]
                collector.resources.append(resource)
                collector.spans += spans
                if collector.forward:
                    collector.forward(resource, spans)
        self.send_response(collector.status)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass


def plain(attributes):
    return {one.key: getattr(one.value, one.value.WhichOneof("value")) for one in attributes}


@contextmanager
def collecting(forward=None, status=200):
    with Collector(forward, status) as collector:
        threading.Thread(target=collector.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield collector
        finally:
            collector.shutdown()


def environment(**variables):
    """This process's, without whatever would send a test's telemetry somewhere else."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith("OTEL_")}
    return {**kept, "NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1", **variables}
