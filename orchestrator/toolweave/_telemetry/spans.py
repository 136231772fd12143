"""A batch's spans: one for the batch, and one for each call.

A call's span starts with its first attempt, so that the tool's own spans nest under it. It ends
with the time of the call's answer, and is handed over once the call has left the scheduler's
table: only then are its edges certain, since a call can be answered before those ahead of it have
started.
"""

from collections.abc import Iterable, Mapping, Sequence
from contextvars import Context
from dataclasses import dataclass
from time import time_ns
from typing import Any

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

from .._base.calls import CAUSES, Error
from .._base.text import well_formed
from .._planning.edges import Edge, Edges, describe_edge, direct_edges
from .._planning.job import Job
from .._planning.records import BatchInfo, CallRecord
from .._scheduling.claims import READ
from .._scheduling.step import Step
from . import content
from .critical_path import NOTICEABLE, bottleneck, describe_path, gaps_before, label, tool_name
from .summary import Summary

_WAITS = {cause: f"toolweave.wait.{cause}" for cause in CAUSES}
_SOURCES = {"cache": "toolweave.cached", "journal": "toolweave.replayed"}
_MAX_LINKS = 128  # the SDK's own default


@dataclass(slots=True, eq=False)
class _Traced:
    """What is kept of one call. Times are in nanoseconds of Unix time."""

    call: CallRecord
    span: Span | None = None
    started: int = 0
    ended: int = 0
    edges: Sequence[Edge] | None = None
    complete: bool = False
    backoffs: Sequence[tuple[int, float]] = ()
    arguments: Any = None


