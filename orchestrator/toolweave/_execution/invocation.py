"""What stands between an attempt and its tool's function: arguments, middleware and the value."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from .._base.calls import Error, Result
from .._base.context import Context
from .._base.errors import CHECK, Refusal, as_tool_error, error_for_model
from .._base.text import shorten, well_formed
from .._base.values import dump_value
from .._journal.ids import idempotency_key
from .._loop.signals import raised_by_signal
from .._permissions.policy import request_for
from .._tools.finishing import finish_async
from .call_state import CallState
from .grant import Grant
from .lifetime import LINEAGE
from .state import RunState
from .threaded import in_thread, leave_thread

_TOOK_EFFECT = "Do not call it again: it took effect."


def context_for(run: RunState, call: CallState, fencing_token: int | None) -> Context:
    """The `Context` of the attempt that is beginning in this task."""
    info, job = run.info, call.job
    return Context(
        info.caller,
        info.deps,
        info.id,
        job.call.id,
        job.position,
        job.item,
        call.attempts,
        idempotency_key(info.id, call.place or f"#{job.position}"),
        fencing_token,
        None if run.emit is None else partial(_progress, run, call),
        LINEAGE.get(),
    )


def _progress(
    run: RunState, call: CallState, message: str, done: float | None, total: float | None
) -> None:
    def announce() -> None:
        if call.result is None:  # an abandoned thread may report long after
            run.announce("progress", call, None, run.info.secrets.scrub(str(message)), done, total)

    run.loop.call(announce)


async def through_middleware(
    run: RunState, call: CallState, grant: Grant | None, arguments: dict[str, Any]
) -> Any:
    """Call the tool inside the middleware, the first of which is outermost."""
    tool, decided = call.job.tool, call.decision is not None
    called = returned = False
    assert tool is not None

    async def call_tool() -> Any:
        nonlocal called, returned
        lent = arguments | call.job.lend_arguments(True, decided) if called else arguments
        call.source, called = None, True
        if tool.is_async:
            value = await finish_async(tool.run(**lent))
        elif grant is not None and grant.thread is not None and grant.thread.leave(lambda: None):
            raise Refusal("resource_busy", "Not run again: it is still running.")
        else:
            value = await in_thread(run, call, grant, lent)
        returned = True
        return value

    if call.attempts == 1:
        call.source = "middleware"
    call_next: Callable[[], Awaitable[Any]] = call_tool
    try:
        request = request_for(run.info, call)
        for layer in reversed(run.engine.middleware):
            call_next = partial(layer, request, call_next)
        value = await finish_async(call_next())  # one may return `call_next()` without awaiting it
    except Exception as raised:
        if returned and not call.job.idempotent and not raised_by_signal(raised):
            error = error_for_model(as_tool_error(raised), run.info.secrets.scrub)
            raise Refusal(error.code, error.message, _TOOK_EFFECT) from None
        raise
    if grant is not None:  # the middleware may have stopped waiting, and given a value of its own
        leave_thread(run, call, grant)
    return value


def result_with(run: RunState, call: CallState, value: Any) -> Result:
    """The result of a call whose tool has returned `value`."""
    tool = call.job.tool
    assert tool is not None
    try:
        text, media = dump_value(value)
    except Exception as error:
        message = f"It ran, but its value cannot be sent as JSON: {run.info.describe(error)}"
        # A function that the tool returned, and so never called, may be the write itself.
        advice = CHECK if callable(value) else _TOOK_EFFECT
        failure = Error("tool_error", message, False, advice if call.job.writes else None)
        return run.result_of(call, failure)
    verdict = None if tool.failed is None else _judge(run, tool.failed, value)
    return run.result_of(call, verdict, value, text, media)


def _judge(run: RunState, failed: Callable[[Any], object], value: Any) -> Error | None:
    try:
        verdict = failed(value)
        if not verdict:
            return None
    except Exception as error:  # a success that cannot be checked must not let a commit through
        return Error("tool_error", f"Its value could not be checked: {run.info.describe(error)}")
    message = verdict if isinstance(verdict, str) else "It ran, and its value reports a failure."
    return Error("tool_error", well_formed(shorten(run.info.secrets.scrub(message), 4000)))
