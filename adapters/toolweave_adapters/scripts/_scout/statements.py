"""Rewrite a script's statements so that they run as far as what is known decides.

A statement whose course depends on an unknown value is *abandoned*: the scout forgets whatever it
might have changed, and goes on from the first place that the script reaches either way. That is the
next statement, unless the abandoned one may jump:

| It holds | The scout also abandons | And goes on |
|---|---|---|
| `continue` | the rest of this iteration | with the next iteration |
| `break` | the whole loop | after the loop |
| `return` | the rest of the function | in the caller, with an unknown value |
| `raise`, `assert` | everything | nowhere |
"""

import ast
from collections.abc import Sequence
from dataclasses import dataclass, replace

from .._effects import Analysis, Effects
from .._nodes import name
from .expressions import SCOUT, Expressions, scout

Block = list[ast.stmt]
ASK = "_tw_ask"
"""The host function through which the scout reports a call, or that it has stopped."""

# A handler of these is there for failed calls, and the scout may assume that calls succeed.
_FAILED_CALLS = ("Exception", "BaseException", "ToolError")


@dataclass(frozen=True, slots=True)
class _Place:
    """What lies around a statement.

    Attributes:
        following: What may run after it in this iteration, or outside a loop in this function.
        loop: The innermost loop, with that loop's own place.
    """

    following: tuple[Sequence[ast.stmt], ...] = ()
    loop: "tuple[ast.For | ast.While, _Place] | None" = None
    in_function: bool = False

    def before(self, statements: Sequence[ast.stmt]) -> "_Place":
        return replace(self, following=(statements, *self.following))


def rewrite(statements: Sequence[ast.stmt], analysis: Analysis) -> str:
    """The scout's text for a script. Its value is whether it passed over no call of a tool."""
    writes = tuple(sorted(analysis.writes))
    body = _Statements(analysis).block(statements, _Place())
    first, last = scout("begin", name(ASK), writes), scout("saw_every_call")
    module = ast.Module([ast.Expr(first), *body, ast.Expr(last)], [])
    return f"import {SCOUT}\n{ast.unparse(module)}"


def _assign(variable: str, value: ast.expr) -> ast.stmt:
    return _assign_to(ast.Name(variable, ast.Store()), value)


def _assign_to(target: ast.expr, value: ast.expr) -> ast.stmt:
    return ast.Assign([target], value, lineno=0)  # `unparse` asks for the line


def _if(test: ast.expr, body: Block, otherwise: Block | None = None) -> ast.stmt:
    return ast.If(test, body or [ast.Pass()], otherwise or [])


def _catches_failed_calls(handler: ast.ExceptHandler) -> bool:
    return handler.type is None or ast.unparse(handler.type) in _FAILED_CALLS


