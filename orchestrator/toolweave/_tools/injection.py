"""Makes a tool's dependencies for one attempt, runs the tool, and tears them down.

All of it happens inside `Tool.run`, so the call's claims are held until teardown has ended.

- A sync tool's sync factories run in the tool's thread, as a `sqlite3` connection requires.
- Async factories, and all the factories of an async tool, run on the event loop.
- Teardown is in reverse order and sees the tool's exception. It cannot swallow that exception:
  the call would pass for a success that has no value.
"""

import inspect
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Mapping
from concurrent.futures import Executor, Future
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    AsyncExitStack,
    ExitStack,
    asynccontextmanager,
    contextmanager,
    suppress,
)
from contextvars import copy_context
from functools import partial
from typing import Any

import anyio.to_thread

from .depends import Dependency
from .finishing import finish, finish_async

CONTEXT = "toolweave context"
"""The keyword for the `Context` when only factories take it. No parameter can have this name."""

_Made = dict[object, Any]
"""What the factories have made in one attempt, by `Dependency.key`."""

# Each makes a context manager of a generator that exists already.
_managed = contextmanager(lambda generator: generator)
_managed_async = asynccontextmanager(lambda generator: generator)


class Injector:
    """Runs one tool with its dependencies.

    Args:
        dependencies: By parameter of the tool.
        context: The tool's own parameter for the `Context`, if it has one.
        is_async: Whether the tool's function is async.
        thread: The executor that a sync tool is pinned to.

    Attributes:
        context: The keyword under which `run` takes the `Context`, if anything needs it.
        is_async: Whether `run` is async, which it is if the tool or any factory is.
    """

    def __init__(
        self,
        dependencies: Mapping[str, Dependency],
        context: str | None,
        is_async: bool,
        thread: Executor | None,
    ) -> None:
        self._dependencies = dependencies
        self._tool_is_async = is_async
        self._thread = thread
        every = _in_order(dependencies.values())
        self._on_loop = _in_order(one for one in every if is_async or one.is_async)
        self._in_thread = [one for one in every if one not in self._on_loop]
        self.is_async = bool(self._on_loop)
        self.context = context or (CONTEXT if any(one.context for one in every) else None)

    def around(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        """What calls `fn` with the model's arguments and the dependencies."""

        def run(**arguments: Any) -> Any:
            return self._run_in_thread(fn, arguments, self._context_in(arguments), {})

        return partial(self._run_on_loop, fn) if self.is_async else run

    def _context_in(self, arguments: dict[str, Any]) -> Any:
        return arguments.pop(CONTEXT, None) or arguments.get(self.context or CONTEXT)

    def _run_in_thread(
        self, fn: Callable[..., Any], arguments: dict[str, Any], context: Any, made: _Made
    ) -> Any:
        with ExitStack() as stack:
            for one in self._in_thread:
                if one.key not in made:
                    made[one.key] = _enter(one, _call(one, context, made), stack)
            value = finish(fn(**arguments, **_values(self._dependencies, made)))
            if inspect.isawaitable(value):  # a sync wrapper of an async tool, which is yet to run
                return _within(stack.pop_all(), value)
            return value

    async def _run_on_loop(self, fn: Callable[..., Any], /, **arguments: Any) -> Any:
        context = self._context_in(arguments)
        made: _Made = {}
        # The scope is opened first, since a factory may hold a scope of its own until teardown.
        with anyio.CancelScope() as scope:
            async with AsyncExitStack() as stack:
                try:
                    for one in self._on_loop:
                        if one.key not in made:
                            made[one.key] = await _enter_async(
                                one, _call(one, context, made), stack
                            )
                    if self._tool_is_async:
                        value = fn(**arguments, **_values(self._dependencies, made))
                    else:
                        work = partial(self._run_in_thread, fn, arguments, context, made)
                        value = await _to_its_end(work, self._thread)
                    return await finish_async(value)
                finally:
                    scope.shield = True  # a cancelled call must still roll back


def _call(dependency: Dependency, context: Any, made: _Made) -> Any:
    contexts = dict.fromkeys(dependency.context, context)
    return dependency.factory(**contexts, **_values(dependency.needs, made))


def _values(dependencies: Mapping[str, Dependency], made: _Made) -> dict[str, Any]:
    return {name: made[one.key] for name, one in dependencies.items()}


def _in_order(dependencies: Iterable[Dependency]) -> list[Dependency]:
    """These dependencies and all that they need, each after what it needs."""
    ordered: list[Dependency] = []
    for dependency in dependencies:
        ordered += [*_in_order(dependency.needs.values()), dependency]
    return list(dict.fromkeys(ordered))


def _as_is(dependency: Dependency, made: Any) -> bool:
    return any(kind.__name__ in dependency.as_is for kind in type(made).__mro__)


def _enter(dependency: Dependency, made: Any, stack: ExitStack | AsyncExitStack) -> Any:
    """The value that a factory's result stands for. Its teardown goes on `stack`."""
    if isinstance(made, Generator):
        manager: Any = _managed(made)
    elif not inspect.iscoroutine(made) and _as_is(dependency, made):
        return made
    elif isinstance(made, AbstractContextManager):
        manager = made
    elif inspect.iscoroutine(made) or isinstance(
        made, AsyncGenerator | AbstractAsyncContextManager
    ):
        if inspect.iscoroutine(made):
            made.close()
        raise TypeError("a sync tool's async dependency needs a factory written with `async def`")
    else:
        return made
    return stack.enter_context(_Unswallowing(manager))


async def _enter_async(dependency: Dependency, made: Any, stack: AsyncExitStack) -> Any:
    if inspect.iscoroutine(made):
        return await made
    if isinstance(made, AsyncGenerator):
        manager: Any = _managed_async(made)
    elif isinstance(made, AbstractAsyncContextManager) and not _as_is(dependency, made):
        manager = made
    else:
        return _enter(dependency, made, stack)
    return await stack.enter_async_context(_Unswallowing(manager))


class _Unswallowing:
    """A context manager, sync or async, whose exit cannot swallow an exception."""

    def __init__(self, manager: Any) -> None:
        self._manager = manager

    def __enter__(self) -> Any:
        return self._manager.__enter__()

    def __exit__(self, *exception: Any) -> None:
        self._manager.__exit__(*exception)

    def __aenter__(self) -> Any:
        return self._manager.__aenter__()

    async def __aexit__(self, *exception: Any) -> None:
        await self._manager.__aexit__(*exception)


async def _within(stack: ExitStack, rest: Any) -> Any:
    with stack:
        return await rest


async def _to_its_end(work: Callable[[], Any], thread: Executor | None) -> Any:
    """Run `work` in a thread, and wait for it even if cancelled.

    The thread is using dependencies that only this task can tear down.
    """
    future: Future[Any] = Future()

    def body() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(
                    thread.submit(copy_context().run, work).result() if thread else work()
                )
            except BaseException as error:
                future.set_exception(error)

    cancelled = anyio.get_cancelled_exc_class()
    try:
        await anyio.to_thread.run_sync(body, limiter=anyio.CapacityLimiter(1))
    except cancelled:  # asyncio's own `cancel()` does not wait for the thread
        if future.cancel():
            raise
        while not future.done():
            with suppress(cancelled), anyio.CancelScope(shield=True):
                await anyio.sleep(0.01)
    return future.result()
