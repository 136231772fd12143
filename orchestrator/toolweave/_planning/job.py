"""What planning knows about one call. Other packages read a `Job`, and only this one writes it."""

from collections.abc import Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

from .._base.calls import Call, Error
from .._base.hooks import Hook
from .._scheduling.claims import Claim
from .._scheduling.limit import Need
from .._tools.tool import AnyTool
from .references.evaluate import Document
from .references.syntax import Reference, Spread


@dataclass(slots=True, eq=False, repr=False)
class Job:
    """A call with its tool, its arguments and its claims.

    Attributes:
        order: Where it runs among the others. It follows the position, unless an earlier call
            names this one's id.
        tool: None if the name is no tool's, in which case there is a `refusal`.
        given: The JSON arguments so far, with references filled in as their values arrive.
        text: The arguments as written.
        arguments: The validated arguments, once they are final.
        refusal: Why the call cannot run as written.
        writes: Whether it may change something. True while that depends on unknown arguments.
        confirm: Its tool's rule on approval, as that applies to this call.
        alone: It keeps its order with every write of its batch, as one that needs approval does.
        keys: What its tool declares that it touches, with the arguments filled in.
        claims: `keys`, and the claim that orders writes.
        needs: What it asks of its tool's limits.
        sources: The calls whose values it uses.
        preconditions: The earlier calls that must succeed before it may write.
        links: Its references, if it has any.
        taint: The `untrusted` tools that its arguments came from.
        secret: Its arguments came from a sensitive value.
        exposed: The parameters that take a sensitive value but are not marked `Sensitive`.
        concealed: Its arguments and its value are kept out of every record.
        risk: Why the origin of its arguments calls for approval, if it does.
        parent: For an item of an `[each]` call, that call.
        item: For such an item, the index of its element.
        json: The value that the call gave, once other calls may use it.
        document: `json`, parsed for the references that enter it.
    """

    call: Call
    name: str
    position: int
    order: int
    tool: AnyTool | None
    given: dict[str, Any]
    text: str = ""
    arguments: dict[str, Any] | None = None
    refusal: Error | None = None
    writes: bool = True
    confirm: bool | Hook = False
    alone: bool = False
    keys: Sequence[Claim] = ()
    claims: Sequence[Claim] = ()
    needs: Sequence[Need] = ()
    sources: "Sequence[Job]" = ()
    preconditions: "Sequence[Job]" = ()
    links: "Links | None" = None
    taint: tuple[str, ...] = ()
    secret: bool = False
    exposed: Sequence[str] = ()
    concealed: bool = False
    risk: str = ""
    parent: "Job | None" = None
    item: int | None = None
    json: str | None = None
    document: Document | None = None

    @property
    def untrusted(self) -> tuple[str, ...]:
        """The `untrusted` tools that the call's value would come from."""
        if self.tool is not None and self.tool.untrusted and self.name not in self.taint:
            return (*self.taint, self.name)
        return self.taint

    @property
    def holds_secret(self) -> bool:
        """Whether the call's value may hold something sensitive."""
        tool = self.tool
        gives = tool is not None and (tool.sensitive or tool.returns_secrets)
        return gives or self.secret or self.concealed

    @property
    def idempotent(self) -> bool:
        """Whether running the call twice does no more than running it once."""
        return not self.writes or (self.tool is not None and self.tool.idempotent)

    def lend_arguments(self, again: bool, approved: bool) -> dict[str, Any]:
        """Arguments that the tool may change, unseen by the audit record and by its next try.

        Args:
            again: They have been lent before.
            approved: A person has seen them, so validating them anew must not change them.
        """
        arguments = self.arguments
        assert arguments is not None and self.tool is not None
        if self.writes or approved:
            self.arguments = self.copy_arguments()
        elif again:
            return self.tool.signature.validate(self.given)
        return arguments

    def copy_arguments(self) -> dict[str, Any]:
        """The arguments, with a copy of each list and object that the model wrote.

        A default, or what a validator has looked up by name, is the application's, and stays.
        """
        assert self.arguments is not None
        copied = dict(self.arguments)
        for name, value in self.arguments.items():
            if type(value) not in _IMMUTABLE and (key := self.given_as(name)):
                given = self.given[key]
                if type(given) in (dict, list) or str(given).lstrip()[:1] in ("{", "["):
                    with suppress(Exception):  # it holds something live, such as a connection
                        copied[name] = deepcopy(value)
        return copied

    def given_as(self, name: str) -> str | None:
        """The key in `given` that fills this parameter, which may be an alias of it."""
        assert self.tool is not None
        keys = (name, *self.tool.signature.aliases.get(name, ()))
        return next((key for key in keys if key in self.given), None)


_IMMUTABLE = frozenset({str, int, float, bool})


@dataclass(slots=True, eq=False, repr=False)
class Links:
    """A call's references, and how far they have been followed.

    Attributes:
        references: All of them, in the order written.
        by_parameter: The same, by the parameter that they stand in.
        templates: By parameter still to be filled, its value and the references still awaited.
        targets: The call that each reference names.
        known: The validated values so far of the parameters that keys depend on.
        element: For an item of an `[each]` call, its element of the list.
        filled: How many characters references have put in.
        borrowed: The parts of sensitive values that references have put in.
    """

    references: list[Reference]
    by_parameter: dict[str, list[Reference]]
    templates: dict[str, tuple[Any, list[Reference]]]
    targets: dict[Reference, Job] = field(default_factory=dict)
    known: dict[str, Any] = field(default_factory=dict)
    element: Any = None
    filled: int = 0
    borrowed: list[Any] = field(default_factory=list)

    @property
    def each(self) -> list[Reference]:
        """The references that repeat the call for every element of a list."""
        return [reference for reference in self.references if Spread.EACH in reference.path]
