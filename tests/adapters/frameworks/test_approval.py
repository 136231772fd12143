"""Each framework's own approval, with calls before and behind the one that waits."""

import pytest

from adapters.frameworks.shop import DECLARE, Shop, append, code
from support.frameworks import FRAMEWORKS, Graph, Node, OpenAI
from toolweave import Orchestrator

pytestmark = [pytest.mark.anyio, pytest.mark.timeout(20)]


@pytest.fixture(params=FRAMEWORKS)
def framework_name(request):
    return request.param


async def test_approval_and_resume_repeat_no_write(framework):
    shop = Shop()
    app = framework(shop.tools, declare=DECLARE, ask=["refund"])
    paused = await app.run([append("x"), ("refund", {"order": 7, "cents": 5})])
    assert paused.asked == {2: {"order": 7, "cents": 5}}
    assert shop.log == []
    done = await app.resume({2: True})
    assert (done.asked, done.texts) == ({}, {1: "ok", 2: "refunded 5"})
    assert (shop.notes, shop.log) == ({"a": "x"}, ["refund 7 5"])


@pytest.mark.parametrize("cap", [None, 1])
async def test_what_is_approved_is_the_resolved_arguments(framework, cap):
    shop = Shop()
    app = framework(shop.tools, declare=DECLARE, ask=["refund"], cap=cap)
    refund = {"order": 7, "cents": "{{call:2.cents}}"}
    paused = await app.run([append("x"), ("get_order", {"order": 7}), ("refund", refund)])
    assert (shop.notes, shop.log) == ({"a": "x"}, ["get 7"])
    if framework is OpenAI:  # it binds an approval to the text that the model wrote
        assert not paused.asked
        assert code(paused.texts[3]) == "needs_approval"
        return
    assert paused.asked == {3: {"order": 7, "cents": 1250}}
    done = await app.resume({3: True})
    assert done.texts[3] == "refunded 1250"
    assert (shop.notes, shop.log) == ({"a": "x"}, ["get 7", "refund 7 1250"])


@pytest.mark.parametrize("yes", [True, False])
async def test_nothing_overtakes_a_call_that_waits_for_approval(framework, yes):
    shop = Shop()
    # Nothing tells the node beforehand that a tool will interrupt.
    shared = Orchestrator(serial_writes=issubclass(framework, Node))
    app = framework(shop.tools, declare=DECLARE, ask=["refund"], orchestrator=shared)
    calls = [("refund", {"order": 7, "cents": 5}), append("refunded!"), ("get_order", {"order": 7})]
    paused = await app.run(calls)
    assert list(paused.asked) == [1]
    assert (shop.notes, shop.log) == ({}, [])
    done = await app.resume({1: yes})
    assert sorted(done.texts) == [1, 2, 3]
    if issubclass(framework, Graph):
        assert shop.log == ["refund 7 5"] * yes + ["get 7"]
        assert shop.notes == ({"a": "refunded!"} if yes else {})
    else:  # these cannot leave a call open without asking about it
        assert (shop.notes, shop.log) == ({}, ["refund 7 5"] * yes)
        assert "waiting for approval" in done.texts[2] and "waiting for approval" in done.texts[3]


@pytest.mark.parametrize("cap", [None, 2])
async def test_approved_calls_keep_their_order(framework, cap):
    shop = Shop()
    app = framework(shop.tools, ask=["append"], cap=cap)
    outcome = await app.run([append(text) for text in "wxyz"])
    asked = []
    while outcome.asked:
        asked += outcome.asked
        outcome = await app.resume(dict.fromkeys(outcome.asked, True))
    assert asked == [1, 2, 3, 4]
    assert shop.notes == {"a": "wxyz"}


async def test_one_approval_does_not_answer_for_another(framework):
    shop = Shop()
    app = framework(shop.tools, declare=DECLARE, ask=["refund"])
    outcome = await app.run([("refund", {"order": n, "cents": 5}) for n in (1, 2)])
    while outcome.asked:
        outcome = await app.resume({n: n == 1 for n in outcome.asked})
    assert shop.log == ["refund 1 5"]
    assert sorted(outcome.texts) == [1, 2]


async def test_an_approved_write_does_not_follow_a_failed_one(framework):
    shop = Shop()
    app = framework(shop.tools, ask=["refund"], declare={"fail": {"writes": "order"}})
    outcome = await app.run([("fail", {}), ("refund", {"order": 7, "cents": 5})])
    if outcome.asked:
        outcome = await app.resume({2: True})
    assert shop.log == []
    assert "skipped" in outcome.texts[2]
