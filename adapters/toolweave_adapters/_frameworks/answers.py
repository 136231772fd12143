"""Turns a framework's reply into the batch's value, and the batch's result into an answer."""

from typing import Any

from toolweave import Error, Result, Submission
from toolweave.lowlevel import Engine

from .._common.render import render
from .calls import Answer, TurnCall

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


def is_final(call: TurnCall, settings: Engine) -> bool:
    """Whether the batch is sure to leave the call's reply as it is, so nobody need wait for it."""
    if settings.middleware or call.references or call.edited or call.tool.untrusted:
        return False
    return call.reply is not None and call.reply.ok and not call.tool.options.get("failed")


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
