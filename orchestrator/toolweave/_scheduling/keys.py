"""Keys: the names of the things that calls touch.

A key is a tuple of segments, and covers every key that it starts: `("db", "shop")` covers
`("db", "shop", "orders")`, and `()` covers everything. Leaving segments off is therefore always
safe, which is how a key widens while part of it is unknown.

A database takes `Users` for `users`, and `07` for `7`. Keys that decide order are therefore
folded, so that such spellings are equal. Taking two things for one only puts their calls in order,
while taking one thing for two lets them race. The reverse holds for a cache or a tenant's limit,
which use keys as they were spelled.
"""

import os
import re
import stat
from contextlib import suppress
from datetime import UTC, datetime
from decimal import Decimal
from enum import Enum
from functools import lru_cache
from hashlib import sha256
from typing import Any
from unicodedata import normalize

Key = tuple[str, ...]

ANYTHING: Key = ()
ALL_FILES: Key = ("file",)
ALL_WRITES: Key = ("\0writes",)
"""Every write reads this key. A write that must stand alone among them writes it."""

MAX_SEGMENTS = 32
SEPARATOR = re.compile("[:/]")

_LONGEST_PATH = 4096
_INODE = "\0inode"
_NUMBER = re.compile(r"[+-]?(?:\d{1,400}(?:\.\d{0,400})?|\.\d{1,400})(?:e[+-]?\d{1,3})?")
_INSTANT = re.compile(r"\d{4}-?\d\d-?\d\d[t ]\d\d:?\d\d")


class _Folded(str):
    """A segment that folding has changed. It compares as folded, and remembers its spelling."""

    spelled: str


def key_text(value: Any) -> str:
    """How an argument's value is spelled in a key. A secret is spelled as its hash."""
    if type(value) is str or type(value) is int:
        return str(value)
    if isinstance(value, Enum):
        value = value.value
    if hasattr(value, "get_secret_value"):
        return sha256(str(value.get_secret_value()).encode()).hexdigest()[:16]
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def fold(segment: str) -> str:
    """One form for every case, Unicode form, outer spacing and spelling of a number or instant."""
    if segment.isascii():
        if segment.isdecimal() and (segment[0] != "0" or len(segment) == 1):  # most ids
            return segment
        text = segment.lower().strip()
    else:
        # In pieces, since normalising takes quadratic time on a long run of combining marks.
        pieces = (segment[at : at + 512] for at in range(0, len(segment), 512))
        text = "".join([normalize("NFKD", normalize("NFKD", p).casefold()) for p in pieces]).strip()
    if text and (text[0] in "+-." or text[0].isdecimal()):
        text = _fold_quantity(text)
    if text == segment:
        return segment
    folded = _Folded(text)
    folded.spelled = segment
    return folded


def _fold_quantity(text: str) -> str:
    if text.isascii() and text.isdecimal():
        return text.lstrip("0") or "0"
    if _NUMBER.fullmatch(text):
        number = Decimal(text)
        whole, _, fraction = f"{number:f}".partition(".")
        return f"{whole}.{fraction.rstrip('0')}".rstrip(".") if number else "0"
    if _INSTANT.match(text):
        with suppress(ValueError, OverflowError):
            instant = datetime.fromisoformat(text.upper())
            if instant.tzinfo is not None:
                instant = instant.astimezone(UTC).replace(tzinfo=None)
            return instant.isoformat("t").removesuffix("t00:00:00")
    return text


def fold_key(key: Key) -> Key:
    """The key with each of its segments folded."""
    return tuple(map(fold, key))


def as_spelled(key: Key) -> Key:
    """The key as it was before it was folded."""
    return tuple([part.spelled if type(part) is _Folded else part for part in key])


def describe(key: Key) -> str:
    """The key for a person to read, as it was spelled."""
    if key == ANYTHING:
        return "anything"
    if key[:2] == (*ALL_FILES, _INODE):
        return f"file:(hard links to inode {key[-1]})"
    kind, *rest = as_spelled(key)
    return f"{kind}:{'/' * (kind == 'file' and bool(rest))}{'/'.join(rest)}"


def parse_key(text: str, root: str) -> Key:
    """The key that this text spells. A relative `file:` path starts from `root`."""
    if text.startswith("file:"):
        return _path_key(_real_path(text.removeprefix("file:"), root))
    return tuple(filter(None, SEPARATOR.split(text)))[:MAX_SEGMENTS]


def file_keys(path: str, root: str) -> list[Key]:
    """The folded keys of every file that a tool may reach by this path."""
    keys, readings = [], [path]
    # Whether the tool strips spaces or expands `~` is unknown, so both readings are claimed.
    if (path.startswith("~") or path != path.strip()) and "\0" not in path:
        with suppress(ValueError):  # no user has such a name
            readings.append(os.path.expanduser(path.strip()))
    for reading in readings:
        real = _real_path(reading, root)
        if real is None:
            return [ALL_FILES]
        keys.append(_folded_path_key(real))
        try:
            found = os.stat(real)
        except (OSError, ValueError):
            continue
        if found.st_nlink > 1 and not stat.S_ISDIR(found.st_mode):
            keys.append((*ALL_FILES, _INODE, str(found.st_dev), str(found.st_ino)))
    return keys


def _real_path(path: str, root: str) -> str | None:
    # Bare `file:` covers every file. No file system has a path like the other two.
    if not path or "\0" in path or len(path) > _LONGEST_PATH:
        return None
    return os.path.realpath(os.path.join(root, path))


def _path_key(real: str | None) -> Key:
    return (*ALL_FILES, *filter(None, (real or "").split(os.sep)))[:MAX_SEGMENTS]


@lru_cache(maxsize=256)
def _folded_path_key(real: str) -> Key:
    """Cached, since a path has many segments and a batch names the same few files."""
    return fold_key(_path_key(real))
