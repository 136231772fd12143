"""Finds the calls whose touches conflict, without comparing every touch with every other.

A call may touch thousands of files or rows. So each touch is filed under a few names, and a write
looks up only the names under which something that it conflicts with could be.
"""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import NamedTuple

from .touches import Conflict, FileTouch, TableTouch, Touch, conflict_of


class Meeting(NamedTuple):
    """The surest conflict between two calls, with the earlier call's touch first."""

    verdict: Conflict
    first: Touch
    second: Touch


def meetings(
    calls: Sequence[Sequence[Touch]], kept_apart: Callable[[int, int], bool]
) -> dict[tuple[int, int], Meeting]:
    """The pairs of calls that conflict, by their indexes.

    Args:
        calls: The touches of each call.
        kept_apart: Whether two calls, the earlier first, are not to be compared.
    """
    kept_apart = cache(kept_apart)
    index = _Index(calls)
    found: dict[tuple[int, int], Meeting] = {}
    for at, touches in enumerate(calls):
        for write in (touch for touch in touches if touch.writes):
            for other, candidates in index.near(write):
                pair = min(at, other), max(at, other)
                best = found[pair].verdict if pair in found else Conflict.NO
                if at == other or best is Conflict.YES or kept_apart(*pair):
                    continue
                for touch in candidates:
                    if (verdict := conflict_of(write, touch)) > best:
                        both = (write, touch) if at < other else (touch, write)
                        best, found[pair] = verdict, Meeting(verdict, *both)
    return dict(sorted(found.items()))


class _Index:
    """Files go by path, and rows by their table's column that has the most different values."""

    def __init__(self, calls: Sequence[Sequence[Touch]]) -> None:
        values: dict[tuple[str, str], set[str | None]] = defaultdict(set)
        for touch in (one for touches in calls for one in touches if isinstance(one, TableTouch)):
            for column, value in touch.rows.items():
                values[touch.table, column].add(value)
        self._column = dict(sorted(values, key=lambda key: len(values[key])))
        self._filed: dict[object, dict[int, list[Touch]]] = defaultdict(lambda: defaultdict(list))
        for at, touches in enumerate(calls):
            for one in touches:
                for name in self._names_of(one):
                    self._filed[name][at].append(one)

    def _names_of(self, touch: Touch) -> Iterator[object]:
        yield touch.place
        if isinstance(touch, TableTouch):
            yield touch.place, touch.rows.get(self._column.get(touch.table, ""))
        elif isinstance(touch, FileTouch):
            yield (path := touch.path)
            while path != (path := os.path.dirname(path)):
                yield "under", path

    def near(self, write: Touch) -> Iterator[tuple[int, list[Touch]]]:
        """The touches that this one may conflict with, by call."""
        names: list[object] = [write.place]
        if isinstance(write, FileTouch):
            names = [write.path, os.path.dirname(write.path), *[("under", write.path)] * write.tree]
        elif isinstance(write, TableTouch):
            column = self._column.get(write.table, "")
            if write.rows.get(column) is not None and column not in (write.columns or ()):
                names = [(write.place, write.rows[column]), (write.place, None)]
        for name in names:
            yield from self._filed.get(name, {}).items()
