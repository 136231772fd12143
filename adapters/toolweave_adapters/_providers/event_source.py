"""A provider's stream as one async generator, whether it is async, blocking or a list."""

import contextvars
import inspect
import queue
import threading
from collections.abc import AsyncGenerator, AsyncIterable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import anyio
import anyio.to_thread

from .format import Format

_END = object()
_CLOSING_TIME = 1.0


def stream_in(source: Any, format: Format) -> Any:
    """The stream that `source` is or holds, or None if it is a whole response."""
    if isinstance(source, dict):
        return source.get("stream")  # as boto3 returns one
    if isinstance(source, list | tuple):
        return source if any(map(format.is_event, source[:3])) else None
    if hasattr(source, "model_dump") or isinstance(source, Mapping):
        return None
    if isinstance(source, AsyncIterable | Iterable) and not isinstance(source, str | bytes):
        return source
    hint = ""
    if inspect.isawaitable(source):
        hint = " Await it first."
    elif hasattr(source, "__enter__") or hasattr(source, "__aenter__"):
        hint = " Enter it first, and pass the stream that it gives."
    kind = type(source).__name__
    raise TypeError(f"{format.name} takes {format.takes} or a stream, not {kind}.{hint}")


def events_of(stream: Any) -> AsyncGenerator[Any, None]:
    """The events of `stream`. Once the generator has begun, closing it closes the stream."""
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
        await close_stream(stream)


async def close_stream(stream: Any) -> None:
    """Close a stream of any kind. Left open, the model would go on writing, and cost money."""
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
        with suppress(queue.Empty):  # make space, so that the thread can end
            while True:
                inbox.get_nowait()
        inbox.put_nowait((_END, None))  # for a `wait` that was abandoned
