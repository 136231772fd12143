"""A fresh bubblewrap process for every call."""

import json
import math
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import ByteSize, TypeAdapter

from toolweave import ToolError
from toolweave_adapters.sandbox._code import Code, collect, libraries
from toolweave_adapters.sandbox._process import Process, Runner, describe_exit, parent_and_session

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

SCRATCH = "/dev/shm"
"""The one writable place outside the grant. Were it /tmp, a write to an outside path under /tmp
would seem to succeed, and be lost."""

# Never a whole prefix: projects live in /usr/src/app, and in the folder of `python -m venv .`.
_PREFIX_PARTS = ("bin", "sbin", "lib", "lib32", "lib64", "libexec", "share", "pyvenv.cfg")
_SYSTEM = ("/etc/alternatives", "/etc/ld.so.cache", "/etc/localtime", "/etc/fonts")
_NETWORK = (
    *("/etc/hosts", "/etc/resolv.conf", "/etc/nsswitch.conf", "/etc/services"),
    *("/etc/ssl/certs", "/etc/ssl/cert.pem", "/etc/pki/tls/cert.pem", "/etc/pki/ca-trust"),
    *(f"{sys.base_prefix}/ssl/cert.pem", f"{sys.base_prefix}/ssl/cacert.pem"),
)


class Sandbox(Runner):
    """Runs each call in a new process that has only what is granted here. Needs Linux.

    For example: `tool(count_words, sandbox=Sandbox(read="uploads", memory="512MiB"))`.

    The tool sees its grants at the same paths as outside, from the same working directory. They
    must exist, the inner one holds where they nest, and a link that leads out of one leads nowhere.
    The tool also has:

    - Read-only, the `bin`, `lib` and `share` folders of `/`, `/usr`, `/usr/local` and Python's
      prefixes, and installed packages. With `network`, also the resolver's settings and the public
      certificates.
    - A private scratch folder, which `tempfile` uses. It holds as much as `memory`, or 1 GiB, and
      vanishes with the call. A write anywhere else, `/tmp` included, fails.
    - The variables `PATH`, `LANG`, `HOME`, `TMPDIR` and `MALLOC_ARENA_MAX`, beside `env`.

    Args:
        read: Files and folders that the tool may read.
        write: Files and folders that it may read and change.
        network: Gives it the application's network, loopback included.
        memory: The address space of each of its processes, in bytes or as text such as "512MiB".
        cpu: Seconds of processor time for each of its processes.
        env: Its environment variables. None is inherited.
    """

    def __init__(
        self,
        *,
        read: Paths = (),
        write: Paths = (),
        network: bool = False,
        memory: int | str | None = None,
        cpu: float | None = None,
        env: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(network, bool):
            raise TypeError(f"network is True or False, not {network!r}: hosts cannot be chosen.")
        self._network = network
        self._environment = dict(env or {})
        for name, value in self._environment.items():
            if not isinstance(value, str | os.PathLike):
                raise TypeError(f"env[{name!r}] must be text, not {type(value).__name__}.")
        self._limits = {"RLIMIT_CORE": 0}
        if memory is not None:
            self._limits["RLIMIT_AS"] = _size(memory)
        if cpu is not None:
            if not 0 < cpu < math.inf:
                raise ValueError(f"cpu is a positive number of seconds, not {cpu!r}.")
            self._limits["RLIMIT_CPU"] = math.ceil(cpu)
        # Links are followed once, now: a tool that can write could point them elsewhere later.
        readable, writable = _paths(read), _paths(write)
        self._links = {path: path.resolve() for path in readable + writable}
        self._grants = {self._links[path]: "--ro-bind" for path in readable}
        self._grants |= {self._links[path]: "--bind" for path in writable}
        self._commands: dict[str, list[str]] = {}

    def _collect(self, module: str) -> Code:
        if sys.platform != "linux":
            raise OSError("confinement needs Linux and bubblewrap.")
        if (program := shutil.which("bwrap")) is None:
            raise OSError("bwrap is not on PATH. Install bubblewrap, version 0.8 or later.")
        code = collect(module, imports=True)
        self._commands[code.module] = [os.path.abspath(program), *self._options(code)]
        return code

    def _start(self, code: Code) -> Process:
        for path in self._grants:
            if not path.exists():
                raise ToolError(f"The granted path {path} does not exist.")
            if path.resolve() != path:
                raise ToolError(f"The granted path {path} has become a link to somewhere else.")
        program, *options = self._commands[code.module]
        # The same working directory, even if empty, gives relative paths the application's meaning.
        here = os.getcwd()
        command = [program, "--dir", here, *options, "--chdir", here]
        return _Confined(command, self._limits, self._environment)

    def _options(self, code: Code) -> list[str]:
        options = ["--unshare-all", "--unshare-user", "--disable-userns", "--cap-drop", "ALL"]
        options += ["--die-with-parent", "--hostname", "sandbox"]
        if self._network:
            options.append("--share-net")
        mounts = self._mounts(code)
        # Sorted, a folder comes before what is inside it, so the narrower grant wins.
        for path, mount in sorted(mounts.items()):
            options += [*mount, str(path)]
        # Otherwise a write to one of these would seem to succeed, and be lost.
        for path, mount in {Path("/"): ["--tmpfs"], **mounts}.items():
            if mount in (["--tmpfs"], ["--proc"], ["--dev"]):
                options += ["--remount-ro", str(path)]
        return options

    def _mounts(self, code: Code) -> dict[Path, list[str]]:
        """What to put at each path, as bwrap's options."""
        system = {path: path.resolve() for path in _system(code, self._network) if path.exists()}
        shown = set(system.values())
        # A project may lie inside a system folder, as in /usr/share/shop.
        hidden = {
            folder
            for folder in _projects(code) - shown
            if _inside(folder, shown) and not _inside(folder, self._grants)
        }
        mounts = {folder: ["--tmpfs"] for folder in hidden}
        for path in shown:
            if _inside(path, hidden) or not _inside(path, shown):
                mounts[path] = ["--ro-bind", str(path)]
        mounts |= {path: [how, str(path)] for path, how in self._grants.items()}
        for link, real in sorted((system | self._links).items()):
            if link not in mounts and not _inside(link, mounts):
                mounts[link] = ["--symlink", str(real)]
        scratch = ["--size", str(self._limits.get("RLIMIT_AS", 2**30)), "--tmpfs"]
        return {
            Path(SCRATCH): scratch,
            **mounts,
            Path("/proc"): ["--proc"],
            Path("/dev"): ["--dev"],
        }


class _Confined(Process):
    def __init__(self, command: list[str], limits: dict[str, int], env: dict[str, str]) -> None:
        self._limits = limits
        self._init: int | None = None
        info, theirs = os.pipe()
        self._info = open(info, "rb")  # noqa: SIM115
        setup: dict[str, Any] = {"limits": limits, "environment": env}
        try:
            super().__init__(
                [*command, "--info-fd", str(theirs), sys.executable, "-I"],
                setup,
                pass_fds=[theirs],
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                # Not --clearenv: bwrap's own environment can be read from inside, in /proc/1.
                env={
                    "PATH": f"{Path(sys.executable).parent}:/usr/local/bin:/usr/bin:/bin",
                    "LANG": "C.UTF-8",
                    "HOME": SCRATCH,
                    "TMPDIR": SCRATCH,
                    # Each further arena would take 64 MiB of the address space that `memory` caps.
                    "MALLOC_ARENA_MAX": "1",
                },
            )
        finally:
            os.close(theirs)

    def kill(self) -> bool:
        # The kernel ends every process of a namespace before it lets the first one die.
        if not self._info.closed:
            with self._info, suppress(ValueError):
                self._init = json.load(self._info)["child-pid"]
        # The session shows that the number has not passed to another process.
        if self._init and (init := parent_and_session(self._init)) and init[1] == self.popen.pid:
            with suppress(ProcessLookupError):
                os.kill(self._init, signal.SIGKILL)
            return False
        return self.popen.poll() is not None

    def exit_error(self) -> ToolError:
        assert self.popen.stderr
        os.set_blocking(self.popen.stderr.fileno(), False)
        if complaint := (self.popen.stderr.read(2000) or b"").decode(errors="replace").strip():
            return ToolError(f"The sandbox could not be started: {complaint}")
        status = self.popen.returncode
        # bwrap reports a death by signal as a shell does.
        if status is not None and 128 < status < 128 + signal.NSIG:
            status = 128 - status
        words = describe_exit(status)
        if status == -signal.SIGKILL and "RLIMIT_CPU" in self._limits:
            words += f" Its limit is {self._limits['RLIMIT_CPU']} s of CPU time."
        elif "RLIMIT_AS" in self._limits:
            words += f" Its limit is {self._limits['RLIMIT_AS'] // 2**20} MiB of memory."
        return ToolError(words, outcome_unknown=True)

    def close(self) -> None:
        super().close()
        assert self.popen.stderr
        self.popen.stderr.close()


def _inside(path: Path, folders: Container[Path]) -> bool:
    return any(parent in folders for parent in path.parents)


def _size(memory: int | str) -> int:
    try:
        size = int(TypeAdapter(ByteSize).validate_python(memory))
    except ValueError:
        raise ValueError(f'memory is bytes or text such as "512MiB", not {memory!r}.') from None
    if size < 32 * 2**20:
        raise ValueError(f'memory={memory!r} is too few bytes for Python; try "512MiB".')
    return size


def _paths(given: Paths) -> list[Path]:
    paths = [given] if isinstance(given, str | os.PathLike) else list(given)
    if "" in paths:
        raise ValueError('An empty path would grant the working directory; write "." to mean it.')
    return [Path(os.path.abspath(os.path.expanduser(path))) for path in paths]


def _system(code: Code, network: bool) -> Iterator[Path]:
    """What Python, installed libraries and the system's programs need in order to run."""
    for prefix in ("/", "/usr", "/usr/local", sys.base_prefix, sys.prefix):
        yield from (Path(prefix, part) for part in _PREFIX_PARTS)
    yield from map(Path, _SYSTEM + _NETWORK if network else _SYSTEM)
    yield from libraries()
    yield from (Path(each.file) for each in code.modules.values() if each.file and not each.code)
    python = Path(sys.executable)
    while python.is_symlink():
        yield (python := Path(os.path.normpath(python.parent.resolve() / python.readlink())))


def _projects(code: Code) -> set[Path]:
    """The folders that the project's modules were imported from."""
    folders = set()
    for name, module in code.modules.items():
        if module.file:
            parents = Path(module.file).resolve().parents
            depth = name.count(".") + (module.folders is not None)
            folders.add(parents[min(depth, len(parents) - 1)])
    installed = {folder.resolve() for folder in libraries()}
    return {folder for folder in folders if not _inside(folder, installed)}
