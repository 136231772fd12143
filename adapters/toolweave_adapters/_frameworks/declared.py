"""A framework's tool, together with what the application declared about it."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property
from types import SimpleNamespace
from typing import Any, cast

from toolweave import ToolOptions, tool
from toolweave.lowlevel import AnyTool, Mismatch, conform, secret_keys

from .._common.definitions import describe, parameters
from .._common.schema_summary import resolve

_NOT_TEXT = frozenset({"integer", "number", "array", "object", "null"})
_READ_THE_VALUE = "cache", "failed", "untrusted", "sensitive"


class DeclaredTool:
    """Makes the toolweave tool that stands for a framework's tool in a batch.

    That stand-in takes any arguments, because the framework validates them itself.

    Attributes:
        name: The framework's name for it, without the characters that toolweave's names lack.
        schema: The framework's own JSON Schema of the arguments.
        options: What was declared, as options of `tool()`.
        reviewed: The framework has a rule on approving its calls, so they keep their place among
            all the writes of a turn.
        untrusted: Its values are untrusted.
        hedged: A call may have several attempts at once.
        value_matters: The batch looks at its values even where no call refers to them.
        key_types: The JSON types of the parameters that its keys name, and that take no text.
    """

    def __init__(
        self, name: str, schema: Mapping[str, Any], options: ToolOptions, reviewed: bool = False
    ) -> None:
        self.name = re.sub(r"[\s<>]", "_", name) or "_"
        self.schema, self.options, self.reviewed = schema, options, reviewed
        self.hedged = bool(options.get("hedge"))
        self.value_matters = any(options.get(option) for option in _READ_THE_VALUE)
        self.untrusted = bool(options.get("untrusted"))
        self._properties: Mapping[str, Any] = schema.get("properties") or {}
        self._stand_ins: dict[Callable[..., Any], AnyTool] = {}
        self.key_types: dict[str, Any] = {}
        plain = self._make(_never_called)
        self.verbatim, self.marks = plain.verbatim, plain.marks
        # A framework takes "07" for 7, and a list may come as JSON text. Neither would be the key.
        for key in plain.declaration.names:
            if (types := _types(self._properties[key], schema)) <= _NOT_TEXT:
                self.key_types[key] = {"type": sorted(types)}
        self.defaults = {
            key: own["default"]
            for key, own in self._properties.items()
            if options and isinstance(own, Mapping) and "default" in own
        }

    def stand_in(self, fn: Callable[..., Any]) -> AnyTool:
        """The toolweave tool with this tool's declaration, whose calls run `fn`."""
        if fn not in self._stand_ins:
            self._stand_ins[fn] = self._make(fn)
        return self._stand_ins[fn]

    def _make(self, fn: Callable[..., Any]) -> AnyTool:
        # Nothing refers to this definition. It keeps the tool's secrets out of records.
        secrets = {"properties": {key: {"writeOnly": True} for key in secret_keys(self.schema)}}
        schema = {
            "properties": {name: self.key_types.get(name, {}) for name in self._properties},
            "additionalProperties": True,
            "$defs": {"_": secrets},
        }
        own: ToolOptions = {"name": self.name, "description": "", "schema": schema}
        own["confirm"] = self.options.get("confirm") or (self.reviewed and _never)
        return tool(fn, **self.options | own)

    def standalone(self, fn: Callable[..., Any], description: str, returns: Any = None) -> AnyTool:
        """A toolweave tool with this one's schema and declaration, to run outside the framework."""
        own: ToolOptions = {"name": self.name, "description": description}
        own["schema"] = self.schema or {"type": "object", "properties": {}}
        own["returns"] = self.options.get("returns") or returns or None
        if self.reviewed:
            own["confirm"] = True
        return tool(fn, **self.options | own)

    def unfit_for_keys(self, arguments: Mapping[str, Any]) -> list[str]:
        """The parameters that a key names, and whose values are not of their type."""
        unfit = []
        for name, schema in self.key_types.items():
            if name in arguments:
                try:
                    conform(arguments[name], schema, schema)
                except (Mismatch, RecursionError):
                    unfit.append(name)
        return unfit

    def typed(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """The arguments with JSON text read as the type that the schema asks for.

        What still does not fit is left for the framework to refuse.
        """
        typed = dict(arguments)
        for name, value in arguments.items():
            with suppress(Mismatch, RecursionError):
                typed[name] = conform(value, self._properties.get(name), self.schema)
        return typed

    def described(self, text: str, *, returns: Any = None, teach: bool = False) -> str:
        """The description `text`, with the shape of the value if that has parts to refer to."""
        returns = self.options.get("returns") or returns
        if returns and returns.get("type") == "string":
            returns = None
        shown: Any = SimpleNamespace(description=text, returns=returns)
        return describe(shown, teach=teach)

    @cached_property
    def shown(self) -> dict[str, Any]:
        """The schema, admitting references."""
        return self.admitting_references(strict=False)

    def admitting_references(self, *, strict: bool) -> dict[str, Any]:
        """The schema with references allowed, for a provider that enforces it if `strict`."""
        return parameters(cast(AnyTool, self), strict=strict)


def _types(schema: Any, root: Mapping[str, Any], depth: int = 3) -> set[str]:
    """The JSON types that a parameter takes. Where that is not plain, it may take text."""
    if not isinstance(schema, Mapping) or not depth:
        return {"string"}
    if "$ref" in schema:
        return _types(resolve(schema["$ref"], root), root, depth - 1)
    if branches := schema.get("anyOf"):
        return {kind for branch in branches for kind in _types(branch, root, depth - 1)}
    kinds = schema.get("type") or "string"
    return {kinds} if isinstance(kinds, str) else set(kinds)


def _never() -> bool:
    """As `confirm`, orders a tool like one that may need approval, and asks nobody."""
    return False


def _never_called(**arguments: Any) -> None:
    """The function of a tool whose declaration is all that is wanted."""
