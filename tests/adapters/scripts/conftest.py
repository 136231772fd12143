import pytest

from support.script_world import World
from toolweave_adapters.scripts import Session, _workers


@pytest.fixture
def world():
    return World(lambda name, key: 0)


@pytest.fixture
def run(world):
    return Session(world.orchestrator).run_sync


@pytest.fixture
def on_the_loop(monkeypatch):
    """Keep steps out of threads on a busy machine: virtual time would not wait for one."""
    monkeypatch.setattr(_workers, "_LONGEST_QUICK_STEP", 60)
    monkeypatch.setattr(_workers, "_LOOP_SECONDS", 60)
