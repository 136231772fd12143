"""What `declare` and the other options say holds in every framework."""

import json
import logging
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import wraps
from typing import Annotated

import pytest

from adapters.frameworks.shop import Shop, double
from support import sandbox_tools
from toolweave import Call, Depends, Orchestrator, tool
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

    with pytest.raises(ValueError, match="'close_account' has Depends for 'user'"):
        await framework([wrap(close_account)]).run([("close_account", {"user": "bob"})])
    assert users == []


async def test_such_a_tool_can_be_called_through_an_orchestrator(framework):
    inner = Orchestrator([tool(sandbox_tools.pid, read_only=True, sandbox=Workers(1))])

    def where() -> int:
        return inner.run_sync([Call("a", "pid", {})])[0].value

    outcome = await framework([where]).run([("where", {})])
    assert int(outcome.texts[1]) != os.getpid()
