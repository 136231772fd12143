"""The threads in which sync tools run under asyncio.

Waking a thread costs more than all the rest of a call, and the pools of anyio and the standard
library wake one for each work item. This one wakes one for a burst of items. That thread takes item
after item, and sees to it that others are on their way while any is left, in case its own blocks.
"""

import asyncio
import sys
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from contextvars import copy_context
from functools import partial

import anyio

from .foreign import as_anyio_worker, cancel_scope_of
from .forks import reset_after_fork

_IDLE_SECONDS = 10.0
"""A thread that has had no item for this long ends."""

WorkItem = Callable[[BaseException | None], object]
"""Called in a thread with None, or else with the reason why no thread could be had."""


class Pool:
    """As many threads as there are items that block. The gate is what bounds their number."""

    def __init__(self) -> None:
        self.after_fork()

    def after_fork(self) -> None:
        """A child has none of its parent's threads, and must not run its parent's items."""
        self._lock = threading.Lock()
        self._items: deque[WorkItem] = deque()
        self._coming = 0  # threads that were woken or started, and have yet to look for an item
        self._idle: dict[threading.Lock, None] = {}  # each is released to wake its thread

    def submit(self, item: WorkItem) -> None:
        """Have `item` start soon, whatever the other items do. It must not raise."""
        try:
            with self._lock:
                self._items.append(item)
                if self._coming:
                    return
                self._coming = 1
            self._fetch_thread()
        except BaseException:  # from a signal's handler; a count that is too low is harmless
            self._coming = 0
            raise

    def _fetch_thread(self) -> None:
        with self._lock:
            if self._idle:  # the last to have worked, so that the others can end
                self._idle.popitem()[0].release()
                return
        try:
            threading.Thread(target=self._serve, name="toolweave", daemon=True).start()
        except RuntimeError as error:  # the system allows no more threads
            with self._lock:
                self._coming = max(0, self._coming - 1)
                unserved = 0 if self._coming else len(self._items)
                stranded = [self._items.pop() for _ in range(unserved)]
            for item in stranded:
                item(error)

    def _serve(self) -> None:
        wake = threading.Lock()
        wake.acquire()
        while True:
            self._work_off(wake)
            if not wake.acquire(timeout=_IDLE_SECONDS):
                with self._lock:
                    if wake in self._idle:
                        del self._idle[wake]
                        return
                wake.acquire(blocking=False)  # it was woken just as it gave up

    def _work_off(self, wake: "threading.Lock") -> None:
        """Run items until none is left, then join the idle threads."""
        arriving = True
        while True:
            with self._lock:
                self._coming = max(0, self._coming - arriving)
                if not self._items:
                    self._idle[wake] = None
                    return
                item = self._items.popleft()
                # Each newcomer fetches two, so n items that block all start in log n steps. A step
                # can take 5 ms, if another thread is keeping the interpreter busy.
                wanted = min(2, len(self._items) - self._coming) if arriving else 0
                self._coming += max(0, wanted)
            for _ in range(wanted):
                self._fetch_thread()
            arriving = False
            item(None)


POOL = Pool()
reset_after_fork(POOL)


class LoopThreads:
    """One loop's use of the pool. The loop too is woken only once for a burst of items."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._never_cancelled = anyio.CancelScope()
        self._ended: deque[tuple[asyncio.Future[None], BaseException | None]] = deque()
        self._woken = False

    def run(self, work: Callable[[], object]) -> "asyncio.Future[None]":
        """Call `work`, which must not raise, with a copy of this task's context variables."""
        ended: asyncio.Future[None] = asyncio.Future(loop=self._loop)
        context = copy_context()
        if (sniffio := sys.modules.get("sniffio")) and sniffio.current_async_library_cvar.get():
            context.run(sniffio.current_async_library_cvar.set, None)  # the thread runs no loop
        scope = cancel_scope_of(asyncio.current_task(self._loop)) or self._never_cancelled
        POOL.submit(partial(self._work_item, partial(context.run, work), scope, ended))
        return ended

    def _work_item(
        self,
        work: Callable[[], object],
        scope: anyio.CancelScope,
        ended: "asyncio.Future[None]",
        failure: BaseException | None,
    ) -> None:
        if failure is None:
            as_anyio_worker(self._loop, scope, work)
        self._ended.append((ended, failure))
        if not self._woken:
            self._woken = True
            with suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._report)

    def _report(self) -> None:
        self._woken = False
        while self._ended:
            ended, failure = self._ended.popleft()
            if ended.done():  # its waiter was cancelled
                continue
            if failure is None:
                ended.set_result(None)
            else:
                ended.set_exception(failure)
