"""Runs a batch for code that is not async. However the call is left, the batch is over.

Each thread keeps one loop for this, so that clients which are bound to it stay usable. A batch
left half done on that loop would go on inside the thread's next request.
"""

import asyncio
import os
import sys
import threading
import weakref
from collections.abc import Coroutine
from concurrent.futures import Future
from contextlib import suppress
from contextvars import Context, copy_context
from functools import partial
from typing import Any, TypeVar

from .backend import in_loop
from .greenlets import separate_loops
from .signals import Interruptions

T = TypeVar("T")

_UNWINDING = 10.0
"""Seconds that an interrupted batch has to end. Then its loop is closed, with whatever is on it."""

_local = threading.local()


class _KeptLoop:
    def __init__(self) -> None:
        self.loop = asyncio.new_event_loop()
        self.process = os.getpid()
        weakref.finalize(self, _close, self.loop, self.process)
        _keep_waking(self.loop)

    @property
    def usable(self) -> bool:
        return self.process == os.getpid() and not self.loop.is_closed()


def _keep_waking(loop: asyncio.AbstractEventLoop) -> None:
    """Python handles a signal that comes just as the loop goes to sleep only once it wakes."""
    loop.call_later(0.25, _keep_waking, loop, context=Context())


def _close(loop: Any, process: int) -> None:
    if process != os.getpid():
        # A forked child shares the parent's selector, which the loop's finaliser would empty.
        loop.close = lambda: None
    elif not loop.is_running():
        loop.close()


def run_blocking(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run the coroutine to its end, from any thread. If this is interrupted, cancel it first."""
    separate_loops()
    kept: _KeptLoop | None = getattr(_local, "kept", None)
    if kept is None or not kept.usable:
        kept = _local.kept = _KeptLoop()
    if kept.loop.is_running():  # this call comes from an async tool of the batch on it
        kept = _KeptLoop()
    loop = kept.loop
    context = copy_context()
    if sniffio := sys.modules.get("sniffio"):  # or anyio would take this loop for the caller's trio
        context.run(sniffio.current_async_library_cvar.set, None)
    drive = _drive_in_another_thread if in_loop() else _drive

    def cancel() -> None:
        task.cancel()

    # The task is made inside, or an interruption could leave it on the loop for the next request.
    with Interruptions(partial(loop.call_soon_threadsafe, cancel)):
        task = loop.create_task(coroutine, context=context)
        drive(loop, task)
    return task.result()


def _drive(loop: asyncio.AbstractEventLoop, task: "asyncio.Task[Any]") -> None:
    try:
        loop.run_until_complete(task)
    except BaseException:
        try:
            if task.cancel():
                loop.run_until_complete(asyncio.wait([task], timeout=_UNWINDING))
        finally:
            if not task.done():
                loop.close()
        raise


def _drive_in_another_thread(loop: asyncio.AbstractEventLoop, task: "asyncio.Task[Any]") -> None:
    """A thread runs one loop at a time, and in a notebook it is running the notebook's."""
    ended: Future[None] = Future()

    def drive() -> None:
        with suppress(BaseException):  # the task holds it
            loop.run_until_complete(task)
        ended.set_result(None)

    threading.Thread(target=drive, name="toolweave run_sync", daemon=True).start()
    try:
        ended.result()
    except BaseException:
        loop.call_soon_threadsafe(task.cancel)
        ended.result(_UNWINDING)
        raise
