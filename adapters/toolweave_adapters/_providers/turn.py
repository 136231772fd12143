"""What an adapter gives back, and what it stores so that a paused turn can be rebuilt."""

import base64
import json
import secrets
from dataclasses import asdict, dataclass
from typing import Any, Literal

from toolweave import Error, Request, Results

from .draft import Block, Written

_VERSION = 1


@dataclass(slots=True)
class Turn:
    """One turn of the model, answered.

    Attributes:
        messages: The assistant's turn, safe to send back, then the results in call order.
        cut_off: Why the model's turn did not end normally, such as "max_tokens". No write ran.
    """

    results: Results
    messages: list[Any]
    cut_off: str | None = None

    @property
    def pending(self) -> tuple[Request, ...]:
        """The calls that wait for approval."""
        return self.results.pending


@dataclass(frozen=True, slots=True)
class ModelEvent:
    """An event of the provider's stream, passed on as it arrived.

    Attributes:
        kind: "text" if it adds to the answer that the user reads, which is then in `text`.
    """

    kind: Literal["text", "provider"]
    text: str
    raw: Any


@dataclass(slots=True)
class Paused:
    """The model's side of a paused turn.

    Attributes:
        attachment: The host's own.
    """

    format: str
    assistant: list[Block]
    calls: list[Written]
    refusals: dict[int, Error]
    attachment: str | None

    def dumps(self) -> str:
        # Bedrock's reasoning holds bytes. The key that marks them is one no model could guess.
        tag = secrets.token_hex(8)
        calls = [[c.block, c.id, c.name, c.position, c.size] for c in self.calls]
        refusals = [[position, asdict(error)] for position, error in self.refusals.items()]
        turn = json.dumps(
            [self.assistant, calls, refusals, self.attachment],
            default=lambda data: {tag: base64.b64encode(data).decode()},
        )
        return json.dumps({"version": _VERSION, "format": self.format, "bytes": tag, "turn": turn})

    @classmethod
    def loads(cls, text: str | None) -> "Paused":
        try:
            stored = json.loads(text or "")
            version, tag = stored["version"], stored["bytes"]
        except (ValueError, TypeError, KeyError):
            raise ValueError("it was not started by an adapter") from None
        if version != _VERSION:
            raise ValueError(f"its turn is stored in version {version}, and this is {_VERSION}")
        assistant, calls, refusals, attachment = json.loads(
            stored["turn"],
            object_hook=lambda node: base64.b64decode(node[tag]) if tag in node else node,
        )
        return cls(
            stored["format"],
            assistant,
            [Written(b, id, name, None, position=at, size=n) for b, id, name, at, n in calls],
            {position: Error(**error) for position, error in refusals},
            attachment,
        )
