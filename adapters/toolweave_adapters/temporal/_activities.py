"""What a worker does for a workflow: all that touches tools, hooks, the disk or the clock."""

import asyncio
import json
from base64 import b64encode
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Any

from pydantic_core import to_json
from temporalio import activity
from temporalio.common import RawValue

from toolweave import Call, Decision, Error, Orchestrator
from toolweave._base.errors import Refusal, shorten
from toolweave._base.json import jsonable
from toolweave._base.options import RunOptions
from toolweave._execution.feed import outcome
from toolweave._execution.run import CANCELLED
from toolweave._journal.format import arguments_digest
from toolweave._permissions.policy import ask, consult, permit
from toolweave._planning.job import Job
from toolweave._planning.planner import Planner, _look_up, holds_secret, untrusted_in
from toolweave._planning.redaction import Secrets
from toolweave._scheduling.gate import PATIENCE

from ._messages import (
    Order,
    Outcome,
    Plan,
    Planned,
    Verdict,
    Work,
    fitting,
    pack,
    size_of,
    unpack,
)
from ._rebuild import Part, caller_of
from ._records import EXPIRED
from ._room import MAX_PAYLOAD, MAX_SECONDS, MAX_VALUE, OVERSIZE

_UNPLANNABLE = Error(
    "too_large",
    "Not run: the batch has more keys and references than a durable one can hold.",
    False,
    "Send fewer calls at a time.",
)


