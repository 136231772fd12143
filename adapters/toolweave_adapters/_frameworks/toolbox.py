"""One drop-in's options, and the tools that it has seen so far."""

import logging
from collections.abc import Callable, Collection, Iterable, Mapping
from fnmatch import fnmatchcase
from functools import cache, lru_cache
from typing import Any, TypedDict, Unpack

from toolweave import Orchestrator, ToolOptions
from toolweave.lowlevel import AnyTool, engine_of

from .._common.declare import Declare, checked_declare, layered, options_for
from .declared import DeclaredTool
from .hints import check_runnable, marked_hints, options_of, returns_secrets

# The framework names, validates and places its own tools.
_THE_FRAMEWORKS = ("name", "description", "schema", "sandbox", "thread")
_EFFECTS = ("reads", "writes", "read_only")
# Plain `logging`, which prints a warning even where the application has set up no handler.
_LOG = logging.getLogger("toolweave.frameworks")

UNLIMITED_THREADS = 1 << 20


class DropInOptions(TypedDict, total=False):
    """The options that every drop-in takes.

    Attributes:
        declare: Options of `tool()` by tool name or pattern. Undeclared tools keep their order.
        orchestrator: The one whose claims, limits, policy, middleware, journal and traces are to
            be shared. Drop-ins that are given none share one.
        caller: Says who asks, given the framework's per-run object, which is also `deps`.
        references: False leaves the prompt and the schemas as they are, and fills in nothing.
    """

    declare: Declare | None
    orchestrator: Orchestrator | None
    caller: Callable[[Any], Any] | None
    references: bool


@cache
def _default_orchestrator() -> Orchestrator:
    return Orchestrator(threads=UNLIMITED_THREADS)  # the framework has a cap of its own


