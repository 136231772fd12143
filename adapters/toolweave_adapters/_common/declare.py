"""Tool options given by name or pattern, for tools that were written without toolweave."""

import re
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from itertools import combinations
from math import inf
from typing import Any, cast

from toolweave import ToolOptions
from toolweave.lowlevel import checked

Declare = Mapping[str, Mapping[str, Any]]
"""Options of `tool()` by tool name or `fnmatch` pattern."""

# Together these make one statement of what a tool touches, so they are replaced together.
_EFFECTS = frozenset({"reads", "writes", "read_only"})


def checked_declare(declare: Declare | None) -> dict[str, Mapping[str, Any]]:
    """A copy of `declare`, whose entries are checked as `tool()` checks its options.

    Raises:
        TypeError: An entry has an unknown option, or a value of the wrong type.
    """
    if declare is None:
        return {}
    if not isinstance(declare, Mapping):
        raise TypeError(f"declare= takes a mapping by tool name, not {type(declare).__name__}")
    entries: dict[str, Mapping[str, Any]] = {}
    for pattern, options in declare.items():
        if not isinstance(pattern, str):
            raise TypeError(f"declare: a key is a tool's name or a pattern, not {pattern!r}")
        if not isinstance(options, Mapping):
            raise TypeError(f"declare: '{pattern}' needs a mapping of tool options")
        try:
            entries[pattern] = checked(options)
        except TypeError as error:
            raise TypeError(f"declare: '{pattern}': {error}") from None
    return entries


def options_for(names: Iterable[str], declare: Declare | None) -> dict[str, ToolOptions]:
    """The options of every name, empty where nothing matches it.

    Where several entries match, the more specific wins, option by option: an exact name, then the
    pattern with the most plain characters.

    Raises:
        TypeError: An entry has an unknown option, or a value of the wrong type.
        ValueError: An entry matches nothing, or two equally specific ones disagree.
    """
    matches: dict[str, list[tuple[float, str]]] = {name: [] for name in names}
    declare = checked_declare(declare)
    for pattern in declare:
        plain = len(re.sub(r"\[[^\]]+\]|[*?]", "", pattern))
        found = [name for name in matches if name == pattern or fnmatchcase(name, pattern)]
        if not found:
            known = ", ".join(matches) or "none"
            raise ValueError(f"declare: '{pattern}' matches no tool; the tools are: {known}")
        for name in found:
            matches[name].append((inf if name == pattern else plain, pattern))
    return {name: _merge_matches(name, sorted(found), declare) for name, found in matches.items()}


def layered(*layers: Mapping[str, Any]) -> ToolOptions:
    """Options merged from the least specific layer to the most."""
    merged: dict[str, Any] = {}
    for layer in layers:
        if not _EFFECTS.isdisjoint(layer):
            merged = {option: merged[option] for option in merged if option not in _EFFECTS}
        merged |= layer
    return cast(ToolOptions, merged)


def _merge_matches(name: str, ranked: list[tuple[float, str]], declare: Declare) -> ToolOptions:
    """The options of one tool, from the patterns that match it, least specific first."""
    options = layered(*(declare[pattern] for _, pattern in ranked))
    for (rank, one), (other_rank, other) in combinations(ranked, 2):
        if rank != other_rank:
            continue
        above = [declare[pattern] for higher, pattern in ranked if higher > rank]
        first, second = declare[one], declare[other]
        if layered(first, second, *above) != layered(second, first, *above):
            raise ValueError(
                f"declare: '{one}' and '{other}' disagree about '{name}'; give it its own entry"
            )
    return options
