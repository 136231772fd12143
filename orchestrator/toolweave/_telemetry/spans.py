"""A batch's spans: one for the batch, and one for each call.

A call's span starts with its first attempt, so that the tool's own spans nest under it. It ends
with the time of the call's answer, and is handed over once the call has left the scheduler's
table: only then are its edges certain, since a call can be answered before those ahead of it have
started.

Only the ids of a span that has been handed over are kept. A span is a dozen objects, and a large
batch that held them all would bring on a collection of the application's whole heap.
"""

from collections.abc import Mapping, Sequence
from contextvars import Context
from time import time_ns
from typing import TYPE_CHECKING, Any

from opentelemetry.context import attach
from opentelemetry.trace import (
    NonRecordingSpan,
    Span,
    SpanContext,
    StatusCode,
    Tracer,
    get_current_span,
    set_span_in_context,
)
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from .._base.calls import Error
from .._base.text import well_formed
from .._planning.edges import Edge, describe_edge
from .._planning.job import Job
from .._planning.records import BatchInfo, CallRecord
from .._scheduling.step import Step
from . import attributes, content
from .critical_path import NOTICEABLE, bottleneck, describe_path, gaps_before, label, tool_name
from .links import MAX_LINKS, Links
from .observer import Observer, complain
from .summary import Summary

if TYPE_CHECKING:
    from .metrics import Metrics


class _Traced:
    """What is kept of one call. Times are in nanoseconds of Unix time.

    Attributes:
        span: From its start until it is handed over.
        ids: Those of the span, once it has been handed over.
        edges: Those into the call, while its span is held back.
        backoffs: When each wait for a retry began, and its seconds.
        arguments: Those that the call began with, if content is recorded.
    """

    span: Span | None = None
    ids: SpanContext | None = None
    started = ended = 0
    edges: Sequence[Edge] | None = None
    backoffs: Sequence[tuple[int, float]] = ()
    arguments: Any = None

    def __init__(self, call: CallRecord) -> None:
        self.call = call


