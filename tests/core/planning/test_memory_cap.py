"""Input past each stated limit is refused in a process that could not hold what it asks for."""

import subprocess
import sys

import pytest

SCRIPT = """
import resource
from typing import Any
from toolweave import Call, Orchestrator, tool

async def echo(x: Any):
    return x

orchestrator = Orchestrator([tool(echo, reads=[])])
resource.setrlimit(resource.RLIMIT_DATA, (1_000_000_000,) * 2)
calls = [x if isinstance(x, Call) else Call("a", "echo", {{"x": x}}) for x in {arguments}]
print(*{{result.error.code for result in orchestrator.run_sync(calls) if result.error}})
"""

CASES = {
    "max_calls": "[1] * 50_000",
    "max_items": "[[0] * 1_000_000, '{{call:1[each]}}']",
    "max_depth": """[Call("a", "echo", '{"x":' + '[' * 3_000_000)]""",
    "max_argument_size": """[Call("a", "echo", '{"x":[' + '{},' * 50_000_000 + '0]}')]""",
    "max_resolved_size": "['ab'] + [f'{{{{call:{n}}}}}' * 2 for n in range(1, 200)]",
    "max_resolved_size, in one call": "['a' * 3_000_000, '{{call:1}}' * 100_000]",
    "max_batch_size": "['a' * 3_000_000] + ['{{call:1}}'] * 9_000",
}


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_DATA on mappings")
@pytest.mark.parametrize("limit", CASES)
def test_too_large(limit):
    script = SCRIPT.format(arguments=CASES[limit])
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert set(done.stdout.split()) - {"skipped"} == {"too_large"}, done.stderr[-2000:]
