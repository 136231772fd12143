"""The tests that take `shop` or `open_journal` run on every kind of journal."""

import pytest

from support.journal_shop import Shop


@pytest.fixture
def shop(open_journal):
    return Shop(open_journal)
