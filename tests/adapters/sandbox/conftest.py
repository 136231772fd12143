import fcntl

import pytest

from toolweave import Call, Orchestrator, tool


@pytest.fixture
def bwrap(program):
    return program("bwrap")


@pytest.fixture
def run():
    """Runs one batch of a function, with each mapping as one call's arguments."""

    async def run(fn, sandbox, *arguments, **options):
        orchestrator = Orchestrator([tool(fn, reads=[], retries=0, sandbox=sandbox, **options)])
        return await orchestrator.run([Call("", fn.__name__, each) for each in arguments])

    return run


@pytest.fixture
def orphan_lives(tmp_path):
    def check():
        assert (tmp_path / "ready").exists()
        with open(tmp_path / "lock") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
        return False

    return check
