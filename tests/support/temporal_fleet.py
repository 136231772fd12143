"""Tools for workers in other processes. Their effects are lines in a file."""

import asyncio
import os
from pathlib import Path

from temporalio.api.common.v1 import Payload
from temporalio.converter import DataConverter, PayloadCodec

from toolweave import Context, Limit, Orchestrator, tool


def note(line):
    with open("effects", "a") as effects:
        effects.write(f"{line}\n")


async def work(name, hold):
    note(name)
    while hold and not Path("go").exists():
        await asyncio.sleep(0.02)
    return name


@tool(reads="{key}")
async def read(key: str, hold: bool = False):
    return await work(f"read {key}", hold)


@tool(writes="{key}", confirm=False)
async def write(key: str, hold: bool = False):
    return await work(f"write {key}", hold)


@tool(writes="{key}", confirm=False, idempotent=True)
async def put(key: str, context: Context, hold: bool = False):
    return await work(f"put {key} {context.idempotency_key}", hold), context.attempt


@tool(writes="{key}")
async def pay(key: str):
    return await work(f"pay {key}", False)


@tool(writes="counter", confirm=False)
async def increment():
    before = int(Path("counter").read_text())
    await asyncio.sleep(0.02)
    Path("counter").write_text(str(before + 1))
    return os.getpid()


@tool(reads=[], limit=Limit(concurrency=1, name="vendor"))
async def vendor():
    Path("busy").mkdir()  # fails if another call is inside
    await asyncio.sleep(0.02)
    Path("busy").rmdir()
    return os.getpid()


@tool(reads=[])
def whoami(context: Context):
    return context.deps


def deps(caller):
    return f"the pool of {caller}"


class Reverse(PayloadCodec):
    async def encode(self, payloads):
        return [Payload(data=one.SerializeToString()[::-1]) for one in payloads]

    async def decode(self, payloads):
        return [Payload.FromString(one.data[::-1]) for one in payloads]


converter = DataConverter(payload_codec=Reverse())


async def approve(request):
    return bool(await work(f"asked {request.position}", True))


def coordinator():
    if url := os.environ.get("FLEET_REDIS"):
        from toolweave_adapters.redis import RedisCoordinator

        return RedisCoordinator(url, namespace=Path.cwd().name, lease=3)


orchestrator = Orchestrator(
    [read, write, put, pay, increment, vendor, whoami],
    approve=approve if os.environ.get("FLEET_ASKS") else None,
    coordinator=coordinator(),
)
