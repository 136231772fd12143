"""What `state` and `reset` show of tools whose data is in memory."""

import itertools

import pytest

from toolweave import Call, tool
from toolweave_harness.check import check_sync

data = {}
HOOKS = {"reset": data.clear, "state": lambda: data}


def put(name: str, value: int) -> None:
    data[name] = value


def get(name: str) -> int:
    return data.get(name, 0)


PUT, GET = tool(put, writes="n:{name}", confirm=False), tool(get, reads="n:{name}")


def putting(name, value):
    return "put", {"name": name, "value": value}


def test_right_keys_give_no_finding(checked):
    calls = putting("a", 1), putting("b", 2), ("get", {"name": "a"}), putting("a", 3)
    report = checked([PUT, GET], *calls, **HOOKS)
    assert (report.findings, report.pairs) == ([], 3)


def test_it_names_the_pair_among_others_though_a_later_write_hides_the_difference(checked):
    by_value = tool(put, writes="n:{value}", confirm=False)
    wipe = tool(lambda: data.clear(), name="wipe", writes="n:")
    calls = putting("a", 1), putting("b", 2), putting("c", 3), putting("b", 4), "wipe"
    (finding,) = checked([by_value, wipe], *calls, **HOOKS).findings
    assert (finding.kind, finding.positions) == ("order", (2, 4))
    assert finding.problem.endswith("state:b is 4 as written, and 2 the other way round.")


def test_results_are_compared_without_a_state(found):
    calls = putting("a", 1), ("get", {"name": "a"})
    findings = found([PUT, tool(get, reads=[])], *calls, reset=data.clear)
    assert findings == [("order", 1, 2, "result:get")]


@pytest.mark.parametrize("reference", ["{{call:2[0]}}", "{{call:c2[0]}}", "{{call:2[each]}}"])
def test_references_follow_their_calls(found, reference):
    names = tool(lambda: ["a"], name="names", reads=[])
    calls = putting("a", 1), "names", ("get", {"name": reference})
    assert found([PUT, GET, names], *calls, **HOOKS) == []
    findings = found([PUT, tool(get, reads=[]), names], *calls, **HOOKS)
    assert [one[:3] for one in findings] == [("order", 1, 3)]


def test_a_turn_starts_from_what_the_turns_before_it_left():
    @tool(writes="other:", confirm=False)
    def double(name: str) -> None:
        data[name] *= 2

    turns = [
        [Call("a", *putting("a", 1))],
        [Call("a", "double", {"name": "a"}), Call("b", "get", {"name": "a"})],
    ]
    (finding,) = check_sync([PUT, GET, double], turns, **HOOKS).findings
    assert finding.turn == 2
    assert finding.problem.endswith("result:get is 2 as written, and 1 the other way round.")


def test_a_value_that_always_differs_is_not_blamed_on_the_order(checked):
    clock = itertools.count()
    now = tool(lambda: next(clock), name="now", reads=[])
    hooks = HOOKS | {"state": lambda: {**data, "time": next(clock)}}
    report = checked([PUT, now], putting("a", 1), "now", **hooks)
    assert report.ok
    assert "varies in any one order too" in str(report)


def test_a_value_that_flips_with_the_order_only_at_first_is_not_blamed_on_it(checked):
    calls = itertools.count()

    def took() -> int:
        return number % 2 if (number := next(calls)) < 8 else 0

    assert checked([PUT, tool(took, reads=[])], putting("a", 1), "took", **HOOKS).ok


def test_a_read_that_changed_the_state(found):
    async def state():
        return data

    data.clear()
    findings = found([tool(put, reads="n:")], putting("a", 1), state=state)
    assert findings == [("read-wrote", 1, "state:a")]


def test_a_cache_does_not_carry_a_value_from_one_order_to_the_next(found):
    cached = tool(get, reads="other:", cache=600)
    findings = found([PUT, cached], putting("a", 1), ("get", {"name": "a"}), **HOOKS)
    assert findings == [("order", 1, 2, "result:get")]


def test_pairs_past_the_most_are_counted(checked):
    report = checked([PUT], *[putting(name, 1) for name in "abcd"], max_pairs=2, **HOOKS)
    assert report.pairs == 2
    assert "The order of 4 more pairs" in str(report)
