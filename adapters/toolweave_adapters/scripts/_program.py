"""A script made ready to run: the text that Monty is given, and how it maps to the model's."""

import ast
import sys
import textwrap
import threading
import warnings
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

from . import _fstrings
from ._desugar import HELPERS, desugar
from ._limits import Stopped

BEGIN = "_tw_begin"
"""Called first by every program, which tells the host what Monty has named this script's file."""

_SWAPPING_FILTERS = threading.Lock()
_STARTERS = ("gather", "create_task", "ensure_future")
Function = ast.FunctionDef | ast.AsyncFunctionDef


class Site(NamedTuple):
    """Where a call is written.

    Attributes:
        gathered: Its result goes to `asyncio.gather` or into a task.
        awaited: It is awaited in an `async def`, in a script that runs such functions together.
    """

    line: int | None
    gathered: bool = False
    awaited: bool = False


NOWHERE = Site(None)


class Program:
    """Attributes:
    tree: The script after `desugar`, with the model's line numbers.
    text: What Monty runs.
    """

    def __init__(self, code: str) -> None:
        try:
            self.tree = desugar(parse(code))
            self.text = f"{BEGIN}()\n{ast.unparse(self.tree)}"
            generated = parse(self.text)
        except SyntaxError as error:
            raise Stopped(
                "invalid_script", f"SyntaxError: {error.msg}", line=error.lineno
            ) from None
        except ValueError as error:
            raise Stopped("invalid_script", f"SyntaxError: {error}") from None
        except MemoryError:  # how the parser says that its own stack is full
            raise RecursionError from None
        self.nodes = list(ast.walk(self.tree))
        self._places = self._find_places(generated)
        self._sites: dict[tuple[int, int], Site] = {}

    @cached_property
    def bound(self) -> frozenset[str]:
        """The names that it gives a value, in any scope."""
        return frozenset(name for node in self.nodes for name in names_bound_by(node))

    @cached_property
    def used(self) -> frozenset[str]:
        return frozenset(node.id for node in self.nodes if isinstance(node, ast.Name))

    @cached_property
    def methods(self) -> frozenset[str]:
        """The attributes that may hold functions of the script's own, and their classes."""
        found: set[str] = set()
        for node in self.nodes:
            if isinstance(node, ast.ClassDef):
                defined = [inner.name for inner in node.body if isinstance(inner, Function)]
                found.update(defined, [node.name] if defined else [])
            elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
                found.add(node.attr)
        return frozenset(found)

    @cached_property
    def gathered(self) -> set[ast.Call]:
        """The calls whose results go to `gather` or into a task, directly or through variables."""
        left: list[ast.expr] = []
        values: dict[str, list[ast.expr]] = {}
        for node in self.nodes:
            match node:
                case ast.Call(ast.Name(name) | ast.Attribute(_, name)) if name in _STARTERS:
                    left += node.args
                case (
                    ast.Assign([ast.Name(name) | ast.Subscript(ast.Name(name))], value)
                    | ast.AugAssign(ast.Name(name), _, value)
                    | ast.AnnAssign(ast.Name(name), _, ast.expr() as value)
                    | ast.Call(ast.Attribute(ast.Name(name), "append" | "extend"), [value])
                ):
                    values.setdefault(name, []).append(value)
        found = set()
        while left:
            match node := left.pop():
                case ast.Name(name):
                    left += values.pop(name, ())
                case (
                    ast.Starred(inner)
                    | ast.ListComp(inner)
                    | ast.GeneratorExp(inner)
                    | ast.DictComp(_, inner)
                    | ast.Call(ast.Attribute(ast.Name() as inner, "values"), [])
                    | ast.Call(ast.Name("list" | "tuple" | "iter"), [inner])
                ):
                    left.append(inner)
                case ast.List(parts) | ast.Tuple(parts) | ast.Dict(_, parts):
                    left += parts
                case ast.IfExp(_, first, second) | ast.BinOp(first, ast.Add(), second):
                    left += first, second
                case ast.Call():
                    found.add(node)
        return found

    def site(self, start: int, end: int) -> Site:
        """The call between these byte offsets of `text`."""
        if (site := self._sites.get((start, end))) is None:
            node = self._calls.get((start, end))
            site = self._sites[start, end] = (
                Site(self._line_at(start))
                if node is None
                else Site(node.lineno, node in self.gathered, node in self._awaited)
            )
        return site

    def line_of(self, line: int, column: int) -> int | None:
        """The model's line for a place in `text`, both counted from 1."""
        if not 0 < line <= len(self._lines):
            return None
        before = self._lines[line - 1].decode()[: column - 1]
        return self._line_at(self._line_starts[line - 1] + len(before.encode()))

    def begins_try(self, line: int | None) -> bool:
        return any(isinstance(node, ast.Try) and node.lineno == line for node in self.nodes)

    def _line_at(self, offset: int) -> int | None:
        index = bisect_right(self._places, offset, key=lambda place: place[0])
        return self._places[index - 1][2].lineno if index else None

    @cached_property
    def _lines(self) -> list[bytes]:
        return self.text.encode().splitlines(keepends=True)

    @cached_property
    def _line_starts(self) -> list[int]:
        return [0, *accumulate(map(len, self._lines))]

    def _find_places(self, parsed: ast.Module) -> list[tuple[int, int, ast.expr | ast.stmt]]:
        """The start and end in `text` of each node of `tree`, by start."""
        generated = ast.walk(ast.Module(parsed.body[1:], []))
        starts = self._line_starts
        places = [
            (
                starts[twin.lineno - 1] + twin.col_offset,
                starts[(twin.end_lineno or twin.lineno) - 1] + (twin.end_col_offset or 0),
                node,
            )
            for node, twin in zip(_located(iter(self.nodes)), _located(generated), strict=False)
        ]
        return sorted(places, key=lambda place: place[0])

    @cached_property
    def _calls(self) -> dict[tuple[int, int], ast.Call]:
        return {place[:2]: place[2] for place in self._places if isinstance(place[2], ast.Call)}

    @cached_property
    def _awaited(self) -> set[ast.expr]:
        if not self.gathered:
            return set()
        functions = (node for node in self.nodes if isinstance(node, ast.AsyncFunctionDef))
        awaits = (n for one in functions for n in ast.walk(one) if isinstance(n, ast.Await))
        return {node.value.args[0] for node in awaits if isinstance(node.value, ast.Call)}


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
    # Python warns of escapes such as "\d". The filters are the process's, so they are left alone
    # where they can be, and never swapped by two threads at once.
    with ExitStack() as stack:
        if "\\" in code:
            stack.enter_context(_SWAPPING_FILTERS)
            stack.enter_context(warnings.catch_warnings(action="ignore"))
        try:
            return ast.parse("\n".join(lines))
        except SyntaxError:
            if sys.version_info < (3, 12):
                with suppress(SyntaxError):
                    return _fstrings.parse("\n".join(lines))
            raise


def names_bound_by(node: ast.AST) -> list[str]:
    match node:
        case (
            ast.Name(name, ast.Store())
            | ast.FunctionDef(name)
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


def is_helper(node: ast.AST, function: str) -> bool:
    match node:
        case ast.Call(ast.Attribute(ast.Name(module), name)):
            return module == HELPERS and name == function
    return False


def _located(nodes: Iterator[ast.AST]) -> Iterator[ast.expr | ast.stmt]:
    # Constants are left out because the text of an f-string may be cut into them differently.
    return (
        node
        for node in nodes
        if isinstance(node, ast.expr | ast.stmt) and not isinstance(node, ast.Constant)
    )
