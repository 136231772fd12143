"""Run a program on a worker, line by line, putting each of its questions to a `Host`.

Nothing here looks ahead or depends on timing: the order of questions is a function of the replies.
"""

from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NamedTuple, Protocol

from pydantic_monty import (
    ExternalResult,
    FunctionSnapshot,
    FutureSnapshot,
    MontyComplete,
    MontyRuntimeError,
    MontySyntaxError,
    NameLookupSnapshot,
)

from ._limits import Stopped
from ._nodes import HELPERS
from ._program import BEGIN, NOWHERE, Program, Site
from ._steps import OS_FUNCTIONS, TOOL_ERROR, Question, Reply, answer
from ._workers import Worker

_MOST_REFUSALS = 1000
PRELUDE = f"import {HELPERS}\nasyncio = {HELPERS}\nToolError = {HELPERS}.ToolError"
LOOKUP = "look up"
"""The question whether a name that the script has not defined is a host function."""
Rest = Callable[[], Awaitable[None]]


class Host(Protocol):
    """Answers a script. Questions are numbered from 0, in the order in which they are asked."""

    def begin(self, number: int, question: Question, site: Site) -> bool:
        """Take a question. True gives the script a future, and `finish` comes when it waits."""

    async def finish(self, number: int, rest: Rest) -> Reply:
        """The reply. Await `rest()` before any wait that may be long."""


class Failure(NamedTuple):
    """An exception that the script did not catch.

    Attributes:
        in_try: It came from somewhere in the `try` statement that begins at `line`.
    """

    kind: str
    message: str
    line: int | None
    in_try: bool


class Ending(NamedTuple):
    value: Any = None
    failure: Failure | None = None


async def interpret(worker: Worker, program: Program, host: Host) -> Ending:
    """Raises `Stopped` if Monty cannot compile the program."""
    try:
        first = await worker.start(program.text)
    except (MontySyntaxError, MontyRuntimeError) as error:
        if isinstance(error.exception(), MemoryError | TimeoutError):
            raise
        message = error.display("msg").replace("The monty syntax parser", "This subset of Python")
        line = next((program.line_of(at.line, at.column) for at in error.traceback()), None)
        raise Stopped("invalid_script", f"SyntaxError: {message}", line=line) from None
    assert isinstance(first, FunctionSnapshot)
    assert first.function_name == BEGIN
    file = first.position.filename
    try:
        return Ending(await _converse(worker, first, program, host))
    except MontyRuntimeError as error:
        frames = [frame for frame in error.traceback() if frame.filename == file]
        line = program.line_of(frames[-1].line, frames[-1].column) if frames else None
        kind = error.display("type-msg").partition(":")[0].replace(TOOL_ERROR, "ToolError")
        return Ending(failure=Failure(kind, error.display("msg"), line, program.begins_try(line)))


async def _converse(worker: Worker, first: FunctionSnapshot, program: Program, host: Host) -> Any:
    file = first.position.filename
    futures: deque[tuple[int, int]] = deque()  # Monty's id and our number, oldest first
    number, refused = -1, 0
    at = await worker.resume(first, {"return_value": None})

    def rest() -> Awaitable[None]:
        return worker.rest(at)

    while not isinstance(at, MontyComplete):
        if isinstance(at, FunctionSnapshot):
            name, args = at.function_name, at.args
            if not at.is_os_function:
                question = Question(name, args, at.kwargs)
            elif name in OS_FUNCTIONS:
                question = Question.to_system(name, args)
            else:
                if (refused := refused + 1) > _MOST_REFUSALS:
                    raise Stopped("too_large", "A script has no files and no environment.")
                at = await worker.step(at.resume_not_handled)
                continue
            number += 1
            where = at.position
            site = program.site(where.start, where.end) if where.filename == file else NOWHERE
            result: ExternalResult
            if host.begin(number, question, site):
                futures.append((at.call_id, number))
                result = {"future": ...}
            else:
                result = answer(await host.finish(number, rest), name, args)
            at = await worker.resume(at, result)
        elif isinstance(at, FutureSnapshot):
            due = _due(futures, at.pending_call_ids)
            at = await worker.resume(at, {id: answer(await host.finish(n, rest)) for id, n in due})
        else:
            number += 1
            host.begin(number, Question(LOOKUP, [at.variable_name]), NOWHERE)
            exists = (await host.finish(number, rest)).text == "true"
            at = await worker.step(_resolve, at, exists)
    return await worker.step(getattr, at, "output")


def _due(futures: deque[tuple[int, int]], pending: Sequence[int]) -> list[tuple[int, int]]:
    """The futures to resolve next: the oldest, whichever ended first, so that a replay agrees.

    Monty lists all that are pending each time, so one at a time would take quadratic time.
    """
    waiting = set(pending)
    due: list[tuple[int, int]] = []
    while futures and len(due) < max(1, len(waiting) // 16):
        if (future := futures.popleft())[0] in waiting:
            due.append(future)
    if not due:
        raise Stopped("script_error", "It awaits a call that an earlier script started.")
    return due


def _resolve(at: NameLookupSnapshot, exists: bool) -> Any:
    return at.resume(value=host_function(at.variable_name)) if exists else at.resume()


def host_function(name: str) -> Callable[[], None]:
    """A value that makes Monty call the host by this name."""

    def function() -> None: ...

    function.__name__ = name
    return function
