"""What runs is what a person was shown, or what they changed it to."""

import json
import uuid
from typing import Annotated

import pytest
from pydantic import AfterValidator, BaseModel, Field, SecretStr

from support.batches import calls, codes
from toolweave import Caller, Decision, Orchestrator, Sensitive, tool

pytestmark = pytest.mark.anyio


async def test_the_value_that_was_shown_runs_though_validation_now_gives_another():
    builds, ran = ["build-41"], []
    latest = AfterValidator(lambda name: builds[-1] if name == "latest" else name)

    def deploy(build: Annotated[str, latest], id: uuid.UUID = Field(default_factory=uuid.uuid4)):  # noqa: B008
        ran.append({"build": build, "id": id})

    orchestrator = Orchestrator([tool(deploy, writes="prod:{build}")])
    paused = await orchestrator.run(calls(("deploy", {"build": "latest"})))
    builds.append("build-42")
    await orchestrator.resume(paused.id, {1: True})
    assert ran == [paused.pending[0].arguments] and ran[0]["build"] == "build-41"


async def test_a_value_that_cannot_be_had_again_is_denied():
    rate = [2]

    def pay(cents: Annotated[int, AfterValidator(lambda euros: euros * rate[0])]): ...

    orchestrator = Orchestrator([tool(pay, writes="k")])
    paused = await orchestrator.run(calls(("pay", {"cents": 5})))
    rate[0] = 3
    assert codes(await orchestrator.resume(paused.id, {1: True})) == ["denied"]


class Line(BaseModel):
    cents: int


def till(**options):
    ran = []

    def refund(order: str, cents: int, pin: SecretStr, line: Line | None = None) -> int:
        ran.append((order, cents, pin.get_secret_value()))
        return cents

    def policy(request):
        return "deny" if request.arguments["order"] == "barred" else "allow"

    return Orchestrator([tool(refund, writes="order:{order}")], policy=policy, **options), ran


REFUND = calls(("refund", {"order": "7", "cents": 900, "pin": "hunter2", "line": {"cents": 1}}))


@pytest.mark.parametrize("pausing", [False, True])
@pytest.mark.parametrize(
    ("change", "code"),
    [
        ({"cents": 100}, "ok"),
        ({"cents": "many"}, "invalid_arguments"),
        ({"order": "barred"}, "permission_denied"),
        ({"pin": "**********x"}, "invalid_arguments"),
    ],
)
async def test_changed_arguments_are_checked_afresh(pausing, change, code):
    def approve(request):
        return Decision(True, "bo", arguments={**request.arguments, **change})

    orchestrator, ran = till(approve=None if pausing else approve)
    results = await orchestrator.run(REFUND)
    if pausing:
        results = await orchestrator.resume(results.id, {1: approve(results.pending[0])})
    assert codes(results) == [code] and "changed its arguments" in results[0].note
    assert ran == ([("7", 100, "hunter2")] if code == "ok" else [])
    record = (await orchestrator.journal.audit())[-1]
    assert record["proposed"]["cents"] == 900 and "hunter2" not in f"{record} {results[0].note}"
    if code == "ok":
        assert record["resolved"]["cents"] == 100 and '"cents": 100' in results[0].note
    assert "hunter2" not in str(await orchestrator.journal.load(results.id))


async def test_changing_a_models_field_in_place_runs_nothing():
    def approve(request):
        request.arguments["line"].cents = 2
        return True

    orchestrator, ran = till(approve=approve)
    assert (codes(await orchestrator.run(REFUND)), ran) == (["denied"], [])


async def test_a_request_is_plain_data_with_its_secrets_masked_for_show():
    (request,) = (await till()[0].run(REFUND, deps=object())).pending
    masked = {"order": "7", "cents": 900, "pin": "**********", "line": {"cents": 1}}
    assert json.loads(json.dumps(request.masked)) == masked
    assert (request.key, request.deps) == (1, None) and "hunter2" not in repr(request)


async def test_pending_lists_what_waits_in_the_journal(open_journal):
    def host():
        return till(journal=open_journal())[0]

    ann, bo = Caller("ann", tenant="acme"), "bo"
    first, second = await host().run(REFUND, caller=ann), await host().run(REFUND, caller=bo)
    assert {one.batch_id for one in await host().pending()} == {first.id, second.id}
    (request,) = await host().pending(ann)
    assert (request.masked, request.caller) == (first.pending[0].masked, ann)
    assert (await host().resume(request.batch_id, {request.key: True}, caller=ann))[0].ok
    assert [(one.batch_id, one.caller) for one in await host().pending()] == [(second.id, "bo")]


def mailroom():
    def send(to: str, body: str = "", token: Sensitive = "") -> None: ...

    def fetch(url: str, headers: dict[str, str] | None = None) -> None: ...

    return Orchestrator(
        [
            tool(lambda: "https://example.invalid/", name="mail", reads=[], untrusted=True),
            tool(lambda: "key-123", name="vault", reads=[], sensitive=True),
            tool(fetch, reads=[]),
            tool(send, writes="out:{to}", confirm=False),
            tool(send, name="note", writes="notes:", confirm=False, confirm_untrusted=False),
        ]
    )


@pytest.mark.parametrize(
    ("last", "asks"),
    [
        (("fetch", {"url": "{{call:1}}", "headers": {"key": "{{call:2}}"}}), True),
        (("fetch", {"url": "{{call:1}}"}), False),
        (("fetch", {"url": "https://ours.invalid/", "headers": {"key": "{{call:2}}"}}), False),
        (("send", {"to": "ann", "body": "It is {{call:2}}"}), True),
        (("send", {"to": "ann", "token": "{{call:2}}"}), False),
        (("note", {"to": "{{call:1}}"}), True),
    ],
)
async def test_where_data_came_from_decides_whether_a_call_asks(last, asks):
    results = await mailroom().run(calls("mail", "vault", last))
    assert codes(results)[-1] == ("needs_approval" if asks else "ok")


async def test_in_an_untrusted_conversation_writes_ask_unless_their_tool_opts_out():
    batch = calls(("note", {"to": "a"}), ("send", {"to": "a"}), ("note", {"to": "b"}))
    orchestrator = mailroom()
    paused = await orchestrator.run(batch, untrusted=True)
    assert codes(paused) == ["ok", "needs_approval", "skipped"]
    assert codes(await orchestrator.resume(paused.id, {2: True})) == ["ok"] * 3
