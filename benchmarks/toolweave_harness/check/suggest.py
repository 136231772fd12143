"""Writes a declaration for an undeclared tool from what its calls touched.

A key that is too wide only costs time, and one that is too narrow lets calls race. So a part of a
key is a field where an argument explains it, and a key is cut short where calls disagree on it.
"""

import os
import re
from collections.abc import Iterator, Mapping, Sequence

from toolweave.lowlevel import as_spelled, fold

from .report import Suggestion
from .running import Watched
from .touches import FileTouch, HttpTouch, TableTouch, Touch, shown_path

_MAX_KEYS = 4
"""More keys of one kind than this are replaced by the key that covers them."""


def suggest(calls: Sequence[Watched], everyone: Sequence[Watched]) -> Suggestion:
    """A declaration that covers these calls of one tool, and meets the keys of the other tools."""
    keys: dict[bool, set[str]] = {False: set(), True: set()}
    caveat = ""
    tool = calls[0].job.tool
    assert tool is not None
    declared = [one for one in everyone if one.job.tool is not None and one.job.tool.declared]
    for call in calls:
        values = {name: text for name, text in call.values.items() if name in tool.parameters}
        for touch in call.seen.touches:
            keys[touch.writes].add(_key_of(touch, values))
        for other in declared:
            for changes in _shared_with(call, other):
                keys[changes].update(_kinds_of(other))
        wrote = any(touch.writes for touch in call.seen.touches)
        hidden = [f"net:{_literal(server)}" for server in call.seen.servers]
        hidden += ["file:"] * bool(call.seen.programs)
        if not wrote:
            hidden += [_literal(path.partition("/")[0]) for path in call.changed]
        if hidden or call.seen.unseen:
            keys[True].update(hidden or [f"{tool.name}:"])
            caveat = "Part of its work was out of sight, and is taken as a write. Check the keys."
    writes, reads = _widened(keys[True]), _widened(keys[False])
    reads = [key for key in reads if not any(_covers(wide, key) for wide in writes)]
    if not reads and not writes:
        caveat = "Nothing was seen. That is right only if it changes nothing in memory either."
        return Suggestion(tool.name, {"read_only": True}, caveat)
    given = {"reads": reads, "writes": writes}
    options = {
        mode: found[0] if len(found) == 1 else found for mode, found in given.items() if found
    }
    return Suggestion(tool.name, dict(options), caveat)


def _key_of(touch: Touch, values: Mapping[str, str]) -> str:
    if isinstance(touch, HttpTouch):
        return f"http:{_literal(touch.host)}{_with_fields(touch.path, values)}"
    if isinstance(touch, TableTouch):
        # Only by id: `orders/{id}` and `orders/{email}` would be two keys for one row.
        names = [name for name, text in values.items() if fold(text) == touch.rows.get("id")]
        names.sort(key=lambda name: not name.endswith("id"))
        return f"db:{_literal(touch.table)}" + "".join(f"/{{{name}}}" for name in names[:1])
    for name, text in values.items():
        if text and "\0" not in text and os.path.realpath(text) == touch.path:
            return f"file:{{{name}}}"
    return f"file:{_with_fields(shown_path(touch.path), values)}"


def _with_fields(path: str, values: Mapping[str, str]) -> str:
    """The path with a field in place of each argument that is a whole word of it."""
    names = {_literal(text): name for name, text in values.items() if text.strip("./")}
    if not names:
        return _literal(path)
    words = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    # Only its last match, so that `notes/notes.txt` does not become `{name}/{name}.txt`.
    matches = {
        one[0]: one for one in re.finditer(rf"(?<![^\W_])(?:{words})(?![^\W_])", _literal(path))
    }
    text = _literal(path)
    for match in sorted(matches.values(), key=lambda one: -one.start()):
        text = f"{text[: match.start()]}{{{names[match[0]]}}}{text[match.end() :]}"
    return text


def _literal(text: str) -> str:
    return text.replace("{", "{{").replace("}", "}}")


def _shared_with(call: Watched, other: Watched) -> Iterator[bool]:
    """For each table, server or file that both calls touched, whether `call` changed it."""
    theirs = set(map(_where, other.seen.touches))
    return (touch.writes for touch in call.seen.touches if _where(touch) in theirs)


def _where(touch: Touch) -> str:
    return touch.path if isinstance(touch, FileTouch) else touch.place


def _kinds_of(call: Watched) -> set[str]:
    """Keys that cover those of a declared call, which has its own names for things."""
    return {
        f"{_literal(as_spelled(key)[0])}:" for key, _ in call.job.keys if key and key[0] != "file"
    }


def _widened(keys: set[str]) -> list[str]:
    """Without the keys that others cover, and with one key in place of many of a kind."""
    keys = {
        key
        for key in keys
        if not any(one != key and _covers(one, key) for one in keys & _above(key))
    }
    for kind in {key.partition(":")[0] for key in keys} - {"db"}:
        same = {key for key in keys if key.startswith(f"{kind}:")}
        if len(same) > _MAX_KEYS:
            covering = set.intersection(*map(_above, same)) - {"file:."}
            keys = keys - same | {max(covering, key=len)}
    return sorted(keys)


def _above(key: str) -> set[str]:
    """The keys that may cover this one."""
    cuts = [one.start() for one in re.finditer("/", key)]
    return {key.partition(":")[0] + ":", "file:.", *(key[:cut] for cut in cuts)}


def _covers(wide: str, key: str) -> bool:
    if wide == "file:.":
        return (
            key.startswith("file:") and not key.startswith(("file:/", "file:{")) and key != "file:"
        )
    return wide == key or wide in _above(key)
