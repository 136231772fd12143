"""A batch's spans: one for the batch, and one for each call.

A call's span starts with its first attempt, so that the tool's own spans nest under it. It is
completed when the batch ends, with the time of its answer. Only then are its edges certain (a call
can be answered before those ahead of it have started), the critical path known, and every secret
of the batch seen.
"""

from collections.abc import Iterator, Sequence
from itertools import islice
from operator import attrgetter
from time import time_ns
from typing import TYPE_CHECKING, Any

from opentelemetry.context import attach
from opentelemetry.trace import Span, StatusCode, Tracer, set_span_in_context
from pydantic_core import to_json

from .._base.calls import CAUSES, Error, Results
from .._planning.edges import Edge, Edges
from .._planning.job import Job
from .._planning.plan import reason
from .._planning.planner import holds_secret
from .._scheduling.claims import READ, Claim
from .critical_path import NOTICEABLE, chain_to, gaps_before, label, summary, tool_name

if TYPE_CHECKING:
    from .._execution.run import Run

_WAITS = {cause: f"toolweave.wait.{cause}" for cause in CAUSES}
_MAX_LINKS = 128  # the SDK's own default
_MAX_CONTENT = 16_384
_MAX_PATH = 100


class Spans:
    """Attributes:
    context: Has the batch's span as the current one.
    """

    _streamed = False

    def __init__(self, tracer: Tracer, run: "Run") -> None:
        self._run = run
        self._tracer = tracer
        self._began = time_ns()
        self._span = tracer.start_span("execute_batch", start_time=self._began)
        self.context = set_span_in_context(self._span)
        run.context.run(attach, self.context)
        self.recording = self._span.is_recording()
        ids = self._span.get_span_context()
        self.trace_id = f"{ids.trace_id:032x}" if ids.is_valid else None
        self._started: dict[Job, int] = {}
        self._ended: dict[Job, int] = {}
        self._replayed: set[Job] = set()
        self._backoffs: dict[Job, list[tuple[int, float]]] = {}
        self._arguments: dict[Job, Any] = {}

    def span_id(self, job: Job) -> str:
        return f"{(job.span or self._span).get_span_context().span_id:016x}"

    def enter(self, job: Job) -> None:
        attach(set_span_in_context(job.span or self._start(job, time_ns()), self.context))
        if not self._run._closed:
            self._streamed = True
        if self._run.host.record_content and job not in self._arguments:
            self._arguments[job] = self._run.secrets.resolved(job)  # before the tool changes them

    def retry(self, job: Job, error: Error, delay: float) -> None:
        if job.span is not None:
            facts = {"toolweave.attempt": job.attempts, "toolweave.backoff": delay}
            job.span.add_event("retry", {"error.type": error.code, **facts})
            self._backoffs.setdefault(job, []).append((time_ns(), delay))

    def end(self, job: Job, replayed: bool) -> None:
        self._ended[job] = time_ns()
        if job.waited and "turn" in job.waited:
            self._streamed = True
        if replayed:
            self._replayed.add(job)

    def finish(self, results: Results) -> None:
        now, run = time_ns(), self._run
        path = chain_to(next(reversed(self._ended), None))
        critical = set(path)
        jobs = sorted(self._ended, key=attrgetter("order"))
        exclusive = len(jobs) > 1 and any(mode != READ for job in jobs for _, mode in job.claims)
        edges = _NearestEdges() if exclusive else None
        for job in jobs:
            span = job.span or self._start(job, self._unstarted_at(job))
            # An `[each]` call has handed its claims to its items.
            if edges is not None and job.items is None:
                self._link(span, job, edges.add(job))
            elif job.sources:
                self._link(span, job, [Edge(source) for source in job.sources])
            self._complete(span, job, job in critical)
        facts: dict[str, Any] = {
            "toolweave.batch.id": results.id,
            "toolweave.batch.calls": len(results),
            "toolweave.batch.failed": sum(
                job.error is not None and not job.provisional for job in run.planner.jobs
            ),
            "toolweave.critical_path": _describe(path),
        }
        if results.pending:
            facts["toolweave.batch.pending"] = len(results.pending)
        if run.now() - run.began > NOTICEABLE:
            facts["toolweave.batch.bottleneck"] = summary(path, self._streamed)
            self._name_gaps(path)
        if run.failure is not None:
            facts["error.type"] = type(run.failure).__name__
        elif run.aborted is not None:
            facts["error.type"] = run.aborted.code
        if "error.type" in facts:
            self._span.set_status(StatusCode.ERROR)
        self._span.set_attributes(facts)
        self._span.end(now)

    def _unstarted_at(self, job: Job) -> int:
        """A call that never ran takes no time, unless it waited for an identical one's value."""
        if _shared(job):
            return min(self._began + int(job.since * 1e9), self._ended[job])
        return min(self._ended[one] for one in (job, *_items(job)))

    def _start(self, job: Job, at: int) -> Span:
        name, context = tool_name(job), self.context
        facts: dict[str, Any] = {"gen_ai.tool.name": name, "toolweave.position": job.position}
        if job.items is None:
            operation = facts["gen_ai.operation.name"] = "execute_tool"
        else:  # not `execute_tool`, or whoever counts those would count one too many
            operation, facts["toolweave.items"] = "execute_each", len(job.items)
        if isinstance(parent := job.parent, Job):
            facts["toolweave.item"] = job.item
            context = set_span_in_context(parent.span or self._start(parent, at), context)
        if job.call.id:
            facts["gen_ai.tool.call.id"] = _encodable(str(job.call.id)[:256])
        if hasattr(job, "tool"):
            facts["gen_ai.tool.type"] = "function"
            if job.tool.description:
                facts["gen_ai.tool.description"] = job.tool.description
        # These four are on every span, so that a query need not treat a missing one as zero.
        facts["toolweave.wait.data"] = facts["toolweave.wait.claims"] = 0.0
        facts["toolweave.wait.rate"] = facts["toolweave.wait.approval"] = 0.0
        self._started[job] = at
        job.span = self._tracer.start_span(
            f"{operation} {name}", context, attributes=facts, start_time=at
        )
        return job.span

    def _link(self, span: Span, job: Job, edges: Sequence[Edge]) -> None:
        for edge in edges[:_MAX_LINKS]:
            facts = {"toolweave.edge": edge.kind}
            # Keys are made of arguments, in a spelling that scrubbing might not know.
            if self._run.host.record_content and not (_touchy(job) or _touchy(edge.source)):
                facts["toolweave.reason"] = _encodable(self._run.secrets.scrub(reason(edge, job)))
            assert edge.source.span is not None
            span.add_link(edge.source.span.get_span_context(), facts)

    def _complete(self, span: Span, job: Job, critical: bool) -> None:
        result = job.result
        assert result is not None
        facts: dict[str, Any] = {}
        if job.waited:
            for cause, seconds in job.waited.items():
                facts[_WAITS[cause]] = round(seconds, 6)
        if isinstance(job.after, Job):
            facts["toolweave.after"] = label(job.after)
        if critical:
            facts["toolweave.critical"] = True
        if job.attempts != 1:
            facts["toolweave.attempts"] = job.attempts
            if _shared(job):
                facts["toolweave.cached"] = True
        if job in self._replayed:
            facts["toolweave.replayed"] = True
        record = self._run.host.record_content
        if record:
            facts |= self._content(job)
        if job.provisional:  # it has not failed: a person has yet to decide
            facts["toolweave.paused"] = True
        elif result.error is not None:
            facts["error.type"] = result.error.code
            shown = record and not _withholds_error(job)
            text = _encodable(self._run.secrets.scrub(result.error.message)) if shown else None
            span.set_status(StatusCode.ERROR, text)
        if facts:
            span.set_attributes(facts)
        span.end(self._ended[job])

    def _content(self, job: Job) -> dict[str, str]:
        secrets = self._run.secrets
        arguments = self._arguments[job] if job in self._arguments else secrets.resolved(job)
        if arguments is None:
            arguments = secrets.written(job, self._run.host._has_secrets)
        values = {"gen_ai.tool.call.arguments": secrets.scrub(arguments)}
        if job.error is None:
            values["gen_ai.tool.call.result"] = secrets.value(job)
        return {name: _as_json(value) for name, value in values.items()}

    def _name_gaps(self, path: Sequence[Job]) -> None:
        """A timeline shows what ran. These spans say why the critical path stood still."""
        free = self._began
        for job in path:
            until = self._started[job]
            for cause, seconds in gaps_before(job, (until - free) / 1e9, self._streamed):
                since = until - int(seconds * 1e9)
                self._wait(job, cause, self.context, since, until)
                until = since
            free = self._ended[job]
            for since, seconds in self._backoffs.get(job, ()):
                assert job.span is not None
                inside = set_span_in_context(job.span, self.context)
                self._wait(job, "backoff", inside, since, min(free, since + int(seconds * 1e9)))

    def _wait(self, job: Job, cause: str, context: Any, since: int, until: int) -> None:
        facts: dict[str, Any] = {"toolweave.cause": cause, "toolweave.position": job.position}
        name = f"wait for {cause}: {tool_name(job)}"
        self._tracer.start_span(name, context, attributes=facts, start_time=since).end(until)


