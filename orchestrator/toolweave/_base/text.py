"""Makes text from models, tools and users fit to show in a message or a terminal."""

import re
from collections.abc import Iterable
from difflib import get_close_matches

_SURROGATE = re.compile("[\ud800-\udfff]")


def printable(text: object, *, lines: bool = False) -> str:
    """Spell out what a screen would obey or hide: escape codes, direction marks and line ends.

    Args:
        text: What to show. Anything but a string is shown as `str` gives it.
        lines: Keep line feeds as they are.
    """
    raw = str(text)
    if raw.isprintable():
        return raw
    return "".join(
        char if char.isprintable() or (lines and char == "\n") else ascii(char)[1:-1]
        for char in raw
    )


def well_formed(text: str) -> str:
    """`text` with U+FFFD for each lone surrogate, which UTF-8 cannot encode."""
    if text.isascii() or not _SURROGATE.search(text):
        return text
    # By way of UTF-16, two halves that belong together become their character.
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def shorten(text: str, limit: int = 80) -> str:
    """The first `limit` characters of `text`, with an ellipsis if there were more."""
    return text if len(text) <= limit else text[:limit] + "…"


def listing(names: Iterable[object], limit: int = 30) -> str:
    """The first `limit` of `names`, each shortened, so that a message stays readable."""
    shown: list[str] = []
    for name in names:
        if len(shown) == limit:
            return ", ".join(shown) + ", …"
        shown.append(shorten(str(name), 64))
    return ", ".join(shown) or "none"


def nearest(name: str, names: Iterable[str]) -> list[str]:
    """Up to three of `names` that `name` may be a misspelling of, the likeliest first."""
    spelled = {known.casefold(): known for known in names}
    return [spelled[match] for match in get_close_matches(name[:128].casefold(), spelled, 3, 0.5)]
