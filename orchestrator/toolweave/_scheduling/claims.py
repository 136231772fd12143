"""Turns a tool's `reads`, `writes` and `uses` into the claims of one call.

A claim is a key, and a mode that says what the call does with it.
"""

import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from itertools import islice, product
from string import Formatter
from typing import Any, NamedTuple

from .._base.hooks import hook, part_of
from .keys import (
    ALL_FILES,
    ANYTHING,
    MAX_SEGMENTS,
    SEPARATOR,
    Key,
    as_spelled,
    file_keys,
    fold,
    fold_key,
    key_text,
    parse_key,
)

READ, WRITE, USE = "reads", "writes", "uses"
Claim = tuple[Key, str]
Keys = str | Iterable[str] | Callable[..., str | Iterable[str] | None]

_LISTS = (list, tuple, set, frozenset)


def file_claims(claims: Iterable[Claim]) -> list[Claim]:
    """Those on files, which unlike other keys are the same for every orchestrator."""
    return [claim for claim in claims if claim[0][:1] == ALL_FILES]


class _Field(NamedTuple):
    """`{name.part.part}`, or `{name:path}` if its value `nests` at slashes."""

    name: str
    parts: tuple[str, ...]
    nests: bool


class Template:
    """A key with fields, such as `db:{caller.tenant}/{table}`.

    Args:
        text: The template.
        parameters: The names of the tool's parameters.

    Attributes:
        names: The parameters that its fields use.
        words: The folded segments that hold no field.
        is_file: Whether it names a file.
    """

    def __init__(self, text: str, parameters: Collection[str]) -> None:
        if not text:
            raise ValueError("a key cannot be empty")
        self.is_file = text.startswith("file:")
        self._fields: list[_Field] = []
        segments: list[list[str | _Field]] = [[]]
        for literal, name, spec, _ in Formatter().parse(text):
            first, *rest = [literal] if self.is_file else SEPARATOR.split(literal)
            segments[-1] += [first] * bool(first)
            segments += [[piece] * bool(piece) for piece in rest]
            if name is not None:
                self._fields.append(_parse_field(text, name, spec, parameters))
                segments[-1].append(self._fields[-1])
        segments = [segment for segment in segments if segment][:MAX_SEGMENTS]
        # A segment with no field is a word, and is folded once, here.
        self._segments = [
            fold(one[0]) if len(one) == 1 and isinstance(one[0], str) and not self.is_file else one
            for one in segments
        ]
        self.names = {field.name for field in self._fields if field.name in parameters}
        self.words = {segment for segment in self._segments if isinstance(segment, str)}
        self._mixes = any(len(segment) > 1 for segment in segments)

        # Most templates have only whole words and whole arguments, as in `order:{id}`. For those,
        # `keys` has a path that takes a third of the time. Each pair is a word or a name.
        self._simple: list[tuple[str, str]] | None = None
        whole = all(f.name in self.names and not f.parts and not f.nests for f in self._fields)
        if whole and not self._mixes and not self.is_file:
            names = (field.name for field in self._fields)
            self._simple = [
                (one, "") if isinstance(one, str) else ("", next(names)) for one in self._segments
            ]

    def keys(self, values: Mapping[str, Any], caller: Any, deps: Any, root: str) -> list[Key]:
        """The folded keys of a call. They widen where one of `values` is absent."""
        if self._simple is not None:
            segments = []
            for word, name in self._simple:
                if not name:
                    segments.append(word)
                elif type(value := values.get(name)) is str:
                    segments.append(fold(value))
                elif type(value) is int:
                    segments.append(str(value))
                else:
                    break
            else:
                return [tuple(segments)]
        keys = []
        for texts in self._fillings(values, caller, deps):
            if self.is_file:
                key = self._fill(texts, str)
                keys += file_keys(key[0].removeprefix("file:"), root) if key else [ALL_FILES]
                continue
            keys.append(self._fill(texts, fold))
            if self._mixes:  # folding the whole of `t-07` does not find the number in it
                folded = tuple([text and fold(text) for text in texts])
                if folded != texts and (other := self._fill(folded, fold)) != keys[-1]:
                    keys.append(other)
        return keys

    def spelled(self, values: Mapping[str, Any], caller: Any, deps: Any) -> tuple[Key, ...]:
        """The keys of a call, not folded."""
        keys = [as_spelled(self._fill(one, str)) for one in self._fillings(values, caller, deps)]
        if self.is_file:
            return tuple(parse_key(key[0], "") if key else ALL_FILES for key in keys)
        return tuple(keys)

    def _fillings(
        self, values: Mapping[str, Any], caller: Any, deps: Any
    ) -> Iterable[Sequence[str | None]]:
        """The text of each field, once per element if one holds a list. None means any value."""
        choices: list[Sequence[str | None]] = []
        lists = 0
        for name, parts, _ in self._fields:
            value = values.get(name) if name in self.names else caller if name == "caller" else deps
            for part in parts:
                if value is not None:
                    value = part_of(value, part)
            if type(value) is str or value is None:
                choices.append((value,))
            elif isinstance(value, _LISTS):
                # To most tools an empty list means "no filter", just as None does.
                choices.append([None if one is None else key_text(one) for one in value or [None]])
                lists += len(value) > 1
            else:
                choices.append((key_text(value),))
        if lists > 1:  # every pairing would be too many keys
            choices = [texts if len(texts) == 1 else (None,) for texts in choices]
        return product(*choices)

    def _fill(self, texts: Sequence[str | None], finish: Callable[[str], str]) -> Key:
        """The segments before the first unknown field. A file's template is all one segment."""
        key: list[str] = []
        remaining = iter(texts)
        for segment in self._segments:
            if isinstance(segment, str):
                key.append(segment)
                continue
            filled, nests = "", False
            for piece in segment:
                if isinstance(piece, str):
                    filled += piece
                elif (text := next(remaining)) is None:
                    return tuple(key[:MAX_SEGMENTS])
                else:
                    filled += text
                    nests = nests or piece.nests
            if nests and not self.is_file:
                key += map(finish, filter(None, filled.split("/")))
            else:
                key.append(finish(filled))
        return tuple(key[:MAX_SEGMENTS])


