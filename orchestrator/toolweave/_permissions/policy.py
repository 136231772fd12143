"""Whether a call may run: its caller's scopes, its tool's rules and the application's policy.

Any doubt refuses the call, or asks a person.
"""

import inspect
from typing import Any

from .._base.caller import scopes_of
from .._base.calls import Error
from .._base.requests import Policy, Request, read_only_arguments
from .._base.text import listing
from .._planning.job import Job
from .._planning.records import BatchInfo, CallRecord

FINAL = "Do not try again. Tell the user."


def check_scopes(batch: BatchInfo, job: Job) -> Error | None:
    """The refusal of a call whose caller lacks a scope that its tool requires."""
    assert job.tool is not None
    try:
        if lacking := job.tool.scopes.difference(scopes_of(batch.caller)):
            return _forbidden(f"The caller lacks the scopes: {listing(sorted(lacking))}.")
    except TypeError:
        return _forbidden("The caller's scopes could not be read.")
    return None


def reason_to_ask(batch: BatchInfo, job: Job) -> str:
    """Why the call needs approval whatever the policy says, or nothing if it does not."""
    if job.risk:
        return job.risk
    if job.confirm is True:
        return "It is a write." if job.writes else "The tool always needs approval."
    if callable(job.confirm):
        assert job.arguments is not None
        try:
            if job.confirm(job.arguments, batch.caller, batch.deps):
                return "The tool needs approval for these arguments."
        except Exception as error:
            batch.complain("hook_failed", error, hook="confirm", tool=job.name)
            return "The tool's rule on approval failed."
    return ""


async def consult(policy: Policy, request: Request) -> tuple[str, str | None]:
    """Call a policy, sync or async. Returns its verdict, and its reason if it gave one.

    Raises:
        ValueError: It returned something other than a ruling.
    """
    ruling: Any = policy(request)
    if inspect.isawaitable(ruling):
        ruling = await ruling
    verdict, reason = ruling if isinstance(ruling, tuple) else (ruling, None)
    if verdict not in ("allow", "deny", "ask"):
        raise ValueError('a policy must return "allow", "deny" or "ask"')
    return verdict, reason


async def apply_policy(policy: Policy, batch: BatchInfo, call: CallRecord) -> Error | str:
    """The policy's refusal of the call, or else why it asks for approval, which may be nothing."""
    try:
        verdict, reason = await consult(policy, request_for(batch, call))
    except Exception as error:
        batch.complain("hook_failed", error, hook="policy", tool=call.job.name)
        return _forbidden("The permission check failed.")
    if verdict == "allow":
        return ""
    said: str | None = batch.secrets.scrub(reason)
    if verdict == "deny":
        return _forbidden(said or "The policy does not allow this call.")
    return said or "The policy asks for approval."


def request_for(batch: BatchInfo, call: CallRecord, expires: float | None = None) -> Request:
    """The call as the application's hooks see it. With `expires`, it is one that is paused."""
    job = call.job
    masked = batch.secrets.masked(job) if batch.has_secrets else None
    return Request(
        job.position,
        job.call.id,
        job.name,
        read_only_arguments(job.copy_arguments(), masked),  # a copy, so what was approved runs
        call.reason,
        job.item,
        batch.caller,
        not job.writes,
        job.taint,
        expires,
        batch.id,
        batch.deps if expires is None else None,
        call.place if call.place[:1].isalpha() else 0,
    )


def _forbidden(message: str) -> Error:
    return Error("permission_denied", message, False, FINAL)
