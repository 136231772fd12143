"""The options of `tool()`, and the check that each holds a value of its type.

Options often come from a configuration file or a mapping, where no type checker sees them. A value
of the wrong type must not be read by its truth: `read_only="no"` would let writes run unasked.
"""

import inspect
import os
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping
from concurrent.futures import Executor
from dataclasses import dataclass
from numbers import Real
from typing import TYPE_CHECKING, Any, Protocol, TypedDict, cast, runtime_checkable

from .._base.text import nearest
from .._scheduling.claims import Keys
from .._scheduling.limit import Limit

if TYPE_CHECKING:
    from aiolimiter import AsyncLimiter


@runtime_checkable
class Confinement(Protocol):
    """Runs a tool somewhere other than in this process. `sandbox=` takes one."""

    def wrap(self, fn: Callable[..., Any]) -> Callable[..., Awaitable[Any]]:
        """An async function that takes the arguments of `fn` and runs it elsewhere."""


@dataclass(frozen=True, slots=True)
class Cache:
    """Lets identical calls of a read-only tool share one execution: `tool(cache=Cache(60))`.

    Args:
        seconds: How long a value is kept. With 0, only calls in flight share.
        shared: The value is the same for every caller, so different callers may share it.
    """

    seconds: float = 0.0
    shared: bool = False

    def __post_init__(self) -> None:
        if not _is_number(self.seconds) or not isinstance(self.shared, bool):
            raise TypeError("Cache takes a number of seconds, and shared=True or False")


class ToolOptions(TypedDict, total=False):
    """The keyword options of `tool()`, for typing a mapping of them. `tool` describes each."""

    name: str
    description: str
    schema: Mapping[str, Any] | None
    returns: Mapping[str, Any] | None
    reads: Keys | None
    writes: Keys | None
    uses: Keys | None
    read_only: bool | Callable[..., object] | None
    root: str | os.PathLike[str] | None
    confirm: bool | Callable[..., bool] | None
    confirm_untrusted: bool
    failed: Callable[[Any], object] | None
    precondition: bool
    idempotent: bool
    timeout: float | None
    retries: int
    hedge: float | None
    cache: float | Cache | None
    limit: "Limit | AsyncLimiter | Iterable[Limit | AsyncLimiter] | None"
    thread: Executor | None
    sandbox: Confinement | None
    scopes: str | Collection[str]
    tags: str | Collection[str]
    untrusted: bool
    sensitive: bool
    marks: Mapping[str, Any]


_Test = Callable[[Any], bool]


def _is(*kinds: type) -> _Test:
    return lambda value: isinstance(value, kinds)


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def _is_function(value: Any) -> bool:
    """An async function would give a coroutine, which is always true."""
    return (
        callable(value)
        and not inspect.iscoroutinefunction(value)
        and not inspect.iscoroutinefunction(type(value).__call__)
    )


def _is_limit(value: Any) -> bool:
    if isinstance(value, Limit):
        return True
    from aiolimiter import AsyncLimiter

    return isinstance(value, AsyncLimiter)


def _one_or_several(test: _Test) -> _Test:
    def passes(value: Any) -> bool:
        several = isinstance(value, Collection) and not isinstance(value, str | bytes | Mapping)
        return all(map(test, value)) if several else test(value)

    return passes


_NONE, _BOOL, _WORDS = _is(type(None)), _is(bool), _one_or_several(_is(str))
_FLAG = "True or False", _BOOL
_TEXT = "a string", _is(str), _NONE
_SCHEMA = "a JSON Schema as a mapping", _is(Mapping), _NONE
_KEYS = "a key, a list of keys or a function that is not async", _WORDS, _is_function, _NONE
_RULE = "True, False or a function that is not async", _BOOL, _is_function, _NONE
_SECONDS = "a number of seconds", _is_number, _NONE

# By option: what it takes, in words, and then tests of which a value must pass one.
_TAKES: dict[str, tuple[str, *tuple[_Test, ...]]] = {
    "name": _TEXT,
    "description": _TEXT,
    "schema": _SCHEMA,
    "returns": _SCHEMA,
    "reads": _KEYS,
    "writes": _KEYS,
    "uses": _KEYS,
    "read_only": _RULE,
    "root": ("a path", _is(str, os.PathLike), _NONE),
    "confirm": _RULE,
    "confirm_untrusted": _FLAG,
    "failed": ("a function that is not async", _is_function, _NONE),
    "precondition": _FLAG,
    "idempotent": _FLAG,
    "timeout": _SECONDS,
    "retries": ("a whole number", lambda value: isinstance(value, int) and _is_number(value)),
    "hedge": _SECONDS,
    "cache": ("a number of seconds or a Cache", _is(Real, Cache), _NONE),
    "limit": ("a Limit or an AsyncLimiter, or a list of them", _NONE, _one_or_several(_is_limit)),
    "thread": ("a ThreadPoolExecutor(1)", _is(Executor), _NONE),
    "sandbox": (
        "a Sandbox() or Workers()",
        _NONE,
        lambda value: isinstance(value, Confinement) and not isinstance(value, type),
    ),
    "scopes": ("a string or a list of strings", _WORDS),
    "tags": ("a string or a list of strings", _WORDS),
    "untrusted": _FLAG,
    "sensitive": _FLAG,
    "marks": ("a mapping by parameter name", _is(Mapping)),
}


def checked(options: Mapping[str, Any]) -> ToolOptions:
    """A copy of `options`. Raises `TypeError` for an unknown one or a value of the wrong type."""
    copy = {}
    for name, value in options.items():
        if name not in _TAKES:
            advice = "".join(f"; did you mean {close}?" for close in nearest(name, _TAKES)[:1])
            raise TypeError(f"there is no option '{name}'{advice}")
        if isinstance(value, Iterable) and not isinstance(value, Collection):
            value = list(value)  # an iterator would be empty when read a second time
        takes, *tests = _TAKES[name]
        if not any(test(value) for test in tests):
            raise TypeError(f"{name}= takes {takes}, not {_kind_of(value)}")
        copy[name] = value
    return cast(ToolOptions, copy)


def _kind_of(value: Any) -> str:
    if inspect.iscoroutinefunction(value):
        return "an async function"
    if isinstance(value, list | tuple | set | frozenset) and value:
        inner = sorted({type(one).__name__ for one in value})
        return f"a {type(value).__name__} of {' and '.join(inner)}"
    return type(value).__name__
