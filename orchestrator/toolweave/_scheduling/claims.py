"""What a call touches.

A key is a tuple of segments, and covers every key that it starts: `("db", "shop")` covers
`("db", "shop", "orders")`, and `()` covers everything. Leaving segments off is therefore always
safe, which is how a key widens while part of it is unknown.
"""

import os
import re
import sys
from collections.abc import Callable, Collection, Iterable, Mapping
from enum import Enum
from hashlib import sha256
from itertools import islice, product
from string import Formatter
from typing import Any, NamedTuple

from .._base.context import hook, part_of

Key = tuple[str, ...]
READ, WRITE, USE = "reads", "writes", "uses"
Claim = tuple[Key, str]
Keys = str | Iterable[str] | Callable[..., str | Iterable[str] | None]

ANYTHING: Key = ()
ALL_WRITES: Key = ("\0writes",)
"""Every write reads this key. A write that must stand alone among them writes it."""

_MAX_SEGMENTS = 32
_SEPARATOR = re.compile("[:/]")
_UNKNOWN: Any = object()


def describe(key: Key) -> str:
    if key == ANYTHING:
        return "anything"
    return f"{key[0]}:{'/' * (key[0] == 'file' and len(key) > 1)}{'/'.join(key[1:])}"


class _Field(NamedTuple):
    name: str
    parts: tuple[str, ...]
    nests: bool


class Template:
    """A key with fields, such as `db:{caller.tenant}/{table}`."""

    def __init__(self, text: str, parameters: Collection[str]) -> None:
        if not text:
            raise ValueError("a key cannot be empty")
        self.is_file = text.startswith("file:")
        self._parameters = parameters
        self.fields: list[_Field] = []
        self._segments: list[list[str | _Field]] = [[]]
        for literal, name, spec, _ in Formatter().parse(text):
            first, *rest = [literal] if self.is_file else _SEPARATOR.split(literal)
            self._segments[-1] += [first] * bool(first)
            self._segments += [[piece] * bool(piece) for piece in rest]
            if name is not None:
                self.fields.append(self._field(text, name, spec))
                self._segments[-1].append(self.fields[-1])
        self._segments = [segment for segment in self._segments if segment]

    def _field(self, text: str, name: str, spec: str | None) -> _Field:
        root, *parts = name.split(".")
        if root not in self._parameters and root not in ("caller", "deps"):
            raise ValueError(f"key '{text}' names '{root}', which is not a parameter")
        if spec not in ("", "path"):
            raise ValueError(f"key '{text}' has the format ':{spec}'; only ':path' exists")
        return _Field(root, tuple(parts), spec == "path")

    def keys(self, values: Mapping[str, Any], caller: Any, deps: Any, root: str) -> list[Key]:
        """One key, or one per element where a field holds a list. Absent values are unknown."""
        found = []
        lists = False
        for name, parts, _ in self.fields:
            if name in self._parameters:
                value = values.get(name, _UNKNOWN)
            else:
                value = caller if name == "caller" else deps
            for part in parts:
                if value is not _UNKNOWN and value is not None:
                    value = part_of(value, part)
            lists = lists or isinstance(value, list | tuple | set | frozenset)
            found.append(value)
        if not lists:
            return [self._fill(found, root)]
        many = [v if isinstance(v, list | tuple | set | frozenset) else [v] for v in found]
        if sum(len(one) > 1 for one in many) > 1:  # every pairing would be too many keys
            many = [one if len(one) <= 1 else [_UNKNOWN] for one in many]
        return [self._fill(list(one), root) for one in product(*many)]

    def _fill(self, values: list[Any], root: str) -> Key:
        key: list[str] = []
        index = 0
        for segment in self._segments:
            text, nests = "", False
            for piece in segment:
                if isinstance(piece, str):
                    text += piece
                    continue
                value = values[index]
                index += 1
                # None means "no filter" to most tools, so it claims all that the field could name.
                if value is _UNKNOWN or value is None:
                    # An unknown path may hold `..` or a link, so no folder bounds it.
                    return ("file",) if self.is_file else tuple(key)
                text += value if type(value) is str else _segment(value)
                nests = nests or piece.nests
            if nests and not self.is_file:
                key += filter(None, text.split("/"))
            else:
                key.append(text)
        return parse_key(key[0], root) if self.is_file else tuple(key[:_MAX_SEGMENTS])


def _segment(value: Any) -> str:
    if isinstance(value, Enum):
        value = value.value
    if hasattr(value, "get_secret_value"):
        return sha256(str(value.get_secret_value()).encode()).hexdigest()[:16]
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def parse_key(text: str, root: str) -> Key:
    if not text.startswith("file:"):
        return tuple(filter(None, _SEPARATOR.split(text)))[:_MAX_SEGMENTS]
    path = text.removeprefix("file:")
    # Bare `file:` covers every file. No file system has a path like the other two.
    if not path or "\0" in path or len(path) > 4096:
        return ("file",)
    path = os.path.realpath(os.path.join(root, path))
    if sys.platform in ("darwin", "win32"):  # their file systems ignore case by default
        path = path.casefold()
    return ("file", *filter(None, path.split(os.sep)))[:_MAX_SEGMENTS]


class _KeyFunction:
    def __init__(self, fn: Callable[..., Any], parameters: Collection[str]) -> None:
        self._hook, self.names = hook(fn, parameters)

    def keys(self, values: Mapping[str, Any], caller: Any, deps: Any, root: str) -> list[Key]:
        if any(name not in values for name in self.names):
            return [ANYTHING]
        keys = self._hook(values, caller, deps) or ()
        texts = [keys] if isinstance(keys, str) else list(keys)
        found = [parse_key(text, root) for text in texts]
        # The text does not say which of its separators came from a value, and a template keeps a
        # value in one segment. So `doc:a/b` is also claimed as `"doc:{name}"` would fill it.
        for text in texts:
            cuts = [] if text.startswith("file:") else list(islice(_SEPARATOR.finditer(text), 9))
            found += [(*parse_key(text[: c.end()], root), text[c.end() :]) for c in cuts[:-1]]
        return found


class Declaration:
    """A tool's `reads`, `writes` and `uses`, ready to be filled in for each call.

    Attributes:
        names: The parameters that its keys depend on.
        names_files: Whether any key may be a `file:` key.
    """

    def __init__(
        self,
        given: Mapping[str, Keys | None],
        read_only: bool,
        parameters: Collection[str],
        root: str | os.PathLike[str] | None,
    ) -> None:
        self._root = os.path.abspath(root) if root is not None else ""
        self._sources: list[tuple[Template | _KeyFunction, str]] = []
        self.names: set[str] = set()
        for mode, keys in given.items():
            if callable(keys):
                function = _KeyFunction(keys, parameters)
                self._sources.append((function, mode))
                self.names.update(function.names)
                continue
            for text in [keys] if isinstance(keys, str) else keys or ():
                template = Template(text, parameters)
                self._sources.append((template, mode))
                self.names.update(f.name for f in template.fields if f.name in parameters)
        self.names_files = any(getattr(source, "is_file", True) for source, _ in self._sources)
        undeclared = given[READ] is None and given[WRITE] is None
        self._fixed = [(ANYTHING, READ if read_only else WRITE)] if undeclared else []

    def claims(self, values: Mapping[str, Any], caller: Any, deps: Any) -> list[Claim]:
        """The claims of a call with these values; they widen where a value is absent."""
        claims = self._fixed.copy()
        for source, mode in self._sources:
            for key in source.keys(values, caller, deps, self._root):
                claims.append((key, mode))
        return claims
