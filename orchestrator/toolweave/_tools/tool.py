"""A function, and what the host declares about it."""

import inspect
import os
import re
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping
from concurrent.futures import Executor
from contextlib import suppress
from copy import copy
from dataclasses import dataclass
from functools import cached_property, partial, update_wrapper
from types import MethodType
from typing import (
    TYPE_CHECKING,
    Any,
    Concatenate,
    Generic,
    ParamSpec,
    Protocol,
    Self,
    TypedDict,
    TypeVar,
    Unpack,
    overload,
)
from weakref import WeakKeyDictionary

from pydantic import TypeAdapter

from .._base.context import Hook, hook
from .._scheduling.claims import READ, USE, WRITE, Declaration, Keys
from .._scheduling.limit import Capacity, LeakyLimit, Limit, need_of, require_positive
from .annotations import Mark, Marks, marks_of, secret_keys
from .hints import hint_of, read_docstring
from .signature import HintedSignature, SchemaSignature, Signature, returns_of

if TYPE_CHECKING:
    from aiolimiter import AsyncLimiter

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")


class Confinement(Protocol):
    """Runs a tool somewhere other than in this process."""

    def wrap(self, fn: Callable[..., Any]) -> Callable[..., Awaitable[Any]]: ...


@dataclass(frozen=True, slots=True)
class Cache:
    """Identical calls in flight share one execution, and its value is kept for `seconds`.

    Args:
        shared: The value is the same for every caller, so they may share it.
    """

    seconds: float = 0.0
    shared: bool = False


class ToolOptions(TypedDict, total=False):
    """What can be declared about a tool.

    Attributes:
        schema: A JSON Schema of the arguments, in place of type hints.
        returns: A JSON Schema of the value, in place of the return hint.
        reads, writes, uses: Keys: a template, several, or a function of the arguments.
        read_only: Changes nothing. Implied by `reads=` without `writes=`.
        root: The folder that `file:` keys are relative to.
        confirm: Whether a call needs approval, or a predicate. True for writes by default.
        idempotent: Running a call twice does no more than running it once.
        timeout: Seconds for each attempt.
        retries: Further attempts after a transient failure, if read-only or idempotent.
        hedge: Seconds after which a slow read is started a second time.
        cache: Seconds to keep a read's value, or a `Cache`.
        thread: A one-thread executor that every call of this sync tool runs in.
        scopes: What the caller must have been granted.
        untrusted: The value is outside data, such as a web page.
        sensitive: The value is kept out of records, and the tool out of untrusted conversations.
        marks: `Verbatim`, `Sensitive` or a `Quote` by parameter, in place of annotations.
    """

    name: str
    description: str
    schema: Mapping[str, Any] | None
    returns: Mapping[str, Any] | None
    reads: Keys | None
    writes: Keys | None
    uses: Keys | None
    read_only: bool | None
    root: str | os.PathLike[str] | None
    confirm: bool | Callable[..., bool] | None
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


_PINNED: WeakKeyDictionary[Executor, Limit] = WeakKeyDictionary()


