"""Calls a user's function of a call, such as `reads=lambda path: ...` or `confirm=`."""

import inspect
import sys
from collections.abc import Callable, Collection, Mapping
from typing import Any


def signature_of(fn: Callable[..., Any]) -> inspect.Signature:
    """As `inspect.signature`, which from Python 3.14 on fails if a hint does not resolve."""
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        return inspect.signature(fn, annotation_format=Format.FORWARDREF)
    return inspect.signature(fn)


def part_of(value: Any, name: str) -> Any:
    """A key of a mapping, or an attribute of anything else, as in `{caller.tenant}`."""
    return value[name] if isinstance(value, Mapping) else getattr(value, name)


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

    Args:
        fn: The user's function.
        parameters: The names of the tool's parameters.

    Raises:
        TypeError: `fn` requires a parameter that nothing fills.
    """
    own = signature_of(fn).parameters.values()
    takes_rest = any(one.kind is one.VAR_KEYWORD for one in own)
    named = [one for one in own if one.kind not in (one.VAR_KEYWORD, one.VAR_POSITIONAL)]
    known = {*parameters, "caller", "deps"}
    unfilled = [one.name for one in named if one.name not in known and one.default is one.empty]
    wanted = [one.name for one in named if one.name in known]

    def whole(arguments: Mapping[str, Any], caller: Any, deps: Any) -> Any:
        given = Arguments(arguments)
        given.caller, given.deps = caller, deps
        return fn(given)

    def by_name(arguments: Mapping[str, Any], caller: Any, deps: Any) -> Any:
        given = {**arguments, "caller": caller, "deps": deps}
        given |= {name: arguments.get(name) for name in ("caller", "deps") if name in parameters}
        return fn(**{**(arguments if takes_rest else {}), **{n: given.get(n) for n in wanted}})

    if not unfilled:
        return by_name, parameters if takes_rest else [n for n in wanted if n in parameters]
    if unfilled == ["args"] and not wanted and not takes_rest:
        return whole, parameters
    raise TypeError(
        f"'{unfilled[0]}' is not a parameter of the tool, nor caller or deps; "
        "to take all the arguments as a mapping, call it 'args'"
    )
