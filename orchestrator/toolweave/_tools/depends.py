"""`Depends`: parameters that the application makes for each attempt, such as a database session.

This file reads what a tool depends on, at registration. `injection.py` makes it, for each attempt.
"""

import inspect
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AbstractContextManager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, get_args, get_origin

from pydantic.fields import FieldInfo

from .annotations import parts_of
from .hints import body_of, is_context, loose_hint_of, parameters_of


@dataclass(frozen=True, slots=True, eq=False)
class Depends:
    """Marks a parameter that the model does not see, and that is made anew for each attempt.

    Example:
        ```python
        def session(context: Context[Shop]) -> Iterator[Session]:
            with context.deps.sessions.begin() as session:
                yield session

        @tool(writes="order:{order_id}")
        def cancel(order_id: int, db: Annotated[Session, Depends(session)]) -> None: ...
        ```

    What follows the `yield` sees the tool's exception, and ends before a conflicting call starts.
    If it raises, as a failed commit does, the call has failed.

    - A factory runs once in an attempt, however many parameters name it. Its teardown cannot
      swallow the tool's exception. In a lambda, name the `Context` parameter `context`.
    - A context manager is entered, unless a plain function returned it and it is of the parameter's
      own type. So a shared `httpx.Client` is handed over and stays open.
    - A sync tool's sync factories run in its thread, and all others on the event loop. A sync tool
      with an async factory does not count against `threads=`, and a timeout waits for its thread to
      end.

    Args:
        factory: A function, a generator or something that makes a context manager; sync or async.
            Its parameters may be a `Context`, or have a `Depends` of their own.
    """

    factory: Callable[..., Any]

    def __post_init__(self) -> None:
        if not callable(self.factory):
            kind = type(self.factory).__name__
            raise TypeError(f"Depends takes a function that makes the value, not {kind}")


@dataclass(frozen=True, slots=True, eq=False)
class Dependency:
    """One `Depends`, with what its factory takes.

    Attributes:
        factory: Called once for each attempt.
        context: The factory's parameters that take the `Context`.
        needs: By parameter of the factory, the dependency that fills it.
        is_async: The factory has to run on the event loop.
        as_is: Names of classes that are handed over without being entered, although they may be
            context managers. "object" stands for all.
        key: Dependencies with equal keys share one value in an attempt.
    """

    factory: Callable[..., Any]
    context: list[str]
    needs: dict[str, "Dependency"]
    is_async: bool
    as_is: frozenset[str]
    key: object


def dependency_of(hint: Any, default: Any, users: tuple[Any, ...] = ()) -> Dependency | None:
    """The dependency that a parameter's hint or default declares, if any.

    Args:
        hint: The parameter's type hint.
        default: Its default.
        users: The factories that need this one, for finding a circle.
    """
    marker = next(filter(is_marker, (default, *parts_of(hint))), None)
    if marker is None:
        return None
    wanted = _classes(hint)
    factory: Any
    if isinstance(marker, Depends):
        factory, shared = marker.factory, True
        # A plain function that returns the type asked for may be lending a client that lives on.
        inner = factory.func if isinstance(factory, partial) else factory
        as_is = {kind.__name__ for kind in wanted} if inspect.isroutine(inner) else set()
    else:
        factory, shared = marker.dependency or next(iter(wanted), None), marker.use_cache
        as_is = {"object"}  # FastAPI enters generators only
        if factory is None:
            raise TypeError("Depends() needs a function, or a class as the parameter's type")
    name = getattr(factory, "__name__", type(factory).__name__)
    if factory in users:
        raise TypeError(f"Depends({name}) depends on itself")
    context, needs = _wants(factory, name, (*users, factory))
    # Bound methods are equal without being identical, and other callables may be unhashable.
    key = object() if not shared else factory if inspect.ismethod(factory) else id(factory)
    return Dependency(factory, context, needs, _is_async(factory), frozenset(as_is), key)


def injected_parameters(fn: Any) -> list[str]:
    """The names of the parameters of `fn` that take a `Depends` or the `Context`."""
    found = []
    for name, parameter in inspect.signature(fn).parameters.items():
        parts = [parameter.default]
        with suppress(TypeError):  # its hint may be for a type checker only
            parts += parts_of(loose_hint_of(fn, name))
        if any(is_marker(part) or is_context(part) for part in parts):
            found.append(name)
    return found


def is_marker(value: Any) -> bool:
    """Whether this is a `Depends`. FastAPI's counts, or the model could forge the current user."""
    return isinstance(value, Depends) or any(
        kind.__name__ == "Depends" and kind.__module__.startswith("fastapi")
        for kind in type(value).__mro__
    )


def _classes(hint: Any) -> list[type]:
    """The classes that a hint names."""
    if get_origin(hint) is Annotated:
        hint = get_args(hint)[0]
    kinds = (get_origin(part) or part for part in parts_of(hint))
    return [
        kind for kind in kinds if isinstance(kind, type) and kind not in (Any, object, Annotated)
    ]


def _wants(
    factory: Any, name: str, users: tuple[Any, ...]
) -> tuple[list[str], dict[str, Dependency]]:
    """The factory's parameters that take the `Context`, and those that take a dependency."""
    context, needs = [], {}
    try:
        parameters = parameters_of(factory)
    except ValueError:  # some built-in functions have no signature
        parameters = {}
    for key, one in parameters.items():
        if one.kind in (one.VAR_POSITIONAL, one.VAR_KEYWORD):
            continue
        hint = loose_hint_of(factory, key)
        required = one.default is one.empty
        # FastAPI's `Header()` and `Query()` stand for parts of a request, which a tool lacks.
        from_request = any(isinstance(part, FieldInfo) for part in (one.default, *parts_of(hint)))
        if inner := dependency_of(hint, one.default, users):
            needs[key] = inner
        elif is_context(hint) or (hint is Any and required and key in ("context", "ctx")):
            context.append(key)  # by name, since a lambda has no hints
        elif required or from_request:
            raise TypeError(
                f"Depends({name}) takes '{key}', which nothing fills; "
                "a factory can take only a Context and other dependencies"
            )
    return context, needs


def _is_async(factory: Any) -> bool:
    body = body_of(factory)
    if inspect.iscoroutinefunction(body) or inspect.isasyncgenfunction(body):
        return True
    made = loose_hint_of(factory, "return")
    made = get_origin(made) or made
    return (
        isinstance(made, type)
        and issubclass(made, AbstractAsyncContextManager)
        and not issubclass(made, AbstractContextManager)
    )
