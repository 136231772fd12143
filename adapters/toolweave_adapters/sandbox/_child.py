"""The program that runs in a tool's process: `python _child.py SOCKET_FD`.

The application's messages are pickles, since this process trusts it. The first sets the process up,
and each later one gets one reply. A reply is its length and then JSON, since the application does
not trust this process.

A sandbox starts this for every call, so it imports only what that call needs.
"""

import importlib
import marshal
import os
import pickle
import sys
from collections.abc import AsyncIterator, Awaitable, Iterator
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import spec_from_file_location
from types import CodeType
from typing import Any, NamedTuple

HEADER = 8

MAIN = "__toolweave_main__"
"""The main script is imported under this name, so that its `__main__` block does not run."""

MARK = "__toolweave_child__"
"""In `sys.modules` of a tool's process only."""

MEDIA = "toolweave:media"
"""The key of the JSON object that carries a `Media`."""

QUICK_MODULES = ("datetime", "decimal", "pathlib", "uuid")
"""pydantic-core alone writes the types of these as the application would."""


class Module(NamedTuple):
    """One of the project's modules. A namespace package has no file, and an extension no code."""

    file: str | None
    folders: list[str] | None
    code: bytes | None


class Finder:
    """Imports the modules that were sent, whether or not their files can be seen from here."""

    def __init__(self) -> None:
        self.modules: dict[str, Module] = {}

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if (module := self.modules.get(name)) is None:
            return None
        if module.file is None:
            spec = ModuleSpec(name, None)
            spec.submodule_search_locations = module.folders
            return spec
        loader = Loader(name, module.file, module.code) if module.code else None
        return spec_from_file_location(
            name, module.file, loader=loader, submodule_search_locations=module.folders
        )


class Loader(SourceFileLoader):
    def __init__(self, name: str, file: str, code: bytes) -> None:
        super().__init__(name, file)
        self.code = code

    def get_code(self, fullname: str) -> CodeType:
        code: CodeType = marshal.loads(self.code)
        return code


def fingerprint(fn: object) -> list[int]:
    """Tells a function from another of the same name, and from a wrapper around it."""
    lines = []
    while fn is not None:
        lines.append(getattr(getattr(fn, "__code__", None), "co_firstlineno", 0))
        fn = getattr(fn, "__wrapped__", None)
    return lines


def unwrap(member: Any) -> Any:
    """The function behind a module's or class's attribute."""
    if isinstance(member, staticmethod):
        member = member.__func__
    core = sys.modules.get("toolweave")
    return member.fn if core and isinstance(member, core.Tool) else member


def fingerprints(owner: object, module: str, prefix: str = "") -> Iterator[tuple[str, list[int]]]:
    for name, member in list(vars(owner).items()):
        if isinstance(member, type):
            if (member.__module__, member.__qualname__) == (module, prefix + name):
                yield from fingerprints(member, module, f"{prefix}{name}.")
        # By type: asking a proxy such as flask.request for an attribute can raise.
        elif callable(member) and not hasattr(type(member), "__getattr__"):
            yield prefix + name, fingerprint(unwrap(member))


def load(name: str) -> object:
    module = importlib.import_module(name)
    if name.rpartition(".")[2] == MAIN:
        # Pickled arguments name their classes as the application knows them.
        sys.modules["__main__"] = module
    return module


def call(request: dict[str, Any]) -> Any:
    os.chdir(request["cwd"])
    member = load(request["module"])
    for part in request["name"].split("."):
        member = vars(member)[part]
    value = unwrap(member)(**pickle.loads(request["arguments"]))
    if isinstance(value, Awaitable | AsyncIterator):
        import anyio

        return anyio.run(awaited, value, backend=request["backend"])
    return list(value) if isinstance(value, Iterator) else value


async def awaited(value: Any) -> Any:
    while isinstance(value, Awaitable):
        value = await value
    if isinstance(value, AsyncIterator):
        return [item async for item in value]
    return list(value) if isinstance(value, Iterator) else value


