"""Workers started by `toolweave worker`, and killed. No effect happens twice."""

import asyncio
import subprocess
import sys
from collections import Counter

import pytest
from opentelemetry.sdk.trace import TracerProvider
from temporalio.client import Client
from temporalio.worker import Replayer

from support import temporal_fleet as fleet
from support.serial_cases import World, approve, make_case, outcomes, serial
from toolweave import Call, Decision, Orchestrator
from toolweave_adapters.redis import RedisCoordinator
from toolweave_adapters.temporal import BatchWorkflow, TemporalOrchestrator

pytestmark = pytest.mark.anyio


@pytest.fixture
def durable(client, queue):
    return TemporalOrchestrator(fleet.orchestrator, client, task_queue=queue, worker_timeout=3)


@pytest.fixture
def effects(tmp_path):
    (tmp_path / "effects").touch()
    return lambda: Counter((tmp_path / "effects").read_text().splitlines())


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.02)


def call(name, key, **arguments):
    return Call("", name, {"key": key, **arguments})


async def test_a_worker_is_killed_in_the_middle_of_a_batch(
    spawn, durable, client, effects, tmp_path
):
    calls = [
        call("write", "done"),
        call("write", "done", hold=True),
        call("write", "done"),
        call("read", "{{call:1}}", hold=True),
        call("put", "idempotent", hold=True),
        call("put", "idempotent"),
    ]
    first = spawn()
    running = asyncio.create_task(durable.run(calls))
    await until(lambda: effects().total() == 4)
    first.kill()
    first.wait()
    (tmp_path / "go").touch()
    spawn()
    results = await running
    again, after = results[4].value[0], results[5].value[0]
    assert outcomes(results) == [
        *("write done", "outcome_unknown", "skipped", "read write done"),
        *([again, 2], [after, 1]),
    ]
    assert effects() == {"write done": 2, "read write done": 2, again: 2, after: 1}
    assert [result.attempts for result in results] == [1, 1, 0, 2, 2, 1]
    history = await client.get_workflow_handle(f"toolweave-{results.id}").fetch_history()
    await Replayer(workflows=[BatchWorkflow]).replay_workflow(history)


async def test_a_worker_is_killed_while_a_batch_is_paused(spawn, durable, effects):
    first = spawn()
    paused = await durable.run([call("write", "a"), call("pay", "{{call:1}}"), call("write", "b")])
    first.kill()
    first.wait()
    resuming = asyncio.create_task(durable.resume(paused.id, {2: True}))
    spawn()
    assert outcomes(await resuming) == ["write a", "pay write a", "write b"]
    assert effects() == {"write a": 1, "pay write a": 1, "write b": 1}


async def test_a_worker_is_killed_while_it_asks_a_person(spawn, durable, effects, tmp_path):
    first = spawn(FLEET_ASKS="1")
    running = asyncio.create_task(durable.run([call("write", "a"), call("pay", "b")]))
    await until(lambda: effects()["asked 2"])
    first.kill()
    first.wait()
    (tmp_path / "go").touch()
    spawn(FLEET_ASKS="1")
    assert outcomes(await running) == ["write a", "pay b"]
    assert effects() == {"write a": 1, "asked 2": 2, "pay b": 1}


async def test_a_worker_that_is_told_to_stop_hands_on_what_it_safely_can(
    spawn, durable, effects, tmp_path
):
    first = spawn("--grace", "0.1")
    holder = asyncio.create_task(durable.run([call("write", "a", hold=True)]))
    await until(lambda: effects()["write a"])
    # This write waits in the worker for the other batch's claim, and so has not begun.
    calls = [call("write", "a"), call("read", "c", hold=True)]
    running = asyncio.create_task(durable.run(calls))
    await until(lambda: effects()["read c"])
    await asyncio.sleep(0.3)
    first.terminate()
    assert await asyncio.to_thread(first.wait, 30) == 0
    (tmp_path / "go").touch()
    spawn()
    assert outcomes(await holder) == ["outcome_unknown"]
    assert outcomes(await running) == ["write a", "read c"]
    assert effects() == {"write a": 2, "read c": 2}


