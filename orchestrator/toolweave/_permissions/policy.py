"""Whether a call may run: scopes, the host's policy, and approval. Any doubt refuses."""

import inspect
import logging
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, Literal

import anyio.to_thread

from .._base.calls import Decision, Error, Request
from .._base.context import scopes_of
from .._base.errors import as_tool_error, listing
from .._base.log import logger
from .._planning.job import Job
from .._planning.redaction import guarded

if TYPE_CHECKING:
    from .._execution.run import Run

Verdict = Literal["allow", "deny", "ask"]
Ruling = Verdict | tuple[Verdict, str]
Policy = Callable[[Request], Ruling | Awaitable[Ruling]]
Approver = Callable[[Request], bool | Decision | Awaitable[bool | Decision]]

_FINAL = "Do not try again. Tell the user."
PAUSED = Error(
    "needs_approval",
    "Not run yet: it needs a person's approval.",
    False,
    "Do not call it again. Tell the user that it awaits approval.",
)


def permit(run: "Run", job: Job) -> Error | None:
    """Check what the tool and the orchestrator declare, and note whether approval is needed."""
    tool = job.tool
    try:
        if tool.scopes and (lacking := tool.scopes.difference(scopes_of(run.caller))):
            return _forbidden(f"The caller lacks the scopes: {listing(sorted(lacking))}.")
    except TypeError:
        return _forbidden("The caller's scopes could not be read.")
    if job.writes and job.taint:
        _ask(job, f"Its arguments hold untrusted data from {listing(job.taint)}.")
    elif tool.confirm is True:
        _ask(job, "It is a write." if job.writes else "The tool always needs approval.")
    elif callable(tool.confirm):
        assert job.arguments is not None
        try:
            if tool.confirm(job.arguments, run.caller, run.deps):
                _ask(job, "The tool needs approval for these arguments.")
        except Exception as error:
            _complain(run, job, "confirm", error)
            _ask(job, "The tool's rule on approval failed.")
    return None


async def consult(run: "Run", job: Job) -> Error | None:
    """Put the job to the host's policy. "allow" does not waive a tool's own need for approval."""
    assert run.host.policy is not None
    try:
        ruling: Any = run.host.policy(request_for(run, job))
        if inspect.isawaitable(ruling):
            ruling = await ruling
        verdict, reason = ruling if isinstance(ruling, tuple) else (ruling, None)
        if verdict not in ("allow", "deny", "ask"):
            raise ValueError('a policy must return "allow", "deny" or "ask"')
    except Exception as error:
        _complain(run, job, "policy", error)
        return _forbidden("The permission check failed.")
    job.alone = bool(job.tool.confirm) or (
        job.writes and (run.host.serial_writes or bool(job.taint) or verdict == "ask")
    )
    if verdict == "deny":
        return _forbidden(run.secrets.scrub(reason) or "The policy does not allow this call.")
    if verdict == "ask":
        _ask(job, run.secrets.scrub(reason) or "The policy asks for approval.")
    return None


async def ask(run: "Run", job: Job) -> Decision:
    approve: Any = run.host.approve
    try:
        request = request_for(run, job)
        if inspect.iscoroutinefunction(approve):
            answer = approve(request)
        else:  # it may wait on a person
            answer = await anyio.to_thread.run_sync(
                approve, request, abandon_on_cancel=True, limiter=run.runtime.unlimited
            )
        if inspect.isawaitable(answer):
            answer = await answer
    except Exception as error:
        _complain(run, job, "approve", error)
        return Decision(False, None, "Approval could not be obtained.")
    # Only a plain yes counts: the text "no" is true too.
    return answer if isinstance(answer, Decision) else Decision(answer is True)


def denial(decision: Decision) -> Error | None:
    if decision.approved is True:
        return None
    message = f"Not run: approval was denied. {decision.message or ''}".strip()
    return Error("denied", message, False, _FINAL)


def request_for(run: "Run", job: Job, expires: float | None = None) -> Request:
    hidden = run.secrets.hidden(job) if run.host._has_secrets else ()
    return Request(
        position=job.position,
        id=job.call.id,
        name=job.name,
        arguments=guarded(job.copy_arguments(), hidden),  # a copy, so what was approved runs
        reason=job.reason,
        item=job.item,
        caller=run.caller,
        read_only=not job.writes,
        untrusted=job.taint,
        expires=expires,
    )


def _ask(job: Job, reason: str) -> None:
    job.needs_approval, job.reason = True, f"{job.reason} {reason}".strip()


def _forbidden(message: str) -> Error:
    return Error("permission_denied", message, False, _FINAL)


def _complain(run: "Run", job: Job, hook: str, error: Exception) -> None:
    if log := logger("toolweave", logging.ERROR):
        cause = run.clean(as_tool_error(error).message)
        trace_id = run.trace and run.trace.id
        log.error("hook_failed", hook=hook, tool=job.name, error=cause, trace_id=trace_id)
