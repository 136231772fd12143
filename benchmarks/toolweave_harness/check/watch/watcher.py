"""Gathers audit events, spans and SQLite's trace into what each call touched.

Calls run one at a time, so all that the process does during a call is put down to that call. That
covers the threads and tasks which a tool starts, whether or not they carry its context.
"""

import gc
import os
import sqlite3
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from typing import Any
from urllib.parse import unquote, urlsplit

from opentelemetry.sdk.trace import TracerProvider

from ..touches import FileTouch, HttpTouch, Touch, shown_path
from . import spans, sqlite
from .files import FILE_EVENTS, MAX_COMPARED, FileLog

_EVENTS = FILE_EVENTS | {"socket.connect", "sqlite3.connect"}
_ONE_AT_A_TIME = threading.Lock()
_inside = threading.local()


@dataclass(slots=True)
class Seen:
    """What one call was seen to do.

    Attributes:
        touches: What it read and changed.
        programs: The names of the programs that it ran.
        servers: Where it connected to, if no span says what it did there.
        unseen: What it did out of sight, each as the end of a sentence about its tool.
    """

    touches: list[Touch] = field(default_factory=list)
    programs: list[str] = field(default_factory=list)
    servers: list[str] = field(default_factory=list)
    unseen: list[str] = field(default_factory=list)


@dataclass(slots=True)
class _Events:
    """The raw events of the call that is running."""

    files: FileLog = field(default_factory=FileLog)
    spans: list[Mapping[str, Any]] = field(default_factory=list)
    addresses: list[Any] = field(default_factory=list)
    databases: list[str] = field(default_factory=list)
    """The SQLite files that it opened."""
    connected: list[str] = field(default_factory=list)
    """Those of them that are traced, with "" for a database in memory."""
    statements: dict[tuple[str, str], None] = field(default_factory=dict)


_current: _Events | None = None


class Watcher:
    """Watches the process for the length of a `with` block.

    Attributes:
        unseen: What cannot be watched, whichever tool does it.
    """

    def __init__(self) -> None:
        self.unseen: list[str] = []

    def __enter__(self) -> "Watcher":
        if not _ONE_AT_A_TIME.acquire(blocking=False):
            raise RuntimeError("another check is running in this process; run one at a time")
        with ExitStack() as stack:
            stack.callback(_ONE_AT_A_TIME.release)
            _install_hook()
            engine = getattr(sys.modules.get("sqlalchemy"), "Engine", ())
            connections, providers, engines = _instances(sqlite3.Connection, TracerProvider, engine)
            stack.enter_context(
                sqlite.tracing(connections, _on_connect, _on_statement, self.unseen)
            )
            stack.enter_context(spans.receiving(_on_span, providers, engines, self.unseen))
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    @contextmanager
    def attempt(self, seen: Seen, values: Mapping[str, str]) -> Iterator[None]:
        """Add to `seen` what happens in the block, in a call whose arguments are `values`."""
        global _current
        events = _current = _Events()
        try:
            yield
        finally:
            _current = None
            _interpret(events, seen, values)


def _instances(*kinds: Any) -> list[list[Any]]:
    """The live objects of each type. No library lists its connections or engines.

    An instance refers to its class. `gc.get_objects` would also hold the tuples that other threads
    are still filling, which makes those threads raise SystemError.
    """
    classes = [kind for kind in kinds if isinstance(kind, type)]
    for one in classes:  # and so on through the subclasses, as they are added
        classes += type.__subclasses__(one)
    found = gc.get_referrers(*classes)
    # Not `isinstance`, which would wake lazy proxies.
    return [[one for one in found if issubclass(type(one), kind)] for kind in kinds]


