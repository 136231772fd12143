"""Why did the CI of pull request 18 fail? Three dependent steps, in one turn of the model.

    python examples/ci_failure.py

The repository is made up and the model's turn is written out, so this needs no key or network.
`agent.py` puts the same question to a real model.
"""

import json
from typing import Literal

from pydantic import BaseModel

from toolweave import Orchestrator, ToolError, tool
from toolweave_adapters import OpenAIChat


class PullRequest(BaseModel):
    title: str
    head_sha: str


class Run(BaseModel):
    id: int
    job: str
    status: Literal["passed", "failed"]


PULL_REQUESTS = {18: PullRequest(title="Round refunds to whole cents", head_sha="9f2c1ab")}
RUNS = {
    "9f2c1ab": [
        Run(id=501, job="lint", status="passed"),
        Run(id=502, job="tests", status="failed"),
        Run(id=503, job="types", status="failed"),
    ]
}
LOGS = {
    501: "All checks passed.",
    502: "FAILED tests/test_money.py::test_refund - assert 10.0 == Decimal('9.99')",
    503: 'money.py:41: error: Incompatible return value type (got "float", expected "Decimal")',
}


@tool(read_only=True)
async def get_pull_request(number: int) -> PullRequest:
    """Look up a pull request."""
    if number not in PULL_REQUESTS:
        raise ToolError(f"There is no pull request {number}.")
    return PULL_REQUESTS[number]


@tool(read_only=True)
async def list_runs(sha: str, status: Literal["passed", "failed"] | None = None) -> list[Run]:
    """List the CI runs of a commit, or only those with one status."""
    return [run for run in RUNS.get(sha, []) if status in (None, run.status)]


@tool(read_only=True, untrusted=True)  # a log holds whatever the pull request's code printed
async def get_log(run_id: int) -> str:
    """Read the log of a CI run."""
    return LOGS[run_id]


orchestrator = Orchestrator([get_pull_request, list_runs, get_log])

CALLS = [
    ("get_pull_request", {"number": 18}),
    ("list_runs", {"sha": "{{call:1:get_pull_request.head_sha}}", "status": "failed"}),
    ("get_log", {"run_id": "{{call:2:list_runs[each].id}}"}),
]

if __name__ == "__main__":
    tool_calls = [
        {"id": name, "type": "function", "function": {"name": name, "arguments": json.dumps(given)}}
        for name, given in CALLS
    ]
    message = {"role": "assistant", "content": None, "tool_calls": tool_calls}
    chat = OpenAIChat(orchestrator)
    print(orchestrator.plan(chat.calls(message)).explain(), end="\n\n")
    for answer in chat.run_sync(message).messages[1:]:
        print(answer["content"])
