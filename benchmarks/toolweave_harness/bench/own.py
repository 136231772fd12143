"""The user's own tools and batches. Writes are stood in for, unless they were asked for."""

import asyncio
import inspect
import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from pydantic_core import to_jsonable_python

from toolweave import Call, Orchestrator, Request
from toolweave.lowlevel import GATE, AnyTool, derive, variant
from toolweave_harness.bfcl import Function
from toolweave_harness.files import InputError
from toolweave_harness.importers import ImportedPlan
from toolweave_harness.stand_ins import referenced_paths, value_of

from .stage import Stage


@dataclass(frozen=True, kw_only=True)
class Setup:
    """Attributes:
    reset: Puts the tools' data back as it was, before each trial.
    state: Describes that data, after each trial.
    options: `caller` and `deps`.
    """

    host: Orchestrator
    allow_writes: bool = False
    reset: Callable[[], Any] | None = None
    state: Callable[[], Any] | None = None
    options: Mapping[str, Any]

    def stands_in(self, tool: AnyTool) -> bool:
        """A read that needs approval is no more ours to run unasked than a write is."""
        return not self.allow_writes and (not tool.read_only or bool(tool.confirm))


class Own(Stage):
    def __init__(self, setup: Setup, batches: list[list[Call]], latency: float) -> None:
        self._setup, self._batches, self.options = setup, batches, setup.options
        needed = _referenced_parts(batches, setup.host)
        tools = [
            _stand_in(tool, needed.get(tool.name, {}), latency) if setup.stands_in(tool) else tool
            for tool in setup.host.tools.values()
        ]
        self.host = derive(setup.host.with_tools(tools), approve=self._approve)

    def __len__(self) -> int:
        return len(self._batches)

    def calls(self, index: int) -> list[Call]:
        return self._batches[index]

    async def _approve(self, request: Request) -> bool:
        setup = self._setup
        return setup.allow_writes or setup.stands_in(setup.host.tools[request.name])

    async def prepare(self) -> None:
        await _call("--reset", self._setup.reset)
        # The limits are the real ones, and a trial is not to pay for the one before it.
        now = asyncio.get_running_loop().time
        calls = sum(map(len, self._batches))
        for limit in {limit for tool in self.host.tools.values() for limit in tool.limits}:
            cost = min(limit.rate or 0, calls)
            while cost and (wait := GATE.rate_admits_at(limit, cost, now()) - now()) > 0:
                await asyncio.sleep(wait)

    async def state(self) -> str | None:
        if self._setup.state is None:
            return None
        value = await _call("--state", self._setup.state)
        try:
            return json.dumps(to_jsonable_python(value, bytes_mode="hex"), sort_keys=True)
        except (TypeError, ValueError) as error:
            raise InputError(f"--state must give something that JSON can hold: {error}") from None


async def _call(option: str, function: Callable[[], Any] | None) -> Any:
    try:
        value = function and function()
        return await value if inspect.isawaitable(value) else value
    except Exception as error:
        raise InputError(f"{option} raised {type(error).__name__}: {error}") from None


def _referenced_parts(batches: list[list[Call]], host: Orchestrator) -> dict[str, dict[Any, Any]]:
    """By tool, the paths into its value that some call uses, and the schema each must meet."""
    functions = {name: Function(name, "", tool.schema) for name, tool in host.tools.items()}
    needed: dict[str, dict[Any, Any]] = {}
    for batch in batches:
        calls = [Call(call.id, call.name, _fields(call, host)) for call in batch]
        for name, path, schema in referenced_paths(ImportedPlan("", "", calls), functions):
            needed.setdefault(name, {})[path] = schema
    return needed


def _fields(call: Call, host: Orchestrator) -> Mapping[str, Any]:
    fields: Any = call.arguments
    with suppress(TypeError, ValueError, RecursionError):  # the run answers what is malformed
        fields = json.loads(fields)
    return fields if isinstance(fields, Mapping) and call.name in host.tools else {}


def _stand_in(tool: AnyTool, needed: Mapping[Any, Any], latency: float) -> AnyTool:
    value = value_of(Function(tool.name, "", {}, dict(tool.returns or {})), {}, needed)

    async def wait(**_: Any) -> Any:
        await asyncio.sleep(latency)
        return value

    return variant(tool, run=wait)
