"""What each scheduling choice buys. Latency is simulated and time is virtual, so runs repeat."""

import asyncio
import random
import statistics
from collections.abc import Callable, Coroutine
from typing import Any

from toolweave import Cache, Call, Limit, Orchestrator, ToolError, tool
from toolweave.lowlevel import AnyTool, Shared, derive, variant
from toolweave_harness.bench.clock import VirtualLoop

from .measure import batch_of, print_table


def now() -> float:
    return asyncio.get_running_loop().time()


async def arrivals(orchestrator: Orchestrator, batches: list[list[Call]], gap: float) -> list[Any]:
    """One batch every `gap` seconds. Gives the first result of each."""
    tasks = []
    for calls in batches:
        tasks.append(asyncio.create_task(orchestrator.run(calls)))
        await asyncio.sleep(gap)
    return [(await task)[0] for task in tasks]


def random_graph(rng: random.Random) -> list[Call]:
    specs = []
    for position in range(1, 31):
        sources = [f"{{{{call:{n}}}}}" for n in range(1, position) if rng.random() < 1.2 / position]
        noise = rng.lognormvariate(0, 0.3)
        specs.append(
            (rng.choice(["quick", "quick", "middling", "slow"]), {"noise": noise, "uses": sources})
        )
    return batch_of(specs)


async def order() -> None:
    def sleeper(name: str, seconds: float) -> AnyTool:
        async def run(noise: float, uses: list[None]) -> None:
            await asyncio.sleep(seconds * noise)

        return tool(run, name=name, reads=[])

    async def makespan(slots: int, policy: str) -> float:
        tools = [sleeper("quick", 0.05), sleeper("middling", 0.3), sleeper("slow", 1.5)]
        orchestrator, rng, began = Orchestrator(tools, concurrency=slots), random.Random(1), now()
        if policy == "Arrival order":
            orchestrator = derive(orchestrator, shared=Shared(slots, slots, ranks=False))
        for _ in range(200):
            if policy == "Longest chain, in calls":  # new tools have seen no latency
                orchestrator = orchestrator.with_tools(map(variant, tools))
            await orchestrator.run(random_graph(rng))
        return (now() - began) / 200

    policies = ["Arrival order", "Longest chain, in calls", "Longest chain, by observed latency"]
    rows = [[p, *[f"{await makespan(slots, p):.2f}" for slots in (2, 4, 8)]] for p in policies]
    print_table("Mean seconds for 200 random graphs of 30 calls", ["Slots", 2, 4, 8], rows)


async def hedging() -> None:
    async def measure(hedge: float | None) -> list[str]:
        rng = random.Random(2)

        async def read() -> None:
            await asyncio.sleep(
                0.1 * rng.lognormvariate(0, 0.3) * (20 if rng.random() < 0.03 else 1)
            )

        orchestrator = Orchestrator([tool(read, reads=[], hedge=hedge)])
        results = await arrivals(orchestrator, [batch_of([("read", {})])] * 5000, 0.01)
        cuts = statistics.quantiles([result.ended * 1000 for result in results], n=100)
        load = statistics.mean(result.attempts for result in results)
        return [f"`hedge={hedge}`", f"{cuts[49]:.0f}", f"{cuts[98]:.0f}", f"{load:.3f}"]

    title = "5,000 reads of about 100 ms, 3% of them 20 times slower"
    rows = [await measure(hedge) for hedge in (None, 0.2)]
    print_table(title, ["", "p50 ms", "p99 ms", "Attempts per call"], rows)


async def caching() -> None:
    async def measure(cache: float | None) -> list[str]:
        rng = random.Random(3)

        async def touch(key: int) -> None:
            await asyncio.sleep(0.2)

        kept = None if cache is None else Cache(cache, shared=True)
        read = tool(touch, name="read", reads="k:{key}", cache=kept)
        write = tool(touch, name="write", writes="k:{key}", confirm=False)
        keys = rng.choices(range(200), [1 / (rank + 1) for rank in range(200)], k=5000)
        batches = [
            batch_of([("write" if rng.random() < 0.02 else "read", {"key": k})]) for k in keys
        ]
        results = await arrivals(Orchestrator([read, write]), batches, 0.02)
        reads = [result for result in results if result.name == "read"]
        load = statistics.mean(result.attempts for result in reads)
        mean = statistics.mean(result.ended for result in reads) * 1000
        return [
            "No cache" if cache is None else f"`Cache({cache}, shared=True)`",
            f"{load:.2f}",
            f"{mean:.0f}",
        ]

    title = "50 calls a second of 200 ms, on 200 keys with Zipf's law, 2% writes"
    rows = [await measure(cache) for cache in (None, 0, 30)]
    print_table(title, ["", "Executions per read", "Mean ms"], rows)


async def outages() -> None:
    async def measure(name: str, limit: Limit | None, fail: Callable[[float], Any]) -> list[object]:
        random.seed(4)
        began, hits = now(), []

        async def read() -> None:
            if (elapsed := now() - began) < 20:
                hits.append(elapsed)
                await fail(20 - elapsed)

        orchestrator = Orchestrator([tool(read, reads=[], limit=limit)])
        results = await arrivals(orchestrator, [batch_of([("read", {})])] * 200, 0.1)
        mean = statistics.mean(result.ended for result in results)
        return [name, len(hits), sum(result.ok for result in results), f"{mean:.1f}"]

    async def too_many(left: float) -> None:
        raise ToolError("429", retry_after=left)

    async def dead(_: float) -> None:
        await asyncio.sleep(2)
        raise ConnectionError

    rows = [
        await measure("429, no `Limit`", None, too_many),
        await measure("429, a `Limit`", Limit(rate=100), too_many),
        await measure("Dead, no breaker", None, dead),
        await measure("Dead, `breaker=5`", Limit(breaker=5), dead),
    ]
    title = "200 calls during a 20 s outage"
    print_table(title, ["", "Requests sent into it", "Succeeded", "Mean s to an answer"], rows)


if __name__ == "__main__":
    parts: list[Callable[[], Coroutine[Any, Any, None]]] = [order, hedging, caching, outages]
    for part in parts:
        with asyncio.Runner(loop_factory=VirtualLoop) as runner:
            runner.run(part())