class _Statements:
    def __init__(self, analysis: Analysis) -> None:
        self._analysis = analysis
        self._expressions = Expressions(analysis)
        self._value = self._expressions.rewrite

    def block(self, statements: Sequence[ast.stmt], place: _Place) -> Block:
        return [
            new
            for index, statement in enumerate(statements, 1)
            for new in self._statement(statement, place.before(statements[index:]))
        ]

    def _statement(self, node: ast.stmt, place: _Place) -> Block:
        match node:
            case ast.Expr(value):
                return [ast.Expr(self._value(value))]
            case ast.Assign([ast.Name(variable)], value):
                return [_assign(variable, self._value(value))]
            case ast.Assign(targets, value):
                held = self._expressions.temporary()
                stores = (one for target in targets for one in self._store(target, name(held)))
                return [_assign(held, self._value(value)), *stores]
            case ast.AnnAssign(target, _, value):
                return self._store(target, self._value(value)) if value else [ast.Pass()]
            case ast.AugAssign():
                return self._update(node)
            case ast.Return(value):
                return [ast.Return(value and self._value(value))]
            case ast.Raise(error, _):
                return [ast.Raise(error and scout("require", self._value(error)), None)]
            case ast.Assert(test, _):
                return [ast.Assert(scout("require", self._value(test)), None)]
            case ast.If(test, body, otherwise):
                undecided = self._abandon([*body, *otherwise], place)
                no = _if(scout("was_unknown"), undecided, self.block(otherwise, place))
                return [_if(scout("is_true", self._value(test)), self.block(body, place), [no])]
            case ast.For():
                return self._for(node, place)
            case ast.While(test, body, otherwise):
                inner = self.block(body, _Place((), (node, place), place.in_function))
                undecided = self._abandon([node], place)
                end = _if(scout("was_unknown"), undecided, self.block(otherwise, place))
                inner.insert(0, ast.Expr(scout("count_step")))
                return [ast.While(scout("is_true", self._value(test)), inner, [end])]
            case ast.Try():
                return self._try(node, place)
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                return [self._function(node)]
            case ast.Pass() | ast.Break() | ast.Continue() | ast.Global() | ast.Nonlocal():
                return [node]
            case ast.Import() | ast.ImportFrom():
                return [node]
            case ast.ClassDef():
                return [node]
        if any(isinstance(inner, ast.Await) for inner in ast.walk(node)):
            return [ast.Expr(scout("stop"))]
        # `match` and `with` run as they are while every value is exact.
        return [_if(scout("is_ahead"), self._abandon([node], place), [node])]

    def _function(self, node: ast.FunctionDef | ast.AsyncFunctionDef) -> ast.stmt:
        register = "register_async" if isinstance(node, ast.AsyncFunctionDef) else "register"
        function = ast.parse(f"@{SCOUT}.{register}\ndef {node.name}(): pass").body[0]
        assert isinstance(function, ast.FunctionDef)
        function.decorator_list[:0] = node.decorator_list
        function.args = self._expressions.parameters(node.args)
        function.body = self.block(node.body, _Place(in_function=True))
        return function

    def _store(self, target: ast.expr, value: ast.expr) -> Block:
        match target:
            case ast.Subscript(container, key):
                return [ast.Expr(scout("set_item", value, *map(self._value, (container, key))))]
            case ast.Attribute(owner, attribute):
                return [ast.Expr(scout("set_attribute", value, self._value(owner), attribute))]
            case ast.Tuple(parts) | ast.List(parts):
                held = [self._expressions.temporary() for _ in parts]
                names: list[ast.expr] = [
                    ast.Starred(name(one), ast.Store()) if type(part) is ast.Starred else name(one)
                    for one, part in zip(held, parts, strict=True)
                ]
                unpacked = self._expressions.unpacked(value, target)
                block: Block = [_assign_to(ast.Tuple(names, ast.Store()), unpacked)]
                for one, part in zip(held, parts, strict=True):
                    inner = part.value if isinstance(part, ast.Starred) else part
                    block += self._store(inner, name(one))
                return block
        return [_assign_to(target, value)]

    def _update(self, node: ast.AugAssign) -> Block:
        """`a[k] += v`, which evaluates `a` and `k` once."""
        block: Block = []

        def held(value: ast.expr) -> ast.expr:
            block.append(_assign(variable := self._expressions.temporary(), self._value(value)))
            return name(variable)

        target = node.target
        if isinstance(target, ast.Subscript):
            target = ast.Subscript(held(target.value), held(target.slice), ast.Load())
        elif isinstance(target, ast.Attribute):
            target = ast.Attribute(held(target.value), target.attr, ast.Load())
        operator = type(node.op).__name__
        updated = scout("update", operator, self._value(target), self._value(node.value))
        return block + self._store(target, updated)

    def _for(self, node: ast.For, place: _Place) -> Block:
        items, item = self._expressions.temporary(), self._expressions.temporary()
        # Asked in each iteration, since the body may spoil the list that it goes over.
        unknown = ast.UnaryOp(ast.Not(), scout("known", name(items)))
        body = [
            ast.Expr(scout("count_step")),
            _if(unknown, self._abandon_loop(node, place, Effects())),
            *self._store(node.target, name(item)),
            *self.block(node.body, _Place((), (node, place), place.in_function)),
        ]
        end = _if(unknown, self._abandon([node], place), self.block(node.orelse, place))
        loop = ast.For(name(item), scout("elements", name(items)), body, [end], lineno=0)
        return [_assign(items, self._value(node.iter)), loop]

    def _try(self, node: ast.Try, place: _Place) -> Block:
        before = self._expressions.temporary()
        exact = ast.Compare(scout("count_unknowns"), [ast.Eq()], [name(before)])
        inside = place.before([*node.orelse, *node.finalbody])
        closing = place.before(node.finalbody)
        handlers = [
            ast.ExceptHandler(one.type, one.name, self.block(one.body, closing))
            for one in node.handlers
        ]
        otherwise = self.block(node.orelse, closing)
        if all(map(_catches_failed_calls, node.handlers)):
            body = self.block(node.body, inside)
            # Whether a handler ran stays undecided for the code that asks afterwards.
            effects = self._analysis.of(*(line for one in node.handlers for line in one.body))
            effects.opaque = False
            undecided = self._forget(effects)
        else:
            # `except KeyError` is an `if` on each value that the body computes.
            body = [
                _if(exact, self._statement(one, inside.before(node.body[index:])))
                for index, one in enumerate(node.body, 1)
            ]
            otherwise = [_if(exact, otherwise)]
            undecided = self._abandon([*node.body, *node.handlers, *node.orelse], closing)
        if handlers:
            body = [ast.Try(body, handlers, otherwise, []), _if(exact, [], undecided)]
        if node.finalbody:
            body = [ast.Try(body, [], [], self.block(node.finalbody, place))]
        return [_assign(before, scout("count_unknowns")), *body]

    def _abandon(self, nodes: Sequence[ast.AST], place: _Place) -> Block:
        return self._leave(self._analysis.of(*nodes), place)

    def _leave(self, effects: Effects, place: _Place) -> Block:
        """Forget these effects, with those of everything that their jumps may pass over."""
        if not effects.jumps:
            return self._forget(effects)
        effects.add(self._analysis.of(*(one for block in place.following for one in block)))
        if place.loop is None:
            if not place.in_function:
                return [ast.Expr(scout("stop"))]
            held = self._expressions.temporary()
            return [*self._forget(effects, held), ast.Return(name(held))]
        if effects.jumps == {"continue"}:
            return [*self._forget(effects), ast.Continue()]
        return self._abandon_loop(*place.loop, effects)

    def _abandon_loop(self, loop: ast.For | ast.While, place: _Place, effects: Effects) -> Block:
        """From inside `loop`, which is at `place`."""
        effects.jumps -= {"break", "continue"}
        effects.add(self._analysis.of(loop))
        if not effects.jumps:
            return [*self._forget(effects), ast.Break()]
        if "return" in effects.jumps:
            return self._leave(effects, place)
        return [ast.Expr(scout("stop"))]  # its `else` leaves the loop around it

    def _forget(self, effects: Effects, held: str | None = None) -> Block:
        held = held or self._expressions.temporary()
        block = [_assign(held, self._expressions.skip(effects))]
        for variable in sorted(effects.updated - effects.assigned):
            block.append(
                _assign(
                    variable, scout("change", name(variable), ast.List([name(held)], ast.Load()))
                )
            )
        for variable in sorted(effects.assigned):
            # It may also keep the value that it has, if it has one.
            old = ast.parse(f"[lambda: {variable}]", mode="eval").body
            block.append(
                _assign(variable, scout("rebind", name(held), old, variable in effects.updated))
            )
        return block
