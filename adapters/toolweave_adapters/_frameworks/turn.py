"""Runs as one batch the calls that a framework hands over one at a time.

The batch is an ordinary one, whose tools call the host's executor. Rules:

1. The batch's policy holds each call until the host has offered it, or said what else became of
   it. Until then it takes no claim, slot or rate, so a host that offers only a few calls at a
   time cannot be stuck behind one that it has not offered.
2. A call that the host finished earlier stands in the batch as its value, and runs nothing.
3. Once a call waits for a person, the calls behind it do not run.
4. The batch ends before the last of the host's tasks returns, and is cancelled with any of them.
"""

import asyncio
import inspect
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from contextvars import ContextVar, copy_context
from copy import copy
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import anyio
import anyio.to_thread

from toolweave import (
    Batch,
    Call,
    Context,
    Decision,
    Error,
    Request,
    Result,
    Ruling,
    ToolError,
    tool,
)
from toolweave.lowlevel import AnyTool, as_tool_error, guarded, jsonable

from .._common.render import render
from .seat import Answer, Fate, Reply, Seat, signal
from .toolbox import HostTool, Toolbox

if TYPE_CHECKING:
    import networkx as nx

PATIENCE = 30.0
"""Seconds of stillness after which a call that the host never offered counts as failed."""

_TURN: ContextVar["HostedTurn"] = ContextVar("toolweave_turn")
_UNSET = object()
_AWAITED = (None, Fate.OFFERED, Fate.PENDING)
_BY_HOST = "The application decides on it."
_ONE_BY_ONE = "Write one call for each element instead of [each]."
_HELD = Error(
    "skipped",
    "Not run: an earlier call was waiting for approval.",
    False,
    "Look at how that call ended, then call this again if it is still needed.",
)