class Tool(Generic[P, R]):
    """A function that a model may call. Calling it directly just calls the function."""

    latency = 0.0
    """A moving average of its calls' seconds, which weighs chains when slots are short."""

    def __init__(self, fn: Callable[P, R], options: ToolOptions) -> None:
        update_wrapper(self, fn, updated=())
        self.fn = fn
        self.options = options
        inner = fn.func if isinstance(fn, partial) else fn
        self.name: str = options.get("name") or getattr(inner, "__name__", type(inner).__name__)
        try:
            if unknown := options.keys() - ToolOptions.__annotations__.keys():
                raise TypeError(f"there is no option '{unknown.pop()}'")
            if not re.fullmatch(r"[^\s<>]+", self.name):
                raise ValueError("it needs a name= without spaces")
            self._describe(options)
            self._declare(options)
            self._place(inner, options)
        except (TypeError, ValueError) as error:
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"tool '{self.name}': {error}") from error

    def _describe(self, options: ToolOptions) -> None:
        summary, descriptions = read_docstring(self.fn)
        self.description = options.get("description", summary)
        first = next(iter(inspect.signature(self.fn).parameters), None)
        self.unbound = first in ("self", "cls") and inspect.isfunction(self.fn)
        fn = MethodType(self.fn, object()) if self.unbound else self.fn
        schema = options.get("schema")
        self.signature: Signature = (
            HintedSignature(fn, descriptions) if schema is None else SchemaSignature(fn, schema)
        )
        self.schema = self.signature.schema
        self.parameters: Collection[str] = self.schema["properties"].keys()
        marks = dict(self.signature.marks)
        for name, mark in options.get("marks", {}).items():
            if name not in self.parameters:
                raise ValueError(f"marks= names '{name}', which is not a parameter")
            marks[name] = marks.get(name, {}) | marks_of(mark)
        self.marks = marks
        self.verbatim = frozenset(n for n in marks if Mark.VERBATIM in marks[n].get(None, ()))
        marked = (key or name for name in marks for key in _sensitive(marks[name]))
        self.secrets = frozenset((*marked, *secret_keys(self.schema)))
        try:
            self._value_hint = hint_of(self.fn, "return")
        except TypeError:  # it may name what is imported for type checkers only
            self._value_hint = Any
        declared = list(secret_keys(options.get("returns") or {}))
        self.returns_secrets = bool(declared or _sensitive(marks_of(self._value_hint)))

    def _declare(self, options: ToolOptions) -> None:
        reads, writes, read_only = (options.get(name) for name in ("reads", "writes", "read_only"))
        if read_only and writes is not None:
            raise ValueError("it cannot be read_only and have writes=")
        if read_only is False and reads is not None and writes is None:
            raise ValueError("it is not read_only, so say what it writes=")
        self.read_only = bool(read_only) or (reads is not None and writes is None)
        self.declared = self.read_only or writes is not None
        keys = {READ: options.get("reads"), WRITE: options.get("writes"), USE: options.get("uses")}
        self.declaration = Declaration(keys, self.read_only, self.parameters, options.get("root"))

        confirm = options.get("confirm")
        if inspect.iscoroutinefunction(confirm):
            raise TypeError("a confirm= predicate cannot be async")
        self.confirm: bool | Hook = not self.read_only if confirm is None else bool(confirm)
        if callable(confirm):
            self.confirm = hook(confirm, self.parameters)[0]
        self.scopes = _words(options.get("scopes", ()))
        self.tags = _words(options.get("tags", ()))
        self.untrusted = options.get("untrusted", False)
        self.sensitive = options.get("sensitive", False)

        self.idempotent = self.read_only or options.get("idempotent", False)
        if options.get("retries", 0) < 0:
            raise ValueError("retries must be 0 or more")
        self.retries = options.get("retries", 2) if self.idempotent else 0
        self.timeout, self.hedge = options.get("timeout"), options.get("hedge")
        require_positive(timeout=self.timeout, hedge=self.hedge)
        cache = options.get("cache")
        if cache is not None and not isinstance(cache, Cache):
            cache = Cache(0.0 if cache is True else cache) if cache is not False else None
        if cache is not None and not cache.seconds >= 0:
            raise ValueError("cache must be 0 seconds or more")
        self.cache = cache
        if (self.cache or self.hedge) and not self.read_only:
            raise ValueError("only a read-only tool can have cache= or hedge=")

    def _place(self, inner: Callable[..., Any], options: ToolOptions) -> None:
        """Where its calls run, and under which limits."""
        body = inner if inspect.isroutine(inner) else type(inner).__call__
        if inspect.isgeneratorfunction(body) or inspect.isasyncgenfunction(body):
            raise TypeError("a generator cannot be a tool; return a list")
        self.is_async = inspect.iscoroutinefunction(body)
        self.run: Callable[..., Any] = self.fn
        self.thread = options.get("thread")
        if sandbox := options.get("sandbox"):
            if self.signature.context or self.thread or self.unbound:
                raise TypeError("a sandboxed tool cannot be a method, take a Context or be pinned")
            self.run, self.is_async = sandbox.wrap(self.fn), True
        given: Any = options.get("limit") or ()
        # A limit given twice would wait for its own slot.
        unique = dict.fromkeys(given if isinstance(given, Iterable) else [given])
        self.limits = [_as_limit(limit) for limit in unique]
        self.asyncio_only = any(isinstance(limit, LeakyLimit) for limit in self.limits)
        if self.thread is not None:
            if self.is_async or not isinstance(self.thread, Executor):
                raise TypeError("thread= takes a ThreadPoolExecutor(1), for a sync tool")
            self.limits.append(_PINNED.setdefault(self.thread, Capacity(concurrency=1)))
        self.needs = [need_of(limit, self.parameters) for limit in self.limits]

    @cached_property
    def returns(self) -> Mapping[str, Any] | None:
        return self.options.get("returns") or returns_of(self.fn)

    @cached_property
    def _value(self) -> TypeAdapter[Any]:
        return TypeAdapter(self._value_hint)

    def restore(self, json: str, plain: Any) -> Any:
        """A stored value as the type that the tool returns, if it can be read back as that."""
        with suppress(Exception):
            if not self.returns_secrets:
                return self._value.validate_json(json)
        return plain

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.fn(*args, **kwargs)

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(
        self: "Tool[Concatenate[Any, Q], R]", instance: object, owner: type | None = None
    ) -> "Tool[Q, R]": ...
    def __get__(self, instance: object, owner: type | None = None) -> "Tool[..., R]":
        if instance is None or not self.unbound:
            return self
        bound = copy(self)
        bound.fn = bound.run = MethodType(self.fn, instance)
        bound.unbound = False
        bound.__dict__["__wrapped__"] = bound.fn
        return bound

    def __repr__(self) -> str:
        return f"<tool {self.name}>"


