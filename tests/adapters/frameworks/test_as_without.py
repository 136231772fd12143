"""A drop-in changes when calls run and nothing else."""

import contextvars

import pytest

from adapters.frameworks.shop import double
from support.frameworks import OpenAI

pytestmark = [pytest.mark.anyio, pytest.mark.timeout(20)]


async def outcome(app, calls):
    try:
        return (await app.run(calls)).texts
    except Exception as error:
        return repr(error)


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
