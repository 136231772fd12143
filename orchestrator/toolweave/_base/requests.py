"""What policies, approvers and middleware are shown of a call, and what an approver answers."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NoReturn

from .json import jsonable

RequestKey = int | str | tuple[int, int] | tuple[str, int | str | tuple[int, int]]
"""What `Request.key` is. Treat it as opaque."""


def _refuse_change(*_: object, **__: object) -> NoReturn:
    raise TypeError(
        "a request's arguments cannot be changed in place; to approve other arguments, return "
        "Decision(True, arguments={**request.arguments, ...})"
    )


# Subclasses and not proxies, so that `json.dumps`, `==` and `isinstance` work as people expect.
class _FrozenDict(dict[Any, Any]):
    __setitem__ = __delitem__ = __ior__ = _refuse_change
    clear = pop = popitem = setdefault = update = _refuse_change

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)  # a copy is the copier's own to change


class _FrozenList(list[Any]):
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse_change
    append = clear = extend = insert = pop = remove = reverse = sort = _refuse_change

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


class _Arguments(_FrozenDict):
    masked: dict[str, Any] | None = None

    def __repr__(self) -> str:
        return super().__repr__() if self.masked is None else repr(self.masked)


def _frozen(value: Any) -> Any:
    if type(value) is dict:
        return _FrozenDict({key: _frozen(inner) for key, inner in value.items()})
    if type(value) is list:
        return _FrozenList(map(_frozen, value))
    return frozenset(value) if type(value) is set else value


def read_only_arguments(
    arguments: Mapping[str, Any], masked: dict[str, Any] | None = None
) -> Mapping[str, Any]:
    """The `arguments` of a `Request`: changing them raises, and printing them shows no secret.

    Args:
        arguments: The real values.
        masked: Their JSON form with the secrets masked, if they hold any.
    """
    frozen = _Arguments({name: _frozen(value) for name, value in arguments.items()})
    frozen.masked = masked
    return frozen


@dataclass(frozen=True, slots=True)
class Request:
    """A call with its final arguments, as a policy, an approver or a middleware sees it.

    Attributes:
        position: The call's place in its batch, from 1.
        id: The call's id.
        name: The tool.
        arguments: The validated arguments, secrets included. They cannot be changed.
        reason: Why approval is needed. Empty for a policy.
        item: The index of the element, in an `[each]` call.
        caller: The batch's `caller`.
        read_only: Whether the call changes nothing.
        untrusted: The `untrusted` tools that the arguments came from.
        expires: The Unix time after which a paused call can no longer be approved.
        batch_id: The `id` of the batch that the call belongs to.
        deps: The batch's `deps`. None in a request that is `pending`, which outlives them.
        key: What to key the decision by in `resume`.
    """

    position: int
    id: str
    name: str
    arguments: Mapping[str, Any]
    reason: str = ""
    item: int | None = None
    caller: Any = None
    read_only: bool = False
    untrusted: tuple[str, ...] = ()
    expires: float | None = None
    batch_id: str = ""
    deps: Any = field(default=None, repr=False, compare=False)
    key: RequestKey = 0

    def __post_init__(self) -> None:
        if not self.key:
            key = self.position if self.item is None else (self.position, self.item)
            object.__setattr__(self, "key", key)

    @property
    def masked(self) -> dict[str, Any]:
        """The arguments in JSON form with every secret masked: what to show a person."""
        if isinstance(self.arguments, _Arguments) and self.arguments.masked is not None:
            return dict(self.arguments.masked)
        return {name: jsonable(value) for name, value in self.arguments.items()}


@dataclass(frozen=True, slots=True)
class Decision:
    """An answer to a request for approval.

    Example:
        ```python
        Decision(False, by="bo", message="Refunds this large need a manager.")
        Decision(True, by="bo", arguments={**request.arguments, "cents": 500})
        ```

    Attributes:
        approved: Whether the call may run.
        by: Who decided, for the audit record.
        message: What the model reads if the call is denied.
        arguments: All the arguments to run the call with, in place of those that were shown. They
            are validated and put to the policy afresh, and the model is told of the change.
    """

    approved: bool
    by: str | None = None
    message: str | None = None
    arguments: Mapping[str, Any] | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if self.arguments is not None and not isinstance(self.arguments, Mapping):
            raise TypeError("arguments= takes a mapping of all the call's arguments")

    def __bool__(self) -> bool:
        return self.approved


Decisions = Mapping[Any, bool | Decision]
"""Answers to pending requests, each under its `Request.key`."""

Ruling = Literal["allow", "deny", "ask"] | tuple[Literal["allow", "deny", "ask"], str]
"""What a policy returns: a verdict, alone or paired with its reason."""

Policy = Callable[[Request], Ruling | Awaitable[Ruling]]
"""A function, sync or async, that rules on every call before it runs."""

Approver = Callable[[Request], bool | Decision | Awaitable[bool | Decision]]
"""A function, sync or async, that decides on the calls which need approval."""

Middleware = Callable[[Request, Callable[[], Awaitable[Any]]], Awaitable[Any]]
"""`async def fn(request, call_next)`, run around each attempt at a call."""
