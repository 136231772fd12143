"""Reading what a provider sent, whether it is still JSON or has become an SDK's objects."""

from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any

Block = dict[str, Any]
"""A JSON object in a provider's format: a message, a part of one, a tool definition."""

MALFORMED = (AttributeError, LookupError, TypeError)
"""What reading raises when its input has another shape than the format's."""


def plain(value: Any) -> Block:
    """An SDK object as the JSON that it came from. A dict is not copied: never change it."""
    if isinstance(value, dict):
        return value
    if hasattr(value, "model_dump"):
        exclude = value.__api_exclude__ if _excludes(value.__class__) else None
        dumped: Block = value.model_dump(
            mode="json", by_alias=True, exclude_unset=True, exclude=exclude, warnings=False
        )
        return dumped
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"expected an object, found {type(value).__name__}")


@lru_cache(maxsize=256)  # pydantic is slow to say that an attribute is missing
def _excludes(kind: type) -> bool:
    """Whether the class lists fields that an SDK's parse helper adds, and that the API refuses."""
    return hasattr(kind, "__api_exclude__")


def field(value: Any, name: str) -> Any:
    """One field of a dict or an SDK object, or None, without converting the rest."""
    return value.get(name) if isinstance(value, dict) else getattr(value, name, None)


def count(value: Any, *names: str) -> int:
    """The sum of those of the named fields that are whole numbers."""
    return sum(number for name in names if type(number := field(value, name)) is int)


def without_nulls(block: Block) -> Block:
    """A plain `model_dump()` fills absent fields with None, which APIs refuse."""
    return {key: value for key, value in block.items() if value is not None}


def objects_in(value: Any) -> Iterator[Block]:
    """Every JSON object in `value`, at any depth and in no particular order."""
    stack = [value]
    while stack:
        value = stack.pop()
        if isinstance(value, list | tuple):
            stack += value
        elif isinstance(value, Mapping) or hasattr(value, "model_dump"):
            yield (block := plain(value))
            stack += block.values()
