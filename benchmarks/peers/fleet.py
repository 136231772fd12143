"""What coordination through Redis costs, with tools that do nothing and a server on loopback."""

import asyncio
import multiprocessing
import statistics
import time
from bisect import bisect_left
from collections.abc import Awaitable, Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import redis
import redis.asyncio

from toolweave import Call, Limit, Orchestrator, tool
from toolweave_adapters.redis import RedisCoordinator

from .fleet_server import redis_server

LEASE = 3.0
SECONDS = 2.0
CLIENTS = 16
"""Batches of one call that each process keeps in flight."""
RATE = 200

_starts: list[float] = []


async def work(key: str) -> None:
    _starts.append(time.monotonic())


def orchestrator(url: str | None) -> Orchestrator:
    ample = Limit(rate=1e6, concurrency=1000, name="ample")
    tools = [
        tool(work, name="claim", writes="row:{key}", confirm=False),
        tool(work, name="both", writes="row:{key}", confirm=False, limit=ample),
        tool(work, name="quota", reads=[], limit=Limit(rate=RATE, name="quota")),
        tool(work, name="free", reads=[]),
    ]
    return Orchestrator(tools, coordinator=RedisCoordinator(url, lease=LEASE) if url else None)


def caller(host: Orchestrator, name: str, key: str = "") -> Callable[[], Awaitable[None]]:
    async def call() -> None:
        [result] = await host.run([Call("", name, {"key": key})])
        assert result.ok, result

    return call


def counters(url: str) -> tuple[int, float]:
    """Round trips made so far, and the server's CPU seconds."""
    with redis.Redis.from_url(url) as client:
        info: Any = client.info("everything")
    trips = sum(info.get(f"cmdstat_{name}", {}).get("calls", 0) for name in ("evalsha", "blpop"))
    return trips, info["used_cpu_user"] + info["used_cpu_sys"]


async def uncontended(url: str) -> None:
    local, shared, client = orchestrator(None), orchestrator(url), redis.asyncio.from_url(url)

    async def locked() -> None:
        async with client.lock("row", timeout=LEASE):
            await work("")

    cases: dict[str, Callable[[], Awaitable[object]]] = {
        "PING with redis-py": client.ping,
        "redis-py's `Lock`, no toolweave": locked,
        "a claim, no coordinator": caller(local, "claim"),
        "a call that needs no Redis": caller(shared, "free"),
        "a claim": caller(shared, "claim"),
        "a claim, a slot and a rate": caller(shared, "both"),
    }
    print("| One call at a time | median µs | PINGs | round trips |\n|---|--:|--:|--:|")
    ping = 0.0
    for name, case in cases.items():
        await case()
        await asyncio.sleep(0.02)
        before, times = counters(url)[0], []
        for _ in range(300):
            began = time.perf_counter()
            await case()
            times.append(time.perf_counter() - began)
            await asyncio.sleep(0.002)  # or the release would share the next call's message
        median, trips = statistics.median(times), (counters(url)[0] - before) / len(times)
        ping = ping or median
        counted = "" if "redis-py" in name else f"{trips:.2f}"
        print(f"| {name} | {median * 1e6:,.0f} | {median / ping:.1f} | {counted} |")
    await client.aclose()


def load(url: str, name: str, one_key: bool, begin: float, seconds: float) -> list[float]:
    """Runs in a worker process. Returns when each tool started."""
    host, process = orchestrator(url), multiprocessing.current_process().name

    async def client(number: int) -> None:
        call = caller(host, name, "" if one_key else f"{process}-{number}")
        await asyncio.sleep(begin - time.monotonic())
        while time.monotonic() < begin + seconds:
            await call()

    async def clients() -> None:
        await asyncio.gather(*map(client, range(CLIENTS)))

    _starts.clear()
    asyncio.run(clients())
    return _starts


def fleet(url: str, pool: ProcessPoolExecutor) -> None:
    def run(processes: int, name: str, one_key: bool, seconds: float) -> tuple[list[float], float]:
        begin = time.monotonic() + 0.3
        jobs = [pool.submit(load, url, name, one_key, begin, seconds) for _ in range(processes)]
        return sorted(start for job in jobs for start in job.result()), begin + seconds

    run(4, "claim", False, 3.0)  # until every process has started
    print(
        f"\n| {CLIENTS} calls in flight per process | processes | calls/s | against 1 "
        "| round trips per call | Redis CPU µs per call |\n|---|--:|--:|--:|--:|--:|"
    )
    loads = {
        "own keys": ("claim", False),
        "own keys, one shared limit": ("both", False),
        "one key": ("claim", True),
    }
    for title, (name, one_key) in loads.items():
        single = 0.0
        for processes in (1, 2, 4):
            trips, cpu = counters(url)
            starts, end = run(processes, name, one_key, SECONDS)
            after, rate = counters(url), bisect_left(starts, end) / SECONDS
            single = single or rate
            print(
                f"| {title} | {processes} | {rate:,.0f} | {rate / single:.2f}x "
                f"| {(after[0] - trips) / len(starts):.2f} "
                f"| {(after[1] - cpu) / len(starts) * 1e6:.0f} |"
            )

    starts, _ = run(4, "quota", False, 6.0)
    fullest = max(bisect_left(starts, start + 1) - index for index, start in enumerate(starts))
    gaps = [later - earlier for earlier, later in zip(starts, starts[RATE:], strict=False)]
    print("\n| 4 processes | calls | fullest second | quota used |\n|---|--:|--:|--:|")
    print(f"| {RATE} a second | {len(starts):,} | {fullest} | {1 / statistics.mean(gaps):.1%} |")


if __name__ == "__main__":
    with redis_server(durable=False) as url:
        asyncio.run(uncontended(url))
        with ProcessPoolExecutor(4, multiprocessing.get_context("spawn")) as pool:
            fleet(url, pool)
