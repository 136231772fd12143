"""A framework's tool, together with what the application declared about it."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property
from types import SimpleNamespace
from typing import Any, cast

from toolweave import ToolOptions, tool
from toolweave.lowlevel import AnyTool, Engine, Mismatch, Refusal, conform, secret_keys, variant

from .._common.definitions import describe, parameters
from .._common.schema_summary import resolve

_NOT_TEXT = frozenset({"integer", "number", "boolean", "array", "object", "null"})
_READ_THE_VALUE = "cache", "failed", "untrusted", "sensitive"


class DeclaredTool:
    """Makes the toolweave tool that stands for a framework's tool in a batch.

    That stand-in takes any arguments, because the framework validates them itself. But a framework
    reads "no" as False, so where a rule judges the arguments, the stand-in holds them to the
    schema. Otherwise the rule would allow one call, and the framework would make another.

    Args:
        settings: The orchestrator's, which may have such rules.
        own_schema: The `schema=` of a toolweave tool, which is such a rule too.
        returns_secrets: The type of the function's value has a secret in it.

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
        shows_arguments: A rule or a person may see a call's arguments, so none can be left out.
    """

    def __init__(
        self,
        name: str,
        schema: Mapping[str, Any],
        options: ToolOptions,
        reviewed: bool = False,
        settings: Engine | None = None,
        own_schema: Mapping[str, Any] | None = None,
        returns_secrets: bool = False,
    ) -> None:
        self.name = re.sub(r"[\s<>]", "_", name) or "_"
        self.schema, self.options, self.reviewed = schema, options, reviewed
        self.hedged = bool(options.get("hedge"))
        self._returns_secrets = returns_secrets
        self.value_matters = returns_secrets or any(
            options.get(option) for option in _READ_THE_VALUE
        )
        self.untrusted = bool(options.get("untrusted"))
        self._properties: Mapping[str, Any] = schema.get("properties") or {}
        self._stand_ins: dict[Callable[..., Any], AnyTool] = {}
        self.key_types: dict[str, Any] = {}
        plain = self._make(_never_called, self._lenient_schema())
        self.verbatim, self.marks = plain.verbatim, plain.marks
        # A framework takes "07" for 7, and a list may come as JSON text. Neither would be the key.
        for key in plain.declaration.names:
            if (types := _types(self._properties[key], schema)) <= _NOT_TEXT:
                self.key_types[key] = {"type": sorted(types)}
        judged = own_schema is not None or _has_rule(plain, settings, options)
        self.shows_arguments = judged or (settings is not None and settings.approve is not None)
        self.defaults = {
            key: own["default"]
            for key, own in self._properties.items()
            if (options or judged) and isinstance(own, Mapping) and "default" in own
        }
        self._accepts = self._lenient_schema()
        if judged and self._properties:
            with suppress(ValueError):  # a server's schema may be invalid
                self._accepts = self._exact_schema(own_schema or schema)

    def stand_in(self, fn: Callable[..., Any]) -> AnyTool:
        """The toolweave tool with this tool's declaration, whose calls run `fn`."""
        if fn not in self._stand_ins:
            self._stand_ins[fn] = self._make(fn, self._accepts)
        return self._stand_ins[fn]

    def _lenient_schema(self) -> dict[str, Any]:
        properties = {name: self.key_types.get(name, {}) for name in self._properties}
        return {"properties": properties, "additionalProperties": True}

    def _exact_schema(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """`given`, except that it takes the defaults, and leaves missing arguments to others."""
        # A strict schema lists even optional parameters as required.
        schema = {key: given[key] for key in given if key != "required"}
        validate = self._make(_never_called, schema).signature.validate
        schema["properties"] = properties = dict(given.get("properties", {}))
        for name, default in self.defaults.items():
            with suppress(Refusal):
                if validate({name: default}) == {name: default}:
                    continue
            # As for `n: int = None`.
            properties[name] = {"anyOf": [properties.get(name, {}), {"const": default}]}
        return schema

    def _make(self, fn: Callable[..., Any], accepts: dict[str, Any]) -> AnyTool:
        # Nothing refers to this definition. It keeps the tool's secrets out of records.
        secrets = {"properties": {key: {"writeOnly": True} for key in secret_keys(self.schema)}}
        schema = accepts | {"$defs": accepts.get("$defs", {}) | {"_": secrets}}
        own: ToolOptions = {"name": self.name, "description": "", "schema": schema}
        own["confirm"] = self.options.get("confirm") or (self.reviewed and _never)
        return self._declared(fn, own)

    def standalone(self, fn: Callable[..., Any], description: str, returns: Any = None) -> AnyTool:
        """A toolweave tool with this one's schema and declaration, to run outside the framework."""
        own: ToolOptions = {"name": self.name, "description": description}
        own["schema"] = self.schema or {"type": "object", "properties": {}}
        own["returns"] = self.options.get("returns") or returns or None
        if self.reviewed:
            own["confirm"] = True
        return self._declared(fn, own)

    def _declared(self, fn: Callable[..., Any], own: ToolOptions) -> AnyTool:
        made = tool(fn, **self.options | own)
        return variant(made, returns_secrets=True) if self._returns_secrets else made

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


def _has_rule(declared: AnyTool, settings: Engine | None, options: ToolOptions) -> bool:
    """Whether the application's code decides something from a call's arguments, keys aside."""
    return (
        callable(options.get("confirm"))
        or declared.read_only_if is not None
        or any(limit.by is not None or callable(limit.cost) for limit in declared.limits)
        or (settings is not None and (settings.policy is not None or bool(settings.middleware)))
    )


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
