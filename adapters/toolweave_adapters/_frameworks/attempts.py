"""The functions of a turn's stand-in tools: each attempt by the batch is one by the framework."""

import asyncio
from collections.abc import Callable, Sequence
from contextvars import ContextVar, copy_context
from typing import Any

from toolweave import Context, ToolError
from toolweave.lowlevel import AnyTool, Paused

from .calls import Execute, Reply, Status, TurnCall
from .declared import DeclaredTool
from .handover import Handover, Variables
from .permissions import ONE_BY_ONE
from .values import json_form

NOT_RUN = "Not run: the framework stopped before its turn came."
DEFERRED = "Handed to the application to run."
"""The value in the batch of a call that the framework does not run itself."""

_CURRENT: ContextVar["Attempts"] = ContextVar("toolweave_attempts")
_UNSET = object()


class Attempts:
    """Makes the attempts of one batch.

    Args:
        in_place: Hand each attempt to the framework's own task or thread where that is possible.
        watched: The orchestrator may look at values, so they are always put in JSON form.
        is_halted: Whether no more attempts are to begin.
    """

    def __init__(
        self,
        calls: Sequence[TurnCall],
        in_place: bool,
        watched: bool,
        is_halted: Callable[[], bool],
    ) -> None:
        self._calls, self._in_place, self._watched = calls, in_place, watched
        self._is_halted = is_halted

    def __enter__(self) -> None:
        """Make these the attempts of a batch that is opened in this block."""
        self._at_opening = copy_context()
        self._token = _CURRENT.set(self)

    def __exit__(self, *_: object) -> None:
        _CURRENT.reset(self._token)
        del self._token

    async def make(self, context: Context, arguments: dict[str, Any]) -> Any:
        """Make one attempt in an event loop. Gives its value, or raises its failure."""
        call, item = self._calls[context.position - 1], context.item is not None
        resolved = call.resolve(arguments)
        if call.status is Status.DEFERRED:
            call.resolved = resolved or dict(call.written)
            return self._conclude(call, item, Reply(deferred=True))
        # Items and hedged reads make several attempts at once, which one task cannot do.
        if self._in_place and not item and not call.tool.options.get("hedge"):
            call.handover = handover = Handover(resolved, self._set_by_batch())
            call.wake()
            return self._value(call, item, await handover.outcome())
        self._begin(call)
        while call.execute is None:  # the framework waited for this before it gave its executor
            call.wake()
            await call.changed()
        try:
            reply = await self._executor(call)(resolved, item)
        except GeneratorExit:
            raise
        except BaseException as error:
            task = asyncio.current_task()
            if isinstance(error, asyncio.CancelledError) and task and task.cancelling():
                raise
            reply = Reply.ending_run(error)
        return self._conclude(call, item, reply)

    def make_sync(self, context: Context, arguments: dict[str, Any]) -> Any:
        """`make`, in one of the batch's threads."""
        call, item = self._calls[context.position - 1], context.item is not None
        self._begin(call)
        try:
            reply = self._executor(call)(call.resolve(arguments), item)
        except BaseException as error:
            reply = Reply.ending_run(error)
        return self._conclude(call, item, reply)

    def _begin(self, call: TurnCall) -> None:
        # In this order, since a turn that halts cancels the calls that have not started.
        had_started, call.started = call.started, True
        if self._is_halted():
            call.started = had_started
            raise ToolError(NOT_RUN)
        if call.reply is not None and not call.reply.fatal:
            call.reply = None

    def _set_by_batch(self) -> Variables:
        """The context variables that the batch and its middleware have set for this attempt."""
        before = self._at_opening.get
        return [
            (variable, value)
            for variable, value in copy_context().items()
            if before(variable, self) is not value and value is not self
        ]

    def _executor(self, call: TurnCall) -> Execute:
        """Take on the framework's context variables, but for those that the batch has set."""
        assert call.execute is not None
        base = self._at_opening
        for variable, value in call.variables.items() if call.variables else ():
            before = base.get(variable, _UNSET)
            if before is not value and variable is not _CURRENT and variable.get(_UNSET) is before:
                variable.set(value)
        return call.execute

    def _conclude(self, call: TurnCall, item: bool, reply: Reply) -> Any:
        # The first of a hedged read's attempts to succeed is the one that counts.
        if reply.fatal if item else call.reply is None or not call.reply.ok:
            call.reply = reply
        return self._value(call, item, reply)

    def _value(self, call: TurnCall, item: bool, reply: Reply) -> Any:
        if item and (reply.paused or reply.deferred):
            raise ToolError("It needs approval.", code="needs_approval", suggestion=ONE_BY_ONE)
        options = call.tool.options
        if reply.paused or (reply.deferred and (call.referenced or options.get("precondition"))):
            raise Paused
        if isinstance(reply.failure, Exception):
            raise reply.failure
        if reply.failure is not None:
            raise ToolError(reply.failure)
        wanted = item or call.referenced or self._watched or options
        value = DEFERRED if reply.deferred else json_form(reply.value) if wanted else None
        if call.reply is reply:
            call.value = value
        return value


def stand_ins(
    calls: Sequence[TurnCall], needs_thread: Callable[[TurnCall], bool] | None = None
) -> tuple[AnyTool, ...]:
    """The batch's tools for these calls.

    Args:
        needs_thread: Whether a sync call is to run in one of the batch's threads.
    """
    functions: dict[DeclaredTool, Callable[..., Any]] = {}
    for call in calls:
        if needs_thread is not None and needs_thread(call):
            functions[call.tool] = _run_sync
        elif call.tool not in functions:
            functions[call.tool] = _run
    return tuple({tool.name: tool.stand_in(fn) for tool, fn in functions.items()}.values())


async def _run(_toolweave: Context, **arguments: Any) -> Any:
    return await _CURRENT.get().make(_toolweave, arguments)


def _run_sync(_toolweave: Context, **arguments: Any) -> Any:
    return _CURRENT.get().make_sync(_toolweave, arguments)
