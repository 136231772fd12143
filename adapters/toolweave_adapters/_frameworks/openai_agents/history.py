"""Follows which of the SDK's runs have read untrusted content.

The mark is kept for the run, since a model that stores the conversation is sent only new items.
"""

import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from agents import RunContextWrapper

from ..._common.fetched import FETCHED_BY_PROVIDER
from ..declared import DeclaredTool
from ..untrusted import FETCHED, Entry, holds_untrusted

DISTRUSTED: weakref.WeakSet[RunContextWrapper[Any]] = weakref.WeakSet()
"""The contexts of those runs."""


def note_input(
    context: RunContextWrapper[Any], items: Iterable[Any], tools: Mapping[str, DeclaredTool]
) -> None:
    """Look at what the model is about to be sent."""
    if context not in DISTRUSTED and holds_untrusted(_history_of(items), tools):
        DISTRUSTED.add(context)


def note_output(
    context: RunContextWrapper[Any], items: Iterable[Any], tools: Mapping[str, DeclaredTool]
) -> None:
    """Look at what the model has given. It may have fetched a page before it wrote its calls."""
    if holds_untrusted([FETCHED for one in items if one.type in FETCHED_BY_PROVIDER], tools):
        DISTRUSTED.add(context)


def _history_of(items: Iterable[Any]) -> Iterator[Entry]:
    for item in items:
        fields = item if isinstance(item, dict) else vars(item)
        if fields.get("type") in FETCHED_BY_PROVIDER:
            yield FETCHED
            continue
        # An output does not name its tool, so the call stands for it.
        name, namespace = fields.get("name"), fields.get("namespace")
        content = fields.get("output") or fields.get("content")
        yield name if namespace in (None, "", name) else f"{namespace}.{name}", content
