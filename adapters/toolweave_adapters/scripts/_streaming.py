"""Read a script while the model writes it, so that the scout can start on what is there."""

import ast
from collections.abc import AsyncIterable, Callable
from contextlib import suppress
from functools import partial

import anyio

from ._host import LiveHost
from ._limits import Stopped
from ._program import Program
from ._syntax import NEXT_STATEMENT, parse
from ._workers import off_loop_if_long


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

    def has_grown(self) -> bool:
        """Whether `longer_program` is worth a try."""
        # Each try parses from the top. The allowance keeps the total linear.
        affordable = self._size <= self._most and self._parsed <= 100_000 + 3 * self._size
        return affordable and self._progress() != self._tried

    async def longer_program(self) -> Program | None:
        """The statements that are complete, if there are more of them than last time."""
        self._tried = _, next_has_begun = self._progress()
        self._parsed += self._size
        text = "\n".join(self._lines)
        return await off_loop_if_long(text, partial(self._complete_part, text, next_has_begun))

    def _progress(self) -> tuple[int, bool]:
        return len(self._lines), bool(NEXT_STATEMENT.match(self._last))

    def _complete_part(self, text: str, next_has_begun: bool) -> Program | None:
        with suppress(SyntaxError, ValueError, RecursionError, MemoryError, Stopped):
            statements = parse(text).body
            if statements and _is_block(statements[-1]) and not next_has_begun:
                statements.pop()
            if len(statements) > self._closed:
                self._closed = len(statements)
                return Program("\n".join(text.split("\n")[: statements[-1].end_lineno]))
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

    async def keep_up() -> None:
        while True:
            await host.wait_until(draft.has_grown)
            if program := await draft.longer_program():
                follow(program)

    async with anyio.create_task_group() as group:
        group.start_soon(keep_up)
        try:
            async for piece in pieces:
                draft.add(piece)
                if draft.has_grown():
                    host.wake()
        except Exception as error:  # raised outside, or it would come wrapped in a group
            failure = error
        group.cancel_scope.cancel()
    if failure is not None:
        raise failure
    return draft.text
