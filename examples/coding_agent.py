r"""A coding agent on a real git repository: it reads, edits, runs the tests and commits.

    python examples/coding_agent.py

Reads and `git status` run at once and together. Each write asks first, and "a" allows its like from
then on. A commit behind failed tests is skipped. Ctrl-C cancels the turn and ends its programs.

To check what its tools declare, in the folder `examples`:

    toolweave check coding_agent_turns.jsonl --tools coding_agent --deps coding_agent:scratch \
        --reset coding_agent:reset --state coding_agent:state

The model is scripted and the repository is temporary, so this needs only git, on Linux or macOS.
Replace `ask_model` and `scratch` with your own. Commands are not confined: see docs/sandbox.md.
"""

import asyncio
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any

from toolweave import Context, Event, Orchestrator, Request, ToolError, Verbatim, tool
from toolweave_adapters import OpenAIChat, Turn


@dataclass
class Workspace:
    """The `deps` of a conversation: its repository, and what the user always allows."""

    root: Path
    allowed: set[str] = field(default_factory=set)

    def file(self, path: str) -> Path:
        found = (self.root / path).resolve()
        # In `.git`, an edit of the configuration would make `git status` run any program.
        parts = [part.lower() for part in found.parts]
        if os.path.isabs(path) or not found.is_relative_to(self.root) or ".git" in parts:
            raise ToolError(f"{path} is not a relative path to one of the project's files.")
        return found


def only_looks(command: str) -> bool:
    """A short list of what is known to be harmless, since `git diff --output=x` writes."""
    words = command.split(" ")
    harmless = {"--short", "--stat", "--oneline", "--cached", "--format=%s"}
    looks = " ".join(words[:2]) in ("git status", "git diff", "git log")
    return looks and harmless.issuperset(words[2:])


async def run(command: str, context: Context[Workspace]) -> dict[str, Any]:
    """Run a command in the repository, and report each line that it prints as progress."""
    process = await asyncio.create_subprocess_shell(
        command,
        cwd=context.deps.root,
        # Or `git status` would write the index, and the tests would leave bytecode behind.
        env={**os.environ, "GIT_OPTIONAL_LOCKS": "0", "PYTHONDONTWRITEBYTECODE": "1"},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
        limit=2**24,
    )
    lines = []
    try:
        async for line in process.stdout:
            lines.append(line.decode(errors="replace"))
            context.progress(lines[-1].rstrip())
        return {"status": await process.wait(), "output": "".join(lines)}
    except BaseException:  # a cancelled call ends its program, and those that the program started
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        await process.wait()
        raise


def exit_status(ran: dict[str, Any]) -> str | None:
    return f"It exited with status {ran['status']}." if ran["status"] else None


@tool(reads="file:{deps.root}/{path}")
def read_file(path: str, context: Context[Workspace]) -> str:
    """The text of a file, given its path in the repository."""
    return context.deps.file(path).read_bytes().decode()


@tool(writes="file:{deps.root}/{path}")
def edit_file(
    path: str,
    old: Annotated[str, Verbatim],
    new: Annotated[str, Verbatim],
    context: Context[Workspace],
) -> str:
    """Replace the one place in a file that reads `old` with `new`."""
    text = read_file(path, context)
    if (count := text.count(old)) != 1:
        raise ToolError(f"`old` is in {path} {count} times.", suggestion="Read the file again.")
    context.deps.file(path).write_bytes(text.replace(old, new).encode())
    return "edited"


@tool(writes="file:{deps.root}", read_only=only_looks, failed=exit_status, timeout=600)
async def shell(command: str, context: Context[Workspace]) -> dict[str, Any]:
    """Run a shell command in the repository."""
    return await run(command, context)


@tool(reads="file:{deps.root}", failed=exit_status, precondition=True, timeout=600)
async def run_tests(context: Context[Workspace]) -> dict[str, Any]:
    """Run the tests. If they fail, the turn's later edits and commands are skipped."""
    return await run(f"{shlex.quote(sys.executable)} -m unittest -v", context)


orchestrator = Orchestrator([read_file, edit_file, shell, run_tests])
# With `read_result`, the model can page or search a log that was too long to send.
chat = OpenAIChat(orchestrator, read_result=True)


