import itertools
import json
from typing import Annotated

import anyio
import pytest
import structlog
from pydantic import BaseModel, SecretStr

from support.batches import calls, codes, sleeper, starts
from support.virtual_time import virtual
from toolweave import Caller, Decision, Orchestrator, Sensitive, ToolError, tool

NO = {"confirm": False}
QUICK = {"seconds": 0}


def shop(**options):
    ran = []

    def make(name, **declared):
        async def run(x: object = 1):
            ran.append(name)
            return x

        return tool(run, name=name, **declared)

    tools = [
        make("look", reads="order", tags="safe"),
        make("fetch", reads=[], untrusted=True),
        make("refund", writes="order", scopes="pay"),
        make("small", writes="order", confirm=lambda x: x > 10),
        make("mail", writes=[], **NO),
        make("salaries", reads=[], sensitive=True),
    ]
    return Orchestrator(tools, **options), ran


PAYER = Caller("ann", scopes={"pay"})


@pytest.mark.parametrize(
    ("caller", "allowed"),
    [
        (PAYER, True),
        ({"id": "bo", "scopes": "read pay"}, True),
        ({"id": "bo", "scopes": "payroll"}, False),
        ({"id": "bo", "scopes": 5}, False),
        ("ann", False),
        (None, False),
    ],
)
def test_scopes(caller, allowed):
    orchestrator, ran = shop(approve=lambda request: True)
    results = orchestrator.run_sync(calls("refund"), caller=caller)
    assert (codes(results), ran) == (
        (["ok"], ["refund"]) if allowed else (["permission_denied"], [])
    )


def test_read_only_mode_subsets_and_withheld_tools():
    for settings, options, offered in [
        ({"read_only": True}, {}, ["look", "fetch", "salaries"]),
        ({}, {"only": ["safe", "fetch"]}, ["look", "fetch"]),
        ({"read_only": True}, {"untrusted": True}, ["look", "fetch"]),
    ]:
        orchestrator, ran = shop(**settings)
        assert [one.name for one in orchestrator.offered(**options)] == offered
        results = orchestrator.run_sync(calls(*orchestrator.tools), caller=PAYER, **options)
        assert sorted(ran) == sorted(offered)
        assert set(codes(results)) == {"ok", "permission_denied"}
    with pytest.raises(ValueError, match="sfae"):
        orchestrator.offered(only=["sfae"])


async def by_amount(request):
    return {1: "allow", 2: ("deny", "Not on Sundays."), 3: ("ask", "Large."), 4: True}[
        request.arguments["x"]
    ]


@pytest.mark.parametrize(
    ("x", "code"),
    [
        (1, "ok"),
        (2, "permission_denied"),
        (3, "needs_approval"),
        *((n, "permission_denied") for n in (4, 5)),
    ],
)
def test_a_policy_sees_resolved_arguments_and_fails_closed(x, code):
    async def policy(request):
        return "allow" if request.read_only else await by_amount(request)

    orchestrator, _ = shop(policy=policy)
    results = orchestrator.run_sync(calls(("look", {"x": x}), ("mail", {"x": "{{call:1}}"})))
    assert codes(results) == ["ok", code]


def test_allow_does_not_waive_a_tools_own_approval():
    orchestrator, _ = shop(policy=lambda request: "allow")
    assert codes(orchestrator.run_sync(calls("refund"), caller=PAYER)) == ["needs_approval"]


@virtual
async def test_only_writes_that_the_policy_asks_about_stand_alone():
    def policy(request):
        return "ask" if request.arguments["key"] == "big" else "allow"

    async def approve(request):
        return True

    orchestrator = Orchestrator(
        [sleeper("w", writes="k:{key}", **NO)], policy=policy, approve=approve
    )
    batch = calls(*(("w", {"key": key}) for key in ("a", "b", "big", "c", "d")))
    assert starts(await orchestrator.run(batch)) == [0, 0, 1, 2, 2]


@pytest.mark.parametrize(
    "approve",
    [lambda r: False, lambda r: "no", lambda r: None, lambda r: 1 / 0, lambda r: Decision(False)],
)
def test_nothing_but_a_yes_approves(approve):
    orchestrator, ran = shop(approve=approve)
    results = orchestrator.run_sync(calls("refund", "mail", "look"), caller=PAYER)
    assert (codes(results), ran) == (["denied", "skipped", "ok"], ["look"])


def test_the_approver_sees_the_final_arguments_and_cannot_change_them():
    def approve(request):
        with pytest.raises(TypeError, match="in place"):
            request.arguments["x"].append("changed")
        with pytest.raises(TypeError, match="in place"):
            request.arguments["x"] = 1
        return Decision(request.arguments == {"x": [5]})

    orchestrator, _ = shop(approve=approve)
    batch = calls(("look", {"x": [5]}), ("refund", {"x": "{{call:1}}"}))
    assert orchestrator.run_sync(batch, caller=PAYER)[1].value == [5]


