import pytest

from toolweave_adapters.scripts import _workers


@pytest.fixture
def on_the_loop(monkeypatch):
    """Keep steps out of threads on a busy machine: virtual time would not wait for one."""
    monkeypatch.setattr(_workers, "_LONGEST_QUICK_STEP", 60)
    monkeypatch.setattr(_workers, "_LOOP_SECONDS", 60)
