"""Annotations that say how a parameter treats references and secrets."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from typing import Annotated, Any, Literal, TypeAlias, get_args, get_origin, get_type_hints

from pydantic import AliasPath


class Mark(Enum):
    """What `Verbatim` and `Sensitive` add to a type."""

    VERBATIM = "verbatim"
    SENSITIVE = "sensitive"


Verbatim: TypeAlias = Annotated[str, Mark.VERBATIM]
"""Text that is never scanned for references. For other types: `Annotated[T, Verbatim]`."""

Sensitive: TypeAlias = Annotated[str, Mark.SENSITIVE]
"""Text kept out of logs, spans, audit records and errors. Also `Annotated[T, Sensitive]`."""


@dataclass(frozen=True, slots=True)
class Quote:
    """Quotes each value that a reference puts into a text: `Annotated[str, Quote(shlex.quote)]`.

    Args:
        quote: Takes the value as text, and gives it in a form that stays one value there.
    """

    quote: Callable[[str], str]


Marks = dict[str | None, list[Mark | Quote]]
"""A type's marks under None, and those of the fields inside it, at any depth, under their names."""


def parts_of(hint: Any) -> Iterator[Any]:
    """The hint, and all that it is made of through aliases, unions, containers and `Annotated`."""
    seen, stack = set(), [hint]
    while stack:
        yield (hint := stack.pop())
        origin = get_origin(hint)
        if origin is not Literal:
            stack += get_args(hint)
        alias = origin or hint
        if type(alias).__name__ in ("TypeAliasType", "NewType") and id(alias) not in seen:
            seen.add(id(alias))
            stack.append(getattr(alias, "__supertype__", None) or alias.__value__)


def parts_by_field(hint: Any) -> Iterator[tuple[str | None, Any]]:
    """The hint's parts under None, and those of the fields inside it under the fields' names."""
    seen: set[type] = set()
    stack: list[tuple[str | None, Any]] = [(None, hint)]
    while stack:
        name, hint = stack.pop()
        for part in parts_of(hint):
            yield name, part
            kind = get_origin(part) or part
            if isinstance(kind, type) and kind not in seen and not _is_secret(kind):
                seen.add(kind)
                stack += _fields(kind)


def marks_of(hint: Any) -> Marks:
    """The marks in a type hint. pydantic's secret types count as `Sensitive`."""
    marks: Marks = {}
    for name, part in parts_by_field(hint):
        if isinstance(part, Mark | Quote):
            marks.setdefault(name, []).append(part)
        elif _is_secret(get_origin(part) or part):
            marks.setdefault(name, []).append(Mark.SENSITIVE)
    return marks


def _is_secret(kind: Any) -> bool:
    return isinstance(kind, type) and hasattr(kind, "get_secret_value")


def _fields(kind: Any) -> Iterator[tuple[str, Any]]:
    if hasattr(kind, "model_fields"):
        for name, field in kind.model_fields.items():
            aliases = [field.alias, field.validation_alias, field.serialization_alias]
            aliases += getattr(field.validation_alias, "choices", ())
            aliases += [alias.path[-1] for alias in aliases if isinstance(alias, AliasPath)]
            for key in {name, *(alias for alias in aliases if isinstance(alias, str))}:
                yield from ((key, part) for part in (field.annotation, *field.metadata))
    elif getattr(kind, "__annotations__", None):
        hints = kind.__annotations__
        with suppress(NameError, TypeError):
            hints = get_type_hints(kind, include_extras=True)
        yield from hints.items()


def secret_keys(schema: Any) -> Iterator[str]:
    """The names of a JSON Schema's properties, at any depth, that hold a `writeOnly` value."""
    definitions = {**schema.get("definitions", {}), **schema.get("$defs", {})}
    seen = set()
    stack: list[tuple[str | None, Any]] = [(None, schema)]
    while stack:
        key, part = stack.pop()
        if isinstance(part, list):
            stack += ((key, inner) for inner in part)
        elif isinstance(part, dict) and (key, id(part)) not in seen:
            seen.add((key, id(part)))
            if key is not None and (part.get("writeOnly") or part.get("format") == "password"):
                yield key
            for keyword, inner in part.items():
                if keyword == "properties" and isinstance(inner, dict):
                    stack += inner.items()
                elif keyword == "$ref" and isinstance(inner, str):
                    stack.append((key, definitions.get(inner.rpartition("/")[2])))
                else:
                    stack.append((key, inner))
