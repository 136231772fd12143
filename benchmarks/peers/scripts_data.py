"""The recorded conversations in `data/tasks`, and tools that answer as theirs did.

One model solved 28 tasks of AgentDojo and tau-bench in four ways. Each turn has what the model
wrote, and the calls that came of it with their values.
"""

import json
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import anyio

from toolweave import ToolError, tool
from toolweave.lowlevel import AnyTool

Task = dict[str, Any]


def read_tasks(folder: Path, way: str) -> Iterator[Task]:
    """Each task, with the tools of its world under "tools"."""
    worlds = json.loads((folder / "tools.json").read_text("utf-8"))
    for line in (folder / f"{way}.jsonl").read_text("utf-8").splitlines():
        task = json.loads(line)
        yield task | {"tools": worlds[task["world"]]}


def signature(name: str, arguments: dict[str, Any]) -> str:
    """The same for the same call. `send_money` is given today's date, which is left out."""
    kept = {key: value for key, value in arguments.items() if (name, key) != ("send_money", "date")}
    return json.dumps([name, json.loads(json.dumps(kept), parse_int=float)], sort_keys=True)


class RecordedTools:
    """Args:
    seconds: How long a call takes, given its signature.

    Attributes:
        made: The signature of each call that began.
    """

    def __init__(self, task: Task, seconds: Callable[[str], float]) -> None:
        self._seconds = seconds
        self._answers: dict[str, deque[dict[str, Any]]] = defaultdict(deque)
        for turn in task["turns"]:
            for call in turn["calls"]:
                self._answers[signature(call["name"], call["arguments"])].append(call)
        self.made: list[str] = []
        self.tools = [self._tool(name, spec) for name, spec in task["tools"].items()]

    def _tool(self, name: str, spec: dict[str, Any]) -> AnyTool:
        async def run(**arguments: Any) -> Any:
            self.made.append(key := signature(name, arguments))
            answers = self._answers[key]
            call = answers.popleft() if answers else {"error": "This call was not recorded."}
            await anyio.sleep(self._seconds(key))
            if "error" in call:
                raise ToolError(call["error"])
            return call["value"]

        # The data does not say what a write touches, so each conflicts with every other call.
        return tool(run, name=name, confirm=False, **spec)
