"""The defaults that keep a local batch right and safe hold on Temporal's workers too."""

import asyncio
from typing import Annotated
from uuid import uuid4

import pytest
from pydantic import AfterValidator, BaseModel, Field, SecretStr
from temporalio.client import Client

from support import temporal_fleet as fleet
from support.serial_cases import outcomes
from toolweave import Call, Orchestrator, Sensitive, tool
from toolweave_adapters.temporal import TemporalOrchestrator, create_worker

pytestmark = pytest.mark.anyio


class Login(BaseModel):
    user: str
    password: SecretStr


@tool(reads=[])
async def echo(value: object = None):
    return value


@tool(reads=[], sensitive=True)
async def vault():
    return "opensesame"


@tool(writes="session")
async def log_in(login: Login):
    return len(login.password.get_secret_value())


@tool(reads=[])
async def unlock(pin: Sensitive): ...


@tool(reads=[])
async def account() -> Login: ...


@pytest.mark.parametrize("secretive", [vault, log_in, unlock, account])
async def test_a_tool_with_a_secret_needs_a_codec(client, temporal_address, secretive):
    local = Orchestrator([echo, secretive])
    for make in (TemporalOrchestrator, create_worker):
        with pytest.raises(ValueError, match=f"unencrypted: {secretive.name}. .* payload_codec"):
            make(local, client)
    encrypting = await Client.connect(temporal_address, data_converter=fleet.converter)
    assert secretive.name in TemporalOrchestrator(local, encrypting).tools


async def test_with_a_codec_no_secret_is_stored_or_shown(temporal_address, queue):
    client = await Client.connect(temporal_address, data_converter=fleet.converter)
    local = Orchestrator([vault, log_in])
    login = {"user": "ann", "password": "{{call:1}}"}
    async with create_worker(local, client, task_queue=queue):
        durable = TemporalOrchestrator(local, client, task_queue=queue)
        paused = await durable.run([Call("", "vault"), Call("", "log_in", {"login": login})])
        (request,) = paused.pending
        done = await durable.resume(request.batch_id, {request.key: True})
    assert request.masked["login"]["user"] == "ann"
    assert "opensesame" not in f"{request} {request.masked}"
    assert done[1].value == len("opensesame")
    history = await client.get_workflow_handle(f"toolweave-{done.id}").fetch_history()
    assert b"opensesame" not in b"".join(event.SerializeToString() for event in history.events)


@pytest.mark.parametrize("asked_by", ["pause", "callback"])
async def test_what_runs_is_what_was_shown(serve, asked_by):
    builds, shown = ["41"], []

    @tool(writes="prod")
    async def deploy(
        build: Annotated[str, AfterValidator(lambda name: builds[-1] if name == "last" else name)],
        ticket: Annotated[str, Field(default_factory=lambda: uuid4().hex)],
    ):
        return {"build": build, "ticket": ticket}

    async def approve(request):
        shown.append(dict(request.arguments))
        builds.append("42")
        return True

    local = Orchestrator([deploy], approve=approve if asked_by == "callback" else None)
    async with serve(local) as durable:
        results = await durable.run([Call("", "deploy", {"build": "last"})])
        for request in results.pending:
            results = await durable.resume(results.id, {request.key: await approve(request)})
    assert outcomes(results) == shown and shown[0]["build"] == "41"
    assert {one["resolved"]["ticket"] for one in await local.journal.audit()} == {
        shown[0]["ticket"]
    }


async def test_references_can_be_switched_off_and_stay_off_after_a_pause(serve):
    calls = [Call("", "echo", {"value": 1}), Call("", "say", {"value": "{{call:1}}"})]
    async with serve([echo, tool(echo, name="say", confirm=True)]) as durable:
        paused = await durable.run(calls, references=False)
        assert outcomes(await durable.resume(paused.id, {2: True})) == [1, "{{call:1}}"]


async def test_nulls_and_a_missing_data_key_do_not_bind_to_something_else(serve):
    @tool(reads=[])
    async def find() -> dict:
        return {"id": None, "names": ["a", "b"]}

    @tool(reads=[])
    async def sessions(user: str = "*"):
        return user

    calls = [
        Call("", "find"),
        Call("", "sessions", {"user": "{{call:1.id}}"}),
        Call("", "echo", {"value": "Dear {{call:1.id}}"}),
        Call("", "echo", {"value": "{{call:1.data}}"}),
        Call("", "echo", {"value": "{{call:1.id}}"}),
        Call("", "sessions", {"user": "{{call:1.names[each]}}"}),
        Call("", "echo", {"value": "{{call:6.data}} {{raw:call:6}}"}),
    ]
    async with serve([find, sessions, echo]) as durable:
        results = await durable.run(calls)
    invalid = ["invalid_reference"] * 3
    assert outcomes(results)[1:] == [*invalid, None, ["a", "b"], '["a","b"] {{call:6}}']


async def test_untrusted_content_makes_calls_ask(serve):
    @tool(reads=[], untrusted=True)
    async def mail():
        return "their-page"

    @tool(reads=[])
    async def fetch(page: str, key: str):
        raise AssertionError("it ran unasked")

    send = tool(echo, name="send", reads=[], writes="mail", confirm=False)
    leak = Call("", "fetch", {"page": "{{call:1}}", "key": "{{call:2}}"})
    async with serve([mail, vault, fetch, send], plaintext_secrets=True) as durable:
        leaking = await durable.run([Call("", "mail"), Call("", "vault"), leak])
        distrusted = await durable.run([Call("", "send"), Call("", "vault")], untrusted=True)
        trusted = await durable.run([Call("", "send")])
    (request,) = leaking.pending
    assert (request.position, request.untrusted, request.read_only) == (3, ("mail",), True)
    assert request.masked["page"] == "their-page" and "opensesame" not in str(request.masked)
    assert outcomes(distrusted) == ["needs_approval", "permission_denied"]
    assert outcomes(trusted) == [None]


async def test_spellings_of_one_key_keep_their_order(serve):
    log = []

    @tool(writes="table:{name}", confirm=False)
    async def change(name: str, seconds: float = 0):
        await asyncio.sleep(seconds)
        log.append(name)

    calls = [
        Call("", "echo", {"value": " USERS"}),
        Call("", "change", {"name": "Users", "seconds": 0.3}),
        Call("", "change", {"name": "users", "seconds": 0.1}),
        Call("", "change", {"name": "{{call:1}}"}),
    ]
    async with serve([echo, change]) as durable:
        results = await durable.run(calls)
    assert log == ["Users", "users", " USERS"]
    assert results[2].waited["claims"] > 0 and results[3].waited["claims"] > 0


async def test_a_batch_in_format_1_keeps_its_keys_as_spelled(serve, client, monkeypatch):
    """Its history may hold such keys, and a folded one that came later would not meet them."""
    monkeypatch.setattr("toolweave_adapters.temporal._connection.VERSION", 1)
    change = tool(echo, name="change", reads=[], writes="table:{value}", confirm=False)
    calls = [Call("", "change", {"value": value}) for value in ("Users", "{{call:1}}")]
    async with serve([change]) as durable:
        results = await durable.run(calls)
    history = await client.get_workflow_handle(f"toolweave-{results.id}").fetch_history()
    stored = b"".join(event.SerializeToString() for event in history.events)
    assert stored.count(b'["table","Users"]') == 3 and b"users" not in stored