class Spans:
    """The spans of one run of a batch.

    Attributes:
        context: Has the batch's span as the current one.
        recording: Whether the sampler kept the trace.
    """

    _streamed = False
    _last: _Traced | None = None
    _edges: Edges | None = None

    def __init__(
        self,
        tracer: Tracer,
        batch: BatchInfo,
        variables: Context,
        name: str,
        part_of: Mapping[str, str] | None = None,
    ) -> None:
        self._batch = batch
        self._tracer = tracer
        self._began = time_ns()
        if part_of:  # this span only names the other process's, and records nothing itself
            self._span = get_current_span(TraceContextTextMapPropagator().extract(part_of))
            self.recording = self._span.get_span_context().trace_flags.sampled
        else:
            self._span = tracer.start_span(name, start_time=self._began)
            self.recording = self._span.is_recording()
        self.context = set_span_in_context(self._span)
        variables.run(attach, self.context)
        ids = self._span.get_span_context()
        self.trace_id = f"{ids.trace_id:032x}" if ids.is_valid else None
        self._calls: dict[Job, _Traced] = {}
        self._steps: dict[Step, _Traced] = {}
        self._parents: dict[Job, Span] = {}
        self._unindexed: list[Job] = []
        self._elsewhere: dict[Job, Span] = {}

    def span_id(self, call: CallRecord) -> str:
        """The id of the call's span, or of the batch's."""
        traced = self._calls.get(call.job)
        return f"{((traced and traced.span) or self._span).get_span_context().span_id:016x}"

    def annotate(self, attributes: Mapping[str, Any]) -> None:
        """Add attributes to the batch's span."""
        self._span.set_attributes(attributes)

    def ran_elsewhere(self, job: Job, span_id: int) -> None:
        """Note the span that a job of this trace has in another process."""
        trace_id = self._span.get_span_context().trace_id
        self._elsewhere[job] = NonRecordingSpan(SpanContext(trace_id, span_id, is_remote=True))

    def entered(self, call: CallRecord, streaming: bool) -> None:
        """Make the call's span the current one."""
        traced = self._traced(call)
        attach(set_span_in_context(traced.span or self._start(traced, time_ns()), self.context))
        self._streamed |= streaming
        if self._batch.config.record_content and traced.arguments is None:
            traced.arguments = self._batch.secrets.resolved(
                call.job
            )  # before the tool changes them

    def retrying(self, call: CallRecord, error: Error, delay: float) -> None:
        """Add a `retry` event to the call's span."""
        traced = self._traced(call)
        if traced.span is not None:
            facts = {"toolweave.attempt": call.attempts, "toolweave.backoff": delay}
            traced.span.add_event("retry", {"error.type": error.code, **facts})
            traced.backoffs = [*traced.backoffs, (time_ns(), delay)]

    def answered(self, call: CallRecord) -> None:
        """Note when the call's span is to end."""
        self._last = traced = self._traced(call)
        traced.ended = time_ns()
        if call.waited and "turn" in call.waited:
            self._streamed = True

    def left(self, call: CallRecord) -> None:
        """Hand the call's span over, unless there may be more to put on it."""
        traced, config = self._calls[call.job], self._batch.config
        traced.edges = self._edges_into(call)
        # A secret may show only in a later call, and a driver may yet add to its attributes.
        if not (config.record_content and config.has_secrets) and not _is_early(call):
            self._complete(traced)

    def finished(self, summary: Summary) -> None:
        """End the spans that are still open, and the batch's."""
        now = time_ns()
        unfinished = [one for one in self._calls.values() if not one.complete]
        for traced in sorted(unfinished, key=lambda one: one.call.job.order):
            if traced.edges is None:
                traced.edges = self._edges_into(traced.call)
            self._complete(traced)
        path = self._critical_path()
        calls = [traced.call for traced in path]
        facts: dict[str, Any] = {
            "toolweave.batch.id": self._batch.id,
            "toolweave.batch.calls": summary.calls,
            "toolweave.batch.failed": summary.failed,
            "toolweave.critical_path": describe_path(calls),
        }
        if summary.pending:
            facts["toolweave.batch.pending"] = summary.pending
        if summary.seconds > NOTICEABLE:
            facts["toolweave.batch.bottleneck"] = bottleneck(calls, self._streamed)
            self._name_gaps(path)
            for traced in path[:_MAX_LINKS]:
                ids = self._span_of(traced).get_span_context()
                self._span.add_link(ids, {"toolweave.edge": "critical"})
        if summary.error is not None:
            facts["error.type"] = summary.error
            self._span.set_status(StatusCode.ERROR)
        self._span.set_attributes(facts)
        self._span.end(now)

    def _traced(self, call: CallRecord) -> _Traced:
        if (traced := self._calls.get(call.job)) is None:
            traced = self._calls[call.job] = self._steps[call.step] = _Traced(call)
        return traced

    def _edges_into(self, call: CallRecord) -> Sequence[Edge]:
        job = call.job
        if call.items is None:  # an `[each]` call has handed its claims to its items
            # Reads cannot conflict with each other, nor a lone call with itself.
            if (
                self._edges is None
                and len(self._calls) > 1
                and _any_writes([*self._unindexed[:1], job])
            ):
                self._edges = Edges(_MAX_LINKS)
                for earlier in self._unindexed:
                    self._edges.add(earlier)
            if self._edges is not None:
                return self._edges.add(job)
            self._unindexed.append(job)
        return list(direct_edges(job).values()) if job.sources or job.preconditions else ()

    def _span_of(self, traced: _Traced) -> Span:
        """A call that never ran takes no time, unless it waited for an identical one's value."""
        if traced.span is not None:
            return traced.span
        at, call = traced.ended or time_ns(), traced.call
        if call.source == "cache":
            at = min(self._began + int(call.since * 1e9), at)
        return self._start(traced, at)

    def _start(self, traced: _Traced, at: int) -> Span:
        job = traced.call.job
        if traced.call.items is not None:
            span = self._start_each(job, at)
        elif job.parent is None:
            span = self._open("execute_tool", job, self.context, at)
        else:
            inside = set_span_in_context(self._start_each(job.parent, at), self.context)
            span = self._open("execute_tool", job, inside, at)
        traced.span, traced.started = span, at
        return span

    def _start_each(self, job: Job, at: int) -> Span:
        # Not `execute_tool`, or whoever counts those would count one too many.
        if job not in self._parents:
            self._parents[job] = self._open("execute_each", job, self.context, at)
        return self._parents[job]

    def _open(self, operation: str, job: Job, context: Any, at: int) -> Span:
        name = tool_name(job)
        facts: dict[str, Any] = {"gen_ai.tool.name": name, "toolweave.position": job.position}
        if operation == "execute_tool":
            facts["gen_ai.operation.name"] = operation
        if job.item is not None:
            facts["toolweave.item"] = job.item
        if job.call.id:
            facts["gen_ai.tool.call.id"] = well_formed(str(job.call.id)[:256])
        if job.tool is not None:
            facts["gen_ai.tool.type"] = "function"
            if job.tool.description:
                facts["gen_ai.tool.description"] = job.tool.description
        # These four are on every span, so that a query need not treat a missing one as zero.
        facts["toolweave.wait.data"] = facts["toolweave.wait.claims"] = 0.0
        facts["toolweave.wait.rate"] = facts["toolweave.wait.approval"] = 0.0
        return self._tracer.start_span(
            f"{operation} {name}", context, attributes=facts, start_time=at
        )

    def _complete(self, traced: _Traced) -> None:
        traced.complete = True
        call, span = traced.call, self._span_of(traced)
        step, result = call.step, call.result
        assert result is not None
        if traced.edges:
            self._link(span, call.job, traced.edges)
        facts: dict[str, Any] = dict(call.attributes) if call.attributes else {}
        if call.waited:
            for cause, seconds in call.waited.items():
                facts[_WAITS[cause]] = round(seconds, 6)
        if step.after is not None and (after := self._steps.get(step.after)):
            facts["toolweave.after"] = label(after.call.job)
        if call.attempts != 1:
            facts["toolweave.attempts"] = call.attempts
        if call.source in _SOURCES:
            facts[_SOURCES[call.source]] = True
        if step.items is not None:
            facts["toolweave.items"] = len(step.items)
        recorded = self._batch.config.record_content
        if recorded:
            facts |= content.attributes(self._batch, call, traced.arguments)
        if step.provisional:  # it has not failed: a person has yet to decide
            facts["toolweave.paused"] = True
        elif result.error is not None:
            facts["error.type"] = result.error.code
            text = content.error_text(self._batch, call) if recorded else None
            span.set_status(StatusCode.ERROR, text)
        if facts:
            span.set_attributes(facts)
        span.end(traced.ended)

    def _link(self, span: Span, job: Job, edges: Sequence[Edge]) -> None:
        for edge in edges[:_MAX_LINKS]:
            traced = self._calls.get(edge.source)
            source = self._elsewhere.get(edge.source) if traced is None else self._span_of(traced)
            # A call that was cancelled may be answered before the one whose value it was to use.
            if source is None:
                continue
            facts = {"toolweave.edge": edge.kind}
            # Keys are made of arguments, in a spelling that scrubbing might not know.
            if self._batch.config.record_content and not content.takes_secret(job, edge.source):
                reason = self._batch.secrets.scrub(describe_edge(edge, job))
                facts["toolweave.reason"] = well_formed(reason)
            span.add_link(source.get_span_context(), facts)

    def _critical_path(self) -> list[_Traced]:
        """From the start of the batch to its last call, each the one whose end let the next go."""
        chain: dict[_Traced, None] = {}
        traced = self._last
        while traced is not None and traced not in chain:
            chain[traced] = None
            after = traced.call.step.after
            traced = None if after is None else self._steps.get(after)
        return [one for one in reversed(chain) if not one.call.items]

    def _name_gaps(self, path: Sequence[_Traced]) -> None:
        """A timeline shows what ran. These spans say why the critical path stood still."""
        free = self._began
        for traced in path:
            job, until = traced.call.job, traced.started
            for cause, seconds in gaps_before(traced.call, (until - free) / 1e9, self._streamed):
                since = until - int(seconds * 1e9)
                self._wait(job, cause, self.context, since, until)
                until = since
            free = traced.ended
            for since, seconds in traced.backoffs:
                inside = set_span_in_context(self._span_of(traced), self.context)
                self._wait(job, "backoff", inside, since, min(free, since + int(seconds * 1e9)))

    def _wait(self, job: Job, cause: str, context: Any, since: int, until: int) -> None:
        facts: dict[str, Any] = {"toolweave.cause": cause, "toolweave.position": job.position}
        name = f"wait for {cause}: {tool_name(job)}"
        self._tracer.start_span(name, context, attributes=facts, start_time=since).end(until)


def _any_writes(jobs: Iterable[Job]) -> bool:
    return any(mode != READ for job in jobs for _, mode in job.claims)


def _is_early(call: CallRecord) -> bool:
    return call.attributes is not None and "toolweave.early" in call.attributes
