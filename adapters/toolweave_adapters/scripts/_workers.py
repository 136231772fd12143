"""The interpreters of one script, driven without blocking the event loop.

Between two calls a script usually computes for microseconds, and handing each such step to a
thread costs more than all the rest of a call. So a script starts on a *quick* worker, whose steps
run on the event loop, and which is killed if one takes more than 40 ms. `TooSlow` then tells the
caller to start over on a *patient* worker, whose steps run in a thread. Starting over repeats no
call, because the script is deterministic and is given the replies that it had before.

Each kind has a pool of its own, so scripts that compute for long do not hold up the others.
"""

import os
import re
import signal
import threading
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack, suppress
from functools import cache, partial
from importlib.resources import files
from queue import SimpleQueue
from typing import Any, TypeVar

import anyio
import anyio.lowlevel
import anyio.to_thread
from pydantic_monty import NOT_HANDLED, MontyCrashedError, MontySession, ResourceLimits

from toolweave.lowlevel import current_runtime

from ._pool import Pool

T = TypeVar("T")
Printed = Callable[[str, str], None]

_LONGEST_QUICK_STEP = 0.04
# Once its steps have held the loop for longer than this in all, a quick worker gets a thread too.
_LOOP_SECONDS, _LOOP_SECONDS_PER_STEP = 0.1, 0.0005
_YIELD_AFTER = 0.005  # as long as Python lets a thread hold the GIL
_LONGEST_CODE_ON_LOOP = 4000
_LARGEST_QUICK_IMAGE = 2_000_000
_MODULE_PATH = re.compile(r"/_tw_(helpers|regex|dates|scout)\.py")
_MOST_IMAGES = 32
_IMAGES: dict[tuple[object, ...], bytes] = {}
_QUICK_POOL, _PATIENT_POOL = Pool(), Pool()


class TooSlow(Exception):
    """The work does not belong on the event loop."""


class _Thread:
    """Makes requests one at a time. anyio's threads cost three times as much for each."""

    def __init__(self) -> None:
        self._loop = current_runtime()
        self._work: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="toolweave-script", daemon=True)
        self._thread.start()
        self.busy = False

    async def run(self, request: Callable[..., T], *arguments: Any) -> T:
        done = self._loop.signal()
        values: list[T] = []
        errors: list[BaseException] = []

        def work() -> None:
            try:
                values.append(request(*arguments))
            except BaseException as error:
                errors.append(error)
            self.busy = False
            self._loop.call(done.set)

        self.busy = True
        self._work.put(work)
        await done.wait()
        if errors:
            raise errors.pop()
        return values[0]

    def close(self) -> None:
        self._work.put(None)
        self._thread.join()

    def _serve(self) -> None:
        while work := self._work.get():
            work()


