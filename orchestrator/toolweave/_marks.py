"""Annotations that say how a parameter treats references and secrets."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import Enum
from types import UnionType
from typing import Annotated, Any, TypeAlias, Union, get_args, get_origin


class Mark(Enum):
    VERBATIM = "verbatim"
    SENSITIVE = "sensitive"

    def __get_pydantic_json_schema__(self, schema: Any, handler: Any) -> Any:
        # As `SecretStr` does. It is how a secret is found inside a model or a raw schema.
        return handler(schema) | ({"writeOnly": True} if self is Mark.SENSITIVE else {})


Verbatim: TypeAlias = Annotated[str, Mark.VERBATIM]
"""Text that is never scanned for references. For other types: `Annotated[T, Verbatim]`."""

Sensitive: TypeAlias = Annotated[str, Mark.SENSITIVE]
"""Text kept out of logs, spans, audit records and errors. Also `Annotated[T, Sensitive]`."""

# pydantic does not look inside an alias that is used as metadata.
_alias: Any = Sensitive
_alias.__get_pydantic_json_schema__ = Mark.SENSITIVE.__get_pydantic_json_schema__


@dataclass(frozen=True, slots=True)
class Quote:
    """`Annotated[str, Quote(shlex.quote)]` quotes every value that a reference puts in."""

    quote: Callable[[str], str]


def marks_of(hint: Any) -> Iterator[Mark | Quote]:
    """The marks on a type, on the members of its union, or on the items of its list."""
    if isinstance(hint, Mark | Quote):
        yield hint
    elif get_origin(hint) in (Annotated, Union, UnionType, list, tuple, set, dict):
        for part in get_args(hint):
            yield from marks_of(part)


def secret_keys(schema: Any, key: str | None = None) -> Iterator[str]:
    """The names of the properties, at any depth, that hold a `writeOnly` value."""
    if isinstance(schema, list):
        for part in schema:
            yield from secret_keys(part, key)
    elif isinstance(schema, dict):
        if key is not None and (schema.get("writeOnly") or schema.get("format") == "password"):
            yield key
        for keyword, part in schema.items():
            if keyword == "properties" and isinstance(part, dict):
                for name, inner in part.items():
                    yield from secret_keys(inner, name)
            else:
                yield from secret_keys(part, key)
