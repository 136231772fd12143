"""Sends a running call's progress to its workflow, from where the client reads it.

Each report is a signal, which stays in the history. So messages are gathered, reports grow rarer
the longer a call runs, and the workflow says how many one call may send.
"""

import asyncio
from collections import deque
from contextlib import suppress
from datetime import timedelta
from time import monotonic
from typing import Any

from temporalio.client import WorkflowHandle
from temporalio.service import RPCError

from toolweave.lowlevel import AssignedCall, Progress, shorten

from ._codec import pack
from ._messages import ProgressReport

_KEPT = 10
"""The messages in one report. Earlier ones are dropped."""
_LENGTH = 200
_INTERVAL = 0.25
_RPC_TIMEOUT = timedelta(seconds=2)


class ProgressSender:
    """One call's reports. Call `add` on the event loop, and `close` when the call has ended."""

    def __init__(self, workflow: WorkflowHandle[Any, Any], call: AssignedCall, most: int) -> None:
        self._workflow, self._call, self._left = workflow, call, most
        self._unsent: deque[Progress] = deque(maxlen=_KEPT)
        self._began = monotonic()
        self._closing = asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    def add(self, progress: Progress) -> None:
        """Have this sent, at once if nothing has been lately."""
        message, done, total = progress
        self._unsent.append((shorten(message, _LENGTH), _number(done), _number(total)))
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._send())

    async def close(self) -> None:
        """Send what is left, so that it reaches the workflow before the call's outcome does."""
        self._closing.set()
        if self._task is not None:
            with suppress(asyncio.CancelledError):  # the call has ended, and its outcome must too
                await self._task

    async def _send(self) -> None:
        while self._unsent and self._left:
            self._left -= 1
            report = ProgressReport(self._call.position, self._call.item, tuple(self._unsent))
            self._unsent.clear()
            with suppress(RPCError):  # progress is not worth failing a call for
                await self._workflow.signal("progress", pack(report), rpc_timeout=_RPC_TIMEOUT)
            with suppress(TimeoutError):
                async with asyncio.timeout(max(_INTERVAL, (monotonic() - self._began) / 20)):
                    await self._closing.wait()


def _number(value: Any) -> float | None:
    """Whatever a tool passed, the workflow must be able to read it."""
    try:
        return None if value is None else float(value)
    except (TypeError, ValueError, OverflowError):
        return None
