"""One turn from start to end: a new one, or one that was paused."""

from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any, cast

from toolweave import Decisions, Event, Results, ResumeOptions, RunOptions

from .._common.render import render_plain
from .draft import Draft
from .event_source import stream_in
from .messages import (
    History,
    answer_messages,
    assistant_messages,
    measure,
    open_calls,
    plain_messages,
)
from .numbering import CallList
from .paused import PausedTurn, Steps
from .reading import LiveStream, read_whole
from .settings import Settings
from .steps import StepRunner
from .turn import ModelEvent, Turn, Usage

if TYPE_CHECKING:
    from ..scripts import Session

Emit = Callable[[ModelEvent | Event], None]
"""Is given a turn's events as they happen."""

_NO_USAGE = Usage()


class NewTurn:
    """A turn that the model has just written, or is still writing.

    Args:
        source: A response, a message or a stream. One that is whole is read at once.
        options: The run options. They become this object's own.
        own_tools: The names of the tools that the application offered itself.

    Attributes:
        draft: The turn as the model wrote it.
        turn: The answered turn, once `execute` has ended in any way.
    """

    turn: Turn | None = None
    _stream: LiveStream | None = None
    _steps: StepRunner | None = None
    _cancelled = False

    def __init__(
        self,
        settings: Settings,
        source: Any,
        options: RunOptions,
        session: "Session | None" = None,
        history: History = None,
        own_tools: Collection[str] = (),
    ) -> None:
        if not settings.references:
            options.setdefault("references", False)
        self._settings, self._options = settings, options
        self._session, self._history = session, history
        self._attachment = options.pop("attachment", None)
        self._calls = calls = CallList(settings, options, own_tools)
        if (stream := stream_in(source, settings.format)) is None:
            self.draft: Draft = read_whole(settings, source, calls)
        else:
            self._stream = LiveStream(settings, calls, stream)
            self.draft = self._stream.draft

    async def run(self) -> Turn:
        """Run the turn with nobody watching."""
        settings, calls = self._settings, self._calls
        if self._stream or calls.scripts or self.draft.cut_off or settings.clipped:
            return await self.execute(None)
        # Most turns are one plain batch, which is cheaper without the steps around it.
        options: Any = self._options
        results = await settings.runner.run(calls.calls, attachment=self._stored, **options)
        return self._answered(results, None)

    async def execute(self, emit: Emit | None) -> Turn:
        """Run the turn. Raises what its stream raised, once the calls have ended."""
        calls, stream = self._calls, self._stream
        options: RunOptions = {**self._options, "attachment": self._stored}
        self._steps = steps = StepRunner(self._settings, options, self._session)
        steps.emit = emit
        steps.calls, steps.scripts, steps.refusals = calls.calls, calls.scripts, calls.refusals
        if self._cancelled:
            steps.cancel()
        try:
            if stream is None:
                await steps.run_whole(self.draft.cut_off)
            else:
                stream.emit = emit
                await steps.run_streamed(stream)
        finally:
            if stream is not None:
                await stream.aclose()
            self._steps = None  # it refers back to this turn, which would keep the results alive
            self.turn = self._answered(steps.results(), steps.answer)
        if stream is not None and stream.failure is not None:
            raise stream.failure
        return self.turn

    def cancel(self, position: int | None = None) -> None:
        """Stop reading the stream and cancel the calls, or cancel one call."""
        if self._steps is not None:
            self._steps.cancel(position)
        elif position is None:
            self._cancelled = True

    def _answered(self, results: Results, answer: str | None) -> Turn:
        settings, draft, calls = self._settings, self.draft, self._calls
        format, listed = settings.format, results[:]
        texts = None
        if calls.regular and settings.envelope and len(listed) == len(calls.calls):
            texts = render_plain(listed, settings.max_result_size, settings.max_turn_size)
        if texts:
            messages = plain_messages(format, draft, calls.answered, texts, listed)
            left = format.unanswered(messages)
        else:
            messages = assistant_messages(format, draft, [result.ok for result in listed])
            left = format.unanswered(messages) + open_calls(format, draft)
            caller = self._options.get("caller")
            messages += answer_messages(
                settings, calls.answered, calls.refusals, listed, caller, self._history
            )
        usage = format.usage(draft.usage) if draft.usage else _NO_USAGE
        return Turn(results, messages, draft.cut_off, usage, left, answer)

    def _stored(self) -> str:
        format, draft, calls = self._settings.format, self.draft, self._calls
        if self._stream is not None:  # a stream that has not ended by now has been cancelled
            self._stream.close("cancelled")
        assistant = assistant_messages(format, draft, [False] * len(calls.calls))
        return PausedTurn(
            format.name,
            assistant,
            list(calls.answered),
            calls.refusals,
            self._attachment and self._attachment(),
            format.usage(draft.usage),
            format.unanswered(assistant) + open_calls(format, draft),
            measure(format, self._history),
            self._steps.stored() if self._steps else None,
        ).dumps()


class ResumedTurn:
    """A paused turn that goes on with decisions.

    Attributes:
        turn: The answered turn, once `execute` has ended, unless it could not be resumed.
    """

    def __init__(
        self,
        settings: Settings,
        id: str,
        decisions: Decisions,
        options: ResumeOptions,
        session: "Session | None",
    ) -> None:
        self._settings, self._id, self._decisions = settings, id, decisions
        self._caller = options.get("caller")
        self._steps = StepRunner(settings, cast(RunOptions, options), session)
        self.turn: Turn | None = None

    async def execute(self, emit: Emit | None) -> Turn:
        """Resume the step that paused, and run any that follow it."""
        steps = self._steps
        steps.emit = emit
        resumed = await steps.resume(self._id, self._decisions)
        paused = self._load(resumed.attachment)
        steps.refusals = paused.refusals
        steps.restore(paused.steps, resumed, {"attachment": lambda: _again(paused, steps.stored())})
        try:
            await steps.run_rest("its approval expired" if steps.expired else None)
        finally:
            results = steps.results()
            results.attachment = paused.attachment
            answers = answer_messages(
                self._settings,
                paused.calls,
                paused.refusals,
                results[:],
                self._caller,
                paused.history,
            )
            messages = paused.assistant + answers
            self.turn = Turn(results, messages, None, paused.usage, paused.unanswered, steps.answer)
        return self.turn

    def cancel(self, position: int | None = None) -> None:
        """Cancel the calls, or one call."""
        self._steps.cancel(position)

    def _load(self, attachment: str | None) -> PausedTurn:
        name = self._settings.format.name
        try:
            paused = PausedTurn.loads(attachment)
            if paused.format != name:
                raise ValueError(f"it was started by {paused.format}")
        except ValueError as error:
            raise ValueError(
                f"The batch was resumed, but {name} cannot write its messages: {error}. "
                "Resume it again from where it was started; no call will be repeated."
            ) from None
        return paused


def _again(paused: PausedTurn, steps: Steps | None) -> str:
    """The same turn, stored for a pause in a later step."""
    paused.steps = steps
    return paused.dumps()
