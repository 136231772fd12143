"""Spell out the few constructs that Monty would run differently from CPython.

* `await` and `asyncio` must also take plain values, since tools are plain functions.
* Monty runs a generator expression to its end at once, so `any`, `all`, `next` and a `for` loop
  would make calls that CPython never reaches, or reaches only later. It does the same with
  `enumerate`, so a loop would miss what it changes in its own list. `_lazy` sees to the rest.
* Monty cannot call a tool from a sort key, or from the function given to `map` or `filter`. Nor
  does it have methods as values, as in `key=counts.get` or `hasattr(row, "keys")`.
* `re` and parts of `datetime` give other results, so they are reached through `_inside`.
* `ToolError` is a class of Monty's under another name, which `__name__` and `repr` would show.
* `except Exception` would hide that Monty lacks a method, and the script would go on without it.
* At the top level, Monty reads a comprehension's variable as the builtin of that name, if there is
  one: `[get(id) for id in ids]` would pass the function `id`.
* Monty reports an exception that has passed an `except` or a `finally` at the end of that block. A
  statement that does nothing is put there, with the line of the `try`.

Every node keeps the line that it had in the model's text.
"""

import ast
from collections.abc import Container, Iterable
from functools import cached_property
from typing import TypeGuard

from ._functions import BUILTINS, types_with
from ._lazy import LAZY_BUILTINS, MakeLazy
from ._nodes import DATES, HELPERS, REGEX, call, clause, function_of, helper, name, stored
from ._syntax import names_bound_by, walk

FLAG = "_tw_found"
_ITEM = "_tw_item"
_Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp
_CONSUMERS = {"list", "tuple", "set", "frozenset", "dict", "sum", "sorted", "min", "max", "Counter"}
_CONSUMING_METHODS = {"join", "extend", "update"}
_REPLACED_MODULES = {"asyncio": HELPERS, "re": REGEX}


def desugar(tree: ast.Module, shadowed: Iterable[str]) -> ast.Module:
    """`shadowed` are the names of builtins that earlier scripts have defined for themselves."""
    rewriter = _Desugar(tree)
    for one in shadowed:
        rewriter.bindings.setdefault(one, []).append(ast.Pass())
    rewriter.visit(tree)
    if tree.body and isinstance(last := tree.body[-1], ast.Expr):
        rewriter.hand_over(last.value)
    if rewriter.lazy:
        MakeLazy(rewriter.lazy, rewriter.bindings).visit(tree)
    return ast.fix_missing_locations(tree)


def _consumes_arguments(node: ast.Call) -> bool:
    """Whether it runs through the iterables that it is given, all the way and at once."""
    if isinstance(node.func, ast.Attribute):
        return node.func.attr in _CONSUMING_METHODS | _CONSUMERS
    return isinstance(node.func, ast.Name) and node.func.id in _CONSUMERS


def _not(value: ast.expr) -> ast.expr:
    return ast.UnaryOp(ast.Not(), value)


def _as_lambda(function: ast.expr) -> ast.expr:
    """A function of one argument, in a form that Monty has even if it is a method."""
    match function:
        case ast.Attribute(ast.Name("str" | "list" | "dict" | "set"), method):
            return function_of([_ITEM], call(ast.Attribute(name(_ITEM), method, ast.Load())))
        case ast.Attribute(ast.Name() | ast.Attribute() | ast.Subscript() | ast.Constant()):
            return function_of([_ITEM], call(function, name(_ITEM)))
    return function


def _may_call_tools(function: ast.expr) -> bool:
    if isinstance(function, ast.Lambda | ast.GeneratorExp):
        calls = (node for node in ast.walk(function) if isinstance(node, ast.Call))
        return any(_may_call_tools(node.func) for node in calls)
    return isinstance(function, ast.Name) and function.id not in BUILTINS


def _rename_variables(
    node: _Comprehension, prefix: str, only: Container[str] | None = None
) -> None:
    """Give the comprehension's own variables, or `only` those, names that nothing else has."""
    targets = walk(*(one.target for one in node.generators))
    own = {one.id for one in targets if isinstance(one, ast.Name)}
    own = own if only is None else {one for one in own if one in only}
    for inner in {*walk(node)}.difference(walk(node.generators[0].iter)) if own else ():
        if isinstance(inner, ast.Name) and inner.id in own:
            inner.id = prefix + inner.id
        elif isinstance(inner, ast.arg) and inner.arg in own:
            inner.arg = prefix + inner.arg


