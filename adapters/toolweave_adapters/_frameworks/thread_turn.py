"""A turn whose calls each come in a thread of the framework's, which also runs the tool.

Another thread has the batch's event loop, and opens and closes the batch. Such threads are kept,
as a new one and its loop cost 0.4 ms.
"""

import asyncio
import os
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from functools import cache
from typing import Any

from toolweave import Call
from toolweave.lowlevel import run_blocking

from .answers import is_final
from .attempts import NOT_RUN, stand_ins
from .calls import Answer, Execute, Reply, Status, TurnCall
from .feeder import Feeder
from .handover import Handover
from .toolbox import UNLIMITED_THREADS, Toolbox
from .turn import Turn


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """By process, since a forked child has none of its parent's threads."""
    # A turn that waited for a thread could be waiting for the very turn that it runs inside.
    return ThreadPoolExecutor(UNLIMITED_THREADS, "toolweave-turn")


class ThreadTurn(Turn):
    """`run` each call in the thread that the framework made for it. Any thread may use this.

    Attributes:
        on_end: Called once the batch has ended.
    """

    in_place = True
    on_end: Callable[[], None] | None = None
    _failure: Exception | None = None
    _serving: Future[None] | None = None

    def __init__(self, toolbox: Toolbox, calls: Iterable[Call], deps: Any) -> None:
        super().__init__(toolbox, calls, deps)
        self._lock = threading.Lock()
        self._running: set[TurnCall] = set()  # those whose thread has not left
        self._done = asyncio.Event()

    def settle(self, call: TurnCall, status: Status, value: Any = None) -> None:
        with self._lock:
            if call.status is not None:
                return
            call.value, call.status, self._has_news = value, status, True
        self._tell_feeder(Feeder.submit_settled)  # with those that others settle meanwhile

    def _tell_feeder(self, news: Callable[[Feeder], None]) -> None:
        if (feeder := self._feeder) is not None:
            with suppress(RuntimeError):  # the batch has just ended
                self._loop.call_soon_threadsafe(news, feeder)

    def run(self, call: TurnCall, execute: Execute) -> Answer:
        """Offer a call, make its attempts as its turn comes, and give its answer."""
        call.execute, call.variables = execute, copy_context()
        self.settle(call, Status.OFFERED)
        self._running.add(call)
        with self._lock:
            if self._serving is None:
                pool = _pool(os.getpid())
                self._serving = pool.submit(copy_context().run, run_blocking, self._serve())
        try:
            while handover := self._next_attempt(call):
                call.started, call.reply = True, None
                call.reply = reply = handover.make_sync(execute)
                with self._lock:  # so that the last to leave is also the last to report
                    handover.report(reply)
                    # The last to leave waits for the batch to end, unless the run is being ended.
                    may_leave = len(self._running) > 1 or self.halted
                    if may_leave and is_final(call, self._toolbox.settings):
                        self._running.remove(call)
                        return Answer(reply, None, True)
        except BaseException:
            self.abandon(call)
            raise
        finally:
            self._running.discard(call)
        if not self._running and all(one.answer for one in reversed(self.calls)):
            self._serving.result()
        assert call.answer is not None
        return call.answer

    def _next_attempt(self, call: TurnCall) -> Handover | None:
        while True:
            changed = call.changed_sync()  # first, so that no change falls between look and wait
            if call.answer is not None:
                return None
            if self._failure is not None:
                raise self._failure
            if (handover := call.handover) is not None and handover.take():
                if not self.halted:
                    return handover
                handover.report(Reply(failure=NOT_RUN))
            changed.acquire()

    async def _serve(self) -> None:
        try:
            tools = stand_ins(self.calls, needs_thread=_needs_own_thread)
            batch = await self._open(tools)
        except Exception as error:
            self._failure = error
        else:
            await self._done.wait()
            await batch.__aexit__(None, None, None)
        finally:
            self._let_go()
            for call in self.calls:
                call.wake()
            if (on_end := self.on_end) is not None:
                self.on_end = None
                on_end()

    def _answered(self, call: TurnCall) -> None:
        super()._answered(call)
        if self._feeder is not None and not self._feeder.unanswered:
            self._done.set()
        call.wake()


def _needs_own_thread(call: TurnCall) -> bool:
    """Whether the batch may have to leave an attempt behind, or may make several at once."""
    return bool(call.references or call.tool.hedged or call.tool.options.get("timeout"))
