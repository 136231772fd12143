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

from temporalio import activity, workflow

T = TypeVar("T")

_POLL = 0.05
_aborted: WeakValueDictionary[tuple[str | None, str], object] = WeakValueDictionary()


def announce_abort(run_id: str, driver: object) -> None:
    """In the workflow: this run is aborted. That is known for as long as its `driver` lives."""
    _aborted[workflow.info().run_id, run_id] = driver


async def unless_aborted(run_id: str, work: Coroutine[Any, Any, T]) -> T | None:
    """In a local activity: the result of `work`, or None if the run is aborted first."""
    key, task = (activity.info().workflow_run_id, run_id), asyncio.create_task(work)
    try:
        while not task.done() and key not in _aborted:
            await asyncio.wait([task], timeout=_POLL)
        return task.result() if task.done() else None
    finally:
        task.cancel()