def encode(value: Any) -> bytes:
    """A reply with the value. toolweave takes long to import, so only unusual values do that."""
    import json

    def describe_media(media: Any) -> Any:
        import base64

        return {MEDIA: [base64.b64encode(media.data).decode(), media.media_type, media.name]}

    def as_in_parent(unusual: Any) -> Any:
        from toolweave.lowlevel import value_json

        return json.loads(value_json(unusual, describe_media)[0])

    def convert(unusual: Any) -> Any:
        if type(unusual).__module__.partition(".")[0] not in QUICK_MODULES:
            return as_in_parent(unusual)
        from pydantic_core import to_jsonable_python

        return to_jsonable_python(unusual)

    try:
        return json.dumps({"value": value}, default=convert).encode()
    except TypeError:  # a key that `json` does not take, such as a date
        return json.dumps({"value": as_in_parent(value)}).encode()


def answer(request: dict[str, Any]) -> bytes:
    import json

    if "name" not in request:
        try:
            module = request["module"]
            reply: Any = {"value": dict(fingerprints(load(module), module))}
        except BaseException as error:
            reply = {"error": {"message": f"{type(error).__name__}: {error}"}}
        return json.dumps(reply).encode()
    ran = False
    try:
        value = call(request)
        ran = True
        return encode(value)
    except MemoryError:
        # Described after the handler, whose traceback still holds whatever filled the memory.
        reply = {"message": "MemoryError: the tool ran out of memory."}
    except BaseException as error:
        reply = describe(error)
    if ran:  # or the model would take a finished write for one that failed
        message = f"It ran, but its value cannot be sent as JSON: {reply['message']}"
        reply = {"message": message, "suggestion": "Do not call it again.", "foreign": True}
    return json.dumps({"error": reply}).encode()


def describe(error: BaseException) -> dict[str, Any]:
    """The arguments of the `ToolError` that the same failure would be in the application."""
    from toolweave.lowlevel import ForeignError, as_tool_error

    failure = as_tool_error(error)
    names = ("code", "retryable", "retry_after", "suggestion", "outcome_unknown")
    facts = {"message": str(failure.message), "foreign": isinstance(failure, ForeignError)}
    return facts | {name: getattr(failure, name) for name in names}


def confine(limits: dict[str, int], environment: dict[str, str]) -> None:
    import resource

    for name, limit in limits.items():
        resource.setrlimit(getattr(resource, name), (limit, limit))
    os.environ.update(environment)
    # The application reads this pipe only to learn why the process could not start.
    nowhere = os.open(os.devnull, os.O_WRONLY)
    os.dup2(nowhere, 1)
    os.dup2(nowhere, 2)


def supervise(channel: int) -> None:
    """Do for a worker what its namespace does for a sandbox: keep the process tree accountable."""
    import select
    import signal
    import threading

    def end_with_parent() -> None:
        poll = select.poll()
        poll.register(channel, select.POLLHUP)
        poll.poll()
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=end_with_parent, daemon=True).start()
    if sys.platform == "linux":
        import ctypes

        # Orphans become this process's children, where the application looks for what to kill.
        set_child_subreaper = 36
        ctypes.CDLL(None).prctl(set_child_subreaper, 1, 0, 0, 0)


def serve(channel: int) -> None:
    sys.modules[MARK] = sys.modules[__name__]
    # A descendant that held the socket open would hide this process's death from the application.
    os.set_inheritable(channel, False)
    nowhere = os.open(os.devnull, os.O_RDWR)
    os.register_at_fork(after_in_child=lambda: os.dup2(nowhere, channel))

    with open(channel, "rb") as incoming, open(channel, "wb", closefd=False) as outgoing:
        setup = pickle.load(incoming)
        if "limits" in setup:
            confine(setup["limits"], setup["environment"])
        else:
            supervise(channel)
        finder = Finder()
        sys.meta_path.insert(0, finder)
        while incoming.peek(1):
            request = pickle.load(incoming)
            sys.path[:] = request["path"]
            finder.modules |= {name: Module(*each) for name, each in request["modules"].items()}
            reply = answer(request)
            sys.stdout.flush()
            outgoing.write(len(reply).to_bytes(HEADER))
            outgoing.write(reply)
            outgoing.flush()


if __name__ == "__main__":
    serve(int(sys.argv.pop()))
