"""Plain worker processes, for tools that would otherwise hold the interpreter lock."""

import os
import signal
import sys
import weakref
from collections import defaultdict, deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import anyio
from anyio.lowlevel import RunVar

from toolweave import ToolError
from toolweave_adapters.sandbox._code import Code, collect
from toolweave_adapters.sandbox._process import Process, Runner, describe_exit, parent_and_session


class Workers(Runner):
    """Runs tools in reusable processes, so that CPU-bound calls use several cores.

    Nothing is confined: a worker has the application's files, network and environment. For example:
    `tool(count_primes, sandbox=Workers(processes=4))`.

    Workers start when first needed, and a forked child starts its own. Each keeps its module's
    globals between calls, and the environment that it started with. What it prints goes to standard
    error. `processes` counts the calls of one event loop. The wait for a free worker is part of a
    call's `timeout`, unless the tool has `limit=Limit(concurrency=workers.processes)`.

    Args:
        processes: How many calls run at once. The default is the number of usable cores.
    """

    def __init__(self, processes: int | None = None) -> None:
        super().__init__()
        if processes is not None and type(processes) is not int:
            raise TypeError(f"processes is a whole number, not {processes!r}.")
        if processes is not None and processes < 1:
            raise ValueError(f"processes must be at least 1, not {processes}.")
        self.processes = processes or _cores()
        self._slots: RunVar[anyio.Semaphore] = RunVar("slots")
        # A deque is safe in threads without a lock, which a fork could copy while it was held.
        self._idle: deque[_Worker] = deque()
        weakref.finalize(self, _stop_all, self._idle)

    def close(self) -> None:
        """End the idle workers. A later call starts a new one."""
        _stop_all(self._idle)

    def _collect(self, module: str) -> Code:
        if os.name != "posix":
            raise OSError("worker processes need Linux, macOS or another POSIX system.")
        return collect(module, imports=False)

    def _start(self, code: Code) -> "_Worker":
        return _Worker()

    @asynccontextmanager
    async def _lend(self, code: Code) -> AsyncIterator[Process]:
        if (slots := self._slots.get(None)) is None:
            self._slots.set(slots := anyio.Semaphore(self.processes))
        async with slots:
            worker = self._take() or _Worker()
            try:
                yield worker
            except BaseException:
                await worker.stop()
                raise
            self._idle.append(worker)

    def _take(self) -> "_Worker | None":
        with suppress(IndexError):
            while worker := self._idle.pop():
                if not worker.inherited and worker.popen.poll() is None:
                    return worker
                worker.close()
        return None


class _Worker(Process):
    def __init__(self) -> None:
        # What a tool prints goes to standard error: standard output may carry a protocol.
        super().__init__([sys.executable, "-P"], {}, stdout=2)

    def exit_error(self) -> ToolError:
        return ToolError(describe_exit(self.popen.returncode), outcome_unknown=True)

    def kill(self) -> bool:
        # The worker dies last: until then it adopts every orphan, so none can slip away.
        self.popen.send_signal(signal.SIGSTOP)
        descendants = _descendants(self.popen.pid)
        for pid in descendants:
            try:
                os.kill(pid, signal.SIGKILL)
            except ProcessLookupError:
                pass
            except PermissionError:
                descendants = descendants - {pid}
        if descendants:
            return False
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.popen.pid, signal.SIGKILL)
        return self.popen.poll() is not None


def _descendants(worker: int) -> set[int]:
    """The living processes that a worker started. Only Linux says; elsewhere its group must do."""
    children = defaultdict(list)
    for pid in filter(str.isdigit, os.listdir("/proc") if sys.platform == "linux" else ()):
        if process := parent_and_session(pid):
            parent, session = process
            children[worker if session == worker else parent].append(int(pid))
    found, queue = set(), [worker]
    while queue:
        found.add(member := queue.pop())
        queue += children.pop(member, ())
    return found - {worker}


def _stop_all(idle: deque[_Worker]) -> None:
    with suppress(IndexError):
        while True:
            idle.pop().stop_now()


def _cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
