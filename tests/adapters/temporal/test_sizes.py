"""Nothing that is too large for Temporal hangs a workflow or gets it terminated."""

import asyncio
from collections import Counter

import pytest

from support.serial_cases import outcomes
from toolweave import Call, Decision, Media, tool

pytestmark = pytest.mark.anyio


@tool(reads=[])
def make(size: int, text: str = "x"):
    return {"size": size, "text": text * size}


@tool(reads=[])
def measure(text: str):
    return len(text)


@tool(writes="a", confirm=False)
def snap(size: int):
    return Media(b"x" * size, "image/png")


@tool(reads=[])
def count(up_to: int):
    return list(range(up_to))


TOOLS = [make, measure, snap, count]


def codes(results):
    return [result.error and result.error.code for result in results]


async def test_a_value_past_the_limit_fails_only_its_call_and_those_that_use_it(serve):
    calls = [
        Call("", "make", {"size": 5_000_000}),
        Call("", "measure", {"text": "{{call:1.text}}"}),
        Call("", "make", {"size": 400_000, "text": "語"}),
        Call("", "snap", {"size": 900_000}),
        Call("", "make", {"size": 900_000}),
        Call("", "measure", {"text": "{{call:5.text}}"}),
        Call("", "measure", {"text": "{{call:5.text}}{{call:5.text}}"}),
        Call("", "make", {"size": 300_000, "text": "語"}),
        Call("", "measure", {"text": "{{call:8.text}}{{call:8['text']}}"}),
    ]
    async with serve(TOOLS) as durable:
        results = await durable.run(calls)
    large = "too_large"
    assert codes(results) == [large, "skipped", large, large, None, None, large, None, large]
    assert "the limit is 1,000,000" in results[0].error.message
    assert "it took effect" in results[3].error.suggestion
    assert results[5].value == len(results[4].value["text"]) == 900_000


async def test_large_arguments_can_be_approved(serve):
    async with serve([tool(measure, confirm=True)]) as durable:
        paused = await durable.run([Call("", "measure", {"text": "x" * 900_000})])
        with pytest.raises(ValueError, match="the decisions take"):
            await durable.resume(
                paused.id, {1: Decision(True, arguments={"text": "x" * 2_000_000})}
            )
        assert outcomes(await durable.resume(paused.id, {1: True})) == [900_000]


async def test_a_batch_past_the_limit_is_refused_whole(serve):
    async with serve(TOOLS) as durable:
        long = await durable.run([Call("", "measure", {"text": "x" * 800_000})] * 2)
        many = await durable.run([Call("", "count", {"up_to": 1})] * 2001)
    assert set(outcomes(long)) == set(outcomes(many)) == {"too_large"}
    assert (len(long), len(many)) == (2, 2001)


async def test_results_that_would_overflow_the_history(serve, client):
    async with serve(TOOLS) as durable:
        results = await durable.run([Call("", "make", {"size": 950_000})] * 60)
    assert Counter(codes(results)) == {None: 37, "too_large": 23}
    assert all(len(one.value["text"]) == 950_000 if one.ok else not one.attempts for one in results)
    described = await client.get_workflow_handle(f"toolweave-{results.id}").describe()
    assert described.raw_info.history_size_bytes < 40_000_000


async def test_arguments_that_would_overflow_one_workflow_task(serve):
    users = [Call("", "measure", {"text": "{{call:1.text}}"})] * 5
    async with serve(TOOLS) as durable:
        results = await durable.run([Call("", "make", {"size": 900_000}), *users])
    assert outcomes(results)[1:] == [900_000] * 5


async def test_only_the_part_that_a_reference_names_travels_on(serve, client):
    calls = [
        Call("", "make", {"size": 900_000}),
        Call("", "count", {"up_to": 60}),
        Call("", "measure", {"text": "{{call:1.size}} {{call:2[each]}}"}),
    ]
    async with serve(TOOLS) as durable:
        results = await durable.run(calls)
    assert results[2].value == [8] * 10 + [9] * 50
    described = await client.get_workflow_handle(f"toolweave-{results.id}").describe()
    assert described.raw_info.history_size_bytes < 2_200_000


async def test_references_leave_room_for_the_calls_that_still_run(serve, client):
    @tool(reads=[])
    async def late():
        await asyncio.sleep(2)
        return "x" * 950_000

    users = [Call("", "measure", {"text": "{{call:1.text}}"})] * 30
    calls = [Call("", "make", {"size": 900_000}), *[Call("", "late")] * 30, *users]
    async with serve([make, late, measure]) as durable:
        results = await durable.run(calls)
    assert codes(results)[:31] == [None] * 31 and "too_large" in codes(results)
    described = await client.get_workflow_handle(f"toolweave-{results.id}").describe()
    assert described.raw_info.history_size_bytes < 40_000_000
