"""Functions that the sandbox tests run in other processes."""

import datetime
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

from pydantic import BaseModel

from toolweave import Media, ToolError


class Stay(BaseModel):
    arrives: datetime.date
    nights: int


def read(path: str) -> str:
    return Path(path).read_text()


def write(path: str, text: str = "written") -> None:
    Path(path).write_text(text)


def connect(port: int) -> str:
    with socket.create_connection(("127.0.0.1", port), timeout=5):
        return "connected"


def allocate(mebibytes: int) -> int:
    return len(bytearray(mebibytes * 2**20)) // 2**20


def spin() -> None:
    while True:
        pass


def environments() -> str:
    return "".join(path.read_text() for path in Path("/proc").glob("[0-9]*/environ")) + repr(
        dict(os.environ)
    )


def extend(stay: Stay) -> Stay:
    print("printing does not disturb the result")
    return Stay(arrives=stay.arrives + datetime.timedelta(days=1), nights=stay.nights + 1)


async def backend() -> str:
    import anyio

    await anyio.sleep(0)
    return "trio" if "trio" in sys.modules else "asyncio"


def chart() -> dict:
    return {"chart": Media(b"\x89PNG\xff", "image/png", "sales.png")}


def fail(how: str) -> object:
    if how == "tool_error":
        raise ToolError("Sold out.", code="sold_out", retry_after=0.01, suggestion="Try Monday.")
    if how == "connection":
        raise ConnectionResetError("password=hunter22 was refused")
    if how == "exit":
        os._exit(3)
    if how == "large":
        return "x" * 65 * 2**20
    return object()


def unusual(kind: str) -> object:
    async def pages():
        yield 1

    if kind == "numpy":
        import numpy

        return numpy.arange(2)
    kinds = {"lazy": {"rows": iter([1])}, "async": pages(), "half": ["a\ud83d"]}
    return kinds.get(kind, {datetime.date(2027, 1, 2): float("inf")})


def pid() -> int:
    return os.getpid()


def meet(folder: str, name: str, other: str) -> int:
    """Returns only if another call runs at the same time."""
    Path(folder, name).touch()
    while not Path(folder, other).exists():
        time.sleep(0.01)
    return os.getpid()


HOLD = """
import fcntl, os, sys, time
held = open(sys.argv[1] + "/lock", "w")
fcntl.flock(held, fcntl.LOCK_EX)
if "detach" in sys.argv:
    if os.fork():
        sys.exit()
    os.setsid()
open(sys.argv[1] + "/ready", "w").close()
time.sleep(60)
"""


def hold(folder: str) -> None:
    """Waits for a child, which holds a lock for as long as it lives."""
    subprocess.run([sys.executable, "-c", HOLD, folder], check=True)


def daemonise(folder: str, then_sleep: float = 60) -> None:
    """Leaves that child as an orphan in a session of its own."""
    subprocess.run([sys.executable, "-c", HOLD, folder, "detach"], check=True)
    while not Path(folder, "ready").exists():
        time.sleep(0.01)
    time.sleep(then_sleep)
