"""A scripted model that charges simulated time for every token, and the clock that it runs on."""

import asyncio
import json
import random
import re
import selectors
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from toolweave import Call

Count = Callable[[str], int]

ANSWER = "Here is what I found for you, with the figures that you asked about in the order given."
# The pieces that BPE tokenizers cut text into first: words, up to three digits, runs of marks.
_PIECE = re.compile(r" ?[A-Z]?[a-z]{1,10}| ?[^\W\d_]{1,4}|\d{1,3}| ?(?:[^\w\s]|_){1,3}|\s+")
# The special tokens that a chat template puts around each call.
_FRAMING = 6


def estimate(text: str) -> int:
    return len(_PIECE.findall(text))


def compact(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


@dataclass(frozen=True)
class Speeds:
    """Seconds to the first token, tokens read and written per second, and tool latency.

    A tool call's seconds are log-normal, with the mean `tool` and the sigma `spread`.
    """

    first_token: float
    reading: float
    writing: float
    tool: float
    spread: float
    seed: int

    def latency(self, call: str) -> float:
        """Drawn from the call itself, so that it takes as long in every loop."""
        draw = random.Random(f"{self.seed}:{call}")
        return self.tool * draw.lognormvariate(-(self.spread**2) / 2, self.spread)


class Model:
    """Makes the calls of each turn of a script, and then answers."""

    def __init__(self, script: Sequence[Sequence[Call]], speeds: Speeds, count: Count) -> None:
        self._script = script
        self._speeds = speeds
        self._count = count
        self.turns = self.read = self.written = 0
        self.chat = SimpleNamespace(completions=self)

    async def turn(self, prompt: Sequence[str]) -> AsyncIterator[Call]:
        """Give each call once its last token has been written."""
        calls = self._script[self.turns] if self.turns < len(self._script) else ()
        self.turns += 1
        self.read += (tokens := sum(map(self._count, prompt)))
        await asyncio.sleep(self._speeds.first_token + tokens / self._speeds.reading)
        for call in calls:
            await self._write(self._count(call.name + compact(call.arguments)) + _FRAMING)
            yield call
        await self._write(1 if calls else self._count(ANSWER))

    async def _write(self, tokens: int) -> None:
        self.written += tokens
        await asyncio.sleep(tokens / self._speeds.writing)

    async def create(self, *, messages: list[Any], tools: list[Any], stream: bool = False) -> Any:
        """As `client.chat.completions.create`."""
        prompt = [compact(tool["function"]) for tool in tools]
        for message in messages:
            prompt.append(message["content"] or "")
            for call in message.get("tool_calls", ()):
                prompt.append(call["function"]["name"] + call["function"]["arguments"])
        if stream:
            return self._chunks(prompt)
        calls = [_entry(call) async for call in self.turn(prompt)]
        return {"role": "assistant", "content": None if calls else ANSWER, "tool_calls": calls}

    async def _chunks(self, prompt: list[str]) -> AsyncIterator[Any]:
        index = 0
        async for call in self.turn(prompt):
            yield {"choices": [{"delta": {"tool_calls": [_entry(call) | {"index": index}]}}]}
            index += 1
        yield {
            "choices": [{"delta": {} if index else {"content": ANSWER}, "finish_reason": "stop"}]
        }


def _entry(call: Call) -> dict[str, Any]:
    function = {"name": call.name, "arguments": compact(call.arguments)}
    return {"id": call.id, "type": "function", "function": function}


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
