"""What an open batch, events, middleware and `Depends` cost, beside a plain `run`."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import Annotated, Any

from toolweave import Call, Depends, Orchestrator, Request, tool

from .measure import Work, batch_of, cpu_seconds, print_table

SIZES = (1, 8, 1000)


async def session() -> AsyncIterator[object]:
    yield object()


async def plain(key: str) -> str:
    await asyncio.sleep(0)
    return key


async def dependent(key: str, db: Annotated[object, Depends(session)]) -> str:
    await asyncio.sleep(0)
    return key


async def passing(request: Request, call_next: Callable[[], Awaitable[Any]]) -> Any:
    return await call_next()


def orchestrator_for(function: Callable[..., Any], **settings: Any) -> Orchestrator:
    return Orchestrator([tool(function, name="read", reads="k:{key}")], **settings)


def ways(calls: list[Call]) -> dict[str, Work]:
    orchestrator = orchestrator_for(plain)

    async def watched() -> Any:
        async with orchestrator.start(calls) as batch:
            async for _ in batch:
                pass
        return batch.results

    async def opened(awaiting: bool) -> Any:
        async with orchestrator.open() as batch:
            for call in calls:
                submission = batch.submit(call)
                if awaiting:
                    await submission
        return batch.results

    return {
        "`run`": partial(orchestrator.run, calls),
        "`start`, reading every event": watched,
        "`open`": partial(opened, False),
        "`open`, awaiting each call": partial(opened, True),
        "One middleware": partial(orchestrator_for(plain, middleware=[passing]).run, calls),
        "One `Depends`": partial(orchestrator_for(dependent).run, calls),
    }


async def main() -> None:
    rows: dict[str, list[str]] = {}
    for size in SIZES:
        works = ways(batch_of(("read", {"key": f"k{n}"}) for n in range(size)))
        for work in works.values():
            results: Any = await work()
            assert [result.ok for result in results] == [True] * size
        seconds = await cpu_seconds(works)
        for name, spent in seconds.items():
            cell = f"{spent / size * 1e6:.1f} ({spent / seconds['`run`']:.1f}x)"
            rows.setdefault(name, [name]).append(cell)
    header = ["Batch of", *map(str, SIZES)]
    print_table("CPU µs per call, and as a multiple of `run`", header, rows.values())


if __name__ == "__main__":
    asyncio.run(main())
