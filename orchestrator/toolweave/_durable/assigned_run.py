"""A run of a few calls whose order a workflow engine has settled already."""

import json
import math
from collections.abc import Callable, Sequence
from typing import Any

from .._base.calls import Error, Media, Result
from .._base.options import RunOptions
from .._base.requests import Decision, Request
from .._base.text import listing
from .._execution.call_state import CallState
from .._execution.engine import Engine, FinishedBatch
from .._execution.replay import stored_decision
from .._execution.run import Run
from .._journal.format import write_decision
from .._journal.stored import StoredBatch
from .._permissions.approval import CHANGED
from .._scheduling.step import Step
from .messages import AssignedCall, Assignment, BatchFacts, CheckedCall, restore_caller
from .replanning import Replanner


def options_of(facts: BatchFacts, deps: Callable[[Any], Any]) -> RunOptions:
    """The options that the batch was run with, and this worker's `deps` for its caller."""
    caller = restore_caller(facts.caller)
    return RunOptions(
        caller=caller,
        deps=deps(caller),
        only=facts.only,
        untrusted=facts.untrusted,
        references=facts.references,
        prompt=facts.prompt,
    )


class AssignedRun(Run):
    """The executor of a local batch, given the calls of one assignment."""

    planner: Replanner
    uses_cache = False  # the write that outdates a value may run on another worker

    def __init__(self, engine: Engine, assignment: Assignment, deps: Callable[[Any], Any]) -> None:
        facts = assignment.facts
        super().__init__(engine, options_of(facts, deps), facts.batch)
        self.planner = Replanner(engine.config, self.options, assignment)
        self.part_of = facts.trace
        self.approve = _changed
        self.info.secrets.add(facts.secrets)
        self._spans = {source.position: source.span for source in assignment.sources}

    def take(self, assigned: AssignedCall) -> CallState:
        """Give the call its job, its state and a place in the scheduler, where it does not move."""
        job, checked = self.planner.replan(assigned), assigned.checked
        if checked is not None and job.refusal is None:
            self.planner.order(job, checked.alone)
        step = Step(
            job.order,
            job.position,
            job.name,
            job.claims,
            job.writes,
            item=job.item,
            chain=assigned.priority,
        )
        call = self.states[step] = CallState(job, step, waited=dict(assigned.waited) or None)
        call.attempts = assigned.attempts
        self.calls.append(call)
        self.scheduler.add(step)
        self.info.secrets.learn(job)
        if checked is not None and checked.reason:
            self._recall_request(call, checked, assigned.decision)
        for source in job.sources:
            if self.observer is not None and (span := self._spans[source.position]):
                self.observer.ran_elsewhere(source, span)
        return call

    def decision_on(self, call: CallState) -> Decision | None:
        """Give a call that has asked the values that were shown, and return its answer so far."""
        return stored_decision(self, call) if self.keyed and call.job.refusal is None else None

    def _recall_request(
        self, call: CallState, checked: CheckedCall, decision: Decision | None
    ) -> None:
        """Show the request as a journal would, so that the rules of `resume` apply to it."""
        # The engine has the clock, and answers a request that expires.
        request = {"arguments": checked.digest, "expires": math.inf, "reason": checked.reason}
        if checked.pinned is not None:
            given, names = call.job.given, call.job.arguments or ()
            as_given = {name: given[name] for name in names if name in given}
            request["shown"] = as_given | checked.pinned
        if not self.keyed:
            self.keyed, self.writer.stored = True, StoredBatch({})
        entries = self.writer.stored.entries
        entries[f"request:{call.place}"] = json.dumps(request, default=str)
        if decision is not None:
            entries[f"decision:{call.place}"] = write_decision(decision)

    def result_of(
        self,
        call: CallState,
        error: Error | None,
        value: Any = None,
        json: str = "null",
        media: tuple[Media, ...] = (),
    ) -> Result:
        # Only this process knows the orchestrator of a batch that paused inside the tool, and any
        # worker may be given the resume. So the call fails, and nothing goes on as if it were done.
        if call.nested:
            error = error or _paused_inside(list(call.nested))
            call.nested = None
        return super().result_of(call, error, value, json, media)

    def _tell(self, listeners: Sequence[Callable[[FinishedBatch], None]]) -> None:
        """They would take each call for a batch."""


async def _changed(request: Request) -> Decision:
    """Answers for a call that needed no approval when it was checked, and does now."""
    return CHANGED


def _paused_inside(batch_ids: Sequence[str]) -> Error:
    message = (
        "It ran, but a call that it made is waiting for a person's approval (in batch "
        f"{listing(batch_ids)}), which a durable batch cannot wait for."
    )
    return Error("tool_error", message, False, "Do not call it again. Tell the user.")
