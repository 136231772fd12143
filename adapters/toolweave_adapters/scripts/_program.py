"""A script made ready to run: the text that Monty is given, and how it maps to the model's."""

import ast
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import Any, NamedTuple, TypeVar

from ._desugar import desugar
from ._limits import Stopped
from ._nodes import DATES, HELPERS, REGEX
from ._syntax import names_bound_by, parse, walk

BEGIN = "_tw_begin"
"""Called first by every program, which tells the host what Monty has named this script's file."""

_STARTERS = ("gather", "create_task", "ensure_future")
Function = ast.FunctionDef | ast.AsyncFunctionDef
Node = TypeVar("Node", bound=ast.AST)


class Site(NamedTuple):
    """Where a call is written.

    Attributes:
        gathered: Its result goes to `asyncio.gather` or into a task.
        awaited: It is awaited in an `async def`, in a script that runs such functions together.
        literals: Those of its arguments that are written out, such as a string in quotes.
    """

    line: int | None
    gathered: bool = False
    awaited: bool = False
    literals: tuple[Any, ...] = ()


NOWHERE = Site(None)


class Program:
    """All the work on the text is done here at once, so that a thread can do it for a long one.

    Args:
        shadowed: `State.shadowed` of the variables that it starts with.

    Attributes:
        tree: The script after `desugar`, with the model's line numbers.
        text: What Monty runs.
        bound: The names that it gives a value, in any scope.
        used: The names that it mentions.
        modules: Those in `_inside` that it needs besides the helpers.
        methods: The attributes that may hold functions of the script's own, and their classes.
        definitions: The text of each top-level `def` or import that alone binds its name.
        gathered: The calls whose results go to `gather` or into a task, even through variables.
    """

    def __init__(self, code: str, shadowed: Iterable[str] = ()) -> None:
        try:
            self.tree = desugar(parse(code), shadowed)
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
        nodes = walk(*self.tree.body)
        self._by_type: defaultdict[type, list[Any]] = defaultdict(list)
        for node in nodes:
            self._by_type[type(node)].append(node)
        bindings = Counter(name for node in nodes for name in names_bound_by(node))
        self.bound = frozenset(bindings)
        self.used = frozenset(node.id for node in self.all(ast.Name))
        self.modules = tuple(one for one in (REGEX, DATES) if one in self.text)
        self.methods = frozenset(self._find_methods())
        self.definitions = {n: text for n, text in self._find_definitions() if bindings[n] == 1}
        self.gathered = self._find_gathered()
        self._lines = self.text.encode().splitlines(keepends=True)
        self._line_starts = [0, *accumulate(map(len, self._lines))]
        self._find_places(zip(_located(nodes), _located(walk(*generated.body[1:])), strict=False))

    def all(self, *kinds: type[Node]) -> list[Node]:
        """The nodes of `tree` that are of these kinds."""
        return [node for kind in kinds for node in self._by_type.get(kind, ())]

    def site(self, start: int, end: int) -> Site:
        """The call between these byte offsets of `text`."""
        return self._sites.get((start, end)) or Site(self._line_at(start))

    def line_of(self, line: int, column: int) -> int | None:
        """The model's line for a place in `text`, both counted from 1."""
        if not 0 < line <= len(self._lines):
            return None
        before = self._lines[line - 1].decode()[: column - 1]
        return self._line_at(self._line_starts[line - 1] + len(before.encode()))

    def begins_try(self, line: int | None) -> bool:
        return any(node.lineno == line for node in self.all(ast.Try))

    def _line_at(self, offset: int) -> int | None:
        index = bisect_right(self._offsets, offset)
        return self._line_by_offset[self._offsets[index - 1]] if index else None

    def _find_places(self, twins: Iterable[tuple[ast.expr | ast.stmt, Any]]) -> None:
        """`twins` has each node of `tree` with the same node as parsed from `text`."""
        starts, awaited = self._line_starts, self._find_awaited()
        self._line_by_offset: dict[int, int] = {}
        self._sites: dict[tuple[int, int], Site] = {}
        for node, twin in twins:
            start = starts[twin.lineno - 1] + twin.col_offset
            self._line_by_offset[start] = node.lineno
            if type(node) is ast.Call:
                given = [*node.args, *(one.value for one in node.keywords)]
                literals = tuple(one.value for one in given if type(one) is ast.Constant)
                site = Site(node.lineno, node in self.gathered, node in awaited, literals)
                self._sites[start, starts[twin.end_lineno - 1] + twin.end_col_offset] = site
        self._offsets = sorted(self._line_by_offset)

    def _find_methods(self) -> Iterator[str]:
        for node in self.all(ast.ClassDef):
            if defined := [inner.name for inner in node.body if isinstance(inner, Function)]:
                yield from (node.name, *defined)
        yield from (one.attr for one in self.all(ast.Attribute) if type(one.ctx) is ast.Store)

    def _find_definitions(self) -> Iterator[tuple[str, str]]:
        for node in self.tree.body:
            if isinstance(node, Function) and not node.decorator_list:
                defaults = [*node.args.defaults, *filter(None, node.args.kw_defaults)]
                if all(isinstance(default, ast.Constant) for default in defaults):
                    yield node.name, ast.unparse(node)
            elif isinstance(node, ast.Import):
                for alias in node.names:
                    yield names_bound_by(alias)[0], ast.unparse(ast.Import([alias]))
            elif isinstance(node, ast.ImportFrom):
                for alias in node.names:
                    single = ast.ImportFrom(node.module, [alias], node.level)
                    yield names_bound_by(alias)[0], ast.unparse(single)

    def _find_awaited(self) -> set[ast.expr]:
        functions = self.all(ast.AsyncFunctionDef) if self.gathered else ()
        awaits = (node for node in walk(*functions) if isinstance(node, ast.Await))
        return {node.value.args[0] for node in awaits if isinstance(node.value, ast.Call)}

    def _find_gathered(self) -> set[ast.Call]:
        left: list[ast.expr] = []
        values: dict[str, list[ast.expr]] = {}
        for node in self.all(ast.Call, ast.Assign, ast.AugAssign, ast.AnnAssign):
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


def is_helper(node: ast.AST, function: str) -> bool:
    match node:
        case ast.Call(ast.Attribute(ast.Name(module), name)):
            return module == HELPERS and name == function
    return False


def _located(nodes: Iterable[ast.AST]) -> Iterator[ast.expr | ast.stmt]:
    # Constants are left out because the text of an f-string may be cut into them differently.
    return (
        node
        for node in nodes
        if isinstance(node, (ast.expr, ast.stmt)) and type(node) is not ast.Constant
    )
