"""A conversation's scripts, which share their variables."""

import json
from collections.abc import AsyncIterable, Callable
from dataclasses import asdict
from typing import Any, Self, Unpack, cast

import anyio

from toolweave import Decisions, Event, Orchestrator, ResumeOptions, RunOptions
from toolweave.lowlevel import identity_of, run_blocking

from ._calls import key_of
from ._limits import ScriptLimits
from ._marks import Marks
from ._outcome import Outcome
from ._run import ScriptRun, SessionData
from ._state import State

_DEFAULT_LIMITS = ScriptLimits()


class Session:
    """Runs the scripts of one conversation, one after another. Their variables carry over.

    Between scripts a session is only data: it holds no process, and needs no closing. It belongs to
    the `caller` of its first script.

    Args:
        orchestrator: Whose tools the scripts call.
        final_answer: Let a script end the task by calling `final_answer(text)`.
        limits: What each script may use.

    Example:
        ```python
        session = Session(orchestrator)
        outcome = await session.run("for id in [7, 8]: print(get_order(id))", caller=ann)
        print(outcome.output, outcome.error)
        ```
    """

    def __init__(
        self,
        orchestrator: Orchestrator,
        *,
        final_answer: bool = False,
        limits: ScriptLimits = _DEFAULT_LIMITS,
    ) -> None:
        self._data = SessionData(limits, final_answer)
        self.orchestrator = orchestrator
        self._lock = anyio.Lock(fast_acquire=True)
        # Empty until the first script. The identity is None for no caller.
        self._owner: tuple[str | None, ...] = ()
        self._caller: Any = None

    @property
    def last(self) -> Outcome | None:
        """The outcome of the latest script, even if the task that ran it was cancelled."""
        return self._data.last

    async def run(
        self,
        code: str | AsyncIterable[str],
        *,
        on_event: Callable[[Event], None] | None = None,
        **options: Unpack[RunOptions],
    ) -> Outcome:
        """Run a script. Whatever is wrong with it is in the outcome, and is not raised.

        Args:
            code: The script, or its pieces as the model writes them. Reads then start at once, and
                the script itself when the pieces end. If they raise `TurnCutOff`, it never does.
            on_event: Called with each `Event` of the script's calls.
            options: Those of `Orchestrator.run`.

        Raises:
            PermissionError: The session is another caller's.
            ValueError: `key` was used for another script.
        """
        if not isinstance(code, str | AsyncIterable):
            raise TypeError(f"a script is text, not {type(code).__name__}")
        async with self._lock:
            return await self._begin(options, on_event).run(code)

    async def resume(
        self,
        id: str,
        decisions: Decisions,
        *,
        on_event: Callable[[Event], None] | None = None,
        **options: Unpack[ResumeOptions],
    ) -> Outcome:
        """Go on with a paused script. The outcome is that of the whole script, from its first line.

        A new session can do this, in any process that shares the journal, and takes on the paused
        one's variables. Once a script that may hold a secret has finished, a second resume gives
        only its outcome.

        Args:
            id: The `id` of the paused outcome.
            decisions: On some or all of its `pending` calls, as for `Orchestrator.resume`.
            on_event: As for `run`.
            options: Those of `Orchestrator.resume`.

        Raises:
            LookupError: The journal has no such script.
            PermissionError: The script or the session is another caller's.
            ValueError: A decision is on a call that did not ask for approval.
        """
        keyed = {key_of(key) if type(key) is int else key: one for key, one in decisions.items()}
        async with self._lock:
            run = self._begin(cast(RunOptions, options), on_event)
            return await run.run(None, (id, keyed))

    def run_sync(self, code: str, **options: Unpack[RunOptions]) -> Outcome:
        """`run`, for a thread with no event loop."""
        return run_blocking(self.run(code, **options))

    def resume_sync(
        self, id: str, decisions: Decisions, **options: Unpack[ResumeOptions]
    ) -> Outcome:
        """`resume`, for a thread with no event loop."""
        return run_blocking(self.resume(id, decisions, **options))

    def dump(self) -> bytes:
        """The session, for `load`. It holds the values that its scripts read, unmasked."""
        head = json.dumps({"owner": self._owner, "marks": asdict(self._data.marks)})
        return f"{head}\n{self._data.state.dumps()}".encode()

    @classmethod
    def load(
        cls,
        orchestrator: Orchestrator,
        data: bytes,
        *,
        final_answer: bool = False,
        limits: ScriptLimits = _DEFAULT_LIMITS,
    ) -> Self:
        """A session from `dump`, in any process and with any later version of Monty.

        After an upgrade of Monty, the variables are rebuilt from the session's scripts and the
        values that they read, up to 32 million characters. Past that they are lost, and the next
        script is told so.

        Args:
            orchestrator: As for a new session, like `final_answer` and `limits`.
            data: From a store of your own. It is not signed, so never take it from a client.

        Raises:
            ValueError: `data` is not a session's.
        """
        session = cls(orchestrator, final_answer=final_answer, limits=limits)
        try:
            head, _, state = data.decode().partition("\n")
            stored = json.loads(head)
            session._owner = tuple(stored["owner"])
            session._data.marks = Marks(**stored["marks"])
            session._data.state = State.loads(state)
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"this is not what Session.dump gives: {error}") from None
        return session

    def _begin(self, options: RunOptions, on_event: Callable[[Event], None] | None) -> ScriptRun:
        caller = options.get("caller")
        # A caller with no id has a new identity each time, and is known only as an object.
        if caller is None or caller is not self._caller:
            if self._owner not in ((), identity := (identity_of(caller),)):
                raise PermissionError("this session belongs to another caller")
            self._owner, self._caller = identity, caller
        self._data.last = None
        return ScriptRun(self.orchestrator, self._data, options, on_event)
