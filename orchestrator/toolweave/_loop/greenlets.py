"""Lets each of gevent's greenlets run an event loop of its own.

asyncio remembers one running loop for each thread of the system, and greenlets share a thread. So
that record is swapped at every switch between them. Tools then stay in the thread that the
application's sockets and pools belong to.
"""

import asyncio
import sys
from typing import Any
from weakref import WeakKeyDictionary


class _LoopSwapper:
    def __init__(self, previous: Any) -> None:
        self._previous = previous
        self._loops: WeakKeyDictionary[Any, asyncio.AbstractEventLoop] = WeakKeyDictionary()

    def __call__(self, event: str, greenlets: tuple[Any, Any]) -> None:
        leaving, entering = greenlets
        if (loop := asyncio._get_running_loop()) is not None:
            self._loops[leaving] = loop
        asyncio._set_running_loop(self._loops.pop(entering, None))
        if self._previous is not None:
            self._previous(event, greenlets)


def separate_loops() -> None:
    """If gevent has turned threads into greenlets, give each its own running loop from now on."""
    monkey: Any = sys.modules.get("gevent.monkey")
    if monkey is None or not monkey.is_module_patched("threading"):
        return
    greenlet: Any = sys.modules["greenlet"]
    # A loop that is running now is the application's, which means its greenlets to share it.
    if not isinstance(greenlet.gettrace(), _LoopSwapper) and asyncio._get_running_loop() is None:
        greenlet.settrace(_LoopSwapper(greenlet.gettrace()))
