"""Build the syntax that rewritten scripts are made of."""

import ast
from collections.abc import Iterable

HELPERS = "_tw_helpers"
REGEX = "_tw_regex"
DATES = "_tw_dates"
"""The names by which a script reaches the modules in `_inside`."""


def name(text: str) -> ast.Name:
    return ast.Name(text, ast.Load())


def stored(text: str) -> ast.Name:
    return ast.Name(text, ast.Store())


def call(function: ast.expr, *arguments: ast.expr) -> ast.Call:
    return ast.Call(function, list(arguments), [])


def clause(target: str, iterable: ast.expr, *conditions: ast.expr) -> ast.comprehension:
    return ast.comprehension(stored(target), iterable, list(conditions), 0)


def function_of(parameters: Iterable[str], body: ast.expr) -> ast.Lambda:
    return ast.Lambda(ast.arguments([], [*map(ast.arg, parameters)], None, [], [], None, []), body)


def helper(function: str, module: str = HELPERS) -> ast.expr:
    return ast.Attribute(name(module), function, ast.Load())
