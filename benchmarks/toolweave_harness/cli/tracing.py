"""The `--trace` option."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from ..files import InputError
from ..terminal import note

TraceOption = Annotated[
    bool,
    typer.Option(
        "--trace",
        help="Send a trace over OTLP/HTTP, as the OTEL_* variables say, and print its Jaeger link.",
    ),
]


@contextmanager
def traced(enabled: bool, command: str) -> Iterator[None]:
    """Put the batches that run inside under one span, send it, and print its link.

    Enter it outside the event loop: leaving waits up to two seconds for the collector.
    """
    if not enabled:
        yield
        return
    from opentelemetry.context import Context

    from toolweave import configure_tracing

    try:
        provider = configure_tracing(service_name="toolweave")
    except (ValueError, RuntimeError) as error:
        raise InputError(f"--trace: {error}") from None
    # The exporter logs every retry, and older SDKs a traceback. One note at the end says more.
    logging.getLogger("opentelemetry").setLevel(logging.CRITICAL)
    span = provider.get_tracer("toolweave").start_span(f"toolweave {command}", Context())
    recorded = span.is_recording()
    from opentelemetry.trace import use_span

    try:
        with use_span(span, True, record_exception=False, set_status_on_exception=False):
            yield
    finally:
        if not recorded or "otlp" not in (os.environ.get("OTEL_TRACES_EXPORTER") or "otlp").lower():
            note("No trace was sent: the OTEL_* variables turn tracing over OTLP off.", "yellow")
        elif provider.force_flush():
            page = os.environ.get("TOOLWEAVE_JAEGER_URL") or "http://localhost:16686"
            note(f"Trace: {page.rstrip('/')}/trace/{span.get_span_context().trace_id:032x}")
        else:
            note(
                "The trace was not delivered. Start a collector, or set"
                " OTEL_EXPORTER_OTLP_ENDPOINT to its OTLP/HTTP address (default"
                " http://localhost:4318).",
                "yellow",
            )
