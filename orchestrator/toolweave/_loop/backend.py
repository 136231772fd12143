"""The few things that the executor asks of asyncio or trio.

Tasks are started natively: an anyio task group costs three times as much per task, more than all
the rest of a call. On asyncio a tool is therefore cancelled the way asyncio code expects, once,
so that its `finally` blocks can still await. As on trio, that waits for a shielded block to end.
"""

import asyncio
import math
import sys
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import AbstractContextManager, nullcontext, suppress
from contextvars import Context
from functools import cached_property, partial
from types import TracebackType
from typing import Any, Protocol

import anyio
import anyio.to_thread

from .foreign import is_shielded
from .pool import LoopThreads

_SHIELD_POLL = 0.001
"""Seconds between looks at a shielded task. anyio does not say when a shield ends."""

Work = Callable[[], Coroutine[Any, Any, None]]
Task = Any
"""What `spawn` gives, for the other methods of the same runtime."""


class Cancellable(Protocol):
    """A timer, a task or a block that can be ended early."""

    def cancel(self) -> object: ...


class Scope(Cancellable, Protocol):
    """A block that `cancel` ends. The cancellation does not pass beyond it."""

    def __enter__(self) -> object: ...
    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> bool: ...


class Signal(Protocol):
    """An event that is set once, from the loop's own thread."""

    def set(self) -> None: ...
    def wait(self) -> Awaitable[object]: ...


class Runtime:
    """One event loop.

    Attributes:
        now: Its clock, which any thread may read.
        signal: Makes a `Signal`.
        scope: Makes a `Scope`.
        cancelled: The exception by which it cancels a task.
    """

    now: Callable[[], float]
    signal: Callable[[], Signal]
    scope: Callable[[], Scope]
    cancelled: type[BaseException]
    _from_thread: Callable[[Callable[[], object]], object]

    def __init__(self) -> None:
        self._thread = threading.get_ident()

    @cached_property
    def unlimited(self) -> anyio.CapacityLimiter:
        """Lets a thread start without taking one of the 40 that the host's anyio code shares."""
        return anyio.CapacityLimiter(math.inf)

    def spawn(self, work: Work, context: Context) -> Task:
        """Start a task, never before this returns. The caller keeps it, and sees that it ends."""
        raise NotImplementedError

    def when_done(self, task: Task, action: Callable[[], object]) -> None:
        """Call `action` once the task ends, on a loop where it may end before its first line."""

    def interrupt(self, task: Task, wanted: Callable[[], bool]) -> None:
        """Cancel what the task awaits, at the first safe moment, if that is `wanted` then."""
        raise NotImplementedError

    def recovered(self, task: Task) -> AbstractContextManager[object]:
        """A block in which a task that was interrupted can await again."""
        raise NotImplementedError

    def call_at(self, when: float, action: Callable[[], object]) -> Cancellable:
        """Run `action` on the loop at this time on its clock."""
        raise NotImplementedError

    def in_thread(self, work: Callable[[], object]) -> Awaitable[object]:
        """Call `work` in a thread, with this task's context variables. Cancelling leaves it."""
        return anyio.to_thread.run_sync(work, abandon_on_cancel=True, limiter=self.unlimited)

    def is_closed(self) -> bool:
        """Whether the loop was closed with tasks left on it. Trio ends every task first."""
        return False

    def call(self, action: Callable[[], object]) -> None:
        """Run `action` on the loop: at once from its own thread, else as soon as it can."""
        if threading.get_ident() == self._thread:
            action()
        else:
            with suppress(RuntimeError):  # the loop has closed, and the batch with it
                self._from_thread(action)

    async def outlast(self, signal: Signal) -> None:
        """Wait however often the task is cancelled. The caller is already unwinding."""
        with anyio.CancelScope(shield=True):
            while True:
                with suppress(asyncio.CancelledError):
                    await signal.wait()
                    return


def _interrupt(task: "asyncio.Task[Any]", wanted: Callable[[], bool]) -> None:
    if not wanted():
        return
    if task is asyncio.current_task():
        # From inside, the cancellation could land on a later await, where it is no longer wanted.
        task.get_loop().call_soon(_interrupt, task, wanted)
    elif is_shielded(task):
        task.get_loop().call_later(_SHIELD_POLL, _interrupt, task, wanted)
    else:
        task.cancel()


class _AsyncioScope:
    __slots__ = ("_cancelled", "_task")

    def __init__(self) -> None:
        self._task: asyncio.Task[Any] | None = None
        self._cancelled = False

    def __enter__(self) -> None:
        self._task = asyncio.current_task()

    def cancel(self) -> None:
        if self._task is not None:
            self._cancelled = True
            _interrupt(self._task, lambda: self._task is not None)

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> bool:
        task, self._task = self._task, None
        if self._cancelled and task is not None:
            _uncancel(task)
            return kind is asyncio.CancelledError
        return False


