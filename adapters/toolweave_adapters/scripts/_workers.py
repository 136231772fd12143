"""The Monty processes of one script, driven without blocking the event loop.

Between two calls a script usually computes for microseconds, and handing each such step to a
thread costs more than all the rest of a call. So a script starts on a *quick* worker, whose steps
run on the event loop, and which is killed if one takes more than 40 ms. `TooSlow` then tells the
caller to start over on a *patient* worker, whose steps run in a thread. Starting over repeats no
call, because the script is deterministic and is given the replies that it had before.

No process outlives its script or serves two, so there is nothing to close or share.
"""

import os
import signal
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack, asynccontextmanager, suppress
from functools import cache, partial
from importlib.resources import files
from queue import SimpleQueue
from typing import Any, ClassVar, TypeVar

import anyio
import anyio.lowlevel
import anyio.to_thread
from pydantic_monty import (
    NOT_HANDLED,
    Monty,
    MontyCrashedError,
    MontySession,
    OSPolicy,
    ResourceLimits,
)

from toolweave.lowlevel import current_runtime

from ._limits import Stopped

T = TypeVar("T")

_LONGEST_QUICK_STEP = 0.04
# Once its steps have held the loop for longer than this in all, a quick worker gets a thread too.
_LOOP_SECONDS, _LOOP_SECONDS_PER_STEP = 0.1, 0.0005
_YIELD_AFTER = 0.002
_LONGEST_CODE_ON_LOOP = 4000
# The host answers these, so that it can give the same answers again.
_OS_POLICY: OSPolicy = {"datetime": "call_host", "sleep": "call_host", "random_start": "call_host"}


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
    """One interpreter. Make every request to it through `step`."""

    session: MontySession

    def __init__(self, patient: bool) -> None:
        self._patient = patient
        self._thread = _Thread() if patient else None
        self._pid: int | None = None
        self._exit = ExitStack()
        self._allowance = _LOOP_SECONDS
        self._since_yield = 0.0

    async def step(self, request: Callable[..., T], *arguments: Any) -> T:
        """Make one request, such as `snapshot.resume`, and wait for the worker's answer."""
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

    async def install(self, module: str, code: str) -> None:
        """Run `code`, which may import `_inside/<module>.py` under the name `_tw_<module>`."""

        def read(*, name: str, args: tuple[Any, ...], **_: Any) -> Any:
            wanted = name == "Path.read_text" and str(args[0]) == f"/_tw_{module}.py"
            return _source_of(module) if wanted else NOT_HANDLED

        await self.step(partial(self.session.feed_run, code, os=read))

    def kill(self) -> None:
        """End the process. A request in progress raises `MontyCrashedError`."""
        pid, self._pid = self._pid, None
        if pid is not None:
            with suppress(OSError):
                os.kill(pid, getattr(signal, "SIGKILL", signal.SIGTERM))

    def _open(self, pool: Monty, limits: ResourceLimits) -> None:
        checkout = pool.checkout(
            limits=limits, os_policy=_OS_POLICY, assert_message_annotations=False
        )
        try:
            self.session = self._exit.enter_context(checkout)
        except RuntimeError as error:  # the system is out of processes or of file descriptors
            cause = str(error).rpartition(": ")[2]
            raise Stopped("script_error", f"No interpreter could be started: {cause}") from None
        self._pid = self.session.worker_pid

    def _close(self) -> None:
        if self._thread is not None:
            if self._thread.busy:
                self.kill()  # so that the thread ends at once
            self._thread.close()
        self._exit.close()


class Workers(ExitStack):
    """Starts processes as they are needed. Leaving the `with` block ends them all."""

    # Monty's client starts threads of its own once, and in a forked child waits for them forever.
    _first_process: ClassVar[int | None] = None

    def __init__(self) -> None:
        super().__init__()
        Workers._first_process = Workers._first_process or os.getpid()
        if Workers._first_process != os.getpid():
            raise RuntimeError(
                "scripts cannot run in a process that was forked after its parent ran one; "
                "fork first, or start processes with multiprocessing's 'spawn'"
            )
        self._pools: dict[bool, Monty] = {}

    async def run(
        self, work: Callable[[Worker], Awaitable[T]], limits: ResourceLimits, patient: bool = False
    ) -> T:
        """Do `work` on a quick worker, and again on a patient one if it proves too slow."""
        if not patient:
            with suppress(TooSlow):
                async with self._checkout(False, limits) as worker:
                    return await work(worker)
        async with self._checkout(True, limits) as worker:
            return await work(worker)

    @asynccontextmanager
    async def _checkout(self, patient: bool, limits: ResourceLimits) -> AsyncIterator[Worker]:
        if patient not in self._pools:
            pool = Monty(
                min_processes=0,
                max_processes=2,  # the script and its scout
                request_timeout=None if patient else _LONGEST_QUICK_STEP,
            )
            self._pools[patient] = self.enter_context(pool)
        worker = Worker(patient)
        try:
            await worker.step(worker._open, self._pools[patient], limits)
            yield worker
        finally:
            worker._close()


async def off_loop_if_long(code: str, work: Callable[[], T]) -> T:
    """Do `work`, which takes time in proportion to the length of `code`."""
    if len(code) < _LONGEST_CODE_ON_LOOP:
        return work()
    return await anyio.to_thread.run_sync(work, abandon_on_cancel=True)


@cache
def _source_of(module: str) -> str:
    return files(__package__).joinpath("_inside", f"{module}.py").read_text("utf-8")
