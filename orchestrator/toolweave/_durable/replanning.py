"""Makes the job of a single call again, in a process that has not seen the rest of its batch."""

import json
from typing import Any

from .._base.calls import Call
from .._base.options import RunOptions
from .._planning.config import Config
from .._planning.job import Job
from .._planning.planner import Planner
from .._planning.references.evaluate import Document
from .._planning.references.syntax import Path, Reference
from .._scheduling.step import ITEM_SPACE
from .messages import AssignedCall, Assignment, SourceCall


class Replanner(Planner):
    """Plans the calls of one assignment. Stand-ins take the place of the calls that they use."""

    __slots__ = ("_assigned", "_sources", "_stand_ins", "_valued")

    def __init__(self, config: Config, options: RunOptions, assignment: Assignment) -> None:
        super().__init__(config, options)
        self.count, self.spent = assignment.count, assignment.filled
        self._sources = {source.position: source for source in assignment.sources}
        self._valued: dict[int, Job] = {}

    def replan(self, assigned: AssignedCall) -> Job:
        """The call's job. Its arguments are final if it has been checked before."""
        checked, self._assigned = assigned.checked, assigned
        # Stand-ins with whole values serve every call, so that each value is parsed once.
        self._stand_ins = self._valued if checked is None else {}
        job = self._admit(Call(*assigned.call))
        job.position, job.item = assigned.position, assigned.item
        job.order = len(self.jobs) * ITEM_SPACE
        if assigned.refusal is not None:
            self.refuse(job, assigned.refusal)
        elif job.links is not None:
            self._link(job)
        if (links := job.links) is not None:
            self._inherit(job, links)
            if checked is not None and checked.parts is not None:
                links.references = []  # or an item would be taken for its whole `[each]` call
                self.bind(job)
        return job

    def bind(self, job: Job) -> list[Job] | None:
        if self._assigned.checked is None:
            return super().bind(job)
        spent, self.spent = self.spent, 0  # what it takes has been counted
        super().bind(job)
        self.spent = spent
        return None

    def _target(self, job: Job, reference: Reference) -> Job:
        checked = self._assigned.checked
        parts = None if checked is None else checked.parts
        position = self._assigned.targets.get(reference.text)
        if position is None or (parts is not None and reference.text not in parts):
            reference.fail("the workers do not all have the same tools")
        if position not in self._stand_ins:
            self._stand_ins[position] = self._stand_in(self._sources[position], parts)
        return self._stand_ins[position]

    def _stand_in(self, source: SourceCall, parts: dict[str, str] | None) -> Job:
        job = Job(Call("", source.name), source.name, source.position, 0, None, {})
        job.taint, job.secret = tuple(source.untrusted), source.secret
        if parts is not None:
            job.json, job.document = "", _Parts(parts)
        elif source.json is not None:
            tool = self.config.tools.get(source.name)
            job.json = source.json
            job.document = Document(
                source.json,
                source.secret,
                lambda: {"type": "array"} if source.each else tool and tool.returns,
            )
        return job


class _Parts(Document):
    """Gives each reference what it stood for when its call was checked."""

    def __init__(self, parts: dict[str, str]) -> None:
        self._parts = parts

    def part(self, reference: Reference, path: Path) -> Any:
        return json.loads(self._parts[reference.text])

    def walk(self, value: Any, path: Path, reference: Reference) -> Any:
        return self.part(reference, path)
