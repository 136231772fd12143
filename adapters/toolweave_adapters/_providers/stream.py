"""A turn that runs while the model is still writing it."""

import contextvars
import inspect
import queue
import threading
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Callable, Iterable
from contextlib import aclosing, suppress
from functools import partial
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self

import anyio
import anyio.to_thread

from toolweave import Call, Event, Results, RunOptions, TurnCutOff

from .assembler import Overflow, Setting
from .draft import Draft
from .numbering import Ledger, explain
from .turn import ModelEvent, Turn

if TYPE_CHECKING:
    from .adapter import Adapter

MALFORMED = (AttributeError, LookupError, TypeError)
"""What reading raises when its input has another shape than the format's."""

_END = object()
_CLOSING_TIME = 1.0


class Reader:
    """Events in, calls in the ledger out. It does no I/O."""

    def __init__(self, adapter: "Adapter", key: str | None) -> None:
        self._adapter = adapter
        setting = Setting(adapter.orchestrator.sizes, adapter._max_stream_size, self._parameters)
        self._assembler = adapter._assembler(setting)
        self._count = 0
        self._recognised = False
        self._closed = False
        self.draft = self._assembler.draft
        self.ledger = Ledger(adapter.orchestrator, adapter._names, key)

    def feed(self, event: Any) -> str | None:
        self._count += 1
        self._recognised = self._recognised or self._adapter._is_event(event)
        try:
            text = self._assembler.feed(event)
        except MALFORMED as error:
            raise ValueError(
                f"Event {self._count} of the stream is not one that {self._adapter._format()} "
                f"reads: {type(error).__name__}: {error}."
            ) from error
        self._collect()
        return text

    def close(self, failure: str | None = None) -> None:
        if self._closed:
            return
        self._closed = True
        self._assembler.close(failure)
        self._collect()
        if self._count and not self._recognised and not failure:
            raise ValueError(f"No event in the stream is one that {self._adapter._format()} reads.")

    def _collect(self) -> None:
        assembler = self._assembler
        while assembler.withdrawn:
            self.ledger.withdraw(assembler.withdrawn.pop())
        for written in assembler.take():
            self.ledger.add(written)

    def _parameters(self, shown: str) -> int | None:
        tool = self._adapter.orchestrator.tools.get(
            self._adapter._names.registered.get(shown, shown)
        )
        return None if tool is None else len(tool.schema.get("properties", ()))


