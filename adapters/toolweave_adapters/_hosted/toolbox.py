"""A framework's tools, with what the application declared about them."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any, TypedDict, Unpack, cast

from toolweave import Call, Orchestrator, tool
from toolweave._conform import Mismatch, conform
from toolweave._tool import AnyTool, ToolOptions

from .._declare import Declare, options_for
from .._definitions import describe, parameters
from .seat import Seat

# The host names, validates and places its own tools.
_THE_HOSTS = ("name", "description", "schema", "sandbox", "thread")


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
        self.verbatim, self.returns = plain.verbatim, options.get("returns")
        # The host takes "07" for 7, but as text they would be two keys.
        for key in plain.declaration.names:
            if isinstance(own := self._properties[key], Mapping) and own.get("type") == "integer":
                self._loose[key] = {"type": "integer"}
        self._defaults = {
            key: own["default"]
            for key, own in self._properties.items()
            if options and isinstance(own, Mapping) and "default" in own
        }

    def _make(self, fn: Callable[..., Any]) -> AnyTool:
        schema = {"properties": self._loose, "additionalProperties": True}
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
        return Call(seat.call.id, self.name, self._defaults | seat.given)

    def resolve(self, seat: Seat, arguments: Mapping[str, Any]) -> dict[str, Any] | None:
        """The written arguments, with values where there were references."""
        if not seat.referring:
            return None
        resolved = dict(seat.written)
        for name in seat.referring:
            resolved[name] = arguments[name]
            # Hosts often give a value as JSON text. What still does not fit is theirs to refuse.
            with suppress(Mismatch, RecursionError):
                resolved[name] = conform(arguments[name], self._properties.get(name), self.schema)
        return resolved

    def described(self, description: str, *, teach: bool = False) -> str:
        return describe(tool(self.running(_nothing), description=description), teach=teach)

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

    def learn(self, name: str, schema: Mapping[str, Any], *, reviewed: bool = False) -> HostTool:
        known = self._tools.get(name)
        if known is None or (known.schema, known.reviewed) != (schema, reviewed):
            own = {p: v for p, v in self._declare.items() if p == name or fnmatchcase(name, p)}
            options = options_for([name], own)[name]
            known = self._tools[name] = HostTool(name, schema, options, reviewed)
        return known

    def find(self, name: str) -> HostTool | None:
        return self._tools.get(name)


def _never() -> bool:
    """As `confirm`, orders a tool like one that may need approval, and asks nobody."""
    return False


def _nothing(**arguments: Any) -> None:
    """Stands in for a tool whose declaration is all that is wanted."""
