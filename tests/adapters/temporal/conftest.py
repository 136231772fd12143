import os
import subprocess
import sys
import uuid
from contextlib import asynccontextmanager
from pathlib import Path

import pytest
from temporalio.client import Client

from peers.durable_server import temporal_server
from toolweave import Orchestrator
from toolweave_adapters.temporal import TemporalOrchestrator, create_worker


@pytest.fixture(scope="session")
def temporal_address(program):
    with temporal_server(program("temporal")) as address:
        yield address


@pytest.fixture
async def client(temporal_address):
    return await Client.connect(temporal_address)


@pytest.fixture
def queue():
    return uuid.uuid4().hex


@pytest.fixture
def serve(client, queue):
    """Runs a worker in this process, and gives the orchestrator that sends it batches."""

    @asynccontextmanager
    async def serving(tools, worker=None, plaintext_secrets=False, **options):
        local = tools if isinstance(tools, Orchestrator) else Orchestrator(tools)
        shared = {"task_queue": queue, "plaintext_secrets": plaintext_secrets}
        async with create_worker(local, client, **shared, **(worker or {})):
            yield TemporalOrchestrator(local, client, **shared, **options)

    return serving


@pytest.fixture
def spawn(temporal_address, queue, tmp_path):
    """Starts `toolweave worker` on the tools of fleet.py, which work in `tmp_path`."""
    started = []

    def start(*arguments, **environment):
        tools = f"{Path(__file__).parents[2] / 'support' / 'temporal_fleet.py'}:orchestrator"
        command = [sys.executable, "-m", "toolweave_harness", "worker", "--tools", tools]
        command += ["--address", temporal_address, "--task-queue", queue, *arguments]
        with open(tmp_path / f"worker-{len(started)}.log", "w") as log:
            started.append(
                subprocess.Popen(
                    command, cwd=tmp_path, env=os.environ | environment, stdout=log, stderr=log
                )
            )
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()
