"""Fresh tools and batches for one trial, and the stand-ins that act out a script."""

import asyncio
import random
from collections import defaultdict
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass, field
from functools import cache, partial
from statistics import median
from typing import Any

from aiolimiter import AsyncLimiter

from toolweave import Call, Error, Limit, Orchestrator, Request, Result, ToolError, tool
from toolweave.lowlevel import (
    FIRST_BACKOFF,
    MAX_BACKOFF,
    USE,
    WRITE,
    AnyTool,
    Capacity,
    Claim,
    Key,
    LeakyLimit,
    Need,
    variant,
)

from .script import LimitSpec, Script, Step

_REFUSED = " (refused)"


class Stage:
    """Attributes:
    host: Has the tools as declared, and the settings. Strategies make their own from it.
    options: For each batch.
    """

    host: Orchestrator
    options: Mapping[str, Any] = {}

    def __len__(self) -> int:
        raise NotImplementedError

    def calls(self, index: int) -> list[Call]:
        raise NotImplementedError

    def stream(self, index: int) -> AsyncIterator[Call] | None:
        """The same calls at the pace they came, if they were streamed."""
        return None

    async def prepare(self) -> None:
        """Before the clock starts."""

    def finished(self, index: int, results: list[Result]) -> None:
        """May correct the results of a batch."""

    async def state(self) -> str | None:
        """What the trial left behind that its results do not show."""
        return None


@dataclass(slots=True)
class _World:
    """One batch's keys, each with a number that sums up the writes it has seen.

    A call reads as it starts and writes as it ends, so an edit that overlaps another is lost, and
    the values show it. Batches have a world each: their order among themselves is not promised.
    """

    at: dict[Key, int] = field(default_factory=dict)
    below: dict[Key, int] = field(default_factory=dict)
    attempts: dict[int, int] = field(default_factory=dict)
    asked: set[int] = field(default_factory=set)

    def read(self, key: Key) -> int:
        above = [self.at.get(key[:length], 0) for length in range(len(key) + 1)]
        return hash((*above, self.below.get(key, 0)))

    def write(self, key: Key, value: int) -> None:
        change, self.at[key] = self.at.get(key, 0) ^ value, value
        for length in range(len(key)):  # XOR, so that writes of separate keys commute
            self.below[key[:length]] = self.below.get(key[:length], 0) ^ change


@cache
def _prototype() -> AnyTool:
    """Building a signature takes a millisecond, and a workload can have hundreds of tools."""

    async def act(batch: int, step: int, inputs: Any = (), keyed: Any = ()) -> int:
        raise NotImplementedError

    return tool(act, reads=[])


