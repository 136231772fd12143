import asyncio
import json

import pytest

from toolweave import Limit, Orchestrator, tool
from toolweave_adapters.scripts import Session, _workers
from toolweave_harness.recorder import record


@tool(read_only=True, reads="orders", limit=Limit(concurrency=5))
async def look(id: int) -> int:
    await asyncio.sleep(1)
    return id + 100


@tool(writes="notes", confirm=False)
async def note(text: str) -> None:
    await asyncio.sleep(1)


def test_a_script_replays_in_the_time_that_it_took(tmp_path, monkeypatch, virtually, bench):
    monkeypatch.setattr(_workers, "_LONGEST_QUICK_STEP", 60)  # virtual time waits for no thread
    monkeypatch.setattr(_workers, "_LOOP_SECONDS", 60)
    orchestrator = Orchestrator([look, note])
    code = "found = [look(look(id)) for id in range(10)]\nnote('marker')\nnote(str(found))"
    with record(orchestrator, tmp_path / "traffic.jsonl"):
        assert virtually(Session(orchestrator).run(code)).ok
    text = (tmp_path / "traffic.jsonl").read_text()
    assert "marker" not in text
    assert json.loads(text)["seconds"] == pytest.approx(6, abs=0.01)
    report = bench("traffic.jsonl")
    assert [report[name]["p50"] for name in ("serial", "graph")] == [22, 6]
