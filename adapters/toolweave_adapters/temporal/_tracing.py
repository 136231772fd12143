"""Hangs the spans of a batch's calls, on whichever workers they run, under its client's span."""

from contextvars import ContextVar
from typing import Any

from opentelemetry import trace
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

_BATCH: ContextVar[trace.Span | None] = ContextVar("toolweave_batch_span", default=None)


class _ClientSpan(trace.NonRecordingSpan):
    """Only the client writes to it, but if it is sampled, the calls under it are recorded."""

    def is_recording(self) -> bool:
        return self.get_span_context().trace_flags.sampled


def current_headers() -> dict[str, str]:
    headers: dict[str, str] = {}
    TraceContextTextMapPropagator().inject(headers)
    return headers


def continue_trace(headers: dict[str, str]) -> None:
    """For the rest of this activity, the batch's span is the one that the headers name."""
    ids = trace.get_current_span(TraceContextTextMapPropagator().extract(headers))
    _BATCH.set(_ClientSpan(ids.get_span_context()) if headers else None)


def sibling(span_id: int | None) -> trace.Span | None:
    """The span of another call of the batch, to link to."""
    if not span_id or (batch := _BATCH.get()) is None:
        return None
    trace_id = batch.get_span_context().trace_id
    return trace.NonRecordingSpan(trace.SpanContext(trace_id, span_id, is_remote=True))


class Continuing:
    """A tracer provider, and its tracer, that give the core the client's span for a new batch's."""

    def __init__(self, provider: trace.TracerProvider | None) -> None:
        self._tracer = trace.get_tracer("toolweave", tracer_provider=provider)

    def get_tracer(self, name: str) -> "Continuing":
        return self

    def start_span(self, name: str, *arguments: Any, **options: Any) -> trace.Span:
        if name == "execute_batch" and (batch := _BATCH.get()) is not None:
            return batch
        return self._tracer.start_span(name, *arguments, **options)