class Toolbox:
    """Turns each tool that a framework shows into a `DeclaredTool`.

    Attributes:
        shares_default: The application gave no orchestrator, so nothing watches values.
        settings: The orchestrator's policy, approver and the rest.
        tools: By the framework's name, the tool last learnt under it.
        orchestrator_of: Gives one of a turn's tools, which shares all else with `orchestrator`.
    """

    def __init__(self, **options: Unpack[DropInOptions]) -> None:
        if unknown := options.keys() - DropInOptions.__annotations__.keys():
            raise TypeError(f"there is no option '{unknown.pop()}'")
        given = options.get("orchestrator")
        self.shares_default = given is None
        self.orchestrator = _default_orchestrator() if given is None else given
        self.caller = options.get("caller")
        self.references = options.get("references", True)
        self._declare = checked_declare(options.get("declare"))
        if not isinstance(self.orchestrator, Orchestrator):
            raise TypeError("orchestrator= takes an Orchestrator")
        if not isinstance(self.references, bool):
            raise TypeError("references= takes True or False")
        if self.caller is not None and not callable(self.caller):
            raise TypeError("caller= takes a function of the run's context or deps")
        self.settings = engine_of(self.orchestrator)
        self.orchestrator_of: Callable[[tuple[AnyTool, ...]], Orchestrator]
        self.orchestrator_of = lru_cache(maxsize=64)(self.orchestrator.with_tools)
        self.tools: dict[str, DeclaredTool] = {}
        self._made_from: dict[str, object] = {}
        self._mentioned: set[str] = set()

    def check(self, names: Collection[str], *, complete: bool = True) -> None:
        """Check `declare` against the agent's tools.

        Args:
            complete: The agent can have no other tools. If it can, an entry that matches none of
                these is only logged.

        Raises:
            ValueError: An entry matches no tool, or has an option that a drop-in cannot honour.
        """
        declare = self._declare
        if not complete:
            declare = {key: declare[key] for name in names for key in self.entries_for(name)}
            if unmatched := self._not_mentioned(self._declare.keys() - declare.keys()):
                _LOG.warning("toolweave: in declare, %s match no tool so far.", unmatched)
        for name, options in options_for(names, declare).items():
            for option in _THE_FRAMEWORKS:
                if option in options:
                    raise ValueError(f"declare: '{name}' cannot have {option}= in a framework")
            if options.get("confirm") and self.settings.approve is None:
                raise ValueError(
                    f"declare: '{name}' has confirm=, but nobody could answer. Use the framework's "
                    "own approval, or share an orchestrator that has approve="
                )

    def entries_for(self, name: str) -> Declare:
        """The entries of `declare` that match a tool's name."""
        return {p: v for p, v in self._declare.items() if p == name or fnmatchcase(name, p)}

    def learn(
        self,
        name: str,
        schema: Mapping[str, Any],
        *,
        reviewed: bool = False,
        always_reviewed: bool = False,
        read_only: bool = False,
        function: Any = None,
        model: Any = None,
        read_value: Callable[[Any], Any] | None = None,
    ) -> DeclaredTool:
        """The tool with its declaration. It is made afresh only when the tool has changed.

        Args:
            reviewed: The framework has a rule on approving its calls.
            always_reviewed: That rule puts every call to a person, unseen by the turn.
            read_only: The framework has it annotated as changing nothing.
            function, model: What the schema was made from, which may have marks and options.
            read_value: Gives `failed=` the tool's value, from the form that the framework keeps.

        Raises:
            ValueError: The function is not safe for a framework to call.
        """
        own: Any = options_of(function)
        identity = schema, reviewed, always_reviewed, read_only, own
        if self._made_from.get(name) == identity:
            return self.tools[name]
        check_runnable(name, function, schema.get("properties") or {})
        own_schema = own.get("schema")
        own = {key: own[key] for key in own if key not in _THE_FRAMEWORKS}
        options = layered(own, options_for([name], self.entries_for(name))[name])
        if read_only and not _has_effects(options) and self._heeds_annotations():
            options = layered({"read_only": True, "retries": 0}, options)
        if always_reviewed:
            options.setdefault("confirm_untrusted", False)  # or a person would be asked twice
        if hints := marked_hints(model or function, schema.get("properties") or {}):
            options["marks"] = {**hints, **options.get("marks", {})}
        if read_value is not None and callable(failed := options.get("failed")):
            options["failed"] = lambda value: failed(read_value(value))
        declared = DeclaredTool(
            name, schema, options, reviewed, self.settings, own_schema, returns_secrets(function)
        )
        self.tools[name], self._made_from[name] = declared, identity
        return declared

    def _heeds_annotations(self) -> bool:
        """An annotation may be a server's claim. It may let calls overlap, but permit nothing."""
        untrusted = any(options.get("untrusted") for options in self._declare.values())
        return not (self.settings.config.read_only or self.settings.policy or untrusted)

    def mention_undeclared(self, tools: Iterable[DeclaredTool]) -> None:
        """Log which of these tools will run one at a time, once for each."""
        names = self._not_mentioned(
            one.name
            for one in tools
            if one.name not in self._mentioned
            and not _has_effects(one.options)
            and {} not in self.entries_for(one.name).values()
        )
        if names:
            _LOG.warning(
                "toolweave runs calls to these tools one at a time, since nothing says what they "
                "touch: %s. Pass declare={%r: {'read_only': True}} for a tool that changes "
                "nothing, {'writes': 'order:{order_id}'} to name what it changes, or {} to keep "
                "it as it is.",
                ", ".join(names),
                names[0],
            )

    def mention_denied(self, name: str) -> None:
        """Log that a call was denied for want of an approver, once for each tool."""
        if self._not_mentioned([f"denied {name}"]):
            _LOG.warning(
                "toolweave denied a call to %r, since it needs approval and nobody could give it. "
                "Pass orchestrator=Orchestrator(approve=...). If that was for untrusted content "
                "in the conversation, you can instead declare the tool {'read_only': True} or "
                "{'confirm_untrusted': False}, where that is so.",
                name,
            )

    def _not_mentioned(self, names: Iterable[str]) -> list[str]:
        new = sorted(set(names) - self._mentioned)
        self._mentioned.update(new)
        return new

    def find(self, name: str) -> DeclaredTool | None:
        """The tool last learnt under this name."""
        return self.tools.get(name)


@lru_cache(maxsize=256)
def unknown_tool(name: str) -> DeclaredTool:
    """Stands for a tool that the framework never showed. The framework answers its calls."""
    return DeclaredTool(name, {}, {})


def _has_effects(options: ToolOptions) -> bool:
    return any(options.get(option) is not None for option in _EFFECTS)
