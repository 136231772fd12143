"""Wrappers for a transport's two streams, which see what the SDK's client does not report.

The client finds out that a server has died only when it next sends something, and it drops the
answer to a request that it has cancelled.
"""

from collections.abc import Callable
from contextvars import Context
from typing import Any, Generic, Self, TypeVar

import anyio
from mcp import types
from mcp.shared.message import SessionMessage

T = TypeVar("T")


class _Wrapper(Generic[T]):
    def __init__(self, stream: Any, callback: Callable[[T], None]) -> None:
        self._stream = stream
        self._callback = callback

    async def aclose(self) -> None:
        await self._stream.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()


class Incoming(_Wrapper[types.JSONRPCMessage | None]):
    """Calls back with each message from the server, and with None when the stream ends."""

    @property
    def last_context(self) -> Context | None:
        """The context that the latest message was sent in, which the SDK runs its handler in."""
        return getattr(self._stream, "last_context", None)

    async def receive(self) -> SessionMessage | Exception:
        try:
            item: SessionMessage | Exception = await self._stream.receive()
        except (anyio.EndOfStream, anyio.ClosedResourceError):
            self._callback(None)
            raise
        if isinstance(item, SessionMessage):
            self._callback(item.message)
        return item

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> SessionMessage | Exception:
        try:
            return await self.receive()
        except anyio.EndOfStream:
            raise StopAsyncIteration from None


class Outgoing(_Wrapper[types.RequestId]):
    """Calls back with the id of each tool call, in the context of its sender."""

    async def send(self, item: SessionMessage, /) -> None:
        message = item.message
        if isinstance(message, types.JSONRPCRequest) and message.method == "tools/call":
            self._callback(message.id)
        await self._stream.send(item)
