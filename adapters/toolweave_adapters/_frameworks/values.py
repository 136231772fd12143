"""Copies of what a framework's tool returned, taken before a later call can change it."""

from collections.abc import AsyncIterator, Iterator
from copy import deepcopy
from dataclasses import is_dataclass
from typing import Any

from pydantic import BaseModel

from toolweave.lowlevel import jsonable


def json_form(value: Any) -> Any:
    """The value as references read it."""
    if isinstance(value, str):
        return value
    # Reading an iterator here would leave nothing of it for the framework.
    return None if isinstance(value, Iterator | AsyncIterator) else jsonable(value)


def snapshot(value: Any) -> Any:
    """An equal value that shares no data with this one, or the value itself if there is none."""
    try:
        return _copy(value)
    except Exception:  # it holds a lock, say, or itself
        return value


def _copy(value: Any) -> Any:
    kind = type(value)
    if kind is str or kind is int:
        return value
    if kind is dict:
        return {key: _copy(one) for key, one in value.items()}
    if kind is list or kind is tuple:
        return kind(map(_copy, value))
    is_data = isinstance(value, BaseModel | dict | list | set | bytearray) or is_dataclass(kind)
    return deepcopy(value) if is_data else value
