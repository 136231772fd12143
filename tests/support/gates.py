"""Drives the in-process gate or the Redis script in virtual time, and checks what they grant."""

import json
import uuid
from dataclasses import dataclass, field
from functools import partial
from heapq import heappop, heappush
from itertools import count
from math import inf
from types import SimpleNamespace

from toolweave._scheduling.claim_table import conflict
from toolweave._scheduling.coordinator import LeaseRequest
from toolweave._scheduling.gate import Gate
from toolweave._scheduling.gate_request import GRANTED, WAITING, GateRequest, notify
from toolweave._scheduling.limit import Need
from toolweave_adapters.redis._script import encode, script


@dataclass(eq=False)
class SimCall:
    """A call that runs for `seconds`, and then runs its `inner` calls as a nested batch."""

    reads: str = ""
    writes: str = ""
    limits: tuple = ()
    seconds: float = 1.0
    cost: float = 1
    chain: float = 0
    inner: tuple = ()

    batch: "SimBatch | None" = None
    id: str = ""
    started: float | None = None
    answered: float = inf
    refusal: str | None = None
    over: bool = False

    @property
    def claims(self):
        keys = {"reads": self.reads, "writes": self.writes}
        return [(tuple(key.split("/")), mode) for mode in keys for key in keys[mode].split()]

    @property
    def needs(self):
        return [Need(limit, None, self.cost) for limit in self.limits]

    @property
    def ancestors(self):
        parent = self.batch.parent
        return [parent, *parent.ancestors] if parent else []


@dataclass(eq=False)
class SimBatch:
    calls: list
    id: str
    began: float
    deadline: float
    parent: SimCall | None
    then: object
    left: int
    ended: float | None = None
    timed_out: bool = False


@dataclass
class Simulation:
    """Every grant is checked against the keys and limits of the calls that run."""

    now: float = 0.0
    calls: list = field(default_factory=list)
    running: list = field(default_factory=list)
    _events: list = field(default_factory=list)
    _count: count = field(default_factory=count)
    _starts: dict = field(default_factory=dict)

    def at(self, when, action):
        heappush(self._events, (max(when, self.now), next(self._count), action))

    def run(self, until=10_000):
        while self._events and self._events[0][0] <= until:
            self.now, _, action = heappop(self._events)
            action()

    def submit(self, *calls, timeout=inf, then=None, parent=None):
        name = f"b{next(self._count):08}"
        batch = SimBatch(calls, name, self.now, self.now + timeout, parent, then, len(calls))
        if timeout != inf:
            self.at(batch.deadline, partial(self._time_out, batch))
        for call in calls:
            call.batch, call.id = batch, f"c{next(self._count)}"
            self.calls.append(call)
            self.ask(call)
        return batch

    def wait_of(self, call):
        """Until it was granted or refused."""
        return call.answered - call.batch.began

    def granted(self, call):
        self._check(call)
        call.started = call.answered = self.now
        self.running.append(call)
        end = partial(self.end, call)
        if call.inner:
            end = partial(self.submit, *call.inner, then=end, parent=call)
        self.at(self.now + call.seconds, end)

    def refused(self, call, why):
        call.refusal, call.answered = why, self.now
        self.at(self.now, partial(self.end, call))

    def end(self, call):
        if not call.over:
            call.over = True
            if call.started is not None:
                self.running.remove(call)
            self.release(call)
            call.batch.left -= 1
            if not call.batch.left:
                call.batch.ended = self.now
                if call.batch.then:
                    self.at(self.now, call.batch.then)

    def _time_out(self, batch):
        batch.timed_out = bool(batch.left)
        for call in sorted(batch.calls, key=lambda call: call.started is not None):
            self.end(call)

    def _check(self, call):
        others = [one for one in self.running if one not in call.ancestors]
        assert not any(conflict(one.claims, call.claims) for one in others)
        for limit in call.limits:
            users = [one for one in [*self.running, call] if limit in one.limits]
            lenders = {above for one in users for above in one.ancestors}
            assert len(set(users) - lenders) <= (limit.concurrency or inf)
            starts = [s for s in self._starts.get(limit, ()) if s[0] > self.now - limit.per + 1e-3]
            self._starts[limit] = [*starts, (self.now, call.cost)]
            assert sum(cost for _, cost in self._starts[limit]) <= (limit.rate or inf)


