"""Finding a function, and the code it needs, for a process that cannot see the project's folder.

Mounting the folder would show the tool `.env`, `.git` and whatever else lies beside its module. So
the modules that it imports, at its top or inside a function, are compiled here and sent along.
"""

import ast
import inspect
import marshal
import os
import site
import sys
import sysconfig
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from importlib.util import resolve_name
from pathlib import Path
from typing import Any

import toolweave
import toolweave_adapters
from toolweave_adapters.sandbox._child import MAIN, Module

_GUARDS = ("__name__ == '__main__'", "'__main__' == __name__")


@dataclass(frozen=True, slots=True)
class Code:
    """A module to import in the child, with the project's modules that the import needs."""

    module: str
    modules: dict[str, Module]
    path: list[str]


def locate(fn: Callable[..., Any]) -> tuple[str, str]:
    """The names of the function's module and of the function in it."""
    name = getattr(fn, "__qualname__", None)
    if inspect.ismethod(fn) or name is None:
        raise ValueError("it carries an object's state, which another process does not have")
    if "<" in name:
        raise ValueError("it is a lambda or is defined inside a function")
    if fn.__module__ not in sys.modules:
        raise ValueError(f"its module, {fn.__module__}, was not imported")
    return fn.__module__, name


def libraries() -> list[Path]:
    """The folders of installed code, which the child imports for itself."""
    folders = [sysconfig.get_path("stdlib"), *site.getsitepackages()]
    folders += [each for each in sys.path if each.endswith(("site-packages", "dist-packages"))]
    # Installed in editable mode, these two are in none of the others.
    folders += [*toolweave.__path__, *toolweave_adapters.__path__]
    return [Path(os.path.abspath(folder)) for folder in folders]


def collect(module: str, *, imports: bool) -> Code:
    """Compile a module, its packages and, if asked, every module of the project that it imports."""
    installed = [folder.resolve() for folder in libraries()]
    specs: dict[str, ModuleSpec | None] = {}
    if module == "__main__":
        script = _script()
        module = script.name
        specs[module] = script
    modules: dict[str, Module] = {}
    queue, seen = [module], set()
    while queue:
        name = queue.pop()
        if not name or name in seen:
            continue
        seen.add(name)
        queue.append(name.rpartition(".")[0])
        if (spec := _find(name, specs)) is None:
            continue
        found = spec.submodule_search_locations
        folders = None if found is None else list(found)
        file = spec.origin if spec.has_location else None
        places = [Path(each).resolve() for each in ([file] if file else folders or [])]
        if not name.endswith(MAIN) and (
            spec.origin in ("built-in", "frozen")
            or any(place.is_relative_to(root) for place in places for root in installed)
        ):
            continue
        if file and (file.endswith(".py") or name.endswith(MAIN)):
            try:
                tree = ast.parse(Path(file).read_bytes(), file)
                code = compile(tree, file, "exec", dont_inherit=True)
            except (OSError, SyntaxError):
                # Perhaps never imported. If it is, the child's import fails and says so.
                continue
            modules[name] = Module(file, folders, marshal.dumps(code))
            if imports:
                queue += _imported(tree, spec.parent or "")
        elif file or folders is not None:
            modules[name] = Module(file, folders, None)
    return Code(module, modules, [os.path.abspath(each) for each in sys.path])


def _script() -> ModuleSpec:
    main = sys.modules["__main__"]
    file = getattr(main, "__file__", None)
    if not file or not os.path.isfile(file):
        raise ValueError("it was defined in a notebook or at a prompt, not in a file")
    if not any(map(_is_guard, ast.parse(Path(file).read_bytes()).body)):
        raise ValueError(
            f'{file} has no `if __name__ == "__main__":` block, so importing it there would run '
            "the whole script again"
        )
    name = f"{main.__package__}.{MAIN}" if main.__package__ else MAIN
    spec = ModuleSpec(name, None, origin=os.path.abspath(file))
    spec.has_location = True
    return spec


def _find(name: str, specs: dict[str, ModuleSpec | None]) -> ModuleSpec | None:
    """Like `importlib.util.find_spec`, but without importing the packages above the module."""
    if name not in specs:
        spec: ModuleSpec | None = getattr(sys.modules.get(name), "__spec__", None)
        parent = name.rpartition(".")[0]
        above = _find(parent, specs) if parent else None
        folders = above.submodule_search_locations if above else None
        if spec is None and (folders or not parent):
            spec = _search(name, folders)
        specs[name] = spec
    return specs[name]


def _search(name: str, folders: list[str] | None) -> ModuleSpec | None:
    try:
        return next(filter(None, (each.find_spec(name, folders) for each in sys.meta_path)), None)
    except KeyError:
        # The import system describes a namespace package only once its parent has been imported.
        spec = ModuleSpec(name, None)
        leaf = name.rpartition(".")[2]
        spec.submodule_search_locations = [os.path.join(each, leaf) for each in folders or ()]
        return spec


def _imported(node: ast.AST, package: str) -> Iterator[str]:
    """Every name that an import statement under this node might load as a module."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        if node.level <= (package.count(".") + 1 if package else 0):
            base = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{base}.{alias.name}" for alias in node.names)
    elif not _is_guard(node):
        for child in ast.iter_child_nodes(node):
            if not isinstance(child, ast.expr):
                yield from _imported(child, package)


def _is_guard(node: ast.AST) -> bool:
    return isinstance(node, ast.If) and ast.unparse(node.test) in _GUARDS
