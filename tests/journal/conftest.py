import uuid
from functools import partial

import pytest

from redis_server import redis_server  # noqa: F401
from toolweave import MemoryJournal, SQLiteJournal
from toolweave_adapters.redis import RedisJournal


def opener(request, tmp_path):
    if request.param == "memory":
        journal = MemoryJournal()
        return lambda: journal
    if request.param == "sqlite":
        return partial(SQLiteJournal, tmp_path / "journal.db")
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
