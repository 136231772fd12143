"""Local tools that let an imported plan run without the services that it names.

A stand-in's value has the shape that its spec gives, and every part that the plan refers to. The
values are made up, but they follow from the arguments, so a wrong binding shows.
"""

import json
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import anyio

from toolweave import tool
from toolweave.lowlevel import AnyTool, Reference, Refusal, scan
from toolweave_harness.bfcl import Function
from toolweave_harness.imported_plan import ImportedPlan

Path = tuple[Any, ...]

_ANYTHING = {"type": "object", "additionalProperties": True}


def stand_ins(
    plan: ImportedPlan,
    *,
    latency: float = 0.0,
    check: bool = True,
    on_call: Callable[[str, dict[str, Any]], object] | None = None,
) -> list[AnyTool]:
    """A read-only tool for each one that the plan offers or calls.

    Args:
        latency: Simulated seconds that each call takes.
        check: Hold calls to the plan's own schemas, which a few gold calls do not meet.
        on_call: Told the name and the arguments of each call that runs.
    """
    functions = {call.name: Function(call.name, "", _ANYTHING) for call in plan.calls}
    functions |= {function.name: function for function in plan.functions}
    needed: dict[str, dict[Path, Mapping[str, Any]]] = {name: {} for name in functions}
    for name, path, wanted in referenced_paths(plan, functions):
        needed[name][path] = needed[name].get(path) or wanted

    def make(function: Function) -> AnyTool:
        async def stand_in(**arguments: Any) -> Any:
            if on_call is not None:
                on_call(function.name, arguments)
            await anyio.sleep(latency)
            return value_of(function, arguments, needed[function.name])

        return tool(
            stand_in,
            name=function.name,
            description=function.description,
            schema=function.schema if check else _ANYTHING,
            returns=function.returns,
            reads=[],
        )

    return list(map(make, functions.values()))


def value_of(
    function: Function, arguments: Mapping[str, Any], needed: Mapping[Path, Mapping[str, Any]]
) -> Any:
    """What a stand-in returns, given the schema that each referenced path must meet."""
    seed = json.dumps([function.name, arguments], sort_keys=True)
    value = _sample(function.returns or {}, seed)
    for path in sorted(needed, key=len):
        if path or needed[path]:
            value = _with(value, path, _sample(needed[path], f"{seed}{path}"))
    return value


def referenced_paths(
    plan: ImportedPlan, functions: Mapping[str, Function]
) -> Iterator[tuple[str, Path, Mapping[str, Any]]]:
    """For each reference: the tool that it names, its path, and the schema of where it stands."""
    for call in plan.calls:
        assert isinstance(call.arguments, Mapping)
        for parameter, value in call.arguments.items():
            references: list[Reference] = []
            with suppress(Refusal):  # the run will report it
                scan(value, references)
            schema = functions[call.name].schema.get("properties", {}).get(parameter, {})
            for found in references:
                if isinstance(found.target, int) and 0 < found.target <= len(plan.calls):
                    wanted = schema if value == found.text else {}
                    yield plan.calls[found.target - 1].name, found.path, wanted


def _sample(schema: Mapping[str, Any], seed: str) -> Any:
    if choices := schema.get("enum"):
        return choices[0]
    number = zlib.crc32(seed.encode())
    match schema.get("type"):
        case "object":
            fields = schema.get("properties", {})
            return {name: _sample(inner, seed + name) for name, inner in fields.items()}
        case "array":
            return [_sample(schema.get("items", {}), seed)]
        case "boolean":
            return number % 2 == 0
        case "integer" | "number":
            return number
    return str(number)  # digits, which do for text and for a number


def _with(value: Any, path: Path, part: Any) -> Any:
    """`value`, with `part` at `path` and whatever has to be made on the way there."""
    if not path:
        return part
    step, rest = path[0], path[1:]
    if isinstance(step, str):
        fields = value if isinstance(value, dict) else {}
        return fields | {step: _with(fields.get(step), rest, part)}
    index = max(step, 0) if isinstance(step, int) else 0
    items = list(value) if isinstance(value, list) else []
    items += [None] * (index + 1 - len(items))
    items[index] = _with(items[index], rest, part)
    return items
