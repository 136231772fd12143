"""Imports that only an optional extra provides."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Make an import that fails inside the block say which extra to install."""
    try:
        yield
    except ImportError as error:
        # A plain ImportError means a version too old, which the extra also puts right.
        cause = f"{error.msg}. Install the '{extra}' extra: pip install 'toolweave[{extra}]'"
        raise type(error)(cause, name=error.name) from error
