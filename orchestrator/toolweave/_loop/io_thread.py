"""A thread that does a journal's blocking I/O in the order asked, for any number of loops."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import Empty, SimpleQueue
from typing import Any, Generic, TypeVar

T = TypeVar("T")
Task = tuple[T, "Future[Any]"]


class IOThread(Generic[T]):
    """Its thread starts on demand.

    Args:
        serve: Takes all the tasks that have queued up, and settles the future of each.
        rest: Called after each `pause` without work. Returns True to let the thread end.
    """

    def __init__(
        self, serve: Callable[[list[Task[T]]], None], rest: Callable[[], bool], pause: float
    ) -> None:
        self._serve, self._rest, self._pause = serve, rest, pause
        self._tasks: SimpleQueue[Task[T]] = SimpleQueue()
        self._starting = threading.Lock()
        self._serving = False

    def submit(self, work: T) -> "Future[Any]":
        future: Future[Any] = Future()
        with self._starting:
            if not self._serving:
                threading.Thread(target=self._loop, name="toolweave-journal", daemon=True).start()
                self._serving = True
            self._tasks.put((work, future))
        return future

    def _loop(self) -> None:
        while True:
            try:
                tasks = [self._tasks.get(timeout=self._pause)]
            except Empty:
                if self._rest():
                    with self._starting:
                        if self._tasks.empty():
                            self._serving = False
                            return
                continue
            tasks += [self._tasks.get() for _ in range(self._tasks.qsize())]
            self._serve(tasks)
            del tasks  # they may be large, and the next may be long in coming