def ask_model(messages: list[Any], tools: list[Any]) -> dict[str, Any]:
    """Stands in for `client.chat.completions.create(messages=messages, tools=tools)`."""
    script = Path(__file__).with_name("coding_agent_turns.jsonl").read_text().splitlines()
    done = sum(message["role"] == "assistant" for message in messages)
    if done == len(script):
        return {"role": "assistant", "content": "That is the end of the script."}
    entries = [
        {"id": f"call_{done}_{position}", "function": call}
        for position, call in enumerate(json.loads(script[done]), 1)
    ]
    return {"role": "assistant", "tool_calls": entries}


def approve(request: Request, workspace: Workspace) -> bool:
    # "Always" covers every edit, but only the very same command: `git add` is not `git push`.
    kind = f"{request.name} {request.arguments.get('command', '')}"
    if kind in workspace.allowed:
        return True
    print(f"{request.name} {json.dumps(request.masked)}")
    print("Run it? [y]es, [a]lways, [N]o: ", end="", flush=True)
    answer = sys.stdin.readline().strip().lower()
    if answer == "a":
        workspace.allowed.add(kind)
    return answer in ("y", "a")


async def follow(starting: Any) -> Turn:
    """Print a turn's events as they happen. Raises `KeyboardInterrupt` once Ctrl-C has ended it."""
    loop, interrupted = asyncio.get_running_loop(), asyncio.Event()
    async with starting as batch:
        loop.add_signal_handler(signal.SIGINT, lambda: (interrupted.set(), batch.cancel()))
        try:
            async for event in batch:
                if isinstance(event, Event) and event.kind == "progress":
                    print(f"  {event.name}: {event.message!r}", flush=True)  # no escape codes
        finally:
            loop.remove_signal_handler(signal.SIGINT)
    if interrupted.is_set():
        report(batch.turn)
        raise KeyboardInterrupt
    return batch.turn


def report(turn: Turn) -> None:
    for result in turn.results:
        print(f"{result.position} {result.name}: {result.error.code if result.error else 'ok'}")


def main(task: str, workspace: Workspace) -> None:
    messages: list[Any] = [{"role": "user", "content": task}]
    with asyncio.Runner() as runner:
        while "tool_calls" in (response := ask_model(messages, chat.tools())):
            turn = runner.run(follow(chat.start(response, deps=workspace)))
            while turn.pending:
                decisions = {request.key: approve(request, workspace) for request in turn.pending}
                resumed = chat.start_resume(turn.results.id, decisions, deps=workspace)
                turn = runner.run(follow(resumed))
            report(turn)
            messages += turn.messages
    print(response["content"])


folder = TemporaryDirectory()
scratch = Workspace(Path(folder.name).resolve() / "shop")
PRICES = "def total(price, count):\n    return price + count\n"
TESTS = """\
import unittest

from prices import total


class Total(unittest.TestCase):
    def test_three_at_five(self):
        self.assertEqual(total(5, 3), 15)
"""


def git(*words: str) -> str:
    return subprocess.check_output(["git", *words], cwd=scratch.root, text=True)


def reset() -> None:
    """Make the temporary repository afresh, with its one failing test."""
    shutil.rmtree(scratch.root, ignore_errors=True)
    scratch.root.mkdir()
    (scratch.root / "prices.py").write_text(PRICES)
    (scratch.root / "test_prices.py").write_text(TESTS)
    git("init", "-q")
    for setting in ("user.name=Agent", "user.email=agent@example.com", "commit.gpgsign=false"):
        git("config", *setting.split("="))
    git("add", ".")
    git("commit", "-qm", "Add prices")


def state() -> dict[str, Any]:
    """The files and the history, for `toolweave check`."""
    files = {file.name: file.read_text() for file in scratch.root.glob("*.py")}
    return {**files, "commits": git("log", "--format=%s").splitlines()}


if __name__ == "__main__":
    reset()
    try:
        main("The test of `total` fails. Fix it, and commit.", scratch)
    except KeyboardInterrupt:
        sys.exit(130)
