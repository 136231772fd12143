"""What an adapter gives back for one turn of the model."""

from dataclasses import dataclass
from typing import Any, Literal

from toolweave import Request, Results


@dataclass(frozen=True, slots=True)
class Usage:
    """Tokens as the provider counted them, with one meaning in all formats. Two can be added.

    Attributes:
        input_tokens: All that the model read, whether or not from the provider's cache.
        output_tokens: All that the model wrote, its reasoning included.
        cached_tokens: The part of `input_tokens` that was read from the cache.
    """

    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            self.cached_tokens + other.cached_tokens,
        )


@dataclass(slots=True)
class Turn:
    """One turn of the model, answered.

    Attributes:
        results: One result for each call, in call order. `results.id` names a pause to `resume`.
        messages: The assistant's turn, safe to send back, then the results in call order.
        cut_off: Why the model's turn did not end normally, such as "max_tokens". No write ran.
        usage: The tokens of the request that gave this turn, or zeros if none were reported.
        unanswered: The provider's items in `messages` that only the application can answer, such
            as a call of a built-in shell tool. Add their answers before the next request.
        answer: What a script gave as the final answer to the task.
    """

    results: Results
    messages: list[Any]
    cut_off: str | None = None
    usage: Usage = Usage()
    unanswered: tuple[Any, ...] = ()
    answer: str | None = None

    @property
    def pending(self) -> tuple[Request, ...]:
        """The calls that wait for approval."""
        return self.results.pending


@dataclass(frozen=True, slots=True)
class ModelEvent:
    """An event of the provider's stream, passed on as it arrived.

    Attributes:
        kind: "text" if it adds to the answer that the user reads, and otherwise "provider".
        text: That piece of the answer.
        raw: The provider's own event.
    """

    kind: Literal["text", "provider"]
    text: str
    raw: Any
