"""Lets an exception that a signal handler raises reach the application.

Job runners enforce time limits, and servers exit, by raising from a signal handler. That exception
surfaces in whatever code is running, and is meant for the application, not for the model.
"""

import signal
import sys
import threading
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any

_NAMES = ("SIGINT", "SIGTERM", "SIGALRM", "SIGUSR1", "SIGUSR2", "SIGHUP", "SIGQUIT", "SIGXCPU")
_SIGNALS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]
_MACHINERY = frozenset({"toolweave", "asyncio", "anyio", "selectors", "threading", "concurrent"})
_LIBRARIES = sys.stdlib_module_names | {
    "networkx",
    "opentelemetry",
    "pydantic",
    "sniffio",
    "structlog",
}


class Interruptions:
    """While this is entered, what a signal handler raises cancels the batch, and is raised after.

    Raised in the middle of the scheduler or the event loop, it could be swallowed, or leave them
    broken. In other code it is raised at once too, since a tool may be blocking the loop. So is
    any later one, for someone who presses Ctrl-C twice.

    Args:
        cancel: Cancels the batch. It must be safe to call at any moment.
    """

    def __init__(self, cancel: Callable[[], object]) -> None:
        self._cancel = cancel
        self._entered = False
        self._raised: BaseException | None = None
        self._wrapped: list[tuple[int, Any, Any]] = []

    def __enter__(self) -> None:
        if threading.current_thread() is threading.main_thread():
            for number in _SIGNALS:
                if callable(handler := signal.getsignal(number)):
                    handler = _unwrapped(handler)
                    wrapper = partial(self._handle, handler)
                    self._wrapped.append((number, handler, wrapper))
                    signal.signal(number, wrapper)
        self._entered = True

    def _handle(self, handler: Callable[..., object], number: int, frame: FrameType | None) -> None:
        try:
            handler(number, frame)
        except BaseException as error:
            if self._raised is not None or not self._entered:
                raise
            self._raised = error
            self._cancel()
            if _in_application(frame):
                raise

    def __exit__(self, *_: object) -> None:
        try:
            for number, handler, wrapper in self._wrapped:
                if signal.getsignal(number) is wrapper:
                    signal.signal(number, handler)
        finally:
            self._entered = False
            self._wrapped.clear()  # they refer back to this, and so would keep the results
        if self._raised is not None:
            raise self._raised from None


def _unwrapped(handler: Any) -> Any:
    """Without the wrapper that an interruption left behind, or they pile up."""
    owner = getattr(handler.func, "__self__", None) if type(handler) is partial else None
    return handler.args[0] if isinstance(owner, Interruptions) and not owner._entered else handler


def _in_application(frame: FrameType | None) -> bool:
    """Whether a tool or a hook is running, and not a library on behalf of the machinery."""
    while frame is not None:
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package in _MACHINERY:
            return False
        if package not in _LIBRARIES and not package.startswith("namedtuple_"):
            return True
        frame = frame.f_back
    return False


def raised_by_signal(error: BaseException) -> bool:
    """Whether `error` came out of a signal handler."""
    if isinstance(error, KeyboardInterrupt):  # the default handler is in C, and leaves no frame
        return True
    if threading.current_thread() is not threading.main_thread():
        return False
    entry = error.__traceback__
    while entry is not None and entry.tb_next is not None:
        interrupted, entry = entry.tb_frame, entry.tb_next
        # A handler is the one kind of function that is passed the very frame that calls it.
        for value in entry.tb_frame.f_locals.values():
            given = value[-1] if type(value) is tuple and value else value
            if given is interrupted:
                return True
    return False
