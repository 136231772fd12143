"""Servers, loops and notebooks that people embed an orchestrator in, on loopback."""

import os
import socket
import subprocess
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest
import uvloop
from jupyter_client.manager import run_kernel

from support.serial_cases import World, approve, make_case, outcomes, serial
from toolweave import Orchestrator

TESTS = Path(__file__).parents[2]
REQUESTS = int(os.environ.get("TOOLWEAVE_SOAK", 0)) // 200 or 60
WORKERS = {
    "sync": [],
    "threads": ["--threads", "8"],
    "gevent": ["--worker-class", "gevent"],
}


@pytest.mark.parametrize("preload", [[], ["--preload"]], ids=["", "preload"])
@pytest.mark.parametrize("kind", WORKERS)
def test_gunicorn_loses_no_count(kind, preload):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        command = [sys.executable, "-m", "gunicorn", "--bind", f"fd://{listener.fileno()}"]
        command += ["--workers", "2", *WORKERS[kind], *preload, "support.counter_app:app"]
        with subprocess.Popen(command, cwd=TESTS, pass_fds=[listener.fileno()]) as server:
            try:
                with (
                    ThreadPoolExecutor(12) as clients,
                    httpx.Client(timeout=90, trust_env=False) as http,
                ):
                    close = {"Connection": "close"}
                    answers = list(
                        clients.map(lambda _: http.get(url, headers=close).json(), range(REQUESTS))
                    )
            finally:
                server.terminate()
    by_worker = defaultdict(list)
    for process, *seen in answers:
        by_worker[process].append(seen)
    for seen in by_worker.values():
        for counts in zip(*seen, strict=True):
            assert sorted(counts) == list(range(1, len(seen) + 1))


def test_uvloop_gives_the_results_of_a_serial_run():
    async def main():
        for seed in range(20):
            world, calls = World(), make_case(seed)
            results = await Orchestrator(world.tools(), approve=approve).run(calls, timeout=60)
            assert (outcomes(results), world.cells) == serial(calls).outcome, seed

    uvloop.run(main())


def test_a_notebook_can_call_run_sync_and_await_run():
    cells = [
        f"import sys; sys.path.insert(0, {str(TESTS)!r}); from support.counter_app import *",
        "assert [result.value for result in orchestrator.run_sync(CALLS)] == [1, 1, None]",
        "assert [result.value for result in await orchestrator.run(CALLS)] == [2, 2, None]",
    ]
    with run_kernel() as kernel:
        replies = [kernel.execute_interactive(cell, timeout=90)["content"] for cell in cells]
    assert [reply.get("evalue") for reply in replies] == [None] * 3
