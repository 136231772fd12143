"""Rewrite a script's expressions into calls of `_inside/scout.py`, which take unknown values.

Operands are evaluated where and when they were, so calls keep their order. Only the operation on
them moves into a lambda: `a + f(b)` becomes `apply(lambda x, y: x + y, "ww", a, <f(b)>)`.
"""

import ast
from collections.abc import Iterable, Sequence
from typing import Any

from .._effects import CHANGING_METHODS, Analysis, Effects
from .._nodes import call, clause, function_of, name
from .._program import is_helper

SCOUT = "_tw_scout"


def scout(function: str, *arguments: Any) -> ast.expr:
    """A call of a function of the scout's. Arguments that are not syntax become constants."""
    nodes = (one if isinstance(one, ast.expr) else ast.Constant(one) for one in arguments)
    return call(ast.Attribute(name(SCOUT), function, ast.Load()), *nodes)


def shape_of(target: ast.expr) -> Any:
    """How a target such as `a, (b, c)` takes a value apart, for `unpack`."""
    if isinstance(target, ast.Tuple | ast.List):
        return tuple(map(shape_of, target.elts))
    return None


def _listed(items: Iterable[ast.expr]) -> ast.expr:
    return ast.List(list(items), ast.Load())


class _Operands:
    """Collects the operands of one operation, and stands in for each with a parameter."""

    def __init__(self, rewriter: "Expressions") -> None:
        self._rewriter = rewriter
        self._needs = ""
        self._values: list[ast.expr] = []

    def take(self, node: ast.expr, need: str = "w") -> ast.expr:
        if isinstance(node, ast.Starred):
            return ast.Starred(self.take(node.value, "w" if need == "w" else "k"), ast.Load())
        self._needs += need
        self._values.append(self._rewriter.rewrite(node))
        return name(f"_{len(self._values) - 1}")

    def apply(self, body: ast.expr) -> ast.expr:
        return scout("apply", self._operation(body), self._needs, *self._values)

    def compute(self, body: ast.expr) -> ast.expr:
        return scout("compute", self._operation(body), *self._values)

    def _operation(self, body: ast.expr) -> ast.expr:
        return function_of((f"_{index}" for index in range(len(self._values))), body)