class Worker:
    """One interpreter. Make every request to it through `step`.

    Attributes:
        printed: Is given what the running program prints.
    """

    session: MontySession

    def __init__(self, patient: bool, limits: ResourceLimits) -> None:
        self._patient, self._limits = patient, limits
        self._pool = _PATIENT_POOL if patient else _QUICK_POOL
        self._thread: _Thread | None = None
        self._pid: int | None = None
        self._held = ExitStack()
        self._allowance = _LOOP_SECONDS
        self._since_yield = 0.0
        self._dump: bytes | None = None  # of a program that gave its process back to wait
        self._is_kept = False
        self.printed: Printed = lambda stream, text: None

    async def open(self) -> None:
        self.session = await self._pool.take(self._limits, self._held)
        self._pid = self.session.worker_pid
        self._thread = _Thread() if self._patient else None

    def close(self) -> None:
        self._stop_keeping()
        if self._thread is not None:
            self.kill()  # a busy thread ends at once, and a large heap need not be freed
            self._thread.close()
        self._thread = self._pid = None
        self._held.close()

    async def step(self, request: Callable[..., T], *arguments: Any) -> T:
        """Make one request, such as `session.dump`, and wait for the worker's answer."""
        try:
            if self._thread is not None:
                return await self._thread.run(request, *arguments)
            if self._since_yield > _YIELD_AFTER:
                self._since_yield = 0.0
                await anyio.lowlevel.checkpoint()
            began = time.perf_counter()
            answer = request(*arguments)
        except MontyCrashedError as error:
            if error.timed_out and not self._patient:
                raise TooSlow from None
            raise
        took = time.perf_counter() - began
        self._since_yield += took
        self._allowance += _LOOP_SECONDS_PER_STEP - took
        if self._allowance < 0:
            self._thread = _Thread()
        return answer

    async def run(self, code: str) -> None:
        """Run code of our own, which may import `_inside/<module>.py` as `_tw_<module>`."""
        await self.step(partial(self.session.feed_run, code, os=_read_module))

    async def set_up(self, code: str) -> None:
        """`run`, as the first thing that the worker does. Its image loads faster than it runs."""
        key = (code, *self._limits.items())  # an image carries its limits
        if (image := _IMAGES.get(key)) is not None:
            await self.load(image)
            return
        await self.run(code)
        if len(_IMAGES) >= _MOST_IMAGES:
            _IMAGES.clear()
        _IMAGES[key] = await self.step(self.session.dump)

    async def import_modules(self, names: Sequence[str]) -> None:
        if names:
            await self.run(f"import {', '.join(names)}")

    async def load(self, image: bytes) -> None:
        """Take on the variables in a dump of a session."""
        if len(image) > _LARGEST_QUICK_IMAGE and not self._patient:
            raise TooSlow
        await self.step(self.session.load_session, image)

    async def start(self, text: str) -> Any:
        """Run a program up to its first question, and give Monty's snapshot there."""
        return await self.step(partial(self.session.feed_start, text, print_callback=self.printed))

    async def go_on_from(self, dump: bytes) -> Any:
        """Take on a suspended program, and give its snapshot."""
        load = partial(self.session.load_snapshot, dump, print_callback=self.printed)
        return await self.step(load)

    async def rest(self, at: Any) -> None:
        """The program is about to wait at this snapshot, for who knows how long."""
        if self._is_kept or self._dump is not None:
            return
        self._is_kept = self._pool.keep()
        if not self._is_kept:
            self._dump = await self.step(at.dump)
            self.close()

    async def resume(self, at: Any, result: Any) -> Any:
        """Answer the question at this snapshot, whether or not the program rested there."""
        self._stop_keeping()
        if self._dump is not None:
            await self.open()
            at, self._dump = await self.go_on_from(self._dump), None
        return await self.step(at.resume, result)

    def kill(self) -> None:
        """End the process. A request in progress raises `MontyCrashedError`."""
        pid, self._pid = self._pid, None
        if pid is not None:
            with suppress(OSError):
                os.kill(pid, getattr(signal, "SIGKILL", signal.SIGTERM))

    def _stop_keeping(self) -> None:
        if self._is_kept:
            self._is_kept = False
            self._pool.unkeep()


class Workers(ExitStack):
    """Lends workers to one script and its scout, from `start` until the `with` block ends."""

    _patient = False

    def start(self) -> None:
        """Have a process for the script and one for its scout start up, while the text is read."""
        self.enter_context(_QUICK_POOL.serving(2, _LONGEST_QUICK_STEP))

    async def run(self, work: Callable[[Worker], Awaitable[T]], limits: ResourceLimits) -> T:
        """Do `work` on a quick worker. If it proves too slow, it and all later work is patient."""
        worker = Worker(self._patient, limits)
        try:
            await worker.open()
            return await work(worker)
        except TooSlow:
            if not self._patient:
                self.enter_context(_PATIENT_POOL.serving(0, None))
                self._patient = True
        finally:
            worker.close()
        return await self.run(work, limits)


async def off_loop_if_long(code: str, work: Callable[[], T]) -> T:
    """Do `work`, which takes time in proportion to the length of `code`."""
    if len(code) < _LONGEST_CODE_ON_LOOP:
        return work()
    return await anyio.to_thread.run_sync(work, abandon_on_cancel=True)


def _read_module(*, name: str, args: tuple[Any, ...], **_: Any) -> Any:
    module = name == "Path.read_text" and _MODULE_PATH.fullmatch(str(args[0]))
    return _source_of(module[1]) if module else NOT_HANDLED


@cache
def _source_of(module: str) -> str:
    return files(__package__).joinpath("_inside", f"{module}.py").read_text("utf-8")
