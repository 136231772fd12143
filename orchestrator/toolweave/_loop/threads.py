"""A sync tool's call in a thread, which can be left behind but not stopped."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Executor
from contextvars import copy_context
from typing import Any

from .backend import Runtime
from .foreign import before_exit

_unfinished: set[Any] = set()
"""A lock for each call that must finish, held while it runs. The threads may be daemons."""


def _wait_for_unfinished() -> None:
    for busy in _unfinished.copy():
        with busy:
            pass


before_exit(_wait_for_unfinished)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unfinished.clear)


class ThreadCall:
    """One call of a function in a thread.

    Args:
        work: The function.
        executor: Where it is to run, if not in a thread of the shared pool.
        must_finish: The process is not to exit while it runs, as it would leave a write half done.

    Attributes:
        thread: The id of the thread that it began in, if it began.
        abandoned: It was still running when its waiter left.
    """

    thread: int | None = None
    abandoned = False
    _ended = False
    _left = False
    _on_end: Callable[[], None] | None = None
    _value: Any = None
    _error: BaseException | None = None

    def __init__(
        self, work: Callable[[], Any], executor: Executor | None, must_finish: bool
    ) -> None:
        self.executor = executor
        self._work = work
        self._must_finish = must_finish
        self._lock = threading.Lock()

    async def run(self, runtime: Runtime) -> Any:
        """Call the function in a thread and wait for it."""
        if self.executor is None:
            await runtime.in_thread(self._body)
        else:
            ended = runtime.signal()
            future = self.executor.submit(copy_context().run, self._body)
            future.add_done_callback(lambda _: runtime.call(ended.set))
            await ended.wait()
            future.result()
        try:
            if self._error is not None:
                raise self._error
            return self._value
        finally:  # both refer back to this, and would keep the batch until a garbage collection
            del self._work
            self._error = None

    @property
    def running(self) -> bool:
        """Whether the function has begun, and has not ended."""
        return self.thread is not None and not self._ended

    def leave(self, on_end: Callable[[], None]) -> bool:
        """Stop waiting. Returns True if it still runs; its thread then calls `on_end`."""
        with self._lock:
            self._left, self.abandoned = True, self.running
            self._on_end = on_end if self.abandoned else None
            return self.abandoned

    def _body(self) -> None:
        with self._lock:
            if self._left:
                return
            self.thread = threading.get_ident()
        if self._must_finish:
            busy = threading.Lock()
            busy.acquire()
            _unfinished.add(busy)
        try:
            self._value = self._work()
        except BaseException as error:
            # `StopIteration` cannot pass through a coroutine.
            self._error = RuntimeError(repr(error)) if isinstance(error, StopIteration) else error
        if self._must_finish:
            _unfinished.discard(busy)
            busy.release()
        with self._lock:
            self._ended = True
        if self._on_end is not None:
            self._on_end()
