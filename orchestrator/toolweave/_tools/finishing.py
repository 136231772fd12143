"""Finishes the work that a tool left undone in its value: an iterator, a coroutine or a future.

Left alone, that work would run on the event loop, outside the call's thread and timeout, or never.
"""

import inspect
import time
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Future
from contextlib import AsyncContextDecorator, ContextDecorator
from itertools import chain, islice
from typing import Any

import anyio.lowlevel

from .._base.errors import ToolError

MAX_ITEMS = 1_000_000
"""An iterator that gives more is taken for endless."""

_SEARCHED = 1000  # parts of a value, nearest the top, among which iterators are looked for
_SCALARS = frozenset({str, int, float, bool, type(None)})
_CONTAINERS = frozenset({dict, list, tuple})
PLAIN = _SCALARS | _CONTAINERS
"""An async tool's value of one of these types needs no finishing."""

_TURN = 0.005  # seconds for which reading an iterator may hold the event loop


def finishing(fn: Callable[..., Any], is_async: bool) -> Callable[..., Any]:
    """A sync `fn` with `finish` applied, in the same thread.

    An async one stays as it is. Its caller applies `finish_async`, which saves a coroutine for
    each call that returns a `PLAIN` value.
    """

    def run(**arguments: Any) -> Any:
        return finish(fn(**arguments))

    return fn if is_async else run


def finish(value: Any) -> Any:
    """A sync tool's value, finished in the calling thread; or an awaitable of it."""
    if type(value) in _SCALARS:
        return value
    if type(value) not in _CONTAINERS:
        if isinstance(value, Future):
            return finish(value.result())
        if isinstance(value, Iterator):
            value = _bounded(list(islice(value, MAX_ITEMS + 1)))
        elif inspect.isawaitable(value) or isinstance(value, AsyncIterator):
            return finish_async(value)
        else:
            return _unless_unentered(value)
    # A cursor inside the value, as in `{"rows": cursor}`, may be bound to this thread.
    return _read_inside(value) if _holds_iterator(value) else value


async def finish_async(value: Any) -> Any:
    """A value, finished on the event loop."""
    while inspect.isawaitable(value):
        value = await value
        if type(value) in PLAIN:
            return value
    items = []
    if isinstance(value, AsyncIterator):
        async for item in value:
            items.append(item)
            _bounded(items)
    elif isinstance(value, Iterator):
        pause_at = time.monotonic() + _TURN
        for item in value:
            items.append(item)
            _bounded(items)
            if time.monotonic() > pause_at:  # lets other calls run, and the timeout fire
                await anyio.lowlevel.checkpoint()
                pause_at = time.monotonic() + _TURN
    else:
        return _unless_unentered(value)
    return items


def _bounded(items: list[Any]) -> list[Any]:
    if len(items) > MAX_ITEMS:
        message = f"The tool's iterator was stopped after {MAX_ITEMS:,} items."
        raise ToolError(message, code="too_large", outcome_unknown=True)
    return items


def _unless_unentered(value: Any) -> Any:
    if isinstance(value, ContextDecorator | AsyncContextDecorator):
        raise TypeError("the tool returned a context manager, whose body has not run")
    return value


def _holds_iterator(value: Any) -> bool:
    """Looks level by level, and at a bounded number of parts, so that large values cost little."""
    if type(value) is dict and _SCALARS.issuperset(map(type, value.values())):
        return False
    level, left = [value], _SEARCHED
    while level and left > 0:
        inside = (one.values() if type(one) is dict else one for one in level)
        parts = list(islice(chain.from_iterable(inside), left))
        kinds = set(map(type, parts))
        if kinds <= _SCALARS:
            return False
        if any(issubclass(kind, Iterator) for kind in kinds - PLAIN):
            return True
        level, left = [one for one in parts if type(one) in _CONTAINERS], left - len(parts)
    return False


def _read_inside(value: Any) -> Any:
    if type(value) is dict:
        return {key: _read_inside(inner) for key, inner in value.items()}
    if type(value) in _CONTAINERS:
        return type(value)(map(_read_inside, value))
    return finish(value) if isinstance(value, Iterator) else value
