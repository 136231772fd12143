"""Finishes the work that a tool left undone in its value: an iterator, a coroutine or a future.

Left alone, that work would run on the event loop, outside the call's thread and timeout, or never.
"""

import inspect
import time
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Future
from contextlib import AsyncContextDecorator, ContextDecorator
from itertools import islice
from typing import Any

import anyio.lowlevel

from .._base.errors import ToolError

MAX_ITEMS = 1_000_000
"""An iterator that gives more is taken for endless."""

_SEARCHED = 200  # dicts and lists in which iterators are looked for, and values of each dict
_SAMPLED = 8  # items of each list
_SCALARS = frozenset({str, int, float, bool, type(None)})
_CONTAINERS = frozenset({dict, list, tuple})
PLAIN = _SCALARS | _CONTAINERS
"""A value of one of these types is neither an iterator nor awaitable."""

_TURN = 0.005  # seconds for which reading an iterator may hold the event loop

_Unread = list[tuple[list[Any], Iterator[Any]]]
"""The iterators inside a value, each beside the list that has taken its place."""


def finishing(fn: Callable[..., Any], is_async: bool) -> Callable[..., Any]:
    """A sync `fn` with `finish` applied, in the same thread.

    An async one stays as it is. Its caller applies `finish_async`, which saves a coroutine for
    each call whose value `is_finished`.
    """

    def run(**arguments: Any) -> Any:
        return finish(fn(**arguments))

    return fn if is_async else run


def is_finished(value: Any) -> bool:
    """Whether this is plain data with no iterator in it, as most values are."""
    kind = type(value)
    if kind is dict and _SCALARS.issuperset(map(type, value.values())):
        return True
    return kind in _SCALARS or (kind in _CONTAINERS and not _holds_iterator(value))


def finish(value: Any) -> Any:
    """A sync tool's value, finished in the calling thread; or an awaitable of it."""
    if is_finished(value):
        return value
    if type(value) not in _CONTAINERS:
        if isinstance(value, Future):
            return finish(value.result())
        if isinstance(value, Iterator):
            return finish(_bounded(list(islice(value, MAX_ITEMS + 1))))
        if inspect.isawaitable(value) or isinstance(value, AsyncIterator):
            return finish_async(value)
        return _unless_unentered(value)
    # A cursor inside the value, as in `{"rows": cursor}`, may be bound to this thread.
    unread: _Unread = []
    value = _with_empty_lists(value, unread)
    for items, iterator in unread:
        items += finish(iterator)
    return value


async def finish_async(value: Any) -> Any:
    """A value, finished on the event loop."""
    while inspect.isawaitable(value):
        value = await value
    if is_finished(value):
        return value
    if type(value) in _CONTAINERS:
        unread: _Unread = []
        value = _with_empty_lists(value, unread)
        for items, iterator in unread:
            items += await finish_async(iterator)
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
    return await finish_async(items)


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
    """Every call pays for this search, so it samples each list, whose items tend to be alike."""
    containers = [value]
    for one in islice(containers, _SEARCHED):  # nearest the top first, as they are added
        for part in islice(one.values(), _SEARCHED) if type(one) is dict else one[:_SAMPLED]:
            if (kind := type(part)) not in _SCALARS:
                if kind in _CONTAINERS:
                    containers.append(part)
                elif issubclass(kind, Iterator):
                    return True
    return False


def _with_empty_lists(value: Any, unread: _Unread) -> Any:
    """A copy of `value` with an empty list in place of each iterator, noted in `unread`."""
    if type(value) is dict:
        return {key: _with_empty_lists(inner, unread) for key, inner in value.items()}
    if type(value) in _CONTAINERS:
        return type(value)(_with_empty_lists(inner, unread) for inner in value)
    if isinstance(value, Iterator):
        unread.append(([], value))
        return unread[-1][0]
    return value
