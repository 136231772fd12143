"""What `declare` and the other options say holds in every framework."""

import json
import logging
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import date
from decimal import Decimal
from functools import wraps
from typing import Annotated

import pytest
from pydantic import BaseModel, Field

from adapters.frameworks.shop import Shop, double
from support import sandbox_tools
from toolweave import Call, Depends, Limit, Orchestrator, Sensitive, tool
from toolweave_adapters.sandbox import Workers

pytestmark = [pytest.mark.anyio, pytest.mark.timeout(20)]


async def test_undeclared_tools_are_named_once(framework, caplog):
    def save() -> None: ...

    def wipe() -> None: ...

    def look() -> None: ...

    app = framework([double, save, wipe, look], declare={"look": {"reads": []}, "wipe": {}})
    with caplog.at_level(logging.WARNING):
        await app.run([("double", {"n": 1})])
    (notice,) = (one.getMessage() for one in caplog.records)
    assert "touch: double, save." in notice
    assert "declare={'double': {'read_only': True}}" in notice


async def test_read_only_can_depend_on_the_arguments(framework):
    together, log = threading.Barrier(2), []

    def git(command: str) -> str:
        if command == "status":
            together.wait(5)
            time.sleep(0.02)
        log.append(command)
        return "ok"

    declare = {"git": {"writes": "repo", "read_only": lambda command: command == "status"}}
    calls = [("git", {"command": one}) for one in ("status", "status", "commit")]
    await framework([git], declare=declare).run(calls)
    assert log == ["status", "status", "commit"]


@pytest.mark.parametrize("code", [0, 1])
async def test_a_failed_precondition_skips_later_writes(framework, code):
    commits = []

    def run_tests() -> dict:
        time.sleep(0.02)
        return {"exit": code, "log": "3 tests ran"}

    def commit() -> str:
        commits.append(1)
        return "committed"

    declare = {
        "run_tests": {"reads": "src", "precondition": True, "failed": lambda value: value["exit"]},
        "commit": {"writes": "history"},
    }
    app = framework([run_tests, commit], declare=declare)
    texts = (await app.run([("run_tests", {}), ("commit", {})])).texts
    assert "3 tests ran" in texts[1] and ("tool_error" in texts[1]) == bool(code)
    assert commits == [1] * (not code)


async def test_a_hedged_read_gives_the_first_value(framework):
    tries, release = [], threading.Event()

    def slow() -> str:
        tries.append(1)
        if len(tries) == 1:
            release.wait(5)
        return "late" if release.is_set() else "early"

    threading.Timer(0.3, release.set).start()
    app = framework([slow], declare={"slow": {"reads": [], "hedge": 0.02}})
    assert (await app.run([("slow", {})])).texts == {1: "early"}


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        ({"reed_*": {"reads": []}}, r"'reed_\*' matches no tool"),
        ({"read": {"reads": "note:{nome}"}}, "'nome', which is not a parameter"),
        ({"refund": {"confirm": True}}, "nobody could answer"),
        ({"refund": {"name": "other"}}, "cannot have name="),
    ],
)
async def test_a_wrong_declaration_is_an_error(framework, declare, message):
    with pytest.raises(ValueError, match=message):
        await framework(Shop().tools, declare=declare).run([])


@pytest.mark.parametrize(
    "options",
    [
        {"references": "no"},
        {"orchestrator": []},
        {"caller": "ann"},
        {"declare": {"*": {"reads": 1}}},
    ],
    ids=json.dumps,
)
async def test_an_option_of_the_wrong_type_is_refused(framework, options):
    with pytest.raises(TypeError, match=next(iter(options))):
        await framework([double], **options).run([])


def decorated(inner):
    @wraps(inner)
    def wrapper(*arguments, **named):
        return inner(*arguments, **named)

    return wrapper


@pytest.mark.parametrize("wrap", [lambda inner: inner, decorated], ids=["bare", "decorated"])
@pytest.mark.parametrize("option", ["sandbox", "thread"])
async def test_a_tool_that_must_run_elsewhere_is_refused(framework, tmp_path, option, wrap):
    place = Workers(1) if option == "sandbox" else ThreadPoolExecutor(1)
    write = wrap(tool(sandbox_tools.write, confirm=False, **{option: place}))
    with pytest.raises(ValueError, match=f"'write' has {option}="):
        await framework([write]).run([("write", {"path": str(tmp_path / "out")})])
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("wrap", [lambda inner: inner, tool], ids=["function", "tool"])
async def test_the_model_cannot_fill_a_dependency(framework, wrap):
    users = []

    def close_account(user: Annotated[str, Depends(lambda: "ann")]) -> None:
        users.append(user)

    with pytest.raises(ValueError, match="takes Depends or a Context as 'user'"):
        await framework([wrap(close_account)]).run([("close_account", {"user": "bob"})])
    assert users == []


async def test_such_a_tool_can_be_called_through_an_orchestrator(framework):
    inner = Orchestrator([tool(sandbox_tools.pid, read_only=True, sandbox=Workers(1))])

    def where() -> int:
        return inner.run_sync([Call("a", "pid", {})])[0].value

    outcome = await framework([where]).run([("where", {})])
    assert int(outcome.texts[1]) != os.getpid()


