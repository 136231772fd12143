"""The regular expressions of JSON Schemas, which are JavaScript's.

JSON Schema reads a pattern in JavaScript's strict Unicode mode. Authors write for the lenient mode
of `/.../`, or for Python, where `[\\w-.]` and a bare `{` are fine.
"""

import re
from collections.abc import Callable
from functools import lru_cache

_ESCAPE = r"\\(?:[pPu]\{[^}]*\}|.)"
_OUTSIDE = re.compile(
    rf"(?P<set>\[(?:\\.|[^\]\\])*\])|{_ESCAPE}|(?P<count>\{{(?:\d+,?\d*|,\d+)\}})|[{{}}]", re.DOTALL
)
_INSIDE = re.compile(rf"{_ESCAPE}|.", re.DOTALL)
_SHORTHAND = re.compile(r"\\[dDwWsSpP]")
# A backslash before one of these means nothing in JavaScript, but does to our validator.
_NEEDLESS = frozenset("<>eghijlmoqyCEFGHIJKLMNOQRTUVXY")


def portable_pattern(pattern: str) -> str:
    """`pattern`, respelled where strict engines would refuse it or read it differently."""
    return _OUTSIDE.sub(_respelled, pattern)


def _respelled(found: re.Match[str]) -> str:
    if found["count"]:
        return found[0].replace("{,", "{0,")
    if found["set"] in ("[^]", "[]"):  # any character, and none
        return r"[\s\S]" if "^" in found[0] else r"[^\s\S]"
    if found["set"]:
        parts = [_plain(part) for part in _INSIDE.findall(found[0])]
        for at in range(2, len(parts) - 2):
            # Beside `\w`, a hyphen cannot make a range.
            if parts[at] == "-" and any(map(_SHORTHAND.match, (parts[at - 1], parts[at + 1]))):
                parts[at] = r"\-"
        return "".join(parts)
    return {"{": r"\{", "}": r"\}", r"\Z": "$"}.get(found[0]) or _plain(found[0])


def _plain(part: str) -> str:
    return part[1] if len(part) == 2 and (part[1] in _NEEDLESS or not part.isascii()) else part


@lru_cache(maxsize=1024)
def matcher(pattern: str) -> Callable[[str], bool]:
    """A test of whether a text holds `pattern`. One that cannot be read is held by every text."""
    import jsonschema_rs

    try:
        return jsonschema_rs.Draft202012Validator({"pattern": pattern}).is_valid
    except ValueError:
        return lambda text: True
