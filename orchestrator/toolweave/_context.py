"""What a tool, a key or a limit can know about the request it serves."""

import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, slots=True)
class Caller:
    """Who asks, and the scopes they were granted."""

    id: str
    scopes: Collection[str] = ()
    tenant: str | None = None


@dataclass(frozen=True, slots=True)
class Context:
    """Given to a parameter of this type, which the model does not see.

    Attributes:
        item: The index of the element, in an `[each]` call.
        attempt: 1, then one more for each retry.
        idempotency_key: The same for every attempt at this call, across retries and resumes.
        fencing_token: With a coordinator, a number that grows with each lease it grants.
    """

    caller: Any
    deps: Any
    batch_id: str
    call_id: str
    position: int
    item: int | None
    attempt: int
    idempotency_key: str
    fencing_token: int | None = None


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
    if caller is None or isinstance(caller, str):
        return caller
    if (id := _optional(caller, "id")) is not None:
        tenant = _optional(caller, "tenant")
        return str(id) if tenant is None else f"{id} (tenant {tenant})"
    return repr(sorted(caller.items())) if isinstance(caller, Mapping) else repr(caller)


class Arguments(dict[str, Any]):
    """A call's validated arguments, with the request's `caller` and `deps` as attributes."""

    __slots__ = ("caller", "deps")
    caller: Any
    deps: Any


Hook = Callable[[Mapping[str, Any], Any, Any], Any]
"""Takes the arguments, the caller and the deps."""


def hook(fn: Callable[..., Any], parameters: Collection[str]) -> tuple[Hook, Collection[str]]:
    """Adapt a user's function of the arguments, and say which of them it reads.

    It names the arguments it wants, and `caller` or `deps`. One parameter of any other name takes
    them all, as `Arguments`.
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
        given = {"caller": caller, "deps": deps, **arguments}
        return fn(**{**(arguments if takes_rest else {}), **{n: given.get(n) for n in wanted}})

    if not strangers:
        return by_name, parameters if takes_rest else [n for n in wanted if n in parameters]
    if len(strangers) == 1 and not wanted and not takes_rest:
        return whole, parameters
    raise TypeError(f"'{strangers[0]}' is not a parameter of the tool, nor caller or deps")
