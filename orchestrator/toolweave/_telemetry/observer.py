"""Passes a batch's events to its spans and to the metrics. It changes nothing that it is shown."""

import logging
from collections.abc import Mapping
from contextvars import Context
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from .._base.calls import Error
from .._base.log import logger
from .._planning.job import Job
from .._planning.records import BatchInfo, CallRecord
from .summary import Summary

if TYPE_CHECKING:  # these import OpenTelemetry, which a batch with no provider does without
    from .metrics import Metrics
    from .spans import Spans


@lru_cache(maxsize=16)
def _tracing(provider: Any) -> "tuple[type[Spans], Any]":
    from .spans import Spans

    return Spans, provider.get_tracer("toolweave")


@lru_cache(maxsize=16)
def _metrics_of(provider: Any) -> "Metrics":
    from .metrics import Metrics

    return Metrics(provider.get_meter("toolweave"))


class Observer:
    """Watches one run of a batch. If the application's sampler or exporter raises, the run goes on.

    Args:
        batch: The batch.
        traces: A tracer provider, or None.
        meters: A meter provider, or None.
        context: The context variables of the batch's tasks. Its span is made the current one there.
        name: What to call that span.
        part_of: If another process leads the batch, the W3C headers of its span there, which are
            empty if it has none. That process counts the batch, and this one only its calls.

    Attributes:
        trace_id: The trace's id, as 32 hex digits.
        recording: Whether the calls get spans.
    """

    trace_id: str | None = None
    recording = False
    _spans: "Spans | None" = None

    def __init__(
        self,
        batch: BatchInfo,
        traces: Any,
        meters: Any,
        context: Context,
        name: str,
        part_of: Mapping[str, str] | None = None,
    ) -> None:
        self._leads = part_of is None
        self._metrics = None if meters is None else _metrics_of(meters)
        if traces is not None:
            try:
                kind, tracer = _tracing(traces)
                self._spans = spans = kind(tracer, batch, context, name, part_of)
            except Exception as error:
                self._complain(error)
            else:
                self.trace_id, self.recording = spans.trace_id, spans.recording

    def ids(self, call: CallRecord) -> dict[str, str | None]:
        """What ties a log event to the call's span, or to the batch's if the call has none yet."""
        if self._spans is None or self.trace_id is None:
            return {}
        return {"trace_id": self.trace_id, "span_id": self._spans.span_id(call)}

    def annotate(self, attributes: Mapping[str, Any]) -> None:
        """Add attributes to the batch's span."""
        if self._spans is not None:
            self._spans.annotate(attributes)

    def ran_elsewhere(self, job: Job, span_id: int) -> None:
        """Another process has the span of this job, to which the calls that use it are to link."""
        if self._spans is not None:
            self._spans.ran_elsewhere(job, span_id)

    def entered(self, call: CallRecord, streaming: bool) -> None:
        """An attempt is about to call the tool. This runs in the attempt's own context."""
        if self._metrics is not None:
            self._metrics.entered(call)
        if self._spans is not None and self.recording:
            try:
                self._spans.entered(call, streaming)
            except Exception as error:
                self._complain(error)

    def retrying(self, call: CallRecord, error: Error, delay: float) -> None:
        """An attempt has failed, and another will follow in `delay` seconds."""
        if self._metrics is not None:
            self._metrics.retrying(call, error)
        if self._spans is not None and self.recording:
            self._spans.retrying(call, error, delay)

    def answered(self, call: CallRecord) -> None:
        """The call has its result."""
        # An answer from the journal was counted by the run that gave it.
        if self._metrics is not None and call.source != "journal":
            self._metrics.answered(call, self._spans and self._spans.context)
        if self._spans is not None and self.recording:
            self._spans.answered(call)

    def left(self, call: CallRecord) -> None:
        """The call is answered, and so is every earlier call that it conflicts with."""
        if self._spans is not None and self.recording:
            try:
                self._spans.left(call)
            except Exception as error:
                self._complain(error)

    def finished(self, summary: Summary) -> None:
        """The batch has its results."""
        if self._metrics is not None and self._leads:
            self._metrics.finished(summary, self._spans and self._spans.context)
        if self._spans is not None and self.recording:
            try:
                self._spans.finished(summary)
            except Exception as error:
                self._complain(error)

    def _complain(self, error: Exception) -> None:
        if log := logger("toolweave", logging.ERROR):
            log.error("tracing_failed", error=type(error).__name__, trace_id=self.trace_id)
