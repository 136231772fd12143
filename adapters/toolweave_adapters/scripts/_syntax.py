"""Parse a script as models write it, and go over its tree."""

import ast
import re
import sys
import textwrap
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, suppress

from . import _fstrings

NEXT_STATEMENT = re.compile(r"^(?!(?:else|elif|except|finally)\b)[^\W\d]\w*\W", re.MULTILINE)
"""The start of a line that begins a top-level statement, and so closes the block before it."""

_SWAPPING_FILTERS = threading.Lock()
_PIECE = 4000
_NOT_WALKED = {"ctx", "op", "ops", "id", "attr", "kind", "type_comment"}


def parse(code: str) -> ast.Module:
    """Raises `SyntaxError`. Models indent whole scripts, and fence them as Markdown."""
    code = code.removeprefix("\ufeff")
    lines = textwrap.dedent(code).split("\n")
    filled = [index for index, line in enumerate(lines) if line.strip()]
    if filled and lines[filled[0]].startswith("```"):
        lines[filled[0]] = ""
        if lines[filled[-1]].strip() == "```":
            lines[filled[-1]] = ""
    elif filled and not code.split("\n")[filled[0]][0].isspace():
        lines = [code]  # `dedent` also empties blank lines inside strings
    return ast.Module(list(_statements("\n".join(lines))), [])


def _statements(code: str) -> Iterator[ast.stmt]:
    """Parses a piece at a time: the parser holds the GIL, so even in a thread it stops the loop."""
    start, lines, size = 0, 0, _PIECE
    while cut := NEXT_STATEMENT.search(code, start + size):
        piece = code[start : cut.start()]
        try:
            yield from _parse("\n" * lines + piece)
        except SyntaxError:  # the cut may be inside a string or a bracket
            size *= 2
        else:
            start, lines, size = cut.start(), lines + len(piece.encode().splitlines()), _PIECE
    yield from _parse("\n" * lines + code[start:])


def _parse(code: str) -> list[ast.stmt]:
    # Python warns of escapes such as "\d". The filters are the process's, so they are left alone
    # where they can be, and never swapped by two threads at once.
    with ExitStack() as stack:
        if "\\" in code:
            stack.enter_context(_SWAPPING_FILTERS)
            stack.enter_context(warnings.catch_warnings(action="ignore"))
        try:
            return ast.parse(code).body
        except SyntaxError:
            if sys.version_info < (3, 12):
                with suppress(SyntaxError):
                    return _fstrings.parse(code).body
            raise


def walk(*roots: ast.AST) -> list[ast.AST]:
    """As `ast.walk`, without operators and contexts, in a quarter of its time."""
    nodes = list(roots)
    for node in nodes:
        for field in node._fields:
            if field not in _NOT_WALKED:
                value = getattr(node, field, None)
                if isinstance(value, ast.AST):
                    nodes.append(value)
                elif type(value) is list:
                    nodes += [one for one in value if isinstance(one, ast.AST)]
    return nodes


def names_bound_by(node: ast.AST) -> list[str]:
    match node:
        case ast.Name(name, context):
            return [name] if type(context) is ast.Store else []
        case ast.expr():
            return []
        case (
            ast.FunctionDef(name)
            | ast.AsyncFunctionDef(name)
            | ast.ClassDef(name)
            | ast.arg(name)
            | ast.ExceptHandler(_, str(name))
            | ast.MatchAs(_, str(name))
            | ast.MatchStar(str(name))
            | ast.MatchMapping(rest=str(name))
        ):
            return [name]
        case ast.alias(name, alias):
            return [alias or name.partition(".")[0]]
    return []
