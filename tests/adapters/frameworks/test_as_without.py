"""A drop-in changes when calls run and nothing else, and its options work in every framework."""

import asyncio
import contextvars
import json
import logging
import threading
import time

import pytest

from support.frameworks import FRAMEWORKS, OpenAI
from toolweave import Call, Decision, Orchestrator, ToolError, tool

pytestmark = [pytest.mark.anyio, pytest.mark.timeout(20)]

SOME = ["node", "node-saved-sync", "agent", "agent-sync", "pydantic-ai", "openai-agents"]


@pytest.fixture(params=SOME)
def framework(request):
    return FRAMEWORKS[request.param]


async def outcome(app, calls):
    try:
        return (await app.run(calls)).texts
    except Exception as error:
        return repr(error)


def double(n: int) -> int:
    return 2 * n


@pytest.mark.parametrize("declare", [None, {"*": {"writes": "key"}}])
async def test_what_the_framework_raises_is_raised_and_ends_the_turn(framework, declare):
    shipped = []

    def check() -> str:
        raise PermissionError("fraud hold")

    def ship() -> str:
        shipped.append(1)
        return "shipped"

    alone = await outcome(framework([check], woven=False), [("check", {})])
    ours = await outcome(framework([check, ship], declare=declare), [("check", {}), ("ship", {})])
    if framework is OpenAI:  # it answers, and goes on
        assert (ours[1], shipped) == (alone[1], [] if declare else [1])
    else:
        assert (ours, shipped) == (alone, [])
        assert "fraud hold" in ours


@pytest.mark.parametrize("declare", [None, {"double": {"reads": "number:{n}"}}])
@pytest.mark.parametrize("bad", [("double", {"n": "x"}), ("double", {}), ("no such", {})])
async def test_a_refusal_is_in_the_frameworks_words_and_skips_nothing(framework, declare, bad):
    calls = [bad, ("double", {"n": 2})]
    alone = await outcome(framework([double], woven=False), calls)
    assert await outcome(framework([double], declare=declare), calls) == alone
    assert alone[2] == "4"


async def test_a_value_is_read_as_it_was_when_its_call_ended(framework):
    cart = {"items": ["milk"]}

    async def show() -> dict:
        return cart

    def show_sync() -> dict:
        return cart

    def clear() -> str:
        cart["items"].clear()
        return "ok"

    reader = show_sync if getattr(framework, "sync", False) else show
    texts = (await framework([reader, clear]).run([(reader.__name__, {}), ("clear", {})])).texts
    assert "milk" in texts[1]


async def test_a_tool_sees_the_applications_context_variables(framework):
    user = contextvars.ContextVar("user")

    def whoami() -> str:
        return user.get()

    user.set("ann")
    assert (await framework([whoami]).run([("whoami", {})] * 2)).texts == {1: "ann", 2: "ann"}


async def test_drop_ins_without_an_orchestrator_exclude_each_other(framework):
    notes = [""]

    def append(text: str) -> str:
        before = notes[0]
        time.sleep(0.02)
        notes[0] = before + text
        return "ok"

    declare = {"append": {"writes": "note"}}
    apps = [kind([append], declare=declare) for kind in (framework, FRAMEWORKS["node"], OpenAI)]
    await asyncio.gather(*(app.run([("append", {"text": "x"})]) for app in apps))
    assert notes == ["xxx"]


async def test_without_references_arguments_are_plain_data(framework):
    def echo(text: str) -> str:
        return text

    calls = [("echo", {"text": "a"}), ("echo", {"text": "{{call:1}} {{call:"})]
    texts = (await framework([echo], references=False).run(calls)).texts
    assert texts[2] == "{{call:1}} {{call:"


async def test_an_escaped_reference_arrives_as_text(framework):
    def echo(text: str) -> str:
        return text

    written = {"text": "{{raw:call:1}}"}
    (direct,) = await Orchestrator([tool(echo, reads=[])]).run([Call("a", "echo", written)])
    assert (await framework([echo]).run([("echo", written)])).texts == {1: direct.value}
    assert direct.value == "{{call:1}}"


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


async def test_the_orchestrators_middleware_can_watch_change_and_refuse(framework):
    seen = []

    async def middleware(request, call_next):
        if request.arguments["n"] == 3:
            raise ToolError("Three is not allowed.")
        value = await call_next()
        seen.append((request.deps, str(value)))
        return "changed" if request.arguments["n"] == 2 else value

    app = framework([double], orchestrator=Orchestrator(middleware=[middleware]), deps={"db": 1})
    texts = (await app.run([("double", {"n": n}) for n in (1, 2, 3)])).texts
    assert (texts[1], texts[2]) == ("2", "changed") and "not allowed" in texts[3]
    assert seen == [({"db": 1}, "2"), ({"db": 1}, "4")]


async def test_the_arguments_that_an_approver_gives_are_those_that_run(framework):
    paid = []

    def pay(cents: int) -> str:
        paid.append(cents)
        return "paid"

    shared = Orchestrator(approve=lambda request: Decision(True, arguments={"cents": 5}))
    app = framework([pay], declare={"pay": {"confirm": True}}, orchestrator=shared)
    text = (await app.run([("pay", {"cents": 500})])).texts[1]
    assert paid == [5] and "paid" in text and "cents" in text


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