AnyTool = Tool[..., Any]


@overload
def tool(fn: Callable[P, R], /, **options: Unpack[ToolOptions]) -> Tool[P, R]: ...
@overload
def tool(**options: Unpack[ToolOptions]) -> Callable[[Callable[P, R]], Tool[P, R]]: ...
def tool(fn: Callable[..., Any] | None = None, /, **options: Unpack[ToolOptions]) -> Any:
    """Make a function a tool, as a decorator or a plain call. Given a tool, adds to its options."""
    if fn is None:
        return partial(tool, **options)
    if isinstance(fn, Tool):
        return Tool(fn.fn, fn.options | options)
    if not callable(fn):
        raise TypeError(f"a tool must be callable, not {type(fn).__name__}")
    options = _declared_inside(fn) | options
    if isinstance(fn, partial) and isinstance(fn.func, Tool):
        fn = partial(fn.func.fn, *fn.args, **fn.keywords)
    return Tool(fn, options)


def _sensitive(marks: Marks) -> list[str | None]:
    return [key for key in marks if Mark.SENSITIVE in marks[key]]


def _words(given: str | Collection[str]) -> frozenset[str]:
    return frozenset([given] if isinstance(given, str) else given)


def _as_limit(limit: Any) -> Limit:
    if isinstance(limit, Limit):
        return limit
    from aiolimiter import AsyncLimiter

    if not isinstance(limit, AsyncLimiter):
        raise TypeError(f"limit= takes a Limit or an AsyncLimiter, not {type(limit).__name__}")
    return LeakyLimit(limit)


def _declared_inside(fn: Any) -> ToolOptions:
    """The options of a tool that `fn` wraps. Losing them would lose its scopes and its claims."""
    while fn is not None and not isinstance(fn, Tool):
        fn = fn.func if isinstance(fn, partial) else getattr(fn, "__wrapped__", None)
    return {} if fn is None else {"name": fn.name, **fn.options}