def test_a_predicate_waives_approval_and_one_that_raises_does_not():
    orchestrator, _ = shop()
    for x, code in [(5, "ok"), (50, "needs_approval"), ("text", "needs_approval")]:
        assert codes(orchestrator.run_sync(calls(("small", {"x": x})))) == [code]


def test_under_every_ordering_nothing_that_needs_approval_runs_without_it():
    specs = {
        "fetch": {"x": [1]},
        "look": {"x": "{{call:fetch}}"},
        "mail": {"x": "{{call:look[each]}}"},
        "refund": {},
        "small": {"x": 50},
        "salaries": {},
    }
    for approve in (None, lambda request: False):
        orchestrator, ran = shop(approve=approve)
        for order in itertools.permutations(specs):
            batch = calls(*((name, specs[name]) for name in order))
            for call in batch:
                call.id = call.name
            orchestrator.run_sync(batch, caller=PAYER)
        assert set(ran) == {"fetch", "look", "salaries"}


def test_the_untrusted_mark_follows_references_to_a_write():
    orchestrator, _ = shop()
    batch = calls("fetch", "mail", ("look", {"x": "{{call:1}}"}), ("mail", {"x": "a {{call:3}}"}))
    results = orchestrator.run_sync(batch)
    assert codes(results) == ["ok", "ok", "ok", "needs_approval"]
    assert [result.untrusted for result in results[:3]] == [("fetch",), (), ("fetch",)]
    assert "untrusted data from fetch" in results.pending[0].reason


@pytest.mark.anyio
async def test_a_pause_lists_every_known_request_and_resume_finishes_the_batch():
    orchestrator, ran = shop()
    batch = calls("look", "refund", "mail", ("refund", {"x": 2}), ("refund", {"x": "{{call:2}}"}))
    results = await orchestrator.run(batch, caller=PAYER)
    assert codes(results) == ["ok", "needs_approval", "skipped", "needs_approval", "skipped"]
    assert [(one.position, one.arguments) for one in results.pending] == [
        (2, {"x": 1}),
        (4, {"x": 2}),
    ]
    with pytest.raises(PermissionError):
        await orchestrator.resume(results.id, {2: True}, caller="eve")
    no = Decision(False, by="bo", message="Once is enough.")
    results = await orchestrator.resume(results.id, {2: True, 4: no}, caller=PAYER)
    assert codes(results) == ["ok", "ok", "ok", "denied", "needs_approval"]
    assert "Once is enough." in results[3].error.message
    results = await orchestrator.resume(results.id, {5: True}, caller=PAYER)
    assert (results.pending, ran) == ((), ["look", "refund", "mail", "refund"])


class Card(BaseModel):
    number: Sensitive
    pin: Annotated[int, Sensitive]


@tool(**NO)
async def pay(card: Card, password: SecretStr, note: str = ""):
    raise ToolError(f"refused {card.number} {card.pin} {password.get_secret_value()!r}")


@tool(reads=[], sensitive=True)
async def vault():
    return {"code": "s3cret-code"}


@tool(**NO)
async def use(text: str):
    raise ValueError(text)


@pytest.mark.parametrize("name", ["pay", "pya"])
@pytest.mark.parametrize("extra", [{}, {"pasword": "s3cret-typo"}, {"note": "s3cret-card"}])
def test_secrets_reach_no_error_log_or_record(name, extra):
    card = {"number": "s3cret-card", "pin": 987654}
    first = (name, {"card": json.dumps(card), "password": "s3cret\npass", **extra})
    orchestrator = Orchestrator([pay, vault, use])
    with structlog.testing.capture_logs() as logs:
        results = [
            *orchestrator.run_sync(calls(first)),
            *orchestrator.run_sync(calls("vault", ("use", {"text": "is {{call:1.code}}"}))),
        ]
    structlog.reset_defaults()
    records = anyio.run(orchestrator.journal.audit)
    assert len(records) == 2 and logs
    everything = repr([logs, records, [result.error for result in results]])
    assert "s3cret" not in everything
    assert "987654" not in everything


def test_nothing_is_printed(capfd):
    Orchestrator([use]).run_sync(calls(("use", {"text": "x"}), "nope"))
    assert capfd.readouterr() == ("", "")


@pytest.mark.anyio
async def test_an_id_cannot_pass_for_another_callers_id_and_tenant():
    orchestrator, _ = shop()
    paused = await orchestrator.run(calls(("small", {"x": 50})), caller=Caller("a", tenant="b"))
    with pytest.raises(PermissionError):
        await orchestrator.resume(paused.id, {1: True}, caller="a (tenant b)")
