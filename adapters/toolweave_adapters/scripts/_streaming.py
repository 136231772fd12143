"""Read a script while the model writes it, so that the scout can start on what is there."""

import ast
import re
from collections.abc import AsyncIterable, Callable
from contextlib import suppress

import anyio

from ._host import LiveHost
from ._limits import Stopped
from ._program import Program, parse

# The start of a line that begins a top-level statement, and so closes the block before it.
_NEXT_STATEMENT = re.compile(r"(?!(?:else|elif|except|finally)\b)[^\W\d]\w*\W")


class Draft:
    """The text so far.

    Only whole top-level statements are looked ahead in: a loop that is still being written may yet
    get a `break`, or a write, that its next iteration must not pass.
    """

    def __init__(self, most: int) -> None:
        self._most = most
        self._lines: list[str] = []
        self._last = ""
        self._size = 0
        self._tried = (0, False)
        self._parsed = 0
        self._closed = 0

    @property
    def text(self) -> str:
        return "\n".join([*self._lines, self._last])

    def add(self, piece: str) -> None:
        # What is past the limit is not kept, but there is enough left to refuse the script.
        if self._size <= self._most:
            self._size += len(piece)
            *whole, self._last = (self._last + piece).split("\n")
            self._lines += whole

    def longer_program(self) -> Program | None:
        """The statements that are complete, if there are more of them than last time."""
        now = len(self._lines), bool(_NEXT_STATEMENT.match(self._last))
        # Each attempt parses from the top. The allowance keeps the total linear.
        if now == self._tried or self._parsed > 200_000 + 20 * self._size:
            return None
        self._tried = now
        self._parsed += self._size
        with suppress(SyntaxError, ValueError, RecursionError, MemoryError, Stopped):
            statements = parse("\n".join(self._lines)).body
            if statements and _is_block(statements[-1]) and not now[1]:
                statements.pop()
            if len(statements) > self._closed:
                self._closed = len(statements)
                return Program("\n".join(self._lines[: statements[-1].end_lineno]))
        return None


def _is_block(node: ast.stmt) -> bool:
    return "body" in node._fields or isinstance(node, ast.Match)


async def read(
    pieces: AsyncIterable[str], most: int, host: LiveHost, follow: Callable[[Program], None]
) -> str:
    """The whole text. Raises what `pieces` raises, such as `TurnCutOff`.

    The pieces are taken in the caller's task, since a stream may be bound to that.
    """
    draft = Draft(most)
    failure: Exception | None = None
    async with anyio.create_task_group() as group:
        group.start_soon(host.wait_until, lambda: False)
        try:
            async for piece in pieces:
                draft.add(piece)
                if program := draft.longer_program():
                    follow(program)
                    host.wake()
        except Exception as error:  # raised outside, or it would come wrapped in a group
            failure = error
        group.cancel_scope.cancel()
    if failure is not None:
        raise failure
    return draft.text
