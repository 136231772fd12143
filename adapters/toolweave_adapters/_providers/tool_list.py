"""The tool definitions of one request: the application's tools, then the adapter's own."""

import inspect
import sys
import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from toolweave.lowlevel import AnyTool

from .._common import run_batch
from .._common.definitions import LESSON, Schema, join_lines, parameters, returns_line, with_note
from .sdk_values import Block
from .settings import Fields, Settings
from .strict import StrictRequest

# These mark the end of what the provider caches, and a request may have only a few.
_CACHE_MARKS = ("cache_control", "cachePoint")


@dataclass(slots=True)
class _Definition:
    name: str
    description: str
    schema: Schema
    fields: dict[str, Any] = field(default_factory=dict)

    @property
    def direct(self) -> bool:
        """The model itself may call the tool, and not only a program that the model writes."""
        return "direct" in (self.fields.get("allowed_callers") or ["direct"])

    @property
    def deferred(self) -> bool:
        """The model sees the tool only once it has searched for it."""
        return bool(self.fields.get("defer_loading"))


def tool_list(
    settings: Settings, only: Collection[str] | None, untrusted: bool = False, others: int = 0
) -> list[Block]:
    """The definitions of the tools that are offered, in the provider's format.

    Args:
        others: How many tools the application adds to the same request.
    """
    format = settings.format
    offered = settings.orchestrator.offered(only=only, untrusted=untrusted)
    fields = _fields_by_tool(settings.fields, settings.orchestrator.tools, offered)
    tools = [] if settings.scripts == "only" else offered
    strict = StrictRequest(format.strict) if format.strict else None
    definitions = [_define(settings, tool, fields[tool.name], strict) for tool in tools]
    if settings.references:
        _teach(tools, definitions, format.max_description or sys.maxsize)
    additions = _additions(settings, offered) if offered else []
    definitions += _within_cap(additions, len(definitions) + others, format.max_tools)
    return format.group(
        [
            entry
            for one in definitions
            for entry in format.define(one.name, one.description, one.schema, one.fields)
        ]
    )


def _fields_by_tool(
    fields: Fields, registered: Mapping[str, AnyTool], offered: Sequence[AnyTool]
) -> dict[str, dict[str, Any]]:
    """The provider's fields for each offered tool. A name wins over a tag, and that over "*"."""
    known = {"*", *registered}.union(*(tool.tags for tool in registered.values()))
    for key, given in fields.items():
        if key not in known:
            raise ValueError(f"fields= has {key!r}, which is no tool's name or tag.")
        if not isinstance(given, Mapping):
            raise TypeError(f"fields= needs a mapping for {key!r}, not {type(given).__name__}.")
    by_tool: dict[str, dict[str, Any]] = {tool.name: {} for tool in offered}
    keys = sorted(fields, key=lambda key: (key != "*", key in registered))
    named = {key: [t.name for t in offered if key in ("*", t.name, *t.tags)] for key in keys}
    for key in keys:
        for name in named[key]:
            by_tool[name] |= {k: v for k, v in fields[key].items() if k not in _CACHE_MARKS}
    # A cache mark on the last tool of a group covers the group. A deferred tool cannot have one.
    for key in keys:
        for name in [one for one in named[key] if not by_tool[one].get("defer_loading")][-1:]:
            by_tool[name] |= {k: v for k, v in fields[key].items() if k in _CACHE_MARKS}
    return by_tool


def _define(
    settings: Settings, tool: AnyTool, fields: dict[str, Any], request: StrictRequest | None
) -> _Definition:
    one = _Definition(settings.names.shown[tool.name], tool.description, {}, fields)
    references = settings.references and one.direct

    def schema(strict: bool) -> Schema:
        shown = parameters(tool, references=references, strict=strict)
        return settings.names.rename_parameters(tool.name, shown)

    # Anthropic refuses `strict` on a tool that programs may call.
    for_programs = any(caller != "direct" for caller in fields.get("allowed_callers") or ())
    wanted = fields.pop("strict", settings.strict and not for_programs)
    if wanted and request and (closed := request.admit(schema(True), _none_by_default(tool))):
        one.schema, fields["strict"] = closed, True
    else:
        one.schema = schema(False)
    return one


def _none_by_default(tool: AnyTool) -> list[str]:
    return [
        name for name, one in inspect.signature(tool.fn).parameters.items() if one.default is None
    ]


def _teach(tools: Sequence[AnyTool], definitions: list[_Definition], limit: int) -> None:
    """Add return shapes and the lesson on references, with no description growing past `limit`."""
    returns = list(map(returns_line, tools))

    def fits(one: _Definition, *lines: str) -> bool:
        return len(join_lines(one.description, *lines)) <= limit

    direct = [(one, line) for one, line in zip(definitions, returns, strict=True) if one.direct]
    if visible := [(one, line) for one, line in direct if not one.deferred]:
        # The first tool with space for the lesson beside its return shape, or else instead of it.
        best = max(visible, key=lambda pair: (fits(*pair, LESSON), fits(pair[0], LESSON)))
        teachers = {best[0].name}
    else:  # nobody knows which of them the model will load
        teachers = {one.name for one, _ in direct}

    for tool, one, line in zip(tools, definitions, returns, strict=True):
        lesson = LESSON if one.name in teachers else ""
        if lesson and not fits(one, lesson):
            _note_in_schema(one, lesson)
            lesson = ""
        if line and not fits(one, line, lesson):
            brief = returns_line(tool, limit - len(join_lines(one.description, lesson)) - 1)
            if not fits(one, brief, lesson):
                _note_in_schema(one, line)
                brief = ""
            line = brief
        one.description = join_lines(one.description, line, lesson)


def _note_in_schema(one: _Definition, note: str) -> None:
    """Say in the schema, where text has no cap, what does not fit in the tool's description."""
    properties = one.schema["properties"]
    # A parameter's description reaches every model. That of the schema as a whole may not.
    if (first := next(iter(properties), None)) is None:
        one.schema = with_note(one.schema, note)
    else:
        noted = with_note(properties[first], f"About the tool: {note}")
        one.schema = one.schema | {"properties": properties | {first: noted}}


def _additions(settings: Settings, offered: Sequence[AnyTool]) -> list[_Definition]:
    """The adapter's own tools, the most needed first."""
    additions = []
    if settings.scripts:
        from ..scripts import definition

        script = definition(offered, final_answer=settings.final_answer)
        additions.append(_Definition(script.name, script.description, dict(script.schema)))
    if settings.clipped is not None:
        reader = settings.clipped.tools[0]
        schema = parameters(reader, references=False)
        additions.append(_Definition(reader.name, reader.description, schema))
    if settings.run_batch:
        if run_batch.NAME in settings.names.registered:
            raise ValueError(f"run_batch=True, but a tool is already called {run_batch.NAME}.")
        schema = run_batch.schema(settings.names.shown[tool.name] for tool in offered)
        additions.append(_Definition(run_batch.NAME, run_batch.DESCRIPTION, schema))
    return additions


def _within_cap(additions: list[_Definition], count: int, cap: int | None) -> list[_Definition]:
    """The additions that fit beside `count` tools. A list past the cap is for a laxer server."""
    if cap is None or not count <= cap < count + len(additions):
        return additions
    left_out = ", ".join(one.name for one in additions[cap - count :])
    message = f"{left_out} is not offered: a request takes {cap} tools. Offer fewer with only=."
    warnings.warn(message, stacklevel=4)
    return additions[: cap - count]
