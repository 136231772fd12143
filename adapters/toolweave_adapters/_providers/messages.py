"""The messages of one turn: the assistant's own, made safe to send back, and the answers to it."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import Any

from toolweave import Error, Result

from .._common import run_batch
from .._common.arguments import as_object, as_text
from .._common.read_result import ClippedValues
from .._common.render import Keep, render, render_all
from .._common.script_names import RUN_SCRIPT
from .draft import Draft, WrittenCall
from .format import Answer, Format
from .media import HistoryLoad, MediaBudget
from .numbering import explain
from .sdk_values import Block
from .settings import Settings

History = Sequence[Any] | HistoryLoad | None
"""The messages before a turn, their measure, or None if the application did not show them."""

# A program has no context window to protect, but Responses takes no longer output than this.
_PROGRAM_RESULT_SIZE = 10_000_000


def plain_messages(
    format: Format,
    draft: Draft,
    calls: Iterable[WrittenCall],
    texts: list[str],
    results: list[Result],
) -> list[Block]:
    """All the messages of a turn in which each call has its own result, and has succeeded."""
    blocks = []
    for part in draft.parts:
        if not isinstance(part, WrittenCall):
            blocks.append(part)
        elif part.position:  # a stream may have begun a call that turned out to be none
            blocks.append(format.call(part, _sendable(format, part.arguments, True)))
    return format.assistant(draft, blocks) + format.answers(zip(calls, texts, results, strict=True))


def assistant_messages(format: Format, draft: Draft, succeeded: list[bool]) -> list[Block]:
    """The assistant's turn, with as many of its calls as `succeeded` has entries for."""
    blocks: list[Block] = []
    for part in draft.parts:
        if not isinstance(part, WrittenCall):
            blocks.append(part)
        elif 0 < part.position <= len(succeeded) and not part.withdrawn:
            arguments = _sendable(format, part.arguments, succeeded[part.position - 1])
            blocks.append(format.call(part, arguments))
        elif _left_open(part, draft):
            blocks.append(format.call(part, _sendable(format, part.arguments, False)))
    return format.assistant(draft, blocks)


def _sendable(format: Format, arguments: Any, succeeded: bool) -> Any:
    """Arguments as the provider takes them back. If the call succeeded, they parse."""
    if format.arguments_type is str:
        sound = succeeded and type(arguments) is str and arguments[:1] == "{"
        return arguments if sound else as_text(arguments)
    return arguments if succeeded and type(arguments) is dict else as_object(arguments)


def open_calls(format: Format, draft: Draft) -> tuple[Block, ...]:
    """The calls of the application's own tools, as they stand in the history."""
    calls = (one for one in draft.parts if isinstance(one, WrittenCall) and _left_open(one, draft))
    return tuple(format.call(one, _sendable(format, one.arguments, False)) for one in calls)


def _left_open(call: WrittenCall, draft: Draft) -> bool:
    """Whether the call stays in the history for the application to answer."""
    return call.for_application and not call.withdrawn and draft.cut_off is None


def answer_messages(
    settings: Settings,
    calls: Collection[WrittenCall],
    refusals: dict[int, Error],
    results: list[Result],
    caller: Any,
    history: History,
) -> list[Block]:
    """The messages that give each of `calls` its result. Calls past the last result get none."""
    for position in refusals:
        if position <= len(results):
            explain(results[position - 1], refusals[position])
    texts = _texts(settings, calls, results, caller)
    if any(result.media for result in results):
        results = _with_sendable_media(settings, calls, results, texts, history)
    answers = []
    for call in calls:
        if (at := call.position - 1) >= len(results):
            break
        alone = call.size is None
        answers.append((call, texts[at], results[at]) if alone else _joined(call, texts, results))
    return settings.format.answers(answers) if answers else []


def measure(format: Format, history: History) -> HistoryLoad | None:
    """How much of the provider's caps `history` has used, if that is known and matters."""
    if history is None or isinstance(history, HistoryLoad):
        return history
    return HistoryLoad.of(history, format.attached) if format.media.kinds else None


def _texts(
    settings: Settings, calls: Collection[WrittenCall], results: list[Result], caller: Any
) -> list[str]:
    envelope, clipped = settings.envelope, settings.clipped
    # In the list that answers a `run_batch`, a bare string needs its quotes.
    quoted = not envelope and (settings.format.parses_results or any(one.size for one in calls))
    keep = _keeper(settings, clipped, results, caller) if clipped else None
    size, turn_size = settings.max_result_size, settings.max_turn_size
    # What goes to a program takes none of the model's share.
    programs = {call.position - 1 for call in calls if call.from_program}
    for_model = [result for index, result in enumerate(results) if index not in programs]
    texts = iter(render_all(for_model, envelope, size, turn_size, quoted, keep))
    return [_for_program(one) if n in programs else next(texts) for n, one in enumerate(results)]


def _for_program(result: Result) -> str:
    """A program parses the value's JSON, so it gets that alone and whole."""
    if result.error is not None:
        return render(result)
    if len(result.json) <= _PROGRAM_RESULT_SIZE:
        return result.json
    message = f"The call ran, but its value has more than {_PROGRAM_RESULT_SIZE:,} characters."
    return render(replace(result, json="null", error=Error("too_large", message)))


def _keeper(settings: Settings, clipped: ClippedValues, results: list[Result], caller: Any) -> Keep:
    """Stores the clipped values of this turn, with their marks."""
    # A result does not say whether a secret went into it, so any in the turn counts for all.
    tools = [settings.runner.tools.get(one.name) for one in results]
    if any(one.name == RUN_SCRIPT for one in results):  # it may have called any tool
        tools += settings.orchestrator.tools.values()
    sensitive = any(tool and (tool.sensitive or tool.returns_secrets) for tool in tools)
    return lambda result, text: clipped.keep(
        text, caller, untrusted=bool(result.untrusted), sensitive=sensitive
    )


def _with_sendable_media(
    settings: Settings,
    calls: Collection[WrittenCall],
    results: list[Result],
    texts: list[str],
    history: History,
) -> list[Result]:
    """`results` with only the media that can be sent. `texts` are made to say what is missing."""
    format = settings.format
    budget = MediaBudget(format.media, measure(format, history), settings.max_turn_size)
    programs = {call.position - 1 for call in calls if call.from_program}
    chosen = []
    for index, result in enumerate(results):
        offered = result.media if index not in programs and format.carries_media(result) else ()
        sent = tuple(media for media in map(budget.admit, offered) if media is not None)
        chosen.append(replace(result, media=sent))
        enveloped = settings.envelope or result.untrusted or result.error or result.note
        if (missing := len(result.media) - len(sent)) and enveloped and index not in programs:
            texts[index] = f'{texts[index][:-1]},"media_not_attached":{missing}}}'
    return chosen


def _joined(call: WrittenCall, texts: list[str], results: list[Result]) -> Answer:
    """The one answer to a `run_batch`, from those to the calls in it."""
    span = slice(call.position - 1, call.position - 1 + (call.size or 0))
    inside = results[span]
    whole = replace(
        inside[0],
        error=None if any(result.ok for result in inside) else inside[0].error,
        media=tuple(media for result in inside for media in result.media),
        untrusted=tuple(name for result in inside for name in result.untrusted),
    )
    return call, run_batch.join(texts[span], all(result.ok for result in inside)), whole