class Activities:
    def __init__(self, host: Orchestrator, deps: Callable[[Any], Any] | None) -> None:
        self._host = host
        self._deps = deps or (lambda caller: None)

    def _part(self, work: Work) -> Part:
        return Part(self._host, work, self._deps(caller_of(work.setting.caller)))

    @activity.defn(name="toolweave.plan")
    async def plan(self, packed: RawValue) -> RawValue:
        host, order = self._host, unpack(Order, packed)
        caller = caller_of(order.visit.caller)
        offered = host._offered_names(RunOptions(only=order.only, untrusted=order.untrusted))
        planner = Planner(host, caller, self._deps(caller), offered)
        jobs = planner.whole([Call(*call) for call in order.calls])
        calls = [_planned(job) for job in jobs]
        ttl = min(host.approval_ttl, MAX_SECONDS)
        plan = Plan(calls, _secrets(jobs), host.approve is not None, ttl)
        if size_of(plan) > MAX_PAYLOAD:
            plan.calls = [
                replace(one, claims=[], targets={}, refusal=_UNPLANNABLE) for one in calls
            ]
            plan.secrets = fitting(plan.secrets, MAX_PAYLOAD // 4)
        return pack(plan)

    @activity.defn(name="toolweave.check")
    async def check(self, packed: RawValue) -> RawValue:
        """Answers the first subjects, as many as fit in a payload."""
        work = unpack(Work, packed)
        part = self._part(work)
        planner = part.planner
        verdicts: list[Verdict] = []
        unchecked: list[tuple[Job, Verdict]] = []
        size = 0
        for index, subject in enumerate(work.subjects):
            job = planner.rebuild(subject)
            if index >= work.binds:
                verdicts.append(Verdict(planner.claims(job)))
            else:
                bound = _bind(part, job)
                verdicts.append(bound[0][1])
                unchecked += bound
            size += size_of(verdicts[-1])
            if size > MAX_VALUE:
                break
        if part.host.policy is None:
            for job, verdict in unchecked:
                await _permit(part, job, verdict)
        else:
            await asyncio.gather(*(_permit(part, job, verdict) for job, verdict in unchecked))
        for index, verdict in enumerate(verdicts):
            if size_of(verdict) > MAX_VALUE:
                # Its claims stay wide, as those of any call that is not understood.
                verdicts[index] = Verdict(None, OVERSIZE)
        return pack(fitting(verdicts, MAX_PAYLOAD))

    @activity.defn(name="toolweave.ask")
    async def ask(self, packed: RawValue) -> RawValue:
        work = unpack(Work, packed)
        part = self._part(work)
        job = part.planner.rebuild(work.subjects[0])
        try:
            async with _heartbeat(), asyncio.timeout(self._host.approval_ttl):
                return pack(plain(await ask(part, job)))
        except TimeoutError:
            return pack(EXPIRED)

    @activity.defn(name="toolweave.call")
    async def call(self, packed: RawValue) -> RawValue:
        work = unpack(Work, packed)
        part = self._part(work)
        async with _heartbeat():
            job = part.execute(work.subjects[0])
            try:
                await outcome(part)
                # The calls behind a thread that runs on wait this long in one process too.
                patience = part.now() + PATIENCE
                while job.threads and work.followed and part.now() < patience:
                    await asyncio.sleep(0.02)
            except asyncio.CancelledError:
                pass  # the call has been stopped, and the workflow wants to know how far it got
        answer = _outcome(job)
        if part.aborted is CANCELLED and answer.error and activity.is_worker_shutdown():
            answer.interrupted = not job.threads and (not job.attempts or job.tool.idempotent)
        if (size := size_of(answer)) > work.room:
            message = f"It ran, but its value takes {size:,} bytes; the limit is {work.room:,}."
            advice = "Do not call it again: it took effect." if job.writes else "Ask for less."
            error = answer.error or Error("too_large", message, False, advice)
            answer = replace(answer, error=error, json="null", media=[])
        return pack(answer)

    @activity.defn(name="toolweave.report")
    async def report(self, packed: RawValue) -> RawValue:
        work = unpack(Work, packed)
        part = self._part(work)
        part.record(work.subjects)
        await outcome(part)
        return pack(None)


def plain(decision: Decision) -> Decision:
    """As the workflow can store it. Only a plain yes counts."""
    by, message = (one and shorten(str(one), 2000) for one in (decision.by, decision.message))
    return Decision(decision.approved is True, by or None, message or None)


@asynccontextmanager
async def _heartbeat() -> AsyncIterator[None]:
    """Tells the server that this worker lives. The reply says whether to cancel."""
    timeout = activity.info().heartbeat_timeout
    assert timeout is not None

    async def beat() -> None:
        while True:
            await asyncio.sleep(min(0.5, timeout.total_seconds() / 4))
            activity.heartbeat()

    beating = asyncio.create_task(beat())
    try:
        yield
    finally:
        beating.cancel()


def _planned(job: Job) -> Planned:
    known = hasattr(job, "tool")
    return Planned(
        job.position,
        job.order,
        list(job.claims),
        job.writes,
        known and job.tool.idempotent,
        job.refusal,
        {reference.text: job.targets[reference].position for reference in job.references},
        known and not job.tool.declaration.names.isdisjoint(job.templates or ()),
        list(untrusted_in(job)),
        holds_secret(job),
    )


def _secrets(jobs: list[Job]) -> list[str]:
    secrets = Secrets()
    for job in jobs:
        secrets.learn(job)
    return list(secrets._spellings)


def _bind(part: Part, job: Job) -> list[tuple[Job, Verdict]]:
    """Follow its references. Returns it and then its items, each with a verdict to complete."""
    planner, items = part.planner, None
    if job.references:
        try:
            items = planner.items(job)
            if items is None:
                planner.bind(job)
        except Refusal as refusal:
            job.refusal = refusal.error
    bound = [(one, Verdict([], one.refusal, filled=one.filled)) for one in (job, *(items or ()))]
    if items is not None:
        bound[0][1].items = [verdict for _, verdict in bound[1:]]
    for one, verdict in bound:
        if one.references and verdict.items is None:
            verdict.secrets = _secrets([one])
            part.secrets.learn(one)
        if verdict.error is None and verdict.items is None:
            distinct = {reference.text: reference for reference in one.references}
            verdict.parts = {
                text: to_json(_look_up(one, reference)).decode()
                for text, reference in distinct.items()
            }
    return bound


async def _permit(part: Part, job: Job, verdict: Verdict) -> None:
    if verdict.parts is not None:
        verdict.error = permit(part, job)
        if verdict.error is None and part.host.policy is not None:
            verdict.error = await consult(part, job)
        if verdict.error is None and job.needs_approval:
            verdict.reason, verdict.digest = job.reason, arguments_digest(job)
            verdict.shown = json.dumps(jsonable(job.arguments), ensure_ascii=False)
            verdict.hidden = part.secrets.hidden(job)
    verdict.alone, verdict.claims = job.alone, part.planner.ordered_among_writes(job)


def _outcome(job: Job) -> Outcome:
    result = job.result
    assert result is not None
    error = result.error
    return Outcome(
        error and Error(str(error.code), error.message, bool(error.retryable), error.suggestion),
        result.json,
        result.attempts,
        result.ended - result.started,
        result.timestamp,
        list(result.untrusted),
        [(b64encode(one.data).decode(), one.media_type, one.name) for one in result.media],
        job.waited or {},
        job.span.get_span_context().span_id if job.span else None,
        bool(job.threads),
    )
