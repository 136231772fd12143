"""Follows the references of some calls and checks their permission, without running them."""

import json

from pydantic_core import to_json

from .._base.calls import Error
from .._execution import admission
from .._execution.asking import change_arguments
from .._execution.call_state import CallState
from .._journal.format import arguments_digest, shown_arguments
from .._planning.binding import look_up
from .._planning.job import Job
from .._planning.redaction import Secrets
from .assigned_run import AssignedRun
from .messages import AssignedCall, CheckedCall


class CheckingRun(AssignedRun):
    """Admits calls as a local batch does. It carries out none of the scheduler's commands."""

    def admit(self, assigned: AssignedCall) -> tuple[CallState, CheckedCall]:
        """Bind a call, and begin to check it. `complete` adds the rest once the run is `done`."""
        call = self.take(assigned)
        if call.job.sources:
            admission.bind(self, call)
        else:
            admission.admit(self, call)
        if call.items is None:
            return call, _bound(call.job)
        return call, CheckedCall([], items=[_bound(item.job) for item in call.items])

    def complete(self, call: CallState, checked: CheckedCall) -> None:
        """Add what the scopes, the tool's own rule and the policy have said of the call."""
        job = call.job
        checked.claims, checked.alone, checked.writes = list(job.claims), job.alone, _writes(job)
        if call.items is not None:
            for item, its_own in zip(call.items, checked.items or (), strict=True):
                self.complete(item, its_own)
            return
        checked.error = call.step.error
        if checked.error is None and call.reason:
            self._describe_request(call, checked)

    def _describe_request(self, call: CallState, checked: CheckedCall) -> None:
        job, secrets = call.job, self.info.secrets
        checked.reason, checked.digest = secrets.scrub(call.reason), arguments_digest(job)
        checked.shown = json.dumps(shown_arguments(job), ensure_ascii=False, default=str)
        shown = json.loads(checked.shown)
        checked.pinned = {
            name: value
            for name, value in shown.items()
            if name not in job.given or job.given[name] != value
        }
        if self.engine.config.has_secrets:
            masked = secrets.masked(job)
            checked.hidden = [name for name in shown if shown[name] != masked.get(name)]
            checked.masked = json.dumps(masked, ensure_ascii=False) if checked.hidden else None

    def claims(self, assigned: AssignedCall) -> CheckedCall:
        """What the call touches, going by the values and the decision that it has so far."""
        call = self.take(assigned)
        job, decision = call.job, self.decision_on(call)
        if decision is None or not decision.approved or decision.arguments is None:
            return CheckedCall(list(job.claims))
        change_arguments(self, call, decision)  # if they are invalid, `execute` says so
        return CheckedCall(list(job.claims), secrets=secrets_in([job]), writes=_writes(job))

    def abort(self, reason: Error) -> None:
        if self.background:
            self.background.cancel()

    def pump(self) -> None:
        if not self.background:
            self.conclude([], (), 0)


def secrets_in(jobs: list[Job]) -> list[str]:
    """Every spelling of the secrets in the jobs' arguments."""
    secrets = Secrets()
    for job in jobs:
        secrets.learn(job)
    return list(secrets.spellings)


def _bound(job: Job) -> CheckedCall:
    checked, links = CheckedCall([]), job.links
    if job.refusal is None:
        checked.parts = {}
    if links is not None:
        checked.filled, checked.secrets = links.filled, secrets_in([job])
        if job.refusal is None:
            distinct = {reference.text: reference for reference in links.references}
            checked.parts = {
                text: to_json(look_up(links, reference)[0]).decode()
                for text, reference in distinct.items()
            }
    return checked


def _writes(job: Job) -> bool | None:
    return job.writes if job.tool is not None and job.tool.read_only_if is not None else None
