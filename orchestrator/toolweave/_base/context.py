"""What a tool, a key or a limit can know about the request it serves."""

import inspect
import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from hashlib import sha256
from typing import TYPE_CHECKING, Any, Generic
from uuid import UUID

if TYPE_CHECKING:
    from typing_extensions import TypeVar

    Deps = TypeVar("Deps", default=Any)  # so that a bare `Context` is a complete hint
else:
    from typing import TypeVar

    Deps = TypeVar("Deps")

UNRECOGNISABLE = " (no id) "
"""In the identity of a caller that could not be told from another next time."""


@dataclass(frozen=True, slots=True)
class Caller:
    """Who a batch runs for: `orchestrator.run(calls, caller=Caller("ann", ["refunds"]))`.

    Args:
        id: Names the caller in limits, caches and audit records.
        scopes: What the caller was granted, compared with each tool's `scopes=`.
        tenant: The organisation within which `id` is unique.
    """

    id: str
    scopes: Collection[str] = ()
    tenant: str | None = None


# Not frozen: that would make it several times slower to build, and each attempt has its own.
@dataclass(slots=True, eq=False)
class Context(Generic[Deps]):
    """What a tool can know about the call that it serves.

    A parameter of this type is filled in, and the model does not see it. `Context[Shop]` gives
    `deps` the type `Shop`::

        @tool(reads="order:")
        def my_orders(context: Context[Shop]) -> list[Order]:
            return context.deps.orders_of(context.caller)

    Attributes:
        caller: As given to `run`.
        deps: As given to `run`.
        batch_id: The id of the batch.
        call_id: The id that the model gave the call.
        position: The call's place in its batch, from 1.
        item: The index of the element, in an `[each]` call.
        attempt: 1, then one more for each retry.
        idempotency_key: The same for every attempt at this call, across retries and resumes.
        fencing_token: With a coordinator, a number that grows with each lease it grants.
    """

    caller: Any
    deps: Deps
    batch_id: str
    call_id: str
    position: int
    item: int | None
    attempt: int
    idempotency_key: str
    fencing_token: int | None = None
    _progress: Callable[[str, float | None, float | None], None] | None = field(
        default=None, repr=False
    )
    # The executor's own record, by which a batch run with `parent=context` finds its ancestors.
    _attempt: object = field(default=None, repr=False)

    def progress(self, message: str, done: float | None = None, total: float | None = None) -> None:
        """Report how far the call has come, as an `Event` of kind "progress". Safe in any thread.

        Args:
            message: What it is doing.
            done: How much is done, in any unit.
            total: How much there is in all, if that is known.
        """
        if self._progress is not None:
            self._progress(message, done, total)


def part_of(value: Any, name: str) -> Any:
    return value[name] if isinstance(value, Mapping) else getattr(value, name)


def _optional(value: Any, name: str) -> Any:
    return value.get(name) if isinstance(value, Mapping) else getattr(value, name, None)


def scopes_of(caller: Any) -> Collection[str]:
    scopes = _optional(caller, "scopes") or ()
    # OAuth writes scopes as one string, in which `in` would match parts of words.
    return scopes.split() if isinstance(scopes, str) else scopes


def identity_of(caller: Any) -> str | None:
    """Text that is equal for the same caller in any process."""
    if caller is None:
        return None
    if isinstance(caller, str | int | UUID):
        return _escaped(caller)
    if (id := _optional(caller, "id")) is not None:
        tenant = _optional(caller, "tenant")
        return _escaped(id) if tenant is None else f"{_escaped(id)} (tenant {tenant})"
    # Its fields may hold a token, so only a digest of them is written out.
    state = caller if isinstance(caller, Mapping) else getattr(caller, "__dict__", None)
    text = repr(sorted(state.items(), key=repr) if state else caller)
    names = (_optional(caller, key) for key in ("user", "user_id", "username", "sub", "name"))
    name = next((one for one in names if isinstance(one, str | int)), type(caller).__name__)
    if " at 0x" in text:  # an address may be another caller's a moment later
        return f"{_escaped(name)}{UNRECOGNISABLE}{os.urandom(8).hex()}"
    return f"{_escaped(name)} ({sha256(text.encode(errors='replace')).hexdigest()[:32]})"


def _escaped(id: object) -> str:
    """Users may choose their ids, and none is to read as another's id and tenant."""
    return str(id).replace("(", "((")


class Arguments(dict[str, Any]):
    """A call's validated arguments, with the request's `caller` and `deps` as attributes."""

    __slots__ = ("caller", "deps")
    caller: Any
    deps: Any

    def __format__(self, spec: str) -> str:
        raise TypeError("this is the mapping of all the arguments; index it by name")


Hook = Callable[[Mapping[str, Any], Any, Any], Any]
"""Takes the arguments, the caller and the deps."""


def hook(fn: Callable[..., Any], parameters: Collection[str]) -> tuple[Hook, Collection[str]]:
    """Adapt a user's function of the arguments, and say which of them it reads.

    It names the arguments it wants, and `caller` or `deps`. Or its one parameter is called
    `args`, and takes them all as `Arguments`. Any name would not do: a misspelt parameter would
    then get the mapping, and `lambda evn: evn == "prod"` would never ask for approval.
    """
    own = inspect.signature(fn).parameters.values()
    takes_rest = any(one.kind is one.VAR_KEYWORD for one in own)
    named = [one for one in own if one.kind not in (one.VAR_KEYWORD, one.VAR_POSITIONAL)]
    known = {*parameters, "caller", "deps"}
    strangers = [one.name for one in named if one.name not in known and one.default is one.empty]
    wanted = [one.name for one in named if one.name in known]

    def whole(arguments: Mapping[str, Any], caller: Any, deps: Any) -> Any:
        given = Arguments(arguments)
        given.caller, given.deps = caller, deps
        return fn(given)

    def by_name(arguments: Mapping[str, Any], caller: Any, deps: Any) -> Any:
        given = {**arguments, "caller": caller, "deps": deps}
        given |= {name: arguments.get(name) for name in ("caller", "deps") if name in parameters}
        return fn(**{**(arguments if takes_rest else {}), **{n: given.get(n) for n in wanted}})

    if not strangers:
        return by_name, parameters if takes_rest else [n for n in wanted if n in parameters]
    if strangers == ["args"] and not wanted and not takes_rest:
        return whole, parameters
    raise TypeError(
        f"'{strangers[0]}' is not a parameter of the tool, nor caller or deps; "
        "to take all the arguments as a mapping, call it 'args'"
    )