class Expressions:
    """Gives new nodes, and leaves the script's own as they are."""

    def __init__(self, analysis: Analysis) -> None:
        self._analysis = analysis
        self._temporaries = 0

    def temporary(self) -> str:
        self._temporaries += 1
        return f"_tw_{self._temporaries}"

    def skip(self, effects: Effects) -> ast.expr:
        """Allows for these effects in place of the code that has them. Binding is the caller's."""
        if effects.opaque:
            return scout("stop")
        read, changed = (
            _listed(function_of((), name(variable)) for variable in sorted(variables))
            for variables in (effects.read, effects.changed)
        )
        calls = [call(name(tool), ast.Starred(name("_"))) for tool in sorted(effects.writes)]
        calls += sorted(effects.write_calls, key=lambda node: (node.lineno, node.col_offset))
        writes = _listed(self._possible_write(node, effects) for node in calls)
        return scout("skip", writes, read, changed, effects.changes_others, effects.calls_tools)

    def _possible_write(self, node: ast.Call, effects: Effects) -> ast.expr:
        """A write in skipped code, with the arguments that the code cannot have changed."""
        unsteady = effects.assigned | effects.updated | effects.changed

        def is_steady(value: ast.expr) -> bool:
            if isinstance(value, ast.Subscript):
                return (
                    not effects.changes_others and is_steady(value.value) and is_steady(value.slice)
                )
            if isinstance(value, ast.Name):
                return value.id in effects.read and value.id not in unsteady
            return isinstance(value, ast.Constant)

        def argument(value: ast.expr) -> ast.expr:
            if not is_steady(value):
                return scout("unknown")
            return scout("scalar", function_of((), self.rewrite(value)))

        args = kwargs = scout("unknown")
        if all(one.arg for one in node.keywords) and ast.Starred not in map(type, node.args):
            args = _listed(map(argument, node.args))
            names: list[ast.expr | None] = [ast.Constant(one.arg) for one in node.keywords]
            kwargs = ast.Dict(names, [argument(one.value) for one in node.keywords])
        return _listed([ast.Constant(ast.unparse(node.func)), args, kwargs])

    def unpacked(self, value: ast.expr, target: ast.expr) -> ast.expr:
        """`value`, made fit to assign to `target` even if it is unknown."""
        if any(isinstance(node, ast.Starred) for node in ast.walk(target)):
            return scout("require", value)
        return scout("unpack", value, shape_of(target))

    def parameters(self, node: ast.arguments) -> ast.arguments:
        defaults = [self.rewrite(one) for one in node.defaults]
        keywords = [one and self.rewrite(one) for one in node.kw_defaults]
        return ast.arguments(
            node.posonlyargs,
            node.args,
            node.vararg,
            node.kwonlyargs,
            keywords,
            node.kwarg,
            defaults,
        )

    def rewrite(self, node: ast.expr) -> ast.expr:
        operands = _Operands(self)
        take = operands.take
        match node:
            case ast.Name(tool) if tool in self._analysis.tools:
                return scout("tool_as_value", tool, node.lineno)
            case ast.Name() | ast.Constant():
                return node
            case ast.Call():
                return self._call(node)
            case ast.Await(value):
                return self.rewrite(value)
            case ast.NamedExpr(target, value):
                return ast.NamedExpr(target, self.rewrite(value))
            case ast.Lambda(parameters, body):
                own = ast.Lambda(self.parameters(parameters), self.rewrite(body))
                return scout("register", own)
            case ast.Subscript(container, key):
                return scout("get_item", self.rewrite(container), self.rewrite(key))
            case ast.Slice(lower, upper, step):
                bounds = [take(one or ast.Constant(None)) for one in (lower, upper, step)]
                return operands.compute(call(name("slice"), *bounds))
            case ast.Attribute(value, attribute):
                return operands.apply(ast.Attribute(take(value, "k"), attribute, ast.Load()))
            case ast.BinOp(left, operator, right):
                return operands.apply(ast.BinOp(take(left), operator, take(right)))
            case ast.UnaryOp(operator, value):
                return operands.compute(ast.UnaryOp(operator, take(value)))
            case ast.Compare(left, operators, others):
                # The third operand of a chain is evaluated only if the first two compare.
                later = self._analysis.of(*others[1:])
                if later.calls_tools or later.opaque or later.changed:
                    return scout("stop")
                return operands.compute(ast.Compare(take(left), operators, [*map(take, others)]))
            case ast.JoinedStr():
                return operands.compute(self._formatted(node, operands))
            case ast.List(items) | ast.Tuple(items):
                if not any(isinstance(item, ast.Starred) for item in items):
                    return type(node)([*map(self.rewrite, items)], ast.Load())
                return operands.apply(type(node)([take(item, "-") for item in items], ast.Load()))
            case ast.Set(items):
                return operands.apply(ast.Set([*map(take, items)]))
            case ast.Dict(keys, values):
                if all(isinstance(key, ast.Constant) for key in keys):
                    return ast.Dict(keys, [*map(self.rewrite, values)])
                pairs = [
                    (key and take(key), take(value, "-" if key else "k"))
                    for key, value in zip(keys, values, strict=True)
                ]
                return operands.apply(ast.Dict([k for k, _ in pairs], [v for _, v in pairs]))
            case ast.IfExp(test, yes, no):
                otherwise = self._if_unknown(self._skip(yes, no), self.rewrite(no))
                return ast.IfExp(scout("is_true", self.rewrite(test)), self.rewrite(yes), otherwise)
            case ast.BoolOp(operator, values):
                return self._short_circuit(isinstance(operator, ast.And), values)
            case ast.ListComp(element) | ast.GeneratorExp(element):
                return self._comprehension("list", element, node.generators)
            case ast.SetComp(element):
                return self._comprehension("set", element, node.generators)
            case ast.DictComp(key, value):
                pair = ast.Tuple([key, value], ast.Load())
                return self._comprehension("dict", pair, node.generators)
        return scout("stop")

    def _skip(self, *nodes: ast.AST) -> ast.expr:
        effects = self._analysis.of(*nodes)
        # An expression has no way to make a variable unknown.
        return scout("stop") if effects.assigned else self.skip(effects)

    def _if_unknown(self, unknown: ast.expr, known: ast.expr) -> ast.expr:
        return ast.IfExp(scout("was_unknown"), unknown, known)

    def _short_circuit(self, is_and: bool, values: Sequence[ast.expr]) -> ast.expr:
        first, *rest = values
        if not rest:
            return self.rewrite(first)
        others, same = self._short_circuit(is_and, rest), scout("tested")
        undecided = scout("either", same, self._skip(*rest))
        if_true, if_false = (others, same) if is_and else (same, others)
        test = scout("is_true", self.rewrite(first))
        return ast.IfExp(test, if_true, self._if_unknown(undecided, if_false))

    def _formatted(self, node: ast.expr, operands: _Operands) -> ast.expr:
        match node:
            case ast.JoinedStr(parts):
                return ast.JoinedStr([self._formatted(part, operands) for part in parts])
            case ast.FormattedValue(value, conversion, spec):
                value = operands.take(value)
                return ast.FormattedValue(
                    value, conversion, spec and self._formatted(spec, operands)
                )
        return node

    def _call(self, node: ast.Call) -> ast.expr:
        if is_helper(node, "settle"):
            return scout("settle", self.rewrite(node.args[0]))
        args = self.rewrite(_listed(node.args))
        names: list[ast.expr | None] = [
            None if one.arg is None else ast.Constant(one.arg) for one in node.keywords
        ]
        kwargs = self.rewrite(ast.Dict(names, [one.value for one in node.keywords]))
        match node.func:
            case ast.Name(tool) if tool in self._analysis.tools:
                return scout("tool", tool, node.lineno, args, kwargs)
            case ast.Name(own) | ast.Attribute(_, own) if own in self._analysis.methods:
                # Classes are not rewritten, so their code is run only on values that are exact.
                exact = [scout("stop_if_ahead", one) for one in (args, kwargs)]
                function = node.func
                if isinstance(function, ast.Attribute):
                    function = ast.Attribute(self.rewrite(function.value), own, ast.Load())
                starred = ast.Starred(exact[0], ast.Load())
                return ast.Call(function, [starred], [ast.keyword(None, exact[1])])
            case ast.Attribute(target, method):
                # Monty has no bound methods of built-in types, so the call is spelt out here.
                invoke = ast.parse(f"lambda _, /, *a, **k: _.{method}(*a, **k)", mode="eval").body
                changes = method in CHANGING_METHODS
                return scout("method", invoke, method, changes, self.rewrite(target), args, kwargs)
        return scout("call", self.rewrite(node.func), args, kwargs)

    def _comprehension(
        self, kind: str, element: ast.expr, generators: Sequence[ast.comprehension]
    ) -> ast.expr:
        clauses = []
        for index, generator in enumerate(generators):
            later = generators[index + 1 :]
            # What is skipped is described as a comprehension, whose variables are its own.
            left_out = self._skip(ast.ListComp(element, [generator, *later]))
            iterable: ast.expr = ast.IfExp(
                scout("is_known", self.rewrite(generator.iter)),
                scout("elements", scout("tested")),
                scout("gap", scout("tested"), left_out),
            )
            conditions = []
            for after, test in enumerate(generator.ifs, 1):
                left_out = self._skip(*generator.ifs[after:], ast.ListComp(element, list(later)))
                undecided = self._if_unknown(scout("gap", left_out), ast.Constant(False))
                conditions.append(
                    ast.BoolOp(ast.Or(), [scout("is_true", self.rewrite(test)), undecided])
                )
            if not isinstance(generator.target, ast.Name):
                clauses.append(clause(item := self.temporary(), iterable))
                iterable = _listed([self.unpacked(name(item), generator.target)])
            clauses.append(ast.comprehension(generator.target, iterable, [*conditions], 0))
        found = ast.ListComp(self.rewrite(element), clauses)
        return scout("collect", scout("count_gaps"), kind, found)