@pytest.mark.parametrize("framework_name", ["node", "agent", "pydantic-ai", "openai-agents"])
async def test_an_async_tool_is_awaited(framework):
    saved = []

    @tool(writes="note:{name}", confirm=False)
    async def save(name: str) -> str:
        saved.append(name)
        return "saved"

    outcome = await framework([save]).run([("save", {"name": "a"})])
    assert (outcome.texts, saved) == ({1: "saved"}, ["a"])


async def test_the_schema_of_a_tool_holds(framework):
    schema = {"properties": {"cents": {"type": "integer", "maximum": 500}}}

    @tool(writes="order", confirm=False, schema=schema)
    def refund(cents: int) -> int:
        return cents

    outcome = await framework([refund]).run([("refund", {"cents": n}) for n in (500, 501)])
    assert outcome.texts[1] == "500"
    assert "maximum of 500" in outcome.texts[2]


class Purge(BaseModel):
    dry_run: bool


def is_harmless(request):
    return "how" not in request.arguments or request.arguments["how"]["dry_run"]


async def refuse_real_purges(request, call_next):
    if not is_harmless(request):
        raise PermissionError
    return await call_next()


RULES = {
    "read_only": ({"read_only": lambda how: how["dry_run"]}, {"read_only": True}),
    "confirm": ({"confirm": lambda how: not how["dry_run"]}, {"approve": lambda request: False}),
    "cost": ({"limit": Limit(rate=100, cost=lambda how: 0 if how["dry_run"] else 101)}, {}),
    "policy": ({}, {"policy": lambda request: "allow" if is_harmless(request) else "deny"}),
    "middleware": ({}, {"middleware": [refuse_real_purges]}),
}


@pytest.mark.parametrize(("options", "settings"), RULES.values(), ids=RULES)
async def test_a_rule_judges_the_arguments_that_the_tool_gets(framework, options, settings):
    """A framework reads each of the first four as False, and Python takes the text for true."""
    made = []

    def purge(how: Purge, limit: int = None) -> None:  # noqa: RUF013
        made.append(how.dry_run)

    def answer() -> str:
        return "no"

    declare = {"purge": options, "answer": {"reads": []}}
    app = framework([purge, answer], declare=declare, orchestrator=Orchestrator(**settings))
    for written in ("false", "no", "0", "{{call:1}}", "true", True):
        await app.run([("answer", {}), ("purge", {"how": {"dry_run": written}})])
    assert made == [True, True]


class Part(BaseModel):
    made_by: str = Field(alias="madeBy")
    parts: list["Part"]


async def test_a_rule_lets_through_whatever_fits_the_schema(framework):
    got = []

    def order(part: Part, due: date, price: Decimal, code: int | str, size: tuple[int, str]):
        got.append((part.parts[0].made_by, due, price, code, size))

    orchestrator = Orchestrator(policy=lambda request: "allow")
    app = framework([order], declare={"order": {"reads": []}}, orchestrator=orchestrator)
    part = {"madeBy": "a", "parts": [{"madeBy": "b", "parts": []}]}
    plain = {"due": "2024-02-29", "price": "1.10", "code": "7", "size": [2, "m"]}
    await app.run([("order", {"part": part, **plain})])
    assert got == [("b", date(2024, 2, 29), Decimal("1.10"), "7", (2, "m"))]


async def test_a_person_is_not_asked_about_a_call_with_an_argument_left_out(framework):
    asked, closed = [], []

    def close(account: int) -> None:
        closed.append(account)

    def approve(request):
        asked.append(dict(request.arguments))
        return True

    declare = {"close": {"writes": "account:{account}", "confirm": True}}
    app = framework([close], declare=declare, orchestrator=Orchestrator(approve=approve))
    for written in ("07", "7"):
        await app.run([("close", {"account": written})])
    assert (asked, closed) == ([{"account": 7}], [7])


async def test_an_approver_is_shown_nested_arguments(framework):
    asked = []

    def tag(names: list[str], how: Purge) -> str:
        return "tagged"

    def approve(request):
        asked.append(request.arguments)
        return True

    orchestrator = Orchestrator(approve=approve)
    app = framework([tag], declare={"tag": {"confirm": True}}, orchestrator=orchestrator)
    arguments = {"names": ["a"], "how": {"dry_run": True}}
    assert (await app.run([("tag", arguments)])).texts == {1: "tagged"}
    assert asked == [arguments]


async def test_a_secret_in_the_type_of_a_value_is_masked_and_not_passed_on_unasked(framework):
    posted = []

    def mint() -> Annotated[str, Sensitive]:
        return "open-sesame"

    def post(text: str) -> None:
        posted.append(text)

    orchestrator = Orchestrator()
    declare = {"mint": {"writes": "keys"}, "post": {"writes": "forum"}}
    app = framework([mint, post], declare=declare, orchestrator=orchestrator)
    await app.run([("mint", {}), ("post", {"text": "{{call:1}}"})])
    records = [record async for record in orchestrator.journal.records()]
    assert records and "open-sesame" not in str(records)
    assert posted == []
