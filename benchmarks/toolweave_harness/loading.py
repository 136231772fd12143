"""Finds the user's tools from `module:name` or `path.py:name`."""

import importlib
import os
import sys
import traceback
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Annotated, Any

import typer

from .files import InputError
from .terminal import printing_aside

if TYPE_CHECKING:
    from toolweave import Orchestrator

ToolsOption = Annotated[
    str | None,
    typer.Option(
        "--tools",
        metavar="MODULE:NAME",
        help="An orchestrator, a list of tools, one tool or a framework's agent, as module:name or"
        " path.py:name. Without :name, the module's agent, orchestrator or @tool functions.",
    ),
]


def load_orchestrator(spec: str) -> "Orchestrator":
    """The orchestrator that `spec` names, or a new one of the tools it names."""
    from toolweave import Orchestrator

    found = load_object(spec)
    if isinstance(found, ModuleType):
        found = _offered_by(found, spec)
    if isinstance(found, Orchestrator):
        return found
    if (of_agent := _of_agent(found, spec)) is not None:
        return of_agent
    if callable(found) and not isinstance(found, type):
        found = [found]
    if not isinstance(found, Iterable) or isinstance(found, str | bytes | Mapping | type):
        raise InputError(
            f"{spec} is of type {type(found).__name__}; expected an orchestrator,"
            " a list of tools, one tool, an agent or a module"
        )
    try:
        return Orchestrator(found)
    except (TypeError, ValueError) as error:
        raise InputError(f"{spec}: {error}") from None


def _of_agent(found: Any, spec: str) -> "Orchestrator | None":
    from toolweave_adapters.frameworks import orchestrator_of

    try:
        return orchestrator_of(found)
    except (TypeError, ValueError) as error:
        raise InputError(f"{spec}: {error}") from None


def load_object(spec: str) -> Any:
    """What `spec` names. The name may be dotted; without one, the module."""
    where, colon, name = spec.rpartition(":")
    if not colon or name.endswith(".py"):  # a Windows path has a colon of its own
        where, name = spec, ""
    found: Any = _import(where)
    for part in name.split(".") if name else ():
        if not hasattr(found, part):
            near = get_close_matches(part, [one for one in dir(found) if one[0] != "_"], 1)
            advice = f"; did you mean '{near[0]}'?" if near else ""
            raise InputError(f"{spec}: there is no '{part}' in {where}{advice}")
        found = getattr(found, part)
    return found


def _import(where: str) -> ModuleType:
    # The folders stay on the path, because tools import things while they run.
    _look_in(Path.cwd())
    name, path = where, None
    if where.endswith(".py") or os.sep in where:
        path = Path(where).resolve()
        if not path.is_file():
            raise InputError("no such file", file=where)
        name, folder = path.stem, path.parent
        while (folder / "__init__.py").is_file():  # or its relative imports would fail
            name, folder = f"{folder.name}.{name}", folder.parent
        name = name.removesuffix(".__init__")
        _look_in(folder)
    if not name or name.startswith("."):
        raise InputError(f"'{where}' names no module; write module:name or path.py:name")
    try:
        with printing_aside():  # standard output is for results
            module = importlib.import_module(name)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            raise InputError(f"no module '{name}' in this folder or this environment") from None
        raise _failed_import(where, error) from None
    if path is not None and Path(module.__file__ or "").resolve() != path:
        raise InputError(f"another module is already named '{name}'; rename this one", file=where)
    return module


def _look_in(folder: Path) -> None:
    if sys.path[:1] != [str(folder)]:
        sys.path.insert(0, str(folder))


def _failed_import(where: str, error: BaseException) -> InputError:
    """Names the line of the user's module that raised, which says more than the deepest one."""
    cause = f"importing {where} raised {type(error).__name__}"
    if isinstance(error, SyntaxError):
        return InputError(f"{cause}: {error.msg}", file=error.filename, line=error.lineno)
    frames = [one for one in traceback.extract_tb(error.__traceback__) if one.name == "<module>"]
    file, line = (frames[0].filename, frames[0].lineno) if frames else (None, None)
    return InputError(f"{cause}: {error}", file=file, line=line)


def _offered_by(module: ModuleType, spec: str) -> Any:
    """An orchestrator comes first: its bare tools would run without its policy and limits."""
    from toolweave import Orchestrator, Tool

    public = getattr(module, "__all__", None)
    names = vars(module)
    orchestrators = {one: name for name, one in names.items() if isinstance(one, Orchestrator)}
    # An orchestrator without tools is there to be shared by agents, whose tools are what is meant.
    if not any(one.tools for one in orchestrators):
        orchestrators = _agents_in(names, spec) or orchestrators
    if len(orchestrators) > 1:
        choices = " or ".join(f"{spec.rstrip(':')}:{name}" for name in orchestrators.values())
        raise InputError(f"{spec} has several orchestrators or agents; write {choices}")
    if orchestrators:
        return next(iter(orchestrators))
    tools = [
        one
        for name, one in names.items()
        if isinstance(one, Tool) and (name[0] != "_" if public is None else name in public)
    ]
    if not tools:
        raise InputError(f"{spec} has no orchestrator and no @tool function; write {spec}:NAME")
    return tools


def _agents_in(names: Mapping[str, Any], spec: str) -> dict["Orchestrator", str]:
    """One for each set of tools: a graph and its tool node are the same choice."""
    by_tools = {
        frozenset(found.tools): (found, name)
        for name, one in names.items()
        if (found := _of_agent(one, spec)) is not None and found.tools
    }
    return dict(by_tools.values())
