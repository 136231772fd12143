"""Reads a tool's description, and those of its parameters, from its docstring."""

import inspect
import re
from collections.abc import Callable
from functools import partial
from typing import Any

from .hints import body_of

# The parameters' section in the Google, NumPy and Sphinx styles. The schema carries it instead.
_PARAMETERS = re.compile(
    r"""^(?:Args|Arguments|Parameters|Params):\ *\n(?:[ \t].*\n|\n(?=[ \t]))*
      | ^Parameters\n-{3,}\n(?:(?!.+\n-{3,}\n)(?:.+\n|\n(?=[ \t]|\S+\ :)))*
      | ^:(?:param|type)\ .*\n(?:[ \t].*\n)*""",
    re.MULTILINE | re.VERBOSE,
)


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
