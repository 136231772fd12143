"""The providers behind `configure_tracing`.

The SDK waits up to half a minute for a collector that is down, at every exit, and its `force_flush`
neither keeps to a timeout nor says whether anything arrived. These providers do both.
"""

import os
import secrets
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from importlib.metadata import entry_points
from typing import Any

from opentelemetry import metrics, trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader
from opentelemetry.sdk.resources import SERVICE_NAME, Resource
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult
from opentelemetry.sdk.trace.id_generator import RandomIdGenerator

_PATIENCE = 2.0
"""Seconds to wait for a collector that is taking nothing."""

_QUEUE = 16_384
"""A batch hands over all its spans at once, and the SDK's 2,048 would not hold the largest."""

_PROTOCOLS = {"http/protobuf": "otlp_proto_http", "grpc": "otlp_proto_grpc"}


def install(service_name: str | None) -> TracerProvider:
    current = trace.get_tracer_provider()
    if isinstance(current, TracerProvider):
        return current
    if not isinstance(current, trace.ProxyTracerProvider):
        raise RuntimeError(f"the global tracer provider is already a {type(current).__name__}")
    resource = Resource.create()
    if service_name and str(resource.attributes[SERVICE_NAME]).startswith("unknown_service"):
        resource = resource.merge(Resource({SERVICE_NAME: service_name}))
    # Jaeger, which is what usually listens at the default address, takes no metrics.
    addressed = _setting("EXPORTER_OTLP_METRICS_ENDPOINT") or _setting("EXPORTER_OTLP_ENDPOINT")
    unmetered = type(metrics.get_meter_provider()).__module__.startswith(metrics.__name__)
    meter_exporters = _exporters("metrics", "otlp" if addressed else "none") if unmetered else []
    provider = _Provider(resource, _exporters("traces", "otlp"), meter_exporters)
    trace.set_tracer_provider(provider)
    if provider.meters is not None:
        metrics.set_meter_provider(provider.meters)
    return provider


def _setting(name: str) -> str:
    return os.environ.get(f"OTEL_{name.upper()}", "").strip().lower()


def _exporters(signal: str, default: str) -> list[Any]:
    found = []
    for name in map(str.strip, (_setting(f"{signal}_EXPORTER") or default).split(",")):
        if name == "otlp":
            own = _setting(f"EXPORTER_OTLP_{signal}_PROTOCOL")
            protocol = own or _setting("EXPORTER_OTLP_PROTOCOL") or "http/protobuf"
            if protocol not in _PROTOCOLS:
                raise ValueError(f"the OTLP protocol must be http/protobuf or grpc, not {protocol}")
            name = _PROTOCOLS[protocol]
        if name != "none":
            points = entry_points(group=f"opentelemetry_{signal}_exporter", name=name)
            if not points:
                raise ValueError(
                    f"the OTEL_* variables ask for the {signal} exporter '{name}', which is not"
                    f" installed; it may be in opentelemetry-exporter-{name.replace('_', '-')}"
                )
            found.append(points[name].load()())
    return found


class _Counted(SpanExporter):
    def __init__(self, inner: SpanExporter) -> None:
        self._inner = inner
        self.delivered = self.lost = 0

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        result = SpanExportResult.FAILURE
        try:
            result = self._inner.export(spans)
            return result
        finally:
            if result is SpanExportResult.SUCCESS:
                self.delivered += len(spans)
            else:
                self.lost += len(spans)

    def shutdown(self) -> None:
        self._inner.shutdown()


class _Ids(RandomIdGenerator):
    """The SDK draws on `random`, so a program that seeds it would repeat its trace ids."""

    def generate_trace_id(self) -> int:
        return secrets.randbits(128) or 1

    def generate_span_id(self) -> int:
        return secrets.randbits(64) or 1


class _Provider(TracerProvider):
    meters: MeterProvider | None = None

    def __init__(self, resource: Resource, for_spans: list[Any], for_metrics: list[Any]) -> None:
        super().__init__(resource=resource, id_generator=_Ids())
        self._exporters = [_Counted(exporter) for exporter in for_spans]
        self._lost = 0
        self._stuck: threading.Thread | None = None
        for exporter in self._exporters:
            size = None if _setting("BSP_MAX_QUEUE_SIZE") else _QUEUE
            self.add_span_processor(BatchSpanProcessor(exporter, max_queue_size=size))
        if for_metrics:
            readers = [PeriodicExportingMetricReader(exporter) for exporter in for_metrics]
            self.meters = MeterProvider(readers, resource, shutdown_on_exit=False)
        self._stand_by()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._stand_by)

    def _stand_by(self) -> None:
        """Start the threads that will shut down, because early Python 3.12 starts none at exit."""
        self._closing = closing = threading.Event()

        def close(shutdown: Callable[[], object]) -> None:
            closing.wait()
            shutdown()

        work = [super().shutdown, *([self.meters.shutdown] if self.meters else [])]
        self._closers = [_in_background(partial(close, shutdown)) for shutdown in work]

    def force_flush(self, timeout_millis: int = 30_000) -> bool:
        """Whether every span that ended since the last flush was delivered."""
        done = self._wait_for([_in_background(super().force_flush)], timeout_millis / 1000)
        before, self._lost = self._lost, sum(exporter.lost for exporter in self._exporters)
        return done and before == self._lost

    def shutdown(self) -> None:
        self._closing.set()
        if self._stuck is None or not self._stuck.is_alive():  # else it has had its two seconds
            self._wait_for(self._closers, 30)

    def _wait_for(self, threads: list[threading.Thread], seconds: float) -> bool:
        """Wait for as long as spans keep arriving."""
        deadline = time.monotonic() + seconds
        for thread in threads:
            while thread.is_alive():
                before, left = self._delivered(), deadline - time.monotonic()
                thread.join(max(0, min(_PATIENCE, left)))
                if thread.is_alive() and left <= _PATIENCE:
                    return False
                if thread.is_alive() and self._delivered() == before:
                    self._stuck = thread
                    return False
        return True

    def _delivered(self) -> int:
        return sum(exporter.delivered for exporter in self._exporters)


def _in_background(work: Callable[[], object]) -> threading.Thread:
    thread = threading.Thread(target=work, name="toolweave telemetry", daemon=True)
    thread.start()
    return thread
