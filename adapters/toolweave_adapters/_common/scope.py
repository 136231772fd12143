"""Carries "may touch anything" across batches, among one group of tools.

A claim on anything holds within its batch only. So every key of the group is claimed a second time
below one named key, and "anything" becomes that key itself. Copies of different keys do not
conflict, so declared tools keep their overlap.
"""

from collections.abc import Iterable
from functools import wraps
from typing import Any, cast

from toolweave import ToolOptions
from toolweave.lowlevel import Keys

_ANYTHING = ":"  # a key with no segments covers every key


def scoped(options: ToolOptions, scope: str) -> ToolOptions:
    """The same options, with what the tool touches also claimed below the key `scope`."""
    given: dict[str, Any] = dict(options)
    if given.get("reads") is None and given.get("writes") is None:
        given["reads" if given.get("read_only") is True else "writes"] = _ANYTHING
    for mode in ("reads", "writes", "uses"):
        if given.get(mode) is not None:
            given[mode] = _with_copies(given[mode], scope)
    return cast(ToolOptions, given)


def _with_copies(keys: Keys, scope: str) -> Keys:
    if not callable(keys):
        templates = _listed(keys)
        return [*templates, *(f"{scope}/{one}" for one in templates)]

    @wraps(keys)  # its signature says which arguments it needs
    def function(*args: Any, **kwargs: Any) -> list[str]:
        found = _listed(keys(*args, **kwargs))
        # A copy need not nest as its original does, and each segment costs time on every call.
        flat = (one.replace("/", " ").replace(":", " ").strip() for one in found)
        return [*found, *(f"{scope}/{one}" for one in flat)]

    return function


def _listed(keys: str | Iterable[str] | None) -> list[str]:
    return [keys] if isinstance(keys, str) else list(keys or ())
