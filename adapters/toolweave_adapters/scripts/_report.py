"""Put what happened in a run into the words and numbers of its `Outcome`."""

import ast
import re
from collections.abc import Callable, Iterator
from dataclasses import replace

from pydantic_monty import MontyCrashedError, MontyError

from toolweave import Error, Request, Result

from ._calls import Calls, Step, position_in
from ._functions import types_with
from ._interpret import Failure
from ._limits import ScriptLimits, Stopped
from ._program import Program
from ._steps import FAILED, with_tool_errors_named

_BEFORE_ANY_LINE = ("invalid_script", "cut_off")


def error_of_failure(failure: Failure, calls: Calls, program: Program) -> tuple[Error, int | None]:
    """With its line. An exception that came from a call keeps that call's code and line."""
    where = f"Error in the try on line {failure.line}: " if failure.in_try else _where(failure.line)
    for step in reversed(calls.steps if failure.kind == "ToolError" else ()):
        if step.result and step.result.error and step.reply == (FAILED, failure.message):
            line = step.line or failure.line
            message = f"{_where(step.line) or where}{step.question.name} failed: {failure.message}"
            advice = _advice(failure, line, program)
            return replace(step.result.error, message=message, suggestion=advice), line
    message = f"{where}{failure.kind}: {with_tool_errors_named(failure.message)}".removesuffix(": ")
    advice = _advice(failure, failure.line, program)
    return Error("script_error", message, False, advice), failure.line


def _advice(failure: Failure, line: int | None, program: Program) -> str | None:
    """What to do about a failure that CPython might not have had."""
    if failure.kind == "NotImplementedError" and "cannot suspend" in failure.message:
        return "A built-in cannot call a tool here. Call it in a for loop or a list comprehension."
    lacked = re.search(r"(\w+)'(?: object)? has no attribute '(\w+)'$", failure.message)
    if lacked and lacked[1] in types_with(lacked[2]):
        return "This subset of Python lacks that method, or has it only where it is called at once."
    spans = ((node.lineno, node.end_lineno or 0) for node in program.all(ast.GeneratorExp))
    if line and any(first <= line <= last for first, last in spans):
        return "This generator expression is not lazy here. To stop early, use a for loop."
    return None


def _where(line: int | None) -> str:
    return f"Error on line {line}: " if line else ""


def error_of_stop(stop: Stopped, last_line: int | None) -> Error:
    """`last_line` is that of the script's latest call, for a stop that has no line of its own."""
    where = _where(stop.line)
    if last_line and not stop.line:
        where = f"Stopped at or after line {last_line}: "
    after = (
        "Nothing of the script has run."
        if stop.error.code in _BEFORE_ANY_LINE
        else "Variables are as they were before this script."
    )
    return replace(stop.error, message=f"{where}{stop.error.message.rstrip('.')}. {after}")


def limit_in(failure: Failure, limits: ScriptLimits) -> Stopped | None:
    """Tell Monty's own limits from the same exceptions raised by the script."""
    if failure.kind == "MemoryError" and "limit" in failure.message:
        message = f"A script may use at most {limits.memory:,} bytes of memory."
        return Stopped("too_large", message, line=failure.line)
    if failure.kind == "TimeoutError" and "limit exceeded" in failure.message:
        return _out_of_time(limits)
    return None


def stop_of(error: MontyError, limits: ScriptLimits) -> Stopped:
    """For a worker that died, or that Monty could not go on with."""
    if isinstance(error, MontyCrashedError) and error.timed_out:
        return _out_of_time(limits)
    return Stopped("script_error", f"The script's interpreter failed: {error}")


def _out_of_time(limits: ScriptLimits) -> Stopped:
    message = f"A script may compute for at most {limits.cpu_seconds:g} seconds."
    return Stopped("too_large", message, "Check for a loop that never ends.")


def results_of(calls: Calls) -> Iterator[Result]:
    """By their places in the script. The batch numbers calls as they start, early ones too."""
    for step in calls.steps:
        if (result := step.latest_result) is not None:
            same = result.position == step.position
            yield result if same else replace(result, position=step.position)


def numbered(request: Request) -> Request:
    """A request by its call's place in the script. One from a batch inside a tool keeps its key."""
    position = position_in(request.key)
    return request if position is None else replace(request, position=position, key=position)


def writes_of(calls: Calls, is_secret: Callable[[Step], bool] | None = None) -> Iterator[str]:
    """The writes that took effect or may have, each as the model would write it."""
    for step in calls.steps:
        if (result := step.latest_result) is None or not _is_write(step, calls):
            continue
        if result.error is None or result.error.code == "outcome_unknown":
            question = step.question
            named = (f"{name}={value!r}" for name, value in question.kwargs.items())
            shown = (
                ["..."] if is_secret and is_secret(step) else [*map(repr, question.args), *named]
            )
            call = f"{question.name}({', '.join(shown)})"
            where = f"line {step.line}: " if step.line else ""
            yield f"{where}{'' if result.ok else '(not known if it did) '}{call}"


def _is_write(step: Step, calls: Calls) -> bool:
    if step.function is None or step.function.always_reads or step.early:
        return False
    decided_by_call = step.function.tool.read_only_if is not None
    return not decided_by_call or any(mode == "writes" for _, mode in calls.claims(step))
