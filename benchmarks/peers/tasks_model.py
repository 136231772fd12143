"""A model that replays a conversation and charges simulated time for each token, and its clock."""

import asyncio
import json
import random
import re
import selectors
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

Count = Callable[[str], int]
Written = tuple[str, str]
"""A tool's name, and its arguments as JSON."""

# The pieces that BPE tokenizers cut text into first: words, up to three digits, runs of marks.
_PIECE = re.compile(r" ?[A-Z]?[a-z]{1,10}| ?[^\W\d_]{1,4}|\d{1,3}| ?(?:[^\w\s]|_){1,3}|\s+")
# The special tokens that a chat template puts around each call.
_FRAMING = 6
_CHARACTERS_PER_CHUNK = 16


def estimate(text: str) -> int:
    return len(_PIECE.findall(text))


def compact(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


@dataclass(frozen=True)
class Pace:
    """Seconds to a model's first token, and the tokens that it reads and writes in a second."""

    first_token: float
    reading: float
    writing: float


@dataclass(frozen=True)
class Latency:
    """A tool call's seconds: log-normal, with the given mean and sigma."""

    mean: float
    spread: float
    seed: int

    def of(self, call: str) -> float:
        """Drawn from the call itself, so that it takes as long whichever way it is made."""
        draw = random.Random(f"{self.seed}:{call}")
        return self.mean * draw.lognormvariate(-(self.spread**2) / 2, self.spread)


class Model:
    """A Chat Completions client that writes the calls of each turn, and then the answer.

    Attributes:
        definitions: The tokens of the tool definitions, which are read again in every turn.
        results: The tokens of the results, each counted once.
        read: The tokens of every prompt, whole.
    """

    def __init__(
        self, turns: Sequence[Sequence[Written]], answer: str, pace: Pace, count: Count
    ) -> None:
        self._turns, self._answer, self._pace, self._count = turns, answer, pace, count
        self.turns = self.definitions = self.results = self.read = self.written = 0
        self.chat = SimpleNamespace(completions=self)

    async def create(self, *, messages: list[Any], tools: list[Any], **_: Any) -> Any:
        """As `client.chat.completions.create(stream=True)`."""
        self.definitions = sum(self._count(compact(tool["function"])) for tool in tools)
        self.results = sum(self._count(m["content"]) for m in messages if m["role"] == "tool")
        prompt = [message["content"] or "" for message in messages]
        for message in messages:
            calls = (call["function"] for call in message.get("tool_calls", ()))
            prompt += [call["name"] + call["arguments"] for call in calls]
        return self._chunks(self.definitions + sum(map(self._count, prompt)))

    async def _chunks(self, prompt: int) -> AsyncIterator[Any]:
        calls = self._turns[self.turns] if self.turns < len(self._turns) else ()
        self.turns += 1
        self.read += prompt
        await asyncio.sleep(self._pace.first_token + prompt / self._pace.reading)
        for index, (name, arguments) in enumerate(calls):
            await self._write(self._count(name) + _FRAMING)
            entry = {"index": index, "id": f"call_{self.turns}_{index}", "function": {"name": name}}
            yield _chunk({"tool_calls": [entry]})
            self.written += (tokens := self._count(arguments))
            for start in range(0, len(arguments), _CHARACTERS_PER_CHUNK):
                piece = arguments[start : start + _CHARACTERS_PER_CHUNK]
                await asyncio.sleep(tokens * len(piece) / len(arguments) / self._pace.writing)
                yield _chunk({"tool_calls": [{"index": index, "function": {"arguments": piece}}]})
        await self._write(1 if calls else self._count(self._answer))
        yield _chunk({}, "tool_calls") if calls else _chunk({"content": self._answer}, "stop")

    async def _write(self, tokens: int) -> None:
        self.written += tokens
        await asyncio.sleep(tokens / self._pace.writing)


def _chunk(delta: dict[str, Any], finish_reason: str | None = None) -> dict[str, Any]:
    return {"choices": [{"delta": delta, "finish_reason": finish_reason}]}


class _Skipping(selectors.DefaultSelector):
    now = 0.0

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        self.now += timeout or 0.0
        return super().select(None if timeout is None else 0)


class VirtualLoop(asyncio.SelectorEventLoop):
    """Jumps to the next timer instead of waiting for it. CPU time does not count."""

    def __init__(self) -> None:
        self._clock = _Skipping()
        super().__init__(self._clock)

    def time(self) -> float:
        return self._clock.now
