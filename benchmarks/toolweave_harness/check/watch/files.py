"""Files and programs, from Python's audit events.

An event comes before its operation, which may fail or be undone. So each path is looked at then and
again when the call ends, and a temporary file that came and went is not a write.

A program raises no events of ours. Its working directory and the absolute paths among its arguments
are compared before and after, which shows what it wrote there, though not what it read.
"""

import os
import shlex
import stat
import sys
from collections.abc import Iterator
from contextlib import suppress
from itertools import dropwhile, islice
from typing import Any

from ..touches import FileTouch, shown_path

MAX_COMPARED = 20_000
"""How many files under one path are compared around a program."""

_Stamp = tuple[int, ...] | None
_FOLDER = (0,)
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
# By event, where its changed paths are among its arguments, each with the place of its `dir_fd`.
_CHANGES: dict[str, list[tuple[int, int | None]]] = {
    "os.chmod": [(0, 2)],
    "os.chown": [(0, 3)],
    "os.link": [(1, 3)],
    "os.mkdir": [(0, 2)],
    "os.remove": [(0, 1)],
    "os.rename": [(0, 2), (1, 3)],
    "os.rmdir": [(0, 1)],
    "os.symlink": [(1, 2)],
    "os.truncate": [(0, None)],
    "os.utime": [(0, 3)],
    "shutil.rmtree": [(0, None)],
}
# By event, the places of the program's arguments and of its working directory.
_PROGRAMS: dict[str, tuple[int, int | None]] = {
    "subprocess.Popen": (1, 2),
    "os.system": (0, None),
    "os.posix_spawn": (1, None),
    "os.spawn": (2, None),
}
FILE_EVENTS = frozenset({"open", "os.listdir", "os.scandir", *_CHANGES, *_PROGRAMS})

# Programs refresh these even when they only read: `git status` rewrites the index.
_CACHES = frozenset({"__pycache__", ".pytest_cache", ".mypy_cache", ".ruff_cache"})
_GIT_INDEX = os.path.join(os.sep, ".git", "index")
_NOT_DATA = tuple(
    os.path.join(os.path.realpath(folder), "")
    for folder in (
        *("/dev", "/proc", "/sys", os.path.dirname(os.__file__)),
        *(one for one in sys.path if os.path.basename(one) in ("site-packages", "dist-packages")),
    )
)


class FileLog:
    """The file events of one call.

    Attributes:
        programs: The names of the programs that it ran.
        too_large: The folders that had too many files to compare around a program.
    """

    def __init__(self) -> None:
        self.programs: list[str] = []
        self.too_large: list[str] = []
        self._read: dict[str, None] = {}
        self._before: dict[str, _Stamp] = {}
        self._rewritten: set[str] = set()
        self._moved: set[str] = set()
        self._trees: dict[str, dict[str, _Stamp] | None] = {}

    def note(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Take in one of `FILE_EVENTS`."""
        if event in _PROGRAMS:
            words, folder = _PROGRAMS[event]
            self._note_program(arguments[words], folder and arguments[folder])
        elif event in _CHANGES:
            for at, folder in _CHANGES[event]:
                if folder is None or arguments[folder] in (-1, None):
                    path = self.expect_change(arguments[at], follow=event == "os.truncate")
                    if path and event in ("os.rename", "shutil.rmtree"):
                        self._moved.add(path)
        elif event == "open" and arguments[2] & _WRITING:
            # Two writes within one tick of the file system's clock may leave the same stamp.
            if (path := self.expect_change(arguments[0])) and arguments[2] & os.O_TRUNC:
                self._rewritten.add(path)
        elif event == "open" and arguments[1] is None and not os.path.lexists(arguments[0]):
            return  # `os.open` leaves its `dir_fd` out of the event, so the name is not from here
        elif path := _real(arguments[0] or "."):
            self._read[path] = None

    def expect_change(self, given: Any, *, follow: bool = True) -> str | None:
        """Remember how a path is now. Returns its real path, unless it holds no data."""
        path = _real(given, follow)
        if path is not None and path not in self._before:
            self._before[path] = _stamp(path)
        return path

    def _note_program(self, command: Any, folder: Any) -> None:
        listed = command if isinstance(command, list | tuple) else [command]
        words = [os.fsdecode(word) for word in listed]
        if len(words) == 1 or (words[0].endswith("sh") and words[1] == "-c"):  # a shell's line
            with suppress(ValueError):
                words = shlex.split(words[-1]) or words
        # A line may begin with variables, whose values may be secret.
        words = list(dropwhile(lambda word: "=" in word, words)) or ["a shell"]
        self.programs.append(os.path.basename(words[0]))
        for given in (folder or ".", *filter(os.path.isabs, words[1:])):
            if (path := _real(given)) and path not in self._trees:
                self._trees[path] = _stamps_under(path)

    def touches(self) -> list[FileTouch]:
        """What the call read and changed. Ask when it has ended."""
        stamps = {}
        for root, before in self._trees.items():
            if before is None or (after := _stamps_under(root)) is None:
                self.too_large.append(shown_path(root))
                continue
            for path in sorted(before.keys() | after.keys()):
                if before.get(path) != after.get(path):
                    stamps[path] = before.get(path), after.get(path)
        stamps |= {path: (before, _stamp(path)) for path, before in self._before.items()}
        touches = [FileTouch(path, False) for path in self._read if path not in stamps]
        for path, (old, new) in stamps.items():
            if old != new or (new not in (None, _FOLDER) and path in self._rewritten):
                touches.append(FileTouch(path, True, None in (old, new), path in self._moved))
            elif new and new != _FOLDER:
                touches.append(FileTouch(path, False))
        return touches


def _real(given: Any, follow: bool = True) -> str | None:
    if isinstance(given, int):  # a descriptor, whose path had its own event
        return None
    folder, name = os.path.split(os.path.abspath(os.fsdecode(given)))
    path = os.path.realpath(given if follow else folder)
    path = os.fsdecode(path) if follow else os.path.join(path, name)
    return None if path.startswith(_NOT_DATA) else path


def _stamp(path: str) -> _Stamp:
    """Differs once the file has changed. None if there is none."""
    try:
        found = os.lstat(path)
    except OSError:
        return None
    if stat.S_ISDIR(found.st_mode):
        return _FOLDER
    return found.st_ino, found.st_size, found.st_mtime_ns, found.st_mode, found.st_uid


def _stamps_under(root: str) -> dict[str, _Stamp] | None:
    paths = list(islice(_paths_under(root), MAX_COMPARED + 1))
    return None if len(paths) > MAX_COMPARED else {path: _stamp(path) for path in paths}


def _paths_under(root: str) -> Iterator[str]:
    yield root
    for folder, folders, files in os.walk(root):
        folders[:] = [
            name
            for name in folders
            if name not in _CACHES and not os.path.join(folder, name, "").startswith(_NOT_DATA)
        ]
        paths = (os.path.join(folder, name) for name in (*folders, *files))
        yield from (path for path in paths if not path.endswith(_GIT_INDEX))