class _NearestEdges(Edges):
    """Stops at as many as a span can hold, or n writes before n reads would take n² steps."""

    def _opposing(self, claim: Claim) -> Iterator[tuple[int, Job, Claim]]:
        return islice(super()._opposing(claim), _MAX_LINKS)


def _shared(job: Job) -> bool:
    return not job.attempts and job.outcome is not None and job.tool.cache is not None


def _touchy(job: Job) -> bool:
    return job.secret or (hasattr(job, "tool") and bool(job.tool.secrets))


def _items(job: Job) -> Sequence[Job]:
    items: Any = job.items
    return items or ()


def _withholds_error(job: Job) -> bool:
    if any(map(_withholds_error, _items(job))):  # its message quotes an item's
        return True
    # A complaint about arguments that were not understood may quote any part of them.
    return holds_secret(job) or (job.refusal is not None and _touchy(job))


def _describe(path: Sequence[Job]) -> str:
    if len(path) <= _MAX_PATH:
        return " > ".join(map(label, path))
    half = _MAX_PATH // 2
    return f"{_describe(path[:half])} > ({len(path) - 2 * half} more) > {_describe(path[-half:])}"


def _as_json(value: Any) -> str:
    try:
        text = to_json(value).decode()
    except ValueError:  # a lone surrogate
        text = ascii(value)
    return text if len(text) <= _MAX_CONTENT else f"{text[:_MAX_CONTENT]}... (clipped)"


def _encodable(text: str) -> str:
    """A lone surrogate in one span would make the exporter drop all that are sent with it."""
    return text if text.isascii() else text.encode(errors="replace").decode()
