"""A batch's spans. While no tracer provider is set, none of this runs or is even imported."""

import sys
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from pydantic_core import to_json

from ._calls import Error, Results
from ._edges import Edges
from ._job import Job
from ._plan import reason

if TYPE_CHECKING:
    from opentelemetry.trace import Span, Tracer

    from ._executor import Run

_ALWAYS = {f"toolweave.wait.{cause}": 0.0 for cause in ("data", "claims", "rate", "approval")}
_MAX_LINKS = 128  # the SDK drops any more
_MAX_CONTENT = 16_384


def trace_for(run: "Run") -> "Trace | None":
    provider = run.host.tracer_provider
    if provider is None:
        api = sys.modules.get("opentelemetry.trace")
        if api is None or isinstance(
            provider := api.get_tracer_provider(), api.ProxyTracerProvider
        ):
            return None
    return Trace(run, _tracer(provider))


@lru_cache(maxsize=8)
def _tracer(provider: Any) -> "Tracer":
    tracer: Tracer = provider.get_tracer("toolweave")
    return tracer


class Trace:
    def __init__(self, run: "Run", tracer: "Tracer") -> None:
        from opentelemetry import context, trace

        self._api, self._attach = trace, context.attach
        self._run = run
        self._tracer = tracer
        self._span = tracer.start_span("execute_batch")
        self._context = trace.set_span_in_context(self._span)
        run.context.run(context.attach, self._context)
        self._recording = self._span.is_recording()
        ids = self._span.get_span_context()
        self.id = f"{ids.trace_id:032x}" if ids.is_valid else None
        self._edges = Edges()
        self._last: Job | None = None

    def ids(self, job: Job) -> dict[str, str | None]:
        span = job.span or self._span
        return {"trace_id": self.id, "span_id": f"{span.get_span_context().span_id:016x}"}

    def enter(self, job: Job) -> None:
        """An attempt is about to call the tool, in a context of its own."""
        if self._recording:
            span = job.span or self._start(job)
            self._attach(self._api.set_span_in_context(span, self._context))

    def retry(self, job: Job, error: Error, delay: float) -> None:
        if job.span is not None:
            facts = {"toolweave.attempt": job.attempts, "toolweave.backoff": delay}
            job.span.add_event("retry", {"error.type": error.code, **facts})

    def end(self, job: Job) -> None:
        if not self._recording:
            return
        result, run = job.result, self._run
        assert result is not None
        span = job.span or self._start(job)
        self._last = job
        if job.attempts != 1:
            span.set_attribute("toolweave.attempts", job.attempts)
        for cause, seconds in (job.waited or {}).items():
            span.set_attribute(f"toolweave.wait.{cause}", seconds)
        if run.host.record_content:
            arguments = run.secrets.resolved(job) or run.secrets.written(job, run.host._has_secrets)
            span.set_attribute("gen_ai.tool.call.arguments", _content(arguments))
            if result.ok:
                span.set_attribute("gen_ai.tool.call.result", _content(run.secrets.value(job)))
        if result.error is not None:
            span.set_attribute("error.type", result.error.code)
            text = result.error.message if run.host.record_content else None
            span.set_status(self._api.StatusCode.ERROR, text)
        span.end()

    def finish(self, results: Results) -> None:
        path: list[str] = []
        job: Any = self._last
        while job is not None and len(path) < 1000:
            path.append(f"{job.place} {job.name if hasattr(job, 'tool') else 'unknown'}")
            job = job.after
        self._span.set_attributes(
            {
                "toolweave.batch.id": results.id,
                "toolweave.batch.calls": len(results),
                "toolweave.batch.failed": sum(not result.ok for result in results),
                "toolweave.critical_path": " > ".join(reversed(path)),
            }
        )
        self._span.end()

    def _start(self, job: Job) -> "Span":
        # What a model wrote for a name is unbounded, and names are indexed.
        name = job.name if hasattr(job, "tool") else "unknown"
        attributes: dict[str, Any] = {
            "gen_ai.operation.name": "execute_tool",
            "gen_ai.tool.name": name,
            "gen_ai.tool.type": "function",
            "toolweave.position": job.position,
            **_ALWAYS,
        }
        if job.call.id:
            attributes["gen_ai.tool.call.id"] = str(job.call.id)[:256]
        if hasattr(job, "tool") and job.tool.description:
            attributes["gen_ai.tool.description"] = job.tool.description
        if job.item is not None:
            attributes["toolweave.item"] = job.item
        job.span = self._tracer.start_span(
            f"execute_tool {name}", self._context, attributes=attributes, links=self._links(job)
        )
        return job.span

    def _links(self, job: Job) -> list[Any]:
        links = []
        for edge in self._edges.add(job)[-_MAX_LINKS:]:
            if edge.source.span is not None:
                facts = {"toolweave.edge": edge.kind}
                if self._run.host.record_content:  # keys are made of arguments
                    facts["toolweave.reason"] = self._run.secrets.scrub(reason(edge, job))
                links.append(self._api.Link(edge.source.span.get_span_context(), facts))
        return links


def _content(value: Any) -> str:
    return to_json(value).decode()[:_MAX_CONTENT]
