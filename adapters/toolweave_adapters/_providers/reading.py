"""Reading a model's turn into a draft and a list of calls: whole, or event by event."""

from collections.abc import AsyncGenerator, Callable
from typing import Any

from toolweave import Error, TurnCutOff

from .assembler import Overflow, StreamSettings
from .draft import Draft
from .event_source import close_stream, events_of
from .numbering import CallList
from .script_source import ScriptSource
from .sdk_values import MALFORMED
from .settings import Settings
from .turn import ModelEvent


def not_run(reason: str) -> Error:
    """The answer to a call that was kept from running by the way its turn ended."""
    message = f"Not run: the turn did not end normally ({reason})."
    return Error("cancelled", message, True, "Call it again if it is still needed.")


def read_whole(settings: Settings, source: Any, calls: CallList) -> Draft:
    """Read a whole response or message, and add its calls to `calls`."""
    format = settings.format
    try:
        draft = format.read(source)
    except MALFORMED as error:
        if isinstance(source, dict) and source.get("error"):
            raise ValueError(f"This is an error, not a response: {source['error']}") from None
        raise ValueError(
            f"{format.name} takes {format.takes} or a stream, and this is none of them: "
            f"{'it has no ' if isinstance(error, KeyError) else ''}{error}."
        ) from error
    if draft.cut_off is not None:
        if draft.cut_off in format.declined:
            draft.refuse_all_calls(not_run(draft.cut_off))
        elif not format.calls_arrive_whole:
            draft.refuse_unfinished_call()
    calls.extend(draft.parts)
    return draft


class EventReader:
    """Takes a stream's events, and adds each call to `calls` once it is complete. It does no I/O.

    Attributes:
        draft: The turn so far.
        script: The code of a script that opens the turn, as it arrives.
        closed: The turn has ended, in whatever way.
    """

    def __init__(self, settings: Settings, calls: CallList) -> None:
        self._settings = settings
        self._calls = calls
        self._count = 0
        self._recognised = False
        self.script = ScriptSource()
        on_fragment = self.script.add if settings.scripts else None
        self._assembler = settings.format.assembler(
            StreamSettings(
                settings.runner.sizes, settings.max_stream_size, self._parameter_count, on_fragment
            )
        )
        self.draft = self._assembler.draft
        self.closed = False

    def feed(self, event: Any) -> str | None:
        """Take one event, and give the text in it that is meant for the user."""
        format = self._settings.format
        self._count += 1
        self._recognised = self._recognised or format.is_event(event)
        try:
            text = self._assembler.feed(event)
        except MALFORMED as error:
            raise ValueError(
                f"Event {self._count} of the stream is not one that {format.name} "
                f"reads: {type(error).__name__}: {error}."
            ) from error
        if self._assembler.has_news():
            self._collect()
        return text

    def close(self, failure: str | None = None) -> None:
        """End the turn. `failure` says why, if it is not that the events have run out."""
        if self.closed:
            return
        self.closed = True
        self._assembler.close(failure)
        self._collect()
        if self._count and not self._recognised and not failure:
            name = self._settings.format.name
            raise ValueError(f"No event in the stream is one that {name} reads.")

    def _collect(self) -> None:
        assembler, cut_off = self._assembler, self.draft.cut_off
        while assembler.retracted:
            self._calls.retract(assembler.retracted.pop())
        for written in assembler.take():
            if cut_off and cut_off in self._settings.format.declined:
                written.refusal = not_run(cut_off)
            self._calls.extend([written])
            if self._calls.scripts == [written.position] == [1]:  # it may have come in one piece
                self.script.call = self.script.call or written

    def _parameter_count(self, shown: str) -> int | None:
        settings = self._settings
        tool = settings.runner.tools.get(settings.names.registered.get(shown, shown))
        return None if tool is None else len(tool.parameters)


class LiveStream(EventReader):
    """An `EventReader` that fetches its events itself, when it is asked to.

    Attributes:
        emit: Is given each event, if anyone is watching.
        failure: The exception that ended the stream.
    """

    def __init__(self, settings: Settings, calls: CallList, stream: Any) -> None:
        super().__init__(settings, calls)
        self._stream = stream
        self._events: AsyncGenerator[Any, None] | None = None
        self.emit: Callable[[ModelEvent], None] | None = None
        self.failure: Exception | None = None

    async def advance(self) -> None:
        """Read on until there is a new call or more of a script, or the turn has ended."""
        if self._events is None:
            self._events = events_of(self._stream)
        calls, count = self._calls.calls, len(self._calls.calls)
        try:
            async for event in self._events:
                text = self.feed(event)
                if self.emit is not None:
                    self.emit(ModelEvent("text" if text else "provider", text or "", event))
                if len(calls) > count or self.script.call is not None:
                    return
            self.close()
        except Overflow as error:
            self.close(str(error))
        except Exception as error:
            self.failure = error
            self.close(f"the stream failed with {type(error).__name__}")
        await self._events.aclose()

    def require_normal_end(self) -> None:
        """Raise `TurnCutOff`, which keeps every write from running, unless the turn ended well."""
        if self.draft.cut_off is not None:
            raise TurnCutOff(self.draft.cut_off)

    async def aclose(self) -> None:
        """Let go of the stream. A turn that has not ended by now was cancelled."""
        self.close("cancelled")
        await (close_stream(self._stream) if self._events is None else self._events.aclose())
