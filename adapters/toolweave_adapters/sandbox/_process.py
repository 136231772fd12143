"""The application's side of a tool's process, and what `Sandbox` and `Workers` have in common."""

import asyncio
import base64
import json
import os
import pickle
import signal
import socket
import subprocess
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from typing import Any
from weakref import WeakSet

import anyio
from pydantic import BaseModel

from toolweave import Media, ToolError
from toolweave.lowlevel import ForeignError
from toolweave_adapters.sandbox import _child
from toolweave_adapters.sandbox._code import Code, locate

MAX_REPLY = 64 * 2**20
IMPORT_TIMEOUT = 60.0


class _Failure(BaseModel):
    """A `ToolError` as the child sent it. `foreign` says that it stands for another exception."""

    message: str
    code: str = "tool_error"
    retryable: bool = False
    retry_after: float | None = None
    suggestion: str | None = None
    outcome_unknown: bool = False
    foreign: bool = False


class Process(ABC):
    """A running `_child.py`. Once a request has gone unanswered, it can only be stopped."""

    def __init__(self, command: list[str], setup: dict[str, Any], **options: Any) -> None:
        self._socket, theirs = socket.socketpair()
        with theirs:
            try:
                self.popen = subprocess.Popen(
                    [*command, _child.__file__, str(theirs.fileno())],
                    stdin=subprocess.DEVNULL,
                    pass_fds=[theirs.fileno(), *options.pop("pass_fds", ())],
                    # Away from the terminal, which a process could otherwise type into.
                    start_new_session=True,
                    **options,
                )
            except BaseException:
                self._socket.close()
                raise
        self._socket.setblocking(False)
        self._unsent = pickle.dumps(setup)
        self._known: set[str] = set()
        self.inherited = False
        _PROCESSES.add(self)

    @abstractmethod
    def kill(self) -> bool:
        """Kill what is left of the process tree, without waiting. True once all of it is dead."""

    @abstractmethod
    def exit_error(self) -> ToolError:
        """Why the process ended without a reply."""

    async def ask(self, code: Code, request: dict[str, Any]) -> dict[str, Any]:
        """Send a request, with the modules of `code` if they are new, and return the reply."""
        modules = {} if code.module in self._known else code.modules
        self._known.add(code.module)
        request = request | {"module": code.module, "path": code.path}
        request["modules"] = {name: tuple(module) for name, module in modules.items()}
        message, self._unsent = self._unsent + pickle.dumps(request), b""
        try:
            await self._send(message)
            size = int.from_bytes(await self._receive(_child.HEADER))
            if size > MAX_REPLY:
                raise ToolError(
                    f"It ran, but its result is larger than {MAX_REPLY // 2**20} MiB.",
                    code="too_large",
                    suggestion="Do not call it again in the same way.",
                )
            return _decode(await self._receive(size))
        except (EOFError, ConnectionError):
            # The socket closes a moment before the exit status is known.
            with anyio.move_on_after(1):
                while self.popen.poll() is None:
                    await anyio.sleep(0.002)
            raise self.exit_error() from None

    async def stop(self) -> None:
        """Return only when the process tree is dead, however often the caller is cancelled."""
        try:
            with anyio.CancelScope(shield=True):
                while not (self.inherited or self.kill()):
                    await anyio.sleep(0.001)
        except BaseException:
            # asyncio's own cancel() passes through a shield.
            self.stop_now()
            raise
        self.close()

    def stop_now(self) -> None:
        """As `stop`, blocking the thread."""
        while not (self.inherited or self.kill()):
            time.sleep(0.001)
        self.close()

    def close(self) -> None:
        """Close this process's end of the connection."""
        self._socket.close()

    def disown(self) -> None:
        """In a forked child: leave the process to the parent, which is still using it."""
        self.inherited = True
        self._socket.close()

    async def _send(self, message: bytes) -> None:
        rest = memoryview(message)
        while rest:
            await anyio.wait_writable(self._socket)
            with suppress(BlockingIOError):
                rest = rest[self._socket.send(rest) :]

    async def _receive(self, size: int) -> bytearray:
        data = bytearray()
        while len(data) < size:
            await anyio.wait_readable(self._socket)
            with suppress(BlockingIOError):
                if not (part := self._socket.recv(min(size - len(data), 2**20))):
                    raise EOFError
                data += part
        return data


_PROCESSES: WeakSet[Process] = WeakSet()


def _close_inherited() -> None:
    """A forked child must hold no connection, or a worker would outlive its own parent."""
    for process in list(_PROCESSES):
        process.disown()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_close_inherited)