async def test_claims_and_limits_hold_across_workers_through_redis(
    spawn, client, queue, tmp_path, request
):
    (tmp_path / "counter").write_text("0")
    for _ in range(2):
        spawn("--slots", "8", FLEET_REDIS=request.getfixturevalue("redis_server").url)
    logs = list(tmp_path.glob("worker-*.log"))
    await until(lambda: all("Serving 7 tools" in log.read_text() for log in logs))
    durable = TemporalOrchestrator(fleet.orchestrator, client, task_queue=queue)
    calls = [Call("", "increment"), Call("", "vendor")] * 2
    batches = await asyncio.gather(*(durable.run(calls) for _ in range(15)))
    assert len({result.value for batch in batches for result in batch if result.ok}) == 2
    assert all(result.ok for batch in batches for result in batch)
    assert (tmp_path / "counter").read_text() == "30"


async def test_serial_equivalence_with_the_redis_coordinator(request, queue):
    world = World()
    url = request.getfixturevalue("redis_server").url
    coordinator = RedisCoordinator(url, namespace=queue, lease=3)
    orchestrator = Orchestrator(world.tools(), approve=approve, coordinator=coordinator)
    for seed in range(100):
        world.reset()
        case = make_case(seed)
        assert (outcomes(await orchestrator.run(case)), world.cells) == serial(case).outcome, seed


@pytest.mark.parametrize("mistake", ["address", "namespace"])
def test_the_command_names_what_it_cannot_reach(temporal_address, free_port, mistake):
    address = f"127.0.0.1:{free_port()}" if mistake == "address" else temporal_address
    command = [sys.executable, "-m", "toolweave_harness", "worker", "--tools", fleet.__file__]
    command += ["--address", address, "--namespace", "absent"]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (ended.returncode, ended.stdout) == (2, "")
    assert f"cannot work for Temporal at {address}" in ended.stderr
    assert "Serving" not in ended.stderr and "Traceback" not in ended.stderr
    assert mistake == "address" or "absent" in ended.stderr


async def test_the_command_serves_secrets_only_if_told_to(spawn, tmp_path):
    (tmp_path / "vault.py").write_text(
        "from toolweave import tool\nkey = tool(lambda: 1, name='key', reads=[], sensitive=True)"
    )
    tools = ["--tools", "vault.py:key"]
    refused, _ = spawn(*tools), spawn(*tools, "--plaintext-secrets")
    assert await asyncio.to_thread(refused.wait, 60) == 2
    assert "--plaintext-secrets" in (tmp_path / "worker-0.log").read_text()
    await until(lambda: "Serving 1 tools" in (tmp_path / "worker-1.log").read_text())


async def test_a_batch_outlives_its_client(
    serve, temporal_address, queue, effects, monkeypatch, tmp_path
):
    script = f"""
import asyncio
from temporalio.client import Client
from toolweave import Call, Orchestrator
from toolweave_adapters.temporal import TemporalOrchestrator

async def main():
    client = await Client.connect({temporal_address!r})
    durable = TemporalOrchestrator(Orchestrator(), client, task_queue={queue!r})
    await durable.run([Call("", "write", dict(key="a", hold=True))] * 2, key={queue!r})

asyncio.run(main())
"""
    monkeypatch.chdir(tmp_path)
    async with serve(fleet.orchestrator) as durable:
        with subprocess.Popen([sys.executable, "-c", script]) as host:
            try:
                await until(lambda: effects()["write a"])
            finally:
                host.kill()
        (tmp_path / "go").touch()
        await until(lambda: effects()["write a"] == 2)
        results = await durable.run([call("write", "a", hold=True)] * 2, key=queue)
    assert outcomes(results) == ["write a"] * 2
    assert effects() == {"write a": 2}


async def test_a_worker_with_deps_a_codec_and_tracing(spawn, temporal_address, queue, tmp_path):
    options = ["--deps", f"{fleet.__file__}:deps", "--converter", f"{fleet.__file__}:converter"]
    worker = spawn(*options, "--trace", OTEL_TRACES_EXPORTER="console")
    client = await Client.connect(temporal_address, data_converter=fleet.converter)
    local = Orchestrator(fleet.orchestrator.tools.values(), tracer_provider=TracerProvider())
    durable = TemporalOrchestrator(local, client, task_queue=queue)
    paused = await durable.run([Call("", "whoami"), call("pay", "private")], caller="private")
    done = await durable.resume(paused.id, {2: Decision(True, "private")}, caller="private")
    assert outcomes(done) == ["the pool of private", "pay private"]
    history = await client.get_workflow_handle(f"toolweave-{done.id}").fetch_history()
    stored = b"".join(event.SerializeToString() for event in history.events)
    assert b"private" not in stored and b"private"[::-1] in stored
    worker.terminate()
    await asyncio.to_thread(worker.wait, 30)
    spans = (tmp_path / "worker-0.log").read_text()
    assert paused.trace_id in spans and "execute_tool whoami" in spans
