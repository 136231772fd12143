"""Everything at once, for a long time. `TOOLWEAVE_SOAK` sets the number of calls."""

import asyncio
import gc
import os
import random
import sys
import threading
import time
from collections import Counter

from support.batches import calls
from toolweave import (
    Caller,
    Context,
    Limit,
    MemoryJournal,
    Orchestrator,
    Statistics,
    ToolError,
    tool,
)

CALLS = int(os.environ.get("TOOLWEAVE_SOAK", 20_000))
ROUNDS = 10
FATES = ["fine"] * 30 + ["error", "transient", "hang", "cancel", "junk", "nest"]


class Soak:
    """Tools that check the rules from inside, and a host that checks the results."""

    def __init__(self):
        self.rng = random.Random(7)
        self.tenants = Limit(rate=500, per=0.01, concurrency=6, by="{caller.tenant}")
        self.shared = Limit(concurrency=12, max_wait=0.5)
        self.mutex = threading.Lock()
        self.holders = {}
        self.faults = []
        self.codes = Counter()
        self.epoch = 0
        write = {"writes": "k:{key}", "timeout": 0.05}
        self.orchestrator = Orchestrator(
            [
                self.make("read", reads="k:{key}", timeout=0.05, limit=self.tenants, retries=1),
                self.make("cached", reads="k:{key}", timeout=0.05, cache=0.01, retries=0),
                self.make("hedged", reads="k:{key}", timeout=0.05, hedge=0.01, retries=0),
                self.make("write", **write, confirm=False, limit=[self.tenants, self.shared]),
                self.make("pay", **write, limit=self.shared),
                tool(self.blocking, **write, confirm=False),
            ],
            concurrency=48,
            threads=4,
            approve=self.approve,
            journal=MemoryJournal(max_batches=50, max_size=1_000_000),
        )

    async def approve(self, request):
        await asyncio.sleep(0)
        return self.rng.random() < 0.7

    def enter(self, key, writes, context):
        """Records a holder of `key`, and a fault if it meets one that is not its ancestor."""
        me = (context.idempotency_key, context.attempt, writes)
        with self.mutex:
            others = self.holders.setdefault(key, set())
            if any(o[2] or writes for o in others if o not in context.deps["above"]):
                self.faults.append(("overlap", key))
            others.add(me)
            if writes:
                context.deps["writes"][context.position, context.item] += 1
        return me

    def leave(self, key, me):
        with self.mutex:
            self.holders[key].discard(me)
            if not self.holders[key]:
                del self.holders[key]

    def make(self, name, **options):
        async def run(key: str, fate: str, context: Context):
            me = self.enter(key, "writes" in options, context)
            try:
                await asyncio.sleep(9 if fate == "hang" else 0)
                if fate == "nest" and len(context.deps["above"]) < 2:
                    await self.batch([*context.deps["above"], me])
            finally:
                self.leave(key, me)
            if fate in ("error", "transient"):
                raise ToolError(fate, retryable=fate == "transient")
            if fate == "cancel":
                raise asyncio.CancelledError
            return object() if fate == "junk" else [key, key + "x"]

        return tool(run, name=name, **options)

    def blocking(self, key: str, fate: str, context: Context):
        me = self.enter(key, True, context)
        time.sleep(0.07 if fate == "hang" else 0)
        self.leave(key, me)
        return [key]

    def draw(self, position):
        rng = self.rng
        names = ["read", "cached", "hedged", "write", "pay", "blocking", "nonesuch"]
        key = f"{self.epoch}.{rng.randrange(300)}"
        if position > 1 and rng.random() < 0.15:
            key = f"{{{{call:{rng.randrange(1, position)}[{rng.choice(['0', '0', 'each'])}]}}}}"
        name = rng.choices(names, [40, 10, 10, 25, 5, 2, 1])[0]
        return name, {"key": key, "fate": rng.choice(FATES)}

    async def batch(self, above):
        rng = self.rng
        written = calls(*map(self.draw, range(1, rng.randint(2, 4 if above else 16))))
        deps = {"above": above, "writes": Counter()}
        options = {"caller": Caller("u", tenant=f"{self.epoch}.{rng.randrange(20)}"), "deps": deps}
        options["timeout"] = rng.choice([None] * 8 + [0.002, 0.03])
        options["key"] = rng.randbytes(8).hex() if rng.random() < 0.1 else None
        cancel_after = rng.randrange(200)
        finished = Counter()
        async with self.orchestrator.start(written, **options) as batch:
            async for event in batch:
                finished[event.position, event.item] += event.kind == "finished"
                if (cancel_after := cancel_after - 1) == 0:
                    batch.cancel()
        answers = [finished[position, None] for position in range(1, len(written) + 1)]
        if set(answers) != {1} or [r.id for r in batch.results] != [c.id for c in written]:
            self.faults.append(("not one answer each", written))
        if max(deps["writes"].values(), default=1) > 1:
            self.faults.append(("a write ran twice", written))
        for result in batch.results:
            code = "ok" if result.ok else result.error.code
            if code in ("denied", "skipped") and deps["writes"][result.position, None]:
                self.faults.append(("a refused write ran", written))
            self.codes[code] += 1

    async def round(self, target):
        async def host():
            while self.codes.total() < target:
                self.epoch = self.codes.total() // 500  # keys and tenants keep changing
                await self.batch([])

        await asyncio.gather(*(host() for _ in range(40)))
        while self.holders or self.orchestrator.statistics() != Statistics():
            await asyncio.sleep(0.01)
        assert asyncio.all_tasks() == {asyncio.current_task()}
        gc.collect()
        return sys.getallocatedblocks()


def test_soak(caplog, monkeypatch):
    monkeypatch.setattr("toolweave._scheduling.gate.STOP_GRACE", 0.1)  # for unknown outcomes
    caplog.set_level("CRITICAL", "toolweave")  # pytest would keep every record
    soak = Soak()

    async def main():
        return [await soak.round(CALLS * n // ROUNDS) for n in range(1, ROUNDS + 1)]

    blocks = asyncio.run(main())
    print(dict(soak.codes), "allocated blocks after each round:", blocks)
    assert soak.faults == []
    expected = {"ok", "skipped", "denied", "timeout", "cancelled", "outcome_unknown", "tool_error"}
    assert soak.codes.keys() >= expected
    assert soak.orchestrator.statistics() == Statistics()
    assert len(list(soak.tenants.buckets())) <= 200
    # Half a block kept per call would show.
    assert blocks[-1] - blocks[2] < 7000
