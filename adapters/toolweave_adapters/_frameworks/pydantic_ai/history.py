"""A pydantic-ai history, as far as it may hold untrusted content."""

from collections.abc import Iterable, Iterator

from pydantic_ai.messages import ModelMessage, NativeToolReturnPart

from ..untrusted import FETCHED, Entry

_FETCHING = "web_search", "web_fetch", "x_search", "mcp_server"
"""How the names start of the provider's own tools that fetch outside content."""


def history_of(messages: Iterable[ModelMessage]) -> Iterator[Entry]:
    """The parts of the messages that have content."""
    for message in messages:
        for part in message.parts:
            if (content := getattr(part, "content", None)) is not None:
                yield getattr(part, "tool_name", None), content
            if isinstance(part, NativeToolReturnPart) and part.tool_name.startswith(_FETCHING):
                yield FETCHED
