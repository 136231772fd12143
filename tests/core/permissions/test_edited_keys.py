"""An approver's edit of a key gives the results of running the edited calls one at a time."""

import random

import anyio
import pytest
from opentelemetry.sdk.trace import TracerProvider

from support.batches import calls, codes
from support.virtual_time import virtual
from toolweave import Call, Decision, MemoryJournal, Orchestrator, ToolError, tool


class Rows:
    """Each row holds the number of another, so that a stale value leads somewhere else."""

    def __init__(self, seed=0):
        self.rows, self.reads, self.random = [0, 1, 2, 3], [], random.Random(seed)

    async def get(self, row: int):
        self.reads.append(row)
        value = self.rows[row]
        await anyio.sleep(self.random.choice([0, 1, 5]))
        return value

    async def check(self, row: int):
        if await self.get(row) == 3:
            raise ToolError("it is 3")
        return row

    async def pair(self, row: int):
        return [await self.get(row), row]

    async def put(self, row: int, value: int):
        await anyio.sleep(self.random.choice([0, 1]))
        self.rows[row] = value
        return value

    def orchestrator(self, **options):
        reads = {"reads": "row:{row}", "retries": 0}
        tools = [
            tool(self.get, cache=self.random.choice([None, 60]), **reads),
            tool(self.pair, **reads),
            tool(self.check, precondition=True, **reads),
            tool(self.put, writes="row:{row}", confirm=False),
            tool(self.put, name="ask", writes="row:{row}"),
        ]
        return Orchestrator(tools, journal=MemoryJournal(), **options)


def random_batch(rng):
    """The calls, and by position the arguments that are approved in their place."""
    batch, edits = [], {}
    for position in range(1, rng.randint(3, 10)):
        name = rng.choice(["get", "get", "get", "pair", "check", "put", "ask", "ask"])
        arguments = {"row": rng.randrange(4)}
        if name in ("put", "ask"):
            arguments["value"] = rng.randrange(4)
        if name == "ask":
            edits[position] = arguments | {"row": rng.randrange(4)}
        elif batch and rng.random() < 0.5:
            source = rng.randrange(len(batch))
            listed = batch[source].name == "pair" or "each" in str(batch[source].arguments)
            reference = f"{{{{call:{source + 1}{'[each]' * listed}}}}}"
            arguments[rng.choice(list(arguments))] = reference
        batch.append(Call("", name, arguments))
    return batch, edits


async def edited(rows, batch, edits, way, **options):
    def decide(request):
        return Decision(True, arguments=edits[request.position])

    async def approve(request):
        await anyio.sleep(rows.random.choice([0, 2, 9]))
        return decide(request)

    paused = way == "paused"
    orchestrator = rows.orchestrator(approve=None if paused else approve, **options)
    key = None if way == "at once" else "k"
    results = await orchestrator.run(batch, key=key)
    while results.pending:
        request = rows.random.choice(results.pending)
        results = await orchestrator.resume(results.id, {request.key: decide(request)})
    if key:
        assert seen(await orchestrator.run(batch, key=key)) == seen(results)
    return results


def seen(results):
    return [(result.json, result.error and result.error.code) for result in results]


@pytest.mark.parametrize("way", ["at once", "at once, with a key", "paused"])
@virtual
async def test_random_batches_end_as_if_the_model_had_written_the_edits(way, caplog):
    for seed in range(120):
        batch, edits = random_batch(random.Random(seed))
        rows, model = Rows(seed), Rows()
        meant = [Call("", one.name, edits.get(n, one.arguments)) for n, one in enumerate(batch, 1)]
        expected = await model.orchestrator(approve=yes).run(meant)
        traces = TracerProvider(shutdown_on_exit=False) if seed % 2 else None
        results = await edited(rows, batch, edits, way, tracer_provider=traces)
        assert (seen(results), rows.rows) == (seen(expected), model.rows), seed
    assert not [one.message for one in caplog.records if one.levelname == "ERROR"]


async def yes(request):
    return True


@pytest.mark.parametrize("way", ["at once", "paused"])
@virtual
async def test_only_the_reads_of_the_new_key_are_made_again(way):
    rows = Rows()
    batch = calls(("ask", {"row": 0, "value": 3}), ("pair", {"row": 1}), ("pair", {"row": 2}))
    results = await edited(rows, batch, {1: {"row": 1, "value": 3}}, way)
    assert codes(results) == ["ok"] * 3 and [one.value for one in results] == [3, [3, 1], [2, 2]]
    assert sorted(rows.reads) == [1, 1, 2]


@pytest.mark.parametrize("left", [0, 1])
@virtual
async def test_the_items_that_an_edit_takes_from_a_list_no_longer_ask(left):
    lists = {"a": [1, 2, 3], "b": [1, 2, 3]}

    async def cut(name: str) -> None:
        del lists[name][left:]

    async def read(name: str) -> list[int]:
        return lists[name]

    async def send(to: int) -> None: ...

    tools = [tool(cut, writes="list:{name}"), tool(read, reads="list:{name}")]
    orchestrator = Orchestrator([*tools, tool(send, writes="mail:{to}")])
    each = "send", {"to": "{{call:2[each]}}"}
    batch = calls(("cut", {"name": "a"}), ("read", {"name": "b"}), each, ("send", {"to": 9}))
    paused = await orchestrator.run(batch)
    assert len(paused.pending) == 5
    again = await orchestrator.resume(paused.id, {1: Decision(True, arguments={"name": "b"})})
    for pending in again.pending, await orchestrator.pending():
        assert sorted(one.arguments["to"] for one in pending) == [*lists["b"], 9]
