"""Reading the JSON and JSON Lines that users hand to a command. The path `-` is standard input."""

import functools
import io
import json
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from pydantic import TypeAdapter

T = TypeVar("T")


class InputError(Exception):
    """A mistake in what the user gave. Its text reads `FILE, line N: cause`."""

    def __init__(
        self, cause: str, *, file: str | Path | None = None, line: int | None = None
    ) -> None:
        if file is not None:
            name = "standard input" if str(file) == "-" else file
            cause = f"{name}: {cause}" if line is None else f"{name}, line {line}: {cause}"
        super().__init__(cause)


@dataclass(frozen=True, slots=True)
class Record:
    """A JSON value that remembers where it was read."""

    value: Any
    file: str | Path
    line: int | None = None

    def error(self, cause: str) -> InputError:
        return InputError(cause, file=self.file, line=self.line)

    def parse(self, shape: type[T]) -> T:
        """Validate the value as a pydantic model, a dataclass or any other type pydantic knows."""
        from pydantic import ValidationError

        kind: type = shape
        try:
            parsed: T = _adapter(kind).validate_python(self.value)
        except ValidationError as error:
            faults = error.errors(include_url=False)[:3]
            raise self.error("; ".join(_describe(**fault) for fault in faults)) from None
        return parsed


def read_text(file: str | Path) -> str:
    """A file's UTF-8 text, without a byte order mark and with `\\n` for every line end."""
    try:
        data = sys.stdin.buffer.read() if str(file) == "-" else Path(file).read_bytes()
        return io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig").read()
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror}", file=file) from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError("not UTF-8 text; save it as UTF-8", file=file, line=line) from None


def read_json(file: str | Path) -> Any:
    """The one JSON value that a file holds."""
    text = read_text(file)
    if not text.strip():
        raise InputError("is empty; expected JSON", file=file)
    return decode(text, file, None)


def read_json_lines(file: str | Path) -> Iterator[Record]:
    """The JSON value on each line of a file. Blank lines are passed over."""
    return json_lines(read_text(file), file)


def json_lines(whole: str, file: str | Path) -> Iterator[Record]:
    # Not splitlines(): JSON strings may hold U+2028 and the other characters it splits on.
    for line, text in enumerate(whole.split("\n"), 1):
        if text.strip() in ("[", "{"):
            cause = "expected JSON Lines, one whole value on each line (`jq -c` writes that)"
            raise InputError(cause, file=file, line=line)
        if text.strip():
            yield Record(decode(text, file, line), file, line)


def decode(text: str, file: str | Path, line: int | None) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_unique)
    except json.JSONDecodeError as error:
        cause = f"not valid JSON: {error.msg} (column {error.colno})"
        raise InputError(cause, file=file, line=line or error.lineno) from None
    except RecursionError:
        raise InputError("JSON nested too deeply", file=file, line=line) from None
    except ValueError as error:
        raise InputError(str(error), file=file, line=line) from None


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Build an object, refusing a repeated key: keeping either value would be a guess."""
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"the key {key!r} appears twice in one object")
        found[key] = value
    return found


@functools.cache
def _adapter(shape: type) -> "TypeAdapter[Any]":
    from pydantic import TypeAdapter

    return TypeAdapter(shape)


def _describe(*, type: str, loc: tuple[int | str, ...], msg: str, **_: Any) -> str:
    path = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in loc).lstrip(".")
    if type == "missing":
        return f"`{path}` is missing"
    if type in ("model_type", "dataclass_type", "dict_type"):
        msg = "Input should be a JSON object"
    msg = msg.removeprefix("Value error, ")
    return f"`{path}`: {msg}" if path else msg
