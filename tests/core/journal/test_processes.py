"""Durable journals among real processes, which are really killed."""

import json
import time
from collections import Counter

import pytest

from support import journal_processes as children
from support.journal_processes import CONTEXT, Child, bank, noted
from toolweave import Call

CALLS = [Call("", "charge", {"name": name}) for name in "abc"]


def names(path):
    return sorted(line.split()[0] for line in noted(path))


def test_four_processes_open_a_new_journal_and_repeat_one_key(open_durable, tmp_path):
    effects, barrier = tmp_path / "effects", CONTEXT.Barrier(4)
    started = [Child(children.run, open_durable, effects, CALLS, "k", barrier) for _ in range(4)]
    runs = [child.result()[1] for child in started]
    assert names(effects) == ["a", "b", "c"] and all(result.ok for result in runs[0])
    assert len({tuple(result.json for result in results) for results in runs}) == 1


def test_other_processes_resume_a_batch_once(open_durable, tmp_path):
    effects, barrier = tmp_path / "effects", CONTEXT.Barrier(3)
    calls = [CALLS[0], Call("", "refund", {"name": "r{{call:1.did}}"}), CALLS[1]]
    id, paused = Child(children.run, open_durable, effects, calls, None).result()
    assert names(effects) == ["a"]
    started = [Child(children.resume, open_durable, effects, id, {2: True}, barrier) for _ in "abc"]
    runs = [child.result() for child in started]
    assert names(effects) == ["a", "b", "ra"] and runs[0][0].value == paused[0].value
    assert len({tuple(result.json for result in results) for results in runs}) == 1


def test_a_lock_lasts_while_its_holder_lives_and_no_longer(open_durable, tmp_path):
    effects = tmp_path / "effects"
    holder = Child(children.run, open_durable, effects, CALLS[:1], "k", None, 60)
    try:
        while not noted(effects):
            time.sleep(0.01)
        host = bank(open_durable(), effects)
        [waited] = host.run_sync(CALLS[:1], key="k", caller="ann", timeout=1.5)
        assert "Another run" in waited.error.message
    finally:
        holder.kill()
    [result] = host.run_sync(CALLS[:1], key="k", caller="ann", timeout=20)
    assert "never recorded" in result.error.message and names(effects) == ["a"]


@pytest.mark.anyio
async def test_200_kills(open_durable, tmp_path):
    steps = Child(children.run_and_die, open_durable, tmp_path, -1, 0).result()
    assert 40 < steps < 100  # so every step is the fatal one at least twice

    def start(seed):
        (folder := tmp_path / str(seed)).mkdir()
        return Child(children.run_and_die, open_durable, folder, seed, 1 + seed % steps)

    for first in range(0, 200, 4):  # so that others are at work in the journal when one dies
        for child in [start(seed) for seed in range(first, first + 4)]:
            assert child.result() is None
    journal, outcomes = open_durable(), Counter()
    for seed in range(200):
        effects = tmp_path / str(seed) / "effects"
        results = await children.finish(bank(journal, effects), f"crash-{seed}")
        leaves = [one for result in results for one in result.items or [result]]
        done = Counter(names(effects))

        assert done.pop("put", 0) <= 2 and max(done.values(), default=1) == 1
        assert len(set(noted(effects))) == len(set(names(effects))), "an idempotency key changed"
        assert sum(name.startswith("each") for name in done) <= 2
        known = {one.json for one in [*results, *leaves] if one.ok}
        assert known >= set(noted(tmp_path / str(seed) / "seen")), "a finished result was lost"
        assert results[4].ok
        claimed = {json.loads(one.json)["did"] for one in leaves[1:] if one.ok} - {"put"}
        unknown = sum(one.error.code == "outcome_unknown" for one in leaves if one.error)
        assert claimed <= done.keys() and len(done.keys() - claimed) <= unknown
        outcomes.update(one.error and one.error.code for one in leaves)
    assert outcomes.keys() == {None, "outcome_unknown", "skipped"}

    # Every effect is in the audit trail.
    intents = Counter(
        r["resolved"]["name"] for r in await journal.audit() if r["event"] == "intent"
    )
    assert intents >= Counter(n for seed in range(200) for n in names(tmp_path / f"{seed}/effects"))
