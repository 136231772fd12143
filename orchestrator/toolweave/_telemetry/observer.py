"""What a batch tells OpenTelemetry. While no provider is set, none of that is even imported."""

import logging
import os
import sys
import time
from collections.abc import Callable
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any

from .._base.calls import Error, Results
from .._base.log import logger
from .._planning.job import Job

if TYPE_CHECKING:
    from .._execution.run import Run
    from .metrics import Metrics
    from .spans import Spans


_TRACES = "opentelemetry.trace", "get_tracer_provider", "_TRACER_PROVIDER"
_METERS = "opentelemetry.metrics._internal", "get_meter_provider", "_METER_PROVIDER"
_NAMED = any(f"OTEL_PYTHON{variable}" in os.environ for _, _, variable in (_TRACES, _METERS))


def trace_for(run: "Run") -> "Trace | None":
    traces = _provider(run.host.tracer_provider, _TRACES)
    meters = _provider(run.host.meter_provider, _METERS)
    return None if traces is None and meters is None else Trace(run, traces, meters)


def _provider(given: Any, where: tuple[str, str, str]) -> Any:
    """The host's provider or else the global one, unless it is one of the API's own stand-ins."""
    api, getter, variable = where
    if given is None:
        module = sys.modules.get(api)
        # While no provider is set the getter searches the environment, which would take a tenth
        # of a small batch's time.
        if not _NAMED and getattr(module, variable, module) is None:
            return None
        if (get := getattr(module, getter, None)) is None:
            return None
        given = get()
    return None if type(given).__module__.startswith(api) else given


@lru_cache(maxsize=16)
def _spans_of(provider: Any) -> "Callable[[Run], Spans]":
    from .spans import Spans

    return partial(Spans, provider.get_tracer("toolweave"))


@lru_cache(maxsize=16)
def _metrics_of(provider: Any) -> "Metrics":
    from .metrics import Metrics

    return Metrics(provider.get_meter("toolweave"))


class Trace:
    """Passes a batch's events to its spans and to the metrics.

    Starting a span runs the host's sampler. If that raises, the batch goes on.

    Attributes:
        id: The trace's id, as 32 hex digits.
    """

    id: str | None = None
    _spans: "Spans | None" = None
    _recording: "Spans | None" = None

    def __init__(self, run: "Run", traces: Any, meters: Any) -> None:
        self._run = run
        self._began = time.time()
        self._metrics = None if meters is None else _metrics_of(meters)
        if traces is not None:
            try:
                self._spans = spans = _spans_of(traces)(run)
            except Exception as error:
                self._complain(error)
            else:
                self.id = spans.trace_id
                self._recording = spans if spans.recording else None

    def ids(self, job: Job) -> dict[str, str | None]:
        """What ties a log event to the job's span, or to the batch's if the job has not started."""
        if self._spans is None or self.id is None:
            return {}
        return {"trace_id": self.id, "span_id": self._spans.span_id(job)}

    def enter(self, job: Job) -> None:
        """An attempt is about to call the tool, in a context of its own."""
        if self._metrics is not None:
            self._metrics.enter(job)
        if self._recording is not None:
            try:
                self._recording.enter(job)
            except Exception as error:
                self._complain(error)

    def retry(self, job: Job, error: Error, delay: float) -> None:
        if self._metrics is not None:
            self._metrics.retry(job, error)
        if self._recording is not None:
            self._recording.retry(job, error, delay)

    def end(self, job: Job) -> None:
        """The job has its result."""
        assert job.result is not None
        # An earlier run of this batch gave this answer, and has reported it.
        replayed = self._run.keyed and job.outcome is None and job.result.timestamp < self._began
        if self._metrics is not None and not replayed:
            self._metrics.end(job, self._spans and self._spans.context)
        if self._recording is not None:
            self._recording.end(job, replayed)

    def finish(self, results: Results) -> None:
        if self._metrics is not None:
            self._metrics.finish(self._run, self._spans and self._spans.context)
        if self._recording is not None:
            try:
                self._recording.finish(results)
            except Exception as error:
                self._complain(error)

    def _complain(self, error: Exception) -> None:
        if log := logger("toolweave", logging.ERROR):
            log.error("tracing_failed", error=type(error).__name__, trace_id=self.id)
