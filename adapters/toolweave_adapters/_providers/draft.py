"""A model's turn as it was written, before anything is run or repaired."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from toolweave import Error
from toolweave.lowlevel import LongNumber, loads

Block = dict[str, Any]

ENDED_EARLY = "the stream ended early"
INCOMPLETE = Error(
    "invalid_arguments",
    "The turn was cut off before this call's arguments were complete, so it did not run.",
    suggestion="Make the call again, with shorter arguments if they were long.",
)


@dataclass(slots=True, eq=False)
class Written:
    """One call in a turn. The ledger repairs `id`, `name` and `arguments` in place.

    Attributes:
        block: The provider's own form of it, for whatever else must be sent back.
        scope: The group of tools that the name belongs to, where the provider gives one.
        refusal: Why it must not run.
        void: The provider withdrew it, so it has no place in the history.
        position: Its place in the batch, or 0 while it has none.
        size: How many calls it stands for, if it is a `run_batch`.
    """

    block: Block
    id: Any
    name: Any
    arguments: Any
    scope: str | None = None
    refusal: Error | None = None
    void: bool = False
    position: int = 0
    size: int | None = None


@dataclass(slots=True)
class Draft:
    """Attributes:
    parts: The turn's content in order: calls, and blocks that go back untouched.
    cut_off: Why the turn did not end normally.
    head: The fields of the message around the parts, in formats that have any.
    """

    parts: list[Written | Block]
    cut_off: str | None = None
    head: Block | None = None

    def doubt_last_call(self) -> None:
        """Refuse the call that a turn was cut off in, unless its text shows that it is whole.

        Arguments that the provider has parsed for us look complete wherever they were cut.
        """
        if self.cut_off and self.parts and isinstance(last := self.parts[-1], Written):
            text = last.arguments if isinstance(last.arguments, str) else ""
            if not as_object(text) and text.strip() != "{}":
                last.refusal = last.refusal or INCOMPLETE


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
    """Whether it lists fields that an SDK's parse helper adds, and that the API refuses."""
    return hasattr(kind, "__api_exclude__")


def field(value: Any, name: str) -> Any:
    """One field of a dict or an SDK object, without converting the rest."""
    return value.get(name) if isinstance(value, dict) else getattr(value, name, None)


def without_nulls(block: Block) -> Block:
    """A plain `model_dump()` fills absent fields with None, which APIs refuse."""
    return {key: value for key, value in block.items() if value is not None}


def as_object(arguments: Any) -> Block:
    """Arguments as a provider takes them back: what is not a JSON object becomes an empty one."""
    try:
        value = arguments
        if not isinstance(value, str):
            value = json.dumps(dict(value) if isinstance(value, Mapping) else value)
        value = loads(value)
        if isinstance(value, str):
            value = loads(value)
        json.dumps(value, allow_nan=False)  # 1e999 parses, to infinity
    except (ValueError, TypeError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def exact_text(value: Any) -> str:
    """Parsed arguments as JSON again, with every digit that the model wrote."""
    if isinstance(value, dict):
        pairs = (f"{json.dumps(key)}:{exact_text(inner)}" for key, inner in value.items())
        return f"{{{','.join(pairs)}}}"
    if isinstance(value, list):
        return f"[{','.join(map(exact_text, value))}]"
    return value.text if isinstance(value, LongNumber) else json.dumps(value, ensure_ascii=False)


def as_text(arguments: Any) -> str:
    """The same as JSON text. Sound text is kept to the byte, which keeps prompt caches warm."""
    value = as_object(arguments)
    if value and isinstance(arguments, str) and arguments.lstrip().startswith("{"):
        return arguments
    return json.dumps(value, ensure_ascii=False)
