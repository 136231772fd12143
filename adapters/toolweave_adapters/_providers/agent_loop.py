"""The loop behind `run_agent`: ask the model, run its calls, and ask again until it answers.

It follows the providers' own runners. A turn that was cut off ends the run, unless the provider
wants it sent back or it was only garbled. A forced tool call is asked for once. What the provider
keeps between requests is named in the next one, and is not sent again.
"""

import inspect
import json
from collections.abc import Awaitable, Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any

import anyio
import anyio.to_thread

from toolweave import Event, RunOptions

from .._common.arguments import as_object
from .assembler import TEXT_AFTER_ARGUMENTS
from .conversation import Conversation, Messages, Stop
from .draft import Draft, WrittenCall
from .sdk_values import Block, field, objects_in
from .settings import Settings
from .tool_list import tool_list
from .turn import ModelEvent, Turn
from .turn_batch import TurnBatch
from .turn_run import NewTurn
from .untrusted import holds_untrusted

if TYPE_CHECKING:
    from ..scripts import Session

Names = Collection[str] | None
Only = Names | Callable[[list[Any]], Names | Awaitable[Names]]
"""Names or tags of tools, or a function that chooses them from the history."""

_MALFORMED_RETRIES = 2


class AgentLoop:
    """One call of `Adapter.run_agent`, which describes the arguments."""

    def __init__(
        self,
        settings: Settings,
        client: Any,
        request: Block,
        *,
        options: RunOptions,
        only: Only,
        stream: bool,
        on_event: Callable[[ModelEvent | Event], object] | None,
        withhold: bool,
    ) -> None:
        if only is not None and options.get("only") is not None:
            raise TypeError("only= is given twice: by itself and in options.")
        self._settings, self._format = settings, settings.format
        self._client, self._request = client, request
        self._options = options.copy()
        self._only: Only = options.get("only") if only is None else only
        self._stream, self._on_event, self._withhold = stream, on_event, withhold
        self._own_tools = self._format.own_tools(request)
        # A toolset has a type in place of a name, and its calls say which toolset they are of.
        # Gemini's SDK also takes a Python function.
        self._own_names = {
            str(field(tool, "type") or field(tool, "__name__")) for tool in self._own_tools
        }
        self._own_names.update(
            str(one["name"]) for one in objects_in(self._own_tools) if "name" in one
        )
        self._shown: tuple[Names, list[Block]] | None = None
        self._history = Messages()
        self._checked = 0

    async def run(
        self,
        messages: str | Sequence[Any],
        session: "Session | None",
        max_turns: int,
        max_repeats: int | None,
    ) -> Conversation:
        """Talk to the model until there is a reason to stop."""
        if max_turns < 1:
            raise ValueError("max_turns must be at least 1.")
        if max_repeats is not None and max_repeats < 2:
            raise ValueError("max_repeats must be at least 2, or None.")
        if isinstance(messages, str):
            messages = [self._format.message(messages, from_user=True)]
        self._history = history = Messages.copy_of(messages)
        history.session = session or history.session
        if history.session is None and self._settings.scripts:
            history.session = self._settings.new_session()
        turns: list[Turn] = []
        try:
            stop, text = await self._take_turns(turns, max_turns, max_repeats)
        except BaseException as error:
            vars(error)["messages"] = history
            raise
        history.mid_task = history.mid_task and stop != "answered"
        return Conversation(stop, history, text, turns, history.session)

    async def _take_turns(
        self, turns: list[Turn], max_turns: int, max_repeats: int | None
    ) -> tuple[Stop, str]:
        format = self._format
        latest, repeats, garbled = None, 0, 0
        for _ in range(max_turns):
            if repeats == max_repeats:
                return "repeating", ""
            turn, draft = await self._take_turn()
            turns.append(turn)
            garbled = garbled + 1 if self._garbled(turn) else 0
            if turn.pending:
                return "needs_approval", ""
            if turn.unanswered:
                return "needs_answer", ""
            if turn.answer is not None:
                self._history.append(format.message(turn.answer, from_user=False))
                return "answered", turn.answer
            goes_on = turn.cut_off in format.unfinished or 0 < garbled <= _MALFORMED_RETRIES
            if not goes_on and (turn.cut_off or not turn.results):
                said = format.text([] if turn.results else turn.messages)
                return "cut_off" if turn.cut_off else "answered", said
            earlier, latest = latest, _substance(draft, turn)
            repeats = repeats + 1 if turn.results and latest == earlier else 1
        return "max_turns", ""

    async def _take_turn(self) -> tuple[Turn, Draft]:
        history, options = self._history, self._options
        options["only"] = only = await self._choose_tools()
        response = await _ask(self._next_request(only))
        # A whole response can show that the provider fetched a page before the model's calls.
        self._look_for_untrusted([history[self._checked :], None if self._stream else response])
        self._checked = len(history)
        own = options.copy()
        if key := own.get("key"):
            own["key"] = f"{key}:{len(history)}"
        run = NewTurn(self._settings, response, own, history.session, history[:], self._own_names)
        try:
            async with TurnBatch(run) as batch:
                async for event in batch:
                    if self._on_event is not None:
                        await _awaited(self._on_event(event))
        except BaseException:
            # Half an answer with no calls is better asked for again than continued.
            if run.turn is not None and run.turn.results:
                self._record(run.turn, run.draft)
            raise
        if batch.results or not self._garbled(batch.turn):
            self._record(batch.turn, run.draft)
        return batch.turn, run.draft

    async def _choose_tools(self) -> Names:
        if not callable(self._only):
            return self._only
        chosen: Names = await _awaited(self._only(self._history[:]))
        return chosen if chosen is None or isinstance(chosen, str) else list(chosen)

    def _next_request(self, only: Names) -> Callable[[], Any]:
        format, history, arguments = self._format, self._history, self._request
        # Where the list may not change, it has every tool, and the others are refused when called.
        shown = None if callable(self._only) and format.binds_tools else only
        if self._shown is None or self._shown[0] != shown:
            self._shown = shown, tool_list(self._settings, shown, others=len(self._own_tools))
        if history.mid_task:
            arguments = format.unforced(arguments)
        if history.state is not None:
            arguments = format.continued(arguments, history.state)
        messages = history.not_stored() if format.stores_history(arguments) else history[:]
        return format.request(self._client, messages, self._shown[1], self._stream, arguments)

    def _record(self, turn: Turn, draft: Draft) -> None:
        history = self._history
        history += turn.messages
        history.mid_task = history.mid_task or bool(turn.results or turn.unanswered)
        # A stream that broke off has no state, and the provider may have kept none of it.
        if draft.state is None:
            return
        if self._format.continued(self._request, draft.state) != self._request:
            history.state = draft.state
        if self._format.stores_history(self._request):
            answers = sum(
                isinstance(part, WrittenCall) and part.position > 0 for part in draft.parts
            )
            stored = history[: len(history) - answers]
            history.last_stored = stored[-1] if stored else None

    def _garbled(self, turn: Turn) -> bool:
        return turn.cut_off in (*self._format.malformed, TEXT_AFTER_ARGUMENTS)

    def _look_for_untrusted(self, messages: Any) -> None:
        if self._withhold and not self._options.get("untrusted"):
            self._options["untrusted"] = holds_untrusted(self._settings, messages)


def _substance(draft: Draft, turn: Turn) -> list[Any]:
    """What is equal for two turns that made the same calls and got the same results."""
    calls = [
        (part.name, json.dumps(as_object(part.arguments), sort_keys=True))
        for part in draft.parts
        if isinstance(part, WrittenCall)
    ]
    return [calls, [(result.json, result.error) for result in turn.results]]


async def _ask(request: Callable[[], Any]) -> Any:
    """Make an SDK's request. A sync client gets a thread."""
    if inspect.iscoroutinefunction(inspect.unwrap(getattr(request, "func", request))):
        return await request()
    # Not anyio's shared limiter: forty slow requests would use it up.
    limiter = anyio.CapacityLimiter(1)
    return await _awaited(
        await anyio.to_thread.run_sync(request, abandon_on_cancel=True, limiter=limiter)
    )


async def _awaited(value: Any) -> Any:
    return await value if inspect.isawaitable(value) else value
