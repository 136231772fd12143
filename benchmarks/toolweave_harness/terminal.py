"""Printing. Text from a user, a model or a tool goes through `text`, `printable` or `print_json`.

The consoles read no markup, so a style is given with `text(..., style)`. Results go to standard
output, and questions, progress and notes to standard error.
"""

import io
import json
import os
import re
import sys
from base64 import b64encode
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from functools import cache
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rich.console import Console
    from rich.text import Text

_BEYOND_ASCII = re.compile(r"[^\x00-\x7e]+")


@cache
def console(*, stderr: bool = False) -> "Console":
    from rich.console import Console

    # A character that the locale lacks is spelt out, as Python does on standard error.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


@contextmanager
def printing_aside() -> Iterator[None]:
    """Send to standard error what the user's code prints, and what the programs it starts print."""
    sys.stdout.flush()
    results = os.dup(1)
    try:
        os.dup2(2, 1)
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(results, 1)
        os.close(results)


def printable(value: object, *, lines: bool = False) -> str:
    """The core's `printable`, which is imported only now so that `--help` starts quickly."""
    from toolweave import lowlevel

    return lowlevel.printable(value, lines=lines)


def text(value: object, style: str = "", *, lines: bool = False) -> "Text":
    """Outside text for a console, a table or a progress bar."""
    from rich.text import Text

    return Text(printable(value, lines=lines), style)


def note(message: object, style: str = "") -> None:
    """A line on standard error. It is never wrapped, so a link or a command can be copied."""
    console(stderr=True).print(text(message, style, lines=True), soft_wrap=True)


def to_json(value: Any, *, indent: int | None = 2) -> str:
    """JSON that is safe on a terminal and still reads back the same. Bytes become base64."""

    def escape(match: re.Match[str]) -> str:
        return "".join(c if c.isprintable() else json.dumps(c)[1:-1] for c in match[0])

    raw = json.dumps(value, indent=indent, ensure_ascii=False, default=_base64)
    return _BEYOND_ASCII.sub(escape, raw)


def _base64(value: object) -> str:
    if not isinstance(value, bytes):
        raise TypeError(f"{type(value).__name__} is not JSON")
    return b64encode(value).decode()


def print_json(value: Any, *, indent: int | None = 2) -> None:
    print_text(to_json(value, indent=indent) + "\n")


def print_text(safe: str) -> None:
    """To standard output, in UTF-8 whatever the locale."""
    sys.stdout.flush()
    sys.stdout.buffer.write(safe.encode())
    sys.stdout.buffer.flush()
