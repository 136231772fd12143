"""What a call was seen to touch, and whether two such touches conflict.

A conflict has three answers, because a table or a URL often does not show which rows are meant.
Only `YES` becomes a finding. `MAYBE` is listed among the things that the check could not see.
"""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import IntEnum


class Conflict(IntEnum):
    """Whether two touches are of one thing, and at least one changes it."""

    NO = 0
    MAYBE = 1
    YES = 2


@dataclass(frozen=True, slots=True)
class FileTouch:
    """A file or a folder.

    Attributes:
        path: Its real path.
        writes: Whether it was changed.
        relinks: It was made or removed, which changes its folder's listing.
        tree: All that is under it was changed too.
    """

    path: str
    writes: bool
    relinks: bool = False
    tree: bool = False

    def __str__(self) -> str:
        return f"file:{shown_path(self.path)}"

    @property
    def place(self) -> str:
        """Touches in different places never conflict."""
        return "file:"

    def conflict(self, other: "FileTouch") -> Conflict:
        """With this as the write."""
        listed = self.relinks and not other.writes and os.path.dirname(self.path) == other.path
        under = self.tree and other.path.startswith(self.path + os.sep)
        return Conflict.YES if self.path == other.path or listed or under else Conflict.NO


@dataclass(frozen=True, slots=True)
class TableTouch:
    """Some rows of a table.

    Attributes:
        table: Its name in lower case.
        verb: The kind of statement, such as `UPDATE`.
        writes: Whether the statement changes this table.
        database: Its database's name, if that is known.
        rows: The columns that have one value in all these rows. None is a value that is unknown.
        exact: Every row with those values is meant.
        columns: The columns that it changes, or else reads. None means all.
    """

    table: str
    verb: str
    writes: bool
    database: str = ""
    rows: Mapping[str, str | None] = field(default_factory=dict)
    exact: bool = False
    columns: frozenset[str] | None = None

    def __str__(self) -> str:
        return f"db:{self.table}"

    @property
    def place(self) -> str:
        """Touches in different places never conflict."""
        return str(self)

    def conflict(self, other: "TableTouch") -> Conflict:
        """With this as the write."""
        if self.database and other.database and self.database != other.database:
            return Conflict.NO
        used = None if other.columns is None else {*other.columns, *other.rows}
        if self.columns is not None and used is not None and self.columns.isdisjoint(used):
            return Conflict.NO
        equal = set()
        for column, value in self.rows.items():
            theirs = other.rows.get(column)
            # An update of this very column may move rows into the other's view.
            if value is not None and theirs is not None and column not in (self.columns or ()):
                if value != theirs:
                    return Conflict.NO
                equal.add(column)
        covers = any(one.exact and one.rows.keys() <= equal for one in (self, other))
        return Conflict.YES if covers or "id" in equal else Conflict.MAYBE


@dataclass(frozen=True, slots=True)
class HttpTouch:
    """A request. Its query is compared and never shown, since it may hold a key."""

    method: str
    host: str
    path: str
    query: str = field(repr=False)

    def __str__(self) -> str:
        return f"http:{self.host}{self.path}"

    @property
    def place(self) -> str:
        """Touches in different places never conflict."""
        return f"http:{self.host}"

    @property
    def writes(self) -> bool:
        """Whether HTTP allows its method to change something."""
        return self.method not in ("GET", "HEAD", "OPTIONS", "TRACE", "QUERY")

    def conflict(self, other: "HttpTouch") -> Conflict:
        """With this as the write."""
        if (self.path, self.query) == (other.path, other.query):
            # What a POST acts on is in its body, and no span has that.
            return Conflict.MAYBE if self.method == other.method == "POST" else Conflict.YES
        shorter, longer = sorted((f"{self.path}/", f"{other.path}/"), key=len)
        return Conflict.MAYBE if longer.startswith(shorter) else Conflict.NO


Touch = FileTouch | TableTouch | HttpTouch


def conflict_of(one: Touch, other: Touch) -> Conflict:
    """Whether either touch changes what the other one touches."""
    if one.place != other.place:
        return Conflict.NO
    pairs = [(first, second) for first, second in ((one, other), (other, one)) if first.writes]
    # One place means one type.
    return max((a.conflict(b) for a, b in pairs), default=Conflict.NO)  # type: ignore[arg-type]


def action_of(touch: Touch) -> str:
    """What was done, such as `wrote file:a.txt` or `ran UPDATE on db:orders`."""
    if isinstance(touch, FileTouch):
        return f"{'wrote' if touch.writes else 'read'} {touch}"
    if isinstance(touch, HttpTouch):
        return f"sent {touch.method} to {touch}"
    return f"ran {touch.verb} on {touch}"


def shown_path(path: str) -> str:
    """A path from the working directory if it is under that, and otherwise whole."""
    here = os.path.realpath(".")
    return "." if path == here else path.removeprefix(here + os.sep)
