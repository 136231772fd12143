"""Ends a local activity whose run has been aborted, without Temporal's cancellation.

To cancel a local activity that has just finished fails the workflow task as nondeterministic
(https://github.com/temporalio/sdk-rust/issues/705), and a workflow cannot know that one has. But a
local activity runs in its workflow's process, so it can be told directly, and return early. Only
its result enters the history, so replay does not depend on any of this.
"""

import asyncio
from collections.abc import Coroutine
from typing import Any, TypeVar
from weakref import WeakValueDictionary

T = TypeVar("T")

_POLL = 0.05
_aborted: WeakValueDictionary[int, object] = WeakValueDictionary()


def announce_abort(driver: object) -> None:
    """In the workflow: this driver's run is aborted.

    That is known by the driver's `id`, and not the run's. A worker that evicts a workflow aborts
    its driver, and then replays the same run with a new one.
    """
    _aborted[id(driver)] = driver


async def unless_aborted(driver_id: int, work: Coroutine[Any, Any, T]) -> T | None:
    """In a local activity: the result of `work`, or None if its driver is aborted first."""
    task = asyncio.create_task(work)
    try:
        while not task.done() and driver_id not in _aborted:
            await asyncio.wait([task], timeout=_POLL)
        return task.result() if task.done() else None
    finally:
        task.cancel()
