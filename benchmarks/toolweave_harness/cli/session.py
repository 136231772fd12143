"""One `toolweave run`: a turn, then rounds of approval while there is someone to answer."""

import asyncio
import json
import signal
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import anyio.to_thread

from toolweave import Decision, Orchestrator, Request, ResumeOptions
from toolweave_adapters import Adapter, Turn
from toolweave_adapters._providers.detect import FORMATS
from toolweave_adapters._providers.paused import PausedTurn

from ..files import InputError
from .saved import SavedTurn

_ANSWER_TYPES = ("function_call_output", "custom_tool_call_output")


@dataclass
class Session:
    """Attributes:
    decide: Gives None to leave a request, and those after it, pending. It may block.
    turn: The latest state of the turn, which is there to print even after Ctrl-C.
    """

    options: ResumeOptions
    decide: Callable[[Request], Decision | None] | None
    turn: Turn | None = None

    async def run(self, orchestrator: Orchestrator, saved: SavedTurn, key: str | None) -> None:
        saved.calls(orchestrator)  # a fault anywhere in the file is found before any call runs
        adapter = saved.format(orchestrator)
        batch = adapter.start(saved.source, key=key, **self.options)
        try:
            async with batch:
                pass
        except ValueError as error:
            raise InputError(f"--key {key}: {error}" if key else str(error)) from None
        except anyio.get_cancelled_exc_class():
            self.turn = batch.turn
            raise
        self.turn = batch.turn
        await self._settle(adapter)

    async def resume(self, orchestrator: Orchestrator, batch_id: str) -> None:
        stored = await orchestrator.journal.load(batch_id)
        if "pause" not in stored:
            raise InputError(f"the journal has no paused batch '{batch_id}'")
        try:
            name = PausedTurn.loads(json.loads(stored["pause"])["attachment"]).format
        except ValueError as error:
            raise InputError(f"batch '{batch_id}' cannot be resumed here: {error}") from None
        adapter = next(one for one in FORMATS.values() if one.__name__ == name)(orchestrator)
        try:
            self.turn = await adapter.resume(batch_id, {}, **self.options)
        except PermissionError as error:
            raise InputError(f"{error}; give the same --caller") from None
        except TimeoutError:
            raise InputError(f"another process is still running batch '{batch_id}'") from None
        except ValueError as error:
            raise InputError(str(error)) from None
        await self._settle(adapter)

    async def _settle(self, adapter: Adapter) -> None:
        assert self.turn is not None
        while self.turn.pending and self.decide is not None:
            decisions = await anyio.to_thread.run_sync(
                self._ask, self.turn.pending, abandon_on_cancel=True
            )
            if decisions:
                # If this is interrupted, "not run yet" may no longer be true of any call.
                batch_id, self.turn = self.turn.results.id, None
                self.turn = await adapter.resume(batch_id, decisions, **self.options)

    def _ask(self, pending: Sequence[Request]) -> dict[Any, Decision]:
        assert self.decide is not None
        decisions = {}
        for request in pending:
            if (decision := self.decide(request)) is None:
                self.decide = None
                break
            where = request.position if request.item is None else (request.position, request.item)
            decisions[where] = decision
        return decisions


def stop_on_sigterm() -> None:
    """Have SIGTERM cancel this task, as Ctrl-C does.

    With a handler on the loop, every signal wakes it. Without one, a Ctrl-C that lands just as the
    loop goes to sleep is not seen.
    """
    task = asyncio.current_task()
    assert task is not None
    with suppress(NotImplementedError, RuntimeError):  # on Windows, or off the main thread
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)


def result_messages(turn: Turn) -> list[Any]:
    """The turn's messages without the assistant's own."""
    return [
        message
        for message in turn.messages
        if message.get("role") in ("tool", "user") or message.get("type") in _ANSWER_TYPES
    ]
