"""`tool()` and `Tool`: a function, and what the application declares about it.

Everything is worked out and checked at registration, so that a call only reads attributes.
"""

import inspect
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from concurrent.futures import Executor
from contextlib import suppress
from copy import copy
from functools import cached_property, partial, update_wrapper
from types import MethodType
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar, Unpack, overload
from weakref import WeakKeyDictionary

from pydantic import TypeAdapter

from .._base.hooks import Hook, hook
from .._scheduling.claims import READ, USE, WRITE, Declaration
from .._scheduling.limit import Capacity, LeakyLimit, Limit, need_of, require_positive
from .annotations import Mark, Marks, marks_of, secret_keys
from .docstrings import read_docstring
from .finishing import finishing
from .hinted_schema import returns_of
from .hinted_signature import HintedSignature
from .hints import hint_of, loose_hint_of, takes_self
from .injection import Injector
from .options import Cache, ToolOptions, checked
from .schema import normalize_schema
from .schema_signature import SchemaSignature
from .signature import Signature

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")

# Tools that share a one-thread executor share one slot, so that their calls wait at the gate.
_PINNED: WeakKeyDictionary[Executor, Limit] = WeakKeyDictionary()


class Tool(Generic[P, R]):
    """A function that a model may call, as `tool()` makes it. Calling it calls the function.

    Most options of `tool()` are attributes of the same name. These are the others.

    Attributes:
        fn: The function.
        options: The options as they were given.
        schema: The JSON Schema of the arguments, in draft 2020-12.
        parameters: The names that keys, limits and policies know the arguments by.
        signature: Validates arguments.
        run: Makes one attempt with validated arguments, and with a `Context` under the keyword
            `signature.context` if that is set. It makes and tears down dependencies. If
            `is_async`, its value is yet to pass `finish_async`. Otherwise it is for a thread, and
            gives a finished value or an awaitable of one.
        declaration: Works out a call's claims.
        declared: Whether it says what it reads or writes.
        read_only: Whether every call is a read.
        read_only_if: Says whether one call is a read, given its arguments, caller and deps.
        confirm_reads: `confirm`, for a call that `read_only_if` makes a read.
        retries: Further attempts after a transient failure; 0 unless it is idempotent.
        max_retries: The same, for a call that `read_only_if` makes a read.
        needs: For each of its `limits`, works out what a call takes of it.
        verbatim: The parameters that are not scanned for references.
        secrets: The keys, at any depth of the arguments, whose values are secret.
        returns_secrets: Its value may hold a secret, by its type.
        unbound: It is a method that has not been taken from an instance.
    """

    latency = 0.0
    """A moving average of its calls' seconds, which weighs chains when slots are short."""

    def __init__(self, fn: Callable[P, R], options: ToolOptions) -> None:
        update_wrapper(self, fn, updated=())
        self.fn = fn
        inner = fn.func if isinstance(fn, partial) else fn
        self.name: str = options.get("name") or getattr(inner, "__name__", type(inner).__name__)
        try:
            self.options = options = checked(options)
            if not re.fullmatch(r"[^\s<>]+", self.name):
                raise ValueError("it needs a name= without spaces")
            self._describe(options)
            self._mark(options)
            self._declare(options)
            self._permit(options)
            self._repeat(options)
            self._place(inner, options)
            self._limit(options)
        except (TypeError, ValueError) as error:
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"tool '{self.name}': {error}") from error

    def _describe(self, options: ToolOptions) -> None:
        """What the model is shown, and what it may pass."""
        summary, descriptions = read_docstring(self.fn)
        given = options.get("description")
        self.description = summary if given is None else given
        self.unbound = takes_self(self.fn)
        fn = MethodType(self.fn, object()) if self.unbound else self.fn
        schema = options.get("schema")
        self.signature: Signature = (
            HintedSignature(fn, descriptions) if schema is None else SchemaSignature(fn, schema)
        )
        self.schema = self.signature.schema
        self.parameters: Collection[str] = self.signature.parameters

    def _mark(self, options: ToolOptions) -> None:
        """Which arguments and values are secret, and which take no references."""
        marks = dict(self.signature.marks)
        for name, mark in options.get("marks", {}).items():
            if name not in self.parameters:
                raise ValueError(f"marks= names '{name}', which is not a parameter")
            if not (found := marks_of(mark)):
                raise TypeError(f"marks= takes Verbatim, Sensitive or a Quote for '{name}'")
            marks[name] = marks.get(name, {}) | found
        for name, aliases in self.signature.aliases.items():
            marks |= dict.fromkeys(aliases, marks[name])
        self.marks = marks
        self.verbatim = frozenset(n for n in marks if Mark.VERBATIM in marks[n].get(None, ()))
        marked = (key or name for name in marks for key in _sensitive(marks[name]))
        secrets = {*marked, *secret_keys(self.schema)}
        for name, aliases in self.signature.aliases.items():
            secrets.update([name, *aliases] if secrets.intersection(aliases) else ())
        self.secrets = frozenset(secrets)
        # Normalising `returns` is slow for a large API, and few values have secrets.
        written = repr(options.get("returns"))
        may_have = "writeOnly" in written or "password" in written
        self.returns_secrets = bool(
            _sensitive(marks_of(loose_hint_of(self.fn, "return")))
            or (may_have and list(secret_keys(self.returns or {})))
        )

    def _declare(self, options: ToolOptions) -> None:
        """What its calls touch."""
        reads, writes, read_only = (options.get(name) for name in ("reads", "writes", "read_only"))
        self.read_only_if: Hook | None = None
        if callable(read_only):
            self.read_only_if, read_only = _predicate(read_only, self.parameters), False
        if read_only and writes is not None:
            raise ValueError("it cannot be read_only and have writes=")
        if read_only is False and reads is not None and writes is None:
            raise ValueError("it is not always read_only, so say what it writes=")
        self.read_only = bool(read_only) or (reads is not None and writes is None)
        self.declared = self.read_only or writes is not None or self.read_only_if is not None
        keys = {READ: options.get("reads"), WRITE: options.get("writes"), USE: options.get("uses")}
        self.declaration = Declaration(keys, self.read_only, self.parameters, options.get("root"))
        self.precondition = options.get("precondition", False)

    def _permit(self, options: ToolOptions) -> None:
        """Who may call it, and when a person is asked."""
        confirm = options.get("confirm")
        self.confirm_reads: bool | Hook = (
            _predicate(confirm, self.parameters) if callable(confirm) else bool(confirm)
        )
        self.confirm = not self.read_only if confirm is None else self.confirm_reads
        self.confirm_untrusted = options.get("confirm_untrusted", True)
        self.scopes = _words(options.get("scopes", ()))
        self.tags = _words(options.get("tags", ()))
        self.untrusted = options.get("untrusted", False)
        self.sensitive = options.get("sensitive", False)

    def _repeat(self, options: ToolOptions) -> None:
        """When a call has failed, and when it may run again or not at all."""
        self.failed = options.get("failed")
        self.idempotent = self.read_only or options.get("idempotent", False)
        self.max_retries = options.get("retries", 2)
        if self.max_retries < 0:
            raise ValueError("retries must be 0 or more")
        self.retries = self.max_retries if self.idempotent else 0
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
        """Where its calls run: on the event loop, in a thread or in another process."""
        body = inner if inspect.isroutine(inner) else type(inner).__call__
        if inspect.isgeneratorfunction(body) or inspect.isasyncgenfunction(body):
            raise TypeError("a generator cannot be a tool; return a list")
        self.is_async = inspect.iscoroutinefunction(body)
        if self.is_async:
            self._look_async(body)
        self.thread = options.get("thread")
        if self.thread and self.is_async:
            raise TypeError("thread= is for a sync tool")
        signature = self.signature
        self._around: Callable[[Any], Any] = partial(finishing, is_async=self.is_async)
        if sandbox := options.get("sandbox"):
            if signature.context or signature.dependencies or self.thread or self.unbound:
                raise TypeError(
                    "a sandboxed tool cannot be a method, take a Context or Depends, or be pinned"
                )
            self._around, self.is_async = sandbox.wrap, True
        elif signature.dependencies:
            injector = Injector(
                signature.dependencies, signature.context, self.is_async, self.thread
            )
            self._around, self.is_async = injector.around, injector.is_async
            signature.context = injector.context
        self.run: Callable[..., Any] = self._around(self.fn)

    def _look_async(self, body: Callable[..., Any]) -> None:
        """Make `inspect.iscoroutinefunction` true of this tool, which it judges by these names.

        A framework that is handed the tool would otherwise call it, and never await the result.
        """
        vars(self).setdefault("__name__", self.name)
        for name in ("__code__", "__defaults__", "__kwdefaults__"):
            setattr(self, name, getattr(body, name, None))

    def _limit(self, options: ToolOptions) -> None:
        """How many of its calls may run, and how often."""
        given: Any = options.get("limit") or ()
        # A limit given twice would wait for its own slot.
        unique = dict.fromkeys(given if isinstance(given, Iterable) else [given])
        self.limits = [one if isinstance(one, Limit) else LeakyLimit(one) for one in unique]
        self.asyncio_only = any(isinstance(limit, LeakyLimit) for limit in self.limits)
        if self.thread is not None:
            self.limits.append(_PINNED.setdefault(self.thread, Capacity(concurrency=1)))
        self.needs = [need_of(limit, self.parameters) for limit in self.limits]

    @cached_property
    def returns(self) -> Mapping[str, Any] | None:
        """The JSON Schema of the value, in draft 2020-12, if it is known."""
        if given := self.options.get("returns"):
            with suppress(ValueError):
                return normalize_schema(given, drop_invalid=True) or None
            return None
        return returns_of(self.fn)

    @cached_property
    def _value(self) -> TypeAdapter[Any]:
        return TypeAdapter(hint_of(self.fn, "return"))

    def restore(self, json: str, plain: Any) -> Any:
        """The stored text `json` as the type that the tool returns, or failing that `plain`."""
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
        bound.fn = MethodType(self.fn, instance)
        bound.run = self._around(bound.fn)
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
    """Make a function a tool that a model may call, as a decorator or a plain call.

    The schema comes from the type hints, and the descriptions from the docstring.

    Example:
        ```python
        @tool(writes="file:{path}", timeout=30)
        async def save(path: str, text: str) -> None:
            '''Write a text file.'''
        ```

    A tool that declares neither `reads`, `writes` nor `read_only` counts as a write of anything:
    its calls keep their order with all others, and need approval.

    Several `options` take a function of the call. Such a function names the arguments that it
    wants, and `caller` or `deps`; or its one parameter is `args`, and takes them as a mapping.

    Args:
        fn: A function, method or partial, sync or async. Given a tool, the result is a copy with
            these options added.

    Keyword Args:
        name: The name that the model calls it by, in place of the function's.
        description: In place of the docstring.
        schema: A JSON Schema of the arguments, in place of type hints.
        returns: A JSON Schema of the value, in place of the return hint.
        reads: What a call reads: a key such as `"order:{order_id}"`, a list of keys, or a
            function of the call that gives them.
        writes: What a call changes, in the same forms.
        uses: What a call needs to itself without changing it, such as a browser tab.
        read_only: True if it changes nothing, as `reads` without `writes` implies. Or a function
            of the call, true for the calls that change nothing.
        root: The folder that `file:` keys are relative to; by default the working directory.
        confirm: Whether a call needs approval, or a function of the call that says so. By default
            writes do and reads do not.
        confirm_untrusted: False lets a `confirm=False` write run unasked even when the
            conversation holds untrusted content.
        failed: A function of the value. A true result or a message makes the call a `tool_error`,
            and the model still sees the value.
        precondition: Later writes of the batch wait for this call, and are skipped if it fails.
        idempotent: Running a call twice does no more than running it once, so it may be retried.
        timeout: Seconds for each attempt.
        retries: Further attempts at a read or an idempotent write after a transient failure; 2
            by default.
        hedge: Seconds after which a slow read is started a second time.
        cache: Seconds to keep a read's value, or a `Cache`.
        limit: A `Limit` or an `aiolimiter.AsyncLimiter`, or a list of them.
        thread: A one-thread executor that every call of this sync tool runs in.
        sandbox: A `Sandbox` or `Workers`, to run it in another process.
        scopes: What the caller must have been granted.
        tags: Labels by which `only=` and policies can choose it.
        untrusted: The value is outside data, such as a web page.
        sensitive: The value is kept out of records, and the tool out of untrusted conversations.
        marks: `Verbatim`, `Sensitive` or a `Quote` by parameter name, in place of annotations.

    Raises:
        TypeError: An option is unknown or of the wrong type, or a parameter cannot come from JSON.
        ValueError: Options contradict each other, or a key names no parameter.
    """
    if fn is None:
        return partial(tool, **options)
    if isinstance(fn, Tool):
        return Tool(fn.fn, fn.options | options)
    if not callable(fn):
        raise TypeError(f"a tool must be callable, not {type(fn).__name__}")
    if inner := tool_inside(fn):  # losing its options would lose its scopes and its claims
        options = ToolOptions(name=inner.name) | inner.options | options
    if isinstance(fn, partial) and isinstance(fn.func, Tool):
        fn = partial(fn.func.fn, *fn.args, **fn.keywords)
    return Tool(fn, options)


def _sensitive(marks: Marks) -> list[str | None]:
    return [key for key in marks if Mark.SENSITIVE in marks[key]]


def _words(given: str | Collection[str]) -> frozenset[str]:
    return frozenset([given] if isinstance(given, str) else given)


def _predicate(fn: Callable[..., object], parameters: Collection[str]) -> Hook:
    """A user's yes-or-no function of a call's arguments."""
    call = hook(fn, parameters)[0]

    def decide(arguments: Mapping[str, Any], caller: Any, deps: Any) -> bool:
        answer = call(arguments, caller, deps)
        if inspect.iscoroutine(answer):  # from a lambda around an async function, and always true
            answer.close()
            raise TypeError("the function returned a coroutine; it cannot be async")
        return bool(answer)

    return decide


def tool_inside(fn: Any) -> AnyTool | None:
    """The tool that `fn` is, or that it wraps by decorators and partials."""
    while fn is not None and not isinstance(fn, Tool):
        fn = fn.func if isinstance(fn, partial) else getattr(fn, "__wrapped__", None)
    return fn
