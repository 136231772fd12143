"""The Monty processes that all running scripts share, on every event loop, and their limit.

The rules:

* A pool has at most `SIZE` processes. Whoever needs one while all are taken waits in line.
* At most half of them are *kept* by scripts that wait for a tool. Any other script gives its
  process back before it waits. So the rest are always held by work that needs nothing else in order
  to end, and a tool may itself run a script, at any depth, without deadlock.
* When the last running script ends, so do the processes. There is nothing for the user to close.
"""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import ClassVar

import anyio
from pydantic_monty import Monty, MontySession, OSPolicy, ResourceLimits

from toolweave.lowlevel import current_runtime

from ._limits import Stopped

SIZE = 16
_LONGEST_WAIT = 60
# The host answers these, so that it can give the same answers again.
_OS_POLICY: OSPolicy = {"datetime": "call_host", "sleep": "call_host", "random_start": "call_host"}


class Pool:
    """Monty's own pool, with a wait for a process that does not block the event loop."""

    # Monty's client starts threads of its own once, and in a forked child waits for them forever.
    _first_process: ClassVar[int | None] = None

    def __init__(self) -> None:
        # Reentrant, since the garbage collector may end a script whose loop was closed.
        self._lock = threading.RLock()
        self._exit = ExitStack()
        self._scripts = 0
        self._taken = 0
        self._kept = 0
        self._line: dict[Callable[[], None], None] = {}

    @contextmanager
    def serving(self, processes: int, longest_step: float | None) -> Iterator[None]:
        """Keep the pool open for one script. The arguments count if it is the only one.

        Args:
            processes: How many start at once, in the background.
            longest_step: The seconds after which a process that has not answered is killed.
        """
        Pool._first_process = Pool._first_process or os.getpid()
        if Pool._first_process != os.getpid():
            raise RuntimeError(
                "scripts cannot run in a process that was forked after its parent ran one; "
                "fork first, or start processes with multiprocessing's 'spawn'"
            )
        with self._lock, _starting():
            if not self._scripts:
                self._monty = self._exit.enter_context(
                    Monty(min_processes=processes, max_processes=SIZE, request_timeout=longest_step)
                )
            self._scripts += 1
        try:
            yield
        finally:
            with self._lock:
                self._scripts -= 1
                if not self._scripts:
                    self._exit.close()

    async def take(self, limits: ResourceLimits, held: ExitStack) -> MontySession:
        """An empty interpreter, which goes back to the pool when `held` closes."""
        await self._wait_for_turn()
        held.callback(self._give_back)
        checkout = self._monty.checkout(
            limits={**limits, "max_suspensions": 2**31},  # the host counts, with a clearer error
            os_policy=_OS_POLICY,
            assert_message_annotations=False,
        )
        with _starting():
            return held.enter_context(checkout)

    def keep(self) -> bool:
        """Whether a script may keep its process while it waits. If so, `unkeep` must follow."""
        with self._lock:
            may = self._kept < SIZE // 2
            self._kept += may
        return may

    def unkeep(self) -> None:
        with self._lock:
            self._kept -= 1

    async def _wait_for_turn(self) -> None:
        with self._lock:
            if self._taken < SIZE:
                self._taken += 1
                return
            loop = current_runtime()
            turn = loop.signal()
            wake = partial(loop.call, turn.set)
            self._line[wake] = None
        try:
            with anyio.move_on_after(_LONGEST_WAIT):
                await turn.wait()
                return
            raise Stopped("rate_limited", f"No interpreter was free for {_LONGEST_WAIT} seconds.")
        except BaseException:
            with self._lock:
                if self._line.pop(wake, True):  # its turn came in the meantime
                    self._give_back()
            raise

    def _give_back(self) -> None:
        with self._lock:
            if not self._line:
                self._taken -= 1
                return
            wake = next(iter(self._line))
            del self._line[wake]
        wake()


@contextmanager
def _starting() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:  # the system is out of processes or of file descriptors
        cause = str(error).rpartition(": ")[2]
        raise Stopped("script_error", f"No interpreter could be started: {cause}") from None
