"""Everything that the provider formats share. A format only translates."""

import inspect
import re
from abc import ABC, abstractmethod
from collections.abc import AsyncIterable, Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Unpack

from toolweave import (
    Call,
    Decisions,
    Error,
    Media,
    Orchestrator,
    Result,
    Results,
    ResumeOptions,
    RunOptions,
    TurnCutOff,
)
from toolweave.lowlevel import run_blocking

from .._common import run_batch as _run_batch
from .._common.definitions import Schema, describe, parameters
from .._common.render import MAX_RESULT_SIZE, MAX_TURN_SIZE, render_all
from . import agent_loop
from .assembler import Assembler, Setting
from .draft import Block, Draft, Written, as_object, as_text
from .numbering import Ledger, Names, explain
from .stream import MALFORMED, Reader, TurnBatch
from .strict import Dialect, StrictRequest
from .turn import Paused, Turn

Answer = tuple[Written, str, Result]

# In base64, this stays under the 32 MB that Anthropic takes in one request.
_MEDIA_BYTES = 20_000_000


class Adapter(ABC):
    """Answers a model's turn in one provider's format.

    Args:
        references: Teach the model to chain calls: return shapes, the syntax, wider schemas.
        strict: Have the provider enforce schemas, for as many tools as it allows.
        run_batch: Also offer `run_batch`, for a model that writes only one call a turn.
        envelope: False sends successes bare, unless they are untrusted.
        max_result_size: Characters of one value that the model reads. The rest is clipped.
        max_turn_size: The same for all the values of a turn.
        max_stream_size: Characters of a streamed turn. Past it, the turn counts as cut off.
    """

    _INPUT: ClassVar[str]
    _ASSEMBLER: ClassVar[type[Assembler]]
    _NAME: ClassVar = re.compile(r"[A-Za-z0-9_-]{1,64}")
    _STRICT: ClassVar[Dialect | None] = None
    _ARGUMENTS: ClassVar[type] = dict
    _QUOTED: ClassVar[bool] = False
    _GOES_ON: ClassVar[tuple[str, ...]] = ()

    def __init__(
        self,
        orchestrator: Orchestrator,
        *,
        references: bool = True,
        strict: bool = False,
        run_batch: bool = False,
        envelope: bool = True,
        max_result_size: int = MAX_RESULT_SIZE,
        max_turn_size: int = MAX_TURN_SIZE,
        max_stream_size: int = 32_000_000,
    ) -> None:
        if min(max_result_size, max_turn_size, max_stream_size) < 1:
            raise ValueError("max_result_size, max_turn_size and max_stream_size must be positive.")
        self.orchestrator = orchestrator
        self._references = references
        self._strict = strict
        self._run_batch = run_batch
        self._envelope = envelope
        self._max_result_size = max_result_size
        self._max_turn_size = max_turn_size
        self._max_stream_size = max_stream_size
        self._names = Names.of(orchestrator.tools, self._NAME)

    def tools(
        self,
        *,
        only: Collection[str] | None = None,
        untrusted: bool = False,
        references: bool | None = None,
        strict: bool | None = None,
        run_batch: bool | None = None,
    ) -> list[Any]:
        """The tool definitions for a request. The last three options default to the adapter's.

        Args:
            only: Names or tags of the tools to show. Give the same to `run`.
            untrusted: Withhold `sensitive` tools. Give the same to `run`.
        """
        references = self._references if references is None else references
        strict = self._strict if strict is None else strict
        request = StrictRequest(self._STRICT) if strict and self._STRICT else None
        offered = self.orchestrator.offered(only=only, untrusted=untrusted)
        definitions = []
        for tool in offered:
            text = describe(tool, teach=tool is offered[0]) if references else tool.description
            closed = request and request.admit(parameters(tool, references=references, strict=True))
            schema = closed or parameters(tool, references=references)
            definitions.append(
                self._define(self._names.shown[tool.name], text, schema, bool(closed))
            )
        if offered and (self._run_batch if run_batch is None else run_batch):
            if _run_batch.NAME in self._names.registered:
                raise ValueError(f"run_batch=True, but a tool is already called {_run_batch.NAME}.")
            schema = _run_batch.schema(self._names.shown[tool.name] for tool in offered)
            definitions.append(self._define(_run_batch.NAME, _run_batch.DESCRIPTION, schema, False))
        return self._group(definitions)

    async def run(self, source: Any, **options: Unpack[RunOptions]) -> Turn:
        """Run the calls in a response, a message or a stream, as SDK objects or dicts."""
        if (stream := self._stream(source)) is not None:
            async with TurnBatch(self, stream, None, options, relay=False) as batch:
                pass
            return batch.turn
        draft, ledger = self._whole(source, options.get("key"))
        options["attachment"] = partial(self._store, draft, ledger, options.get("attachment"))
        results = await self.orchestrator.run(self._batch(draft, ledger), **options)
        return self._turn(draft, ledger, results)

    def run_sync(self, source: Any, **options: Unpack[RunOptions]) -> Turn:
        """`run`, for threaded hosts."""
        return run_blocking(self.run(source, **options))

    def start(self, source: Any, **options: Unpack[RunOptions]) -> TurnBatch:
        """`run`, as a context manager that gives the provider's events and the tools' events."""
        if (stream := self._stream(source)) is not None:
            return TurnBatch(self, stream, None, options, relay=True)
        return TurnBatch(self, None, self._whole(source, options.get("key")), options, relay=True)

    async def resume(
        self, results_id: str, decisions: Decisions, **options: Unpack[ResumeOptions]
    ) -> Turn:
        """Continue a paused turn. Its messages replace the paused turn's, one for one."""
        results = await self.orchestrator.resume(results_id, decisions, **options)
        try:
            paused = Paused.loads(results.attachment)
            if paused.format != self._format():
                raise ValueError(f"it was started by {paused.format}")
        except ValueError as error:
            raise ValueError(
                f"The batch was resumed, but {self._format()} cannot write its messages: {error}. "
                "Resume it again from where it was started; no call will be repeated."
            ) from None
        results.attachment = paused.attachment
        answers = self._answer(paused.calls, paused.refusals, results)
        return Turn(results, paused.assistant + answers)

    def resume_sync(
        self, results_id: str, decisions: Decisions, **options: Unpack[ResumeOptions]
    ) -> Turn:
        """`resume`, for threaded hosts."""
        return run_blocking(self.resume(results_id, decisions, **options))

    def calls(self, source: Any) -> list[Call]:
        """The calls in a response, a message or a list of events. Nothing runs."""
        if (stream := self._stream(source)) is None:
            return self._whole(source, "calls")[1].calls
        reader = Reader(self, "calls")
        for event in stream:
            reader.feed(event)
        reader.close()
        return reader.ledger.calls

    run_agent = agent_loop.run_agent

    @classmethod
    def _format(cls) -> str:
        return next(base for base in cls.__mro__ if "_INPUT" in vars(base)).__name__

    def _assembler(self, setting: Setting) -> Assembler:
        return self._ASSEMBLER(setting)

    def _stream(self, source: Any) -> Any:
        """The events in `source`, or None if it is a whole response."""
        if isinstance(source, dict):
            return source.get("stream")  # as boto3 returns one
        if isinstance(source, list | tuple):
            return source if any(map(self._is_event, source[:3])) else None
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
        raise TypeError(f"{self._format()} takes {self._INPUT} or a stream, not {kind}.{hint}")

    def _whole(self, source: Any, key: str | None) -> tuple[Draft, Ledger]:
        try:
            draft = self._read(source)
        except MALFORMED as error:
            if isinstance(source, dict) and source.get("error"):
                raise ValueError(f"This is an error, not a response: {source['error']}") from None
            raise ValueError(
                f"{self._format()} takes {self._INPUT} or a stream, and this is none of them: "
                f"{'it has no ' if isinstance(error, KeyError) else ''}{error}."
            ) from error
        ledger = Ledger(self.orchestrator, self._names, key)
        for part in draft.parts:
            if type(part) is Written:
                ledger.add(part)
        return draft, ledger

    def _batch(self, draft: Draft, ledger: Ledger) -> Iterable[Call]:
        return ledger.calls if draft.cut_off is None else _cut_off(ledger.calls, draft.cut_off)

    def _turn(self, draft: Draft, ledger: Ledger, results: Results) -> Turn:
        answered = results[:]
        messages = self._history(draft, answered, len(answered))
        messages += self._answer(ledger.kept, ledger.refusals, answered)
        return Turn(results, messages, draft.cut_off)

    def _store(self, draft: Draft, ledger: Ledger, own: Callable[[], str] | None) -> str:
        assistant = self._history(draft, [], len(ledger.calls))
        paused = Paused(self._format(), assistant, ledger.kept, ledger.refusals, own and own())
        return paused.dumps()

    def _history(self, draft: Draft, results: list[Result], count: int) -> list[Block]:
        """The assistant's turn, with those of its calls that are among the first `count`."""
        blocks = []
        for part in draft.parts:
            if not isinstance(part, Written):
                blocks.append(part)
            elif 0 < part.position <= count and not part.void:
                arguments = part.arguments
                # Arguments that a call succeeded on are known to parse, and need no second look.
                if not (
                    type(arguments) is self._ARGUMENTS
                    and results
                    and results[part.position - 1].error is None
                    and (type(arguments) is dict or part.arguments[:1] == "{")
                ):
                    arguments = (as_text if self._ARGUMENTS is str else as_object)(arguments)
                blocks.append(self._call(part, arguments))
        return self._assistant(draft, blocks)

    def _answer(
        self, calls: list[Written], refusals: dict[int, Error], results: Results | list[Result]
    ) -> list[Block]:
        count = len(results)
        for position in refusals:
            if position <= count:
                explain(results[position - 1], refusals[position])
        # In the list that answers a `run_batch`, a bare string needs its quotes.
        quoted = not self._envelope and (self._QUOTED or any(call.size for call in calls))
        texts = render_all(
            results, self._envelope, self._max_result_size, self._max_turn_size, quoted
        )
        for result in results:
            if result.media:
                results = self._choose_media(list(results), texts)
                break
        answers = []
        for call in calls:
            if (at := call.position - 1) >= count:
                break
            alone = call.size is None
            answers.append(
                (call, texts[at], results[at]) if alone else self._join(call, texts, results)
            )
        return self._answers(answers) if answers else []

    def _choose_media(self, results: list[Result], texts: list[str]) -> list[Result]:
        """Keep the media that the provider takes. The model is told of what it will not see."""
        attached: list[Media] = []
        # A text file is read like any other output, so it must not be a way round the clipping.
        room, text_room = _MEDIA_BYTES, self._max_turn_size
        for index, result in enumerate(results):
            before = len(attached)
            for media in result.media:
                kind = media.media_type.partition(";")[0].strip().lower()
                media, size = Media(media.data, kind, media.name), len(media.data)
                text_size = size if kind.startswith("text/") else 0
                if 0 < size <= room and text_size <= text_room and self._takes(media, attached):
                    attached.append(media)
                    room, text_room = room - size, text_room - text_size
            results[index] = replace(result, media=tuple(attached[before:]))
            missing = len(result.media) - len(results[index].media)
            if missing and (self._envelope or result.untrusted):
                texts[index] = f'{texts[index][:-1]},"media_not_attached":{missing}}}'
        return results

    def _takes(self, media: Media, attached: list[Media]) -> bool:
        """Whether the provider takes this in a result, beside those already in the turn."""
        return False

    def _join(self, call: Written, texts: list[str], results: Results | list[Result]) -> Answer:
        span = slice(call.position - 1, call.position - 1 + (call.size or 0))
        inside, texts = results[span], texts[span]
        whole = replace(
            inside[0],
            error=None if any(result.ok for result in inside) else inside[0].error,
            media=tuple(media for result in inside for media in result.media),
            untrusted=tuple(name for result in inside for name in result.untrusted),
        )
        return call, _run_batch.join(texts, all(result.ok for result in inside)), whole

    def _group(self, definitions: list[Block]) -> list[Block]:
        return definitions

    @abstractmethod
    def _define(self, name: str, description: str, schema: Schema, strict: bool) -> Block: ...

    @staticmethod
    @abstractmethod
    def _is_event(item: Any) -> bool: ...

    @abstractmethod
    def _read(self, source: Any) -> Draft: ...

    @abstractmethod
    def _call(self, call: Written, arguments: Any) -> Block:
        """A call as it goes back in the history."""

    @abstractmethod
    def _assistant(self, draft: Draft, blocks: list[Block]) -> list[Block]:
        """The assistant's messages. There are none if it said nothing that can be sent back."""

    @abstractmethod
    def _answers(self, answers: list[Answer]) -> list[Block]: ...

    @abstractmethod
    def _text(self, messages: list[Block]) -> str:
        """What the assistant's messages say to the user."""

    @abstractmethod
    def _request(
        self, client: Any, messages: list[Any], tools: list[Block], stream: bool, request: Block
    ) -> Callable[[], Any]:
        """The SDK call that asks the model, ready to be made."""

    def _user(self, text: str) -> Block:
        return {"role": "user", "content": text}


def sdk_call(
    create: Callable[..., Any], request: Block, tools: list[Block], stream: bool, **history: Any
) -> Callable[[], Any]:
    """A request in the form that OpenAI's and Anthropic's SDKs share."""
    tools = [*tools, *request.get("tools", ())]
    extra: Block = {"tools": tools} if tools else {}
    return partial(create, **(request | extra | history | ({"stream": True} if stream else {})))


def _cut_off(calls: list[Call], reason: str) -> Iterator[Call]:
    yield from calls
    raise TurnCutOff(reason)
