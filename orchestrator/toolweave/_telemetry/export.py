"""The providers behind `configure_tracing`, set up from the `OTEL_*` variables.

The SDK's own set-up from those variables is private, so the variables that name a plug-in are read
here. The SDK's classes read the rest.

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
from opentelemetry.sdk.metrics.export import MetricReader, PeriodicExportingMetricReader
from opentelemetry.sdk.resources import SERVICE_NAME, Resource
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider, sampling
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult
from opentelemetry.sdk.trace.id_generator import IdGenerator, RandomIdGenerator

_STALL_SECONDS = 2.0
"""How long to wait for a collector that is taking nothing."""

_QUEUE_SIZE = 16_384
"""A batch may hand over all its spans at once, and the SDK's 2,048 would not hold the largest."""

_OTLP_EXPORTERS = {"http/protobuf": "otlp_proto_http", "grpc": "otlp_proto_grpc"}


def install(service_name: str | None) -> TracerProvider:
    """Set the global providers unless they are set, and return the one for spans."""
    current = trace.get_tracer_provider()
    if isinstance(current, TracerProvider):
        return current
    if not isinstance(current, trace.ProxyTracerProvider):
        raise RuntimeError(f"the global tracer provider is already a {type(current).__name__}")
    if path := _setting("CONFIG_FILE"):
        return _install_from_file(path)
    if _setting("SDK_DISABLED").lower() == "true":
        # It records nothing, so no exporter has to be installed, and none may open a port.
        provider = TracerProvider()
    else:
        provider = _from_variables(service_name)
    trace.set_tracer_provider(provider)
    return provider


def _install_from_file(path: str) -> TracerProvider:
    """A configuration file replaces every other variable."""
    try:
        from opentelemetry.configuration import configure_sdk, load_config_file
    except ImportError as error:
        raise ValueError("OTEL_CONFIG_FILE needs opentelemetry-configuration installed") from error
    configure_sdk(load_config_file(path))
    provider = trace.get_tracer_provider()
    if isinstance(provider, TracerProvider):
        return provider
    return TracerProvider(sampling.ALWAYS_OFF)  # the file turns tracing off


def _from_variables(service_name: str | None) -> TracerProvider:
    resource = Resource.create()
    if service_name and str(resource.attributes[SERVICE_NAME]).startswith("unknown_service"):
        resource = resource.merge(Resource({SERVICE_NAME: service_name}))
    # Every plug-in is found before any is started, so that a wrong name leaves no port open.
    sampler, ids = _sampler(), _id_generator()
    span_exporters, metric_exporters = _exporters("traces", "otlp"), _metric_exporters()
    meters = None
    if metric_exporters:
        readers = [_as_reader(make()) for make in metric_exporters]
        meters = MeterProvider(readers, resource, shutdown_on_exit=False)
        metrics.set_meter_provider(meters)
    return _Provider(resource, sampler, ids, [make() for make in span_exporters], meters)


def _setting(name: str) -> str:
    return os.environ.get(f"OTEL_{name.upper()}", "").strip()


def _plug_in(kind: str, name: str) -> Any:
    """What an installed package offers under this name, or None."""
    for point in entry_points(group=f"opentelemetry_{kind}"):
        if point.name.lower() == name.lower():
            return point.load()
    return None


def _sampler() -> sampling.Sampler | None:
    """A sampler from another package. The provider knows the SDK's own, and warns of any other."""
    make = _plug_in("traces_sampler", name) if (name := _setting("TRACES_SAMPLER")) else None
    if make is None or make.__module__ == sampling.__name__:
        return None
    sampler: sampling.Sampler = make(os.environ.get("OTEL_TRACES_SAMPLER_ARG"))
    return sampler


def _id_generator() -> IdGenerator:
    if not (name := _setting("PYTHON_ID_GENERATOR")):
        return _UnseededIds()
    make: type[IdGenerator] | None = _plug_in("id_generator", name)
    if make is None:
        raise ValueError(f"OTEL_PYTHON_ID_GENERATOR asks for '{name}', which is not installed")
    return make()


def _metric_exporters() -> list[Callable[[], Any]]:
    if not type(metrics.get_meter_provider()).__module__.startswith(metrics.__name__):
        return []  # the application has set a provider of its own
    # Jaeger, which is what usually listens at the default address, takes no metrics.
    addressed = _setting("EXPORTER_OTLP_METRICS_ENDPOINT") or _setting("EXPORTER_OTLP_ENDPOINT")
    return _exporters("metrics", "otlp" if addressed else "none")


def _as_reader(exporter: Any) -> MetricReader:
    """An exporter that is polled, as Prometheus's is, is a reader already."""
    if isinstance(exporter, MetricReader):
        return exporter
    return PeriodicExportingMetricReader(exporter)


def _exporters(signal: str, default: str) -> list[Callable[[], Any]]:
    found = {}
    for name in map(str.strip, (_setting(f"{signal}_EXPORTER") or default).lower().split(",")):
        if name in ("", "none"):
            continue
        if name == "otlp":
            own = _setting(f"EXPORTER_OTLP_{signal}_PROTOCOL")
            protocol = (own or _setting("EXPORTER_OTLP_PROTOCOL") or "http/protobuf").lower()
            if protocol not in _OTLP_EXPORTERS:
                raise ValueError(f"the OTLP protocol must be http/protobuf or grpc, not {protocol}")
            name = _OTLP_EXPORTERS[protocol]
        found[name] = _plug_in(f"{signal}_exporter", name)
        if found[name] is None:
            raise ValueError(
                f"the OTEL_* variables ask for the {signal} exporter '{name}', which is not"
                f" installed; it may be in opentelemetry-exporter-{name.replace('_', '-')}"
            )
    return list(found.values())


class _Counted(SpanExporter):
    """Counts the spans that another exporter delivers and loses."""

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


class _UnseededIds(RandomIdGenerator):
    """The SDK draws on `random`, so a program that seeds it would repeat its trace ids."""

    def generate_trace_id(self) -> int:
        return secrets.randbits(128) or 1

    def generate_span_id(self) -> int:
        return secrets.randbits(64) or 1


class _Provider(TracerProvider):
    """A tracer provider whose flush and shutdown give up on a collector that takes nothing."""

    def __init__(
        self,
        resource: Resource,
        sampler: sampling.Sampler | None,
        ids: IdGenerator,
        exporters: list[SpanExporter],
        meters: MeterProvider | None,
    ) -> None:
        super().__init__(sampler, resource, id_generator=ids)
        self._exporters = [_Counted(exporter) for exporter in exporters]
        self._meters = meters
        self._lost = 0
        self._stuck: threading.Thread | None = None
        for exporter in self._exporters:
            size = None if _setting("BSP_MAX_QUEUE_SIZE") else _QUEUE_SIZE
            self.add_span_processor(BatchSpanProcessor(exporter, max_queue_size=size))
        self._start_closers()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._start_closers)

    def _start_closers(self) -> None:
        """Start the threads that will shut down, because early Python 3.12 starts none at exit."""
        self._closing = closing = threading.Event()

        def close(shutdown: Callable[[], object]) -> None:
            closing.wait()
            shutdown()

        work = [super().shutdown, *([self._meters.shutdown] if self._meters else [])]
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
                thread.join(max(0, min(_STALL_SECONDS, left)))
                if thread.is_alive() and left <= _STALL_SECONDS:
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
