"""A batch that has ended is freed at once. Its values must not wait for a garbage collection."""

import gc
import weakref

import anyio
import pytest

from support.batches import calls
from toolweave import Orchestrator, tool


class Value(dict):
    pass


async def look() -> Value:
    return Value()


def look_in_thread() -> Value:
    return Value()


def fail() -> None:
    raise ValueError("no")


BATCH = calls("look", "look_in_thread", "fail")


async def whole(orchestrator):
    return await orchestrator.run(BATCH, timeout=30)


async def streamed(orchestrator):
    async def stream():
        for call in BATCH:
            yield call

    return await orchestrator.run(stream())


async def watched(orchestrator):
    async with orchestrator.start(BATCH) as batch:
        async for _ in batch:
            pass
    return batch.results


async def opened(orchestrator):
    async with orchestrator.open() as batch:
        for call in BATCH:
            await batch.submit(call)
    return batch.results


@pytest.mark.parametrize("run", [whole, streamed, watched, opened])
def test_values_go_with_the_results(run):
    async def main():
        results = await run(Orchestrator([tool(f, reads=[]) for f in (look, look_in_thread, fail)]))
        values = [weakref.ref(result.value) for result in results[:2]]
        del results
        with anyio.move_on_after(10):  # a thread may take a moment to let go
            while any(value() is not None for value in values):
                await anyio.sleep(0.001)
        assert [value() for value in values] == [None, None]

    gc.disable()
    try:
        anyio.run(main)
    finally:
        gc.enable()
