"""Threads for the batches of sync turns. They are kept, as a new one and its loop cost 0.4 ms."""

import os
from collections.abc import Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from functools import cache
from typing import Any

from toolweave.lowlevel import run_blocking

# A turn that waited for a thread could be waiting for the very turn that it runs inside.
_UNLIMITED = 1 << 20


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """By process, since a forked child has none of its parent's threads."""
    return ThreadPoolExecutor(_UNLIMITED, "toolweave-turn")


def run_in_thread(work: Coroutine[Any, Any, None]) -> Future[None]:
    """Run `work` on an event loop that it has to itself, with this thread's context variables."""
    return _pool(os.getpid()).submit(copy_context().run, run_blocking, work)
