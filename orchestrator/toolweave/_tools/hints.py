"""Reads what a callable says about itself: its type hints and its docstring."""

import inspect
import re
import sys
from collections import ChainMap
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any, get_origin, get_type_hints

from .._base.context import Context
from .annotations import parts_of

# The parameters' section in the Google, NumPy and Sphinx styles. The schema carries it instead.
_PARAMETERS = re.compile(
    r"""^(?:Args|Arguments|Parameters|Params):\ *\n(?:[ \t].*\n|\n(?=[ \t]))*
      | ^Parameters\n-{3,}\n(?:(?!.+\n-{3,}\n)(?:.+\n|\n(?=[ \t]|\S+\ :)))*
      | ^:(?:param|type)\ .*\n(?:[ \t].*\n)*""",
    re.MULTILINE | re.VERBOSE,
)


def body_of(fn: Any) -> Any:
    """The function or class whose signature `fn` has, inside any partials and wrappers."""
    while isinstance(fn := inspect.unwrap(fn), partial):
        fn = fn.func
    if inspect.isroutine(fn) or inspect.isclass(fn):
        return fn
    return inspect.unwrap(type(fn).__call__)


def hint_of(fn: Any, name: str) -> Any:
    """One parameter's hint, or that of "return". Only hints that are needed have to resolve."""
    body = body_of(fn)
    if inspect.isclass(body):
        if name == "return":
            return body
        written = inspect.signature(body).parameters[name].annotation
        scope = vars(sys.modules[body.__module__])
    else:
        written = getattr(body, "__annotations__", {}).get(name, Any)
        scope = getattr(body, "__globals__", {})
    if written is inspect.Parameter.empty:
        return Any
    holder = SimpleNamespace(__annotations__={name: written})
    try:
        return get_type_hints(holder, scope, include_extras=True)[name]
    except NameError:
        try:
            return get_type_hints(holder, scope, _nearby(fn, body), include_extras=True)[name]
        except NameError as error:
            raise TypeError(f"the type hint of '{name}' cannot be resolved: {error}") from None


def _nearby(fn: Any, body: Any) -> dict[str, Any]:
    """Names that a postponed hint may use: type parameters, its class's, and local ones."""
    names = ChainMap({one.__name__: one for one in getattr(body, "__type_params__", ())})
    names.maps += [dict(vars(kind)) for kind in type(getattr(fn, "__self__", fn)).__mro__]
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_globals is getattr(body, "__globals__", None):
            names.maps.append(dict(frame.f_locals))
    return dict(names)


def is_context(hint: Any) -> bool:
    return any((get_origin(part) or part) is Context for part in parts_of(hint))


def read_docstring(fn: Callable[..., Any]) -> tuple[str, dict[str, str]]:
    """The description, and that of each parameter."""
    while isinstance(fn, partial):
        fn = fn.func
    text = inspect.cleandoc(fn.__doc__ or getattr(body_of(fn), "__doc__", None) or "")
    if inspect.isroutine(fn) and not text:
        text = inspect.getdoc(fn) or ""  # an overriding method inherits one
    if "\n" not in text:
        return text, {}
    from docstring_parser import parse

    # The parser takes a first line for the summary, even if it opens the parameters' section.
    if headless := re.match(r"(Args|Arguments|Parameters|Params):\n(?=\S)", text):
        text = headless[0] + re.sub(r"(?m)^(?=.)", "    ", text[headless.end() :])
    parsed = parse("Summary.\n\n" + text)
    described = {one.arg_name: one.description for one in parsed.params if one.description}
    rest = _PARAMETERS.sub("", text + "\n") if described else text
    return re.sub(r"\n{3,}", "\n\n", rest).strip(), described
