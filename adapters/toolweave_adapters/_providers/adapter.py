"""The methods that applications call, which are the same for every provider's format."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar, Unpack

from toolweave import Call, Decisions, Event, Orchestrator, ResumeOptions, RunOptions
from toolweave.lowlevel import run_blocking

from .._common.read_result import ClippedValues
from .._common.render import MAX_RESULT_SIZE, MAX_TURN_SIZE
from .agent_loop import AgentLoop, Only
from .conversation import Conversation
from .event_source import stream_in
from .format import Format
from .names import Names
from .numbering import CallList
from .reading import EventReader, read_whole
from .settings import Fields, Scripts, Settings
from .tool_list import tool_list
from .turn import ModelEvent, Turn
from .turn_batch import TurnBatch
from .turn_run import NewTurn, ResumedTurn

if TYPE_CHECKING:
    from ..scripts import Session


class Adapter:
    """Shows tools to a model and answers its turns. There is a subclass for each provider's format.

    An adapter keeps nothing about a conversation, so one can serve all requests and threads.

    Example:
        ```python
        chat = OpenAIChat(orchestrator)
        response = await client.chat.completions.create(
            model=model, messages=messages, tools=chat.tools()
        )
        turn = await chat.run(response)
        messages += turn.messages
        ```

    Args:
        orchestrator: Has the tools, and runs the calls.
        references: Teach the model to use one call's result in another. With False, arguments are
            plain data in which nothing is filled in.
        strict: Have the provider enforce schemas, for as many tools as it allows.
        run_batch: Also offer `run_batch`, for a model that writes only one call a turn.
        read_result: Also offer `read_result`, which pages or searches a value that was clipped.
        scripts: Also offer `run_script`, which runs Python that calls the tools. With "only", it
            is offered in place of the tools. It needs the `scripts` extra.
        final_answer: Let a script end the task with an answer of its own.
        fields: The provider's own fields for the definitions, by tool name, by tag, or "*" for all:
            `{"rare": {"defer_loading": True}}`.
        envelope: False sends successes bare, unless they are untrusted.
        max_result_size: Characters of one value that the model reads. The rest is clipped.
        max_turn_size: The same for all the values of a turn.
        max_stream_size: Characters of a streamed turn. Past it, the turn counts as cut off.
    """

    _format_class: ClassVar[type[Format]]
    """The translation to and from the provider's JSON."""

    def __init__(
        self,
        orchestrator: Orchestrator,
        *,
        references: bool = True,
        strict: bool = False,
        run_batch: bool = False,
        read_result: bool = False,
        scripts: Scripts = False,
        final_answer: bool = False,
        fields: Fields | None = None,
        envelope: bool = True,
        max_result_size: int = MAX_RESULT_SIZE,
        max_turn_size: int = MAX_TURN_SIZE,
        max_stream_size: int = 32_000_000,
    ) -> None:
        format, runner, clipped = self._format_class(), orchestrator, None
        if read_result:
            clipped = ClippedValues(min(max_result_size, max_turn_size))
            runner = orchestrator.with_tools([*orchestrator.tools.values(), *clipped.tools])
        self._settings = Settings(
            orchestrator=orchestrator,
            runner=runner,
            format=format,
            names=Names(orchestrator.tools.values(), format),
            clipped=clipped,
            references=references,
            strict=strict,
            run_batch=run_batch,
            scripts=scripts,
            final_answer=final_answer,
            fields=fields or {},
            envelope=envelope,
            max_result_size=max_result_size,
            max_turn_size=max_turn_size,
            max_stream_size=max_stream_size,
        )

    @property
    def orchestrator(self) -> Orchestrator:
        """The orchestrator that this adapter was given."""
        return self._settings.orchestrator

    def tools(
        self,
        *,
        only: Collection[str] | None = None,
        untrusted: bool = False,
        references: bool | None = None,
        strict: bool | None = None,
        run_batch: bool | None = None,
        fields: Fields | None = None,
    ) -> list[Any]:
        """The tool definitions for a request.

        Send the same list in every request of a conversation: Claude refuses one that has changed,
        and every provider's prompt cache misses. To withhold a tool later on, give `only` or
        `untrusted` to `run` alone.

        What a provider would refuse is shown in another form, and calls are checked against the
        original. A tool named `files/read` is shown as `files_read`, with a hash if that clashes or
        is too long. A schema with `anyOf`, `oneOf`, `allOf` or `not` at its root is shown as one
        list of parameters, with the rule in words.

        Args:
            only: Names or tags of the tools to show. Give the same to `run`.
            untrusted: Leave out `sensitive` tools. Give the same to `run`.
            references: In place of the adapter's option. Give the same to `run`.
            strict: In place of the adapter's option.
            run_batch: In place of the adapter's option.
            fields: In place of the adapter's option.
        """
        settings = self._with(
            references=references, strict=strict, run_batch=run_batch, fields=fields
        )
        return tool_list(settings, only, untrusted)

    async def run(
        self,
        source: Any,
        *,
        session: "Session | None" = None,
        history: Sequence[Any] | None = None,
        **options: Unpack[RunOptions],
    ) -> Turn:
        """Run the calls of one turn.

        Models and gateways sometimes send a turn that the provider would refuse in the next
        request. It is repaired in `turn.messages`, and `source` is left as it is. Thinking blocks,
        signatures and tools that the provider ran go back as they came.

        - A missing or repeated call id is replaced, in both the call and its result.
        - A call that is repeated with the same id, name and arguments runs once, unless a
          conflicting write lies between the two. A later reference by position works if only one
          way of counting fits, which the name in `{{call:2:get_order}}` usually settles.
        - A model's own namespace is dropped, so `functions.read` calls `read`.
        - Arguments that are not a JSON object become `{}`, and the call gets an error.
        - A free-text (`custom`) call, or a member of an Anthropic toolset, gets an error. No
          registered tool of that name runs.
        - Blank text, and reasoning that was cut off, are removed. A turn with nothing left has no
          messages.

        Args:
            source: A response, a message or a stream, as the SDK's objects or as dicts.
            session: Holds the variables of this conversation's scripts. Without one, each turn's
                scripts start afresh.
            history: The messages before this turn. The provider's caps on images and files are
                then kept over the whole request, and not just over this turn.
            options: Those of `Orchestrator.run`, such as `caller`, `key` and `timeout`.

        Raises:
            ValueError: `source` is not in this adapter's format.
        """
        return await NewTurn(self._settings, source, options, session, history).run()

    def run_sync(
        self,
        source: Any,
        *,
        session: "Session | None" = None,
        history: Sequence[Any] | None = None,
        **options: Unpack[RunOptions],
    ) -> Turn:
        """`run`, for code that is not async."""
        return run_blocking(self.run(source, session=session, history=history, **options))

    def start(
        self,
        source: Any,
        *,
        session: "Session | None" = None,
        history: Sequence[Any] | None = None,
        **options: Unpack[RunOptions],
    ) -> TurnBatch:
        """`run`, with the provider's events and the calls' events as they happen.

        Example:
            ```python
            async with chat.start(stream) as batch:
                async for event in batch:
                    if event.kind == "text":
                        print(event.text, end="")
            messages += batch.turn.messages
            ```
        """
        return TurnBatch(NewTurn(self._settings, source, options, session, history))

    async def resume(
        self,
        results_id: str,
        decisions: Decisions,
        *,
        session: "Session | None" = None,
        **options: Unpack[ResumeOptions],
    ) -> Turn:
        """Continue a paused turn. Its messages replace the paused turn's, one for one.

        Args:
            results_id: The paused turn's `results.id`.
            decisions: True, False or a `Decision`, by the `key` of each request in `pending`.
            session: The session that is to get the variables of a script that was paused.
            options: Those of `Orchestrator.resume`. `caller` must be the same as at the start.
        """
        turn = ResumedTurn(self._settings, results_id, decisions, options, session)
        return await turn.execute(None)

    def resume_sync(
        self,
        results_id: str,
        decisions: Decisions,
        *,
        session: "Session | None" = None,
        **options: Unpack[ResumeOptions],
    ) -> Turn:
        """`resume`, for code that is not async."""
        return run_blocking(self.resume(results_id, decisions, session=session, **options))

    def start_resume(
        self,
        results_id: str,
        decisions: Decisions,
        *,
        session: "Session | None" = None,
        **options: Unpack[ResumeOptions],
    ) -> TurnBatch:
        """`resume`, with the calls' events as they happen. Use it as you would `start`."""
        return TurnBatch(ResumedTurn(self._settings, results_id, decisions, options, session))

    def calls(self, source: Any) -> list[Call]:
        """The calls in `source`: a response, a message or a list of events. Nothing runs."""
        settings = self._settings
        # With a key, the ids that have to be made up are the same each time.
        calls = CallList(settings, {"key": "calls", "references": settings.references})
        if (stream := stream_in(source, settings.format)) is None:
            read_whole(settings, source, calls)
        else:
            reader = EventReader(settings, calls)
            for event in stream:
                reader.feed(event)
            reader.close()
        return calls.calls

    async def run_agent(
        self,
        client: Any,
        messages: str | Sequence[Any],
        *,
        max_turns: int = 10,
        max_repeats: int | None = 3,
        stream: bool = False,
        on_event: Callable[[ModelEvent | Event], object] | None = None,
        options: RunOptions | None = None,
        only: Only = None,
        withhold: bool = True,
        scripts: Scripts | None = None,
        session: "Session | None" = None,
        **request: Any,
    ) -> Conversation:
        """Ask the model, run its calls, and ask again until it answers.

        An exception that ends the run gets a `messages` attribute, the history so far, since tools
        may have done things that the next attempt must know about.

        Example:
            ```python
            run = await chat.run_agent(AsyncOpenAI(), "Where is order 7?", model=model)
            print(run.stop, run.text, run.usage)
            ```

        A forced `tool_choice` applies until the model has made a call, so that it can then answer.
        After a malformed call or a reply with no candidates, the model is asked again, twice at
        most. A `key` in `options` is extended for each turn. The list of tools stays the same
        unless `only` is a function, and even then Anthropic and Bedrock are shown every tool; the
        others are refused when called.

        To find untrusted content, the loop reads the history for results of `untrusted` tools, and
        for web pages and MCP results that OpenAI or Anthropic fetched themselves. In a stream, a
        page that the provider fetches counts only from the next turn on.

        Args:
            client: The provider's own SDK client, sync or async.
            messages: The history, which is not changed, or the user's first message.
            max_turns: How many requests to make at most.
            max_repeats: Stop once this many turns in a row have had the same calls and the same
                results. None never does, for a model that has to poll.
            stream: Start reads while the model is still writing.
            on_event: Called, and awaited if need be, with each event of `start`.
            options: For each turn's batch: `caller`, `deps`, `timeout` and so on.
            only: Names or tags of the tools that may be called, or a function of the history that
                gives them before each turn. It may be async.
            withhold: Once the history holds untrusted content, refuse calls of `sensitive` tools,
                and ask before writes that have `confirm=False`.
            scripts: In place of the adapter's option.
            session: For the scripts. By default the conversation has its own.
            request: For the SDK: `model` and so on. Tools given here go beside the adapter's.
        """
        loop = AgentLoop(
            self._with(scripts=scripts),
            client,
            request,
            options=options or {},
            only=only,
            stream=stream,
            on_event=on_event,
            withhold=withhold,
        )
        return await loop.run(messages, session, max_turns, max_repeats)

    def _with(self, **options: Any) -> Settings:
        """The adapter's settings, with those of `options` that are not None in their place."""
        given = {name: value for name, value in options.items() if value is not None}
        return replace(self._settings, **given)
