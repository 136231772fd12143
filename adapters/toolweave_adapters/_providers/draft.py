"""A model's turn as it was written, in one form for all providers, before anything is run."""

from dataclasses import dataclass, field
from typing import Any

from toolweave import Error

from .._common.arguments import as_object
from .sdk_values import Block

ENDED_EARLY = "the stream ended early"
INCOMPLETE = Error(
    "invalid_arguments",
    "The turn was cut off before this call's arguments were complete, so it did not run.",
    suggestion="Make the call again, with shorter arguments if they were long.",
)
FREE_TEXT = Error("invalid_arguments", "This tool takes JSON arguments, not free text.")


@dataclass(eq=False, slots=True)
class WrittenCall:
    """One call as the model wrote it. `CallList` repairs `id` and `name` in place.

    Attributes:
        block: The provider's own form of the call, for whatever else must be sent back.
        toolset: The provider's group of tools that the name belongs to, if any.
        refusal: Why the call must not run.
        from_program: A program on the provider's server made the call, and will read the result.
        withdrawn: The provider took the call back, so it has no place in the history.
        for_application: It calls a tool that the application offered itself, and must answer.
        position: Its place in the batch, or 0 while it has none.
        size: How many calls it stands for, if it is a `run_batch`.
    """

    block: Block
    id: Any
    name: Any
    arguments: Any
    toolset: str | None = field(default=None, init=False)
    refusal: Error | None = field(default=None, init=False)
    from_program: bool = field(default=False, init=False)
    withdrawn: bool = field(default=False, init=False)
    for_application: bool = field(default=False, init=False)
    position: int = field(default=0, init=False)
    size: int | None = field(default=None, init=False)


@dataclass(slots=True)
class Draft:
    """One turn of the model.

    Attributes:
        parts: The turn's content in order: calls, and blocks that go back untouched.
        cut_off: Why the turn did not end normally.
        head: The fields of the message around the parts, in formats that have any.
        usage: The provider's own count of the turn's tokens.
        state: The id of what the provider keeps for the next request: a container, a response.
    """

    parts: list[WrittenCall | Block]
    cut_off: str | None = None
    head: Block | None = None
    usage: Any = None
    state: str | None = None

    def refuse_all_calls(self, error: Error) -> None:
        """Keep every call from running, reads included."""
        for part in self.parts:
            if isinstance(part, WrittenCall):
                part.refusal = error

    def refuse_unfinished_call(self) -> None:
        """Refuse the call that a turn was cut off in, unless its text shows that it is whole.

        Arguments that the provider has parsed for us look complete wherever they were cut.
        """
        if self.cut_off and self.parts and isinstance(last := self.parts[-1], WrittenCall):
            text = last.arguments if isinstance(last.arguments, str) else ""
            if not as_object(text) and text.strip() != "{}":
                last.refusal = last.refusal or INCOMPLETE
