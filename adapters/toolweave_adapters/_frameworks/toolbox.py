"""A framework's tools, with what the application declared about them."""

import inspect
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import cached_property
from types import SimpleNamespace
from typing import Any, TypedDict, Unpack, cast

from toolweave import Call, Orchestrator, ToolOptions, tool
from toolweave.lowlevel import AnyTool, Mismatch, conform, hint_of, marks_of, secret_keys

from .._common.declare import Declare, options_for
from .._common.definitions import describe, parameters
from .._common.schema_summary import resolve
from .seat import Seat, has_references

# The host names, validates and places its own tools.
_THE_HOSTS = ("name", "description", "schema", "sandbox", "thread")
_NOT_TEXT = frozenset({"integer", "number", "array", "object", "null"})


class HostOptions(TypedDict, total=False):
    """What every framework's adapter takes.

    Attributes:
        declare: Options of `tool()` by tool name or pattern. Undeclared tools keep their order.
        orchestrator: One whose claims, limits, policy, journal and traces are to be shared.
        caller: Says who asks, given the host's per-run object, which is also `deps`.
    """

    declare: Declare | None
    orchestrator: Orchestrator | None
    caller: Callable[[Any], Any] | None


class HostTool:
    """Attributes:
    schema: The host's own, which the host checks.
    reviewed: The host has a rule on approving its calls, so they keep their place among all writes.
    """

    def __init__(
        self, name: str, schema: Mapping[str, Any], options: ToolOptions, reviewed: bool = False
    ) -> None:
        self.name, self.schema, self.options, self.reviewed = name, schema, options, reviewed
        self._properties: Mapping[str, Any] = schema.get("properties") or {}
        self._made: dict[Callable[..., Any], AnyTool] = {}
        self._loose: dict[str, Any] = {name: {} for name in self._properties}
        plain = self._make(_nothing)
        self.verbatim, self.marks = plain.verbatim, plain.marks
        # The host takes "07" for 7, and a list may come as JSON text. Neither would be the key.
        for key in plain.declaration.names:
            if (types := _types(self._properties[key], schema)) <= _NOT_TEXT:
                self._loose[key] = {"type": sorted(types)}
        self._defaults = {
            key: own["default"]
            for key, own in self._properties.items()
            if options and isinstance(own, Mapping) and "default" in own
        }

    def _make(self, fn: Callable[..., Any]) -> AnyTool:
        # Nothing refers to this definition. It keeps the host's secrets out of records.
        secrets = {"properties": {key: {"writeOnly": True} for key in secret_keys(self.schema)}}
        schema = {"properties": self._loose, "additionalProperties": True, "$defs": {"_": secrets}}
        own: ToolOptions = {"name": self.name, "description": "", "schema": schema}
        own["confirm"] = self.options.get("confirm") or (self.reviewed and _never)
        return tool(fn, **self.options | own)

    def running(self, fn: Callable[..., Any]) -> AnyTool:
        """Our tool for it. It takes any arguments, so that the host's own coercions still apply."""
        if fn not in self._made:
            self._made[fn] = self._make(fn)
        return self._made[fn]

    def call(self, seat: Seat) -> Call:
        """The call as the batch takes it: with defaults, since keys and limits may name them."""
        if seat.given is None:  # to be refused, since neither keys nor a policy could read it
            return seat.call
        return Call(seat.call.id, self.name, self._defaults | seat.given)

    def resolve(self, seat: Seat, arguments: Mapping[str, Any]) -> dict[str, Any] | None:
        """The written arguments, with values where there were references."""
        if not seat.referring:
            return None
        return {**seat.written, **self.typed({name: arguments[name] for name in seat.referring})}

    def typed(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Hosts often give a value as JSON text. What still does not fit is theirs to refuse."""
        typed = dict(arguments)
        for name, value in arguments.items():
            with suppress(Mismatch, RecursionError):
                typed[name] = conform(value, self._properties.get(name), self.schema)
        return typed

    def described(self, text: str, *, returns: Any = None, teach: bool = False) -> str:
        """Its description, with the shape of its value if that has parts to refer to."""
        returns = self.options.get("returns") or returns
        if returns and returns.get("type") == "string":
            returns = None
        shown: Any = SimpleNamespace(description=text, returns=returns)
        return describe(shown, teach=teach)

    @cached_property
    def shown(self) -> dict[str, Any]:
        """Its schema, admitting references."""
        return self.admitting(strict=False)

    def admitting(self, *, strict: bool) -> dict[str, Any]:
        return parameters(cast(AnyTool, self), strict=strict)


class Toolbox:
    def __init__(self, **options: Unpack[HostOptions]) -> None:
        if unknown := options.keys() - HostOptions.__annotations__.keys():
            raise TypeError(f"there is no option '{unknown.pop()}'")
        self.orchestrator = options.get("orchestrator") or Orchestrator()
        self.caller = options.get("caller")
        self._declare = options.get("declare") or {}
        self._tools: dict[str, HostTool] = {}

    def check(self, names: Iterable[str]) -> None:
        """Raises unless every declaration fits one of these tools."""
        for name, options in options_for(names, self._declare).items():
            for option in _THE_HOSTS:
                if option in options:
                    raise ValueError(f"declare: '{name}' cannot have {option}= in a framework")
            if options.get("confirm") and self.orchestrator.approve is None:
                raise ValueError(
                    f"declare: '{name}' has confirm=, but nobody could answer. Use the framework's "
                    "own approval, or share an orchestrator that has approve="
                )

    def declared(self, name: str) -> Declare:
        return {p: v for p, v in self._declare.items() if p == name or fnmatchcase(name, p)}

    def learn(
        self, name: str, schema: Mapping[str, Any], *, reviewed: bool = False, source: Any = None
    ) -> HostTool:
        """`source` is the function or model that the schema was made from, which lost its marks."""
        known = self._tools.get(name)
        if known is None or (known.schema, known.reviewed) != (schema, reviewed):
            options = options_for([name], self.declared(name))[name]
            if hints := _marked(source, schema.get("properties") or {}):
                options["marks"] = {**hints, **options.get("marks", {})}
            known = self._tools[name] = HostTool(name, schema, options, reviewed)
        return known

    def refers(self, name: str, arguments: Any) -> bool:
        known = self.find(name)
        return has_references(arguments, known.marks if known else {})

    def find(self, name: str) -> HostTool | None:
        return self._tools.get(name)


def _marked(source: Any, names: Collection[str]) -> dict[str, Any]:
    """The types of those parameters that have marks, such as `Verbatim`."""
    hints: dict[str, Any] = {}
    if inspect.isroutine(source):
        for name in inspect.signature(source).parameters:
            with suppress(TypeError):  # the host's context may be imported for type checkers only
                hints[name] = hint_of(source, name)
        # pydantic-ai offers the fields of a lone model as the parameters.
        models = [hint for hint in hints.values() if hasattr(hint, "model_fields")]
        source = models[-1] if models and hints.keys().isdisjoint(names) else None
    for name, field in getattr(source, "model_fields", {}).items():
        hints[name] = hints[field.alias or name] = field.rebuild_annotation()
    return {name: hint for name, hint in hints.items() if name in names and marks_of(hint)}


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


def _nothing(**arguments: Any) -> None:
    """Stands in for a tool whose declaration is all that is wanted."""
