"""What a tool's own definition says about it, which the application need not declare again."""

import inspect
from collections.abc import Collection
from contextlib import suppress
from typing import Any, TypeVar

from toolweave import Tool, ToolOptions
from toolweave.lowlevel import Mark, hint_of, injected_parameters, marks_of, tool_inside

F = TypeVar("F")

_OPTIONS = "toolweave_options"


def with_options(function: F, options: ToolOptions) -> F:
    """Declare options on a function of ours that a framework is to make a tool of."""
    setattr(function, _OPTIONS, options)
    return function


def options_of(function: Any) -> ToolOptions:
    """The options of a function that was handed to the framework, such as a toolweave `@tool`."""
    own: ToolOptions = getattr(function, _OPTIONS, ToolOptions())
    inner = tool_inside(function)
    return own if inner is None else inner.options


def check_runnable(name: str, function: Any, offered: Collection[str]) -> None:
    """Refuse a function that is safe only if toolweave calls it, since the framework will.

    Args:
        name: The tool's.
        function: As it was handed to the framework, or None if that is out of sight.
        offered: The parameters that the framework lets the model fill.

    Raises:
        ValueError: It must run in a sandbox or in one thread, has a parameter that toolweave fills,
            or has a `schema=` of other parameters.
    """
    harms = [
        f"has {option}=, which a framework would ignore"
        for option in ("sandbox", "thread")
        if options_of(function).get(option)
    ]
    plain = inner.fn if (inner := tool_inside(function)) else function
    if inner and "schema" in inner.options and set(inner.parameters) != set(offered):
        harms.append("has schema=, and the framework has made a schema of other parameters")
    if inspect.isroutine(plain):
        harms += [
            f"takes Depends or a Context as '{parameter}', which the model could then fill"
            for parameter in injected_parameters(plain)
            if parameter in offered
        ]
    if harms:
        raise ValueError(
            f"the tool '{name}' {harms[0]}. Give the framework a function that calls the tool "
            "through an Orchestrator"
        )


def returns_secrets(function: Any) -> bool:
    """Whether the function's value may hold a secret, by its type."""
    plain = inner.fn if (inner := tool_inside(function)) else function
    with suppress(TypeError):  # its hint may be for a type checker only
        marks = marks_of(hint_of(plain, "return")) if inspect.isroutine(plain) else {}
        return any(Mark.SENSITIVE in found for found in marks.values())
    return False


def marked_hints(source: Any, names: Collection[str]) -> dict[str, Any]:
    """The types of those of the named parameters that have marks, such as `Verbatim`.

    Args:
        source: The function or pydantic model that the tool's schema was made from.
    """
    hints: dict[str, Any] = {}
    source = source.fn if isinstance(source, Tool) else source
    if inspect.isroutine(source):
        for name in inspect.signature(source).parameters:
            with suppress(TypeError):  # the framework's context may be imported for typing only
                hints[name] = hint_of(source, name)
        # pydantic-ai offers the fields of a lone model as the parameters.
        models = [hint for hint in hints.values() if hasattr(hint, "model_fields")]
        source = models[-1] if models and hints.keys().isdisjoint(names) else None
    for name, field in getattr(source, "model_fields", {}).items():
        hints[name] = hints[field.alias or name] = field.rebuild_annotation()
    return {name: hint for name, hint in hints.items() if name in names and marks_of(hint)}
