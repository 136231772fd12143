"""What one attempt holds while it runs: claims, slots and rate, and a coordinator's lease.

An attempt asks the coordinator once this process's gate has let it through. If it must wait there,
it gives its slots back, or it would stall calls that need no lease, and could deadlock with the
holder's nested batch. With the lease it returns to the gate, and keeps the lease only briefly if it
must wait there in turn.
"""

from collections.abc import Callable, Sequence
from functools import partial

from .._base.calls import Error
from .._base.errors import ToolError
from .._loop.backend import Signal
from .._loop.threads import ThreadCall
from .._scheduling.bucket import NEVER
from .._scheduling.claims import Claim
from .._scheduling.coordinator import Lease
from .._scheduling.gate import GATE
from .._scheduling.gate_request import GRANTED, WAITING, GateRequest, notify
from .._scheduling.limit import Need
from .call_state import CallState
from .lifetime import Lifetime

_LEASE_WAIT = 1.0
"""Seconds for which a lease waits for slots. With none, a busy process would never have both."""


class Grant:
    """One attempt's dealings with the gate and the coordinator.

    Args:
        run: The attempt's batch.
        call: The attempt's call.
        above: The grants of the tools inside which the batch was started, nearest first.

    Attributes:
        request: What it asks of the gate. None if it needs nothing there.
        remote: The claims and limits that it asks of the coordinator, if any.
        thread: For a sync tool, its call in a thread, which may outlast the loop.
        released: It holds nothing any more.
    """

    __slots__ = (
        "_above",
        "_call",
        "_healthy",
        "_noticed",
        "_on_decided",
        "_retry_after",
        "_run",
        "lease",
        "released",
        "remote",
        "request",
        "thread",
    )

    def __init__(self, run: Lifetime, call: CallState, above: "Sequence[Grant]") -> None:
        self._run, self._call, self._above = run, call, above
        self.lease: Lease | None = None
        self.request: GateRequest | None = None
        self.remote: tuple[Sequence[Claim], Sequence[Need]] | None = None
        self.released = False
        self.thread: ThreadCall | None = None
        self._on_decided: Callable[[Error | None], None] | None = None
        self._noticed: Signal | None = None
        self._healthy: bool | None = None
        self._retry_after: float | None = None

    def ask(self, on_decided: Callable[[Error | None], None]) -> None:
        """Go to the gate. `on_decided` is called on the loop, with its refusal or with None."""
        run, job = self._run, self._call.job
        assert job.tool is not None
        engine, claims = run.engine, job.keys
        for key, _ in claims:
            if not key:  # a claim on anything holds within its batch only
                claims = [claim for claim in job.keys if claim[0]]
        needs = engine.shared.needs_of(job.tool)
        if job.needs:
            needs = (*job.needs, *needs)
        if engine.coordinator is not None:
            named = [need for need in needs if need.limit.name]
            self.remote = (claims, named) if claims or named else None
            claims, needs = (), [need for need in needs if not need.limit.name]
        if not claims and not needs:
            on_decided(None)
            return
        self._on_decided = on_decided
        self.request = request = GateRequest(
            engine.shared,
            run.info,
            claims,
            needs,
            self._call.step.priority,
            next((one.request for one in self._above if one.request), None)
            if self._above
            else None,
            self._notice,
            self._alive,
            run.began,
            run.deadline,
            job.tool.latency,
            f"call {job.position} ({job.name}) of batch {run.info.id}",
        )
        notify(GATE.request(request, run.now()))

    def _alive(self) -> bool:
        return not self._run.loop.is_closed() or (self.thread is not None and self.thread.running)

    def _notice(self) -> None:
        self._run.loop.call(self._look)

    def _look(self) -> None:
        request = self.request
        assert request is not None
        if self._on_decided is None:
            if self._noticed is not None:
                self._noticed.set()
        elif request.status == GRANTED or request.refusal is not None:
            on_decided, self._on_decided = self._on_decided, None
            on_decided(request.refusal)
        elif request.alarm != NEVER:
            self._run.timers.at(request.alarm, self._poke)

    def _poke(self) -> None:
        request, now = self.request, self._run.now()
        if request is not None and request.status == WAITING and request.alarm <= now:
            notify(GATE.poke(request, now))

    @property
    def lost(self) -> bool:
        """Whether the coordinator has stopped holding its claims."""
        return self.lease is not None and not self.lease.valid

    @property
    def has_slots(self) -> bool:
        """Whether it holds part of a concurrency limit."""
        return self.request is not None and bool(self.request.slots)

    def begin(self, now: float) -> None:
        """The tool starts, which is when it counts against a rate. Any thread may call this."""
        if self.request is not None:
            for start in self.request.starts:
                start.time = now
        if self.lease is not None:
            self.lease.begin()

    def note_waits(self) -> None:
        """Add the time spent at the gate to the call's waits."""
        if self.request is not None and (waited := self.request.waited):
            self.request.waited = None
            for cause, seconds in waited.items():
                self._call.add_wait(cause, seconds)

    def report(self, healthy: bool, retry_after: float | None) -> None:
        """Tell the tool's limits what its service said."""
        self._healthy, self._retry_after = healthy, retry_after
        if self.request is not None and self._call.job.needs:
            GATE.report(self.request, self._run.now(), healthy, retry_after)

    def refund(self) -> None:
        """The tool was not started, so it takes none of any rate."""
        if self.request is not None:
            for start in self.request.starts:
                start.time = -NEVER

    def abandon(self) -> None:
        """The tool's thread runs on, so those that it blocks are to give up in a while."""
        if self.request is not None:
            notify(GATE.abandon(self.request, self._run.now()))
        if self.lease is not None:
            self.lease.abandon()

    def release(self) -> None:
        """Give everything back, or stop waiting for it. Any thread may call this."""
        self.released, self._on_decided, self._above = True, None, ()
        if self.lease is not None:
            self.lease.release(self._retry_after, self._healthy)
        if self.request is not None:
            self.request.on_notice = self.request.alive = None
            notify(GATE.release(self.request, self._run.now()))

    async def take_lease(self, on_lost: Callable[[], None]) -> None:
        """Returns with both the lease and the gate's grant, which it has when this is called."""
        run, request = self._run, self.request
        assert run.engine.coordinator is not None and self.remote is not None
        ancestors = [one.lease for one in self._above if one.lease and not one.released]
        asking = False

        def stand_aside() -> None:
            if asking and request is not None:
                self.refund()
                notify(GATE.release(request, run.now()))

        while True:
            asking = True
            try:
                lease = await run.engine.coordinator.acquire(
                    *self.remote,
                    ancestors,
                    on_lost,
                    run.info.id,
                    self._call.step.priority,
                    partial(run.loop.call, stand_aside),
                )
            finally:
                asking = False
            for cause, seconds in lease.waited.items():
                self._call.add_wait(cause, seconds)
            if request is None or request.status == GRANTED:
                break
            try:
                notify(GATE.request(request, run.now()))
                if await self._granted(request, run.now() + _LEASE_WAIT):
                    break
            except BaseException:
                lease.release()
                raise
            lease.release()
            await self._granted(request, NEVER)
        self.lease = lease

    async def _granted(self, request: GateRequest, give_up: float) -> bool:
        run = self._run
        while request.status == WAITING and (now := run.now()) < give_up:
            if request.alarm <= now:
                notify(GATE.poke(request, now))
                continue
            self._noticed = noticed = run.loop.signal()
            if (when := min(request.alarm, give_up)) != NEVER:
                run.timers.at(when, noticed.set)
            await noticed.wait()
        if error := request.refusal:
            advice = error.suggestion
            raise ToolError(error.message, code=error.code, retryable=True, suggestion=advice)
        return request.status == GRANTED
