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
            return self._run_in_thread(fn, arguments, _Values(self._context_in(arguments)))

        async def run_async(**arguments: Any) -> Any:
            return await self._run_on_loop(fn, arguments, _Values(self._context_in(arguments)))

        return run_async if self.is_async else run

    def _context_in(self, arguments: dict[str, Any]) -> Any:
        return arguments.pop(CONTEXT, None) or arguments.get(self.context or CONTEXT)

    def _run_in_thread(
        self, fn: Callable[..., Any], arguments: dict[str, Any], values: "_Values"
    ) -> Any:
        with ExitStack() as stack:
            for dependency in self._in_thread:
                if dependency not in values:
                    values[dependency] = _enter(dependency, values.call(dependency), stack)
            value = finish(fn(**arguments, **values.of(self._dependencies)))
            if inspect.isawaitable(value):  # a sync wrapper of an async tool, which is yet to run
                return _within(stack.pop_all(), value)
            return value

    async def _run_on_loop(
        self, fn: Callable[..., Any], arguments: dict[str, Any], values: "_Values"
    ) -> Any:
        # The scope is opened first, since a factory may hold a scope of its own until teardown.
        with anyio.CancelScope() as scope:
            async with AsyncExitStack() as stack:
                try:
                    for dependency in self._on_loop:
                        if dependency not in values:
                            made = values.call(dependency)
                            values[dependency] = await _enter_async(dependency, made, stack)
                    if self._tool_is_async:
                        value = fn(**arguments, **values.of(self._dependencies))
                    else:
                        work = partial(self._run_in_thread, fn, arguments, values)
                        value = await _to_its_end(work, self._thread)
                    return await finish_async(value)
                finally:
                    scope.shield = True  # a cancelled call must still roll back


class _Values:
    """What the factories have made in one attempt."""

    def __init__(self, context: Any) -> None:
        self._context = context
        self._made: dict[object, Any] = {}

    def _key(self, dependency: Dependency) -> object:
        # Bound methods are equal without being identical, and other callables may be unhashable.
        factory = dependency.factory
        shared = factory if inspect.ismethod(factory) else id(factory)
        return shared if dependency.shared else dependency

    def __contains__(self, dependency: Dependency) -> bool:
        return self._key(dependency) in self._made

    def __setitem__(self, dependency: Dependency, value: Any) -> None:
        self._made[self._key(dependency)] = value

    def of(self, dependencies: Mapping[str, Dependency]) -> dict[str, Any]:
        return {name: self._made[self._key(one)] for name, one in dependencies.items()}

    def call(self, dependency: Dependency) -> Any:
        context = dict.fromkeys(dependency.context, self._context)
        return dependency.factory(**context, **self.of(dependency.needs))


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
        manager: Any = contextmanager(lambda: made)()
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
    value = manager.__enter__()

    def leave(*exception: Any) -> None:
        manager.__exit__(*exception)

    stack.push(leave)
    return value


async def _enter_async(dependency: Dependency, made: Any, stack: AsyncExitStack) -> Any:
    if inspect.iscoroutine(made):
        return await made
    if isinstance(made, AsyncGenerator):
        manager: Any = asynccontextmanager(lambda: made)()
    elif isinstance(made, AbstractAsyncContextManager) and not _as_is(dependency, made):
        manager = made
    else:
        return _enter(dependency, made, stack)
    value = await manager.__aenter__()

    async def leave(*exception: Any) -> None:
        await manager.__aexit__(*exception)

    stack.push_async_exit(leave)
    return value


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
