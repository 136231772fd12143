"""What a host is told of the served tools: names, schemas and annotations."""

import re
from collections.abc import Mapping
from typing import Any

import jsonschema_rs
from mcp import types

from toolweave import Orchestrator
from toolweave.lowlevel import AnyTool

from .._common import run_batch
from .._common.definitions import describe, map_children, parameters, shown_names
from ._client import RemoteFunction

_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")  # hosts pass names on to their models


class OutputSchema:
    """The schema that a tool's structured content is promised to fit.

    Attributes:
        wraps: The value goes under the key `result`, because the protocol wants an object.
    """

    def __init__(self, returns: Mapping[str, Any]) -> None:
        schema = _without_formats(returns)
        schema.pop("$schema", None)
        self.wraps = not _is_object(schema)
        if self.wraps:
            shared = {"$defs": schema.pop("$defs")} if "$defs" in schema else {}
            schema = {"properties": {"result": _moved(schema)}, "required": ["result"]}
            schema |= _moved(shared)
        self.schema: dict[str, Any] = schema | {"type": "object"}
        self._validator = jsonschema_rs.validator_for(self.schema, offline=True, mask="it")

    @classmethod
    def of(cls, tool: AnyTool) -> "OutputSchema | None":
        """None where a schema would say nothing, or could not be kept to."""
        returns = tool.returns
        # Some hosts show the model structured content in place of the text, which has the mark.
        if not returns or tool.untrusted:
            return None
        if not isinstance(tool.fn, RemoteFunction) and not _has_fields(returns):
            return None
        try:
            return cls(returns)
        except (ValueError, jsonschema_rs.ReferencingError):
            return None

    def misfit(self, content: Any) -> str | None:
        """Where and how the content breaks the schema, if it does."""
        if self._validator.is_valid(content):
            return None
        error = next(self._validator.iter_errors(content))
        return f"{'.'.join(map(str, error.instance_path)) or 'the value'}: {error.message}"


def _has_fields(schema: Any) -> bool:
    """Whether the schema names a field anywhere. Text, numbers and a bare `dict` name none."""
    found = []
    if isinstance(schema, Mapping):
        map_children(schema, lambda inner: found.append(_has_fields(inner)))
        found.append(bool(schema.get("properties")))
    return any(found)


def _is_object(schema: Mapping[str, Any]) -> bool:
    # pydantic writes a recursive model as a reference to its definition.
    target = schema.get("$defs", {}).get(schema.get("$ref", "").removeprefix("#/$defs/"), schema)
    return isinstance(target, Mapping) and target.get("type") == "object"


def _without_formats(schema: Any) -> Any:
    """TypeScript hosts enforce formats, and would drop an answer over a time without a zone."""
    if not isinstance(schema, Mapping):
        return schema
    node = map_children(schema, _without_formats)
    node.pop("format", None)
    return node


def _moved(schema: Any) -> Any:
    """The schema, with its references to itself following it under `result`."""
    if not isinstance(schema, Mapping):
        return schema
    node = map_children(schema, _moved)
    pointer = node.get("$ref", "")
    if pointer == "#" or (pointer.startswith("#/") and not pointer.startswith("#/$defs/")):
        node["$ref"] = f"#/properties/result{pointer[1:]}"
    return node


class Listing:
    """The tools that an orchestrator offers, and `run_batch`.

    Attributes:
        tools: The answer to `tools/list`, by the name that the host sees.
        own_names: The orchestrator's name for each tool, by the name that the host sees.
        outputs: The published output schemas, by the name that the host sees.
    """

    def __init__(self, orchestrator: Orchestrator, *, scripts: bool) -> None:
        offered = orchestrator.offered()
        shown = shown_names([one.name for one in offered], _NAME)
        self.own_names = {name: own for own, name in shown.items()}
        self.outputs = {shown[one.name]: OutputSchema.of(one) for one in offered}
        self.tools = {shown[one.name]: self._definition(one, shown[one.name]) for one in offered}
        whole = types.ToolAnnotations(
            read_only_hint=all(one.read_only for one in offered),
            open_world_hint=any(one.untrusted for one in offered),
        )
        description = f"{run_batch.DESCRIPTION} {orchestrator.instructions}"
        added = [(run_batch.NAME, description, run_batch.schema(self.own_names))]
        if scripts:
            from ..scripts import definition

            script = definition(offered, persistent=False)
            added.append((script.name, script.description, dict(script.schema)))
        for name, description, schema in added:
            if name in orchestrator.tools or name in self.tools:
                raise ValueError(f"the server has its own '{name}'; rename that tool")
            self.tools[name] = types.Tool(
                name=name, description=description, input_schema=schema, annotations=whole
            )

    def _definition(self, tool: AnyTool, name: str) -> types.Tool:
        output = self.outputs[name]
        listed = types.Tool(
            name=name,
            description=describe(tool),
            input_schema=_input_schema(tool),
            output_schema=output.schema if output else None,
            annotations=types.ToolAnnotations(
                read_only_hint=tool.read_only,
                destructive_hint=not tool.read_only and not _only_adds(tool),
                idempotent_hint=tool.idempotent,
                open_world_hint=tool.untrusted,
            ),
        )
        if isinstance(tool.fn, RemoteFunction):
            remote = tool.fn.listed
            listed.title = remote.title or (remote.annotations or types.ToolAnnotations()).title
        return listed


def _input_schema(tool: AnyTool) -> dict[str, Any]:
    """Every schema is 2020-12 by now, and the protocol asks that one which said so still does."""
    schema = parameters(tool, references=False)
    dialect = (tool.options.get("schema") or {}).get("$schema")
    return {"$schema": dialect} | schema if "2020-12" in str(dialect) else schema


def _only_adds(tool: AnyTool) -> bool:
    """Whether a trusted server says that this write destroys nothing."""
    hints = tool.fn.listed.annotations if isinstance(tool.fn, RemoteFunction) else None
    return hints is not None and hints.destructive_hint is False
