"""What `run_agent` gives back, and takes again to go on."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from toolweave import Request

from .turn import Turn, Usage

if TYPE_CHECKING:
    from ..scripts import Session

Stop = Literal["answered", "needs_approval", "needs_answer", "cut_off", "repeating", "max_turns"]


class Messages(list[Any]):
    """A history that remembers what the next request needs besides the messages themselves.

    So `run_agent(client, run.messages)` goes on where the last run stopped.

    Attributes:
        state: The id of what the provider keeps: Anthropic's container, OpenAI's latest response.
        last_stored: The latest message that the provider has, where it keeps the history itself.
        mid_task: The model has made calls and not yet answered, so a forced call has been made.
        session: Holds the variables of the conversation's scripts.
    """

    state: str | None = None
    last_stored: Any = None
    mid_task: bool = False
    session: "Session | None" = None

    @classmethod
    def copy_of(cls, messages: Any) -> "Messages":
        """A copy of any sequence of messages, which remembers whatever the original does."""
        copy = cls(messages)
        if isinstance(messages, Messages):
            vars(copy).update(vars(messages))
        return copy

    def __getstate__(self) -> dict[str, Any]:
        # A session holds its orchestrator, which must not be copied or pickled with the messages.
        return vars(self) | {"session": None}

    def not_stored(self) -> list[Any]:
        """The messages that the provider has not seen yet."""
        for index in reversed(range(len(self))):
            if self[index] == self.last_stored:
                return self[index + 1 :]
        return self[:]


@dataclass(slots=True)
class Conversation:
    """Where `run_agent` stopped.

    Attributes:
        stop: Why. "answered": the task is done. "needs_approval": see `pending`. "needs_answer":
            see `unanswered`. "cut_off": see the last turn's `cut_off`. "repeating" and "max_turns":
            the limits of `run_agent` were reached.
        messages: The whole history. Give it to `run_agent` again to go on.
        text: The model's answer, if it gave one.
        turns: The turns that this run added. The last has the `results.id` to resume.
        session: Holds the variables of the scripts, if scripts were offered.
    """

    stop: Stop
    messages: list[Any]
    text: str
    turns: list[Turn]
    session: "Session | None" = None

    @property
    def pending(self) -> tuple[Request, ...]:
        """The calls that wait for approval."""
        return self.turns[-1].pending

    @property
    def unanswered(self) -> tuple[Any, ...]:
        """The provider's items whose answers the application must add to `messages`."""
        return self.turns[-1].unanswered

    @property
    def usage(self) -> Usage:
        """The tokens of all the requests of this run."""
        return sum((turn.usage for turn in self.turns), Usage())