class Runner(ABC):
    """What `tool(sandbox=...)` takes."""

    def __init__(self) -> None:
        self._imported: dict[str, tuple[Code, dict[str, list[int]]]] = {}

    @abstractmethod
    def _collect(self, module: str) -> Code:
        """The code that a process needs in order to import `module`."""

    @abstractmethod
    def _start(self, code: Code) -> Process:
        """A new process for `code`."""

    @asynccontextmanager
    async def _fresh(self, code: Code) -> AsyncIterator[Process]:
        process = self._start(code)
        try:
            yield process
        finally:
            await process.stop()

    def _lend(self, code: Code) -> AbstractAsyncContextManager[Process]:
        """The process for one call."""
        return self._fresh(code)

    def wrap(self, fn: Callable[..., Any]) -> Callable[..., Awaitable[Any]]:
        """Check that `fn` can run in such a process, and return what runs it there.

        Raises:
            ValueError: A fresh process cannot find `fn`.
            RuntimeError: The process cannot be started as asked, or cannot import the module.
        """
        if _child.MARK in sys.modules:
            # The child imports the tool's module, and so registers the tool once more.
            return _refuse_nesting
        title = f"{getattr(fn, '__name__', fn)} cannot run in {type(self).__name__}()"
        try:
            module, name = locate(fn)
            code = self._check(module, name, _child.fingerprint(fn))
        except ValueError as error:
            remedy = "Define it at the top level of a module that can be imported"
            raise ValueError(f"{title}: {error}. {remedy}.") from None
        except (ToolError, OSError) as error:
            raise RuntimeError(f"{title}: {error}") from None

        async def run(**arguments: Any) -> Any:
            request = {
                "name": name,
                "arguments": pickle.dumps(arguments),
                "cwd": os.getcwd(),
                "backend": _backend(),
            }
            async with self._lend(code) as process:
                reply = await process.ask(code, request)
            return _value(reply)

        return run

    def _check(self, module: str, name: str, fingerprint: list[int]) -> Code:
        """Import the module in a real process, once for all its tools, and look for the name."""
        if module not in self._imported or self._imported[module][1].get(name) != fingerprint:
            code = self._collect(module)
            # In a thread, because registration may happen inside a running event loop.
            with ThreadPoolExecutor(1) as thread:
                self._imported[module] = code, thread.submit(anyio.run, self._import, code).result()
        code, functions = self._imported[module]
        if name not in functions:
            raise ValueError(f"importing {module} does not define it")
        if functions[name] != fingerprint:
            raise ValueError(f"in a fresh process, {module}.{name} is another function")
        return code

    async def _import(self, code: Code) -> Any:
        async with self._fresh(code) as process:
            with anyio.move_on_after(IMPORT_TIMEOUT):
                reply = await process.ask(code, {})
                try:
                    return _value(reply)
                except ToolError as error:
                    raise ToolError(f"importing its module there raised {error}") from None
        raise ToolError(f"importing its module there took over {IMPORT_TIMEOUT:g} s")


async def _refuse_nesting(**_: Any) -> Any:
    raise ToolError("A tool's process cannot start a process for another tool.")


def _backend() -> str:
    try:
        return "asyncio" if asyncio.current_task() else "trio"
    except RuntimeError:
        return "trio"


def _decode(data: bytearray) -> dict[str, Any]:
    """Parse a reply. The tool shares a process with its sender, so it may hold anything."""
    try:
        reply = json.loads(data, object_hook=_media)
        if "error" in reply:
            return {"error": _Failure.model_validate(reply["error"])}
        return {"value": reply["value"]}
    except (ValueError, TypeError, KeyError, RecursionError):
        message = "The tool's process sent something other than a JSON result."
        raise ToolError(message, outcome_unknown=True) from None


def _media(found: dict[str, Any]) -> Any:
    match found.get(_child.MEDIA):
        case [str(data), str(media_type), str() | None as name]:
            return Media(base64.b64decode(data), media_type, name)
    return found


def _value(reply: dict[str, Any]) -> Any:
    if "error" in reply:
        facts = dict(reply["error"])
        raise (ForeignError if facts.pop("foreign") else ToolError)(**facts)
    return reply["value"]


def describe_exit(status: int | None) -> str:
    """An exit status in words."""
    if status is None:
        return "The tool's process closed its connection without a result."
    if status < 0:
        return f"The tool's process was ended by signal {-status} ({signal.strsignal(-status)})."
    return f"The tool's process exited with status {status} and no result."


def parent_and_session(pid: int | str) -> tuple[int, int] | None:
    """A Linux process's parent and session, or None if it is dead."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as stat:
            # The command's name comes first, in brackets, and may itself hold any character.
            fields = stat.read().rpartition(b")")[2].split()
    except OSError:
        return None
    # A process whose first thread has ended shows as a zombie while its other threads run.
    if not fields or (fields[0] in b"ZX" and int(fields[17]) <= 1):
        return None
    return int(fields[1]), int(fields[3])