def _uncancel(task: "asyncio.Task[Any]") -> None:
    while task.uncancel():
        pass


class _AsyncioSignal:
    """`asyncio.Event` without its checks of the loop, which are a twentieth of a small batch."""

    __slots__ = ("_is_set", "_loop", "_waiters")

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._is_set = False
        self._waiters: list[asyncio.Future[None]] = []

    def set(self) -> None:
        self._is_set = True
        for waiter in self._waiters:
            if not waiter.done():
                waiter.set_result(None)

    def wait(self) -> Awaitable[None]:
        waiter: asyncio.Future[None] = asyncio.Future(loop=self._loop)
        if self._is_set:
            waiter.set_result(None)
        else:
            self._waiters.append(waiter)
        return waiter


class AsyncioRuntime(Runtime):
    """An asyncio loop, uvloop's included."""

    cancelled = asyncio.CancelledError

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__()
        self.loop = loop
        # A signal is told the loop because Python 3.11 makes a system call to find the running one.
        self.signal, self.scope = partial(_AsyncioSignal, loop), _AsyncioScope
        # uvloop's clock stands still between turns and has coarse steps. A test's may be virtual.
        real = type(loop).time is asyncio.BaseEventLoop.time or "uvloop" in type(loop).__module__
        self.now = time.monotonic if real else loop.time
        self._from_thread = loop.call_soon_threadsafe

    def spawn(self, work: Work, context: Context) -> Task:
        if self.loop.get_task_factory() is None:
            return asyncio.Task(work(), loop=self.loop, name="toolweave", context=context)
        return self.loop.create_task(_after_one_turn(work), name="toolweave", context=context)

    def when_done(self, task: Task, action: Callable[[], object]) -> None:
        task.add_done_callback(lambda _: action())

    def interrupt(self, task: Task, wanted: Callable[[], bool]) -> None:
        _interrupt(task, wanted)

    def recovered(self, task: Task) -> AbstractContextManager[object]:
        _uncancel(task)
        return nullcontext()

    def call_at(self, when: float, action: Callable[[], object]) -> Cancellable:
        return self.loop.call_later(when - self.now(), action)

    def is_closed(self) -> bool:
        return self.loop.is_closed()

    def in_thread(self, work: Callable[[], object]) -> Awaitable[object]:
        return self._threads.run(work)

    @cached_property
    def _threads(self) -> LoopThreads:
        return LoopThreads(self.loop)


async def _after_one_turn(work: Work) -> None:
    """An eager task would run on its starter's stack, and a queue of them would overflow that."""
    await asyncio.sleep(0)
    await work()


class _TrioRuntime(Runtime):
    def __init__(self) -> None:
        import trio

        super().__init__()
        self._trio = trio
        self.signal, self.scope, self.cancelled = trio.Event, trio.CancelScope, trio.Cancelled
        self._from_thread = trio.lowlevel.current_trio_token().run_sync_soon
        # Trio offsets its real clock at random, but a limit may be shared with other loops.
        clock = trio.lowlevel.current_clock()
        self.now = time.monotonic if type(clock).__name__ == "SystemClock" else clock.current_time

    def spawn(self, work: Work, context: Context) -> Task:
        scope = self._trio.CancelScope()

        async def scoped() -> None:
            # A tool may leave a scope of its own open, as in a generator that it did not finish.
            # Trio then raises here, which from a system task would end the whole program.
            with suppress(RuntimeError), scope:
                await work()

        self._trio.lowlevel.spawn_system_task(scoped, name="toolweave", context=context)
        return scope

    def interrupt(self, task: Task, wanted: Callable[[], bool]) -> None:
        if wanted():
            task.cancel()

    def recovered(self, task: Task) -> AbstractContextManager[object]:
        return self._trio.CancelScope(shield=True)

    def call_at(self, when: float, action: Callable[[], object]) -> Cancellable:
        scope = self._trio.CancelScope()

        async def sleep() -> None:
            with scope:
                await self._trio.sleep(max(0.0, when - self.now()))
                if not scope.cancel_called:
                    action()

        self._trio.lowlevel.spawn_system_task(sleep)
        return scope


_local = threading.local()


def current_runtime() -> Runtime:
    """The loop that this thread is running."""
    loop = asyncio._get_running_loop()
    if loop is None:
        return _TrioRuntime()
    runtime: AsyncioRuntime | None = getattr(_local, "runtime", None)
    if runtime is None or runtime.loop is not loop:
        runtime = _local.runtime = AsyncioRuntime(loop)
    return runtime


def current_time() -> float:
    """The time on the clock of this thread's loop, or on the real one if it has none."""
    return current_runtime().now() if in_loop() else time.monotonic()


def in_loop() -> bool:
    """Whether this thread is running an event loop."""
    # Another thread may be halfway through importing trio.
    in_trio = getattr(sys.modules.get("trio.lowlevel"), "in_trio_run", bool)
    return asyncio._get_running_loop() is not None or in_trio()
