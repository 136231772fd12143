"""`read_result`: the model pages or searches a value that was clipped in an earlier turn.

A clipped value is kept in memory, for the caller whose call returned it. Reading it is an ordinary
call. The orchestrator takes "untrusted" and "sensitive" from the tool that runs, so there is one
reading tool for each combination of the two. The model is shown only the plain one, and its call
goes to the tool that has the marks of the value it names.
"""

import hmac
import re
import secrets
import threading
from collections import OrderedDict
from itertools import product
from typing import Annotated, Any, NamedTuple

from pydantic import Field

from toolweave import Context, ToolError, tool
from toolweave.lowlevel import AnyTool, identity_of

from .arguments import as_object
from .render import shown_size

NAME = "read_result"

_DESCRIPTION = "Read or search a result that was clipped. Its clip mark gives the id."
_CAPACITY = 64_000_000  # characters, over all callers
_ENTRY_SIZE = 500  # charged for each value, so that the count of small ones is bounded too
_PAGE_FIELDS_SIZE = 80
_AROUND_MATCH = 120


class _Marks(NamedTuple):
    untrusted: bool
    sensitive: bool

    @property
    def tool_name(self) -> str:
        return f"read_{'untrusted_' * self.untrusted}{'sensitive_' * self.sensitive}result"


class _Value(NamedTuple):
    owner: str | None
    text: str
    marks: _Marks


class ClippedValues:
    """The values that were clipped most recently, and the tools that read them.

    Args:
        max_result_size: A page is made to fit in this, so that it is not clipped in its turn.
        capacity: Characters kept in all. The value that was used longest ago goes first.

    Attributes:
        tools: The reading tools, to be registered. The first is the one to show to the model.
    """

    def __init__(self, max_result_size: int, capacity: int = _CAPACITY) -> None:
        self._page_size = max(max_result_size - _PAGE_FIELDS_SIZE, 20)
        self._capacity = capacity
        self._size = 0
        self._values: OrderedDict[str, _Value] = OrderedDict()
        self._lock = threading.Lock()
        self._secret = secrets.token_bytes(16)
        self.tools = [self._reader(_Marks(*marks)) for marks in product([False, True], repeat=2)]

    def keep(self, text: str, caller: Any, *, untrusted: bool, sensitive: bool) -> str | None:
        """Store `text` for `caller`, and give its id, or None if it is larger than the store."""
        if len(text) + _ENTRY_SIZE > self._capacity:
            return None
        value = _Value(identity_of(caller), text, _Marks(untrusted, sensitive))
        # Nobody can guess an id, and a turn that is answered again gets the same one.
        content = f"{value.owner!r}{value.marks}{text}".encode(errors="replace")
        id = hmac.digest(self._secret, content, "sha256").hex()[:16]
        with self._lock:
            if id not in self._values:
                self._values[id] = value
                self._size += len(text) + _ENTRY_SIZE
            self._values.move_to_end(id)
            while self._size > self._capacity:
                self._size -= len(self._values.popitem(last=False)[1].text) + _ENTRY_SIZE
        return id

    def tool_for(self, arguments: Any) -> str:
        """The name of the tool that must serve a call of `read_result` with these arguments."""
        value = self._values.get(str(as_object(arguments).get("id")))
        return NAME if value is None else value.marks.tool_name

    def _reader(self, marks: _Marks) -> AnyTool:
        # Sync, so that a search through megabytes runs in a thread.
        def read(
            id: str,
            context: Context,
            offset: Annotated[int, Field(ge=0, description="The character to start at.")] = 0,
            search: Annotated[str, Field(description="List where this text occurs.")] = "",
        ) -> Any:
            text = self._text(id, context.caller, marks)
            return self._matches(text, search, offset) if search else self._page(text, offset)

        return tool(
            read,
            name=marks.tool_name,
            description=_DESCRIPTION,
            reads=[],
            untrusted=marks.untrusted,
            sensitive=marks.sensitive,
        )

    def _text(self, id: str, caller: Any, marks: _Marks) -> str:
        with self._lock:
            value = self._values.get(id)
            if value is None or value.marks != marks or value.owner != identity_of(caller):
                raise ToolError(
                    "No result is kept under that id.",
                    suggestion="Write the id as it stands in the clip mark. If it is no longer "
                    "kept, ask its tool again, provided that the tool changes nothing.",
                )
            self._values.move_to_end(id)
        return value.text

    def _page(self, text: str, offset: int) -> dict[str, Any]:
        page = text[offset : offset + self._page_size]
        while (size := shown_size(page)) > self._page_size:
            page = page[: len(page) * self._page_size // size]
        end = offset + len(page)
        return {"text": page, "next_offset": end if end < len(text) else None, "length": len(text)}

    def _matches(self, text: str, search: str, offset: int) -> dict[str, Any]:
        """The places from `offset` on where `search` occurs in any case, as many as fit a page."""
        matches: list[dict[str, Any]] = []
        left = self._page_size
        around = min(_AROUND_MATCH, left // 4)
        for found in re.compile(re.escape(search), re.IGNORECASE).finditer(text, offset):
            excerpt = text[max(found.start() - around, 0) : found.end() + around]
            left -= shown_size(excerpt) + len('{"offset":99999999,"text":},')
            if matches and left < 0:
                return {"matches": matches, "next_offset": found.start(), "length": len(text)}
            matches.append({"offset": found.start(), "text": excerpt})
        return {"matches": matches, "next_offset": None, "length": len(text)}