class Scripted(Stage):
    """Also serves as its tools' declaration: each call claims what its step says."""

    names = frozenset({"batch", "step", "keyed"})
    names_files = False
    words = ()

    def __init__(self, script: Script, seed: int) -> None:
        self._batches, self._seed = script.batches, seed
        self._worlds: dict[int, _World] = defaultdict(_World)
        by_tool: dict[str, list[Step]] = defaultdict(list)
        for step in script.steps():
            by_tool[step.tool].append(step)
        self._usual = {
            name: median([step.seconds for step in steps if step.attempts] or [0.0])
            for name, steps in by_tool.items()
        }
        limits = {label: _limit(spec) for label, spec in script.limits.items()}
        tools = [
            self._tool(name, script.tools[name].writes, steps, limits)
            for name, steps in by_tool.items()
        ]
        refused = {step.tool for step in script.steps() if step.refused}
        tools += [_refusing(one) for one in tools if one.name in refused]
        self.host = Orchestrator(tools, approve=self._approve, max_calls=20_000)

    def __len__(self) -> int:
        return len(self._batches)

    def _tool(
        self, name: str, writes: bool, steps: list[Step], limits: dict[str, Limit]
    ) -> AnyTool:
        labels = dict.fromkeys(label for step in steps for label, _, _ in step.needs)
        return variant(
            _prototype(),
            name=name,
            read_only=not writes,
            declaration=self,
            run=self._act,
            max_retries=max(step.attempts for step in steps),
            # Any `confirm` makes its calls stand alone among the writes, whether or not they ask.
            confirm=any(step.alone for step in steps) and self._asks,
            needs=[partial(self._need, one, limits[one]) for one in labels if one in limits],
        )

    def calls(self, index: int) -> list[Call]:
        calls = []
        for number, step in enumerate(self._batches[index].steps):
            text = f'{{"batch":{index},"step":{number}'
            for name, sources in (("inputs", step.sources), ("keyed", step.keyed_by)):
                if sources:
                    references = ",".join(f'"{{{{call:{source + 1}}}}}"' for source in sources)
                    text += f',"{name}":[{references}]'
            calls.append(
                Call(f"call_{number + 1}", step.tool + _REFUSED * step.refused, text + "}")
            )
        return calls

    def stream(self, index: int) -> AsyncIterator[Call] | None:
        batch = self._batches[index]

        async def paced() -> AsyncIterator[Call]:
            now = asyncio.get_running_loop().time
            began = now()
            for step, call in zip(batch.steps, self.calls(index), strict=True):
                if began + step.at > now():
                    await asyncio.sleep(began + step.at - now())
                yield call
            await asyncio.sleep(began + batch.closed - now())

        return paced() if batch.closed or any(step.at for step in batch.steps) else None

    def finished(self, index: int, results: list[Result]) -> None:
        self._worlds.pop(index, None)
        for step, result in zip(self._batches[index].steps, results, strict=True):
            if step.gathers:
                result.items = ()
            elif not step.attempts and not step.prevented:
                result.attempts = 0
                if step.refused and step.error:
                    result.error = Error(step.error, "It was refused when it was recorded.")

    def _step(self, arguments: Mapping[str, Any]) -> Step:
        return self._batches[arguments["batch"]].steps[arguments["step"]]  # type: ignore[no-any-return]

    def claims(self, values: Mapping[str, Any], caller: Any, deps: Any) -> list[Claim]:
        step = self._step(values)
        return list(step.wide if step.wide is not None and not values.get("keyed") else step.keys)

    def _need(self, label: str, limit: Limit, arguments: Mapping[str, Any], *_: Any) -> Need:
        step = self._step(arguments)
        for name, tenant, cost in step.needs:
            if name == label:
                return Need(limit, tenant, min(cost, limit.rate or cost))
        return Need(limit, object(), 0)  # it did not pass this limit, so it gets one to itself

    def _asks(self, arguments: Mapping[str, Any], *_: Any) -> bool:
        step = self._step(arguments)
        return bool(step.approval) or step.error == "denied"

    async def _approve(self, request: Request) -> bool:
        step = self._step(request.arguments)
        self._worlds[request.arguments["batch"]].asked.add(request.arguments["step"])
        await asyncio.sleep(step.approval)
        return step.error != "denied"

    async def _act(self, batch: int, step: int, inputs: Any = (), keyed: Any = ()) -> int:
        world, part = self._worlds[batch], self._batches[batch].steps[step]
        attempt = world.attempts[step] = world.attempts.get(step, 0) + 1
        if part.approval and attempt == 1 and step not in world.asked:
            await asyncio.sleep(part.approval)  # a strategy without approvals still waits as long
        value = hash((step, *inputs, *[world.read(key) for key, mode in part.keys if mode != USE]))
        if seconds := self._usual[part.tool] if part.prevented else part.seconds:
            await asyncio.sleep(seconds)
        if attempt < part.attempts:
            # The core draws its jitter next. Seeded by call, it is the same under every strategy.
            random.seed(hash((self._seed, batch, step, attempt)))
            raise ToolError("A passing fault.", retryable=True, retry_after=_retry_after(part))
        if part.error is not None and not part.prevented:
            raise ToolError("It failed when it was recorded.", code=part.error)
        for key, mode in part.keys:
            if mode == WRITE:
                world.write(key, value)
        return value


def _refusing(tool: AnyTool) -> AnyTool:
    """A twin that nobody may call. It keeps its place in its batch, and troubles no other."""
    return variant(tool, name=tool.name + _REFUSED, scopes=frozenset([_REFUSED]))


def _retry_after(step: Step) -> float | None:
    """A longer wait than backoff can give was asked for by the service."""
    retries = step.attempts - 1
    longest = sum(min(MAX_BACKOFF, FIRST_BACKOFF * 2 ** min(n, 16)) for n in range(retries))
    return step.backoff / retries if step.backoff > 1.1 * longest else None


def _limit(spec: LimitSpec) -> Limit:
    if spec.kind == "leaky" and spec.rate is not None:
        return LeakyLimit(AsyncLimiter(max(1, spec.rate), spec.per))
    kind = Capacity if spec.kind == "capacity" else Limit
    return kind(
        rate=spec.rate, per=spec.per, concurrency=spec.concurrency, max_wait=spec.max_wait, cost=0
    )
