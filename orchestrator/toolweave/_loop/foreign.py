"""The private names of other libraries that this package needs, for want of public ones.

`tests/core/loop/test_foreign.py` fails if one of them changes.
"""

import asyncio
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import anyio
from anyio._core import _eventloop


def cancel_scope_of(task: "asyncio.Task[Any] | None") -> Any:
    """The innermost `anyio.CancelScope` that the task is in, or None."""
    states = getattr(sys.modules.get("anyio._backends._asyncio"), "_task_states", {})
    return getattr(states.get(task), "cancel_scope", None)


def is_shielded(task: "asyncio.Task[Any]") -> bool:
    """Whether the task is inside `anyio.CancelScope(shield=True)`, of which asyncio is unaware."""
    scope = cancel_scope_of(task)
    while scope is not None and not scope.shield:
        scope = getattr(scope, "_parent_scope", None)
    return scope is not None


def as_anyio_worker(
    loop: asyncio.AbstractEventLoop, scope: anyio.CancelScope, work: Callable[[], object]
) -> None:
    """Call `work` so that `anyio.from_thread` works in it, as it does in anyio's own threads."""
    _eventloop.threadlocals.current_cancel_scope = scope
    claim = _eventloop.claim_worker_thread(_eventloop.get_async_backend("asyncio"), loop)
    # If gevent patched after anyio was imported, greenlets share the claim and each deletes it.
    with suppress(AttributeError), claim:
        work()


def before_exit(action: Callable[[], None]) -> None:
    """Like `atexit.register`, but also in a `multiprocessing` child, as for a thread pool."""
    with suppress(RuntimeError):  # the process is exiting already
        threading._register_atexit(action)  # type: ignore[attr-defined]
