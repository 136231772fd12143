"""Find, before a script makes any call, what would make it fail halfway through its writes.

Monty refuses the syntax that it lacks when it compiles a script. It misses a name, a module or a
module's function only on reaching it, so those are looked for here.
"""

import ast
from collections.abc import Collection, Iterator, Mapping
from difflib import get_close_matches

from pydantic_monty import MontyRuntimeError

from ._effects import Analysis
from ._functions import BUILTINS, Function
from ._limits import Stopped
from ._nodes import DATES, HELPERS, REGEX
from ._program import Program
from ._syntax import walk
from ._workers import Worker

_LACKS = (NameError, ImportError, AttributeError, TypeError)
_SUBSET = "This is a subset of Python. Do without it."
# Monty takes these and never calls them, so that an empty object would be true, for example.
_IGNORED_METHODS = frozenset(
    f"__{name}__" for name in ("bool", "len", "format", "getattribute", "setattr", "get", "set")
)
_WORKING: set[str] = set()
"""The probes that Monty has passed. There are only as many as it has features."""


def check_names(
    program: Program, functions: Mapping[str, Function], defined: Collection[str]
) -> None:
    """Raise `Stopped` for a name that nothing defines, or a call that its tool cannot take."""
    undefined = program.used - program.bound - BUILTINS - functions.keys()
    undefined -= {HELPERS, DATES, *defined}
    if undefined and "*" not in program.bound:
        nodes = (node for node in program.all(ast.Name) if node.id in undefined)
        first = min(nodes, key=lambda node: (node.lineno, node.col_offset))
        close = get_close_matches(first.id, [*functions, *program.bound, *defined], 1)
        raise Stopped(
            "invalid_script",
            f"NameError: name '{first.id}' is not defined, and is not a tool.",
            f"Did you mean '{close[0]}'?" if close else None,
            first.lineno,
        )
    for node in program.all(ast.Call):
        if not isinstance(node.func, ast.Name):
            continue
        name = node.func.id
        if name in functions and name not in program.bound and name not in defined:
            args = [one for one in node.args if not isinstance(one, ast.Starred)]
            try:
                functions[name].bind(args, {one.arg: one for one in node.keywords if one.arg})
            except TypeError as error:
                raise Stopped("invalid_script", f"TypeError: {error}", line=node.lineno) from None


def check_classes(program: Program) -> None:
    """Refuse a special method that would be ignored."""
    for node in program.all(ast.FunctionDef):
        if node.name in _IGNORED_METHODS:
            message = f"A class cannot have {node.name} here."
            raise Stopped("invalid_script", message, _SUBSET, node.lineno)


def check_generators(program: Program, analysis: Analysis) -> None:
    """Refuse a generator whose calls would change, or pass a write, if made at once.

    `desugar` has already replaced those of which it could see how far they are run.
    """
    statements = program.tree.body
    contents = [walk(statement) for statement in statements]
    last_use = {
        node.id: index
        for index, nodes in enumerate(contents)
        for node in nodes
        if isinstance(node, ast.Name)
    }
    for index, nodes in enumerate(contents):
        generators = (node for node in nodes if isinstance(node, ast.GeneratorExp))
        calling = next((one for one in generators if analysis.of(one).calls_tools), None)
        if calling is None:
            continue
        holders = analysis.of(statements[index]).assigned
        end = max([index, *(last_use.get(name, index) for name in holders)])
        meanwhile = analysis.of(*statements[index + 1 : end + 1])
        changed = meanwhile.assigned | meanwhile.updated | meanwhile.changed
        own = analysis.of(*(one.target for one in calling.generators)).assigned
        if analysis.of(calling, *statements[index : end + 1]).all_writes:
            harm = "out of order with the script's writes"
        elif stale := sorted(changed & analysis.of(calling).read - own - holders):
            harm = f"before the script changes '{stale[0]}'"
        else:
            continue
        raise Stopped(
            "invalid_script",
            "A generator expression that calls tools is not lazy here, so this one would make all "
            f"its calls at once, {harm}.",
            "Use a for loop or a list comprehension.",
            calling.lineno,
        )


def open_probes(program: Program, defined: Collection[str]) -> dict[str, int]:
    """Snippets that fail if Monty lacks something that the script uses, with the line of each."""
    return {code: line for code, line in _probes(program, defined) if code not in _WORKING}


async def run_probes(probes: Mapping[str, int], worker: Worker) -> None:
    for code, line in sorted(probes.items(), key=lambda probe: probe[1]):
        try:
            await worker.run(code)
        except MontyRuntimeError as error:
            if isinstance(error.exception(), _LACKS):
                message = error.display("type-msg").replace(HELPERS, "asyncio")
                message = message.replace(REGEX, "re")
                raise Stopped("invalid_script", message, _SUBSET, line) from None
        _WORKING.add(code)


def _probes(program: Program, defined: Collection[str]) -> Iterator[tuple[str, int]]:
    # An import under `try` is the script's own probe.
    tries = (node for node in program.all(ast.Try) if node.handlers)
    guarded = {statement for node in tries for statement in node.body}
    modules = {"asyncio": HELPERS}
    for node in program.all(ast.Import, ast.ImportFrom):
        if isinstance(node, ast.Import) and node not in guarded:
            for alias in node.names:
                modules[alias.asname or alias.name] = alias.name
                yield f"import {alias.name}", node.lineno
        elif isinstance(node, ast.ImportFrom) and node not in guarded:
            for alias in node.names:
                yield f"from {'.' * node.level}{node.module or ''} import {alias.name}", node.lineno
    assigned = {name.id for name in program.all(ast.Name) if type(name.ctx) is ast.Store}
    assigned.update(parameter.arg for parameter in program.all(ast.arg))
    builtin = BUILTINS - program.bound - {*defined}
    for use in program.all(ast.Name, ast.Attribute, ast.ClassDef):
        match use:
            case ast.Name(name) if name in builtin:
                yield name, use.lineno
            case ast.Attribute(ast.Name(name), part) if name in modules and name not in assigned:
                yield f"import {modules[name]}\n{modules[name]}.{part}\nNone", use.lineno
            case ast.ClassDef(bases=[ast.Name(name), *_]) if name in builtin:
                yield f"class Probe({name}): pass", use.lineno
