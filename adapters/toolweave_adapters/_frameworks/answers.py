"""Turns a framework's reply into the batch's value, and the batch's result into an answer."""

from typing import Any

from toolweave import Error, Result, Submission, ToolError

from .._common.render import render
from .calls import Answer, Reply, TurnCall
from .values import json_form

DEFERRED = "Handed to the application to run."
"""The value in the batch of a call that the framework does not run itself."""

_HELD = Error(
    "skipped",
    "Not run: an earlier call was waiting for approval.",
    False,
    "Look at how that call ended, then call this again if it is still needed.",
)
_STOPPED = Error("skipped", "Not run: the run stopped before its turn came.", True)
_SKIPPED = '{"ok":false,"error":"skipped"'


def refusal(error: Error) -> str:
    """The text that a model reads for a call that ended with this error of ours."""
    return render(Result("", "", 0, error=error))


HALTED = Answer(None, refusal(_STOPPED), False, held=True)


def is_skip(output: Any) -> bool:
    """Whether a call's output says that toolweave did not run it."""
    return isinstance(output, str) and output.startswith(_SKIPPED)


def value_of(reply: Reply, *, wanted: bool) -> Any:
    """The value of an attempt, or None unless it is `wanted`. Raises the attempt's failure."""
    if isinstance(reply.failure, Exception):
        raise reply.failure
    if not reply.ok:
        raise ToolError(reply.failure or "It failed.")
    return json_form(reply.value) if wanted else None


def answer_for(call: TurnCall, submission: Submission, *, halted: bool) -> Answer:
    """The framework's own reply where the batch has nothing to add, and else the batch's words."""
    reply, result = call.reply, submission.result
    assert result is not None
    if reply is None and not call.started:
        if submission.paused:
            return Answer(None, refusal(_HELD), False, held=True)
        if halted:
            return HALTED
    if reply is None:
        own = False
    elif reply.paused or reply.deferred:
        own = True
    elif reply.ok:  # middleware may have changed the value, or `failed=` judged it
        own = result.ok and result.value is call.value and not (result.untrusted or result.note)
    else:
        own = not result.ok and (reply.raised is not None or not result.untrusted)
    return Answer(reply, None if own else render(result, envelope=False), result.ok)