class InProcess(Simulation):
    def __init__(self):
        super().__init__()
        self.gate, self._requests = Gate(), {}

    def ask(self, call):
        batch = call.batch
        request = self._requests[call] = GateRequest(
            scope=self,
            batch=batch,
            claims=call.claims,
            needs=call.needs,
            parent=self._requests.get(batch.parent),
            owner=SimpleNamespace(notice=partial(self._look, call), alive=lambda: True, label=str),
            batch_began=batch.began,
            deadline=batch.deadline,
            expected=call.seconds,
            priority=call.chain,
        )
        notify(self.gate.request(request, self.now))
        self._look(call)

    def release(self, call):
        notify(self.gate.release(self._requests[call], self.now))

    def is_empty(self):
        buckets = [b for limit in self._starts for b in limit.buckets()]
        in_use = any(bucket.slots or bucket.waiters or bucket.reserved for bucket in buckets)
        return not (in_use or self.gate._requests() or len(self.gate._table))

    def _look(self, call):
        request = self._requests[call]
        if request.status == GRANTED and call.started is None:
            for start in request.starts:
                start.time = self.now
            self.granted(call)
        elif request.refusal and not call.refusal:
            self.refused(call, request.refusal.code)
        elif request.status == WAITING:
            self.at(request.alarm, partial(self._poke, request))

    def _poke(self, request):
        if request.status == WAITING and request.alarm <= self.now:
            notify(self.gate.poke(request, self.now))


# The script gets the virtual clock, and no key expires on the real one.
_VIRTUAL = """
local redis = {call = function(command, ...)
  if command == 'TIME' then return {ARGV[2], ARGV[3]} end
  if not string.find(command, 'EXPIRE') then return redis.call(command, ...) end
end}
"""


class InRedis(Simulation):
    """Sends each message to the script that `pick` chooses.

    Attributes:
        clock_error: Seconds by which the server's clock is wrong.
        worker: Who sends the messages.
    """

    LEASE = 1e5
    clock_error = 0.0
    worker = "w"
    encode = staticmethod(encode)

    def __init__(self, client, scripts=None, pick=min):
        super().__init__()
        self._client, self._prefix = client, f"{uuid.uuid4().hex}:"
        self._scripts = [client.script_load(_VIRTUAL + text) for text in scripts or [script()]]
        self._pick, self._by_id, self._joined = pick, {}, set()

    def ask(self, call):
        self._by_id[call.id] = call
        request = LeaseRequest(
            claims=call.claims,
            needs=call.needs,
            batch=call.batch.id,
            time_left=call.batch.deadline - self.now,
            expected=call.seconds,
            priority=call.chain,
        )
        self.send("acquire", call, **self.encode(request, [above.id for above in call.ancestors]))

    def release(self, call):
        began = {} if call.started is None else {"ago": self.now - call.started}
        self.send("release", call, **began)

    def is_empty(self):
        kinds = {name.split(":")[1] for name in self._client.keys(f"{self._prefix}*")}
        return kinds <= {"meta", "workers", "sequence", "bucket", "window"}

    def send(self, kind, call, **facts):
        message = {"worker": self.worker, "number": next(self._count) + 1}
        message["joins"] = self.worker not in self._joined
        message |= {"lease": self.LEASE, "server": "s", "uptime": 1e6}
        message["operations"] = [{"kind": kind, "id": call.id, **facts}]
        self._joined.add(self.worker)
        clock = divmod(round((1.8e9 + self.now + self.clock_error) * 1e6), 10**6)
        sha = self._pick(self._scripts)
        reply = self._client.evalsha(sha, 1, self._prefix, json.dumps(message), *clock)
        for id, what, *details in json.loads(reply).get("news", ()):
            other = self._by_id[id]
            if what == "granted":
                self.granted(other)
                if any(limit.rate for limit in other.limits):
                    self.at(self.now, partial(self.send, "update", other, ago=0))
            elif what == "alarm":
                self.at(self.now + details[0] + 1e-4, partial(self._poke, other))
            else:
                self.refused(other, {"cycle": "resource_busy"}.get(what, what))

    def _poke(self, call):
        if call.started is None and not call.over:
            self.send("update", call)
