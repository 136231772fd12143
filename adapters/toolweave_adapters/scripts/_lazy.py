"""Make lazy what is lazy in CPython, and a list in Monty.

That is `zip`, `enumerate`, `reversed` and generator expressions. A list can be gone over twice, is
false if empty, and misses what happens to its sources after it was made. Monty's `map` is lazy, so
each of them becomes one. But Monty cannot call a tool or read the clock from inside a `map`, so a
generator expression that may do so stays a list, which `check_generators` may refuse. So does
one that may recurse, since Monty nests only about ten calls from a `map`.
"""

import ast
import itertools
import json
import math
import re
import statistics
from collections.abc import Collection, Mapping

from ._functions import BUILTINS, BY_NAME, types_with
from ._nodes import DATES, HELPERS, call, function_of, helper, name
from ._syntax import walk

LAZY_BUILTINS = ("zip", "enumerate", "reversed")
_ITEM = "_tw_next"
# What a method is called on cannot be told from the text. It may be `random` under another name, or
# an object of an earlier script. So only the names of methods known to just compute are trusted.
_COMPUTING = (re, re.Pattern, math, statistics, json, itertools)
_COMPUTING_METHODS = frozenset(method for owner in _COMPUTING for method in dir(owner))
_CLOCKS = frozenset({"now", "today", "time"})
_ASKING_NAMES = frozenset({"open", *BY_NAME})
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_NOT_IN_A_LAMBDA = (ast.Await, ast.NamedExpr)


class MakeLazy(ast.NodeTransformer):
    """Args:
    nodes: The calls and generator expressions to make lazy. The others are run through at once.
    bindings: For each name that the script binds, the nodes that do.
    """

    def __init__(self, nodes: Collection[ast.expr], bindings: Mapping[str, list[ast.AST]]) -> None:
        self._nodes, self._bindings = nodes, bindings
        self._generator: ast.GeneratorExp | None = None

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if node in self._nodes:
            node.func = helper(f"lazy_{ast.unparse(node.func)}")
        return self.generic_visit(node)

    def _visit_holder(self, node: ast.Assign | ast.AnnAssign | ast.Return) -> ast.AST:
        """A generator that had to stay a list can at least be used up."""
        self.generic_visit(node)
        if isinstance(node.value, ast.GeneratorExp) and node.value in self._nodes:
            node.value = ast.copy_location(call(name("iter"), node.value), node.value)
        return node

    visit_Assign = visit_AnnAssign = visit_Return = _visit_holder

    def visit_GeneratorExp(self, node: ast.GeneratorExp) -> ast.AST:
        self._generator, first = node, node.generators[0]
        later = [node.elt, *first.ifs, *node.generators[1:]]
        stays = node not in self._nodes or self._may_ask(later, set())
        stays = stays or any(isinstance(one, _NOT_IN_A_LAMBDA) for one in walk(*later))
        self.generic_visit(node)
        if stays:
            return node
        items, first.iter = first.iter, ast.List([name(_ITEM)], ast.Load())
        step = function_of([_ITEM], ast.ListComp(node.elt, node.generators))
        return ast.copy_location(call(helper("generate"), step, items), node)

    def _may_ask(self, nodes: Collection[ast.AST], seen: set[str]) -> bool:
        """Whether this code may put a question to the host, or reach `_generator` again."""
        return any(self._asks(node, seen) for node in walk(*nodes))

    def _asks(self, node: ast.AST, seen: set[str]) -> bool:
        match node:
            case ast.Name(function) if self._is_defined(function):  # its receiver may call it
                return self._function_may_ask(function, seen)
            case ast.Name(text):
                return text in _ASKING_NAMES
            case ast.Call(ast.Name(function)):
                return self._function_may_ask(function, seen)
            case ast.Call(ast.Attribute(ast.Name(module))) if module in (HELPERS, DATES):
                return False
            case ast.Call(ast.Attribute(_, method)):
                computes = method in _COMPUTING_METHODS or types_with(method)
                return not computes or method in _CLOCKS or self._is_defined(method)
        return isinstance(node, ast.Call) or node is self._generator

    def _is_defined(self, text: str) -> bool:
        return any(isinstance(node, _DEFINITIONS) for node in self._bindings.get(text, ()))

    def _function_may_ask(self, function: str, seen: set[str]) -> bool:
        match self._bindings.get(function):
            case None:
                return function not in BUILTINS
            case [ast.FunctionDef(decorator_list=[]) as definition]:
                is_new = function not in seen
                seen.add(function)
                return is_new and self._may_ask(definition.body, seen)
        return True
