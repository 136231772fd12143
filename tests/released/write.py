"""Writes one file of each stored format into a new folder, with the toolweave that is imported.

A release's folder is written once, by that release, and never edited: it stands for what its users
have on disk. With `redis-server` and `temporal` on the path:

    PYTHONPATH=tests:benchmarks python -m released.write tests/released/VERSION
"""

import asyncio
import json
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from temporalio.client import Client

from peers.durable_server import temporal_server
from released import shop
from released.model import weather_model
from support.redis_server import RedisServer
from toolweave import Call, Decision, Limit, Orchestrator, SQLiteJournal, tool
from toolweave_adapters import AnthropicMessages
from toolweave_adapters.redis import RedisJournal
from toolweave_adapters.temporal import TemporalOrchestrator, create_worker
from toolweave_harness.recorder import record


def command(*words):
    subprocess.run([sys.executable, "-m", "toolweave_harness", *map(str, words)], check=True)


async def fill(journal):
    """Stores a finished batch and two paused turns, one of them partly decided. Gives their ids."""
    orchestrator = shop.orchestrator([], journal=journal)
    adapter = AnthropicMessages(orchestrator)
    await orchestrator.run(shop.FINISHING, key="turn-1", caller="ann", prompt="Note the payment.")
    paused = await adapter.run(shop.RESPONSE, caller="ann", prompt=shop.PROMPT)
    decided = await adapter.run(shop.RESPONSE, key="turn-3", caller="bo", prompt=shop.PROMPT)
    decisions = {(3, 0): Decision(True, by="cy"), (3, 1): Decision(False, "cy", "Too late.")}
    await adapter.resume(decided.results.id, decisions, caller="bo")
    return {"paused": paused.results.id, "partly decided": decided.results.id}


def write_sqlite(folder):
    path = folder / "journal.db"
    journal = SQLiteJournal(path)
    ids = asyncio.run(fill(journal))
    journal.close()
    command("audit", path, "-o", folder / "audit.jsonl")
    for extra in folder.glob("journal.db-*"):
        extra.unlink()
    return ids


def write_redis(folder):
    """Saved as the commands that rebuild the keys, since a dump file suits only some servers."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as data, RedisServer("redis-server", port, data) as server:
        ids = asyncio.run(fill(RedisJournal(server.url, namespace="released")))
        client, commands = server.client(), []
        for key in sorted(client.keys()):
            match client.type(key):
                case "string":
                    commands.append(["SET", key, client.get(key)])
                case "hash":
                    commands += [["HSET", key, *pair] for pair in client.hgetall(key).items()]
                case "zset":
                    members = client.zrange(key, 0, -1, withscores=True)
                    commands += [["ZADD", key, score, member] for member, score in members]
                case "stream":
                    for id, fields in client.xrange(key):
                        commands.append(["XADD", key, id, *sum(fields.items(), ())])
                case other:
                    raise ValueError(f"{key} is a {other}")
    (folder / "redis.jsonl").write_text("".join(json.dumps(one) + "\n" for one in commands))
    return ids


async def write_histories(folder, address):
    client = await Client.connect(address, identity="writer")
    local = shop.orchestrator([])
    adapter = AnthropicMessages(TemporalOrchestrator(local, client, plaintext_secrets=True))

    async def save(name, results):
        history = await client.get_workflow_handle(f"toolweave-{results.id}").fetch_history()
        events = ",\n".join(map(json.dumps, history.to_json_dict()["events"]))
        (folder / name).write_text(f'{{"events": [\n{events}\n]}}\n')

    async with create_worker(local, client, build_id="writer", plaintext_secrets=True):
        turn = await adapter.run(shop.RESPONSE, caller="ann", prompt=shop.PROMPT)
        await save("temporal-paused.json", turn.results)
        await adapter.resume(turn.results.id, shop.DECISIONS, caller="ann")
        await client.get_workflow_handle(f"toolweave-{turn.results.id}").result()
        await save("temporal-finished.json", turn.results)


async def write_recording(folder):
    @tool(reads=[], limit=Limit(rate=2, per=0.1))
    async def search(query: str) -> list[str]:
        await asyncio.sleep(0.01)
        return ["ann", "bo"]

    @tool(writes="user:{user}", confirm=False)
    async def greet(user: str) -> str:
        await asyncio.sleep(0.02)
        return user.title()

    orchestrator = Orchestrator([search, greet])
    with record(orchestrator, folder / "recording.jsonl"):
        await orchestrator.run([Call("", "search", {"query": f"q{n}"}) for n in range(6)])
        await asyncio.sleep(0.2)
        await orchestrator.run(
            [
                Call("", "search", {"query": "users"}),
                Call("", "greet", {"user": "{{call:1[each]}}"}),
                Call("", "greet", {"user": "ann"}),
                Call("", "greet", {"user": None}),
            ]
        )


def write_evaluation(folder):
    """A live run that stopped after two of its three questions."""
    city = {"type": "object", "properties": {"city": {"type": "string"}}}
    tools = [{"name": "weather.get", "description": "Today's weather.", "parameters": city}]
    cities = {"oslo": ["Oslo"], "both": ["Oslo", "Rome"], "fog": []}
    questions, answers = folder / "questions.jsonl", folder / "answers.jsonl"
    with questions.open("w") as asking, answers.open("w") as answering:
        for id, names in cities.items():
            calls = [{"name": "weather.get", "arguments": {"city": name}} for name in names]
            question = {"version": 1, "id": id, "prompt": f"{id}?", "tools": tools}
            print(json.dumps(question), file=asking)
            print(json.dumps({"version": 1, "id": id, "calls": calls}), file=answering)
    with weather_model([]) as endpoint:
        files = ["--answers", answers, "--predictions", folder / "predictions.jsonl"]
        command("eval", questions, *files, *endpoint, "--limit", 2)


def main(folder):
    folder.mkdir()
    ids = {"sqlite": write_sqlite(folder), "redis": write_redis(folder)}
    (folder / "batch-ids.json").write_text(json.dumps(ids, indent=2) + "\n")
    with temporal_server("temporal") as address:
        asyncio.run(write_histories(folder, address))
    asyncio.run(write_recording(folder))
    options = ["--clock", "virtual", "--only", "none", "--batches", 4]
    command("bench", "coding-edits", *options, "--save", folder / "saved-run.json")
    write_evaluation(folder)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
