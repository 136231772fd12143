"""What one attempt holds while it runs: claims, slots and rate, and a coordinator's lease.

An attempt asks the coordinator once this process's gate has let it through. If it must wait there,
it gives its slots back, or it would stall calls that need no lease, and could deadlock with the
holder's nested batch. With the lease it returns to the gate, and keeps the lease only briefly if it
must wait there in turn: twice as long each time, so that it has both in the end.
"""

from collections.abc import Callable, Sequence
from functools import partial

from .._base.calls import Error
from .._base.errors import ToolError
from .._loop.backend import Signal
from .._loop.threads import ThreadCall
from .._scheduling.bucket import NEVER
from .._scheduling.claims import Claim, file_claims
from .._scheduling.coordinator import Lease, LeaseRequest
from .._scheduling.gate import GATE
from .._scheduling.gate_request import GRANTED, WAITING, GateRequest, notify
from .._scheduling.limit import Need
from .call_state import CallState
from .lifetime import Lifetime

_LEASE_WAIT = 1.0
"""Seconds for which a lease first waits for slots. With none, a busy process never has both."""


class Grant:
    """One attempt's dealings with the gate and the coordinator. It is its request's `Owner`.

    Args:
        run: The attempt's batch.
        call: The attempt's call.
        claims: The keys that it needs.
        above: The grants of the tools inside which the batch was started, nearest first.

    Attributes:
        request: What it asks of the gate.
        remote: The claims and limits that it asks of the coordinator, if any.
        thread: For a sync tool, its call in a thread, which may outlast the loop.
        released: Its attempt has given everything back.
    """

    __slots__ = (
        "_call",
        "_healthy",
        "_keeps_slots",
        "_lingers",
        "_may_yet_land",
        "_noticed",
        "_on_decided",
        "_retry_after",
        "_run",
        "_work_ended",
        "above",
        "lease",
        "released",
        "remote",
        "request",
        "thread",
    )

    def __init__(
        self, run: Lifetime, call: CallState, claims: Sequence[Claim], above: "Sequence[Grant]" = ()
    ) -> None:
        self._run, self._call, self.above = run, call, above
        self.lease: Lease | None = None
        self.remote: tuple[Sequence[Claim], Sequence[Need]] | None = None
        self.released = self._lingers = self._work_ended = False
        self._keeps_slots = self._may_yet_land = False
        self.thread: ThreadCall | None = None
        self._on_decided: Callable[[Error | None], None] | None = None
        self._noticed: Signal | None = None
        self._healthy: bool | None = None
        self._retry_after: float | None = None
        job, engine = call.job, run.engine
        assert job.tool is not None
        needs = engine.shared.needs_of(job.tool)
        if job.needs:
            needs = (*job.needs, *needs)
        if engine.coordinator is not None:
            named = [need for need in needs if need.limit.name]
            self.remote = (claims, named) if claims or named else None
            claims, needs = (), [need for need in needs if not need.limit.name]
        self.request: GateRequest = GateRequest(  # by position, which takes half the time
            self,
            engine.shared,
            run.info,
            claims,
            needs,
            call.step.priority,
            above[0].request if above else None,
            run.began,
            run.deadline,
            job.tool.latency,
            () if self.remote is None else self.remote[0],
        )

    def ask(self, on_decided: Callable[[Error | None], None]) -> None:
        """Go to the gate. `on_decided` is called on the loop, with its refusal or with None."""
        request = self.request
        if not request.claims and not request.needs and self.remote is None:
            on_decided(None)
            return
        notices = GATE.request(request, self._run.now())
        if request.status == GRANTED and not notices:
            on_decided(None)
            return
        self._on_decided = on_decided
        notify(notices)
        if request.status == GRANTED:
            self._look()

    def alive(self) -> bool:
        """Whether its loop is open, or its thread still runs."""
        return not self._run.loop.is_closed() or (self.thread is not None and self.thread.running)

    def label(self) -> str:
        """Names the call in logs and statistics."""
        return f"{self._call.step.label} of batch {self._run.info.id}"

    def notice(self) -> None:
        """The gate has news."""
        self._run.loop.call(self._look)

    def _look(self) -> None:
        request = self.request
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
        if request.status == WAITING and request.alarm <= now:
            notify(GATE.poke(request, now))

    @property
    def lost(self) -> bool:
        """Whether the coordinator has stopped holding its claims."""
        return self.lease is not None and not self.lease.valid

    def begin(self, now: float) -> None:
        """The tool starts, which is when it counts against a rate. Any thread may call this."""
        for start in self.request.starts:
            start.time = now
        if self.lease is not None:
            self.lease.begin()

    def note_waits(self) -> None:
        """Add the time spent at the gate to the call's waits."""
        if waited := self.request.waited:
            self.request.waited = None
            for cause, seconds in waited.items():
                self._call.add_wait(cause, seconds)

    def report(self, healthy: bool, retry_after: float | None) -> None:
        """Tell the tool's limits what its service said."""
        self._healthy, self._retry_after = healthy, retry_after
        if self._call.job.needs:
            GATE.report(self.request, self._run.now(), healthy, retry_after)

    def _refund(self) -> None:
        """The tool was not started, so it takes none of any rate."""
        for start in self.request.starts:
            start.time = -NEVER

    def end(self, began: bool, may_yet_land: bool) -> None:
        """The attempt is over. If it holds a slot, it keeps everything until `batch_told`."""
        self._may_yet_land = may_yet_land
        if not began:
            self._refund()
        if self.thread is not None and self.thread.abandoned:
            # The thread releases the grant. Those that it blocks are to give up in a while.
            notify(GATE.abandon(self.request, self._run.now()))
            if self.lease is not None:
                self.lease.abandon()
            return
        if self.request.slots:
            self._keeps_slots = True
        else:
            self._let_go()
        if not began:
            self.note_waits()

    def batch_told(self) -> None:
        """The calls that this one has freed are now at the gate, and can compete for its slots."""
        if self._keeps_slots:
            self._let_go()

    def _let_go(self) -> None:
        if self._may_yet_land:
            self._linger()
        else:
            self.release()

    def release(self) -> None:
        """Give everything back, or stop waiting for it. Any thread may call this."""
        self.released, self._on_decided, self.above = True, None, ()
        if self.lease is not None:
            self.lease.release(self._retry_after, self._healthy)
        self.request.owner = None
        if notices := GATE.release(self.request, self._run.now()):
            notify(notices)

    def _linger(self) -> None:
        """`release`, for a write that may yet land: its keys stay held for `STOP_GRACE`.

        Cancelling a tool does not stop a thread that it awaited, or a request that it has sent.
        """
        request = self.request
        if not (request.claims or request.leased):
            self.release()
            return
        self.released, self.above = True, ()
        if self.lease is not None:
            self.lease.linger(self._retry_after, self._healthy)
        notify(GATE.linger(request, self._run.now()))
        self._lingers = True
        if self._work_ended:
            self.release()

    def work_ended(self) -> None:
        """Nothing that the tool started still runs, so there is no need to linger. Any thread."""
        self._work_ended = True
        if self._lingers:
            self.release()

    async def take_lease(self, on_lost: Callable[[], None]) -> None:
        """Returns with both the lease and the gate's grant, which it has when this is called."""
        request, seconds = self.request, _LEASE_WAIT
        # Files are also kept from orchestrators that do not use this coordinator. They are asked
        # for only under the lease, so that the coordinator sees every other wait for them.
        files = file_claims(request.leased)
        while True:
            lease = await self._acquire(request, on_lost)
            try:
                if files or request.status != GRANTED:
                    self._ask_again(request, files)
                if await self._granted(request, self._run.now() + seconds):
                    self.lease = lease
                    return
            except BaseException:
                lease.release()
                raise
            lease.release()
            if files:
                self._ask_again(request, ())
            await self._granted(request, NEVER)
            seconds *= 2

    async def _acquire(self, request: GateRequest, on_lost: Callable[[], None]) -> Lease:
        run = self._run
        assert run.engine.coordinator is not None and self.remote is not None
        asking, now = True, run.now()

        def stand_aside() -> None:
            if asking:
                self._refund()
                notify(GATE.stand_aside(request, run.now()))

        wanted = LeaseRequest(
            claims=self.remote[0],
            needs=self.remote[1],
            ancestors=[one.lease for one in self.above if one.lease and not one.released],
            batch=run.info.id,
            batch_age=now - run.began,
            time_left=run.deadline - now,
            priority=request.priority,
            expected=request.expected,
            label=self.label(),
            on_wait=partial(run.loop.call, stand_aside),
            on_lost=on_lost,
            alive=self.alive,
        )
        try:
            lease = await run.engine.coordinator.acquire(wanted)
        finally:
            asking = False
        for cause, seconds in lease.waited.items():
            self._call.add_wait(cause, seconds)
        return lease

    def _ask_again(self, request: GateRequest, claims: Sequence[Claim]) -> None:
        self._refund()
        notices = GATE.release(request, self._run.now())
        request.claims = claims
        notify([*notices, *GATE.request(request, self._run.now())])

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
