"""Asks the person at the terminal about calls that need approval."""

import getpass
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO

from toolweave import Decision, Request

from ..terminal import printable, to_json


def place(request: Request) -> str:
    return f"{request.position}" + ("" if request.item is None else f"[{request.item}]")


def user() -> str | None:
    with suppress(KeyError, OSError):  # a user id without a name, as in a container
        return getpass.getuser()
    return None


class Terminal:
    """Has the terminal open for itself, because standard input may be the turn."""

    def __init__(self, keys: BinaryIO, screen: BinaryIO) -> None:
        self._keys, self._screen = keys, screen

    def ask(self, request: Request) -> Decision | None:
        """None if input ended without an answer."""
        # In full, but for secrets: what is approved is what was shown.
        arguments = to_json(request.masked).replace("\n", "\n  ")
        head = f"Call {place(request)}, {request.name}, needs approval. {request.reason}"
        self._say(f"\n{printable(head)}\n  {arguments}\n")
        while True:
            self._say("Run it? [y/N] ")
            line = self._keys.readline()
            if not line:
                self._say("\n")
                return None
            answer = line.strip().lower()
            if answer in (b"y", b"yes", b"n", b"no", b""):
                return Decision(answer.startswith(b"y"), by=user())

    def _say(self, text: str) -> None:
        self._screen.write(text.encode(sys.stderr.encoding or "utf-8", "backslashreplace"))


@contextmanager
def open_terminal() -> Iterator[Terminal | None]:
    """None if no standard stream is a terminal: a question then would hang a script."""
    ttys = [stream for stream in (sys.stdin, sys.stderr, sys.stdout) if stream and stream.isatty()]
    if not ttys:
        yield None
        return
    if os.name == "nt":
        keys, screen = "CONIN$", "CONOUT$"
    else:
        keys = screen = "/dev/tty" if _can_open("/dev/tty") else os.ttyname(ttys[0].fileno())
    # Unbuffered, so that a thread still reading after Ctrl-C holds no lock that closing needs.
    with open(keys, "rb", buffering=0) as reader, open(screen, "wb", buffering=0) as writer:
        yield Terminal(reader, writer)


def _can_open(path: str) -> bool:
    with suppress(OSError), open(path, "rb", buffering=0):
        return True
    return False
