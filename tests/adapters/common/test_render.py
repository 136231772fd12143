"""What a model reads of a result that is more than a plain value."""

import json

import pytest

from toolweave import Call, Decision, Orchestrator, ToolError, tool
from toolweave_adapters._common.render import render, render_all

LOG = "tests/test_a.py::test_ok PASSED\n" * 200 + "FAILED tests/test_b.py::test_total"


def result_of(fn, arguments=None, approve=None, **options):
    orchestrator = Orchestrator([tool(fn, name="t", **options)], approve=approve)
    return orchestrator.run_sync([Call("a", "t", arguments)])[0]


@pytest.mark.parametrize("limit", [300, 100_000])
def test_an_errors_last_words_arrive(limit):
    def run_tests():
        raise ToolError(LOG)

    message = json.loads(render(result_of(run_tests, reads=[]), limit=limit))["message"]
    assert message.endswith("test_total") and (message == LOG) == (limit > len(LOG))


@pytest.mark.parametrize("limit", [400, 100_000])
def test_a_value_that_counts_as_a_failure_is_still_shown(limit):
    result = result_of(lambda: LOG, reads=[], failed=lambda log: "FAILED" in log and "It failed.")
    (text,) = render_all([result], envelope=False, max_turn_size=limit)
    answer = json.loads(text)
    assert (answer["ok"], answer["message"]) == (False, "It failed.") and len(text) < limit + 150
    assert answer["data"].endswith("test_total") and ("clipped" in answer) == (limit < len(LOG))


@pytest.mark.parametrize("envelope", [True, False])
def test_the_model_is_told_that_other_arguments_were_approved(envelope):
    def pay(amount: int) -> str:
        return "paid"

    result = result_of(pay, {"amount": 900}, lambda _: Decision(True, arguments={"amount": 50}))
    answer = json.loads(render_all([result], envelope)[0])
    assert answer["data"] == "paid" and "50" in answer["note"]