class TurnBatch:
    """A running turn. Enter it, and iterate it for `ModelEvent`s and the tools' `Event`s.

    Once the block has ended, however it ended, `turn` holds history that is valid to send back.
    """

    def __init__(
        self,
        adapter: "Adapter",
        stream: Any,
        whole: tuple[Draft, Ledger] | None,
        options: RunOptions,
        relay: bool,
    ) -> None:
        self._adapter = adapter
        self._relay = relay
        self._unread = stream
        self._turn: Turn | None = None
        self._reader: Reader | None = None
        self._streamed: AsyncGenerator[Call, None] | None = None
        if whole is None:
            self._reader = Reader(adapter, options.get("key"))
            self._streamed = self._calls(self._reader, stream)
            whole = self._reader.draft, self._reader.ledger
        self._draft, self._ledger = whole
        options["attachment"] = partial(self._store, options.get("attachment"))
        self._batch = adapter.orchestrator.start(
            self._streamed or adapter._batch(*whole), **options
        )

    async def __aenter__(self) -> Self:
        await self._batch.__aenter__()
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        at: TracebackType | None,
    ) -> None:
        try:
            await self._batch.__aexit__(kind, error, at)
        finally:
            if self._streamed is not None:
                await self._streamed.aclose()
            if self._unread is not None:  # cancelled before the first event was asked for
                await _close(self._unread)

    async def __aiter__(self) -> AsyncIterator[ModelEvent | Event]:
        refusals = self._ledger.refusals
        async for event in self._batch:
            if (
                refusals
                and isinstance(event, Event)
                and event.result
                and event.position in refusals
            ):
                explain(event.result, refusals[event.position])
            yield event

    def cancel(self) -> None:
        """Stop reading the stream and cancel the calls."""
        self._batch.cancel()

    @property
    def results(self) -> Results:
        return self.turn.results

    @property
    def turn(self) -> Turn:
        if self._turn is None:
            results = self._batch.results
            self._turn = self._adapter._turn(self._final_draft(), self._ledger, results)
        return self._turn

    def _store(self, own: Callable[[], str] | None) -> str:
        return self._adapter._store(self._final_draft(), self._ledger, own)

    def _final_draft(self) -> Draft:
        """Once the batch has ended, a stream that has not must have been cancelled."""
        if self._reader is not None:
            self._reader.close("cancelled")
        return self._draft

    async def _calls(self, reader: Reader, stream: Any) -> AsyncGenerator[Call, None]:
        calls, sent = reader.ledger.calls, 0
        self._unread = failure = None
        try:
            async with aclosing(_events(stream)) as events:
                async for event in events:
                    text = reader.feed(event)
                    if self._relay:
                        self._batch.emit(
                            ModelEvent("text" if text else "provider", text or "", event)
                        )
                    while sent < len(calls):
                        yield calls[sent]
                        sent += 1
            reader.close()
        except Overflow as error:
            reader.close(str(error))
        except Exception as error:
            failure = error
            reader.close(f"the stream failed with {type(error).__name__}")
        for call in calls[sent:]:
            yield call
        if failure is not None:
            raise failure
        if reader.draft.cut_off is not None:
            raise TurnCutOff(reader.draft.cut_off)


def _events(stream: Any) -> AsyncGenerator[Any, None]:
    if isinstance(stream, AsyncIterable):
        return _from_async(stream)
    return _from_memory(stream) if isinstance(stream, list | tuple) else _from_thread(stream)


async def _from_memory(stream: Iterable[Any]) -> AsyncGenerator[Any, None]:
    for event in stream:
        yield event


async def _from_async(stream: AsyncIterable[Any]) -> AsyncGenerator[Any, None]:
    try:
        async for event in stream:
            yield event
    finally:
        await _close(stream)


async def _close(stream: Any) -> None:
    """Left open, the model would go on writing, and the host would pay for it."""
    if close := getattr(stream, "aclose", None) or getattr(stream, "close", None):
        with anyio.move_on_after(_CLOSING_TIME, shield=True):
            if inspect.isawaitable(closing := close()):
                await closing


async def _from_thread(stream: Iterable[Any]) -> AsyncGenerator[Any, None]:
    """A blocking stream, read in a thread of its own so that tools run meanwhile."""
    inbox: queue.Queue[tuple[Any, BaseException | None]] = queue.Queue(1024)
    abandoned = threading.Event()

    def read() -> None:
        failure = None
        try:
            for event in stream:
                inbox.put((event, None))
                if abandoned.is_set():
                    break
            getattr(stream, "close", lambda: None)()
        except BaseException as error:
            failure = error
        inbox.put((_END, failure))

    context = contextvars.copy_context()
    threading.Thread(target=context.run, args=[read], name="toolweave stream", daemon=True).start()
    # Not anyio's shared limiter: forty slow streams would use it up.
    wait = partial(
        anyio.to_thread.run_sync, abandon_on_cancel=True, limiter=anyio.CapacityLimiter(1)
    )
    try:
        while True:
            event, failure = await wait(inbox.get) if inbox.empty() else inbox.get()
            if failure is not None:
                raise failure
            if event is _END:
                return
            yield event
    finally:
        abandoned.set()
        with suppress(queue.Empty):  # make room, so that the thread can end
            while True:
                inbox.get_nowait()
        inbox.put_nowait((_END, None))  # for a `wait` that was abandoned
