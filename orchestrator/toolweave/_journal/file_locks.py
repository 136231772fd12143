"""Named locks among the processes of one machine, which the kernel frees when their holder dies.

A name is one byte of an empty file, so any number of locks take one descriptor. POSIX gives such a
lock to the process, and drops all of them when the process closes any descriptor of the file. So
every user in a process goes through one table.
"""

import errno
import os
import threading
from hashlib import sha256

_mutex = threading.Lock()
_files: dict[str, tuple[int, set[int]]] = {}


def take(path: str, name: str) -> bool:
    """Returns False, without waiting, if the lock is held."""
    import fcntl

    byte = _byte(name)
    with _mutex:
        if path not in _files:
            _files[path] = os.open(path, os.O_RDWR | os.O_CREAT, 0o600), set()
        descriptor, held = _files[path]
        try:
            if byte in held:
                return False
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, byte)
            held.add(byte)
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EAGAIN):
                raise
            return False
        finally:
            if not held:
                os.close(_files.pop(path)[0])
    return True


def give_back(path: str, name: str) -> None:
    import fcntl

    byte = _byte(name)
    with _mutex:
        descriptor, held = _files.get(path, (-1, set()))
        if byte in held:
            held.remove(byte)
            fcntl.lockf(descriptor, fcntl.LOCK_UN, 1, byte)
            if not held:
                os.close(_files.pop(path)[0])


def _byte(name: str) -> int:
    return int.from_bytes(sha256(name.encode()).digest()[:7])


def _forget() -> None:
    """A forked child inherits none of the locks."""
    global _mutex
    _mutex = threading.Lock()
    while _files:
        os.close(_files.popitem()[1][0])


if os.name == "posix":
    os.register_at_fork(after_in_child=_forget)
