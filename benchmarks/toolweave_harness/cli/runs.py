"""One `toolweave run`: a turn or a script, then rounds of approval while someone answers."""

import asyncio
import signal
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import anyio

from toolweave import Decision, Decisions, Orchestrator, Request, ResumeOptions
from toolweave.lowlevel import read_pause
from toolweave_adapters import Adapter, Turn
from toolweave_adapters._common.script_names import RUN_SCRIPT
from toolweave_adapters._providers.detect import FORMATS
from toolweave_adapters._providers.paused import PausedTurn

from ..files import InputError
from ..saved_turn import SavedTurn
from ..terminal import note, print_json, print_text, printable

if TYPE_CHECKING:
    from toolweave_adapters.scripts import Outcome

Decide = Callable[[Request], Decision | None]
"""Gives None to leave a request, and those after it, pending. It may block."""

_ANSWER_TYPES = ("function_call_output", "custom_tool_call_output")


class Run(ABC):
    """Keeps its latest state, so that there is something to print even after Ctrl-C.

    Attributes:
        id: Names it to `--resume`. Empty while what has happened is not known.
        pending: The calls that wait for approval.
    """

    id = ""
    pending: Sequence[Request] = ()

    def __init__(self, options: ResumeOptions) -> None:
        self._options = options

    @abstractmethod
    async def resume(self, id: str, decisions: Decisions) -> None: ...

    @abstractmethod
    def show(self, history: bool) -> bool:
        """Print the results, and what a reader of them might miss. True if all went well."""

    async def settle(self, decide: Decide) -> None:
        """Resume until nothing is pending, or a request is left undecided."""
        answered_all = True
        while self.pending and answered_all:
            decisions = await _in_daemon_thread(partial(_ask, decide, self.pending))
            answered_all = len(decisions) == len(self.pending)
            if decisions:
                # If this is interrupted, "not run yet" may no longer be true of any call.
                id, self.id = self.id, ""
                await self.resume(id, decisions)


class TurnRun(Run):
    _turn: Turn

    def __init__(self, adapter: Adapter, options: ResumeOptions) -> None:
        super().__init__(options)
        self._adapter = adapter

    @classmethod
    def of(cls, saved: SavedTurn, orchestrator: Orchestrator, options: ResumeOptions) -> "TurnRun":
        calls = saved.calls(orchestrator)  # a fault anywhere in the file is found before any call
        scripts = RUN_SCRIPT in {call.name for call in calls} - orchestrator.tools.keys()
        with _needing_an_extra():
            return cls(saved.format(orchestrator, scripts=scripts), options)

    async def start(self, saved: SavedTurn, key: str | None) -> None:
        batch = self._adapter.start(saved.source, key=key, **self._options)
        try:
            with _keyed(key):
                async with batch:
                    pass
        except anyio.get_cancelled_exc_class():
            self._keep(batch.turn)
            raise
        self._keep(batch.turn)

    async def resume(self, id: str, decisions: Decisions) -> None:
        self._keep(await self._adapter.resume(id, decisions, **self._options))

    def _keep(self, turn: Turn) -> None:
        self._turn, self.id, self.pending = turn, turn.results.id, turn.pending

    def show(self, history: bool) -> bool:
        turn = self._turn
        print_json([message for message in turn.messages if history or _is_answer(message)])
        if turn.cut_off is not None:
            note(printable(f"The turn was cut off ({turn.cut_off}), so no write ran."), "yellow")
        if not turn.results:
            note("The turn has no tool calls.")
        if (failed := sum(not result.ok for result in turn.results)) and not turn.pending:
            note(f"{failed:,} of {len(turn.results):,} calls did not succeed.", "yellow")
        return not failed


class ScriptRun(Run):
    _outcome: "Outcome"

    def __init__(self, orchestrator: Orchestrator, options: ResumeOptions) -> None:
        super().__init__(options)
        with _needing_an_extra():
            from toolweave_adapters.scripts import Session
        self._session = Session(orchestrator)

    async def start(self, code: str, key: str | None) -> None:
        try:
            with _keyed(key):
                await self._session.run(code, key=key, **self._options)
        finally:
            self._keep()

    async def resume(self, id: str, decisions: Decisions) -> None:
        try:
            await self._session.resume(id, decisions, **self._options)
        finally:
            self._keep()

    def _keep(self) -> None:
        if (outcome := self._session.last) is not None:
            self._outcome, self.id, self.pending = outcome, outcome.id, outcome.pending

    def show(self, history: bool) -> bool:
        outcome = self._outcome
        columns = (printable(part, lines=True) for part in outcome.output.split("\t"))
        print_text("\t".join(columns))
        if outcome.value is not None:
            print_json(outcome.value)
        if (error := outcome.error) is not None:
            note(" ".join(filter(None, (error.message, error.suggestion))), "yellow")
        if outcome.writes and not outcome.ok:
            note("\n  ".join(["These writes took effect:", *outcome.writes]))
        return outcome.ok


async def reopen(orchestrator: Orchestrator, id: str, options: ResumeOptions) -> Run:
    """The paused turn or script, with no decision made yet."""
    run: Run
    pause: Mapping[str, Any] = {}
    try:
        with suppress(LookupError):  # it has not the form of an id
            pause = await read_pause(orchestrator, id)
        if not pause:
            raise LookupError(f"the journal has no paused batch '{id}'")
        if pause.get("driver") == RUN_SCRIPT and pause["attachment"] is None:
            run = ScriptRun(orchestrator, options)
        else:
            name = PausedTurn.loads(pause["attachment"]).format
            adapter = next(one for one in FORMATS.values() if one.__name__ == name)
            run = TurnRun(adapter(orchestrator), options)
        await run.resume(id, {})
    except LookupError as error:
        raise InputError(str(error)) from None
    except PermissionError as error:
        raise InputError(f"{error}; give the same --caller") from None
    except TimeoutError:
        raise InputError(f"another process is still running batch '{id}'") from None
    except ValueError as error:
        raise InputError(f"batch '{id}' cannot be resumed here: {error}") from None
    return run


def stop_on_sigterm() -> None:
    """Have SIGTERM cancel this task, as Ctrl-C does.

    With a handler on the loop, every signal wakes it. Without one, a Ctrl-C that lands just as the
    loop goes to sleep is not seen.
    """
    task = asyncio.current_task()
    assert task is not None
    with suppress(NotImplementedError, RuntimeError):  # on Windows, or off the main thread
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)


async def _in_daemon_thread(ask: Callable[[], Decisions]) -> Decisions:
    """Ctrl-C must not wait for the prompt, and anyio's threads are daemons only from 4.17."""
    answer: Future[Decisions] = Future()

    def work() -> None:
        answer.set_running_or_notify_cancel()
        try:
            answer.set_result(ask())
        except BaseException as error:
            answer.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return await asyncio.wrap_future(answer)


def _ask(decide: Decide, pending: Sequence[Request]) -> dict[Any, Decision]:
    decisions = {}
    for request in pending:
        if (decision := decide(request)) is None:
            break
        decisions[request.key] = decision
    return decisions


def _is_answer(message: Any) -> bool:
    return message.get("role") in ("tool", "user") or message.get("type") in _ANSWER_TYPES


@contextmanager
def _keyed(key: str | None) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise InputError(f"--key {key}: {error}" if key else str(error)) from None


@contextmanager
def _needing_an_extra() -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise InputError(str(error)) from None
