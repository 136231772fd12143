"""Carries "may touch anything" across batches, among one group of tools.

A claim on anything holds within its batch only. So every key of the group is claimed a second time
below one named key, and "anything" becomes that key itself. Two copies conflict where their
originals do, which costs declared tools none of their overlap.
"""

from collections.abc import Iterable
from functools import wraps
from typing import Any, cast

from toolweave._claims import Keys
from toolweave._tool import ToolOptions

_ANYTHING = ":"  # a key with no segments covers every key


def scoped(options: ToolOptions, scope: str) -> ToolOptions:
    """The same options, with what the tool touches also claimed below the key `scope`."""
    given: dict[str, Any] = dict(options)
    if given.get("reads") is None and given.get("writes") is None:
        given["reads" if given.get("read_only") else "writes"] = _ANYTHING
    for mode in ("reads", "writes", "uses"):
        if given.get(mode) is not None:
            given[mode] = _with_copies(given[mode], scope)
    return cast(ToolOptions, given)


def _with_copies(keys: Keys, scope: str) -> Keys:
    def both(found: str | Iterable[str] | None) -> list[str]:
        originals = [found] if isinstance(found, str) else list(found or ())
        return originals + [f"{scope}/{key}" for key in originals]

    if not callable(keys):
        return both(keys)

    @wraps(keys)  # its signature says which arguments it needs
    def function(*args: Any, **kwargs: Any) -> list[str]:
        return both(keys(*args, **kwargs))

    return function