@cache
def _install_hook() -> None:
    """Python cannot remove an audit hook, so there is one, which is idle between calls."""
    sys.addaudithook(_on_event)


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    events = _current
    if events is None or event not in _EVENTS or getattr(_inside, "hook", False):
        return
    _inside.hook = True  # looking at files raises events too
    # An exception here would abort the tool's operation, which is to meet a bad path itself.
    with suppress(Exception):
        if event == "socket.connect":
            events.addresses.append(arguments[1])
        elif event == "sqlite3.connect":
            name = os.fsdecode(arguments[0])
            name = unquote(urlsplit(name).path) if name.startswith("file:") else name
            if name not in ("", ":memory:"):
                events.databases.append(os.path.realpath(name))
                for suffix in ("", "-wal"):
                    events.files.expect_change(os.path.realpath(name) + suffix)
        elif not _from_import():
            events.files.note(event, arguments)
    _inside.hook = False


def _from_import() -> bool:
    """Whether the import system raised the event. It lists folders and writes bytecode.

    An event does not say who raised it, so this reads the one frame that did.
    """
    module: str = sys._getframe(2).f_globals.get("__name__", "")
    return module.startswith(("importlib", "_frozen_importlib", "zipimport"))


def _on_span(attributes: Mapping[str, Any]) -> None:
    if (events := _current) is not None:
        events.spans.append(attributes)


def _on_connect(file: str) -> None:
    if (events := _current) is not None:
        events.connected.append(file)


def _on_statement(file: str, text: str) -> None:
    if (events := _current) is not None:
        events.statements[file, text] = None


def _interpret(events: _Events, seen: Seen, values: Mapping[str, str]) -> None:
    # A database that the call made for itself, in memory or in a temporary file, is not data.
    statements = {
        (text, "sqlite", os.path.basename(file)): None
        for file, text in events.statements
        if file not in events.connected or os.path.exists(file)
    }
    explained = False
    for span in events.spans:
        # Each fact has a name in the stable conventions, and an older one.
        method = span.get("http.request.method") or span.get("http.method")
        system = span.get("db.system.name") or span.get("db.system")
        text = span.get("db.query.text") or span.get("db.statement")
        if method and (url := span.get("url.full") or span.get("http.url")):
            parts = urlsplit(url)
            host, path = parts.netloc.rpartition("@")[2], unquote(parts.path).rstrip("/")
            seen.touches.append(HttpTouch(method, host, path, parts.query))
        elif system and text and not (system == "sqlite" and events.statements):
            database = span.get("db.namespace") or span.get("db.name") or ""
            statements[text, system, os.path.basename(database)] = None
        explained = explained or bool(method or (text and system != "sqlite"))
    if statements:
        _read_sql(list(statements), seen, values)

    # Where a file's statements are known, they say which rows changed.
    by_rows = any(system == "sqlite" for _, system, _ in statements)
    known = {file for file in events.databases if by_rows or file in events.connected}
    for touch in events.files.touches():
        if (file := touch.path.removesuffix("-wal")) not in events.databases:
            seen.touches.append(touch)
        elif file not in known:
            seen.touches.append(FileTouch(file, touch.writes))
            seen.unseen.append(f"opened {shown_path(file)} with no trace of its statements.")
    seen.programs += events.files.programs
    seen.unseen += [
        f"ran a program in or on {folder}, which has over {MAX_COMPARED:,} files to compare."
        for folder in events.files.too_large
    ]
    if not explained:
        seen.servers += [
            f"{one[0]}:{one[1]}" if isinstance(one, tuple) else os.fsdecode(one)
            for one in events.addresses
        ]


def _read_sql(
    statements: list[tuple[str, str, str]], seen: Seen, values: Mapping[str, str]
) -> None:
    try:
        from .sql import SqlReader
    except ImportError as error:
        seen.unseen.append(f"ran SQL. {error.msg}")
        return
    reader = SqlReader(values)
    for text, system, database in statements:
        if (touches := reader.touches(text, system, database)) is None:
            verb = "".join(text.split()[:1])[:20].upper()
            seen.unseen.append(f"ran a {verb} statement on {system} that could not be read.")
        seen.touches += touches or ()
