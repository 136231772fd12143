import json
import os
import select
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from support.collector import environment
from toolweave_harness.cli.main import app

COMMAND = [sys.executable, "-m", "toolweave_harness"]

DESK = """
import asyncio
import subprocess
import sys
from pathlib import Path
from toolweave import Context, tool

print("noise on import")

@tool(reads=[])
def add(a: int = 0, b: int = 0) -> int:
    print("noise from a tool")
    return a + b

@tool(reads=[])
def echo(value: object) -> object:
    return value

@tool(writes="file:sent.txt")
def send(text: str) -> str:
    with open("sent.txt", "a", encoding="utf-8") as file:
        file.write(text + "\\n")
    return text.upper()

@tool(reads=[], scopes="admin")
def whoami(context: Context) -> str:
    return context.caller.id

@tool(reads=[])
def spawn() -> int:
    return subprocess.run([sys.executable, "-c", "print('noise from a program')"]).returncode

@tool(writes="job:", confirm=False)
async def hang() -> None:
    print("hanging", flush=True)
    await asyncio.sleep(600)
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """The working directory. It has `desk.py`, and what is imported from it is then forgotten."""
    (tmp_path / "desk.py").write_text(DESK)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield tmp_path
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


@pytest.fixture
def toolweave():
    """Runs the command in this process, with `turn` as JSON on standard input."""

    def invoke(*words, turn=None):
        given = turn if isinstance(turn, str | bytes) else json.dumps(turn)
        return CliRunner().invoke(app, list(map(str, words)), given, catch_exceptions=False)

    return invoke


@pytest.fixture
def process():
    def run(*words, turn=None, **variables):
        return subprocess.run(
            [*COMMAND, *words],
            input=json.dumps(turn),
            capture_output=True,
            text=True,
            env=environment(**variables),
            timeout=60,
        )

    return run


class AtTerminal:
    """`toolweave run -` with the turn piped in, results piped out, and a terminal of its own."""

    def __init__(self, turn, *words):
        import fcntl
        import termios

        self._keys, inner = os.openpty()
        self._unread = self.screen = ""
        self._process = subprocess.Popen(
            [*COMMAND, "run", "-", "--tools", "desk", *words],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=inner,
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(2, termios.TIOCSCTTY, 0),
        )
        os.close(inner)
        with self._process.stdin as stdin:
            stdin.write(json.dumps(turn).encode())

    def on(self, prompt, keys):
        while prompt not in self._unread:
            assert select.select([self._keys], [], [], 60)[0], self.screen
            shown = os.read(self._keys, 65536).decode()
            self.screen += shown
            self._unread += shown
        self._unread = self._unread.partition(prompt)[2]
        os.write(self._keys, keys.encode())
        return self

    def terminate(self):
        self._process.terminate()
        return self

    def end(self):
        """The exit status, and the messages."""
        return self._process.wait(60), json.loads(self._process.stdout.read())

    def close(self):
        self._process.kill()
        self._process.wait()
        self._process.stdout.close()
        os.close(self._keys)


@pytest.fixture
def at_terminal():
    started = []
    yield lambda *given: started.append(AtTerminal(*given)) or started[-1]
    for one in started:
        one.close()
