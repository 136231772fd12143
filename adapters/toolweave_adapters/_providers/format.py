"""What a provider's format must supply. A format only translates: it runs and decides nothing."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, ClassVar

from toolweave import Result

from .._common.definitions import Schema
from .assembler import Assembler, StreamSettings
from .draft import Draft, WrittenCall
from .media import Attached, MediaLimits
from .sdk_values import Block
from .strict import Dialect
from .turn import Usage

Answer = tuple[WrittenCall, str, Result]
"""A call, the text that answers it, and the result that the text was made from."""


class Format(ABC):
    """One provider's way to write tools, calls, results and requests.

    Attributes:
        name: The adapter's class, for messages and for stored turns.
        takes: What a whole response may be given as, for messages.
        tool_name: The tool names that the provider takes.
        parameter_name: The parameter names that it takes, or None if it takes any.
        max_tools: How many tools a request may have.
        max_description: How many characters a tool's description may have.
        strict: The schemas that it can enforce, if any.
        media: The files that it takes in results.
        arguments_type: How a call holds its arguments: as JSON text or as an object.
        calls_arrive_whole: A turn that is cut off never ends in half a call.
        parses_results: Results are sent as JSON values, so a bare string needs its quotes.
        binds_tools: It refuses a request whose tools differ from those of the earlier requests.
        declined: Reasons for a cut-off by which the provider disowns all the calls of the turn.
        unfinished: Reasons for which it wants the turn sent back, so that the model can go on.
        malformed: Reasons that mean a garbled turn, which is worth asking for again.
    """

    name: ClassVar[str]
    takes: ClassVar[str]
    tool_name: ClassVar = re.compile(r"[A-Za-z0-9_-]{1,64}")
    parameter_name: ClassVar[re.Pattern[str] | None] = None
    max_tools: ClassVar[int | None] = None
    max_description: ClassVar[int | None] = None
    strict: ClassVar[Dialect | None] = None
    media: ClassVar = MediaLimits()
    arguments_type: ClassVar[type] = dict
    calls_arrive_whole: ClassVar[bool] = False
    parses_results: ClassVar[bool] = False
    binds_tools: ClassVar[bool] = False
    declined: ClassVar[tuple[str, ...]] = ()
    unfinished: ClassVar[tuple[str, ...]] = ()
    malformed: ClassVar[tuple[str, ...]] = ()

    # Tool definitions

    @abstractmethod
    def define(
        self, name: str, description: str, schema: Schema, fields: Mapping[str, Any]
    ) -> list[Block]:
        """The tool list's entries for one tool, with further `fields` such as `strict`."""

    def group(self, definitions: list[Block]) -> list[Block]:
        """The tool list, from the entries of all the tools."""
        return definitions

    # Reading a turn

    @staticmethod
    @abstractmethod
    def is_event(item: Any) -> bool:
        """Whether `item` is an event of this format's streams."""

    @abstractmethod
    def read(self, source: Any) -> Draft:
        """A whole response or message. Raises one of `MALFORMED` if it has another shape."""

    @abstractmethod
    def assembler(self, settings: StreamSettings) -> Assembler:
        """A reader for one stream."""

    @abstractmethod
    def usage(self, reported: Any) -> Usage:
        """The tokens of a turn, from `Draft.usage`."""

    def unanswered(self, messages: list[Block]) -> tuple[Block, ...]:
        """The items of the assistant's turn, calls aside, that the application has to answer."""
        return ()

    # Writing history

    @abstractmethod
    def call(self, call: WrittenCall, arguments: Any) -> Block:
        """A call as it goes back in the history."""

    @abstractmethod
    def assistant(self, draft: Draft, blocks: list[Block]) -> list[Block]:
        """The assistant's messages. There are none if it said nothing that can be sent back."""

    @abstractmethod
    def answers(self, answers: Iterable[Answer]) -> list[Block]:
        """The messages that answer a turn's calls."""

    def carries_media(self, result: Result) -> bool:
        """Whether files can be attached to this result at all."""
        return True

    def attached(self, block: Block) -> Attached | None:
        """The file that an object of a history stands for, if it is one."""
        return None

    def message(self, text: str, *, from_user: bool) -> Block:
        """A message of plain text, from the user or the assistant."""
        return {"role": "user" if from_user else "assistant", "content": text}

    @abstractmethod
    def text(self, messages: list[Block]) -> str:
        """What the assistant's messages say to the user."""

    # Asking the model

    @abstractmethod
    def request(
        self, client: Any, messages: list[Any], tools: list[Block], stream: bool, arguments: Block
    ) -> Callable[[], Any]:
        """The SDK call that asks the model, ready to be made. `arguments` are the application's."""

    def own_tools(self, arguments: Block) -> list[Any]:
        """The tools that the application offers beside the adapter's."""
        return list(arguments.get("tools") or ())

    @abstractmethod
    def unforced(self, arguments: Block) -> Block:
        """`arguments` without the demand for a tool call, if they have one."""

    def continued(self, arguments: Block, state: str) -> Block:
        """`arguments` for a request that follows a turn with this `Draft.state`."""
        return arguments

    def stores_history(self, arguments: Block) -> bool:
        """Whether the provider keeps the messages of such a request, so that they are sent once."""
        return False


def sdk_call(
    create: Callable[..., Any], arguments: Block, tools: list[Block], stream: bool, **history: Any
) -> Callable[[], Any]:
    """A request in the form that OpenAI's and Anthropic's SDKs share."""
    tools = [*tools, *(arguments.get("tools") or ())]
    extra: Block = {"tools": tools} if tools else {}
    return partial(create, **(arguments | extra | history | ({"stream": True} if stream else {})))


def without(arguments: Block, name: str) -> Block:
    """A copy of `arguments` that lacks one of them."""
    return {key: value for key, value in arguments.items() if key != name}
