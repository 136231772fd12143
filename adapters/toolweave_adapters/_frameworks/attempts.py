"""The functions of a turn's stand-in tools: each attempt by the batch is one by the framework."""

import asyncio
from collections.abc import Callable, Sequence
from contextvars import Context, ContextVar, copy_context
from typing import Any

from toolweave import ToolError
from toolweave.lowlevel import AnyTool, Paused, running_call

from .calls import Reply, Status, TurnCall
from .handover import Handover
from .permissions import ONE_BY_ONE
from .values import json_form

NOT_RUN = "Not run: the framework stopped before its turn came."
DEFERRED = "Handed to the application to run."
"""The value in the batch of a call that the framework does not run itself."""

_CURRENT: ContextVar["Attempts"] = ContextVar("toolweave_attempts")
_UNSET = object()


class Attempts:
    """Makes the attempts of a batch that is opened inside its `with` block.

    Args:
        in_place: Hand each attempt to the framework's own task or thread where that is possible.
        watched: The orchestrator may look at values, so they are always put in JSON form.

    Attributes:
        halted: No more attempts are to begin.
    """

    halted = False

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        calls: Sequence[TurnCall],
        in_place: bool,
        watched: bool,
    ) -> None:
        self._loop = loop
        self._calls, self._in_place, self._watched = calls, in_place, watched

    def __enter__(self) -> None:
        self._at_opening = copy_context()
        self._token = _CURRENT.set(self)

    def __exit__(self, *_: object) -> None:
        _CURRENT.reset(self._token)
        del self._token

    async def make(self, arguments: dict[str, Any]) -> Any:
        """Make one attempt in an event loop. Gives its value, or raises its failure."""
        position, index = running_call()
        call, item = self._calls[position - 1], index is not None
        resolved = call.resolve(arguments) if call.references or call.edited else None
        if call.status is Status.DEFERRED:
            call.resolved = resolved or dict(call.written)
            return self._conclude(call, item, Reply(deferred=True))
        # Items and hedged reads make several attempts at once, which one task cannot do.
        if self._in_place and not item and not call.tool.hedged:
            call.handover = handover = Handover(self._loop, resolved, self._at_opening)
            call.wake()
            return self._value(call, item, await handover.outcome())
        self._begin(call)
        while call.execute is None:  # the framework waited for this before it gave its executor
            call.wake()
            await call.changed(self._loop)
        if call.variables is not None:
            self._take_on(call.variables)
        try:
            reply = await call.execute(resolved, item)
        except GeneratorExit:
            raise
        except BaseException as error:
            task = asyncio.current_task()
            if isinstance(error, asyncio.CancelledError) and task and task.cancelling():
                raise
            reply = Reply.ending_run(error)
        return self._conclude(call, item, reply)

    def make_sync(self, arguments: dict[str, Any]) -> Any:
        """`make`, in one of the batch's threads."""
        position, index = running_call()
        call, item = self._calls[position - 1], index is not None
        self._begin(call)
        if call.variables is not None:
            self._take_on(call.variables)
        try:
            assert call.execute is not None
            reply = call.execute(call.resolve(arguments), item)
        except BaseException as error:
            reply = Reply.ending_run(error)
        return self._conclude(call, item, reply)

    def _begin(self, call: TurnCall) -> None:
        # In this order, since a turn that halts cancels the calls that have not started.
        had_started, call.started = call.started, True
        if self.halted:
            call.started = had_started
            raise ToolError(NOT_RUN)
        if call.reply is not None and not call.reply.fatal:
            call.reply = None

    def _take_on(self, variables: Context) -> None:
        """Take on the framework's context variables, but for those that the batch has set."""
        for variable, value in variables.items():
            before = self._at_opening.get(variable, _UNSET)
            if before is not value and variable is not _CURRENT and variable.get(_UNSET) is before:
                variable.set(value)

    def _conclude(self, call: TurnCall, item: bool, reply: Reply) -> Any:
        # The first of a hedged read's attempts to succeed is the one that counts.
        if reply.fatal if item else call.reply is None or not call.reply.ok:
            call.reply = reply
        return self._value(call, item, reply)

    def _value(self, call: TurnCall, item: bool, reply: Reply) -> Any:
        if not reply.ok:
            value = _raise_unless_deferred(call, item, reply)
        elif item or call.referenced or self._watched or call.tool.value_matters:
            value = json_form(reply.value)
        else:
            return None
        if call.reply is reply:
            call.value = value
        return value


def _raise_unless_deferred(call: TurnCall, item: bool, reply: Reply) -> str:
    """Tell the batch of a reply that has no value."""
    if item and (reply.paused or reply.deferred):
        raise ToolError("It needs approval.", code="needs_approval", suggestion=ONE_BY_ONE)
    needed = call.referenced or call.tool.options.get("precondition")
    if reply.paused or (reply.deferred and needed):
        raise Paused
    if isinstance(reply.failure, Exception):
        raise reply.failure
    if reply.failure is not None:
        raise ToolError(reply.failure)
    return DEFERRED


def stand_ins(
    calls: Sequence[TurnCall], needs_thread: Callable[[TurnCall], bool] | None = None
) -> tuple[AnyTool, ...]:
    """The batch's tools for these calls.

    Args:
        needs_thread: Whether a sync call is to run in one of the batch's threads.
    """
    tools: dict[str, AnyTool] = {}
    for call in calls:
        if needs_thread is not None and needs_thread(call):
            tools[call.tool.name] = call.tool.stand_in(_run_sync)
        elif call.tool.name not in tools:
            tools[call.tool.name] = call.tool.stand_in(_run)
    return tuple(tools.values())


async def _run(**arguments: Any) -> Any:
    return await _CURRENT.get().make(arguments)


def _run_sync(**arguments: Any) -> Any:
    return _CURRENT.get().make_sync(arguments)
