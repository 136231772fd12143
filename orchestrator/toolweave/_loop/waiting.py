"""Waiting, on asyncio or trio, for what another thread or process does."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

import anyio

from .backend import current_runtime

T = TypeVar("T")


async def poll(succeeds: Callable[[], bool]) -> None:
    """Call `succeeds` until it does. Polling serves any thread, loop and process."""
    pause = 0.001
    while not succeeds():
        await anyio.sleep(pause)
        pause = min(2 * pause, 0.05)


async def result_of(future: "Future[T]") -> T:
    """Wait for another thread's work. Cancelling the wait does not stop the work."""
    runtime = current_runtime()
    done = runtime.signal()
    future.add_done_callback(lambda _: runtime.call(done.set))
    await done.wait()
    return future.result()