def _parse_field(text: str, name: str, spec: str | None, parameters: Collection[str]) -> _Field:
    root, *parts = name.split(".")
    if root not in parameters and root not in ("caller", "deps"):
        raise ValueError(f"key '{text}' names '{root}', which is not a parameter")
    if spec not in ("", "path"):
        raise ValueError(f"key '{text}' has the format ':{spec}'; only ':path' exists")
    return _Field(root, tuple(parts), spec == "path")


class _KeyFunction:
    """A user's function that returns keys, behind the interface of a `Template`."""

    is_file = True  # it may be
    words: Collection[str] = ()

    def __init__(self, fn: Callable[..., Any], parameters: Collection[str]) -> None:
        self._hook, self.names = hook(fn, parameters)

    def keys(self, values: Mapping[str, Any], caller: Any, deps: Any, root: str) -> list[Key]:
        if any(name not in values for name in self.names):
            return [ANYTHING]
        texts = self._hook(values, caller, deps) or ()
        keys = []
        for text in [texts] if isinstance(texts, str) else texts:
            if text.startswith("file:"):
                keys += file_keys(text.removeprefix("file:"), root)
                continue
            keys.append(fold_key(parse_key(text, root)))
            # The text does not say which of its separators came from a value, and a template keeps
            # a value in one segment. So `doc:a/b` is also claimed as `"doc:{name}"` would fill it.
            for cut in list(islice(SEPARATOR.finditer(text), 9))[:-1]:
                keys.append(fold_key((*parse_key(text[: cut.end()], root), text[cut.end() :])))
        return keys


class Declaration:
    """A tool's `reads`, `writes` and `uses`, ready to be filled in for each call.

    Args:
        given: What the tool gave for each of the three modes.
        read_only: With no `reads` or `writes`, whether it may read anything or write anything.
        parameters: The names of the tool's parameters.
        root: Where relative `file:` paths start. None means the working directory.

    Attributes:
        names: The parameters that its keys depend on.
        names_files: Whether any key may be a `file:` key.
        words: The folded segments that its templates spell out, which hold no argument.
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
        for mode, keys in given.items():
            if callable(keys):
                self._sources.append((_KeyFunction(keys, parameters), mode))
            else:
                texts = [keys] if isinstance(keys, str) else keys or ()
                self._sources += [(Template(text, parameters), mode) for text in texts]
        self.names = {name for source, _ in self._sources for name in source.names}
        self.words = frozenset(word for source, _ in self._sources for word in source.words)
        self.names_files = any(source.is_file for source, _ in self._sources)
        undeclared = given[READ] is None and given[WRITE] is None
        self._fixed = [(ANYTHING, READ if read_only else WRITE)] if undeclared else []

    def claims(self, values: Mapping[str, Any], caller: Any, deps: Any) -> list[Claim]:
        """The claims of a call with these values. Their keys are folded, and widen where a value
        is absent."""
        claims = self._fixed.copy()
        for source, mode in self._sources:
            for key in source.keys(values, caller, deps, self._root):
                claims.append((key, mode))
        return claims