class HostedTurn:
    """Settle the seats whose fate is known, `offer` the others, and await each one's `answer`."""

    def __init__(
        self,
        toolbox: Toolbox,
        calls: Iterable[Call],
        deps: Any,
        tools: Mapping[str, HostTool] | None = None,
    ) -> None:
        self._toolbox, self._deps = toolbox, deps
        self._tools: dict[str, HostTool] = {}
        self.seats: list[Seat] = []
        for call in calls:
            if call.name not in self._tools:
                with suppress(ValueError):  # no tool can have that name, and the batch says so
                    known = (tools or {}).get(call.name) or toolbox.find(call.name)
                    self._tools[call.name] = known or HostTool(call.name, {}, {})
            own = self._tools.get(call.name)
            self.seats.append(Seat(call, own.marks if own else {}))
        self.ended = signal()
        self._lock = threading.Lock()
        self._driver: object = None
        self._batch: Batch | None = None
        self.cancelled = False
        self._variables: Mapping[ContextVar[Any], Any] = {}
        self._waiting: set[Seat] = set()
        self._moved = time.monotonic()
        self._paused: set[int] = set()
        self._behind: set[int] = set()
        self._graph: nx.DiGraph[int] | None = None

    @property
    def started(self) -> bool:
        return self._driver is not None

    def start(self) -> None:
        """Start the batch in this event loop, unless it has started. Executors are async."""
        if self._driver is None:
            self._driver = asyncio.ensure_future(self._drive(_run))

    def start_sync(self) -> None:
        """Start the batch in a thread, unless it has started. Executors are sync."""
        with self._lock:
            if self._driver is None:
                work = (asyncio.run, self._drive(_run_sync))
                self._driver = thread = threading.Thread(target=copy_context().run, args=work)
                thread.start()

    async def answer(self, seat: Seat) -> Answer:
        self._waiting.add(seat)
        self._moved = time.monotonic()
        try:
            return await asyncio.wrap_future(seat.answered)
        except asyncio.CancelledError:
            await self.stop()
            raise
        finally:
            self._waiting.discard(seat)

    def answer_sync(self, seat: Seat) -> Answer:
        self._waiting.add(seat)
        self._moved = time.monotonic()
        try:
            return seat.answered.result()
        except KeyboardInterrupt:
            self.cancel()
            raise
        finally:
            self._waiting.discard(seat)

    async def stop(self) -> None:
        """Cancel the batch, and wait until its calls have stopped."""
        self.cancel()
        with anyio.CancelScope(shield=True):
            while self._driver is not None and not self.ended.done():
                with suppress(asyncio.CancelledError):  # the caller is already unwinding
                    await asyncio.wrap_future(self.ended)

    def cancel(self) -> None:
        self.cancelled = True
        if (batch := self._batch) is not None:
            batch.cancel()

    async def _drive(self, fn: Callable[..., Any]) -> None:
        last: tuple[Seat, Answer] | None = None
        failure: BaseException = asyncio.CancelledError()
        try:
            _TURN.set(self)
            self._variables = copy_context()
            self._prepare(fn)
            timeout = 0 if self.cancelled else None
            batch = self._host.start(
                self._calls, deps=self._deps, caller=self._caller, timeout=timeout
            )
            async with batch:
                self._batch = batch
                async for event in batch:
                    if event.kind == "finished" and event.item is None:
                        self._moved = time.monotonic()
                        seat = self.seats[event.position - 1]
                        answer = self._conclude(seat, event.result)
                        if seat.fate in _AWAITED and self._is_last(seat):
                            last = seat, answer
                        else:
                            seat.answered.set_result(answer)
        except Exception as error:
            failure = error
        finally:
            # A host may keep the turn for a call that it has yet to offer, but not its whole run.
            self._batch, self._driver, self._variables = None, True, {}
            for seat in self.seats:
                seat.offered = None
            self.ended.set_result(None)
            if last is not None:
                last[0].answered.set_result(last[1])
            for seat in self.seats:
                if not seat.answered.done():
                    seat.answered.set_exception(failure)

    def _is_last(self, seat: Seat) -> bool:
        """Whether the host has no other call left to wait for, or to offer."""
        while self._open and (self._open[-1] is seat or not _is_open(self._open[-1])):
            self._open.pop()
        return not self._open

    def _prepare(self, fn: Callable[..., Any]) -> None:
        tools: dict[str, AnyTool] = {name: own.running(fn) for name, own in self._tools.items()}
        self._open = list(self.seats)
        self.refers = any(seat.referring for seat in self.seats)
        self._calls: list[Call] = []
        for seat in self.seats:
            own = self._tools.get(seat.call.name)
            if own is None:
                self._calls.append(seat.call)
            elif seat.fate in (Fate.DONE, Fate.APART):
                # A reference names its source's tool by letters and digits only, so it still fits.
                name = f"{own.name}*"
                if name not in tools:
                    real = tools[own.name]
                    tools[name] = tool(
                        _recall,
                        name=name,
                        reads=[],
                        untrusted=real.untrusted,
                        sensitive=real.sensitive,
                    )
                self._calls.append(Call(seat.call.id, name))
            else:
                self._calls.append(own.call(seat))
        shared = self._toolbox.orchestrator.with_tools(())
        # Calls wait for the host here. Only the application's own policy can make a write ask.
        shared.policy, shared.approve = self._admit, self._approve
        self._host = shared.with_tools(tools.values())
        self._caller = self._toolbox.caller and self._toolbox.caller(self._deps)

    def _after(self, position: int) -> set[int]:
        """The calls that may have to wait for this one."""
        import networkx as nx

        if self._graph is None:
            self._graph = self._host.plan(self._calls, caller=self._caller, deps=self._deps).graph
        return nx.descendants(self._graph, position)

    def _pause(self, position: int) -> None:
        with self._lock:
            self._paused.add(position)
            if position not in self._behind and len(self.seats) > 1:
                self._behind |= self._after(position)

    async def _admit(self, request: Request) -> Ruling:
        seat = self.seats[request.position - 1]
        while seat.fate is None:
            with anyio.move_on_after(PATIENCE):
                await asyncio.wrap_future(seat.arrived)
            if seat.fate is None and self._is_missing(request.position):
                seat.settle(Fate.FAILED)
        if seat.fate in (Fate.DONE, Fate.APART):
            return "allow"
        if seat.fate is Fate.FAILED:
            return "deny", "Not run: the framework did not hand it over in time."
        ruling: Any = "allow"
        if (policy := self._toolbox.orchestrator.policy) and seat.fate is not Fate.DENIED:
            ruling = policy(self._typed(request))
            if inspect.isawaitable(ruling):
                ruling = await ruling
        allowed = (ruling[0] if isinstance(ruling, tuple) else ruling) == "allow"
        decided = seat.fate is not Fate.OFFERED or seat.approved
        if allowed and (decided or self._tools[request.name].reviewed):
            return "ask", _BY_HOST
        return ruling  # type: ignore[no-any-return]

    def _typed(self, request: Request) -> Request:
        typed = self._tools[request.name].typed(request.arguments)
        return replace(request, arguments=guarded(typed, getattr(request.arguments, "hidden", ())))

    def _is_missing(self, position: int) -> bool:
        """Hosts offer calls in order. One that is merely queued is behind all that wait here."""
        if time.monotonic() - self._moved < PATIENCE:
            return False
        waiting = [n for n, seat in enumerate(self.seats, 1) if seat in self._waiting]
        return not waiting or waiting[-1] > position or bool(self._after(position) & set(waiting))

    async def _approve(self, request: Request) -> bool | Decision:
        seat = self.seats[request.position - 1]
        if seat.fate is Fate.PENDING:
            if request.item is not None:
                return Decision(False, None, _ONE_BY_ONE)
            resolved = self._tools[request.name].resolve(seat, request.arguments)
            seat.resolved = dict(seat.written) if resolved is None else resolved
            self._pause(request.position)
        if seat.fate is not Fate.OFFERED:
            return False
        if seat.approved or request.reason == _BY_HOST:
            return True
        approve: Any = self._toolbox.orchestrator.approve
        if approve is None:
            return Decision(False, None, f"{request.reason} Nobody is here to approve it.")
        request = self._typed(request)
        if inspect.iscoroutinefunction(approve):
            answer = approve(request)
        else:
            answer = await anyio.to_thread.run_sync(approve, request, abandon_on_cancel=True)
        return await answer if inspect.isawaitable(answer) else answer  # type: ignore[no-any-return]

    def _execute(self, context: Context, arguments: dict[str, Any]) -> Any:
        seat = self.seats[context.position - 1]
        seat.reply = None
        if context.position in self._behind:
            raise ToolError(
                "Not run. It comes after a call that is waiting for approval.", code="skipped"
            )
        assert seat.offered is not None
        execute, variables = seat.offered
        # The host's variables, but for those that the batch has set for this attempt.
        for variable, value in variables.items():
            if variable.get(_UNSET) is self._variables.get(variable, _UNSET):
                variable.set(value)
        resolved = self._tools[seat.call.name].resolve(seat, arguments)
        return execute(resolved, context.item is not None)

    def _take(self, context: Context, reply: Reply) -> Any:
        """The value of an attempt, or its failure."""
        if context.item is not None and reply.paused:
            raise ToolError("It needs approval.", code="needs_approval", suggestion=_ONE_BY_ONE)
        if context.item is None or (reply.raised and reply.failure is None):
            self.seats[context.position - 1].reply = reply
        if reply.paused:
            self._pause(context.position)
            raise ToolError("It is waiting for approval.", code="needs_approval")
        if isinstance(reply.failure, Exception):
            raise reply.failure
        if reply.failure is not None or reply.raised is not None:
            raise ToolError(reply.failure or as_tool_error(reply.raised or Exception()).message)
        return reply.value if isinstance(reply.value, str) else jsonable(reply.value)

    def _conclude(self, seat: Seat, result: Result) -> Answer:
        error = result.error
        if (
            error
            and error.code == "skipped"
            and self._paused
            and min(self._paused) < result.position
        ):
            result = copy(result)
            result.error = _HELD
            return Answer(None, render(result), False, held=True)
        reply, seat.value = seat.reply, result.value
        own = reply is not None and (
            reply.raised is not None or reply.paused or not result.untrusted
        )
        return Answer(reply, None if own else render(result, envelope=False), result.ok)


def _is_open(seat: Seat) -> bool:
    return seat.fate in _AWAITED and not seat.answered.done()


async def _run(_toolweave: Context, **arguments: Any) -> Any:
    turn = _TURN.get()
    return turn._take(_toolweave, await turn._execute(_toolweave, arguments))


def _run_sync(_toolweave: Context, **arguments: Any) -> Any:
    turn = _TURN.get()
    return turn._take(_toolweave, turn._execute(_toolweave, arguments))


async def _recall(context: Context) -> Any:
    turn = _TURN.get()
    seat = turn.seats[context.position - 1]
    if seat.fate is Fate.APART and turn.refers:
        raise ToolError("Its value cannot be referred to.", code="invalid_reference")
    return jsonable(seat.value)
