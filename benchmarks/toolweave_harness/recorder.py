"""Records an orchestrator's batches, for `toolweave bench` to replay."""

import logging
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Self

from toolweave import Orchestrator
from toolweave.lowlevel import FinishedBatch, engine_of

from .bench.capture import Capture
from .bench.script import Batch, write_line

__all__ = ["Recorder", "record"]

_log = logging.getLogger("toolweave")
_BACKLOG = 10_000
"""Calls that may wait to be written. Each keeps its arguments and its value alive."""


class Recorder:
    """A batch only hands itself over. A thread does the rest, and finishes before the process ends.

    Attributes:
        dropped: How many batches were left out, because the file was full, slow or failing.
    """

    def __init__(self, host: Orchestrator, path: str, capture: Capture, max_bytes: int) -> None:
        self._listeners, self._path = engine_of(host).shared.listeners, path
        self._capture, self._max_bytes = capture, max_bytes
        self.dropped = 0
        self._append(b"")  # a bad path is to fail now, where the programmer sees it
        # The first line imports things. In the thread, a fork could leave that half done.
        write_line(Batch([], {}))
        self._start()
        self._listeners.append(self._observe)

    def _start(self) -> None:
        self._process = os.getpid()
        self._writer = ThreadPoolExecutor(1, "toolweave-recorder")
        self._mutex = threading.Lock()
        self._waiting = 0

    def close(self) -> None:
        """Stop recording, and wait until what was recorded is in the file."""
        with suppress(ValueError):
            self._listeners.remove(self._observe)
        if self._process == os.getpid():
            self._writer.shutdown()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _observe(self, run: FinishedBatch) -> None:
        # A batch inside one of our own tools is already counted, as that tool's time.
        calls = len(run.calls)
        if run.nested or not 0 < calls <= run.info.config.sizes.max_calls:
            return
        if self._process != os.getpid():  # a server has forked, and threads stay behind
            self._start()
        with self._mutex:
            if self._waiting >= _BACKLOG:
                self.dropped += 1
                return
            self._waiting += calls
        self._writer.submit(self._write, run, time.time() - run.seconds)

    def _write(self, run: FinishedBatch, began: float) -> None:
        failure = None
        try:
            self._append(write_line(self._capture.batch(run, run.seconds, began)))
        except Exception as error:
            # Only the system's own words: other text could quote an argument.
            failure = getattr(error, "strerror", None) or type(error).__name__
        with self._mutex:
            self._waiting -= len(run.calls)
            self.dropped += failure is not None
            first = failure is not None and self.dropped == 1
        if first:
            _log.error("Batches are not being recorded in %s: %s", self._path, failure)

    def _append(self, line: bytes) -> None:
        # Opened for each line, which goes in one write, so that the file can be rotated or shared.
        with open(self._path, "ab", 0, opener=lambda p, flags: os.open(p, flags, 0o600)) as file:
            if line and file.tell() + len(line) > self._max_bytes:
                raise OSError(0, "the file has reached max_bytes")
            if (written := file.write(line)) < len(line):
                file.truncate(file.tell() - written)  # half a line would spoil the recording
                raise OSError(0, "the disk is full")


def record(
    orchestrator: Orchestrator,
    path: str | os.PathLike[str],
    *,
    values: bool = False,
    salt: str | None = None,
    max_bytes: int = 100_000_000,
) -> Recorder:
    """Append each batch that this orchestrator finishes to `path`.

    A line holds the tools' names and declarations, the limits, each call's latency, attempts and
    error code, and which calls it used. Each segment of a key, each tenant, and each text or
    integer argument of up to 200 characters is stored as a salted hash, without the salt. A reader
    can tell which values were equal, and can read one only if a key template spells it out.
    Results, error messages, call ids, callers, the names of unknown tools and `Sensitive` values
    are never readable.

    No batch waits or fails for the recorder. If its thread falls 10,000 calls behind, or the file
    is full or fails, batches are left out and counted in `Recorder.dropped`, and the first failure
    is logged on `toolweave`.

    Each line has `"format": "toolweave-recording"` and `"version": 1`, and stands alone. So
    processes may share a file, and files may be rotated, cut or joined. Where lines disagree about
    a limit, the latest counts.

    Args:
        values: Keep keys and short arguments readable. By default they are salted hashes.
        salt: A secret. Processes that share a coordinator need the same one, for their keys to
            meet in a replay. By default it is random.
        max_bytes: The file grows no larger.

    Raises:
        OSError: The file cannot be written.
    """
    capture = Capture(salt.encode() if salt else os.urandom(32), values=values)
    return Recorder(orchestrator, os.path.abspath(path), capture, max_bytes)
