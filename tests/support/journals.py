"""Fixtures that run a test against each kind of journal."""

import uuid
from functools import partial

import pytest

from toolweave import MemoryJournal, SQLiteJournal


def opener(request, tmp_path):
    if request.param == "memory":
        journal = MemoryJournal()
        return lambda: journal
    if request.param == "sqlite":
        return partial(SQLiteJournal, tmp_path / "journal.db")
    from toolweave_adapters.redis import RedisJournal

    url = request.getfixturevalue("redis_server").url
    return partial(RedisJournal, url, namespace=uuid.uuid4().hex, lease=1.0)


@pytest.fixture(params=["memory", "sqlite", "redis"])
def open_journal(request, tmp_path):
    """Each call opens the same store again."""
    return opener(request, tmp_path)


@pytest.fixture(params=["sqlite", "redis"])
def open_durable(request, tmp_path):
    """The same, and it can be sent to another process."""
    return opener(request, tmp_path)
