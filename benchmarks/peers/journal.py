"""What each journal adds to a write whose tool does nothing."""

import asyncio
import os
import sqlite3
import statistics
import tempfile
import time
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, closing
from pathlib import Path

from toolweave import Call, Journal, MemoryJournal, Orchestrator, SQLiteJournal, tool
from toolweave_adapters.redis import RedisJournal

from .fleet_server import redis_server

ROUNDS = 15
SHAPES = {"1 write": (1, 20), "100 at once": (100, 20), "1 write of 100 kB": (1, 100_000)}

Case = Callable[[list[Call]], Awaitable[object]]


async def echo(number: int, text: str) -> str:
    return text


def batch(journal: Journal | None, keyed: bool = False) -> Case:
    """Without a journal, the tool is a read, which no journal hears of."""
    one = tool(echo, writes="k:{number}", confirm=False) if journal else tool(echo, reads="k")
    orchestrator = Orchestrator([one], journal=journal)

    async def run(calls: list[Call]) -> None:
        results = await orchestrator.run(calls, key=os.urandom(8).hex() if keyed else None)
        assert all(result.ok for result in results), results

    return run


def by_hand(db: sqlite3.Connection) -> Case:
    """The least that a durable intent and result cost: two commits a call, blocking the loop."""
    db.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; CREATE TABLE log (x)")

    async def run(calls: list[Call]) -> None:
        for call in calls:
            for _ in ("intent", "result"):
                db.execute("INSERT INTO log VALUES (?)", [str(call.arguments)])

    return run


async def main(folder: Path, stack: ExitStack) -> None:
    plain = stack.enter_context(closing(sqlite3.connect(folder / "plain.db", isolation_level=None)))
    sqlite = SQLiteJournal(folder / "journal.db")
    redis = RedisJournal(stack.enter_context(redis_server(durable=True)))
    cases = {
        "a read, for comparison": batch(None),
        "memory": batch(MemoryJournal()),
        "memory, `key=`": batch(MemoryJournal(), keyed=True),
        "two bare SQLite commits": by_hand(plain),
        "SQLite": batch(sqlite),
        "SQLite, `key=`": batch(sqlite, keyed=True),
        "Redis, `appendfsync always`": batch(redis),
        "Redis, `key=`": batch(redis, keyed=True),
    }
    costs: dict[str, list[str]] = {name: [] for name in cases}
    for count, size in SHAPES.values():
        calls = [Call("", "echo", {"number": n, "text": "x" * size}) for n in range(count)]
        times: dict[str, list[float]] = {name: [] for name in cases}
        for _ in range(ROUNDS):  # in turn, so that noise falls on all alike
            for name, case in cases.items():
                await case(calls)  # the case before has left the caches cold
                began = time.perf_counter()
                await case(calls)
                times[name].append((time.perf_counter() - began) / count)
        read = statistics.median(times["a read, for comparison"])
        for name, seconds in times.items():
            median = statistics.median(seconds)
            costs[name].append(f"{median * 1e6:,.0f} ({median / read:.1f}x)")
    print(f"| µs per call, median of {ROUNDS} (against a read) | {' | '.join(SHAPES)} |")
    print("|---|" + "--:|" * len(SHAPES))
    for name, cells in costs.items():
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name, ExitStack() as stack:
        asyncio.run(main(Path(name), stack))
