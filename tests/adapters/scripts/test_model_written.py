"""Scripts that a model wrote for public tasks make the calls that they made then."""

import json
from collections import Counter

import anyio
import pytest

from peers.scripts_data import RecordedTools, read_tasks, signature
from support.virtual_time import virtual
from toolweave import Orchestrator
from toolweave_adapters.scripts import Session
from toolweave_adapters.scripts._scout.scout import Scout

pytestmark = pytest.mark.usefixtures("on_the_loop")


async def rounds_of(folder, way):
    """The rounds and the calls of each script."""
    figures = []
    for task in read_tasks(folder / "tasks", way):
        recorded = RecordedTools(task, lambda call: 1)
        session = Session(Orchestrator(recorded.tools))
        for turn in task["turns"]:
            recorded.made.clear()
            began, outcome = anyio.current_time(), await session.run(turn["wrote"])
            assert outcome.error is None, turn["wrote"]
            expected = Counter(signature(one["name"], one["arguments"]) for one in turn["calls"])
            assert Counter(recorded.made) == expected, turn["wrote"]
            printed = json.loads(turn["read"]).get("output", "")
            # Some loop over a set, whose order is not CPython's.
            assert sorted(outcome.output.splitlines()) == sorted(printed.splitlines())
            figures.append((round(anyio.current_time() - began), len(recorded.made)))
    return figures


@virtual
async def test_sequential_scripts_take_far_fewer_rounds_than_calls(shared_data):
    rounds, calls = map(sum, zip(*await rounds_of(shared_data, "scripts"), strict=True))
    assert calls / rounds >= 1.6


@virtual
async def test_awaited_scripts_take_no_more_rounds_than_their_own_gather(shared_data, monkeypatch):
    scouted = await rounds_of(shared_data, "awaited")
    monkeypatch.setattr(Scout, "wants_to_look", lambda self: False)
    alone = await rounds_of(shared_data, "awaited")
    assert all(ours <= theirs for (ours, _), (theirs, _) in zip(scouted, alone, strict=True))
    assert sum(rounds for rounds, _ in alone) < sum(calls for _, calls in alone)
