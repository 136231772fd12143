"""Reads a callable's parameters and type hints, however it is wrapped and whenever they resolve."""

import inspect
import sys
from collections import ChainMap
from collections.abc import Mapping
from functools import partial
from types import SimpleNamespace, UnionType
from typing import Annotated, Any, Union, get_args, get_origin, get_type_hints

from .._base.context import Context
from .._base.hooks import signature_of
from .annotations import Sensitive, Verbatim, parts_of

# Linters move imports that only hints use under `if TYPE_CHECKING:`, ours included.
_OURS = {"Context": Context, "Sensitive": Sensitive, "Verbatim": Verbatim}


class _Unresolved(type):
    """Stands for a name that exists for type checkers only, and for whatever is made of it."""

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("_") or name in ("model_fields", "get_secret_value"):
            raise AttributeError(name)
        return _stand_in(name)

    def __getitem__(cls, _: object) -> Any:
        return cls

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return cls


def _stand_in(name: str) -> Any:
    return _OURS.get(name) or _Unresolved(name, (), {})


def body_of(fn: Any) -> Any:
    """The function or class whose signature `fn` has, inside any partials and wrappers."""
    while isinstance(fn := inspect.unwrap(fn), partial):
        fn = fn.func
    if inspect.isroutine(fn) or inspect.isclass(fn):
        return fn
    return inspect.unwrap(type(fn).__call__)


def takes_self(fn: Any) -> bool:
    """Whether `fn` is a function in a class body, which is yet to be bound."""
    return inspect.isfunction(fn) and next(iter(parameters_of(fn)), None) in ("self", "cls")


def parameters_of(fn: Any) -> Mapping[str, inspect.Parameter]:
    """The parameters of `fn`, without those that a partial fixes: they are not the model's."""
    fixed = fn.keywords if isinstance(fn, partial) else {}
    return {name: one for name, one in signature_of(fn).parameters.items() if name not in fixed}


def hint_of(fn: Any, name: str) -> Any:
    """The type hint of one parameter of `fn`, or of "return". `Any` if there is none.

    Raises:
        TypeError: The hint uses a name that does not exist when the program runs.
    """
    hint = loose_hint_of(fn, name)
    for part in parts_of(hint):
        if isinstance(part, _Unresolved):
            raise TypeError(
                f"the type hint of '{name}' cannot be resolved: '{part.__name__}' is not defined; "
                "import it outside `if TYPE_CHECKING:`"
            )
    return hint


def loose_hint_of(fn: Any, name: str) -> Any:
    """As `hint_of`, with an empty class of the same name for each name that does not resolve."""
    body = body_of(fn)
    if inspect.isclass(body) and name == "return":
        return body
    written = _as_written(body, name)
    is_class = inspect.isclass(body)
    scope = vars(sys.modules[body.__module__]) if is_class else getattr(body, "__globals__", {})
    if written is inspect.Parameter.empty:
        return Any
    holder = SimpleNamespace(__annotations__={name: written})
    names: dict[str, Any] = {}
    while True:
        try:
            return get_type_hints(holder, scope, names, include_extras=True)[name]
        except NameError as error:
            if error.name is None or error.name in names:
                raise TypeError(f"the type hint of '{name}' cannot be resolved: {error}") from None
            names[error.name] = _nearby(fn, body).get(error.name, _stand_in(error.name))


def _as_written(body: Any, name: str) -> Any:
    """A hint before it is resolved, or `inspect.Parameter.empty`."""
    if inspect.isclass(body):
        return signature_of(body).parameters[name].annotation
    if sys.version_info >= (3, 14):
        from annotationlib import Format, get_annotations

        hints = get_annotations(body, format=Format.FORWARDREF)
    else:
        hints = getattr(body, "__annotations__", {})
    return hints.get(name, inspect.Parameter.empty)


def _nearby(fn: Any, body: Any) -> Mapping[str, Any]:
    """Names that a postponed hint may use: type parameters, its class's, and local ones."""
    names = ChainMap({one.__name__: one for one in getattr(body, "__type_params__", ())})
    names.maps += [dict(vars(kind)) for kind in type(getattr(fn, "__self__", fn)).__mro__]
    # READS THE CALL STACK. A function keeps no link to a local class that only its hints name, so
    # the frame that defined it is the one place to look. pydantic does the same for its models.
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_globals is getattr(body, "__globals__", None):
            names.maps.append(dict(frame.f_locals))
    return names


def is_context(hint: Any) -> bool:
    return any((get_origin(part) or part) is Context for part in parts_of(hint))


def description_in(hint: Any) -> str | None:
    """The text in `Annotated[int, "In cents"]` or `Annotated[int, Doc("In cents")]`."""
    inner = get_args(hint)
    if get_origin(hint) is Annotated:
        for note in reversed(inner[1:]):
            if isinstance(text := getattr(note, "documentation", note), str):
                return text
        return description_in(inner[0])
    if get_origin(hint) in (Union, UnionType):
        return next(filter(None, map(description_in, inner)), None)
    alias = type(hint).__name__ == "TypeAliasType" and get_origin(hint.__value__) is Annotated
    return description_in(hint.__value__) if alias else None
