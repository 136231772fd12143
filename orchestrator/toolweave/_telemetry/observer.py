"""What a batch tells telemetry. An observer changes nothing that it is shown."""

import logging
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from .._base.calls import Error
from .._base.log import logger
from .._planning.job import Job
from .._planning.records import CallRecord
from .summary import Summary

if TYPE_CHECKING:  # it imports OpenTelemetry, which a batch with no provider does without
    from .metrics import Metrics


class Observer:
    """Passes the events of one run of a batch to the metrics. `Spans` adds the trace.

    Args:
        metrics: None if there is no meter provider.
        leads: False if another process counts the batch, and this one only its calls.

    Attributes:
        trace_id: The trace's id, as 32 hex digits.
        recording: Whether the calls get spans.
        context: OpenTelemetry's, with the batch's span as the current one.
    """

    trace_id: str | None = None
    recording = False
    context: Any = None

    def __init__(self, metrics: "Metrics | None", leads: bool) -> None:
        self._metrics, self._leads = metrics, leads

    def ids(self, call: CallRecord) -> dict[str, str | None]:
        """What ties a log event to the call's span, or to the batch's if the call has none yet."""
        return {}

    def annotate(self, attributes: Mapping[str, Any]) -> None:
        """Add attributes to the batch's span."""

    def ran_elsewhere(self, job: Job, span_id: int) -> None:
        """Another process has the span of this job, to which the calls that use it are to link."""

    def entered(self, call: CallRecord, streaming: bool) -> None:
        """An attempt is about to call the tool. This runs in the attempt's own context."""
        if self._metrics is not None:
            self._metrics.entered(call)

    def retrying(self, call: CallRecord, error: Error, delay: float) -> None:
        """An attempt has failed, and another will follow in `delay` seconds."""
        if self._metrics is not None:
            self._metrics.retrying(call, error)

    def answered(self, call: CallRecord) -> None:
        """The call has its result."""
        # An answer from the journal was counted by the run that gave it.
        if self._metrics is not None and call.source != "journal":
            self._metrics.answered(call, self.context)

    def left(self, call: CallRecord) -> None:
        """The call is answered, and so is every earlier call that it conflicts with."""

    def finished(self, summary: Summary) -> None:
        """The batch has its results."""
        if self._metrics is not None and self._leads:
            self._metrics.finished(summary, self.context)


def complain(error: Exception, trace_id: str | None) -> None:
    """Log that the application's sampler or exporter raised. The batch goes on."""
    if log := logger("toolweave", logging.ERROR):
        log.error("tracing_failed", error=type(error).__name__, trace_id=trace_id)
