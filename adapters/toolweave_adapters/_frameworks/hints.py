"""What a tool's own definition says about it, which the application need not declare again."""

import inspect
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from toolweave import Tool, ToolOptions
from toolweave.lowlevel import hint_of, marks_of


def options_of(function: Any) -> ToolOptions:
    """The options of a toolweave `@tool` that was handed to the framework as its function."""
    inner = inspect.unwrap(function, stop=lambda one: isinstance(one, Tool))
    return inner.options if isinstance(inner, Tool) else {}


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