class _Desugar(ast.NodeTransformer):
    """Attributes:
    bindings: For each name that the script binds, the nodes that do.
    lazy: The iterators that may not be run through at once.
    """

    def __init__(self, tree: ast.Module) -> None:
        self._made_up = 0
        self._nodes = walk(tree)
        self.bindings: dict[str, list[ast.AST]] = {}
        for node in self._nodes:
            for bound in names_bound_by(node):
                self.bindings.setdefault(bound, []).append(node)
        self._values: dict[str, list[ast.expr]] = {}
        self.lazy: set[ast.expr] = set()

    def _binds(self, text: str, *kinds: type[ast.AST]) -> bool:
        return any(isinstance(node, kinds) for node in self.bindings.get(text, ()))

    def _is_builtin(self, text: str) -> bool:
        return all(isinstance(node, ast.arg) for node in self.bindings.get(text, ()))

    def _leave_as_it_is(self, node: ast.AST) -> ast.AST:
        return node

    # Half of all nodes are these, and the default visit of each is slow.
    visit_Name = visit_Constant = _leave_as_it_is

    def visit_Import(self, node: ast.Import) -> ast.AST:
        for alias in node.names:
            if alias.name in _REPLACED_MODULES:
                alias.name, alias.asname = _REPLACED_MODULES[alias.name], alias.asname or alias.name
        return node

    def visit_ImportFrom(self, node: ast.ImportFrom) -> ast.AST:
        if node.module == "__future__":
            return ast.copy_location(ast.Pass(), node)
        node.module = _REPLACED_MODULES.get(node.module or "", node.module)
        return node

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.ctx, ast.Load) and node.attr in ("__name__", "__class__"):
            function = helper("name_of" if node.attr == "__name__" else "class_of")
            return ast.copy_location(call(function, node.value), node)
        return node

    def visit_FormattedValue(self, node: ast.FormattedValue) -> ast.AST:
        self.generic_visit(node)
        if node.conversion == ord("r") and self._is_caught(node.value):
            node.value, node.conversion = call(helper("repr_of"), node.value), -1
        return node

    def _is_caught(self, node: ast.expr) -> bool:
        return isinstance(node, ast.Name) and self._binds(node.id, ast.ExceptHandler)

    def visit_Await(self, node: ast.Await) -> ast.AST:
        node.value = ast.copy_location(call(helper("settle"), self.visit(node.value)), node)
        return node

    def visit_Starred(self, node: ast.Starred) -> ast.AST:
        node.value = self._consumed(self.visit(node.value))
        return node

    def visit_Try(self, node: ast.Try) -> ast.AST:
        self.generic_visit(node)
        for handler in node.handlers:
            self._let_lacks_through(handler, node)
        for block in (node.handlers[-1].body if node.handlers else [], node.finalbody):
            if block:
                block.append(ast.copy_location(ast.Expr(name(HELPERS)), node))
        return node

    def _let_lacks_through(self, handler: ast.ExceptHandler, place: ast.Try) -> None:
        match handler.type:
            case None | ast.Name("Exception" | "BaseException"):
                handler.type = handler.type or name("BaseException")
                handler.name = handler.name or self._fresh("error")
                check = call(helper("raise_if_lack"), name(handler.name), self._attributes)
                handler.body.insert(0, ast.copy_location(ast.Expr(check), place))

    @cached_property
    def _attributes(self) -> ast.expr:
        """Those in the script that CPython's common types have, each as "type.attribute"."""
        used = sorted({node.attr for node in self._nodes if isinstance(node, ast.Attribute)})
        return ast.Constant(" ".join(f"{kind}.{one}" for one in used for kind in types_with(one)))

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.targets[0], ast.Tuple | ast.List):
            node.value = self._consumed(node.value)
        elif isinstance(node.targets[0], ast.Name):
            self._values.setdefault(node.targets[0].id, []).append(node.value)
        return node

    def visit_For(self, node: ast.For) -> list[ast.stmt]:
        self.generic_visit(node)
        counting = self._count_in_loop(node)
        self._generate_in_loop(node)
        return [*counting, node]

    def _count_in_loop(self, node: ast.For) -> list[ast.stmt]:
        """Make a loop over `enumerate` count by itself. Gives what must come before the loop."""
        match node.iter:
            case ast.Call(_, [items, *start], keywords) if self._calls(node.iter, "enumerate"):
                start += [one.value for one in keywords]
            case _:
                return []
        if len(start) > 1 or not all(isinstance(one, ast.Constant | ast.Name) for one in start):
            return []
        count, item = self._fresh("count"), self._fresh("item")
        first = ast.Assign([node.target], ast.Tuple([name(count), name(item)], ast.Load()))
        step = ast.AugAssign(stored(count), ast.Add(), ast.Constant(1))
        node.body[:0] = ast.copy_location(first, node.iter), ast.copy_location(step, node.iter)
        self.lazy.discard(node.iter)
        node.target, node.iter = stored(item), items
        begin = ast.Assign([stored(count)], start[0] if start else ast.Constant(0))
        return [ast.copy_location(begin, node)]

    def _generate_in_loop(self, node: ast.For) -> None:
        """Make a loop over a generator that calls tools go over what the generator goes over."""
        items = self._as_generator(node.iter)
        if not (isinstance(items, ast.GeneratorExp) and _may_call_tools(items)):
            return
        source, *inner = items.generators
        if inner:
            return
        _rename_variables(items, self._fresh("own") + "_")
        skips = [ast.If(_not(test), [ast.Continue()], []) for test in source.ifs]
        first = [*skips, ast.Assign([node.target], items.elt)]
        node.body[:0] = [ast.copy_location(statement, items) for statement in first]
        node.target, node.iter = source.target, source.iter

    def _fresh(self, word: str) -> str:
        self._made_up += 1
        return f"_tw_{word}{self._made_up}"

    def _visit_comprehension(self, node: _Comprehension) -> ast.AST:
        _rename_variables(node, "_tw_own_", BUILTINS)
        self.generic_visit(node)
        if isinstance(node, ast.GeneratorExp):
            self.lazy.add(node)
        else:
            self._run_through(*(one.iter for one in node.generators))
        return node

    visit_ListComp = visit_SetComp = visit_DictComp = visit_GeneratorExp = _visit_comprehension

    def visit_Expr(self, node: ast.Expr) -> ast.AST:
        match node.value:
            case ast.Call(ast.Attribute(ast.Name() as items, "sort"), [], keywords) if any(
                one.arg == "key" and _may_call_tools(one.value) for one in keywords
            ):
                in_order = ast.copy_location(ast.Call(name("sorted"), [items], keywords), node)
                everything = ast.Subscript(name(items.id), ast.Slice(), ast.Store())
                return ast.copy_location(ast.Assign([everything], self.visit(in_order)), node)
        return self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        for keyword in node.keywords:
            keyword.value = _as_lambda(keyword.value) if keyword.arg == "key" else keyword.value
        if self._calls(node, "map", "filter") and len(node.args) == 2:
            node.args[0] = _as_lambda(node.args[0])
        if _consumes_arguments(node):
            node.args = [self._consumed(argument) for argument in node.args]
        match node.func:
            case ast.Name(function) if function in LAZY_BUILTINS and function not in self.bindings:
                self.lazy.add(node)
            case ast.Name(function) if function not in BUILTINS and function not in self.bindings:
                self.hand_over(*node.args, *(one.value for one in node.keywords))
        if self._calls(node, "any", "all", "next"):
            node.args[0] = self._as_generator(node.args[0])
        if self._calls(node, "any", "all", "next") and isinstance(node.args[0], ast.GeneratorExp):
            node.args[0] = self._first_only(ast.unparse(node.func), node.args[0])
        elif self._calls(node, "next") and isinstance(node.args[0], ast.Call):
            node.args[0] = call(name("iter"), node.args[0])  # it may give a generator as a list
        elif self._calls(node, "sorted", "min", "max"):
            return self._keys_first(node)
        elif self._calls(node, "hasattr") and isinstance(asked := node.args[-1], ast.Constant):
            if kinds := types_with(str(asked.value)):
                node.func = helper("has_attribute")
                node.args.append(ast.Constant(" ".join(kinds)))
        elif self._calls(node, "repr") and self._is_caught(node.args[0]):
            node.func = helper("repr_of")
        else:
            self._correct_dates(node)
        return node

    def _correct_dates(self, node: ast.Call) -> None:
        match node.func:
            case ast.Attribute(kind, "strptime" | "fromisoformat" as method):
                if not self._binds(method, ast.FunctionDef) and ast.unparse(kind) != "time":
                    node.func, node.args = helper(method, DATES), [kind, *node.args]
            case ast.Name("timedelta") | ast.Attribute(_, "timedelta"):
                amounts = [*node.args, *(one.value for one in node.keywords)]
                if not all(type(getattr(one, "value", None)) is int for one in amounts):
                    node.func, node.args = helper("duration", DATES), [node.func, *node.args]

    def _calls(self, node: ast.expr, *functions: str) -> TypeGuard[ast.Call]:
        match node:
            case ast.Call(ast.Name(function), [first, *_]) if not isinstance(first, ast.Starred):
                return function in functions and self._is_builtin(function)
        return False

    def _first_only(self, function: str, items: ast.GeneratorExp) -> ast.expr:
        """A list of the one element that decides `function`, with nothing evaluated after it."""
        found = self._fresh("found")
        self._run_through(items, *(one.iter for one in items.generators))
        for generator in items.generators:
            generator.ifs.insert(0, _not(name(found)))
        element, last = items.elt, items.generators[-1]
        if function != "next":
            last.ifs.append(element if function == "any" else _not(element))
            element = ast.Constant(function == "any")
        append = ast.Attribute(name(found), "append", ast.Load())
        last.ifs.append(_not(call(append, ast.Constant(True))))
        flag = clause(found, ast.List([ast.List([], ast.Load())], ast.Load()))
        first: ast.expr = ast.ListComp(element, [flag, *items.generators])
        return ast.copy_location(call(name("iter"), first) if function == "next" else first, items)

    def _keys_first(self, node: ast.Call) -> ast.expr:
        key = next((one for one in node.keywords if one.arg == "key"), None)
        if key is None or not _may_call_tools(key.value):
            return node
        pair = ast.Tuple([call(key.value, name(_ITEM)), name(_ITEM)], ast.Load())
        items = node.args[0] if len(node.args) == 1 else ast.List(node.args, ast.Load())
        pairs = ast.ListComp(pair, [clause(_ITEM, items)])
        others = [one for one in node.keywords if one is not key]
        arguments = [ast.Constant(ast.unparse(node.func)), pairs]
        return ast.copy_location(ast.Call(helper("by_key"), arguments, others), node)

    def _consumed(self, node: ast.expr) -> ast.expr:
        """An iterable that is certain to be run through, as a list comprehension."""
        node = self._as_generator(node)
        if isinstance(node, ast.GeneratorExp):
            self.lazy.discard(node)
            node.generators[0].iter = self._consumed(node.generators[0].iter)
            return ast.copy_location(ast.ListComp(node.elt, node.generators), node)
        if self._calls(node, "enumerate", "zip", "map", "filter"):
            node.args = [self._consumed(argument) for argument in node.args]
        self._run_through(node)
        return node

    def hand_over(self, *nodes: ast.expr) -> None:
        """These may go to a tool or to the model, which can take a list but no iterator."""
        for node in nodes:
            match node:
                case ast.Dict(_, parts) | ast.List(parts) | ast.Tuple(parts):
                    self.hand_over(*parts)
                case ast.Name(variable):
                    self.hand_over(*self._values.pop(variable, ()))
                case _:
                    self._run_through(node)

    def _run_through(self, *nodes: ast.expr) -> None:
        """Leave these iterables as Monty's lists, which are faster and show the scout more."""
        for node in nodes:
            if node in self.lazy:
                self.lazy.remove(node)
                self._run_through(*(node.args if isinstance(node, ast.Call) else ()))

    def _as_generator(self, node: ast.expr) -> ast.expr:
        """A `map` or `filter` that may call a tool, as a generator expression."""
        if not self._calls(node, "map", "filter") or len(node.args) != 2:
            return node
        function, items = node.args
        if not _may_call_tools(function):
            return node
        applied = call(function, name(_ITEM))
        if self._calls(node, "map"):
            generator = ast.GeneratorExp(applied, [clause(_ITEM, items)])
        else:
            generator = ast.GeneratorExp(name(_ITEM), [clause(_ITEM, items, applied)])
        return ast.copy_location(generator, node)