class Spans(Observer):
    """An observer that also makes spans. `observe` describes its arguments."""

    _streamed = False
    _last: _Traced | None = None
    _handed_over = 0

    def __init__(
        self,
        metrics: "Metrics | None",
        tracer: Tracer,
        batch: BatchInfo,
        variables: Context,
        name: str,
        part_of: Mapping[str, str] | None,
    ) -> None:
        Observer.__init__(self, metrics, part_of is None)
        self._batch = batch
        self._tracer = tracer
        self._records_content = batch.config.record_content
        self._began = time_ns()
        if part_of:  # this span only names the other process's, and records nothing itself
            span = get_current_span(TraceContextTextMapPropagator().extract(part_of))
            self.recording = span.get_span_context().trace_flags.sampled
        else:
            span = tracer.start_span(name, start_time=self._began)
            self.recording = span.is_recording()
        self._span = span
        self.context = set_span_in_context(span)
        variables.run(attach, self.context)
        ids = span.get_span_context()
        self.trace_id = ids.trace_id.to_bytes(16).hex() if ids.is_valid else None
        self._calls: dict[Job, _Traced] = {}
        self._steps: dict[Step, _Traced] = {}
        self._parents: dict[Job, Span] = {}
        self._elsewhere: dict[Job, SpanContext] = {}
        self._links = Links()

    def ids(self, call: CallRecord) -> dict[str, str | None]:
        if self.trace_id is None:
            return {}
        traced = self._calls.get(call.job)
        ids = self._ids_of(traced) if traced and traced.started else self._span.get_span_context()
        return {"trace_id": self.trace_id, "span_id": f"{ids.span_id:016x}"}

    def annotate(self, attributes: Mapping[str, Any]) -> None:
        self._span.set_attributes(attributes)

    def ran_elsewhere(self, job: Job, span_id: int) -> None:
        trace_id = self._span.get_span_context().trace_id
        self._elsewhere[job] = SpanContext(trace_id, span_id, is_remote=True)

    def entered(self, call: CallRecord, streaming: bool) -> None:
        """Make the call's span the current one."""
        if self._metrics is not None:
            super().entered(call, streaming)
        if not self.recording:
            return
        traced = self._calls.get(call.job) or self._add(call)
        if streaming:
            self._streamed = True
        try:
            attach(set_span_in_context(traced.span or self._start(traced, time_ns()), self.context))
            if self._records_content and traced.arguments is None:  # before the tool changes them
                traced.arguments = self._batch.secrets.resolved(call.job)
        except Exception as error:
            complain(error, self.trace_id)

    def retrying(self, call: CallRecord, error: Error, delay: float) -> None:
        """Add a `retry` event to the call's span."""
        super().retrying(call, error, delay)
        if (traced := self._calls.get(call.job)) is not None and traced.span is not None:
            facts = {"toolweave.attempt": call.attempts, "toolweave.backoff": delay}
            traced.span.add_event("retry", {"error.type": error.code, **facts})
            traced.backoffs = [*traced.backoffs, (time_ns(), delay)]

    def answered(self, call: CallRecord) -> None:
        """Note when the call's span is to end."""
        if self._metrics is not None:
            super().answered(call)
        if self.recording:
            self._last = traced = self._calls.get(call.job) or self._add(call)
            traced.ended = time_ns()
            if call.waited and "turn" in call.waited:
                self._streamed = True

    def left(self, call: CallRecord) -> None:
        """Hand the call's span over, unless there may be more to put on it."""
        if not self.recording:
            return
        try:
            traced, edges = self._calls[call.job], self._links.into(call)
            # A secret may show only in a later call, and a driver may yet add to its attributes.
            if (self._records_content and self._batch.has_secrets) or (
                call.attributes and "toolweave.early" in call.attributes
            ):
                traced.edges = edges
            else:
                self._hand_over(traced, edges)
        except Exception as error:
            complain(error, self.trace_id)

    def finished(self, summary: Summary) -> None:
        """End the spans that are still open, and the batch's."""
        if self._metrics is not None:
            super().finished(summary)
        if self.recording:
            try:
                self._end_batch(summary)
            except Exception as error:
                complain(error, self.trace_id)

    def _end_batch(self, summary: Summary) -> None:
        now, span, last = time_ns(), self._span, self._last
        if self._handed_over < len(self._calls):
            self._hand_over_the_rest()
        if last is not None and last.call.step.after is None and not last.call.items:
            path, described = [last.call], label(last.call.job)
        else:
            path = self._critical_path()
            described = describe_path(path)
        facts: dict[str, Any] = {
            "toolweave.batch.id": self._batch.id,
            "toolweave.batch.calls": summary.calls,
            "toolweave.batch.failed": summary.failed,
            "toolweave.critical_path": described,
        }
        if summary.pending:
            facts["toolweave.batch.pending"] = summary.pending
        if summary.seconds > NOTICEABLE:
            facts["toolweave.batch.bottleneck"] = bottleneck(path, self._streamed)
            self._name_gaps(path)
            for call in path[:MAX_LINKS]:
                span.add_link(self._ids_of(self._calls[call.job]), {"toolweave.edge": "critical"})
        if summary.error is not None:
            facts["error.type"] = summary.error
            span.set_status(StatusCode.ERROR)
        span.set_attributes(facts)
        span.end(now)

    def _add(self, call: CallRecord) -> _Traced:
        traced = self._calls[call.job] = self._steps[call.step] = _Traced(call)
        return traced

    def _ids_of(self, traced: _Traced) -> SpanContext:
        return traced.ids or (traced.span or self._start_unrun(traced)).get_span_context()

    def _start_unrun(self, traced: _Traced) -> Span:
        """A call that never ran takes no time, unless it waited for an identical one's value."""
        at, call = traced.ended or time_ns(), traced.call
        if call.source == "cache":
            at = min(self._began + int(call.since * 1e9), at)
        return self._start(traced, at)

    def _start(self, traced: _Traced, at: int) -> Span:
        job, context = traced.call.job, self.context
        if traced.call.items is not None:
            span = self._start_each(job, at)
        else:
            if job.parent is not None:
                context = set_span_in_context(self._start_each(job.parent, at), context)
            facts = attributes.at_start(job)
            name = "execute_tool " + facts["gen_ai.tool.name"]
            span = self._tracer.start_span(name, context, attributes=facts, start_time=at)
        traced.span, traced.started = span, at
        return span

    def _start_each(self, job: Job, at: int) -> Span:
        if job not in self._parents:
            facts, name = attributes.at_start(job), f"execute_each {tool_name(job)}"
            del facts["gen_ai.operation.name"]  # or whoever counts those would count one too many
            span = self._tracer.start_span(name, self.context, attributes=facts, start_time=at)
            self._parents[job] = span
        return self._parents[job]

    def _hand_over(self, traced: _Traced, edges: Sequence[Edge]) -> None:
        call, span = traced.call, traced.span or self._start_unrun(traced)
        traced.span, traced.ids = None, span.get_span_context()
        self._handed_over += 1
        if edges:
            self._link(span, call.job, edges)
        facts = attributes.at_end(call)
        if call.step.after in self._steps:
            facts["toolweave.after"] = label(self._steps[call.step.after].call.job)
        if self._records_content:
            facts |= content.attributes(self._batch, call, traced.arguments)
        if facts:
            span.set_attributes(facts)
            if "error.type" in facts:
                text = content.error_text(self._batch, call) if self._records_content else None
                span.set_status(StatusCode.ERROR, text)
        span.end(traced.ended)

    def _hand_over_the_rest(self) -> None:
        rest = [traced for traced in self._calls.values() if traced.ids is None]
        for traced in sorted(rest, key=lambda one: one.call.job.order):
            edges = self._links.into(traced.call) if traced.edges is None else traced.edges
            self._hand_over(traced, edges)

    def _link(self, span: Span, job: Job, edges: Sequence[Edge]) -> None:
        for edge in edges[:MAX_LINKS]:
            traced = self._calls.get(edge.source)
            source = self._elsewhere.get(edge.source) if traced is None else self._ids_of(traced)
            # A call that was cancelled may be answered before the one whose value it was to use.
            if source is None:
                continue
            facts = {"toolweave.edge": edge.kind}
            # Keys are made of arguments, in a spelling that scrubbing might not know.
            if self._records_content and not content.takes_secret(job, edge.source):
                reason = self._batch.secrets.scrub(describe_edge(edge, job))
                facts["toolweave.reason"] = well_formed(reason)
            span.add_link(source, facts)

    def _critical_path(self) -> list[CallRecord]:
        """From the start of the batch to its last call, each the one whose end let the next go."""
        path, traced = [], self._last
        while traced is not None:
            call = traced.call
            if not call.items:
                path.append(call)
            # Taken out, so that the walk cannot go round in a circle.
            self._steps.pop(call.step, None)
            traced = None if call.step.after is None else self._steps.get(call.step.after)
        path.reverse()
        return path

    def _name_gaps(self, path: Sequence[CallRecord]) -> None:
        """A timeline shows what ran. These spans say why the critical path stood still."""
        free = self._began
        for call in path:
            traced = self._calls[call.job]
            until = traced.started
            for cause, seconds in gaps_before(call, (until - free) / 1e9, self._streamed):
                since = until - int(seconds * 1e9)
                self._wait(call.job, cause, self.context, since, until)
                until = since
            free = traced.ended
            for since, seconds in traced.backoffs:
                inside = set_span_in_context(NonRecordingSpan(self._ids_of(traced)), self.context)
                until = min(free, since + int(seconds * 1e9))
                self._wait(call.job, "backoff", inside, since, until)

    def _wait(self, job: Job, cause: str, context: Any, since: int, until: int) -> None:
        facts: dict[str, Any] = {"toolweave.cause": cause, "toolweave.position": job.position}
        name = f"wait for {cause}: {tool_name(job)}"
        self._tracer.start_span(name, context, attributes=facts, start_time=since).end(until)
