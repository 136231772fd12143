"""Puts a call of a durable batch back into the core, on whichever worker has been given it."""

import json
from collections.abc import Sequence
from typing import Any

from toolweave import Call, Caller, Orchestrator, Result
from toolweave._base.errors import Refusal
from toolweave._base.options import RunOptions
from toolweave._execution.admission import decided
from toolweave._execution.run import Run
from toolweave._journal.audit import REQUEST
from toolweave._journal.format import arguments_digest
from toolweave._journal.writer import CHANGED
from toolweave._permissions.policy import PAUSED
from toolweave._planning.job import Job
from toolweave._planning.planner import Planner
from toolweave._planning.references.syntax import Document, Path, Reference

from ._messages import Asker, Subject, Work
from ._tracing import continue_trace, sibling


def caller_of(asker: Asker | None) -> Caller | str | None:
    if asker is None or asker.scopes is None:
        return asker.id if asker else None
    return Caller(asker.id, tuple(asker.scopes), asker.tenant)


class _Parts(Document):
    """Stands in for a call's sources. Each value enters as a value, so none is scanned again."""

    def __init__(self, parts: dict[str, str]) -> None:
        self._parts = parts

    def part(self, reference: Reference, path: Path) -> Any:
        return json.loads(self._parts[reference.text])

    def walk(self, value: Any, path: Path, reference: Reference) -> Any:
        return self.part(reference, path)


class _Rebuilder(Planner):
    """Plans calls one at a time, taking their sources from the workflow's word."""

    def prepare(self, work: Work) -> None:
        self._sources = {source.position: source for source in work.sources}
        self._valued: dict[int, Job] = {}
        self._count, self._spent = work.count, work.filled

    def rebuild(self, subject: Subject) -> Job:
        """Its job, bound if it has been before. It is the planner's only one."""
        self._subject, verdict = subject, subject.verdict
        self.jobs.clear()
        # Sources with whole values serve every subject, so that each value is parsed once.
        self._stand_ins = self._valued if verdict is None else {}
        job = self._admit(Call(*subject.call))
        job.position, job.item = subject.position, subject.item
        if subject.refusal is not None:
            self._refuse(job, subject.refusal)
        elif job.references:
            self._link(job)
            self._await_sources(job)
            if verdict is not None and verdict.parts is not None:
                self._spent = 0  # what it takes has been counted
                try:
                    self.bind(job)
                except Refusal as refusal:
                    job.refusal = refusal.error
        if verdict is not None:
            job.alone, job.reason = verdict.alone, verdict.reason
        return job

    def _target(self, job: Job, reference: Reference) -> Job:
        position, verdict = self._subject.targets.get(reference.text), self._subject.verdict
        if position is None or (verdict and verdict.parts and reference.text not in verdict.parts):
            reference.fail("the workers do not all have the same tools")
        if position not in self._stand_ins:
            source = self._sources[position]
            self._stand_ins[position] = stand_in = Job()
            stand_in.position, stand_in.name = position, source.name
            stand_in.taint, stand_in.secret = tuple(source.untrusted), source.secret
            stand_in.span = sibling(source.span)
            if verdict is not None:
                stand_in.document = _Parts(verdict.parts or {})
            elif source.json is not None:
                stand_in.result = Result("", source.name, position, json=source.json)
        return self._stand_ins[position]


class Part(Run):
    """The core's executor, given a few calls whose order the workflow has already settled."""

    planner: _Rebuilder
    _subject: Subject

    def __init__(self, host: Orchestrator, work: Work, deps: Any) -> None:
        setting = work.setting
        options = RunOptions(
            caller=caller_of(setting.caller),
            deps=deps,
            only=setting.only,
            untrusted=setting.untrusted,
            prompt=setting.prompt,
        )
        continue_trace(setting.trace)
        super().__init__(host, options)
        self.id = setting.batch
        self.parent = None
        self.planner = _Rebuilder(host, self.caller, deps, self.planner.offered)
        self.planner.prepare(work)
        self.secrets.add(setting.secrets)

    def execute(self, subject: Subject) -> Job:
        """Run the call: claims, limits, retries, masking, audit and all."""
        self._subject = subject
        self.begin()
        job = self._restore(subject)
        self.scheduler.close()
        self.scheduler.add(job)
        self._decide(job)
        self.close(None)
        return job

    def record(self, subjects: Sequence[Subject]) -> None:
        """Audit and trace calls that have their answers."""
        self.begin()
        self.scheduler.close()
        self._closed = True
        jobs = [self._restore(subject) for subject in subjects]
        self.planner.jobs[:] = jobs
        for order, (job, subject) in enumerate(zip(jobs, subjects, strict=True)):
            job.order, job.claims, job.provisional = order, (), subject.provisional
            self.scheduler.add(job)
            self.scheduler.answer(job, subject.error)
            if subject.error == PAUSED:
                self.ledger._audit(job, REQUEST)
        self.pump()

    def _restore(self, subject: Subject) -> Job:
        job = self.planner.rebuild(subject)
        job.decision, job.attempts = subject.decision, subject.attempts
        job.waited = dict(subject.waited) or None
        job.sources = [source for source in job.sources if source.span]  # only links need them now
        return job

    def _decide(self, job: Job) -> None:
        if self._subject.stale or job.refusal is not None:
            job.reason = ""
            super()._decide(job)
        else:
            self.scheduler.bound(job)

    def _finish(self) -> None:
        if self.trace is not None:
            self.trace._metrics = None  # or each call would be counted as a batch
        super()._finish()

    def _ask(self, job: Job) -> None:
        decision, verdict = self._subject.decision, self._subject.verdict
        same = verdict is not None and verdict.digest == arguments_digest(job)
        decided(self, job, decision if same and decision is not None else CHANGED)
