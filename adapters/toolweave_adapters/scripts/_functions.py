"""Tools as the functions that a script calls: their Python names, and their arguments."""

import binascii
import builtins
import json
import keyword
import math
import re
import unicodedata
import zlib
from collections import Counter, deque
from collections.abc import Collection, Iterable, Mapping, Sequence
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from functools import cached_property, lru_cache
from pathlib import PurePath
from typing import Any

from pydantic_monty import MontyClassProxy

from toolweave.lowlevel import AnyTool, jsonable

FINAL_ANSWER = "final_answer"
PREDEFINED = frozenset({"asyncio", "ToolError"})
# Monty would call its own `open` or `sum` without asking the host. The list leaves out what `site`
# adds, such as `help`, so that it is the same in every process.
BUILTINS = frozenset(vars(builtins)) - {"help", "exit", "quit", "copyright", "credits", "license"}
BY_NAME = frozenset({"eval", "exec", "globals", "locals", "vars", "dir"})
"""These reach variables and tools whose names are not in a script's text."""

_SCALARS = frozenset({int, float, bool, type(None)})
_DEEPEST = 190
# Monty hands these over as nothing but their descriptions, which a tool would take for text.
_DESCRIBED = re.compile(
    r"(<(map|filter|itertools\.\w+|\w+iterator) object>|dict_(keys|values|items)\(\[.*\]\))\Z"
)
_COMMON_TYPES: list[type] = [str, bytes, int, float, list, tuple, dict, set]
_COMMON_TYPES += [date, datetime, timedelta, Decimal, re.Match, Counter, deque]


class Function:
    """A tool as a script sees it."""

    def __init__(self, name: str, tool: AnyTool) -> None:
        self.name = name
        self.tool = tool
        self.always_reads = tool.read_only is True
        self.gives_secrets = bool(tool.sensitive or tool.returns_secrets)

    @cached_property
    def parameters(self) -> dict[str, str]:
        """The tool's name for each parameter, by its Python name. Required ones come first."""
        required = self.tool.schema.get("required", ())
        ordered = sorted(self.tool.parameters, key=lambda name: name not in required)
        return _python_names(ordered, ())

    @cached_property
    def positions(self) -> list[str]:
        return list(self.parameters.values())

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """The arguments by name. The batch validates them, as it does for any call."""
        if len(args) > len(self.positions):
            raise TypeError(
                f"{self.name}() takes {len(self.positions)} positional arguments "
                f"but {len(args)} were given"
            )
        arguments = dict(zip(self.positions, args, strict=False))
        for written, value in kwargs.items():
            if (name := self.parameters.get(written, written)) in arguments:
                raise TypeError(f"{self.name}() got multiple values for argument '{written}'")
            arguments[name] = value
        return arguments


def functions_of(tools: Iterable[AnyTool], final_answer: bool) -> dict[str, Function]:
    """The tools by their Python names."""
    by_name = {tool.name: tool for tool in tools}
    taken = BUILTINS | PREDEFINED | ({FINAL_ANSWER} if final_answer else set())
    names = _python_names(by_name, taken)
    return {python: Function(python, by_name[name]) for python, name in names.items()}


def may_write(code: str, tools: Iterable[AnyTool]) -> bool:
    """Whether the first script of a session could call any of these tools that do not only read."""
    writes = {name for name, one in functions_of(tools, False).items() if not one.always_reads}
    return may_name(code, writes)


def may_name(code: str, functions: set[str]) -> bool:
    """Whether the script could reach any of these functions."""
    # Python normalises names, and they may hold accents that `\w` does not match.
    words = re.findall(r"(?:\w|[^\0-\x7f])+", unicodedata.normalize("NFKC", code))
    return bool(functions) and not (functions | BY_NAME).isdisjoint(words)


@lru_cache(1000)
def types_with(attribute: str) -> tuple[str, ...]:
    """The names of the common types whose values have this attribute in CPython."""
    return tuple(kind.__name__ for kind in _COMMON_TYPES if attribute in dir(kind))


def _python_names(names: Collection[str], taken: Collection[str]) -> dict[str, str]:
    """Each name by a distinct identifier, which is the name itself wherever that can be."""
    spelt = {name: _identifier(name, taken) for name in names}
    uses = Counter(spelt.values())
    return {
        python
        if python == name or uses[python] == 1
        else f"{python}_{zlib.crc32(name.encode()):08x}": name
        for name, python in spelt.items()
    }


def _identifier(name: str, taken: Collection[str]) -> str:
    if not name.isidentifier():
        name = re.sub(r"[^A-Za-z0-9_]|^(?=\d)|^$", "_", name)
    return f"{name}_" if keyword.iskeyword(name) or name in taken else name


class JsonForm:
    """Turns values from a script into what JSON can hold, within a budget of characters.

    The budget is needed here, before anything is serialised: a list that holds another twice, sixty
    levels deep, is small in memory and endless as text.

    Args:
        lenient: Describe what has no JSON form, instead of raising `TypeError`.
    """

    __slots__ = ("_left", "_lenient")

    def __init__(self, size: int, lenient: bool = False) -> None:
        self._left = size
        self._lenient = lenient

    def of(self, value: Any, depth: int = 0) -> Any:
        """Raises `OverflowError` past the budget."""
        kind = type(value)
        self._left -= len(value) + 2 if kind is str else 2
        if kind is int and value.bit_length() > 64:
            self._left -= value.bit_length() // 3 if value.bit_length() < 14_000 else self._left + 1
        if self._left < 0 or depth > _DEEPEST:
            raise OverflowError("too large or too deeply nested")
        if self._lenient and kind is float and not math.isfinite(value):
            return str(value)
        if kind is str and not self._lenient and _DESCRIBED.match(value):
            raise TypeError(f"a tool takes JSON values. Put list() around {value:.40}")
        if kind is str or kind in _SCALARS:
            return value
        depth += 1
        if isinstance(value, MontyClassProxy):
            value = value.attributes
        if isinstance(value, dict):
            return {self._key(key, depth): self.of(inner, depth) for key, inner in value.items()}
        if isinstance(value, list | tuple | set | frozenset):
            items = [self.of(inner, depth) for inner in value]
            # A set's order here differs from one process to the next, and a replay must not.
            return sorted(items, key=repr) if isinstance(value, set | frozenset) else items
        if isinstance(value, date | time | timedelta | Decimal | PurePath):
            return jsonable(value)
        if self._lenient and isinstance(value, binascii.Incomplete):  # see `_inside/helpers.py`
            return self.of(f"ToolError({str(value)!r})", depth)
        if self._lenient:
            return self.of(repr(value), depth)
        raise TypeError(f"a tool takes JSON values, not {kind.__name__}")

    def _key(self, key: Any, depth: int) -> str:
        key = self.of(key, depth)
        return key if type(key) is str else json.dumps(key) if type(key) in _SCALARS else str(key)
